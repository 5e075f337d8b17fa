import os

import typer

from preflight.cli.check import checked
from preflight.cli.groups import with_option_groups
from preflight.cli.output import print_document, print_text
from preflight.cli.streams import complain
from preflight.job.describe import describe
from preflight.job.options import Options
from preflight.render import text
from preflight.render.learn import learnt_profile
from preflight.report.model import ExitCode, encodable


@with_option_groups
def learn(options: Options) -> None:
    """Print a profile of these known-good nodes. With --smoke nccl it gets a bandwidth floor too."""
    if options.smoke == "auto":
        options.smoke = "off"
    report = checked(describe(options, [], os.environ))
    if report.exit_code is not ExitCode.OK:
        print_text(text.render(report), stderr=True)
        complain("these nodes don't pass, so nothing was learnt from them; leave out the hosts or checks that fail")
        raise typer.Exit(report.exit_code)
    print_document(learnt_profile(encodable(report)))
