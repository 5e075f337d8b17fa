"""What the kernel knows of our processes, and ending all that they started."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections import defaultdict
from typing import Container

from .probes import sysfs

FATAL_SIGNALS = (signal.SIGALRM, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
REAP_SECONDS = 3.0
_LIBC = ctypes.CDLL(None)  # once, and not in each child
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """So that a descendant stays one, whatever group or session it moves to and whichever of its parents ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(by: int = signal.SIGTERM) -> None:
    _prctl(_PR_SET_PDEATHSIG, by)


def _status(pid: int | str) -> dict[str, str]:
    """Unlike its neighbours, this file takes no lock that a stuck process may hold."""
    return sysfs.fields(f"/proc/{pid}/status")


def is_stopped(pid: int) -> bool:
    return _status(pid).get("State", "").startswith(("T", "t"))


def is_dead(pid: int) -> bool:
    return _status(pid).get("State", "").startswith("Z")


def descendants(sparing: Container[int] = ()) -> list[int]:
    """Parents first. Those that are spared are left out with their own descendants."""
    if sysfs.link_name("/proc/self") != str(os.getpid()):
        return []  # the numbers in another namespace's /proc mean other processes
    children = defaultdict(list)
    for name in filter(str.isdecimal, sysfs.names("/proc")):
        children[int(_status(name).get("PPid", 0))].append(int(name))
    found = [os.getpid()]
    for parent in found:
        found += [pid for pid in children.pop(parent, ()) if pid not in sparing]
    return found[1:]


def end_descendants(sparing: Container[int] = ()) -> None:
    deadline = time.monotonic() + REAP_SECONDS
    while (killed := list(filter(_kill, descendants(sparing)))) and time.monotonic() < deadline:
        time.sleep(0.002)
        for pid in killed:
            with contextlib.suppress(ChildProcessError):  # not ours until its parent has gone
                os.waitpid(pid, os.WNOHANG)


def _kill(pid: int) -> bool:
    with contextlib.suppress(OSError):  # gone, or another user's
        os.kill(pid, signal.SIGKILL)
        return True
    return False
