"""Where results and progress go."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.text import Text

from preflight.analysis.findings import Status
from preflight.cli.streams import complain
from preflight.escaping import printable
from preflight.history import store as history
from preflight.job.inputs import UsageError
from preflight.job.options import Flag
from preflight.render import changes_text, files, formats, text
from preflight.report.model import Content, ExitCode, Report, encodable, json_text
from preflight.report.timeline import Change

Format = Literal["text", "json", "prometheus", "html"]
TextOrJson = Annotated[Literal["text", "json"], typer.Option("--format", help="What goes to standard output.")]


def print_text(content: Text, stderr: bool = False) -> None:
    """Lines are never broken, so that a fix can be pasted."""
    Console(stderr=stderr).print(content, soft_wrap=True)


def print_answer(answer: Content, form: TextOrJson, as_text: Callable[[Content], Text]) -> None:
    if form == "json":
        print_document(json_text(encodable(answer)))
    else:
        print_text(as_text(answer))


def print_document(content: str) -> None:
    """In UTF-8, whatever the locale."""
    sys.stdout.buffer.write(content.encode())
    sys.stdout.buffer.flush()


@contextlib.contextmanager
def live_progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with Console(stderr=True).status("logging in") as status:
        yield lambda step: status.update(Text(printable(step)))


def _refuse_overlaps(outputs: list[Path]) -> None:
    for one, other in itertools.combinations(outputs, 2):
        if files.would_replace(one, other):
            raise UsageError(f"{other} is named for two outputs, and one would replace it; give each its own file")


@dataclass
class OutputOptions:
    format: Annotated[Format, Flag("What goes to standard output.")] = "text"
    verbose: Annotated[bool, Flag("List every pass and skip.", spelled="--verbose -v")] = False
    output: Annotated[
        list[Path], Flag("Also write a .json, .prom or .html; repeatable.", "FILE", spelled="--output -o")
    ] = field(default_factory=list)
    good_hosts: Annotated[Path | None, Flag("Write the hosts that can run the job, one a line.", "FILE")] = None
    bad_hosts: Annotated[Path | None, Flag("Write the broken hosts, one a line, for srun --exclude.", "FILE")] = None
    quiet: Annotated[
        bool, Flag("Print only what changed; without --history, only if there is a problem.", spelled="--quiet -q")
    ] = False
    history_file: Annotated[Path | None, Flag("Keep past runs here, for --quiet.", "FILE", spelled="--history")] = None
    history_runs: Annotated[int, Flag("How many runs the history keeps.", "N", 1, 10**9, harmless=False)] = (
        history.DEFAULT_RUNS_KEPT
    )

    def __post_init__(self) -> None:
        self._hostfiles: list[Path] = []
        self.output = list(dict.fromkeys(self.output))
        for path in self.output:
            files.check_destination(path, report=True)
        for path in self._lists:
            files.check_destination(path)
        if self.history_file:
            history.check_place(self.history_file)
        _refuse_overlaps(self._destinations)
        for path in (*self.output, *self._lists):
            if history.is_database(path):
                raise UsageError(f"{path} is a history or another database, and an output would replace it")

    @property
    def _lists(self) -> list[Path]:
        return list(filter(None, (self.good_hosts, self.bad_hosts)))

    @property
    def _destinations(self) -> list[Path]:
        return list(filter(None, (*self.output, *self._lists, self.history_file)))

    def protect(self, inputs: Iterable[Path | str | None], *hostfiles: Path | None, log: Path | None = None) -> None:
        """Refuse outputs that name a file that the command reads. Only a list of hosts may replace the host file."""
        self._hostfiles = list(filter(None, hostfiles))
        written = [*self._destinations, *filter(None, [log])]
        _refuse_overlaps(written)
        others = [path for path in written if path not in self._lists]
        for read, path in (*itertools.product(inputs, written), *itertools.product(hostfiles, others)):
            if read and os.path.exists(read) and files.would_replace(path, Path(read)):
                raise UsageError(f"{read} is an input, and writing {path} would replace it; name another file")

    def deliver(self, report: Report, stderr: bool = False, printing: bool = True) -> ExitCode:
        """Files first, so that a pipe nobody reads can't hold them up. `stderr` moves the text, and no other format."""
        report, news, errors = encodable(report), None, []
        if self.history_file:
            try:
                news = history.record(self.history_file, report, self.history_runs)
            except (history.HistoryUnavailable, UsageError) as error:
                errors.append(str(error))
        for path, content in self._files(report):
            if not content and any(files.would_replace(path, hostfile) for hostfile in self._hostfiles):
                errors.append(f"{path} is left as it was: it is the host file, and the list for it is empty")
                continue
            try:
                files.write(path, content)
            except OSError as error:
                errors.append(f"cannot write {path}: {error.strerror}")
        for message in errors:
            complain(message)
        if printing:
            self._print(report, news, stderr)
        return report.exit_code or (ExitCode.UNKNOWN if errors else ExitCode.OK)

    def _files(self, report: Report) -> Iterator[tuple[Path, str]]:
        for path in self.output:
            yield path, formats.render(report, formats.EXTENSIONS[path.suffix.lower()])
        for listing, hosts in ((self.good_hosts, report.good_hosts), (self.bad_hosts, report.bad_hosts)):
            if listing:
                yield listing, "".join(f"{host}\n" for host in hosts)

    def _print(self, report: Report, news: list[Change] | None, stderr: bool) -> None:
        """`news` is None where no history could say what is new. Then any problem might be."""
        troubled = report.verdict is not Status.PASS or report.exit_code is not ExitCode.OK
        # A run that checked nothing has no fault to its name, and its silence would be taken for health.
        blind = report.verdict is Status.UNKNOWN and not any(finding.is_problem for finding in report.findings)
        if self.quiet and not (troubled if news is None else news or blind):
            return
        if self.format != "text":
            print_document(formats.render(report, self.format))
        elif self.quiet and news:
            print_text(changes_text.render_news(news, report), stderr)
        else:
            print_text(text.render(report, self.verbose or report.job.sweep), stderr)
