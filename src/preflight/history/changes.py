"""What a report changes about the faults that were known before it.

A fault ends only when its check passes on its hosts. A skip, an unknown or an absent host leaves it standing.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from preflight.analysis.findings import Finding, Status
from preflight.facts import Measurements
from preflight.report.model import Report
from preflight.report.timeline import Change, ChangeKind, Fault, Place
from preflight.rules.catalogue import CHECKS

_OCCUPANCY = {check.id for check in CHECKS.values() if check.idle_only}  # says whether a job runs, not how a node is


def faults_of(report: Report) -> dict[Place, Fault]:
    faults: dict[Place, Fault] = {}
    for finding in report.findings:
        if finding.is_problem and finding.check not in _OCCUPANCY:
            for place, summary in _places(finding):
                fault = faults.setdefault(place, Fault(finding.status, [], finding.fix))
                fault.summaries.append(summary)
                if finding.status is Status.FAIL:
                    fault.status, fault.fix = finding.status, finding.fix
    return faults


def _places(finding: Finding) -> Iterator[tuple[Place, str]]:
    for link in finding.links:
        host, peer = sorted(link.hosts)
        # The summary of several links would be wrong for one of them, once the others are repaired.
        summary = finding.summary if len(finding.links) == 1 else "a bad link; each end talks to others"
        yield Place(host, finding.check, finding.blame, peer=peer), summary
    for host in [] if finding.links else finding.hosts:
        yield Place(host, finding.check, finding.blame, finding.device or ""), finding.summary


def changes_since(known: Mapping[Place, Fault], report: Report) -> list[Change]:
    """Known faults of which the report says nothing, for better or worse, come out as `unchecked`."""
    current = faults_of(report)
    changes = [
        Change(kind, place, fault) for place, fault in current.items() if (kind := _turn(known.get(place), fault))
    ]
    hosts: dict[tuple[str, Status], set[str]] = defaultdict(set)
    for finding in report.findings:
        hosts[finding.check, finding.status].update(finding.hosts)
    tried = functools.cache(lambda check: _tried_together(check, report.measurements))
    for place, fault in known.items():
        if place in current:
            continue
        judged = any(place.host in hosts[place.check, status] for status in (Status.PASS, Status.WARN, Status.FAIL))
        passes = hosts[place.check, Status.PASS].issuperset(place.hosts)
        met = not place.peer or any(place.peer in group for group in tried(place.check)[place.host])
        if fault.status is Status.UNKNOWN and judged:
            changes.append(Change("answered", place, fault))
        elif passes and met:
            changes.append(Change("recovered", place, fault))
        else:
            changes.append(Change("unchecked", place, fault))
    return changes


def _tried_together(check: str, measured: Measurements) -> dict[str, list[set[str]]]:
    """By host. In a large cluster only some pairs are tried, so two ends can pass without having met."""
    needs = CHECKS[check].needs if check in CHECKS else ()
    if "all_reduce" in needs:
        groups = [set(round_.hosts) for round_ in measured.rounds if round_.passed]
    elif "rdma_flows" in needs:
        groups = [{flow.source, flow.target} for flow in measured.rdma_flows]
    elif "rdma" in needs:
        groups = [{trial.a, trial.b} for trial in measured.rdma]
    elif "transfers" in needs:
        groups = [{transfer.source, transfer.target} for transfer in measured.transfers]
    else:
        groups = [{tried.source, tried.target} for tried in measured.connections]
    by_host = defaultdict(list)
    for group in groups:
        for host in group:
            by_host[host].append(group)
    return by_host


def _turn(before: Fault | None, now: Fault) -> ChangeKind | None:
    if before is None:
        return "new"
    if now.status is not before.status:
        return "worse" if now.status is Status.FAIL else "eased"
    return "worse" if len(now.summaries) > len(before.summaries) else None
