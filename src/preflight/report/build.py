"""From a job and its facts to the verdict."""

from collections import defaultdict
from datetime import datetime

from msgspec.structs import replace

from preflight.analysis import rounds
from preflight.analysis.findings import Blame, Finding, Status, worst
from preflight.analysis.fitness import best_first, fit_hosts
from preflight.analysis.view import Cluster, Node
from preflight.facts import Facts, Measurements
from preflight.job.spec import Job
from preflight.judging.declare import Check, findings_of, first_failed
from preflight.report.model import SCHEMA, BadSwitch, ExitCode, LaunchSummary, NodeReport, Report, SmokeSummary
from preflight.rules.catalogue import CHECKS, checks_for
from preflight.version import VERSION


def build_report(job: Job, facts: Facts, started: datetime, seconds: float) -> Report:
    cluster = Cluster(job, facts)
    checks = checks_for(job.profile)
    findings = findings_of(checks, cluster)
    failures = [finding for finding in findings if finding.status is Status.FAIL]
    broken = {host for finding in failures if finding.blame is Blame.NODE for host in finding.hosts}
    good = good_hosts(cluster, checks)[: job.need]
    by_host = _by_host(findings)
    verdict, checked = _verdict(job, findings), _checked_something(job, findings)
    exit_code = _exit_code(verdict)
    if job.need and checked:
        exit_code = ExitCode.OK if len(good) >= job.need else exit_code or ExitCode.FAILED
    report = Report(
        schema=SCHEMA,
        version=VERSION,
        verdict=verdict,
        exit_code=exit_code,
        findings=findings,
        good_hosts=good if checked else [],
        bad_hosts=[host for host in job.hosts if host in broken],
        bad_links=[link for finding in failures for link in finding.links],
        bad_switches=[
            BadSwitch(each.switches[0], each.hosts, each.check) for each in findings if len(each.switches) == 1
        ],
        suggested_env={name: value for finding in findings for name, value in finding.suggested_env.items()},
        smoke=_smoke(facts.measurements),
        backend=cluster.backend,
        started=started.replace(microsecond=0),
        seconds=round(seconds, 2),
        job=replace(job, topology=None),
        nodes={
            host: NodeReport(_verdict(job, by_host[host]), _nccl_interface(node), node.facts)
            for host, node in cluster.all_nodes.items()
        },
        measurements=facts.measurements,
        launch=LaunchSummary(job.launch.launcher, job.launch.read, bool(job.seating)) if job.launch else None,
    )
    cluster.forget()
    return report


def with_findings(report: Report, findings: list[Finding]) -> Report:
    """And the verdicts that follow from them. No node may be blamed that wasn't before."""
    by_host, verdict = _by_host(findings), _verdict(report.job, findings)
    nodes = {host: replace(node, verdict=_verdict(report.job, by_host[host])) for host, node in report.nodes.items()}
    return replace(report, findings=findings, verdict=verdict, exit_code=_exit_code(verdict), nodes=nodes)


def good_hosts(cluster: Cluster, checks: list[Check]) -> list[str]:
    """Fit, with nothing unknown, and proven together by the all-reduce if there was one. Those needed come first."""
    job, measurements = cluster.job, cluster.measurements
    unfit = (Status.FAIL, Status.UNKNOWN, *([Status.WARN] if job.strict else []))
    findings = findings_of(checks, cluster)
    hosts = fit_hosts(cluster, findings, unfit)
    if any("all_reduce" in check.needs and not check.left_out(job) for check in checks):
        proof = rounds.proof(measurements.rounds)
        hosts = [host for host in hosts if proof and host in proof.ranks]
    hosts = best_first(hosts, findings, job.need)
    for master in (attempt.master for attempt in measurements.rendezvous[-1:]):
        failed = first_failed(cluster.all_nodes[master], (check for check in checks if "rendezvous" in check.needs))
        if failed or (job.master_addr and master not in hosts):
            return []  # no master, no job
        if job.master_addr and job.need and hosts.index(master) >= job.need:
            hosts.insert(job.need - 1, hosts.pop(hosts.index(master)))
    return hosts


def _by_host(findings: list[Finding]) -> dict[str, list[Finding]]:
    by_host = defaultdict(list)
    for finding in findings:
        for host in finding.hosts:
            by_host[host].append(finding)
    return by_host


def _exit_code(verdict: Status) -> ExitCode:
    return {Status.FAIL: ExitCode.FAILED, Status.UNKNOWN: ExitCode.UNKNOWN}.get(verdict, ExitCode.OK)


def _checked_something(job: Job, findings: list[Finding]) -> bool:
    """Logging in counts only for someone who asked for just that."""
    unasked = {check.id for check in CHECKS.values() if check.always and {check.id, check.family}.isdisjoint(job.only)}
    judged = (finding for finding in findings if finding.status is not Status.SKIP)
    return any(finding.is_problem or finding.check not in unasked for finding in judged)


def _verdict(job: Job, findings: list[Finding]) -> Status:
    statuses = {finding.status for finding in findings}
    if job.strict and Status.WARN in statuses:
        return Status.FAIL
    return worst(statuses) if _checked_something(job, findings) else Status.UNKNOWN


def _nccl_interface(node: Node) -> str | None:
    first = node.nccl_choice.first if node.facts.network else None
    return first.interface if first else None


def _smoke(measurements: Measurements) -> SmokeSummary | None:
    last = rounds.last_whole(measurements.rounds)
    if last is None:
        return None
    summary = SmokeSummary(last.backend, len(last.all_ranks), list(last.hosts), last.passed, last.seconds)
    if last.passed and (rates := rounds.bandwidths(last)):
        summary.algbw, summary.busbw = (round(rate, 4) for rate in max(rate[1:] for rate in rates))
    return summary
