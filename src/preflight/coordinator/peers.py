"""One check between instances that were started on every node, or for every rank. All end with the same verdict."""

import asyncio
import contextlib
import dataclasses
import math
import os
import socket
import time
from collections.abc import Iterator
from datetime import datetime, timezone

import msgspec
from msgspec import structs

from preflight.agent import tcp
from preflight.agent.probes import network
from preflight.coordinator.fleet import Fleet, Progress
from preflight.coordinator.outcome import CheckOutcome, Share
from preflight.coordinator.run import measure, run_check, with_descriptors_for
from preflight.facts import Facts, Measurements, NodeFacts
from preflight.job.hosts import Host
from preflight.job.meeting import Peers
from preflight.job.spec import Access, Job
from preflight.job.understood import A_RANK_PER_GPU
from preflight.report.build import build_report
from preflight.report.model import Report, encodable
from preflight.transport.channel import NodeError
from preflight.transport.peer import roster
from preflight.transport.peer.follower import Follower, NoLeader, PortIsAnothers, leader_at
from preflight.transport.peer.leader import AnotherLeads, Leader
from preflight.transport.peer.messages import TOKEN_VARIABLE

_LEAST_SECONDS = 1  # of checking after a wait that took all the time, so that the absent are still named
_VERDICT_SECONDS = 10  # for a leader whose time is up to end its agents and send its report
_OWN_PORT_SECONDS = 120  # ranks that meet on a port of ours were started together, by srun, mpirun or torchrun


