"""Did the collectives between the products stay right, and keep their pace?"""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from preflight.analysis.burn import Burnt, devices_of, thirds
from preflight.analysis.findings import JOB, LINK, NODE, Finding, Skip, Status, fail, warn
from preflight.analysis.view import Cluster, Node, remembered
from preflight.facts import EVERYTHING, Breakdown
from preflight.judging.declare import node_check
from preflight.rules.burn.common import AFTER, NEEDS, each_device, replace_it
from preflight.rules.burn.errors import errors
from preflight.rules.burn.results import correct, memory
from preflight.units import duration

_TIMES_AS_LONG = 2
_GLOO_SECONDS_LONGER = 0.25  # it runs on the very CPUs that are loaded, and waits for its turn there
_FIND_THE_LINK = "look for port errors in this report and in the switches' logs, then burn in each half of the nodes"


@node_check("burn.collectives", "Do collectives stay right and steady under load?",
    blames=[NODE, LINK, JOB], needs=[*NEEDS, "burn_collectives"], after=AFTER, consults=[errors, memory, correct],
    disturbs=EVERYTHING)  # fmt: skip
def collectives(node: Node) -> Iterator[Finding]:
    """After each turn of products, all nodes that passed the all-reduce run another, and one of the other collectives.
    A node is named if only its ranks get a wrong result, or if its own collectives fail where other nodes' work. It
    warns if in the last third of the run every all-reduce took twice the usual time of the first third."""

    def judge(device: Burnt) -> Finding | None:
        return _wrong(device) or (device is devices_of(node)[0] and (_broke_down(node) or _slowed(node))) or None

    def fine() -> str:
        if not (members := [device.state for device in devices_of(node) if device.state.collectives.runs]):
            raise Skip("it had no other rank to run them with")
        if any(state.collectives.wrong for state in members) or node.name in _broken_down(cluster):
            raise Skip("moot after the fault of another node")
        return f"right on {members[0].world_size} ranks{', and steady' if _pace(cluster) else ''}"

    cluster = node.cluster
    yield from each_device(node, judge, fine, collectives.consults)


@remembered
def _members(cluster: Cluster) -> list[Node]:
    return [node for node in cluster.all_nodes.values() if any(d.state.collectives.runs for d in devices_of(node))]


@remembered
def _wrong_on(cluster: Cluster) -> list[Node]:
    return [node for node in _members(cluster) if any(device.state.collectives.wrong for device in devices_of(node))]


@remembered
def _is_explained(cluster: Cluster) -> bool:
    """A device that errs or gives out by itself spoils the collectives of all."""
    failures = (
        problem for check in collectives.consults for node in _members(cluster) for problem in check.problems(node)
    )
    return any(problem.status is Status.FAIL and problem.blame is NODE for problem in failures)


def _wrong(device: Burnt) -> Finding | None:
    tally, node = device.state.collectives, device.node
    if not tally.wrong or _is_explained(node.cluster):
        return None
    evidence = {"first": tally.first}
    if len(_wrong_on(node.cluster)) == 1 and any(
        other.state.collectives.runs and not other.state.collectives.wrong
        for member in _members(node.cluster)
        for other in devices_of(member)
    ):
        summary = f"got {tally.wrong:,} of {tally.runs:,} collectives wrong, and no other node got any"
        return fail(NODE, summary, replace_it(device), evidence=evidence)
    summary = "collectives gave wrong results on many ranks, so it can't be told where they were spoilt"
    return fail(LINK if node.cluster.multi_node else JOB, summary, _FIND_THE_LINK, evidence=evidence, hosts=[node.name])


class _BrokenDown(NamedTuple):
    last: Breakdown
    alone: bool  # also with no other node in its group
    # Of the group with which it first broke down:
    some_work_alone: bool
    all_work_alone: bool


@remembered
def _broken_down(cluster: Cluster) -> dict[str, _BrokenDown]:
    """By host."""
    breakdowns = cluster.measurements.burn.breakdowns if cluster.measurements.burn else []
    last = {host: each for each in breakdowns for host in each.hosts}
    alone = {each.hosts[0] for each in breakdowns if len(each.hosts) == 1}
    working = {node.name for node in cluster.nodes} - alone
    found: dict[str, _BrokenDown] = {}
    for each in breakdowns:
        some_work, all_work = not alone.issuperset(each.hosts), working.issuperset(each.hosts)
        for host in each.hosts:
            found.setdefault(host, _BrokenDown(last[host], host in alone, some_work, all_work))
    return found


def _broke_down(node: Node) -> Finding | None:
    if not (own := _broken_down(node.cluster).get(node.name)):
        return None
    evidence = {"after": duration(own.last.after_seconds), "error": own.last.detail.partition("\n")[0][:300]}
    if own.alone and own.some_work_alone:
        fix = "drain the node, and have the links between its GPUs checked"
        summary = "its own collectives fail under load, where other nodes' work"
        return fail(NODE, summary, fix, evidence=evidence, hosts=[node.name])
    if own.alone:
        fix = "run preflight check on it, which tries NCCL's paths one by one"
        summary = "collectives fail under load, even within one node"
        return fail(JOB, summary, fix, evidence=evidence, hosts=[node.name])
    if own.all_work_alone and not _is_explained(node.cluster):
        summary = "collectives between the nodes failed under load, although each node kept working"
        return fail(LINK, summary, _FIND_THE_LINK, evidence=evidence, hosts=[node.name])
    return None


@remembered
def _pace(cluster: Cluster) -> tuple[float, float] | None:
    """The all-reduce's usual time at first, and its best at last. After a restart the group was another."""
    run, members = cluster.measurements.burn, _members(cluster)
    series = devices_of(members[0])[0].state.series.get("all-reduce") if members else None
    ends = thirds(series.values) if series and run and not run.restarts else None
    return (statistics.median(ends[0]), min(ends[1])) if ends else None


def _slowed(node: Node) -> Finding | None:
    if not (pace := _pace(node.cluster)) or not devices_of(node)[0].state.collectives.runs:
        return None
    first, last = pace
    if last < _TIMES_AS_LONG * first + (0 if node.cluster.smoke_backend == "nccl" else _GLOO_SECONDS_LONGER):
        return None
    summary = f"the all-reduce took {last / first:.1f} times as long at the end as at the start"
    return warn(LINK, summary, f"unless other traffic had started, {_FIND_THE_LINK}", hosts=[node.name])
