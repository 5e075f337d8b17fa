"""NCCL's network plugin, and the adapters that only a plugin can drive and that verbs don't show."""

from __future__ import annotations

import ctypes
import os
from typing import Iterator

from ..records.node import Survey
from ..records.rdma import PluginAdapters
from . import nccl, probe, sysfs

_NET = "/sys/class/net"
_GVNIC_DRIVERS = ("gve", "gvnic")
_INTERFACE_VERSIONS = range(20, 1, -1)


@probe("plugin_adapters")
def read_adapters() -> Iterator[PluginAdapters]:
    yield PluginAdapters(
        slingshot=sysfs.names("/sys/class/cxi"),
        gvnic=[name for name in sysfs.names(_NET) if sysfs.link_name(_NET, name, "device/driver") in _GVNIC_DRIVERS],
    )


def _may_need_one(survey: Survey) -> bool:
    found = survey.plugin_adapters or PluginAdapters()
    return bool(found.slingshot or found.gvnic) or any(adapter.driver == "efa" for adapter in survey.adapters or ())


@probe("net_plugin", after=["adapters", "plugin_adapters"], when=_may_need_one)
def find() -> Iterator[bool]:
    yield bool(list(_plugins()))


@probe("net_plugin_names", after=["adapters", "plugin_adapters"], when=_may_need_one)
def read_names() -> Iterator[list[str | None]]:
    yield [_name(library) if library else None for library in _plugins()]


def _plugins() -> Iterator[ctypes.CDLL | None]:
    """Those that NCCL would ask the loader for. None is one that lacks what the job's process may have loaded."""
    wanted = [name for name in os.environ.get("NCCL_NET_PLUGIN", "").split(",") if name]
    stems = nccl.flavour().plugins
    named = [form for plugin in wanted for form in (plugin, *(f"{stem}-{plugin}.so" for stem in stems))]
    for name in named or [f"{stem}.so" for stem in stems]:
        try:
            yield ctypes.CDLL(name, os.RTLD_LAZY)
        except OSError as error:
            if not str(error).startswith((f"{name}: cannot open", "libfabric.so")):
                yield None


def _name(library: ctypes.CDLL) -> str | None:
    """Every version of a plugin's table of functions starts with the name of its network."""
    for symbol in (f"ncclNetPlugin_v{version}" for version in _INTERFACE_VERSIONS):
        if hasattr(library, symbol):
            return os.fsdecode(ctypes.c_char_p.in_dll(library, symbol).value or b"") or None
    return None
