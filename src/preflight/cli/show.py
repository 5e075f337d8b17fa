from pathlib import Path
from typing import Annotated

import typer

from preflight.cli.groups import with_option_groups
from preflight.cli.output import OutputOptions
from preflight.report.model import load_report


@with_option_groups
def show(
    report: Annotated[Path, typer.Argument(help="A report saved as JSON.")], output_options: OutputOptions
) -> None:
    """Print a saved report, and exit as its check did."""
    raise typer.Exit(output_options.deliver(load_report(report)))
