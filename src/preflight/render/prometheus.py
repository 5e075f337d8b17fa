"""The report as Prometheus text, for the node exporter's textfile collector.

Samples carry no timestamp, which would make the collector drop the file. Labels hold no summary, which would start a
new series whenever a reading drifts.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from preflight.analysis.findings import Status
from preflight.report.model import Report

Labels = TypeVar("Labels", bound=tuple[str, ...])

_VERDICTS = [status for status in Status if status is not Status.SKIP]


def render(report: Report) -> str:
    return generate_latest(_Metrics(report)).decode()


def _gauge(name: str, meaning: str, labels: str, samples: Mapping[Labels, float]) -> GaugeMetricFamily:
    """Samples are keyed by their labels, so that no series can appear twice."""
    gauge = GaugeMetricFamily(f"preflight_{name}", meaning, labels=labels.split())
    for values, number in samples.items():
        gauge.add_metric(values, number)
    return gauge


@dataclass(eq=False)
class _Metrics(Collector):
    report: Report

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from _of_the_run(self.report)
        yield from _of_nodes(self.report)
        yield from _of_findings(self.report)


def _of_the_run(report: Report) -> Iterator[GaugeMetricFamily]:
    yield _gauge("last_run_timestamp_seconds", "When the run started.", "", {(): report.started.timestamp()})
    yield _gauge("run_duration_seconds", "How long the run took.", "", {(): report.seconds})
    verdicts = {(verdict.value,): verdict is report.verdict for verdict in _VERDICTS}
    yield _gauge("verdict", "1 for the run's verdict, 0 for the others.", "verdict", verdicts)
    if report.smoke and report.smoke.busbw is not None:
        rate = {(report.smoke.backend,): report.smoke.busbw * 1e9}
        yield _gauge("allreduce_bus_bytes_per_second", "The all-reduce's peak bus bandwidth.", "backend", rate)


def _of_nodes(report: Report) -> Iterator[GaugeMetricFamily]:
    verdicts = {(host, told.value): told is node.verdict for host, node in report.nodes.items() for told in _VERDICTS}
    yield _gauge("node_verdict", "1 for the node's verdict, 0 for the others.", "host verdict", verdicts)
    for name, meaning, hosts in (
        ("node_good", "1 if the node is fit to run the job.", set(report.good_hosts)),
        ("node_bad", "1 if a failure is blamed on the node.", set(report.bad_hosts)),
    ):
        yield _gauge(name, meaning, "host", {(host,): host in hosts for host in report.nodes})


def _of_findings(report: Report) -> Iterator[GaugeMetricFamily]:
    hosts: dict[tuple[str, Status], set[str]] = defaultdict(set)
    for finding in report.findings:
        hosts[finding.check, finding.status].update(finding.hosts)
    checks = dict.fromkeys(finding.check for finding in report.findings)
    counts = {(check, status.value): len(hosts[check, status]) for check in checks for status in Status}
    yield _gauge("check_nodes", "How many nodes have this status in this check.", "check status", counts)
    problems = {
        (host, finding.check, finding.status.value, finding.blame.value if finding.blame else "none"): 1
        for finding in report.findings
        if finding.is_problem
        for host in finding.hosts
    }
    yield _gauge("problem", "1 for each fail, warn and unknown.", "host check status blame", problems)
    links = {(*sorted(link.hosts), link.check): 1 for link in report.bad_links}
    yield _gauge("link_bad", "1 for two healthy nodes that cannot talk.", "host peer check", links)
    switches = {(bad.switch, bad.check): 1 for bad in report.bad_switches}
    yield _gauge("switch_bad", "1 for a switch that is slow or cut, or whose uplink is.", "switch check", switches)
