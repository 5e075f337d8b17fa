"""Real RDMA traffic between nodes. Every port meets every port, so rails are found by what reaches what."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from preflight.agent.records.rdma import ConnectQueues, ExerciseQueues, OpenQueues, QueueAddress, QueueSpec
from preflight.agent.records.wire import Record, Trouble
from preflight.analysis import attribution, pairing
from preflight.analysis.attribution import Pair
from preflight.analysis.fabric import OTHER_LAYER, Fabric
from preflight.analysis.view import Cluster, Node, lasting
from preflight.analysis.wiring import names_of, rails_of, wiring_of
from preflight.coordinator import sweep
from preflight.coordinator.fleet import Fleet, step
from preflight.coordinator.session import NoAnswer
from preflight.facts import NOTHING, RdmaTrial
from preflight.models import gid
from preflight.models.settings import integer

T = TypeVar("T")

_ALL_PAIRS_UP_TO = 8  # a pair of nodes with eight ports each takes 64 queue pairs
_PEERS_AT_ONCE = 8
_PAIRS_AT_ONCE = 2048  # the addresses of their queue pairs take 60 MB here


@dataclass
class _Queues:
    """A host's queue pairs in one batch. Each list is by their number."""

    specs: list[QueueSpec] = field(default_factory=list)
    far_ends: list[tuple["_Queues", int]] = field(default_factory=list)
    addresses: list[QueueAddress] = field(default_factory=list)
    errors: list[str | None] = field(default_factory=list)
    answers: bool = True

    def error(self, number: int) -> str | None:
        far, theirs = self.far_ends[number]
        return self.errors[number] or far.errors[theirs]

    def ready(self) -> list[int]:
        """Those that have failed at neither end."""
        return [
            number
            for number, (far, theirs) in enumerate(self.far_ends)
            if far.answers and not (self.errors[number] or far.errors[theirs])
        ]


@step(adds=["rdma"], disturbs=NOTHING)
async def try_rdma(fleet: Fleet) -> None:
    nodes = {node.name: node for node in fleet.nodes_for("rdma") if node.can_try_rdma}
    hosts = list(nodes)
    fleet.progress("sending RDMA traffic")
    if len(hosts) <= _ALL_PAIRS_UP_TO:
        pairs = attribution.first_pairs(hosts) or [(host, host) for host in hosts]
    else:
        pairs = [attribution.pair(host, hosts[at - stride]) for stride in (1, 2) for at, host in enumerate(hosts)]
        pairs = list(dict.fromkeys([*pairs, *_on_one_leaf(fleet.view(), list(nodes.values()))]))
    await _try(fleet, nodes, pairs)
    results = _results(Fabric(fleet.view(), hosts))
    again = [ends for ends, worked in results.items() if not worked]  # a failure counts only if it repeats
    await _try(fleet, nodes, again + attribution.further_pairs(hosts, results))
    if fleet.job.burn_seconds:
        await _sweep(fleet, nodes)
    await asyncio.gather(*(fleet.sessions[host].try_ask(OpenQueues([]), list[QueueAddress]) for host in hosts))


def _on_one_leaf(cluster: Cluster, nodes: list[Node]) -> Iterator[Pair]:
    """Neighbours there, which tell a cut uplink from a dead leaf."""
    for rail in rails_of(nodes) if cluster.measurements.topology else ():
        chains = wiring_of(cluster).chains(names_of(rail))
        yield from (attribution.pair(*way) for way in pairing.within_leaves(list(chains), chains, 1))


def _results(fabric: Fabric) -> dict[Pair, bool]:
    return {ends: worked and not fabric.crossed.get(ends) for ends, worked in fabric.results.items()}


async def _sweep(fleet: Fleet, nodes: dict[str, Node]) -> None:
    """Pairs that work at the first try are only counted."""
    cluster, measured, hosts = fleet.view(), fleet.measurements, list(nodes)
    results = _results(Fabric(cluster, hosts))
    for pairs in sweep.untried(fleet, attribution.Reach(hosts, results).main, results, _PEERS_AT_ONCE):
        start = len(measured.rdma)
        await _try(fleet, nodes, pairs)
        new = _results(Fabric(cluster, hosts, measured.rdma[start:]))
        del measured.rdma[start:]
        measured.more_pairs["rdma"] = measured.more_pairs.get("rdma", 0) + sum(new.values())
        await _try(fleet, nodes, [ends for ends, worked in new.items() if not worked])


@lasting
def queue_specs(node: Node) -> dict[str, QueueSpec]:
    """By the name of each open port."""
    return {
        nic.name: QueueSpec(nic.adapter.name, nic.port.number, gid.index(nic.port, node.env, node.nccl_version))
        for nic in node.open_rdma_ports
    }


