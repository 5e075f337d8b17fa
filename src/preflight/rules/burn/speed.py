"""Was each device as fast as its peers, and did it stay so?"""

from collections.abc import Callable, Iterator

from preflight.agent.records.burn import Measure, Slowdown
from preflight.analysis.burn import Burnt, Unit, against_peers, devices_of, units_of, usual_level, usually_kept
from preflight.analysis.findings import JOB, NODE, Finding, Skip, fail, warn
from preflight.analysis.view import Node
from preflight.facts import EVERYTHING
from preflight.judging.declare import node_check
from preflight.rules.burn.common import (
    AFTER,
    NEEDS,
    Judge,
    each_device,
    look_at_clocks,
    need_sensors,
    rate,
    wrong_results,
)
from preflight.rules.burn.errors import errors
from preflight.rules.burn.results import correct, memory

_RESULTS = (errors, memory, correct)
_SLOWDOWNS: dict[Slowdown, tuple[str, str]] = {
    "power brake": ("the power brake", "check the node's power supplies and cables"),
    "heat": ("heat", "check the node's fans, airflow and heat sinks"),
    "hardware": ("its hardware", "check the node's cooling and power"),
}
_SLOWED_TOO_OFTEN = 0.05  # of the samples
_COPIES: dict[Measure, str] = {
    "memory": "copies within its memory at",
    "to device": "copies from the host at",
    "to host": "copies to the host at",
}


def _by_unit(node: Node, judge: Callable[[Unit], Finding | None]) -> Judge:
    """A node's CPUs are judged once, and as a whole."""
    units = {unit.first: unit for unit in units_of(node)}

    def judge_device(device: Burnt) -> Finding | None:
        finding = judge(units[device]) if device in units else None
        if finding and not (device.gpu or finding.hosts):
            finding.summary, finding.hosts = f"a CPU core {finding.summary}", [node.name]
        return finding

    return judge_device


@node_check("burn.throttle", "Did a device slow down under load?",
    blames=[NODE, JOB], needs=NEEDS, after=AFTER, consults=_RESULTS, disturbs=EVERYTHING)  # fmt: skip
def throttle(node: Node) -> Iterator[Finding]:
    """A GPU is asked each second whether heat, the power brake or its hardware slows it; the power cap is normal. That
    fails in one sample of twenty, and warns in two samples. A device also fails if, from the first third of the run to
    the last, its rate falls a tenth further than its peers' does. GPUs that all fall so far only warn."""

    def fine() -> str:
        need_sensors(node)
        units = units_of(node)
        if not all(unit.kept for unit in units):
            raise Skip("the run was too short to show a trend")
        if all(device.gauges and device.gauges.samples for device in devices_of(node)):
            return "no GPU was slowed by heat or power, and the rates held"
        if not all(unit.first.gpu or ((usual := usually_kept(unit)) and usual.has_peers) for unit in units):
            raise Skip("too few like nodes to compare")
        return "the rates held; no sensor was read"

    yield from each_device(
        node, _by_unit(node, lambda unit: _gravest(_slowed(unit.first), _fell(unit))), fine, _RESULTS
    )


def _gravest(*findings: Finding | None) -> Finding | None:
    return min(filter(None, findings), key=lambda finding: finding.status.urgency, default=None)


def _slowed(device: Burnt) -> Finding | None:
    gauges = device.gauges
    if not gauges or (slowed := sum(gauges.slowdowns.values())) < 2:  # one shows whenever the clocks change
        return None
    cause, fix = _SLOWDOWNS[max(gauges.slowdowns, key=gauges.slowdowns.__getitem__)]
    evidence = {"samples": f"{slowed} of {gauges.samples}"}
    evidence |= {"hottest": f"{gauges.hottest_celsius:.0f} °C"} if gauges.hottest_celsius else {}
    problem = fail if slowed >= _SLOWED_TOO_OFTEN * gauges.samples else warn
    return problem(NODE, f"was slowed down by {cause}", fix, evidence=evidence)


