"""The limits on memory and CPU time that the job runs under."""

from __future__ import annotations

import os
import re
from typing import Iterator

from .probes import sysfs


def _folders(controller: str = "memory") -> Iterator[str]:
    """From the root down to our own."""
    for line in (sysfs.text("/proc/self/cgroup") or "").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            steps = path.rstrip("/").split("/")
            for depth in range(len(steps)):
                yield os.path.join("/sys/fs/cgroup", controllers, *steps[1 : depth + 1])


def memory_limit() -> int | None:
    limits = (sysfs.integer(folder, name) for folder in _folders() for name in ("memory.max", "memory.limit_in_bytes"))
    return min((limit for limit in limits if limit and limit < 1 << 60), default=None)


def memory_left() -> Iterator[int]:
    """Under each limit. Caches count as used, so there may be more."""
    for folder in _folders():
        for limit, used in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
            if most := sysfs.integer(folder, limit):
                yield most - (sysfs.integer(folder, used) or 0)


def cpu_quotas() -> Iterator[float]:
    """In CPUs, from each cgroup that has one."""
    for folder in _folders("cpu"):
        version_1 = f"{sysfs.text(folder, 'cpu.cfs_quota_us')} {sysfs.text(folder, 'cpu.cfs_period_us')}"
        if quota := re.fullmatch(r"(\d+) (\d+)", sysfs.text(folder, "cpu.max") or version_1):
            yield int(quota[1]) / int(quota[2])


def _kills() -> int:
    """In the nearest cgroup that counts them: those above count other jobs' too."""
    for folder in reversed(list(_folders())):
        events = sysfs.text(folder, "memory.events") or sysfs.text(folder, "memory.oom_control")
        if count := re.search(r"^oom_kill (\d+)", events or "", re.MULTILINE):
            return int(count[1])
    return 0


_KILLS_AT_START = _kills()


def has_killed_for_memory() -> bool:
    return _kills() > _KILLS_AT_START and memory_limit() is not None
