import functools
from pathlib import Path
from typing import Annotated

import typer

from preflight.cli.output import TextOrJson, print_answer
from preflight.cli.streams import complain
from preflight.history.store import HistoryUnavailable, read
from preflight.job.hosts import fold, parse_hosts
from preflight.job.inputs import UsageError
from preflight.render import history_text
from preflight.report.model import ExitCode


def history(
    history_file: Annotated[
        Path | None, typer.Option("--history", metavar="FILE", help="The file that check --history keeps.")
    ] = None,
    host: Annotated[str | None, typer.Argument(metavar="HOST", help="Only this node, or these: gpu[01-04].")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="Entries in each list of the text.")] = 20,
    form: TextOrJson = "text",
) -> None:
    """Show past verdicts: when a node went bad, and which nodes keep failing."""
    if history_file is None:
        raise UsageError("name the history with --history FILE, or in the config file")
    try:
        past = read(history_file)
    except HistoryUnavailable as error:
        complain(str(error))
        raise typer.Exit(ExitCode.UNKNOWN) from None
    if host is not None:
        wanted = {parsed.label for parsed in parse_hosts([host])}
        if not wanted:
            raise UsageError("the list of hosts is empty")
        past = past.of(wanted)
        if unknown := wanted - {stretch.host for stretch in past.verdicts}:
            raise UsageError(f"{history_file} has no run of {fold(unknown)}; spell hosts as they were given to check")
    render = history_text.render_hosts if host else history_text.render_cluster
    print_answer(past, form, functools.partial(render, limit=limit))
