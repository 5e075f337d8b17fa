import textwrap
from typing import Annotated

import typer
from rich.text import Text

from preflight.cli.output import print_text
from preflight.rules.catalogue import CHECKS, selectors


def checks(name: Annotated[str | None, typer.Argument(metavar="[ID]", help="A check or a family.")] = None) -> None:
    """List the checks, or explain one."""
    wanted = selectors([name or ""])
    width = max(map(len, CHECKS))
    lines = []
    for check in CHECKS.values():
        if not wanted:
            lines.append(Text.assemble((check.id.ljust(width), "bold"), "  ", check.question))
        elif check.id in wanted or check.family in wanted:
            blames = " or ".join(blame.value for blame in check.blames)
            advice = textwrap.indent(textwrap.fill(f"{check.advice} Blames: {blames}.", 96), "    ")
            lines.append(Text.assemble((check.id, "bold"), f"  {check.question}\n{advice}"))
    print_text(Text("\n\n" if wanted else "\n").join(lines))
