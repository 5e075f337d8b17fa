"""Limits and space."""

from __future__ import annotations

import os
import resource
from typing import Iterator

from ..records.node import Host, Limit, Space
from . import sysfs

_CAP_IPC_LOCK = 1 << 14
_INITIAL_UID_MAP = ["0", "0", "4294967295"]


def read() -> Iterator[Host]:
    yield Host(memlock=_limit(resource.RLIMIT_MEMLOCK), memlock_exempt=_may_lock_any(), shm=space("/dev/shm"))


def _limit(which: int) -> Limit:
    return Limit(*(None if value == resource.RLIM_INFINITY else value for value in resource.getrlimit(which)))


def _fields(path: str) -> dict[str, str]:
    lines = (line.partition(":") for line in (sysfs.text(path) or "").splitlines())
    return {name: value.strip() for name, _, value in lines}


def _may_lock_any() -> bool:
    """The capability counts only in the initial user namespace, so not in a rootless container."""
    capabilities = int(_fields("/proc/self/status").get("CapEff", "0"), 16)
    uid_map = sysfs.text("/proc/self/uid_map")
    return bool(capabilities & _CAP_IPC_LOCK) and (uid_map is None or uid_map.split() == _INITIAL_UID_MAP)


def space(path: str) -> Space | None:
    try:
        status = os.statvfs(path)
    except FileNotFoundError:
        return None
    return Space(status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize, os.access(path, os.W_OK))
