"""One attempt after another, until the job ends well or there is a reason to stop."""

import asyncio
import signal
import traceback
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Protocol

from rich.text import Text

from preflight.agent.records.live import MARK
from preflight.analysis.findings import Status
from preflight.coordinator.aftermath import Aftermath, clear_and_check
from preflight.coordinator.inspect import Sighting
from preflight.hook.ticket import hook_path
from preflight.job import placeholders
from preflight.job.describe import Plan
from preflight.job.hosts import fold
from preflight.job.launchers.forward import forwarding
from preflight.render import explanation, inspection
from preflight.report.inspection import Inspection
from preflight.report.model import Report
from preflight.report.timeline import Incident
from preflight.units import duration
from preflight.watch import placement
from preflight.watch.attempt import Attempt
from preflight.watch.footprint import Footprint
from preflight.watch.incidents import IncidentLog
from preflight.watch.policy import Decision, Mishap, Policy
from preflight.watch.process import WARNINGS, Heard, JobProcess, exit_code_of
from preflight.watch.roster import Roster
from preflight.watch.settings import WatchOptions

Invitation = dict[str, str]  # the variables with which an attempt's ranks are checked from inside


class Desk(Protocol):
    """What the command does for us."""

    def say(self, line: str) -> None: ...
    def show(self, text: Text) -> None: ...
    def as_told(self, report: Report) -> Report: ...
    def deliver(self, report: Report, printing: bool) -> None: ...
    def invite(self, report: Report | None) -> Invitation: ...


@dataclass
class WatchedJob:
    plan: Plan
    command: list[str]
    env: dict[str, str]
    options: WatchOptions
    mark: dict[str, str]  # the variable by which its processes are known
    with_hook: bool
    is_first_on_node: bool  # of several instances on a node, only that one looks at it


