"""Real RDMA traffic between nodes. Every port meets every port, so rails are found by what reaches what."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from preflight.agent.records.rdma import ConnectQueues, ExerciseQueues, OpenQueues, QueueAddress, QueueSpec
from preflight.agent.records.wire import Record, Trouble
from preflight.analysis import attribution, pairing
from preflight.analysis.attribution import Pair
from preflight.analysis.fabric import OTHER_LAYER, Fabric
from preflight.analysis.view import Cluster, Node
from preflight.analysis.wiring import names_of, rails_of, wiring_of
from preflight.coordinator import sweep
from preflight.coordinator.fleet import Fleet, step
from preflight.coordinator.session import NoAnswer
from preflight.facts import NOTHING, RdmaTrial
from preflight.models import gid
from preflight.models.hca import AdapterPort
from preflight.models.settings import integer

T = TypeVar("T")

_ALL_PAIRS_UP_TO = 8  # a pair of nodes with eight ports each takes 64 queue pairs
_PEERS_AT_ONCE = 8


@dataclass
class _End:
    host: str
    spec: QueueSpec
    address: QueueAddress | None = None
    error: str | None = None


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


def queue_spec(node: Node, nic: AdapterPort) -> QueueSpec:
    return QueueSpec(nic.adapter.name, nic.port.number, gid.index(nic.port, node.env, node.nccl_version))


def connect_request(node: Node, peers: list[QueueAddress | None]) -> ConnectQueues:
    return ConnectQueues(peers, *(max(0, integer(node.env.get(f"NCCL_IB_{name}"), 0)) for name in ("SL", "TC", "PKEY")))


async def _try(fleet: Fleet, nodes: dict[str, Node], pairs: list[Pair]) -> None:
    while pairs:
        load: dict[str, int] = defaultdict(int)
        now: list[Pair] = []
        later: list[Pair] = []
        for a, b in pairs:
            (now if max(load[a], load[b]) < _PEERS_AT_ONCE else later).append((a, b))
            load[a], load[b] = load[a] + 1, load[b] + 1
        await _Batch(fleet, nodes, now).run()
        pairs = later


class _Batch:
    def __init__(self, fleet: Fleet, nodes: dict[str, Node], pairs: list[Pair]) -> None:
        self._fleet, self._nodes, self._pairs = fleet, nodes, pairs
        self._unanswered: set[str] = set()
        self._need_route_header: set[str] = set()
        self._links: dict[tuple[str, str, str, str], tuple[_End, _End]] = {}
        self._ends: dict[str, list[tuple[_End, _End]]] = defaultdict(list)  # by host: its end, and the far one
        for a, b in pairs:
            for near, far in itertools.product(nodes[a].open_rdma_ports, nodes[b].open_rdma_ports):
                if near.port.link_layer == far.port.link_layer:
                    ends = self._links[a, b, near.name, far.name] = (self._end(a, near), self._end(b, far))
                    self._ends[a].append(ends)
                    self._ends[b].append(ends[::-1])

    def _end(self, host: str, nic: AdapterPort) -> _End:
        return _End(host, queue_spec(self._nodes[host], nic))

    async def run(self) -> None:
        for stage in (self._open, self._connect, self._exercise):
            await asyncio.gather(*(stage(host) for host in self._ends if host not in self._unanswered))
        for a, b in self._pairs:
            if self._unanswered.isdisjoint((a, b)):
                ports_a, ports_b = ([nic.name for nic in self._nodes[host].open_rdma_ports] for host in (a, b))
                errors = [[self._error(a, b, near, far) for far in ports_b] for near in ports_a]
                demanding = [host for host in dict.fromkeys((a, b)) if host in self._need_route_header]
                self._fleet.measurements.rdma.append(RdmaTrial(a, b, ports_a, ports_b, errors, demanding))

    def _error(self, *key: str) -> str | None:
        ends = self._links.get(key)  # type: ignore[arg-type]
        return ends[0].error or ends[1].error if ends else OTHER_LAYER

    def _ready(self, near: _End, far: _End) -> bool:
        return not (near.error or far.error or far.host in self._unanswered)

    async def _open(self, host: str) -> None:
        ends = [near for near, _ in self._ends[host]]
        addresses = await self._ask(host, OpenQueues([end.spec for end in ends]), list[QueueAddress]) or []
        if refused := next((address.error for address in addresses if address.error), None):
            self._give_up(host, refused)  # nothing was sent, so this says nothing about the links
        for end, address in zip(ends, addresses, strict=False):
            end.address = address
        if any(address.needs_route_header for address in addresses):
            self._need_route_header.add(host)

    async def _connect(self, host: str) -> None:
        ends = self._ends[host]
        peers = [far.address if self._ready(near, far) else None for near, far in ends]
        errors = await self._ask(host, connect_request(self._nodes[host], peers), list[str | None]) or []
        for (near, _), error in zip(ends, errors, strict=False):
            near.error = error

    async def _exercise(self, host: str) -> None:
        ends = self._ends[host]
        ready = [number for number, link in enumerate(ends) if self._ready(*link)]
        errors = await self._ask(host, ExerciseQueues(ready), list[str | None]) or []
        for number, error in zip(ready, errors, strict=False):
            ends[number][0].error = error

    async def _ask(self, host: str, request: Record, answer: type[T]) -> T | None:
        try:
            return await self._fleet.sessions[host].ask(request, answer)
        except NoAnswer as error:
            self._give_up(host, str(error))
            return None

    def _give_up(self, host: str, reason: str) -> None:
        self._unanswered.add(host)
        self._fleet.facts.nodes[host].troubles["queue pair"] = Trouble("error", reason)
