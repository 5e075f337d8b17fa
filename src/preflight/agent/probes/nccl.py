"""The configuration files of NCCL or RCCL, and the word of the job's own library on which interface it would take."""

from __future__ import annotations

import ctypes
import mmap
import os
import pwd
import re
import sys
from typing import Iterator, NamedTuple

from ..records.node import CHOOSE_GPUS, ConfFile, NcclFiles, NcclLibrary
from . import accelerators, probe


class Flavour(NamedTuple):
    """RCCL is AMD's port of NCCL, with the same functions in files of other names."""

    name: str
    library: str
    torch_library: str
    wheel_folder: str
    plugins: tuple[str, ...]  # how their names start


_NCCL = Flavour("nccl", "libnccl.so.2", "libtorch_cuda.so", "nvidia/nccl/lib", ("libnccl-net",))
_RCCL = Flavour("rccl", "librccl.so.1", "libtorch_hip.so", "torch/lib", ("librccl-net", "libnccl-net"))
_BANNER = re.compile(rb"NCCL version (\d+)\.(\d+)\.(\d+)\S*\+cuda")
_MAX_CONF_BYTES = 1 << 20
_MENTIONS_SETTING = re.compile(r"\W*(export\s+)?[NR]CCL_")
_BOOTSTRAP = re.compile(r"Bootstrap ?: Using (?:\[0\])?([^\s:]+(?::\w+(?=:\d+\.))?):([0-9a-f.:]+)(?:%\S+?)?<")


def flavour() -> Flavour:
    return _RCCL if os.path.exists("/sys/module/amdgpu") and accelerators.scan().vendor == "amd" else _NCCL


@probe("nccl_files")
def read_files() -> Iterator[NcclFiles]:
    try:
        passwd_home = pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        passwd_home = ""
    env_home, name = os.environ.get("HOME"), flavour().name
    yield NcclFiles(
        named=_read(os.environ.get("NCCL_CONF_FILE")),
        passwd_home=_read(passwd_home and f"{passwd_home}/.{name}.conf"),
        env_home=_read(env_home and f"{env_home}/.{name}.conf"),
        system=_read(f"/etc/{name}.conf"),
    )


def _read(path: str | None) -> ConfFile | None:
    if not path:
        return None
    try:
        with open(path, encoding="utf-8", errors="replace", newline="") as file:
            lines = file.read(_MAX_CONF_BYTES).split("\n")
    except OSError:
        return None  # NCCL skips it silently too
    return ConfFile(path, [line if _MENTIONS_SETTING.match(line) else "" for line in lines])


def ask_library() -> Iterator[NcclLibrary]:
    """Make NCCL start its bootstrap network, which needs no GPU. It logs its choice to standard output."""
    kind = flavour()
    path = _find_library(kind)
    if path.endswith(kind.torch_library):
        yield from _linked_into(path)
        return
    os.environ.update(dict.fromkeys(CHOOSE_GPUS, ""), NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="ALL", NCCL_DEBUG_FILE="")
    library = ctypes.CDLL(path)
    version = ctypes.c_int()
    library.ncclGetVersion(ctypes.byref(version))
    yield NcclLibrary(path, version.value)
    result = library.ncclGetUniqueId(ctypes.create_string_buffer(128))
    ctypes.CDLL(None).fflush(None)
    if kind is _NCCL or not result:  # RCCL also looks at the host here, so its failure needn't be the network's
        yield NcclLibrary(path, version.value, result)


def _linked_into(path: str) -> Iterator[NcclLibrary]:
    """A copy inside torch can't be called, but the banner that it would print has its version."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        numbers = banner.groups() if (banner := _BANNER.search(content)) else None
    if numbers:
        major, minor, patch = map(int, numbers)
        yield NcclLibrary(path, major * (10000 if (major, minor) > (2, 8) else 1000) + minor * 100 + patch)


def bootstrap_address(log: list[str]) -> tuple[str | None, str | None]:
    found = _BOOTSTRAP.search("\n".join(log))
    return (found[1], found[2]) if found else (None, None)


def _find_library(kind: Flavour) -> str:
    """The library that holds the NCCL which importing torch would load."""
    import importlib.util
    import shutil
    import site
    import subprocess

    site.main()  # the agent runs without the job's packages
    torch = importlib.util.find_spec("torch")
    own = f"{os.path.dirname(torch.origin)}/lib/{kind.torch_library}" if torch and torch.origin else None
    if own and os.path.exists(own) and shutil.which("ldd"):
        needed = os.fsdecode(subprocess.run(["ldd", own], capture_output=True).stdout)
        if linked := re.search(rf"lib{kind.name}\S* => (/.*) \(0x", needed):
            return linked[1]
        if f"lib{kind.name}" not in needed:
            return own  # linked statically: any other copy would speak for a different NCCL
    beside = (os.path.join(entry, kind.wheel_folder, kind.library) for entry in sys.path)
    return next(filter(os.path.exists, beside), kind.library)
