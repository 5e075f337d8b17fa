"""Timing RDMA writes: each port to itself, and then to partners on its rail."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

from preflight.agent.records.rdma import (
    ConnectStreams,
    OpenedStreams,
    OpenStreams,
    SendStreams,
    Stream,
    StreamPort,
    StreamRate,
)
from preflight.agent.records.wire import Record, Trouble
from preflight.analysis import pairing, ports
from preflight.analysis.attribution import Reach
from preflight.analysis.fabric import Fabric
from preflight.analysis.rates import Flow, rdma_rates
from preflight.analysis.view import Node
from preflight.analysis.wiring import names_of, rails_of, wiring_of
from preflight.coordinator.fleet import Fleet, step
from preflight.coordinator.rates import measure_suspects
from preflight.coordinator.rdma import connect_request, queue_spec
from preflight.facts import NETWORK, Disturbs, RdmaFlow
from preflight.models.hca import AdapterPort

T = TypeVar("T")
_PortOf = tuple[str, str]  # a host, and the name of one of its ports

_BRIEF_SECONDS, _ALONE_SECONDS, _LONGEST_SECONDS = 0.015, 0.1, 1.0
_SOFTWARE_SECONDS = 0.5  # at the least: such an adapter is a thousand times slower
_SHARE_OF_A_BURN = 0.03
_TURNS = 11  # to itself, and two or three for each of four rounds
_ROCE_QUEUES = 4  # each takes a single path through the switches


# "rates" says only that nothing is left to time, and a check that needs no more than that causes no writes.
@step(adds=["rdma_flows", "rates"], disturbs=NETWORK | Disturbs.PROCESSORS)
async def measure_rdma_rates(fleet: Fleet) -> None:
    nodes = [node for node in fleet.nodes_for("rdma_flows") if node.can_try_rdma]
    fabric = Fabric(fleet.view(), [node.name for node in nodes]) if nodes else None
    if fabric and (nodes := [node for node in nodes if node.name in fabric.errors]):
        await _Writer(fleet, nodes, fabric).run()


class _Writer:
    def __init__(self, fleet: Fleet, nodes: list[Node], fabric: Fabric) -> None:
        self._fleet, self._nodes = fleet, {node.name: node for node in nodes}
        self._reach = Reach(list(self._nodes), {(a, b): worked for (a, b), worked in fabric.results.items() if a != b})
        dead = {node.name: fabric.dead_ports(node.name) for node in nodes}
        self._rails = [
            {host: nic for host, nic in rail.items() if nic.name not in dead[host]} for rail in rails_of(nodes)
        ]
        self._gpus = {(host, nic.name): self._gpu_for(host, nic) for rail in self._rails for host, nic in rail.items()}
        thorough = (fleet.job.burn_seconds or 0) * _SHARE_OF_A_BURN / _TURNS / len(self._rails)
        self._seconds = min(max(thorough, _BRIEF_SECONDS), _LONGEST_SECONDS)

    async def run(self) -> None:
        fleet, wiring = self._fleet, wiring_of(self._fleet.view())
        fleet.progress("timing RDMA writes")
        plans = [
            [[(host, host) for host in rail], *pairing.rounds_for(list(rail), wiring.chains(names_of(rail)))]
            for rail in self._rails
        ]
        for round_ in itertools.zip_longest(*plans, fillvalue=[]):
            await self._measure([Flow(rail, *way) for rail, ways in enumerate(round_) for way in ways], False)
        await measure_suspects(fleet, rdma_rates, self._usable, self._measure)
        await self._ask({host: OpenStreams({}) for host in self._nodes}, dict[str, OpenedStreams])

    def _gpu_for(self, host: str, nic: AdapterPort) -> str | None:
        """That of the job's GPUs which NCCL would let the port reach, if the job lets us load it."""
        node = self._nodes[host]
        near = {gpu.bus_id for gpu in ports.job_gpus(node) if ports.beside([gpu], [nic])}
        nearest = {gpu.bus_id for gpu in ports.job_gpus(node) if nic in ports.nearest(gpu, node.open_rdma_ports)}
        gpus = [gpu for gpu in node.jobs_gpus if gpu.bus_id in (nearest or near)]
        idle = [gpu.uuid for gpu in gpus if gpu.uuid and not gpu.processes and not gpu.mig_enabled]
        if node.cluster.smoke_backend != "nccl":
            reason = "the GPUs are to be left alone"
        elif node.env.get("NCCL_NET_GDR_LEVEL", "").upper() in ("0", "LOC"):
            reason = "NCCL_NET_GDR_LEVEL turns GPUDirect off"
        elif not idle:
            reason = "the GPU is busy or split" if gpus else "no GPU of the job shares the port's PCIe switch"
        else:
            return idle[0]
        self._fleet.facts.nodes[host].why_host_memory = reason
        return None

    def _usable(self, flow: Flow) -> bool:
        joined = flow.source == flow.target or self._reach.joins(flow.source, flow.target)
        return joined and self._fleet.alive(flow.source) and self._fleet.alive(flow.target)

    async def _measure(self, flows: list[Flow], alone: bool) -> None:
        """With new queue pairs each time: one that has failed stays so."""
        flows = list(filter(self._usable, flows))
        wanted: dict[str, dict[str, StreamPort]] = defaultdict(dict)
        queues = {flow: [self._reserve(wanted, flow, host) for host in (flow.source, flow.target)] for flow in flows}
        opened = await self._ask({host: OpenStreams(its) for host, its in wanted.items()}, dict[str, OpenedStreams])
        ends = self._working_ends(opened)
        queues = {flow: its for flow, its in queues.items() if all(end in ends for end in self._ends(flow))}
        await self._connect(ends, queues)
        for turn in _one_way_at_a_time(list(queues)):
            await self._send({flow: queues[flow][0] for flow in turn}, ends, alone)

    async def _connect(self, ends: dict[_PortOf, OpenedStreams], queues: dict[Flow, list[list[int]]]) -> None:
        requests: dict[str, ConnectStreams] = defaultdict(lambda: ConnectStreams({}))
        for (host, port), end in ends.items():
            requests[host].ports[port] = connect_request(self._nodes[host], [None] * len(end.addresses))
        for flow, numbers in queues.items():
            sides = list(zip(self._ends(flow), numbers, strict=True))
            for ((host, port), mine), (far, theirs) in (sides, sides[::-1]):
                for own, other in zip(mine, theirs, strict=True):
                    requests[host].ports[port].peers[own] = ends[far].addresses[other]
        await self._ask(requests, dict[str, list[str | None] | None])

    async def _send(self, queues: dict[Flow, list[int]], ends: dict[_PortOf, OpenedStreams], alone: bool) -> None:
        # Ports that use the host's memory would compete for it, and for their PCIe switch's way to it.
        at_once = all(end.in_gpu for end in ends.values())
        requests: dict[str, SendStreams] = defaultdict(lambda: SendStreams({}, at_once))
        for flow, numbers in queues.items():
            nic = self._rails[flow.rail][flow.source]
            seconds = max(self._seconds, _ALONE_SECONDS * alone if nic.adapter.driver else _SOFTWARE_SECONDS)
            requests[flow.source].ports[nic.name] = Stream(numbers, seconds)
        rates = await self._ask(requests, dict[str, StreamRate])
        for flow in filter(self._usable, queues):
            near, far = self._ends(flow)
            if rate := rates.get(flow.source, {}).get(near[1]):
                sent = RdmaFlow(flow.source, flow.target, flow.rail, near[1], far[1], round(rate.bytes_per_second))
                sent.gpu_ends, sent.alone = ends[near].in_gpu + ends[far].in_gpu, alone
                sent.lower_bound, sent.error = rate.lower_bound, rate.error
                self._fleet.measurements.rdma_flows.append(sent)

    def _ends(self, flow: Flow) -> list[_PortOf]:
        return [(host, self._rails[flow.rail][host].name) for host in (flow.source, flow.target)]

    def _reserve(self, wanted: dict[str, dict[str, StreamPort]], flow: Flow, host: str) -> list[int]:
        """The numbers of the queues for this end of the flow."""
        rail = self._rails[flow.rail]
        nic, sender = rail[host], rail[flow.source]
        if nic.name not in wanted[host]:
            wanted[host][nic.name] = StreamPort(queue_spec(self._nodes[host], nic), self._gpus[host, nic.name], 0)
        port = wanted[host][nic.name]
        first = port.queues
        port.queues += _ROCE_QUEUES if sender.port.link_layer == "Ethernet" and sender.adapter.driver else 1
        return list(range(first, port.queues))

    def _working_ends(self, opened: dict[str, dict[str, OpenedStreams]]) -> dict[_PortOf, OpenedStreams]:
        ends = {}
        for host, its in opened.items():
            facts = self._fleet.facts.nodes[host]
            for port, end in its.items():
                facts.why_host_memory = end.why_not_in_gpu or facts.why_host_memory
                if end.error:
                    facts.troubles["RDMA write"] = Trouble("error", end.error)
                else:
                    ends[host, port] = end
        return ends

    async def _ask(self, requests: Mapping[str, Record], answer: type[T]) -> dict[str, T]:
        sessions = self._fleet.sessions
        asked = (sessions[host].observe("RDMA write", request, answer) for host, request in requests.items())
        return {host: said for host, said in zip(requests, await asyncio.gather(*asked), strict=True) if said}


def _one_way_at_a_time(flows: list[Flow]) -> list[list[Flow]]:
    """A port that receives while it sends is slower at both. Each flow meets two others, so three turns are enough."""
    turns: list[list[Flow]] = [[], [], []]
    busy: set[tuple[int, int, str]] = set()
    for flow in flows:
        ends = (flow.source, flow.target)
        turn = next(turn for turn in range(3) if busy.isdisjoint((turn, flow.rail, host) for host in ends))
        turns[turn].append(flow)
        busy.update((turn, flow.rail, host) for host in ends)
    return [turn for turn in turns if turn]
