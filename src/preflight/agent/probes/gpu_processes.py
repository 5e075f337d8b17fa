"""Whose process it is that a driver has found on a GPU."""

from __future__ import annotations

import contextlib
import os
import pwd

from ..records.gpu import GpuProcess
from . import sysfs

_LONGEST_PROCESS_NAME = 15


def described(process: GpuProcess) -> GpuProcess:
    status = sysfs.fields(f"/proc/{process.pid}/status")
    if not status:  # hidden or gone
        return process
    process.name, process.user = status["Name"], status["Uid"].split()[0]
    if len(process.name) == _LONGEST_PROCESS_NAME:  # only then, since reading a stuck process's command may hang
        program = os.path.basename((sysfs.text(f"/proc/{process.pid}/cmdline") or "").partition("\0")[0])
        process.name = program if program.startswith(process.name) else process.name
    with contextlib.suppress(KeyError):
        process.user = pwd.getpwuid(int(process.user)).pw_name
    return process
