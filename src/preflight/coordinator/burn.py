"""The load of a burn-in, on all devices at once.

Nodes that passed the all-reduce together run collectives together, and any other runs by itself. One lost rank would
hold up its whole group, so the group is then ended and started again without it. What the devices have counted is
fetched every few seconds: an interruption or a dead node loses no more than that.
"""

import asyncio
import itertools
import time
from datetime import timedelta

from preflight.agent.records.burn import (
    BurnDevice,
    BurnGroup,
    BurnStage,
    EndBurn,
    Gauges,
    ReadBurn,
    ReadGauges,
    StartBurn,
)
from preflight.agent.records.node import Survey, TakeSurvey
from preflight.agent.records.ranks import EndRound, OpenStore
from preflight.analysis import rounds
from preflight.analysis.routes import routes_of
from preflight.analysis.view import Node
from preflight.coordinator.fleet import Fleet, step
from preflight.coordinator.patience import STARTUP_SECONDS
from preflight.coordinator.ranks import gloo_interface, store_ip
from preflight.coordinator.session import NoAnswer
from preflight.facts import EVERYTHING, Breakdown, BurnRun, NodeBurn
from preflight.job.hosts import fold
from preflight.rules.burn.common import refusal
from preflight.units import count

_CYCLES, _SHORTEST_CYCLE_SECONDS, _LONGEST_CYCLE_SECONDS = 30, 0.25, 5
_POINTS_IN_A_REPORT, _FEWEST_POINTS, _MOST_POINTS = 100_000, 12, 120  # of each measure
_STEP_SECONDS = 30  # beyond a cycle, after which a device hangs
_JOINING_SECONDS_PER_RANK = 0.25
_GRACE_SECONDS = 1  # a crash takes longer to be known than the errors that it causes in other ranks
_LOG_SECONDS = 30
_NODES_READ_EACH_SECOND = 64


@step(adds=["burn", "burn_memory", "burn_copies", "burn_collectives"], disturbs=EVERYTHING)
async def burn_in(fleet: Fleet) -> None:
    if nodes := [node for node in fleet.nodes_for("burn") if not refusal(node)]:
        await _Load(fleet, nodes).run()


