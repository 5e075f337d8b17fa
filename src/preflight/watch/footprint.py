"""What the job's processes can be known by, on any node."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

import psutil

from preflight.agent.records.live import MARK, Attempts
from preflight.job.describe import Plan

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 10
_SLACK_SECONDS, _CLOCK_RATES_DIFFER = 2, 1.001


class Footprint:
    def __init__(self, mark: dict[str, str], plan: Plan, env: Mapping[str, str]) -> None:
        self._mark = mark
        self.slurm_job = env.get("SLURM_JOB_ID") if plan.access.transport == "slurm" else None
        self.may_be_unmarked = plan.launch.opaque or plan.launch.in_container
        self._since: float | None = None
        self._logins: set[str] = set()

    def begin(self) -> None:
        self._since = self._since or time.monotonic()

    def now(self) -> Attempts:
        age = (time.monotonic() - (self._since or 0)) * _CLOCK_RATES_DIFFER + _SLACK_SECONDS
        return Attempts(self._mark[MARK], sorted(self._logins), age, self.slurm_job, self.may_be_unmarked)

    async def follow(self, pid: int) -> None:
        """ssh passes on no variable of ours, but sshd tells the command which connection it came by."""
        known: set[psutil.Process] = set()
        pause = _FIRST_PAUSE_SECONDS
        while True:
            await asyncio.sleep(pause)
            with contextlib.suppress(psutil.Error):
                job = psutil.Process(pid)
                known |= set(filter(self._note_logins, {job, *job.children(recursive=True)} - known))
            pause = min(1.2 * pause, _LONGEST_PAUSE_SECONDS)

    def _note_logins(self, process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            if process.name() == "ssh":
                ends = [(*each.laddr, *each.raddr) for each in process.net_connections("tcp") if each.raddr]
                self._logins |= {" ".join(map(str, each)) for each in ends}
                return bool(ends)
        return False
