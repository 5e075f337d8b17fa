"""The job's Python, where its command names none."""

import importlib.util
import os
import shlex
import shutil
import sys
from collections.abc import Mapping

_NAMES = ("python3", "python")
_RUNS_THE_AGENT = shlex.quote("import sys; sys.exit(sys.version_info < (3, 8))")


def guess_python(search: str) -> tuple[str, str]:
    """The first on the job's PATH: its name, and shell text for it.

    A guess must not fail a node. Where it is missing or too old, any other will do to look at the node.
    """
    found = (shutil.which(name, path=folder) for folder in search.split(os.pathsep) for name in _NAMES)
    first = next((os.path.abspath(path) for path in found if path), _NAMES[0])
    candidates = shlex.join(dict.fromkeys([first, *_NAMES, sys.executable]))
    works = f'"$_python" -S -c {_RUNS_THE_AGENT} </dev/null >/dev/null 2>&1'
    return first, f'"$(for _python in {candidates} python3; do {works} && break; done; echo "$_python")"'


def activated_python(env: Mapping[str, str]) -> str | None:
    """Under pipx or `uv tool` our own has no torch, and the environment that the user has activated is the job's."""
    folder = env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX")
    if not folder or importlib.util.find_spec("torch"):
        return None
    return guess_python(os.path.join(folder, "bin"))[1]
