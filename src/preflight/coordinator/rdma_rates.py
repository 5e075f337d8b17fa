"""Timing RDMA writes: each port to itself, and then to partners on its rail."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from preflight.agent.records.rdma import (
    ConnectStreams,
    OpenedStreams,
    OpenStreams,
    QueueSpec,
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
from preflight.analysis.wiring import rails_of, wiring_of
from preflight.coordinator.fleet import Fleet, step
from preflight.coordinator.rates import measure_suspects
from preflight.coordinator.rdma import connect_request, queue_specs
from preflight.facts import NETWORK, Disturbs, RdmaFlow
from preflight.models.hca import AdapterPort

T = TypeVar("T")

_BRIEF_SECONDS, _ALONE_SECONDS, _LONGEST_SECONDS = 0.015, 0.1, 1.0
_SOFTWARE_SECONDS = 0.5  # at the least: such an adapter is a thousand times slower
_SHARE_OF_A_BURN = 0.03
_TURNS = 11  # to itself, and two or three for each of four rounds
_ROCE_QUEUES = 4  # each takes a single path through the switches


@dataclass(eq=False, slots=True)
class _Port:
    host: str
    name: str
    spec: QueueSpec
    gpu: str | None  # the UUID of the one whose memory to use
    in_hardware: bool
    queues: int  # for each flow that it sends


_End = tuple[_Port, slice]  # of a flow, with the numbers of its queues there
_Opened = dict[str, dict[str, OpenedStreams]]  # by host and port


# "rates" says only that nothing is left to time, and a check that needs no more than that causes no writes.
@step(adds=["rdma_flows", "rates"], disturbs=NETWORK | Disturbs.PROCESSORS)
async def measure_rdma_rates(fleet: Fleet) -> None:
    nodes = [node for node in fleet.nodes_for("rdma_flows") if node.can_try_rdma]
    fabric = Fabric(fleet.view(), [node.name for node in nodes]) if nodes else None
    if fabric and (nodes := [node for node in nodes if node.name in fabric.trials_of]):
        await _Writer(fleet, nodes, fabric).run()


class _Writer:
    def __init__(self, fleet: Fleet, nodes: list[Node], fabric: Fabric) -> None:
        self._fleet, self._nodes = fleet, {node.name: node for node in nodes}
        self._reach = Reach(list(self._nodes), {(a, b): worked for (a, b), worked in fabric.results.items() if a != b})
        dead = {node.name: fabric.dead_ports(node.name) for node in nodes}
        self._rails = [
            {host: self._port(host, nic) for host, nic in rail.items() if nic.name not in dead[host]}
            for rail in rails_of(nodes)
        ]
        thorough = (fleet.job.burn_seconds or 0) * _SHARE_OF_A_BURN / _TURNS / len(self._rails)
        self._seconds = min(max(thorough, _BRIEF_SECONDS), _LONGEST_SECONDS)

    async def run(self) -> None:
        fleet, wiring = self._fleet, wiring_of(self._fleet.view())
        fleet.progress("timing RDMA writes")
        names = ({host: port.name for host, port in rail.items()} for rail in self._rails)
        plans = [
            [[(host, host) for host in rail], *pairing.rounds_for(list(rail), wiring.chains(rail))] for rail in names
        ]
        for round_ in itertools.zip_longest(*plans, fillvalue=[]):
            await self._measure([Flow(rail, *way) for rail, ways in enumerate(round_) for way in ways], False)
        await measure_suspects(fleet, rdma_rates, self._usable, self._measure)
        await self._ask({host: OpenStreams({}) for host in self._nodes}, dict[str, OpenedStreams])

    def _port(self, host: str, nic: AdapterPort) -> _Port:
        name, in_hardware = nic.name, bool(nic.adapter.driver)
        queues = _ROCE_QUEUES if nic.port.link_layer == "Ethernet" and in_hardware else 1
        return _Port(host, name, queue_specs(self._nodes[host])[name], self._gpu_for(host, nic), in_hardware, queues)

    def _gpu_for(self, host: str, nic: AdapterPort) -> str | None:
        """That of the job's GPUs which NCCL would let the port reach, if the job lets us load it."""
        node = self._nodes[host]
        by_rank = zip(ports.job_gpus(node), ports.nearest_by_rank(node), strict=True)
        near = {gpu.bus_id for gpu, nics in by_rank for other in nics if other.adapter is nic.adapter and other == nic}
        near = near or {gpu.bus_id for gpu in ports.job_gpus(node) if ports.beside([gpu], [nic])}
        gpus = [gpu for gpu in node.jobs_gpus if gpu.bus_id in near]
        idle = [gpu.uuid for gpu in gpus if gpu.uuid and not gpu.processes and not gpu.mig_enabled]
        if node.cluster.smoke_backend != "nccl":
            reason = "the GPUs are to be left alone"
        elif node.env.get("NCCL_NET_GDR_LEVEL", "").upper() in ("0", "LOC"):
            reason = "NCCL_NET_GDR_LEVEL turns GPUDirect off"
        elif gpus and gpus[0].vendor != "nvidia":
            reason = f"preflight can't write from the memory of {node.vendor.name}'s GPUs"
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
        wanted: dict[str, dict[str, StreamPort]] = defaultdict(dict)
        links = {flow: self._reserve(wanted, flow) for flow in flows if self._usable(flow)}
        answers = await self._ask({host: OpenStreams(its) for host, its in wanted.items()}, dict[str, OpenedStreams])
        opened = self._working(answers)
        links = {
            flow: ends
            for flow, ends in links.items()
            if ends[0][0].name in opened[flow.source] and ends[1][0].name in opened[flow.target]
        }
        await self._connect(opened, links.values())
        for turn in _one_way_at_a_time(list(links)):
            await self._send({flow: links[flow] for flow in turn}, opened, alone)

    async def _connect(self, opened: _Opened, links: Iterable[tuple[_End, _End]]) -> None:
        requests = {
            host: ConnectStreams(
                {name: connect_request(self._nodes[host], [None] * len(end.addresses)) for name, end in its.items()}
            )
            for host, its in opened.items()
            if its
        }
        for ends in links:
            for (near, mine), (far, theirs) in (ends, ends[::-1]):
                requests[near.host].ports[near.name].peers[mine] = opened[far.host][far.name].addresses[theirs]
        await self._ask(requests, dict[str, list[str | None] | None])

    async def _send(self, links: dict[Flow, tuple[_End, _End]], opened: _Opened, alone: bool) -> None:
        # Ports that use the host's memory would compete for it, and for their PCIe switch's way to it.
        at_once = all(end.in_gpu for its in opened.values() for end in its.values())
        requests: dict[str, SendStreams] = defaultdict(lambda: SendStreams({}, at_once))
        for (near, numbers), _ in links.values():
            seconds = max(self._seconds, _ALONE_SECONDS * alone if near.in_hardware else _SOFTWARE_SECONDS)
            requests[near.host].ports[near.name] = Stream(list(range(numbers.start, numbers.stop)), seconds)
        rates = await self._ask(requests, dict[str, StreamRate])
        alive = set(filter(self._fleet.alive, opened))
        for flow, ((near, _), (far, _)) in links.items():
            if near.host in alive and far.host in alive and (rate := rates.get(near.host, {}).get(near.name)):
                sent = RdmaFlow(near.host, far.host, flow.rail, near.name, far.name, round(rate.bytes_per_second))
                sent.gpu_ends = opened[near.host][near.name].in_gpu + opened[far.host][far.name].in_gpu
                sent.alone, sent.lower_bound, sent.error = alone, rate.lower_bound, rate.error
                self._fleet.measurements.rdma_flows.append(sent)

    def _reserve(self, wanted: dict[str, dict[str, StreamPort]], flow: Flow) -> tuple[_End, _End]:
        """Adds the flow's queues to those that are wanted. Gives the sender's end first."""
        rail, ends = self._rails[flow.rail], []
        queues = rail[flow.source].queues
        for port in (rail[flow.source], rail[flow.target]):
            own = wanted[port.host]
            if port.name not in own:
                own[port.name] = StreamPort(port.spec, port.gpu, 0)
            stream = own[port.name]
            stream.queues += queues
            ends.append((port, slice(stream.queues - queues, stream.queues)))
        return ends[0], ends[1]

    def _working(self, answers: _Opened) -> _Opened:
        opened: _Opened = defaultdict(dict)
        for host, its in answers.items():
            facts = self._fleet.facts.nodes[host]
            for name, end in its.items():
                facts.why_host_memory = end.why_not_in_gpu or facts.why_host_memory
                if end.error:
                    facts.troubles["RDMA write"] = Trouble("error", end.error)
                else:
                    opened[host][name] = end
        return opened

    async def _ask(self, requests: Mapping[str, Record], answer: type[T]) -> dict[str, T]:
        sessions = self._fleet.sessions
        asked = (sessions[host].observe("RDMA write", request, answer) for host, request in requests.items())
        return {host: said for host, said in zip(requests, await asyncio.gather(*asked), strict=True) if said}


def _one_way_at_a_time(flows: list[Flow]) -> list[list[Flow]]:
    """A port that receives while it sends is slower at both. Each flow meets two others, so three turns are enough."""
    turns: list[list[Flow]] = [[], [], []]
    busy: list[dict[int, set[str]]] = [defaultdict(set) for _ in turns]  # by rail
    for flow in flows:
        rail, source, target = flow
        for turn, taken in zip(turns, busy, strict=True):
            if source not in (hosts := taken[rail]) and target not in hosts:
                turn.append(flow)
                hosts.update((source, target))
                break
    return [turn for turn in turns if turn]