class Supervisor:
    def __init__(self, job: WatchedJob, report: Report | None, log: IncidentLog, desk: Desk) -> None:
        self._job, self._plan, self._log, self._desk = job, job.plan, log, desk
        self._policy = Policy(job.plan, job.options.restarts)
        self._footprint = Footprint(job.mark, job.plan, job.env)
        self._roster = Roster(job.plan, self._footprint, report)
        self._heard = Heard()
        self._number = 0

    def supervise(self, invitation: Invitation) -> int:
        """Gives the exit code."""
        for number in WARNINGS:  # one that comes between two attempts must not end us without a word
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda got, _: self._heard.note(got))
        try:
            while not isinstance(outcome := self._try(invitation), int):
                invitation = outcome
            return outcome
        finally:
            self._log.close()

    def _try(self, invitation: Invitation) -> int | Invitation:
        self._number += 1
        process, job = JobProcess(*self._launch(invitation)), self._job
        attempt = Attempt(process, self._nodes_in_sight(), self._footprint, job.options.stall, self._desk.say)
        stalled = asyncio.run(attempt.attend(self._heard, self._on_stall))
        code = stalled.exit_code if stalled else exit_code_of(process.returncode or 0)
        try:
            reader_left = process.drain()
            if not stalled and (not code or reader_left or self._heard.of_the_end):
                return self._leave(attempt, code)
            return self._after(stalled or attempt.of_failure(self._roster.labels_of), attempt)
        except Exception:  # a fault of ours must not change the job's exit code
            traceback.print_exc()
            if stalled:
                attempt.end_here()
            return code
        except (KeyboardInterrupt, asyncio.CancelledError):  # we were told to end, and so is what is left of the job
            self._leave(attempt, code)
            raise
        finally:
            process.close()

    def _launch(self, invitation: Invitation) -> tuple[list[str], dict[str, str]]:
        job, hosts, env = self._job, self._roster.hosts, self._job.env
        own = {"PREFLIGHT_HOSTS": ",".join(hosts), "PREFLIGHT_ATTEMPT": str(self._number)}
        own |= job.mark | (hook_path(env) if job.with_hook else {}) | invitation
        if self._number > 1 and self._footprint.slurm_job:  # a step that has lost a node keeps its CPUs for minutes
            env = env | {"SLURM_OVERLAP": "1"}
        return forwarding(placeholders.filled(job.command, hosts), env | own, list(own))

    def _nodes_in_sight(self) -> Plan | None:
        if self._plan.peers:
            return placement.own_node(self._plan) if self._job.is_first_on_node else None
        return self._plan.on(self._roster.hosts, need=None) if self._roster.hosts else None

    def _leave(self, attempt: Attempt, code: int) -> int:
        """After a good end or a cancellation. A launcher that logs in to the nodes may leave ranks behind there."""
        if self._policy.may_end_the_job:
            self._roster.clear(attempt.end_here if code else None)
        return code

    def _on_stall(self, mishap: Mishap, sighting: Sighting) -> bool:
        """Says so, and whether the job is to be ended."""
        self._desk.say(f"the job has made no progress for {duration(self._job.options.stall)} or more")
        self._desk.show(inspection.render(sighting.inspection))
        if not self._policy.may_end_the_job:
            reason = self._policy.why_only_watching
        elif sighting.is_doubtful:
            reason = f"nothing shows that these ranks are this job's; have the command pass {MARK} on to them"
        else:
            return True
        self._desk.say(f"the job is left running: {reason}")
        mishap.set_aside = mishap.broken_hosts
        self._record(mishap, Decision("reported", reason))
        return False

    def _after(self, mishap: Mishap, attempt: Attempt) -> int | Invitation:
        roster, desk = self._roster, self._desk
        pool = placement.still_allocated(self._plan.job.hosts, self._footprint.slurm_job)
        if pool is None or mishap.was_stopped:
            return self._leave(attempt, mishap.exit_code)
        if not (self._job.is_first_on_node or mishap.explanation.found_cause):
            return mishap.exit_code
        if self._footprint.slurm_job:
            mishap.lose_to_the_scheduler(placement.without(roster.hosts, pool))
        if isinstance(mishap.explanation, Inspection):
            mishap.evidence = self._log.save_evidence(self._number, mishap.explanation, attempt.process.output())
        roster.note(mishap)
        aftermath = self._check_again(pool, attempt, mishap.evidence)
        attempt.process.drain()
        if report := aftermath.report and desk.as_told(aftermath.report):
            roster.set_aside(mishap, mishap.weigh(report.findings, roster.hosts))
        if mishap.was_told_to_end and not mishap.is_confirmed:
            if self._policy.may_end_the_job:
                desk.say("the job is not restarted: something outside it told it to end")
            return mishap.exit_code
        chosen = placement.choose_hosts(self._plan, report, len(roster.hosts)) if report else []
        if self._heard.of_the_end:
            decision = Decision("reported", "a signal has announced the job's end")
        else:
            decision = self._policy.decide(mishap, roster.hosts, chosen, report, aftermath.strangers)
        self._tell(mishap, report, decision, chosen)
        self._record(mishap, decision)
        if decision.action != "restarted":
            return mishap.exit_code
        roster.use(chosen, report)
        return desk.invite(report)

    def _check_again(self, pool: list[str], attempt: Attempt, evidence: Path | None) -> Aftermath:
        if self._plan.peers:
            return clear_and_check(attempt.plan, None) if attempt.plan else Aftermath()
        if self._policy.may_end_the_job:
            return self._roster.clear_and_check(pool, attempt.end_here, evidence and evidence / "dumps")
        return self._roster.check(pool)

    def _tell(self, mishap: Mishap, report: Report | None, decision: Decision, chosen: list[str]) -> None:
        desk = self._desk
        if mishap.returncode is not None:
            desk.show(explanation.render(mishap.explanation))
        if report:
            is_news = bool(report.bad_hosts or report.bad_links) or report.verdict is Status.UNKNOWN
            is_news |= decision.action == "gave-up" and not chosen
            desk.deliver(report, printing=is_news)
            if not is_news:
                desk.say(f"a new check finds no fault with {fold(report.nodes)}")
        if mishap.evidence:
            desk.say(f"the evidence is in {mishap.evidence}")
        if decision.action == "restarted":
            dropped = placement.without(self._roster.hosts, chosen)
            where = f" on {fold(chosen)}" * bool(chosen) + f", without {fold(dropped)}" * bool(dropped)
            desk.say(f"starting attempt {self._number + 1} of at most {self._policy.most_attempts}{where}")
        elif self._policy.may_end_the_job:
            desk.say(
                f"{'giving up' if decision.action == 'gave-up' else 'the job is not restarted'}: {decision.reason}"
            )

    def _record(self, mishap: Mishap, decision: Decision) -> None:
        incident = Incident(
            attempt=self._number,
            time=datetime.now(timezone.utc).replace(microsecond=0),
            hosts=self._roster.hosts,
            explanation=mishap.explanation,
            bad_hosts=mishap.set_aside,
            action=decision.action,
            reason=decision.reason,
            exit_code=None if mishap.returncode is None else mishap.exit_code,
            culprits=mishap.culprits,
            evidence=str(mishap.evidence) if mishap.evidence else None,
        )
        self._log.add(incident)
