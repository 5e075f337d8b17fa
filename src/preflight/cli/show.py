from pathlib import Path
from typing import Annotated

import typer
from msgspec import structs

from preflight.cli.groups import with_option_groups
from preflight.cli.output import OutputOptions
from preflight.cli.streams import complain
from preflight.job.inputs import UsageError
from preflight.job.options import Flag, ProfileOption
from preflight.job.profile_files import load_profile
from preflight.report.build import build_report
from preflight.report.model import Report, load_report
from preflight.rules.catalogue import refuse_unknown_severities


@with_option_groups
def show(
    context: typer.Context,
    path: Annotated[Path, typer.Argument(metavar="REPORT", help="A report saved as JSON.")],
    output_options: OutputOptions,
    profile: ProfileOption = None,
    anonymise: Annotated[
        bool, Flag("Replace names, addresses, paths and serial numbers, for a bug report. Prints JSON by default.")
    ] = False,
) -> None:
    """Print a saved report, and exit as its check did. With --profile, judge its facts again."""
    output_options.protect([path, profile])
    if anonymise and output_options.history_file:
        raise UsageError("--anonymise would put made-up hosts into the history; drop --history")
    report = load_report(path)
    if profile is not None:
        job = structs.replace(report.job, profile=load_profile(profile))
        refuse_unknown_severities(job.profile)
        if not output_options.quiet and (unmatched := job.profile.unmatched_ranges(job.hosts)):
            complain(unmatched)
        report = build_report(job, report.facts, report.started, report.seconds)
    if anonymise:
        report = _anonymised(report)
        if (source := context.get_parameter_source("format")) and source.name == "DEFAULT":
            output_options.format = "json"
    raise typer.Exit(output_options.deliver(report))


def _anonymised(report: Report) -> Report:
    from preflight.report.anonymous import anonymised  # only this flag waits for its patterns

    result = anonymised(report)
    if not result.judged_alike:
        complain("the findings are the real ones, but the replaced facts would be judged otherwise; please say so")
    return result.report