def connect_request(node: Node, peers: list[QueueAddress | None]) -> ConnectQueues:
    return ConnectQueues(peers, *_service(node))


@lasting
def _service(node: Node) -> list[int]:
    return [max(0, integer(node.env.get(f"NCCL_IB_{name}"), 0)) for name in ("SL", "TC", "PKEY")]


async def _try(fleet: Fleet, nodes: dict[str, Node], pairs: list[Pair]) -> None:
    while pairs:
        load: dict[str, int] = defaultdict(int)
        now: list[Pair] = []
        later: list[Pair] = []
        for a, b in pairs:
            (now if max(load[a], load[b]) < _PEERS_AT_ONCE else later).append((a, b))
            load[a], load[b] = load[a] + 1, load[b] + 1
        for start in range(0, len(now), _PAIRS_AT_ONCE):
            await _Batch(fleet, nodes, now[start : start + _PAIRS_AT_ONCE]).run()
        pairs = later


class _Batch:
    def __init__(self, fleet: Fleet, nodes: dict[str, Node], pairs: list[Pair]) -> None:
        self._fleet, self._nodes = fleet, nodes
        self._need_route_header: set[str] = set()
        self._queues: dict[str, _Queues] = defaultdict(_Queues)
        self._numbers = {(a, b): self._join(a, b) for a, b in pairs}

    def _join(self, a: str, b: str) -> list[list[int | None]]:
        """By port of a and then of b, the number of a's queue pair, if the two have one link layer."""
        mine, theirs, far_ports = self._queues[a], self._queues[b], self._ports(b)
        numbers: list[list[int | None]] = []
        for near, layer in self._ports(a):
            row: list[int | None] = []
            numbers.append(row)
            for far, far_layer in far_ports:
                if layer != far_layer:
                    row.append(None)
                    continue
                row.append(number := len(mine.specs))
                mine.specs.append(near)
                mine.far_ends.append((theirs, len(theirs.specs)))
                theirs.specs.append(far)
                theirs.far_ends.append((mine, number))
        return numbers

    def _ports(self, host: str) -> list[tuple[QueueSpec, str | None]]:
        node = self._nodes[host]
        layers = (nic.port.link_layer for nic in node.open_rdma_ports)
        return list(zip(queue_specs(node).values(), layers, strict=True))

    async def run(self) -> None:
        queues = self._queues
        for own in queues.values():
            own.errors = [None] * len(own.specs)
        for stage in (self._open, self._connect, self._exercise):
            await asyncio.gather(*(stage(host, own) for host, own in queues.items() if own.specs and own.answers))
        for (a, b), numbers in self._numbers.items():
            if queues[a].answers and queues[b].answers:
                ports_a, ports_b = (list(queue_specs(self._nodes[host])) for host in (a, b))
                errors = [[OTHER_LAYER if at is None else queues[a].error(at) for at in row] for row in numbers]
                demanding = [host for host in dict.fromkeys((a, b)) if host in self._need_route_header]
                self._fleet.measurements.rdma.append(RdmaTrial(a, b, ports_a, ports_b, errors, demanding))
        for own in queues.values():
            own.far_ends.clear()  # or they would hold each other until the collector's rare full pass

    async def _open(self, host: str, own: _Queues) -> None:
        own.addresses = await self._ask(host, OpenQueues(own.specs), list[QueueAddress]) or []
        if refused := next((address.error for address in own.addresses if address.error), None):
            self._give_up(host, refused)  # nothing was sent, so this says nothing about the links
        if any(address.needs_route_header for address in own.addresses):
            self._need_route_header.add(host)

    async def _connect(self, host: str, own: _Queues) -> None:
        peers: list[QueueAddress | None] = [None] * len(own.specs)
        for number in own.ready():
            far, theirs = own.far_ends[number]
            peers[number] = far.addresses[theirs] if theirs < len(far.addresses) else None
        errors = await self._ask(host, connect_request(self._nodes[host], peers), list[str | None]) or []
        own.errors[: len(errors)] = errors

    async def _exercise(self, host: str, own: _Queues) -> None:
        ready = own.ready()
        errors = await self._ask(host, ExerciseQueues(ready), list[str | None]) or []
        for number, error in zip(ready, errors, strict=False):
            own.errors[number] = error

    async def _ask(self, host: str, request: Record, answer: type[T]) -> T | None:
        try:
            return await self._fleet.sessions[host].ask(request, answer)
        except NoAnswer as error:
            self._give_up(host, str(error))
            return None

    def _give_up(self, host: str, reason: str) -> None:
        self._queues[host].answers = False
        self._fleet.facts.nodes[host].troubles["queue pair"] = Trouble("error", reason)
