"""The nodes of a burn-in, fastest first. A node is as fast as its slowest device."""

from collections.abc import Iterable, Iterator

from rich.text import Text

from preflight.agent.records.burn import Measure
from preflight.analysis.burn import against_peers, devices_of, units_of
from preflight.analysis.view import Cluster, Node
from preflight.render.terminal import LOOKS, aligned, filled_columns
from preflight.report.model import Report
from preflight.rules.burn.common import rate
from preflight.units import count, duration

_BEST, _WORST = 3, 17  # of many nodes


def ranked(report: Report) -> list[Node]:
    """By the share of their peers' rate, so that a slower model doesn't come last for being one."""
    nodes = [node for node in Cluster(report.job, report.facts).all_nodes.values() if devices_of(node)]
    return sorted(nodes, key=lambda node: (_share(node) or bool(_level(node)), _level(node) or 0), reverse=True)


def _least(values: Iterable[float | None]) -> float | None:
    return min(filter(None, values), default=None)


def _share(node: Node) -> float | None:
    return _least(against_peers(unit, "arithmetic") for unit in units_of(node))


def _level(node: Node, measure: Measure = "arithmetic") -> float | None:
    return _least(unit.level(measure) for unit in units_of(node))


def _cells(node: Node) -> dict[str, str]:
    def spelled(measure: Measure) -> str:
        return rate(level, measure) if (level := _level(node, measure)) else ""

    devices, share, kept = devices_of(node), _share(node), _least(unit.kept for unit in units_of(node))
    gauges = [device.gauges for device in devices if device.gauges]
    celsius = max((each.hottest_celsius or 0 for each in gauges), default=0)
    watts = max(
        (value for each in gauges if "watts" in each.series for value in each.series["watts"].values), default=0
    )
    return {
        "arithmetic": spelled("arithmetic"),
        "of peers": f"{share:.0%}" if share else "",
        "end/start": f"{kept:.0%}" if kept else "",
        "memory": spelled("memory"),
        "from host": spelled("to device"),
        "hottest": f"{celsius:.0f} °C" if celsius else "",
        "power": f"{watts:.0f} W" if watts else "",
        "loaded": duration(min(device.state.seconds for device in devices)),
    }


def table(report: Report, nodes: list[Node]) -> list[list[str]]:
    return filled_columns(
        [
            {"#": str(place), "node": node.name, "verdict": report.nodes[node.name].verdict.value, **_cells(node)}
            for place, node in enumerate(nodes, 1)
        ]
    )


def lines(report: Report, verbose: bool) -> Iterator[Text]:
    if not (report.measurements.burn and (nodes := ranked(report))):
        return
    heading, *rows = aligned(table(report, nodes))
    yield Text(heading, "bold")
    hidden = 0 if verbose or len(rows) <= _BEST + _WORST + 1 else len(rows) - _BEST - _WORST
    for place, (node, row) in enumerate(zip(nodes, rows, strict=True)):
        verdict = report.nodes[node.name].verdict
        if not _BEST <= place < _BEST + hidden:
            yield Text(row, "" if verdict.value == "pass" else LOOKS[verdict][1])
        elif place == _BEST:
            yield Text(f"... {count(hidden, 'more node')}, which --verbose lists", "dim")
