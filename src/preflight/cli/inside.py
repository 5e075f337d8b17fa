"""The process that stays beside a job to check it from inside. It speaks on the job's standard error."""

import asyncio
import contextlib
import os
import pickle
import socket
import sys
from dataclasses import dataclass, field
from typing import Any

import msgspec
import psutil

from preflight.analysis.findings import Finding, Status
from preflight.cli.output import OutputOptions
from preflight.cli.streams import complain
from preflight.coordinator.entry import vetted
from preflight.coordinator.inside import Usher
from preflight.coordinator.run import with_descriptors_for
from preflight.hook.ticket import FOLDER
from preflight.job.options import Options
from preflight.job.seating import ranks_named
from preflight.job.spec import Job
from preflight.render.launch import job_in_words
from preflight.report.model import Report
from preflight.transport.bundle import Bundle
from preflight.transport.summon import Summons

TO_MOUNT = (
    f"a container must mount {FOLDER} at that path, share the host's network, and get PYTHONPATH and PYTHON_PREFLIGHT"
)

_NOBODY_SECONDS = 300
_POLL_SECONDS = 0.05
_MOST_RANKS = 1 << 18


@dataclass
class Brief:
    job: Job
    peer_timeout: float
    earlier: Report | None = None
    output: OutputOptions = field(default_factory=OutputOptions)
    site_executables: dict[str, bytes] = field(default_factory=dict)
    _told: set[object] = field(default_factory=set)  # so that a restarted job doesn't say it all again

    @classmethod
    def of_guard(cls, given: Any) -> "Brief":
        options = msgspec.convert(given, Options)
        options.refuse_wrong_values()
        return cls(Job(hosts=[], skip=options.skip, strict=options.strict), options.peer_timeout)

    def deliver(self, report: Report) -> None:
        failed, seating = report.verdict is Status.FAIL, report.job.seating
        if seating and seating.missing and not failed:
            missing = f"{ranks_named(seating.missing)} of {seating.world_size}"
            self._say(f"not checked so far, and the others go on: {missing} did not report")
            return
        known = {_essence(finding) for finding in self.earlier.findings} if self.earlier else set()
        problems = frozenset(_essence(finding) for finding in report.findings if finding.is_problem)
        is_news = (failed or bool(problems - known)) and problems not in self._told
        self._told.add(problems)
        self.output.deliver(report, printing=is_news)
        if failed:
            self._say(f"the job was stopped{report.because}")
        elif report.verdict is Status.UNKNOWN:
            self._say("not everything could be checked from inside; the job goes on all the same")
        elif not self.output.quiet:
            self._say(f"fit to run, {job_in_words(report)}")

    def _say(self, line: str) -> None:
        if line not in self._told:
            self._told.add(line)
            complain(line)


def main() -> None:
    sys.stdout = sys.stderr
    try:
        summons: Summons = pickle.load(sys.stdin.buffer)
        brief = summons.brief if isinstance(summons.brief, Brief) else Brief.of_guard(summons.brief)
        with with_descriptors_for(_MOST_RANKS):
            asyncio.new_event_loop().run_until_complete(_stay_with_the_job(summons, brief))
    except Exception as error:
        with contextlib.suppress(OSError):
            complain(f"the job's settings were not checked, and it goes on: {error}")
    os._exit(0)  # which closes every connection: ranks go on, and agents end


async def _stay_with_the_job(summons: Summons, brief: Brief) -> None:
    usher = Usher(vetted(brief.job), brief.earlier, brief.peer_timeout, brief.deliver)
    door = usher.door(summons.token, Bundle(brief.site_executables))
    serving = asyncio.ensure_future(usher.serve(socket.socket(fileno=summons.listener)))
    ending = asyncio.ensure_future(_end_of(summons.job_pid))
    await asyncio.wait([serving, ending], timeout=_NOBODY_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    if not (door.anyone_came or serving.done()):
        when = "were not checked: no rank" if ending.done() else "are not checked so far: no rank has"
        complain(f"the job's settings {when} reported from init_process_group. It must keep PYTHONPATH; {TO_MOUNT}")
    await asyncio.wait([serving, ending], return_when=asyncio.FIRST_COMPLETED)
    if serving.done():
        serving.result()
    if summons.own_file:
        with contextlib.suppress(OSError):
            os.unlink(summons.own_file)


async def _end_of(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        job = psutil.Process(pid)
        while job.status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(_POLL_SECONDS)


def _essence(finding: Finding) -> object:
    return finding.check, finding.status, frozenset(finding.hosts)