def _fell(unit: Unit) -> Finding | None:
    device, usual = unit.first, usually_kept(unit)
    least = 1 - device.node.rules.thresholds.burn_slower_by
    if not (unit.kept and usual) or unit.kept >= least:
        return None
    if usual.has_peers and unit.kept < least * usual.value:
        summary = f"slowed as it ran, to {unit.kept:.0%} of its first rate, while its peers kept {usual.value:.0%}"
        return fail(NODE, summary, look_at_clocks(device))
    if device.gpu and (usual.value < least or not usual.has_peers):  # a CPU's turbo runs out by design
        summary = f"the GPUs lost over {1 - least:.0%} of their rate as they ran, with no steady peers to compare"
        return warn(JOB, summary, "check the room's cooling and the power limits", hosts=[device.node.name])
    return None


@node_check("burn.speed", "Does each device sustain its peers' arithmetic rate, and the profile's?",
    blames=[NODE], needs=NEEDS, after=AFTER, consults=[*_RESULTS, throttle], disturbs=EVERYTHING,
    headline=3)  # fmt: skip
def speed(node: Node) -> Iterator[Finding]:
    """The median rate of large products of random numbers: bf16 on a GPU, and fp32 on a node's usual CPU core. A tenth
    below the median of three or more devices with the same model and software fails. Below the profile's floor warns.
    With neither peers nor a floor, the rate is only reported."""

    def judge(unit: Unit) -> Finding | None:
        verb, fix = f"sustains {unit.first.state.timed_type} at", look_at_clocks(unit.first)
        return _too_slow(unit, "arithmetic", node.rules.thresholds.burn_slower_by, verb, fix, fail)

    yield from each_device(node, _by_unit(node, judge), lambda: _rates(node, "arithmetic"), speed.consults)


@node_check("burn.copy", "Is each device's memory, and its way to the host, as fast as its peers'?",
    blames=[NODE, JOB], needs=[*NEEDS, "burn_copies"], after=AFTER, consults=[*_RESULTS, throttle, speed],
    disturbs=EVERYTHING)  # fmt: skip
def copy(node: Node) -> Iterator[Finding]:
    """Copies within the device's memory, and on a GPU to and from pinned memory of the host. A quarter below the
    peers, or below the profile's floor, warns. A copy that arrives changed fails."""

    def slow(unit: Unit) -> Finding | None:
        for measure, verb in _COPIES.items():
            fix = "check its PCIe link's width and speed, and which NUMA node it is on"
            if measure == "memory":
                fix = look_at_clocks(unit.first) if unit.first.gpu else "check that every memory channel has its module"
            if finding := _too_slow(unit, measure, node.rules.thresholds.burn_copy_slower_by, verb, fix, warn):
                return finding
        return None

    def judge(device: Burnt) -> Finding | None:
        return wrong_results(device, lambda each: each.state.copies, "copies") or by_unit(device)

    by_unit, measured = _by_unit(node, slow), list(_COPIES)[: None if node.cluster.smoke_backend == "nccl" else 1]
    yield from each_device(node, judge, lambda: _rates(node, *measured), copy.consults)


def _too_slow(
    unit: Unit, measure: Measure, slower_by: float, verb: str, fix: str, problem: Callable[..., Finding]
) -> Finding | None:
    level, usual, share = unit.level(measure), usual_level(unit, measure), against_peers(unit, measure)
    if not (level and usual):
        return None
    said = f"{verb} {rate(level, measure)}"
    if share and share < 1 - slower_by:
        return problem(NODE, f"{said}, {1 - share:.0%} below its peers' {rate(usual.value, measure)}", fix)
    if (floor := unit.floor(measure)) and level < floor:
        return warn(NODE, f"{said}, below the profile's floor of {rate(floor, measure)}", fix)
    return None


def _rates(node: Node, *measures: Measure) -> str:
    """Those that are usual for the node's kind of device, so that like nodes say the same."""
    units = units_of(node)
    if not all(unit.level(measure) for unit in units for measure in measures):
        raise Skip("the run was too short to time")
    state, each = units[0].first.state, "GPU" if units[0].first.gpu else "core"
    rates = [
        f"{state.timed_type if measure == 'arithmetic' else measure} {rate(usual.value, measure)}"
        for measure in measures
        if (usual := usual_level(units[0], measure))
    ]
    said = f"{', '.join(rates)} per {each}"
    if not all(against_peers(unit, measure) or unit.floor(measure) for unit in units for measure in measures):
        raise Skip(f"{said}, with too few like devices to compare and no floor")
    return said
