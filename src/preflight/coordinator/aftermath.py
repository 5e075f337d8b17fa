"""After an attempt of a watched job: end what is left of it, and check the nodes again, all in one login."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from msgspec import structs

from preflight.agent.records.live import Attempts, Cleared, EndAttempts, SaveDumps
from preflight.coordinator import gather
from preflight.coordinator.entry import vetted
from preflight.coordinator.fleet import Fleet
from preflight.coordinator.run import fleet_for, take_steps_in_time, with_descriptors_for
from preflight.job.describe import Plan
from preflight.job.hosts import Host
from preflight.report.build import build_report
from preflight.report.model import Report


@dataclass
class Clearing:
    hosts: set[str]  # on which the job has run
    attempts: Callable[[], Attempts]
    end_here: Callable[[], object]  # the launcher, which may be on none of them
    dumps: Path | None = None


@dataclass
class Aftermath:
    report: Report | None = None
    cleared: list[str] = field(default_factory=list)
    survivors: list[str] = field(default_factory=list)  # hosts on which it could not be ended
    strangers: list[str] = field(default_factory=list)  # hosts with ranks that may be the job's


def clear_and_check(plan: Plan, clearing: Clearing | None, check: bool = True) -> Aftermath:
    async def work() -> Aftermath:
        aftermath, started, clock = Aftermath(), datetime.now(timezone.utc), time.monotonic()
        async with aclosing(fleet_for(vetted(plan.job), plan.access, lambda _: None)) as fleet:
            if clearing:
                await _clear(fleet, clearing, aftermath)
            hosts = [host for host in fleet.job.hosts if host not in aftermath.survivors]
            if not (check and hosts):
                return aftermath
            part = fleet.part(structs.replace(fleet.job, hosts=hosts)) if aftermath.survivors else fleet
            await take_steps_in_time(part)
        aftermath.report = build_report(part.job, part.facts, started, time.monotonic() - clock)
        return aftermath

    with with_descriptors_for(len(plan.job.hosts)):
        return asyncio.run(work())


async def _clear(fleet: Fleet, clearing: Clearing, aftermath: Aftermath) -> None:
    async def dump(host: Host) -> None:
        if session := await gather.start_agent(fleet, host):
            await session.try_ask(SaveDumps(clearing.attempts(), str(clearing.dumps)), int)

    async def end(host: Host) -> None:
        session = await gather.start_agent(fleet, host)
        if not session or host.label not in clearing.hosts:
            return
        cleared = await session.try_ask(EndAttempts(clearing.attempts()), Cleared)
        if cleared and cleared.strangers:
            aftermath.strangers.append(host.label)
        elif cleared and not cleared.survivors:
            aftermath.cleared.append(host.label)
        elif fleet.alive(host.label):
            aftermath.survivors.append(host.label)

    if clearing.dumps:  # all of them first, since the end of one rank brings the others down
        await asyncio.gather(*(dump(host) for host in fleet.hosts if host.label in clearing.hosts))
    await asyncio.gather(asyncio.to_thread(clearing.end_here), *map(end, fleet.hosts))