class _Load:
    def __init__(self, fleet: Fleet, nodes: list[Node]) -> None:
        duration, cluster = fleet.job.burn_seconds, nodes[0].cluster
        assert duration and cluster.smoke_backend
        self._fleet, self._routes, self._backend = fleet, routes_of(cluster), cluster.smoke_backend
        self._nodes = {node.name: node for node in nodes}
        self._burns = {node.name: NodeBurn() for node in nodes}
        self._started = time.monotonic()
        # The checks before it count towards the duration, but however slow they were, half of it is load.
        seconds = max(fleet.started + duration - self._started, duration / 2)
        self._run = BurnRun(round(seconds, 1))
        self._cycle = min(max(seconds / _CYCLES, _SHORTEST_CYCLE_SECONDS), _LONGEST_CYCLE_SECONDS)
        self._pause = max(1, len(nodes) / _NODES_READ_EACH_SECOND)
        devices = sum(len(self._working(host)) for host in self._nodes)
        self._points = min(max(_POINTS_IN_A_REPORT // devices, _FEWEST_POINTS), _MOST_POINTS)
        self._rounds = itertools.count(-1, -1)  # apart from the all-reduce's

    @property
    def _elapsed(self) -> float:
        return round(time.monotonic() - self._started, 1)

    async def run(self) -> None:
        fleet, hosts = self._fleet, list(self._nodes)
        fleet.measurements.burn = self._run
        for host, burn in self._burns.items():
            fleet.facts.nodes[host].burn = burn
        await asyncio.gather(*map(self._look_at, hosts))
        collectives, proof = "burn_collectives" in fleet.wanted, rounds.proof(fleet.measurements.rounds)
        proven = proof.ranks if collectives and proof else {}
        together, apart = [host for host in hosts if host in proven], [host for host in hosts if host not in proven]
        watching = [asyncio.ensure_future(each) for each in (self._tell_progress(), *map(self._watch, hosts))]
        try:
            await asyncio.gather(self._load(together, True), *(self._load([host], False) for host in apart))
        finally:
            self._run.seconds = self._elapsed
            for task in watching:
                task.cancel()
        await asyncio.gather(*map(self._look_at, hosts))
        self._run.finished = True

    def _working(self, host: str) -> list[int]:
        """Local ranks: one for each GPU or CPU, less those that have failed."""
        node, devices = self._nodes[host], self._nodes[host].ranks
        if self._backend != "nccl" and not node.job.nproc_per_node and node.facts.host:
            devices = max(1, int(node.facts.host.usable_cpus or 1))
        failed = {device.local_rank for device in self._burns[host].devices if device.failed_alone}
        return [local_rank for local_rank in range(devices) if local_rank not in failed]

    def _able(self, hosts: list[str]) -> dict[str, list[int]]:
        troubles = {host: self._fleet.facts.nodes[host].troubles for host in hosts if self._fleet.alive(host)}
        return {host: own for host in troubles if "burn" not in troubles[host] and (own := self._working(host))}

    async def _load(self, hosts: list[str], collectives: bool) -> None:
        while group := self._able(hosts):
            if not (failure := await self._run_once(group, collectives)):
                return
            self._run.restarts += 1
            if self._able(hosts) == group:  # nobody failed alone, so see whether each node's own collectives work
                self._run.breakdowns.append(Breakdown(list(group), self._elapsed, failure))
                if collectives:
                    await asyncio.gather(*(self._load([host], len(group) > 1) for host in group))
                return

    async def _run_once(self, group: dict[str, list[int]], collectives: bool) -> str | None:
        """Until the time is up, or the first failure, which it gives."""
        fleet, master, number = self._fleet, next(iter(group)), next(self._rounds)
        try:
            groups = await self._open_store(group, number) if collectives else {}
        except NoAnswer as error:
            return str(error)
        parts = [asyncio.ensure_future(self._follow(host, self._plan(group[host], groups.get(host)))) for host in group]
        failure = None
        try:
            for part in asyncio.as_completed(parts):
                if failure := await part:
                    await asyncio.sleep(_GRACE_SECONDS)
                    break
        finally:
            for part in parts:
                part.cancel()
        await asyncio.gather(*(self._ask(host, EndBurn()) for host in group))
        await fleet.sessions[master].try_ask(EndRound(number), type(None))
        return failure

    async def _open_store(self, group: dict[str, list[int]], number: int) -> dict[str, BurnGroup]:
        """On CPUs only as many processes take part as the all-reduce had, since Gloo connects every pair."""
        members = {host: local_ranks[: self._nodes[host].ranks] for host, local_ranks in group.items()}
        master, size = next(iter(group)), sum(map(len, members.values()))
        if size < 2:
            return {}
        port = await self._fleet.sessions[master].ask(OpenStore(number, STARTUP_SECONDS), int)
        first_ranks = itertools.accumulate(map(len, members.values()), initial=0)
        routes, backend = self._routes, self._backend
        return {
            host: BurnGroup(
                store_ip(routes, master, host), port, size, first, own, gloo_interface(routes, backend, host)
            )
            for (host, own), first in zip(members.items(), first_ranks, strict=False)
        }

    def _plan(self, local_ranks: list[int], group: BurnGroup | None) -> StartBurn:
        # A device that hangs must reach its own deadline before those that wait for it reach theirs.
        load = self._cycle + _STEP_SECONDS
        joining = 3 * STARTUP_SECONDS + _JOINING_SECONDS_PER_RANK * (group.world_size if group else 0)
        patience: dict[BurnStage, float] = {"starting": STARTUP_SECONDS, "joining": joining, "load": load}
        return StartBurn(
            backend=self._backend,
            local_ranks=local_ranks,
            seconds=self._run.planned_seconds - self._elapsed,
            cycle_seconds=self._cycle,
            points=self._points,
            patience=patience | {"collectives": 2 * load},
            memory="burn_memory" in self._fleet.wanted,
            copies="burn_copies" in self._fleet.wanted,
            group=group,
        )

    async def _follow(self, host: str, plan: StartBurn) -> str | None:
        await self._fleet.sessions[host].observe("burn", plan, type(None))
        while "burn" not in self._fleet.facts.nodes[host].troubles and await self._ask(host, ReadBurn(self._pause)):
            devices = [device for device in self._burns[host].devices if device.local_rank in plan.local_ranks]
            if trouble := next((device.trouble for device in devices if device.trouble), None):
                return trouble.detail
            if all(device.stage == "done" for device in devices):
                return None
        return "a node gave no answer"

    async def _ask(self, host: str, request: ReadBurn | EndBurn) -> bool:
        if devices := await self._fleet.sessions[host].observe("burn", request, list[BurnDevice]):
            self._burns[host].devices = devices
        return bool(devices)

    async def _watch(self, host: str) -> None:
        for turn in itertools.count(1):
            await asyncio.sleep(self._pause)
            await (self._read_gauges if turn % max(1, _LOG_SECONDS // self._pause) else self._look_at)(host)

    async def _read_gauges(self, host: str, fresh: bool = False) -> None:
        if self._backend == "nccl":
            gauges = await self._fleet.sessions[host].observe("gauges", ReadGauges(self._points, fresh), list[Gauges])
            self._burns[host].gauges = gauges or self._burns[host].gauges

    async def _look_at(self, host: str) -> None:
        """The sensors, the ports' counters and the kernel log."""
        await self._read_gauges(host, fresh=True)  # or the load's last second would go unseen
        burn, facts = self._burns[host], self._nodes[host].facts
        probes = ["counters"] * bool(facts.adapters) + ["kernel_log"] * (self._backend == "nccl")
        if probes and (taken := await self._fleet.sessions[host].try_ask(TakeSurvey(probes), Survey)):
            burn.counters_before = burn.counters_before or taken.counters
            burn.counters_after = taken.counters or burn.counters_after
            burn.kernel_log = taken.kernel_log or burn.kernel_log

    async def _tell_progress(self) -> None:
        while True:
            left = timedelta(seconds=max(0, round(self._run.planned_seconds - self._elapsed)))
            able = self._able(list(self._nodes))
            devices = count(sum(map(len, able.values())), "GPU" if self._backend == "nccl" else "CPU")
            line = f"loading {devices} on {count(len(able), 'node')}, {left} left"
            if troubled := [host for host, burn in self._burns.items() if host not in able or _went_wrong(burn)]:
                line += f"; trouble on {fold(troubled)}"
            self._fleet.progress(line)
            await asyncio.sleep(self._pause)


def _went_wrong(burn: NodeBurn) -> bool:
    return any(device.failed_alone or device.has_erred for device in burn.devices)
