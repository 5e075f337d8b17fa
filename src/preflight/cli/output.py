"""Where results and progress go."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.text import Text

from preflight.report import files, text
from preflight.report.model import ExitCode, Report

Format = Literal["text", "json"]


def complain(message: str) -> None:
    print(f"preflight: {text.printable(message)}", file=sys.stderr)


def print_text(content: Text, stderr: bool = False) -> None:
    """Lines are never broken, so that a fix can be pasted."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    Console(stderr=stderr).print(content, soft_wrap=True)


@contextlib.contextmanager
def live_progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with Console(stderr=True).status("logging in") as status:
        yield lambda step: status.update(Text(text.printable(step)))


@dataclass
class OutputOptions:
    format: Annotated[Format, typer.Option("--format", help="What goes to standard output.")] = "text"
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="List every pass and skip.")] = False
    output: Annotated[
        list[Path], typer.Option("--output", "-o", metavar="FILE", help="Also write a .json report; repeatable.")
    ] = field(default_factory=list)
    good_hosts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the hosts that can run the job, one a line.")
    ] = None
    bad_hosts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the broken hosts, one a line, for srun --exclude.")
    ] = None

    def __post_init__(self) -> None:
        for path in self.output:
            files.check_destination(path, report=True)
        for path in filter(None, (self.good_hosts, self.bad_hosts)):
            files.check_destination(path)

    def deliver(self, report: Report) -> ExitCode:
        """Files first, so that a closed pipe can't cost them."""
        written = True
        contents = [(path, files.RENDERERS[path.suffix.lower()](report)) for path in self.output]
        for path, hosts in ((self.good_hosts, report.good_hosts), (self.bad_hosts, report.bad_hosts)):
            contents += [(path, "".join(f"{host}\n" for host in hosts))] if path else []
        for path, content in contents:
            try:
                files.write(path, content)
            except OSError as error:
                complain(f"cannot write {path}: {error.strerror}")
                written = False
        if self.format == "json":
            sys.stdout.buffer.write(report.to_json().encode())
        else:
            print_text(text.render(report, self.verbose or report.job.sweep))
        return report.exit_code if written else report.exit_code or ExitCode.UNKNOWN
