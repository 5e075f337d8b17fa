"""Which flows are slow, over TCP and RDMA. The coordinator measures them again, and checks name what stays so."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from msgspec import Struct

from preflight.analysis.pairing import Way
from preflight.analysis.routes import routes_of
from preflight.analysis.suspects import Lane, Suspect
from preflight.analysis.view import MIN_TO_COMPARE, Cluster, Node, lasting, remembered
from preflight.analysis.wiring import Wiring, wiring_of
from preflight.models.hca import AdapterPort

_SURE_AFTER = 2  # measurements alone
# The share of the usual rate under which a flow is slow. Where processors do the work, their load sets the rate.
_OF_TCP, _OF_SOFTWARE, _IN_A_CHECK, _IN_A_BURN = 0.2, 1 / 3, 0.75, 0.9
_PCIE_PAYLOAD = 0.78  # of the raw rate: Gen4 x16 carries 200 Gb/s


class Flow(NamedTuple):
    rail: int
    source: str
    target: str


class Peerage(NamedTuple):
    """Flows that should be as fast as each other."""

    share: float
    line: float = 0  # bytes per second, if the ports have a rate to be held to
    gpu_ends: int = 0
    to_itself: bool = False
    rail: int = 0  # of TCP, whose interfaces need not be alike


class Rate(Struct, gc=False):
    """Noise only ever slows a flow, so its best is the truest."""

    peerage: Peerage
    in_company: float = 0
    best: float = 0
    tries_alone: int = 0
    exact_alone: int = 0  # those that were no mere lower bound
    error: str | None = None

    def add(self, bytes_per_second: float, alone: bool, exact: bool = True) -> None:
        if bytes_per_second > self.best:
            self.best = bytes_per_second
        if alone:
            self.tries_alone += 1
            self.exact_alone += exact
        elif not self.in_company:
            self.in_company = bytes_per_second

    @property
    def is_sure(self) -> bool:
        return self.exact_alone >= _SURE_AFTER


@dataclass(eq=False)
class Rates:
    flows: Mapping[Flow, Rate]
    ports: Mapping[int, Mapping[str, str]]  # by rail and host
    wiring: Wiring
    by_port: bool  # a port may have a leaf of its own
    ceilings: Mapping[float, float]  # by line rate: the most that such ports can usually carry

    @cached_property
    def _senders(self) -> dict[Peerage, list[float]]:
        """The best of each port while all sent at once, from the slowest up."""
        best: dict[Peerage, dict[int, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
        for (rail, source, _), rate in self.flows.items():
            own = best[rate.peerage][rail]
            if rate.in_company >= own.get(source, 0):
                own[source] = rate.in_company
        return {
            peerage: sorted(each for own in rails.values() for each in own.values()) for peerage, rails in best.items()
        }

    @cached_property
    def usual(self) -> dict[Peerage, float]:
        """Above the median, since one bad switch may have half of the ports."""
        return {peerage: rates[len(rates) * 2 // 3] for peerage, rates in self._senders.items()}

    @cached_property
    def expected(self) -> dict[Peerage, float]:
        """The usual rate; or the line's, as far as some port shows that it can be had."""
        return {
            peerage: max(
                self.usual[peerage] if len(rates) >= MIN_TO_COMPARE else 0,
                min(rates[-1], self.ceilings.get(peerage.line, 0)),
            )
            for peerage, rates in self._senders.items()
        }

    def is_slow(self, rate: Rate) -> bool:
        return not rate.best or rate.best < rate.peerage.share * self.expected[rate.peerage]

    @cached_property
    def lanes(self) -> list[Lane]:
        ways: dict[tuple[int, bool], list[Way]] = defaultdict(list)
        for (rail, source, target), rate in self.flows.items():
            ways[rail, self.is_slow(rate)].append((source, target))
        return [
            Lane(rail, len(self.ports), ports, self._chains(ports), ways[rail, False], ways[rail, True])
            for rail, ports in sorted(self.ports.items())
        ]

    def _chains(self, ports: Mapping[str, str]) -> Mapping[str, tuple[str, ...]]:
        return self.wiring.chains(ports if self.by_port else dict.fromkeys(ports, ""))

    def of(self, lane: Lane, way: Way) -> Rate:
        return self.flows[Flow(lane.rail, *way)]

    @cached_property
    def explained(self) -> tuple[list[Suspect], list[tuple[Lane, Way]]]:
        """What is surely slow: parts, and single flows."""
        suspects, stray = [], []
        for lane in (lane for lane in self.lanes if lane.bad and any(rate.best for rate in self.flows.values())):
            sure = {way for way in lane.bad if self.of(lane, way).is_sure}
            named, left = lane.explain(sure)
            suspects += named
            stray += [(lane, way) for way in left if way in sure]
        return suspects, stray

    @cached_property
    def short_of_the_line(self) -> dict[float, list[Flow]]:
        """By line rate, where no flow comes near it: all flows, the fastest first."""
        by_line = defaultdict(list)
        reached = {0.0}
        for flow, rate in self.flows.items():
            line = rate.peerage.line
            if line in reached or rate.best >= rate.peerage.share * self.ceilings[line]:
                reached.add(line)
            elif rate.best:
                by_line[line].append(flow)
        short = by_line.keys() - reached
        return {line: sorted(by_line[line], key=lambda flow: -self.flows[flow].best) for line in sorted(short)}


