"""The switches as a tree for the page, with what is at fault marked."""

from collections import defaultdict
from dataclasses import dataclass, field

from preflight.analysis.findings import Finding, Status, worst
from preflight.job.topology.model import Plug, Topology
from preflight.report.model import Report

_ALWAYS_OPEN_UP_TO = 48  # switches


@dataclass
class Branch:
    name: str
    fault: Finding | None = None
    hosts: dict[str, Status] = field(default_factory=dict)  # each with the worst that concerns it here
    children: list["Branch"] = field(default_factory=list)
    open: bool = True  # a large fabric starts with its healthy branches folded


def tree_of(report: Report) -> list[Branch]:
    """Its tops: rails that don't meet have one each."""
    topology = report.measurements.topology
    if topology is None:
        return []
    faults = {name: finding for finding in reversed(report.findings) for name in finding.switches}
    problems = defaultdict(list)
    for finding in (finding for finding in report.findings if finding.is_problem):
        for host in finding.hosts:
            problems[host].append(finding)
    hosts: dict[str, dict[str, Status]] = defaultdict(dict)
    for plug in topology.plugs:
        here = (each.status for each in problems[plug.host] if _concerns(each, plug, topology))
        hosts[plug.leaf][plug.host] = worst([*here, hosts[plug.leaf].get(plug.host, Status.PASS)])
    switches = sorted({switch for leaf in hosts for switch in topology.chain(leaf)}, key=lambda name: (len(name), name))
    branches = {name: Branch(name, faults.get(name), hosts.get(name, {})) for name in switches}
    troubled = {switch for name in faults if name in branches for switch in topology.chain(name)}
    for name, branch in branches.items():
        branch.open = len(branches) <= _ALWAYS_OPEN_UP_TO or name in troubled
        if name in topology.parents:
            branches[topology.parents[name]].children.append(branch)
    return [branch for name, branch in branches.items() if name not in topology.parents]


def _concerns(problem: Finding, plug: Plug, topology: Topology) -> bool:
    """A node hangs on several leaves, and a fault of one port or switch shows on only one of them."""
    if problem.switches:
        return not set(problem.switches).isdisjoint(topology.chain(plug.leaf))
    return not (plug.port and problem.device) or problem.device == f"{plug.adapter}:{plug.port}"
