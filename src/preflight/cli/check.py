import os

import typer

from preflight.cli.groups import with_option_groups
from preflight.cli.output import OutputOptions, live_progress
from preflight.cli.streams import complain
from preflight.coordinator.entry import check_plan
from preflight.job.describe import Plan, describe
from preflight.job.options import Options
from preflight.report.model import Report


@with_option_groups
def check(options: Options, output_options: OutputOptions) -> None:
    """Say whether a job will run on these nodes.

    Exits 0 on a pass or warning, 1 on a failure, 2 on wrong usage, and 3 when something could not be checked.
    """
    plan = describe(options, [], os.environ)
    output_options.protect(options.input_files, options.hostfile)
    report = checked(plan, output_options.quiet)
    raise typer.Exit(output_options.deliver(report))


def checked(plan: Plan, quiet: bool = False) -> Report:
    with live_progress() as progress:
        return check_plan(plan, complain, progress, quiet)