@remembered
def tcp_rates(cluster: Cluster) -> Rates:
    routes = routes_of(cluster)
    flows: dict[Flow, Rate] = {}
    ports: dict[int, dict[str, str]] = defaultdict(dict)
    for sent in cluster.measurements.transfers:
        ends = {host: routes.rails(host)[sent.rail :][:1] for host in (sent.source, sent.target)}
        if all(ends.values()):
            ports[sent.rail] |= {host: address.interface for host, (address,) in ends.items()}
            rate = flows.setdefault(Flow(sent.rail, sent.source, sent.target), Rate(Peerage(_OF_TCP, rail=sent.rail)))
            rate.add(sent.bytes_per_second, sent.alone)
    return Rates(flows, ports, wiring_of(cluster), False, {})


@remembered
def rdma_rates(cluster: Cluster) -> Rates:
    measured = {sent.source for sent in cluster.measurements.rdma_flows}
    nodes = [node for node in cluster.nodes if node.name in measured]
    lines = {node.name: _lines(node) for node in nodes}
    share = _IN_A_BURN if cluster.job.burn_seconds else _IN_A_CHECK

    @cache
    def peerage(line: float, gpu_ends: int, to_itself: bool) -> Peerage:
        return Peerage(share if line else _OF_SOFTWARE, line, gpu_ends, to_itself)

    flows: dict[Flow, Rate] = {}
    ports: dict[int, dict[str, str]] = defaultdict(dict)
    for sent in cluster.measurements.rdma_flows:
        rail, source, target = sent.rail, sent.source, sent.target
        try:
            near, far = lines[source][sent.source_port], lines[target][sent.target_port]
        except KeyError:  # a node that was lost since
            continue
        ports[rail][source], ports[rail][target] = sent.source_port, sent.target_port
        first = Rate(peerage(near if near < far else far, sent.gpu_ends, source == target))
        rate = flows.setdefault(Flow(rail, source, target), first)
        rate.add(sent.bytes_per_second, sent.alone, not sent.lower_bound)
        rate.error = sent.error or rate.error
    ceilings = _ceilings(nic for node in nodes for nic in node.open_rdma_ports)
    return Rates(flows, ports, wiring_of(cluster), True, dict(ceilings))


@lasting
def _lines(node: Node) -> dict[str, float]:
    return {nic.name: _line(nic) for nic in node.open_rdma_ports}


def _line(nic: AdapterPort) -> float:
    """A software adapter only borrows its rate from an interface."""
    return nic.gigabits * 1e9 / 8 if nic.adapter.driver else 0


def _ceilings(nics: Iterable[AdapterPort]) -> Iterator[tuple[float, float]]:
    """Machines are built with ports faster than their slots. One slot that is worse than its peers is no excuse."""
    slots = defaultdict(list)
    for nic in nics:
        slots[_line(nic)].append((nic.adapter.pcie_gigabits or math.inf) * _PCIE_PAYLOAD * 1e9 / 8)
    for line, rates in slots.items():
        yield line, min(line, sorted(rates)[len(rates) // 2])
