from pathlib import Path
from typing import Annotated

import typer

from preflight.cli.output import TextOrJson, print_answer
from preflight.history.diff import compare
from preflight.render.changes_text import render_diff
from preflight.report.model import load_report


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A report saved as JSON.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="A later one.")],
    form: TextOrJson = "text",
) -> None:
    """Show what changed between two reports: faults, hosts, drivers and firmware.

    Exits 0 if nothing did, 1 if something did, and 2 on wrong usage.
    """
    found = compare(load_report(old), load_report(new))
    print_answer(found, form, render_diff)
    raise typer.Exit(int(found.differs))