@dataclasses.dataclass
class AmongPeers:
    job: Job
    access: Access
    peers: Peers
    peer_timeout: float
    progress: Progress
    note: Progress
    share: Share
    started: datetime = dataclasses.field(default_factory=lambda: datetime.now(timezone.utc))
    clock: float = dataclasses.field(default_factory=time.monotonic)

    def check(self) -> CheckOutcome:
        peers = self.peers
        if peers.store_is_up or not peers.is_whole_job:  # other nodes start their ranks without waiting for this one
            self.job = structs.replace(self.job, master_store="up" if peers.store_is_up else "any moment")
        self.progress(f"waiting for {peers.least} {'nodes' if peers.local_rank is None else 'ranks'} at {self._place}")
        with with_descriptors_for(peers.most):
            if self._is_to_lead():
                try:
                    listener = _listener(peers)
                except OSError:
                    if peers.hosted_by_rank_0 and asyncio.run(leader_at(peers, _LEAST_SECONDS)) is None:
                        return self._where_the_port_is_taken()
                else:
                    with contextlib.suppress(AnotherLeads):
                        return self._lead(listener)
            return self._follow()

    @property
    def _place(self) -> str:
        return f"{self.peers.address}:{self.peers.meeting_port}"

    @property
    def _time_left(self) -> float | None:
        return self.job.timeout and max(self.clock + self.job.timeout - time.monotonic(), _LEAST_SECONDS)

    @property
    def _wait(self) -> float:
        return min(
            self.peer_timeout, self._time_left or math.inf, _OWN_PORT_SECONDS if self.peers.own_port else math.inf
        )

    def _is_to_lead(self) -> bool:
        if self.peers.hosted_by_rank_0:
            return self.peers.rank == 0
        return _is_here(self.peers.address) if self.peers.is_host is None else self.peers.is_host

    def _lead(self, listener: socket.socket) -> CheckOutcome:
        own, deadline = (
            roster.Instance.this(self.job, self.access, self.peers),
            self.clock + (self.job.timeout or math.inf),
        )
        leader = Leader(self.access, self.peers, own, _token(), deadline)
        with _event_loop() as loop:
            report, shared = loop.run_until_complete(self._check_all(leader, listener)), ""
            try:
                shared = self.share(report)
            finally:
                whole, brief = (msgspec.json.encode(encodable(told)) for told in (report, _in_brief(report)))
                loop.run_until_complete(leader.announce(whole, brief, shared))
        return CheckOutcome(report, shared)

    async def _check_all(self, leader: Leader, listener: socket.socket) -> Report:
        await leader.assemble(listener, self._wait, _is_here(self.peers.address))
        # Each instance applies its own variables, so here they count as the node's.
        job = structs.replace(
            self.job,
            hosts=[*leader.nodes, *leader.absent],
            env={},
            nproc_per_node=None,
            ranks_by_host=roster.ranks_by_host(leader.nodes),
            tasks=roster.tasks_by_host(leader.nodes),
            meeting=leader.meeting,
        )
        if job.tasks and job.launch:
            assumed = [assumption for assumption in job.launch.assumed if assumption != A_RANK_PER_GPU]
            job.launch = structs.replace(job.launch, assumed=assumed)
        if leader.absent and self.peers.own_port:  # the job doesn't need that port, so this says nothing about it
            self.note(f"{len(leader.absent)} of {self.peers.most} ranks did not reach {self._place}; checking the rest")
            job = structs.replace(_beside_running_ranks(job), hosts=list(leader.nodes))
        if any(task.gpus != tasks[0].gpus for tasks in job.tasks.values() for task in tasks):
            self.note("the ranks see different GPUs, and only those of each node's first rank are tried")
        hosts = [Host(label, label) for label in job.hosts]
        left = max(leader.seconds_left, _LEAST_SECONDS) if leader.seconds_left < math.inf else None
        facts = await measure(Fleet(structs.replace(job, timeout=left), hosts, leader, "peer", self.progress))
        return build_report(job, facts, self.started, time.monotonic() - self.clock)

    def _follow(self) -> CheckOutcome:
        job, peers, left = self.job, self.peers, self._time_left
        following = Follower(structs.replace(job, timeout=left), self.access, peers, _token()).follow(self._wait)
        try:
            report, told = asyncio.run(asyncio.wait_for(following, left and left + _VERDICT_SECONDS))
        except (PortIsAnothers, NodeError) as error:
            if peers.own_port and isinstance(error, PortIsAnothers | NoLeader):
                return self._this_node_alone(f"no preflight answered at {self._place}", _beside_running_ranks(job))
            if isinstance(error, PortIsAnothers):
                why = f"the job seems to be running at {self._place} already"
                return self._this_node_alone(why, _beside_running_ranks(job))
            label = "rank0" if peers.hosted_by_rank_0 else peers.address
            return self._without_a_leader(label, NodeFacts(transport="peer", failure=error.failure), Measurements())
        except asyncio.TimeoutError:
            return self._without_a_leader(job.hosts[0], NodeFacts(transport="peer"), Measurements(timed_out=True))
        return CheckOutcome(msgspec.json.decode(report, type=Report), told.shared, False, told.first_on_node)

    def _where_the_port_is_taken(self) -> CheckOutcome:
        why = f"port {self.peers.meeting_port} is taken, so the others cannot join"
        as_the_master = structs.replace(self.job, master_addr=None)  # where the port is the job's, that is to fail
        return self._this_node_alone(why, _beside_running_ranks(self.job) if self.peers.own_port else as_the_master)

    def _this_node_alone(self, why: str, job: Job) -> CheckOutcome:
        self.note(f"{why}; checking this node alone")
        if self.peers.on_node:
            on_node = dataclasses.replace(self.peers.on_node, is_whole_job=True)  # `job` says how things stand
            return dataclasses.replace(self, job=job, peers=on_node).check()
        # Ranks that couldn't even meet on their node must not all load its GPUs.
        job = structs.replace(job, timeout=self._time_left, passive=job.passive or bool(self.peers.local_rank))
        return self._by_itself(run_check(job, dataclasses.replace(self.access, transport="local"), self.progress))

    def _without_a_leader(self, label: str, facts: NodeFacts, measurements: Measurements) -> CheckOutcome:
        job, seconds = structs.replace(self.job, hosts=[label]), time.monotonic() - self.clock
        return self._by_itself(build_report(job, Facts({label: facts}, measurements), self.started, seconds))

    def _by_itself(self, report: Report) -> CheckOutcome:
        return CheckOutcome(report, self.share(report), first_on_node=not self.peers.local_rank)


def _token() -> str:
    return os.environ.get(TOKEN_VARIABLE, "")


def _listener(peers: Peers) -> socket.socket:
    if peers.own_port and not peers.on_node:  # no other node is expected
        return socket.create_server((peers.address, peers.own_port))
    return tcp.bind(peers.meeting_port, shared=False)


def _beside_running_ranks(job: Job) -> Job:
    return job if job.master_store == "up" else structs.replace(job, master_store="any moment")


def _in_brief(report: Report) -> Report:
    """Enough to decide whether the job starts, and small enough to send to thousands of ranks."""
    job = structs.replace(report.job, tasks={}, ranks_by_host={}, meeting=None)
    problems = [finding for finding in report.findings if finding.is_problem]
    return structs.replace(report, job=job, findings=problems, nodes={}, measurements=Measurements())


@contextlib.contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """One that can rest between two calls with its connections open, as asyncio.run's cannot."""
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        try:
            yield loop
        finally:
            for task in (tasks := asyncio.all_tasks(loop)):
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks))


def _is_here(name: str) -> bool:
    return name == socket.gethostname() or any(map(network.can_bind, network.resolve(name)))
