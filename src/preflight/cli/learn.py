import os
from pathlib import Path

import typer

from preflight.cli.check import checked
from preflight.cli.groups import with_option_groups
from preflight.cli.output import print_document, print_text
from preflight.cli.streams import complain
from preflight.job.describe import describe
from preflight.job.hosts import fold
from preflight.job.inputs import UsageError
from preflight.job.options import Options
from preflight.render import text
from preflight.render.learn import learnt_profile, sound_hosts
from preflight.report.model import ExitCode, encodable, load_report


@with_option_groups
def learn(options: Options) -> None:
    """Print a profile of these known-good nodes. With --smoke nccl it gets a bandwidth floor too.

    In place of hosts, name the .json report of a burn-in: the nodes that passed it then set floors for their speed.
    """
    if reports := [name for name in options.hosts or () if name.lower().endswith(".json")]:
        if options.hosts != reports[:1]:
            raise UsageError("learn takes either hosts or one report")
        _learn_from(Path(reports[0]))
        return
    if options.smoke == "auto":
        options.smoke = "off"
    report = checked(describe(options, [], os.environ))
    if report.exit_code is not ExitCode.OK:
        print_text(text.render(report), stderr=True)
        complain("these nodes don't pass, so nothing was learnt from them; leave out the hosts or checks that fail")
        raise typer.Exit(report.exit_code)
    print_document(learnt_profile(encodable(report)))


def _learn_from(path: Path) -> None:
    """No node need be known to be good, but most must have been found so."""
    report = load_report(path)
    sound = sound_hosts(report)
    if 2 * len(sound) <= len(report.nodes):
        complain(f"only {len(sound)} of {len(report.nodes)} nodes in {path} passed, so nothing was learnt from it")
        raise typer.Exit(ExitCode.UNKNOWN if report.exit_code is ExitCode.UNKNOWN else ExitCode.FAILED)
    if others := [host for host in report.nodes if host not in sound]:
        complain(f"leaving out {fold(others)}, which had problems")
    print_document(learnt_profile(report, sound))
