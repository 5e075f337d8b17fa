"""Checking the node that the gate runs on."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs

from preflight.analysis.findings import Finding, Status
from preflight.analysis.view import Cluster
from preflight.coordinator.entry import vetted
from preflight.coordinator.run import run_check
from preflight.gate import clock
from preflight.gate.ledger import Ledger
from preflight.gate.settings import Settings
from preflight.gate.stuck import stuck_probes
from preflight.job.describe import describe
from preflight.job.options import Options
from preflight.job.profile import Profile
from preflight.job.spec import Job
from preflight.models.gpu_use import use_of
from preflight.report.model import Report
from preflight.rules.smoke.results import allreduce

_SHARE_FOR_ACTING = 0.25  # of the time limit: for ending the agent, and for the scheduler
_MOST_FOR_ACTING_SECONDS = 30


@dataclass(frozen=True)
class Examination:
    findings: list[Finding]
    report: Report | None = None
    no_all_reduce_because: str | None = None  # although one was asked for


class Examiner:
    def __init__(self, node: str, settings: Settings) -> None:
        options = Options(
            hosts=[node],
            transport="local",
            profile=settings.profile or None,
            only=settings.only,
            skip=settings.skip,
            python=settings.python,
            passive=True,
        )
        plan = describe(options, [], {})  # a hook's variables are some job's, and say nothing about the node
        self._access, self._all_reduces = plan.access, settings.smoke == "nccl"
        self._job = structs.replace(vetted(plan.job), node_only=True, all_gpus_given=settings.all_gpus_given)

    def examine(self, ledger: Ledger, deadline: clock.Deadline, may_have_work: Callable[[], bool]) -> Examination:
        """Passively first, whatever was asked for: only that tells whether the GPUs are free."""
        if stuck := list(stuck_probes()):
            return Examination(stuck)
        report = self._check(self._job, ledger, deadline)
        if not self._all_reduces or report.bad_hosts:
            return Examination(report.findings, report)
        if reason := _why_not_idle(report) or (may_have_work() and "the scheduler may give the node work"):
            return Examination(report.findings, report, reason)

        report = self._check(structs.replace(self._job, passive=False, smoke="nccl"), ledger, deadline)
        said = next(finding for finding in report.findings if finding.check == allreduce.id)
        return Examination(report.findings, report, said.summary if said.status is Status.SKIP else None)

    def _check(self, job: Job, ledger: Ledger, deadline: clock.Deadline) -> Report:
        rules = job.profile.rules_for(job.hosts[0])
        hours = ledger.xid_hours(rules.thresholds.xid_hours, clock.boot_id(), clock.now())
        rules = structs.replace(rules, thresholds=structs.replace(rules.thresholds, xid_hours=hours))
        seconds = max(0.01, deadline.left - min(deadline.limit * _SHARE_FOR_ACTING, _MOST_FOR_ACTING_SECONDS))
        return run_check(structs.replace(job, profile=Profile(job.profile.name, rules), timeout=seconds), self._access)


def _why_not_idle(report: Report) -> str | None:
    (node,) = Cluster(report.job, report.facts).all_nodes.values()
    driver, busy_gib = node.driver, report.job.profile.rules.thresholds.busy_gpu_gib
    if not driver or driver.unfinished or not driver.gpus:
        return "no GPU answers"
    for gpu in driver.gpus:
        if gpu.mig_enabled:
            return f"GPU {gpu.index} is split by MIG"
        if gpu.processes is None and gpu.memory_used_bytes is None:
            return f"GPU {gpu.index} doesn't say whether it is in use"
        if gpu.processes or use_of(gpu, busy_gib, under_windows=False).is_busy(busy_gib):
            return f"GPU {gpu.index} is in use"
    return None
