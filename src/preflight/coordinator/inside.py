"""The check from inside: gather the ranks of each process group, check their nodes, and stop them or let them go.

A rank that is missing may be late, may never come, or may be past us already, in a container that lacks the hook.
So the others are not kept waiting for it. They are checked and let into init_process_group, and only if they are still
stuck there at the deadline has the job failed.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timezone

from msgspec import structs

from preflight.agent.probes.context import identity
from preflight.analysis.findings import Status
from preflight.analysis.groups import groups_among
from preflight.coordinator.fleet import Fleet
from preflight.coordinator.run import measure
from preflight.hook import watch
from preflight.job.hosts import Host
from preflight.job.seated import agents_in_turn, labelled, seated_job
from preflight.job.seating import Seating, patience
from preflight.job.spec import Job, MasterStore
from preflight.report.amend import with_earlier_findings
from preflight.report.build import build_report
from preflight.report.model import Report
from preflight.transport.bundle import Bundle
from preflight.transport.inside import Caller, Door, RankTransport
from preflight.transport.waiting import within

_CHECK_SECONDS = 60
_QUIET_SECONDS = 5  # without a new rank, before an incomplete group is checked
_GATHER_SECONDS = 30  # even if more keep coming
_STUCK_SECONDS = 10  # in init_process_group, before the master is tried
_GLANCE_SECONDS = 0.5
_BATCH_SECONDS = 0.05  # so that thousands of ranks aren't sorted once for each


@dataclass
class Usher:
    job: Job
    earlier: Report | None  # of the check from outside
    peer_timeout: float
    deliver: Callable[[Report], None]
    _changed: asyncio.Event = field(default_factory=asyncio.Event)
    _checks: dict[Caller, asyncio.Future[None]] = field(default_factory=dict)  # the latest that each was part of
    _too_late: set[tuple[object, ...]] = field(default_factory=set)  # ranks yet to come of jobs that were stopped

    def door(self, token: str, agent: Bundle) -> Door:
        self._door = Door(token, agent, self._changed.set)
        return self._door

    async def serve(self, listener: socket.socket) -> None:
        """Until it is cancelled, or fails. Then all connections close, and the ranks go on."""
        await asyncio.gather(self._door.open(listener), self._keep_looking())

    async def _keep_looking(self) -> None:
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await within(self._changed.wait(), _GLANCE_SECONDS)
            await asyncio.sleep(_BATCH_SECONDS)
            self._changed.clear()
            for check in {check for check in self._checks.values() if check.done()}:
                check.result()
            self._checks = {caller: check for caller, check in self._checks.items() if caller in self._door.callers}
            for caller in [caller for caller in self._door.callers if _key(caller) in self._too_late]:
                self._too_late.discard(_key(caller))
                caller.tell(watch.STOP)
                self._door.dismiss(caller)
            by_seat = {id(caller.seat): caller for caller in self._door.callers}
            for seats in groups_among(caller.seat for caller in by_seat.values()):
                self._look_at([by_seat[id(seat)] for seat in sorted(seats, key=lambda seat: seat.rank)])

    def _look_at(self, group: list[Caller]) -> None:
        if not all(self._checks[caller].done() for caller in group if caller in self._checks):
            return
        now, seating = time.monotonic(), Seating([caller.seat for caller in group])
        stuck = [caller for caller in group if not caller.joined]
        if new := [caller.came for caller in group if caller not in self._checks]:
            settled = now - max(new) > _QUIET_SECONDS or now - min(new) > _GATHER_SECONDS
            if settled or (seating.is_whole and seating.has_one_master):
                self._begin(group, _state_of_the_store(group, seating))
        elif seating.is_whole:
            if not stuck:
                self._dismiss(group)
            elif all(now - (caller.released or now) > _STUCK_SECONDS for caller in group):
                self._begin(group, "up")
        elif any(now - caller.came > patience(caller.seat, self.peer_timeout) for caller in group):
            if stuck:
                self._begin(group, "any moment", overdue_after=now - min(caller.came for caller in group))
            else:
                self._dismiss(group)

    def _begin(self, group: list[Caller], store: MasterStore, overdue_after: float | None = None) -> None:
        self._checks |= dict.fromkeys(group, asyncio.ensure_future(self._check(group, store, overdue_after)))

    async def _check(self, group: list[Caller], store: MasterStore, overdue_after: float | None) -> None:
        seating = Seating(labelled([caller.seat for caller in group], self._known_names()), overdue_after)
        callers = {id(seat): caller for seat, caller in zip(seating.seats, group, strict=True)}
        deadline = time.monotonic() + min(self.job.timeout or _CHECK_SECONDS, _CHECK_SECONDS)
        reports = []
        for agents in agents_in_turn(seating):
            firsts = {host: callers[id(seat)] for host, seat in agents.items()}
            reports.append(await self._report(seated_job(self.job, seating, store, agents), firsts, deadline))
            if reports[-1].verdict is Status.FAIL or reports[-1].measurements.timed_out:
                break
        report = min(reports, key=lambda report: report.verdict.urgency)
        failed = report.verdict is Status.FAIL
        if all(caller.joined or caller not in self._door.callers for caller in group):
            self._dismiss(group)  # in the meantime the job has begun to run, or has ended
            return
        self.deliver(with_earlier_findings(report, self.earlier) if self.earlier else report)
        if failed:
            self._stop(group, seating, firsts, report)
            return
        for caller in group:
            caller.release()
        if seating.is_whole and store != "any moment":
            self._dismiss(group)

    async def _report(self, job: Job, agents: dict[str, Caller], deadline: float) -> Report:
        started, clock = datetime.now(timezone.utc), time.monotonic()
        hosts, in_time = [Host(label, label) for label in job.hosts], structs.replace(job, timeout=deadline - clock)
        facts = await measure(Fleet(in_time, hosts, RankTransport(self._door, agents), "rank", lambda _: None))
        return build_report(job, facts, started, time.monotonic() - clock)

    def _stop(self, group: list[Caller], seating: Seating, firsts: dict[str, Caller], report: Report) -> None:
        """Other nodes may have logs of their own, so one rank of each says why."""
        here = identity()
        nodes = {
            host for host, node in report.nodes.items() if node.facts.context and node.facts.context.identity != here
        }
        speakers = {firsts[host] for host in nodes}
        for caller in group:
            caller.tell(watch.STOP, f"the job was stopped{report.because}" if caller in speakers else "")
        self._too_late |= {(*_key(group[0])[:-1], rank) for rank in seating.missing}
        self._dismiss(group)

    def _dismiss(self, group: list[Caller]) -> None:
        for caller in group:
            self._door.dismiss(caller)

    def _known_names(self) -> dict[str, str]:
        nodes = self.earlier.nodes if self.earlier else {}
        return {node.facts.context.hostname: label for label, node in nodes.items() if node.facts.context}


def _key(caller: Caller) -> tuple[object, ...]:
    seat = caller.seat
    return seat.port, seat.file, seat.world_size, seat.restarts, seat.rank


def _state_of_the_store(group: list[Caller], seating: Seating) -> MasterStore:
    if all(caller.seat.store_is_up for caller in group):
        return "up"
    return "to come" if seating.is_whole and not any(caller.released for caller in group) else "any moment"
