"""The agent and its libraries as one archive, named by its content."""

import functools
import importlib.util
import io
import urllib.parse
import zipfile
from collections.abc import Iterator
from pathlib import Path

from preflight.hook.load import digest_of

_LIBRARIES = ("pynvml", "psutil")
_MAIN = b"""\
import gc, sys
folder = sys.path[0]
sys.path.insert(1, folder + "/libraries")
gc.disable()
sys.modules["ssl"] = None  # asyncio does without, and loads a fifth faster
from preflight_agent.main import main
del sys.modules["ssl"]
gc.freeze()
gc.enable()
main(folder)
"""


class Bundle:
    def __init__(self, site_executables: dict[str, bytes]) -> None:
        self._files = {"__main__.py": _MAIN, **dict(_files_of("preflight.agent", "preflight_agent"))}
        self._files |= {f"site/{shipped_name(run)}": content for run, content in site_executables.items()}
        for library in _LIBRARIES:
            self._files.update(_files_of(library, f"libraries/{library}"))
        self.digest = digest_of(self._files)

    @functools.cached_property
    def with_length(self) -> bytes:
        """The archive, after a line with its length."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in self._files.items():
                archive.writestr(name, content)
        return b"%d\n" % len(buffer.getvalue()) + buffer.getvalue()


def shipped_name(run: str) -> str:
    """What a site check's executable is called on the node."""
    return urllib.parse.quote(run, safe="")


def _files_of(module: str, destination: str) -> Iterator[tuple[str, bytes]]:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin, f"{module} is a dependency"
    origin = Path(spec.origin)
    if origin.name != "__init__.py":
        yield f"{destination}.py", origin.read_bytes()
        return
    for path in sorted(origin.parent.rglob("*")):
        relative = path.relative_to(origin.parent)
        if path.suffix in (".py", ".so") and "tests" not in relative.parts:
            yield f"{destination}/{relative.as_posix()}", path.read_bytes()
