"""The devices of a burn-in beside their peers: how fast each was, and how that changed as it ran."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from preflight.agent.records.burn import BurnDevice, Gauges, Measure
from preflight.agent.records.gpu import Gpu
from preflight.analysis.view import MEASUREMENTS_TO_ACCUSE, MIN_TO_COMPARE, Cluster, Node, remembered
from preflight.job.profile import BurnFloor

T = TypeVar("T")

FLOOR_FIELDS: dict[Measure, str] = {
    "arithmetic": "tflops",
    "memory": "memory",
    "to device": "to_device",
    "to host": "to_host",
}


@dataclass(frozen=True, eq=False)
class Burnt:
    """One device that was loaded."""

    node: Node
    state: BurnDevice
    gpu: Gpu | None

    @property
    def kind(self) -> Hashable:
        """Equal for devices that run the same kernels on the same model."""
        return self.state.model, self.state.build

    @property
    def bus_id(self) -> str | None:
        return self.gpu.bus_id if self.gpu else None

    @property
    def driver(self) -> str | None:
        reading = self.node.driver
        return reading.driver if self.gpu and reading else None

    @cached_property
    def gauges(self) -> Gauges | None:
        sampled = self.node.facts.burn.gauges if self.node.facts.burn else []
        return next((gauges for gauges in sampled if gauges.bus_id == self.bus_id), None)


@dataclass(frozen=True, eq=False)
class Unit:
    """What has one speed: a GPU, or the usual core of a node, since cores share their clocks and memory."""

    devices: list[Burnt]

    @property
    def first(self) -> Burnt:
        return self.devices[0]

    def series(self, measure: Measure) -> list[float]:
        found = [device.state.series[measure].values for device in self.devices if measure in device.state.series]
        return found[0] if len(found) == 1 else [statistics.median_high(values) for values in side_by_side(found)]

    def level(self, measure: Measure) -> float | None:
        """GPUs share their way to the host, so there the best counts: when no neighbour was copying."""
        values = self.series(measure)
        if len(values) < MEASUREMENTS_TO_ACCUSE:
            return None
        return max(values) if measure in ("to device", "to host") else statistics.median(values)

    @cached_property
    def kept(self) -> float | None:
        """Its arithmetic rate in the last third of the run, as a fraction of that in the first."""
        ends = thirds(self.series("arithmetic"))
        return statistics.median(ends[1]) / statistics.median(ends[0]) if ends else None

    def floor(self, measure: Measure) -> float | None:
        floors = self.first.node.rules.floors.burn
        names = [name for name in floors if name.lower() in self.first.state.model.lower()]
        floor: float | None = getattr(floors[max(names, key=len)] if names else BurnFloor(), FLOOR_FIELDS[measure])
        return floor


def side_by_side(series: Iterable[list[float]]) -> list[list[float]]:
    """For each of evenly spaced moments, what every series had then."""
    filled = list(filter(None, series))
    moments = statistics.median_low(map(len, filled)) if filled else 0
    return [[values[moment * len(values) // moments] for values in filled] for moment in range(moments)]


def thirds(values: list[float]) -> tuple[list[float], list[float]] | None:
    """The first and the last, if there is enough of each."""
    third = len(values) // 3
    return (values[:third], values[-third:]) if third >= 2 else None


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@remembered
def devices_of(node: Node) -> list[Burnt]:
    on_gpus = node.cluster.smoke_backend == "nccl"
    states = node.facts.burn.devices if node.facts.burn else []
    return [Burnt(node, state, node.gpu_of(state.local_rank) if on_gpus else None) for state in states]


@remembered
def units_of(node: Node) -> list[Unit]:
    devices = devices_of(node)
    if node.cluster.smoke_backend == "nccl":
        return [Unit([device]) for device in devices]
    return [Unit(devices)] if devices else []


@remembered
def devices_by_kind(cluster: Cluster) -> dict[Hashable, list[Burnt]]:
    """With those of nodes that were lost: what they did until then is evidence too."""
    return grouped((device for node in cluster.all_nodes.values() for device in devices_of(node)), lambda d: d.kind)


@remembered
def units_by_kind(cluster: Cluster) -> dict[Hashable, list[Unit]]:
    return grouped((unit for node in cluster.all_nodes.values() for unit in units_of(node)), lambda u: u.first.kind)


@dataclass(frozen=True)
class Usual:
    value: float
    among: int

    @property
    def has_peers(self) -> bool:
        return self.among >= MIN_TO_COMPARE


@remembered
def _usuals(cluster: Cluster) -> dict[tuple[Hashable, Measure | None], Usual]:
    found = {}
    for kind, units in units_by_kind(cluster).items():
        for measure in (*FLOOR_FIELDS, None):
            if values := list(filter(None, (unit.level(measure) if measure else unit.kept for unit in units))):
                found[kind, measure] = Usual(statistics.median_high(values), len(values))  # a fault only ever slows
    return found


def usual_level(unit: Unit, measure: Measure) -> Usual | None:
    return _usuals(unit.first.node.cluster).get((unit.first.kind, measure))


def usually_kept(unit: Unit) -> Usual | None:
    return _usuals(unit.first.node.cluster).get((unit.first.kind, None))


def against_peers(unit: Unit, measure: Measure) -> float | None:
    level, usual = unit.level(measure), usual_level(unit, measure)
    return level / usual.value if level and usual and usual.has_peers else None
