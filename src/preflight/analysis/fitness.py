"""Which hosts the job can run on."""

from preflight.analysis.attribution import without_links
from preflight.analysis.findings import Finding, Status
from preflight.analysis.view import Cluster


def fit_hosts(cluster: Cluster, findings: list[Finding], unfit: tuple[Status, ...] = (Status.FAIL,)) -> list[str]:
    """A large set with no such finding, no bad link within it, and on one side of every split."""
    problems = [finding for finding in findings if finding.status in unfit]
    excluded = {host for problem in problems if not (problem.links or problem.sides) for host in problem.hosts}
    hosts = [node.name for node in cluster.nodes if node.name not in excluded]
    for split in (problem for problem in problems if problem.sides):
        present = set(hosts)
        dropped = set(split.hosts).union(*split.sides) - set(
            max(split.sides, key=lambda side: len(present.intersection(side)))
        )
        hosts = [host for host in hosts if host not in dropped]
    return without_links(hosts, [(link.hosts[0], link.hosts[1]) for problem in problems for link in problem.links])


def best_first(hosts: list[str], findings: list[Finding], need: int | None) -> list[str]:
    """With spares, those come first that are under no bad switch, or else all on one side of it."""
    faults = [finding for finding in findings if finding.switches]
    if not (need and faults):
        return hosts
    preferred = hosts
    for fault in faults:
        under = set(fault.hosts)
        clear = [host for host in preferred if host not in under]
        sides = [[host for host in preferred if host in side] for side in map(set, fault.sides)]
        enough = [some for some in (clear, *sides) if len(some) >= need]
        preferred = enough[0] if enough else sorted(preferred, key=under.__contains__)
    return list(dict.fromkeys([*preferred, *hosts]))
