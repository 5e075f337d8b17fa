import contextlib
import os
import sys
import time
from typing import Annotated

import typer

from preflight.cli import stopping
from preflight.cli.groups import with_option_groups
from preflight.cli.output import OutputOptions, live_progress
from preflight.cli.streams import complain
from preflight.coordinator.entry import check_plan
from preflight.coordinator.fleet import Progress
from preflight.job.burn import DEFAULT_DURATION, describe_burn_in, seconds_of
from preflight.job.options import Flag, Options

_LINES_IN_A_LOG = 10
_SECONDS_BETWEEN_LINES = 5  # at least


@with_option_groups
def burn_in(
    options: Options,
    output_options: OutputOptions,
    duration: Annotated[
        str, Flag("For the whole run, such as 90s, 10m or 2h. Default: 10m.", "TIME", harmless=True)
    ] = DEFAULT_DURATION,
) -> None:
    """Check new nodes, then load all of their GPUs at once and name those that are wrong, slow or hot.

    With no GPU it loads the CPUs. Ctrl-C ends the load and reports what was done. Exits as check does.
    """
    plan = describe_burn_in(options, duration, os.environ)
    output_options.protect(options.input_files, options.hostfile)
    stopping.reports_anyway.set()
    for_a_log = not (sys.stderr.isatty() or output_options.quiet)
    with contextlib.nullcontext(_now_and_then(seconds_of(duration))) if for_a_log else live_progress() as progress:
        report = check_plan(plan, complain, progress, output_options.quiet)
    raise typer.Exit(output_options.deliver(report))


def _now_and_then(seconds: float) -> Progress:
    pause, last = max(seconds / _LINES_IN_A_LOG, _SECONDS_BETWEEN_LINES), time.monotonic()

    def progress(line: str) -> None:
        nonlocal last
        if time.monotonic() - last >= pause:
            last = time.monotonic()
            complain(line)

    return progress
