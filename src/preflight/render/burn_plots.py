"""A burn-in as the HTML page shows it: each node's devices over time, on the band of their peers."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from preflight.agent.records.burn import Gauge, Measure
from preflight.analysis.burn import Burnt, Unit, devices_of, side_by_side, units_by_kind, units_of
from preflight.analysis.findings import Status
from preflight.analysis.view import Node
from preflight.render import ranking
from preflight.render.terminal import filled_columns
from preflight.report.model import Report
from preflight.rules.burn.common import figure, name_of, rate
from preflight.units import duration, size

WIDTH, HEIGHT = 300, 100
_TITLES: dict[Measure | Gauge, str] = {
    "arithmetic": "Arithmetic",
    "memory": "Memory bandwidth",
    "celsius": "Temperature",
    "watts": "Power",
    "megahertz": "Clock",
}
_GAUGE_UNITS = {"celsius": "°C", "watts": "W", "megahertz": "MHz"}
_LEAST_SPAN = 0.2  # of the highest value, or noise would look like a trend
_OPEN_UP_TO = 16  # nodes
_LINES_IN_A_PAGE = 25_000  # beyond these, healthy nodes get only their first plot


@dataclass(frozen=True)
class PlotLine:
    label: str
    points: str
    is_named: bool  # by a finding


@dataclass(frozen=True)
class Scale:
    """Shared by all devices of a kind, so that their plots can be compared."""

    id: str
    title: str
    low: float
    high: float
    labels: tuple[str, str]
    band: str  # the middle 80% of the devices, as a polygon


@dataclass(frozen=True)
class NodeSheet:
    name: str
    verdict: Status
    is_open: bool
    software: str
    devices: list[list[str]]  # a table with its heading
    plots: list[tuple[Scale, list[PlotLine]]]


@dataclass(frozen=True)
class BurnPage:
    what_ran: str
    length: str
    ranking: list[list[str]]
    scales: list[Scale]
    sheets: list[NodeSheet]


def burn_page(report: Report) -> BurnPage | None:
    run = report.measurements.burn
    if not (run and (nodes := ranking.ranked(report))):
        return None
    kinds = units_by_kind(nodes[0].cluster)
    numbers = itertools.count()
    scales = {
        (kind, shown): scale
        for kind, units in kinds.items()
        for shown in _TITLES
        if (scale := _scale(f"band{next(numbers)}", shown, [_series(unit, shown) for unit in units]))
    }
    crowded = sum(len(kinds[kind]) for kind, _ in scales) > _LINES_IN_A_PAGE
    named = {(host, each.device) for each in report.findings if each.blame == "node" for host in each.hosts}
    # Devices that ran to the end span the plot, however long they took to start.
    longest = max(device.state.seconds for node in nodes for device in devices_of(node)) or 1
    sheets: list[NodeSheet] = []
    slowest_first = nodes[::-1]
    for node in sorted(slowest_first, key=lambda node: report.nodes[node.name].verdict.urgency):
        verdict = report.nodes[node.name].verdict
        plots = list(_plots(node, scales, named, longest))[: 1 if crowded and verdict is Status.PASS else None]
        is_open = len(sheets) < _OPEN_UP_TO and (len(nodes) <= _OPEN_UP_TO or verdict is not Status.PASS)
        devices = filled_columns(list(map(_device_cells, devices_of(node))))
        sheets.append(NodeSheet(node.name, verdict, is_open, _software(node), devices, plots))
    what_ran = f"The load ran for {duration(run.seconds)}"
    what_ran += "." if run.finished else f" of the {duration(run.planned_seconds)} that were planned."
    return BurnPage(what_ran, duration(longest), ranking.table(report, nodes), list(scales.values()), sheets)


def _series(unit: Unit, shown: Measure | Gauge) -> list[float]:
    if shown == "arithmetic" or shown == "memory":
        return unit.series(shown)
    gauges = unit.first.gauges
    return next((series.values for name, series in gauges.series.items() if name == shown), []) if gauges else []


def _scale(name: str, shown: Measure | Gauge, series: list[list[float]]) -> Scale | None:
    if not (values := [value for each in series for value in each]):
        return None
    high = max(values) * 1.02 or 1
    low = min(min(values) * 0.98, high * (1 - _LEAST_SPAN))
    moments = [sorted(moment) for moment in side_by_side(series)]
    lower, upper = ([each[round((len(each) - 1) * share)] for each in moments] for share in (0.1, 0.9))
    band = " ".join([*_points(upper, low, high), *reversed(_points(lower, low, high))])

    def label(value: float) -> str:
        return (
            rate(value, shown)
            if shown == "arithmetic" or shown == "memory"
            else f"{figure(value)} {_GAUGE_UNITS[shown]}"
        )

    return Scale(name, _TITLES[shown], low, high, (label(low), label(high)), band)


def _points(values: list[float], low: float, high: float, width: float = WIDTH) -> list[str]:
    values = values * 2 if len(values) == 1 else values
    return [
        f"{width * place / (len(values) - 1):.0f},{HEIGHT * (high - value) / (high - low):.0f}"
        for place, value in enumerate(values)
    ]


def _plots(
    node: Node,
    scales: dict[tuple[Hashable, Measure | Gauge], Scale],
    named: set[tuple[str, str | None]],
    longest: float,
) -> Iterator[tuple[Scale, list[PlotLine]]]:
    for (kind, shown), scale in scales.items():
        lines = []
        for unit in units_of(node):
            device = unit.first
            if device.kind == kind and (values := _series(unit, shown)):
                sampled_on = shown in _GAUGE_UNITS and node.alive  # the sensors of a GPU that has stopped
                width = WIDTH if sampled_on else WIDTH * device.state.seconds / longest
                points = " ".join(_points(values, scale.low, scale.high, width))
                label = name_of(device) if device.gpu else "the usual core"
                lines.append(PlotLine(label, points, (node.name, device.bus_id) in named))
        if lines:
            yield scale, sorted(lines, key=lambda line: line.is_named)


def _software(node: Node) -> str:
    torch, driver = node.facts.torch, devices_of(node)[0].driver
    types = ", ".join(devices_of(node)[0].state.known)
    parts = {"torch": torch.version if torch else None, "driver": driver, "products in": types}
    return "; ".join(f"{name} {value}" for name, value in parts.items() if value)


def _device_cells(device: Burnt) -> dict[str, str]:
    state, gauges, level = device.state, device.gauges, Unit([device]).level("arithmetic")
    tallies = [*state.own_tallies, state.collectives]
    rises = [f"{rise:,} {counter}" for counter, rise in gauges.rises.items() if rise] if gauges else []
    return {
        "device": name_of(device),
        "model": state.model,
        "serial": (gauges and gauges.serial) or "",
        "UUID": (device.gpu and device.gpu.uuid) or "",
        "rate": f"{state.timed_type} {rate(level, 'arithmetic')}" if level else "",
        "results compared": f"{sum(tally.runs for tally in tallies):,}",
        "wrong": f"{sum(tally.wrong for tally in tallies):,}",
        "memory patterned": size(state.patterned_bytes),
        "hottest": f"{gauges.hottest_celsius:.0f} °C" if gauges and gauges.hottest_celsius else "",
        "errors": ", ".join(rises),
    }
