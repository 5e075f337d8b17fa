"""Limits and space."""

from __future__ import annotations

import os
import resource
import sys
from typing import Iterator

from .. import cgroup
from ..records.node import HostResources, Limit, PathState, Space
from . import probe, sysfs
from .context import has_own_users

_CAP_IPC_LOCK = 1 << 14


@probe("host")
def read() -> Iterator[HostResources]:
    memory = {name: int(value.split()[0]) << 10 for name, value in sysfs.fields("/proc/meminfo").items()}
    yield HostResources(
        memlock=_limit(resource.RLIMIT_MEMLOCK),
        memlock_exempt=_may_lock_any(),
        shm=_space("/dev/shm"),
        open_files=_limit(resource.RLIMIT_NOFILE),
        processes=_limit(resource.RLIMIT_NPROC),
        stack=_limit(resource.RLIMIT_STACK),
        memory_bytes=memory.get("MemTotal"),
        available_bytes=memory.get("MemAvailable"),
        cgroup_memory_bytes=cgroup.memory_limit(),
        cpus=os.cpu_count(),
        usable_cpus=min([len(os.sched_getaffinity(0)), *cgroup.cpu_quotas()]) if sys.platform == "linux" else None,
    )


@probe("disks")
def read_disks() -> Iterator[dict[str, Space]]:
    """Where compilers, data loaders and caches write. The home comes last, because it may be a dead mount."""
    found = {}
    for name, path in (("tmp", os.environ.get("TMPDIR") or "/tmp"), ("home", os.path.expanduser("~"))):
        if space := _space(path):
            found[name] = space
        yield found


def read_path(path: str) -> Iterator[PathState]:
    path = os.path.expanduser(path)
    try:
        os.statvfs(path)  # a network file system can't answer this from its cache
        if os.path.isdir(path):
            next(os.scandir(path), None)
        else:
            os.read(os.open(path, os.O_RDONLY), 1)
    except OSError as error:
        yield PathState(error.strerror)
    else:
        yield PathState()


def _limit(which: int) -> Limit:
    return Limit(*(None if value == resource.RLIM_INFINITY else value for value in resource.getrlimit(which)))


def _may_lock_any() -> bool:
    """The capability counts only in the initial user namespace, so not in a rootless container."""
    capabilities = int(sysfs.fields("/proc/self/status").get("CapEff", "0"), 16)
    return bool(capabilities & _CAP_IPC_LOCK) and not has_own_users()


def _space(path: str) -> Space | None:
    try:
        status = os.statvfs(path)
    except OSError:
        return None
    return Space(
        total_bytes=status.f_blocks * status.f_frsize,
        free_bytes=status.f_bavail * status.f_frsize,
        writable=os.access(path, os.W_OK),
        free_inodes=status.f_favail if status.f_files else None,
    )
