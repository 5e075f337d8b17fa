"""Handing a job that has been checked to the supervisor, and speaking for it."""

import contextlib
import sys

from rich.text import Text

from preflight.cli.output import OutputOptions, print_text
from preflight.cli.sequel import Sequel
from preflight.cli.streams import complain
from preflight.report.model import Report
from preflight.watch.incidents import IncidentLog
from preflight.watch.supervisor import Supervisor, WatchedJob


class _Desk:
    def __init__(self, sequel: Sequel, output: OutputOptions, env: dict[str, str]) -> None:
        self._sequel, self._output, self._env = sequel, output, env

    def say(self, line: str) -> None:
        complain(line)

    def show(self, text: Text) -> None:
        print_text(Text.assemble("\n", text, "\n"), stderr=True)

    def as_told(self, report: Report) -> Report:
        return self._sequel.with_doubts_open(report)

    def deliver(self, report: Report, printing: bool) -> None:
        with contextlib.redirect_stdout(sys.stderr):
            self._output.deliver(report, printing=printing)

    def invite(self, report: Report | None) -> dict[str, str]:
        sequel = self._sequel
        return sequel.variables(self._env, sequel.after(report) if report else sequel.without_a_first_check())


def watch(job: WatchedJob, sequel: Sequel, output: OutputOptions, report: Report | None, invitation: str) -> int:
    log = IncidentLog(job.options, output.history_file, complain)
    supervisor = Supervisor(job, report, log, _Desk(sequel, output, job.env))
    return supervisor.supervise(sequel.variables(job.env, invitation))
