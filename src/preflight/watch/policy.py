"""What a failure means, and whether to try again. Nothing here does I/O."""

import signal
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from preflight.agent.records.live import MARK, Frame
from preflight.analysis.findings import LINK, NODE, Finding, Status, fail
from preflight.explain.causes import rests_on
from preflight.explain.model import Explanation
from preflight.job.describe import Plan
from preflight.job.hosts import fold
from preflight.report.inspection import put_down_to
from preflight.report.model import Report
from preflight.report.timeline import Action
from preflight.rules.catalogue import CHECKS
from preflight.watch.placement import fixed_hosts, without
from preflight.watch.process import SIGNALLED, STOPS, WARNINGS, exit_code_of

STALLED = 124
_AT_ONCE_SECONDS = 600
_HANGS = ("stalled-rank", "desync", "straggler")  # also where torch's own time-out has ended them
_OR_A_LOST_PEER = ("killed", "rendezvous")  # unless the log says more


@dataclass
class Mishap:
    explanation: Explanation
    returncode: int | None  # None for a stall
    worked_seconds: float
    where: Frame | None = None
    lost: list[str] = field(default_factory=list)  # hosts that have just failed to answer
    culprits: list[str] = field(default_factory=list)  # the explanation's hosts, as the user names them
    is_confirmed: bool = False  # a check has found the node or the link
    set_aside: list[str] = field(default_factory=list)
    evidence: Path | None = None

    @property
    def exit_code(self) -> int:
        return STALLED if self.returncode is None else exit_code_of(self.returncode)

    @property
    def broken_hosts(self) -> list[str]:
        return self.culprits if self.explanation.blame == "node" else []

    def weigh(self, findings: Iterable[Finding], hosts: list[str]) -> list[str]:
        """A failure of the attempt's own nodes or links outweighs what their ranks made of it. Gives those nodes."""
        used = set(hosts)
        failures = [each for each in findings if each.status is Status.FAIL and _concerns(each, used)]
        blamed = {host for each in failures if each.blame is NODE for host in each.hosts}
        broken = [host for host in hosts if host in blamed]
        if failures and not self.is_confirmed:
            first, told = min(failures, key=lambda each: each.blame is not NODE), self.explanation
            if told.blame not in ("node", "link") and self.returncode is not None:
                told.cause, told.summary, told.ranks, told.confidence = "unknown", "the job failed", [], "likely"
            if first.summary not in told.summary:
                put_down_to(told, first)
            if not told.found_cause and (first.check not in CHECKS or CHECKS[first.check].always):
                told.cause = "unreachable"
            told.hosts = [host for host in first.hosts if host in used]
            self.culprits, self.is_confirmed = broken, True
        return broken

    @property
    def lacks_a_rank(self) -> bool:
        """One has ended on a node that still answers, and the others wait for it."""
        return rests_on(self.explanation, "stalled-rank/gone") and not self.lost

    def heed(self, logged: Explanation) -> None:
        """The output says why that rank ended."""
        if logged.found_cause and logged.cause not in _HANGS:
            told = self.explanation
            told.cause, told.blame, told.confidence = logged.cause, logged.blame, logged.confidence
            told.summary += f"; {logged.summary}"
            told.evidence, told.fix, told.checks = logged.evidence, logged.fix, logged.checks

    def lose_to_the_scheduler(self, hosts: list[str]) -> None:
        if hosts:
            gone = fail(NODE, "Slurm has taken it out of the job", "sinfo -R says why", hosts=hosts)
            self.weigh([gone], hosts)

    @property
    def was_stopped(self) -> bool:
        """By a cancellation, a time limit or a preemption, as far as the job's output and status tell."""
        if self.returncode is None:
            return False
        by_a_stop = self.exit_code - SIGNALLED in (*STOPS, *WARNINGS, signal.SIGPIPE)
        if by_a_stop and (self.returncode < 0 or not self.explanation.found_cause):
            return True
        return rests_on(self.explanation, "stopped", "stopped/preempted")

    @property
    def was_told_to_end(self) -> bool:
        """Which also happens when a node shuts down, so it is a cancellation only if all nodes are well."""
        return self.returncode is not None and rests_on(
            self.explanation, "stopped/cancelled", "killed/terminated", "killed/hangup"
        )

    @property
    def why_not_again(self) -> str | None:
        cause, blame = self.explanation.cause, self.explanation.blame
        is_a_guess = cause in _OR_A_LOST_PEER and self.explanation.confidence == "likely"
        if cause in _HANGS or is_a_guess:
            return None
        return {"application": "the fault is in the program", "job": "the fault is in the job's settings"}.get(blame)


def _concerns(failure: Finding, used: set[str]) -> bool:
    if failure.links:
        return any(used.issuperset(link.hosts) for link in failure.links)
    if failure.sides:
        return sum(not used.isdisjoint(side) for side in failure.sides) > 1
    return failure.blame in (NODE, LINK) and not used.isdisjoint(failure.hosts)


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str = ""


class Policy:
    def __init__(self, plan: Plan, restarts: int | None) -> None:
        self.may_end_the_job = restarts is not None and not plan.peers
        self.why_only_watching = "restarting is left to the platform" if plan.peers else "--restarts was not given"
        self.most_attempts = (restarts or 0) + 1
        self._is_tied = bool(fixed_hosts(plan))
        self._failures: list[object] = []

    def decide(
        self, mishap: Mishap, used: list[str], chosen: list[str], report: Report | None, strangers: list[str]
    ) -> Decision:
        """Once for each attempt. The next would get the `chosen` hosts, and `strangers` may have ranks left."""
        failure = mishap.explanation.cause, mishap.explanation.ranks, mishap.where
        is_a_repeat = self._failures[-1:] == [failure] and mishap.worked_seconds < _AT_ONCE_SECONDS
        self._failures.append(failure)
        dropped = without(used, chosen)
        because = report.because if report else ""
        if not self.may_end_the_job:
            return Decision("reported", self.why_only_watching)
        if reason := mishap.why_not_again:
            return Decision("reported", reason)
        if len(self._failures) >= self.most_attempts:
            reason = f"that was attempt {len(self._failures)} of {self.most_attempts}"
        elif strangers:
            reason = (
                f"ranks that may be this job's still run on {fold(strangers)}; end them yourself, "
                f"and have the command pass {MARK} on to its ranks"
            )
        elif dropped and self._is_tied:
            reason = f"the command is tied to {fold(dropped)}{because}; with spares, --need and {{hosts}} it could move"
        elif len(chosen) < len(used):
            reason = f"too few nodes are left, {len(chosen)} of the {len(used)} that the job needs{because}"
        elif report and report.job.strict and not set(chosen) <= set(report.good_hosts):
            reason = "with --strict the nodes must pass every check"
        elif is_a_repeat and not dropped:
            reason = "the same failure came again at once, on the same nodes"
        return Decision("gave-up", reason) if reason else Decision("restarted")
