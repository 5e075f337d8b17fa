"""How `run` arranges for a check from inside to follow its own."""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Mapping

from msgspec import structs

from preflight.agent import tcp
from preflight.cli.inside import TO_MOUNT, Brief
from preflight.cli.output import OutputOptions
from preflight.cli.streams import complain
from preflight.coordinator.entry import vetted
from preflight.coordinator.outcome import CheckOutcome
from preflight.hook.ticket import hooked
from preflight.job.describe import Plan
from preflight.job.inputs import UsageError
from preflight.job.spec import InsideChoice
from preflight.report.amend import may_yet_pass, with_failures_open
from preflight.report.model import ExitCode, Report
from preflight.transport.bundle import Bundle
from preflight.transport.slurm.ports import listen_as_srun_does
from preflight.transport.summon import Summoned, summon, ticket_for

_SCRIPT_BYTES = 1 << 20


class Sequel:
    def __init__(
        self, plan: Plan, command: list[str], output: OutputOptions, inside: InsideChoice, mark: Mapping[str, str]
    ) -> None:
        assert plan.job.launch
        self._mark = mark
        self._summoned: Summoned | None = None
        self._launch, self._command, self._output = plan.job.launch, command, output
        self._follows = inside == "on" or (inside == "auto" and self._launch.read != "fully")
        self.plan = dataclasses.replace(plan, job=structs.replace(plan.job, inside_follows=self._follows))

    def without_a_first_check(self) -> str:
        if not self._follows:
            raise UsageError(
                "outside an allocation srun has no nodes yet, so the job can be checked only from inside; "
                "drop --dry-run and --inside off, or use salloc or sbatch"
            )
        vetted(self.plan.job)
        return self._summon(None)

    def after(self, report: Report) -> str:
        """The invitation for the job's ranks. Empty if no check follows."""
        if not self._follows or (report.exit_code is ExitCode.FAILED and not may_yet_pass(report, self._spells)):
            return ""
        try:
            return self._summon(_as_told(report))
        except Exception as error:  # it must not cost the report
            complain(f"the job's settings will not be checked: {error}")
            return ""

    def as_told(self, outcome: CheckOutcome) -> Report:
        return _as_told(outcome.report) if outcome.shared else outcome.report

    def with_doubts_open(self, report: Report) -> Report:
        """As `as_told` will give it, if `after` is called."""
        return _as_told(report) if self._follows and may_yet_pass(report, self._spells) else report

    def variables(self, env: Mapping[str, str], invitation: str) -> dict[str, str]:
        """Those that the ranks need in order to accept the invitation."""
        if not invitation:
            return {}
        return hooked(env, str(ticket_for(invitation, Bundle(self.plan.access.site_executables))))

    def call_off(self) -> None:
        """For a job that is not started after all, or its ranks would be reported as missing."""
        if self._summoned:
            self._summoned.dismiss()

    def _summon(self, earlier: Report | None) -> str:
        plan = self.plan
        if self._launch.in_container and not self._output.quiet:
            complain(f"to be checked from inside, {TO_MOUNT}")
        under_slurm = self._launch.launcher == "srun" or "SLURM_JOB_ID" in os.environ
        listener = asyncio.run(listen_as_srun_does()) if under_slurm else tcp.bind(0)
        brief = Brief(plan.job, plan.peer_timeout, earlier, self._output, plan.access.site_executables)
        self._summoned = summon(listener, brief, self._mark)
        return self._summoned.invitation

    def _spells(self, name: str) -> bool:
        """Whether the command has this word, or a script that it names does."""
        words = {word for argument in self._command for word in (argument, *argument.split())}
        for path in filter(os.path.isfile, words):
            with contextlib.suppress(OSError), open(path, "rb") as script:
                if name.encode() in script.read(_SCRIPT_BYTES):
                    return True
        return any(name in word for word in words)


def _as_told(report: Report) -> Report:
    """Given that a check follows, which it does after a failure only if the job may yet put that right."""
    return with_failures_open(report) if report.exit_code is ExitCode.FAILED else report
