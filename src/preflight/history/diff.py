"""Two reports, side by side."""

from collections import defaultdict
from collections.abc import Iterator

from preflight.analysis.findings import Status
from preflight.history.changes import changes_since, faults_of
from preflight.models.vendors import VENDORS
from preflight.report.model import NodeReport, Report
from preflight.report.timeline import ChangedFact, Diff, Side


def compare(old: Report, new: Report) -> Diff:
    return Diff(
        Side(old.started, old.verdict),
        Side(new.started, new.verdict),
        changes_since(faults_of(old), new),
        [host for host in new.nodes if host not in old.nodes],
        [host for host in old.nodes if host not in new.nodes],
        _now_skipped(old, new),
        _changed_facts(old, new),
    )


def _now_skipped(old: Report, new: Report) -> dict[str, list[str]]:
    passed = {(was.check, host) for was in old.findings if was.status is Status.PASS for host in was.hosts}
    skipped = defaultdict(list)
    for finding in (finding for finding in new.findings if finding.status is Status.SKIP):
        for host in finding.hosts:
            if (finding.check, host) in passed:
                skipped[finding.check].append(host)
    return dict(skipped)


def _changed_facts(old: Report, new: Report) -> list[ChangedFact]:
    """A fact that only one run gathered has not been seen to change."""
    hosts = defaultdict(list)
    for host in (host for host in new.nodes if host in old.nodes):
        before = dict(_inventory(old.nodes[host]))
        for name, value in _inventory(new.nodes[host]):
            if value and before.get(name) and before[name] != value:
                hosts[name, str(before[name]), value].append(host)
    return [ChangedFact(*change, changed) for change, changed in hosts.items()]


def _inventory(node: NodeReport) -> Iterator[tuple[str, str | None]]:
    """What an upgrade or a repair changes, and no reading that drifts."""
    facts = node.facts
    yield "NCCL's interface", node.nccl_interface
    if facts.context:
        yield "Python", facts.context.python_version
    if facts.torch:
        yield "torch", facts.torch.version
    for reading in (vendor.reading(facts) for vendor in VENDORS.values()):
        if reading and reading.driver:
            yield "driver", reading.driver
            yield "GPUs", str(len(reading.gpus))
            yield from ((f"GPU at {gpu.bus_id}", gpu.uuid) for gpu in reading.gpus if gpu.bus_id)
            yield from ((f"partitioning at {gpu.bus_id}", gpu.partitioning) for gpu in reading.gpus if gpu.partitioning)
    for adapter in facts.adapters or []:
        yield f"firmware of {adapter.name}", adapter.firmware
