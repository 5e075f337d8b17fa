"""A topology file of any of the formats, told apart by what it holds."""

import gzip
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preflight.job.inputs import UsageError, read_text
from preflight.job.topology import ibnetdiscover, kubernetes, slurm
from preflight.job.topology.model import Topology

_MAX_BYTES = 256 << 20  # kubectl prints some 20 KB for each node
_OPENERS: dict[str, Callable[..., Any]] = {".xz": lzma.open, ".gz": gzip.open}
_FORMATS = "Slurm's topology.conf or topology.yaml, or the output of ibnetdiscover or of kubectl get nodes -o json"


def read_topology(path: Path, labels: list[str]) -> Topology:
    try:
        text = read_text(path, _MAX_BYTES, _OPENERS.get(path.suffix, open))
    except (lzma.LZMAError, zlib.error, EOFError) as error:
        raise UsageError(f"cannot unpack {path}: {error}") from None
    try:
        topology = _parsed(text, labels)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    if not topology.plugs:
        raise UsageError(f"{path} puts no node on any switch")
    return topology


def _parsed(text: str, labels: list[str]) -> Topology:
    def has_line(start: str) -> bool:
        return bool(re.search(rf"^[ \t]*(?:{start})", text, re.MULTILINE | re.IGNORECASE))

    if text.lstrip().startswith("{"):
        return kubernetes.read(text, labels)
    if labels:
        raise UsageError("--topology-label is only for the output of kubectl get nodes -o json")
    if has_line(r'Switch\s+\d+\s+"S-'):
        return ibnetdiscover.read(text)
    if has_line(r"(?:Switch|Block|Ring)Name\s*="):
        return slurm.read_conf(text)
    if has_line(r"""(?:-[ \t]+)?["']?topology["']?\s*:"""):
        return slurm.read_yaml(text)
    raise UsageError(f"it names no switch; --topology takes {_FORMATS}")
