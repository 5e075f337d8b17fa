import textwrap
from typing import Annotated

import typer
from rich.text import Text

from preflight.cli.groups import check_names
from preflight.cli.output import print_text
from preflight.job.profile import Profile
from preflight.rules.catalogue import DOCUMENTED, selectors


def checks(
    name: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A check or a family.", autocompletion=check_names)
    ] = None,
) -> None:
    """List the checks, or explain one."""
    wanted = ["site"] if name and name.startswith("site.") else selectors([name or ""], Profile())
    width = max(len(check.id) for check in DOCUMENTED)
    lines = []
    for check in DOCUMENTED:
        if not wanted:
            lines.append(Text.assemble((check.id.ljust(width), "bold"), "  ", check.question))
        elif check.id in wanted or check.family in wanted:
            blames = " or ".join(blame.value for blame in check.blames)
            advice = textwrap.indent(textwrap.fill(f"{check.advice} Blames: {blames}.", 96), "    ")
            lines.append(Text.assemble((check.id, "bold"), f"  {check.question}\n{advice}"))
    print_text(Text("\n\n" if wanted else "\n").join(lines))
