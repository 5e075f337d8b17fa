"""Errors that the hardware itself counted or logged under load."""

from collections.abc import Iterator
from dataclasses import replace

from preflight.agent.records.burn import ErrorCounter
from preflight.analysis.burn import Burnt, devices_of
from preflight.analysis.findings import NODE, Finding, Skip, fail, warn
from preflight.analysis.view import Node
from preflight.facts import EVERYTHING
from preflight.judging.declare import for_each, node_check
from preflight.rules.burn.common import AFTER, NEEDS, each_device, need_sensors, replace_it
from preflight.rules.gpu.xid import xid

_RESEAT = "have the GPU and its baseboard reseated"
# How many a healthy GPU may have in an hour, or in a shorter run.
_TOLERATED: dict[ErrorCounter, tuple[int, str]] = {
    "corrected memory errors": (100, "run it again, and have the GPU replaced if they return"),
    "link recoveries": (0, _RESEAT),
    "link replays": (100, _RESEAT),
    "PCIe replays": (80, "have the GPU and its riser or cable reseated"),  # DCGM's limit
}


@node_check("burn.errors", "Did error counters rise, or the driver log an error, under load?",
    blames=[NODE], needs=[*NEEDS, "kernel_log", "counters"], after=AFTER, consults=[xid],
    disturbs=EVERYTHING)  # fmt: skip
def errors(node: Node) -> Iterator[Finding]:
    """One uncorrectable memory error fails, and the kernel log is judged as before the load. These warn: any error on
    an RDMA port, any recovery of a link between GPUs, and in an hour more than 100 corrected memory errors, 100 replays
    on those links or 80 on PCIe. The pass lists what could be read."""
    logged = _logged_since(node)
    named = {finding.device for finding in logged or ()}
    yield from logged or ()
    yield from _on_ports(node)

    def fine() -> str:
        burn, devices = node.facts.burn, devices_of(node)
        assert burn
        need_sensors(node)
        read: list[str] = sorted(set.intersection(*(set(each.gauges.rises if each.gauges else ()) for each in devices)))
        read += ["the kernel log"] * (logged is not None) + ["RDMA ports"] * bool(burn.counters_before)
        if not read:
            raise Skip("there is no error counter to read")
        return f"nothing amiss in {', '.join(read)}"

    yield from each_device(node, lambda device: None if device.bus_id in named else _counted(device), fine)


def _counted(device: Burnt) -> Finding | None:
    if not (gauges := device.gauges):
        return None
    evidence = {counter: rise for counter, rise in gauges.rises.items() if rise}
    if gauges.rises.get("uncorrectable memory errors"):
        return fail(NODE, "had uncorrectable memory errors under load", replace_it(device), evidence=evidence)
    for counter, (most, fix) in _TOLERATED.items():
        if gauges.rises.get(counter, 0) > most * max(1, gauges.seconds / 3600):
            return warn(NODE, f"had {counter} under load", fix, evidence=evidence)
    return None


def _logged_since(node: Node) -> list[Finding] | None:
    """What the check of the kernel log says now, and didn't before. None if there is no log to read."""
    log, driver = node.facts.burn.kernel_log if node.facts.burn else None, node.facts.nvml
    if not (log and log.readable):
        return None
    # That the driver asked for no reset before the load excuses nothing that came later.
    driver = driver and replace(driver, gpus=[replace(gpu, recovery_action=None) for gpu in driver.gpus])
    views = (
        Node(node.name, replace(node.facts, kernel_log=each, nvml=driver), node.cluster, node.job)
        for each in (node.facts.kernel_log, log)
    )
    earlier, now = ([finding for finding in for_each([view], xid.rule) if finding.blame] for view in views)
    told = {finding.summary for finding in earlier}
    return [finding for finding in now if finding.summary not in told]


def _on_ports(node: Node) -> Iterator[Finding]:
    burn = node.facts.burn
    for port, before in (burn.counters_before or {}).items() if burn else ():
        after = burn.counters_after.get(port) if burn and burn.counters_after is not None else before
        fix = "clean, reseat or replace the cable"
        if after is None:  # only active ports are read
            yield warn(NODE, f"{port} went down under load", fix, device=port)
        elif rises := {name: after[name] - before[name] for name in before if after.get(name, 0) > before[name]}:
            yield warn(NODE, f"{', '.join(rises)} rose on {port} under load", fix, device=port, evidence=rises)
