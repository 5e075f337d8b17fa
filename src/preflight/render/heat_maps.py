"""What was measured between nodes, as squares of a size that can be read.

In a large cluster a cell stands for the pairs between two blocks of nodes and shows the worst, so no fault is
averaged away.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from preflight.analysis.fabric import Fabric
from preflight.analysis.rates import Rates, rdma_rates, tcp_rates
from preflight.analysis.routes import routes_of
from preflight.analysis.view import Cluster
from preflight.facts import Connection
from preflight.report.model import Report
from preflight.units import bit_rate, count

MAX_SIDE = 64
_LABEL_LENGTH = 16
SHADES = 5  # each twice as slow as the one before, the first being the usual speed


@dataclass(frozen=True)
class Reading:
    source: str
    target: str
    said: str
    cost: float  # the time taken, in any unit; infinite if nothing got through


@dataclass(frozen=True)
class Cell:
    row: int
    column: int
    shade: int | None  # None if something failed
    said: str


@dataclass(frozen=True)
class HeatMap:
    title: str
    usual: str | None  # the median reading, where speed was measured
    block: int  # nodes to a row
    labels: list[str]  # the first node of each row
    cells: list[Cell]


def heat_maps(report: Report) -> list[HeatMap]:
    cluster = Cluster(report.job, report.facts)
    kinds: list[tuple[str, Callable[[Cluster], Iterator[Reading]]]] = [
        ("TCP connections", _connections),
        ("TCP bandwidth", lambda cluster: _flows(tcp_rates(cluster))),
        ("RDMA", _rdma),
        ("RDMA bandwidth", lambda cluster: _flows(rdma_rates(cluster))),
    ]
    return [_binned(title, readings, list(report.nodes)) for title, read in kinds if (readings := list(read(cluster)))]


def _connections(cluster: Cluster) -> Iterator[Reading]:
    """On the job's addresses only: others were dialled in search of a fix, and their failing is no fault."""
    routes = routes_of(cluster)
    return map(_connection, routes.connections(routes.addresses))


def _connection(tried: Connection) -> Reading:
    if tried.outcome != "ok":
        return Reading(tried.source, tried.target, tried.outcome, math.inf)
    if tried.full_size_arrived is False:
        return Reading(tried.source, tried.target, "full-size packets vanish", math.inf)
    return Reading(tried.source, tried.target, f"{round(tried.milliseconds or 0, 2):g} ms", tried.milliseconds or 0)


def _flows(rates: Rates) -> Iterator[Reading]:
    """The slowest rail of each pair, at its best."""
    slowest = {flow[1:]: flow for flow in sorted(rates.flows, key=lambda flow: -rates.flows[flow].best)}
    for flow in slowest.values():
        rate, port = rates.flows[flow].best, f" on {rates.ports[flow.rail][flow.source]}" * (len(rates.ports) > 1)
        yield Reading(flow.source, flow.target, bit_rate(rate) + port, 1 / rate if rate else math.inf)


def _rdma(cluster: Cluster) -> Iterator[Reading]:
    tried = {host for trial in cluster.measurements.rdma for host in (trial.a, trial.b)}
    fabric = Fabric(cluster, [node.name for node in cluster.nodes if node.name in tried])
    for (a, b), trial in fabric.trials.items():
        dead = fabric.unserved(trial)
        said, cost = (f"nothing gets through on {', '.join(dead)}", math.inf) if dead else ("traffic arrives", 0)
        if a != b:
            yield from (Reading(a, b, said, cost), Reading(b, a, said, cost))


def _binned(title: str, readings: list[Reading], hosts: list[str]) -> HeatMap:
    block = math.ceil(len(hosts) / MAX_SIDE)
    position = {host: number // block for number, host in enumerate(hosts)}
    timed = sorted((reading for reading in readings if 0 < reading.cost < math.inf), key=lambda reading: reading.cost)
    usual = timed[len(timed) // 2] if timed else None
    by_cell = defaultdict(list)
    for reading in readings:
        by_cell[position[reading.source], position[reading.target]].append(reading)
    cells = []
    for (row, column), pairs in by_cell.items():
        worst = max(pairs, key=lambda reading: reading.cost)
        among = f" (the worst of {count(len(pairs), 'pair')})" if len(pairs) > 1 else ""
        cells.append(Cell(row, column, _shade(worst, usual), f"{worst.source} to {worst.target}: {worst.said}{among}"))
    return HeatMap(title, usual.said if usual else None, block, list(map(_label, hosts[::block])), cells)


def _label(host: str) -> str:
    """Nodes differ at the end of their own name, before the domain."""
    name = re.sub(r"\.[A-Za-z].*", "", host.rpartition("@")[2])
    return name if len(name) <= _LABEL_LENGTH else "…" + name[1 - _LABEL_LENGTH :]


def _shade(reading: Reading, usual: Reading | None) -> int | None:
    if reading.cost == math.inf:
        return None
    return min(int(math.log2(max(reading.cost / usual.cost, 1))), SHADES - 1) if usual else 0
