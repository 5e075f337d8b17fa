"""What the checks of a burn-in share: which nodes are loaded, how devices are named, and when a pass is none."""

from collections.abc import Callable, Iterator, Sequence

from preflight.agent.records.burn import Measure, Tally
from preflight.analysis import rounds
from preflight.analysis.burn import Burnt, devices_by_kind, devices_of
from preflight.analysis.findings import JOB, NODE, Finding, Skip, Status, Unknown, fail, passed, skip, unknown
from preflight.analysis.view import Node
from preflight.judging.declare import Check
from preflight.judging.gpus import named, use
from preflight.rules.gpu.compute import compute, starts_cuda
from preflight.rules.gpu.devices import driver, lost
from preflight.rules.gpu.mapping import ranks, visible
from preflight.units import count, duration

NEEDS = ("torch", "all_reduce", "burn")
AFTER = (driver, lost, visible, ranks, starts_cuda, compute)

Judge = Callable[[Burnt], Finding | None]


def refusal(node: Node) -> Finding | None:
    """Why the node is not loaded, if it isn't."""
    if reason := rounds.cannot_start(node):
        return unknown(reason, fix="name the job's interpreter with --python or --setup" if node.facts.torch else None)
    if node.cluster.smoke_backend != "nccl":
        return None
    least = node.rules.thresholds.busy_gpu_gib
    if busy := [gpu for gpu in node.jobs_gpus if not gpu.mig_enabled and use(node, gpu).is_busy(least)]:
        others = f" and {len(busy) - 1} more are" if busy[1:] else " is"
        fix = f"end what runs there, or leave those GPUs out with --env {node.vendor.only_this_gpu}=..."
        return unknown(f"not loaded, because {named(busy[0])}{others} in use", fix=fix)
    return None


def name_of(device: Burnt) -> str:
    state = device.state
    if device.gpu:
        return named(device.gpu)
    if device.node.cluster.smoke_backend == "nccl":
        return f"GPU {state.local_rank}"
    return f"the CPU of process {state.local_rank}" if state.cpu is None else f"CPU {state.cpu}"


def rate(value: float, measure: Measure) -> str:
    if measure == "arithmetic":
        return f"{figure(value)} TFLOP/s" if value >= 1 else f"{figure(value * 1000)} GFLOP/s"
    return f"{figure(value)} GB/s"


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def replace_it(device: Burnt) -> str:
    if device.gpu:
        query = device.node.vendor.status_command(device.gpu)
        return f"drain the node, and have the GPU replaced; send this report and the output of {query}"
    return "drain the node, and have its processor and memory tested; send the vendor this report"


def look_at_clocks(device: Burnt) -> str:
    if device.gpu:
        return f"check its cooling, and its clocks and power limit with {device.node.vendor.status_command(device.gpu)}"
    return "check the node's cooling, its frequency governor and its firmware's power settings"


def gave_out(device: Burnt) -> bool:
    """Whether it crashed or hung by itself. One that was killed, or found no memory, has merely not been tested."""
    state = device.state
    return bool(
        state.trouble and state.failed_alone and not state.disturbed and "out of memory" not in state.trouble.detail
    )


def wrong_results(device: Burnt, tally_of: Callable[[Burnt], Tally | None], what: str) -> Finding | None:
    """`what` was counted, in the plural. What no device of its kind gets right may be the software's doing."""
    tally = tally_of(device)
    if not (tally and tally.wrong):
        return None
    cluster = device.node.cluster
    peers = devices_by_kind(cluster)[device.kind]
    if (question := (wrong_results, device.kind, what)) not in cluster.derived:  # thousands of devices may ask it
        cluster.derived[question] = any(other and other.runs and not other.wrong for other in map(tally_of, peers))
    evidence = {"first": tally.first} if tally.first else {}
    # A right answer that is known can't come and go by a library's choice of kernel.
    comes_and_goes = len(peers) == 1 and tally.first and tally.wrong < tally.runs
    if comes_and_goes or cluster.derived[question]:
        return fail(NODE, f"got {tally.wrong:,} of {tally.runs:,} {what} wrong", replace_it(device), evidence=evidence)
    summary = f"no {device.state.model} gets all {what} right, so the software may be at fault"
    fix = "run it again with another release of torch, or beside a node that is known to be good"
    return fail(JOB, summary, fix, evidence=evidence, hosts=[device.node.name])


def each_device(node: Node, judge: Judge, fine: Callable[[], str], earlier: Sequence[Check] = ()) -> Iterator[Finding]:
    """`judge` words a problem as it would follow the device's name, unless it names the host.

    A device that an `earlier` check has named isn't judged. `fine` words the pass, or ends the check.
    """
    if refused := refusal(node):
        yield refused
        return
    devices = node.need(devices_of(node) or None, "burn")
    causes = {problem.device: check.id for check in earlier for problem in check.problems(node) if _is_own(problem)}
    problems = [(device, found) for device in devices if device.bus_id not in causes and (found := judge(device))]
    for device, finding in problems if devices[0].gpu else problems[:1]:
        if not finding.hosts:
            finding.summary, finding.device = f"{name_of(device)} {finding.summary}", device.bus_id
            if problems[1:] and not device.gpu:
                finding.summary += f"; {count(len(problems) - 1, 'more CPU')} failed too"
        yield finding
    if causes:
        yield skip(f"moot after {next(iter(causes.values()))}")
    elif not problems:
        _need_a_whole_run(node)
        yield passed(fine())


def need_sensors(node: Node) -> None:
    if trouble := node.facts.troubles.get("gauges"):
        raise Unknown(f"the GPUs' sensors could not be read: {trouble.detail}")


def _is_own(problem: Finding) -> bool:
    return problem.status is Status.FAIL and problem.blame is NODE


def _need_a_whole_run(node: Node) -> None:
    from preflight.rules.burn.results import correct  # which imports this module

    if not node.alive:
        raise Skip("moot: the node has no agent")
    if any(map(gave_out, devices_of(node))) and not correct.left_out(node.job):
        raise Skip(f"moot after {correct.id}")
    measurements = node.cluster.measurements
    assert measurements.burn
    if not measurements.burn.finished:
        how = "--timeout ended the load" if measurements.timed_out else "interrupted"
        done, planned = duration(measurements.burn.seconds), duration(measurements.burn.planned_seconds)
        raise Unknown(f"{how} after {done} of {planned}; no fault was found by then")
    for device in devices_of(node):
        if device.state.stage != "done":
            trouble = device.state.trouble or node.facts.troubles.get("burn")
            why = ": " + trouble.detail.partition("\n")[0] if trouble else ""
            raise Unknown(f"the load on {name_of(device)} ended after {duration(device.state.seconds)}{why}")
