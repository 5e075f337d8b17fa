import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from preflight.cli.output import Format, print_text
from preflight.explain.model import Explanation, Waiters
from preflight.job.hosts import fold
from preflight.report.model import ExitCode
from preflight.report.text import printable

_MAX_ROWS = 12


def explain(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Files, folders, or - for standard input.")],
    format: Annotated[Format, typer.Option("--format", help="What goes to standard output.")] = "text",
) -> None:
    """Say why a job failed, from its logs."""
    # Imported here, so that other commands don't pay for compiling the patterns.
    from preflight.explain.diagnose import explain_logs
    from preflight.explain.files import read_logs

    explanation = explain_logs(read_logs(logs))
    if format == "json":
        sys.stdout.buffer.write(explanation.to_json().encode())
    else:
        print_text(Text("\n\n").join(Text("\n").join(block) for block in _blocks(explanation) if block))
    raise typer.Exit(ExitCode.OK if explanation.found_cause else ExitCode.UNKNOWN)


def _blocks(explanation: Explanation) -> Iterator[list[Text]]:
    found = explanation.found_cause
    title = (explanation.cause, "bold red" if found else "bold magenta")
    blame = f"  [{explanation.blame}, {explanation.confidence}]" if found else ""
    yield [
        Text.assemble(title, "  ", printable(explanation.summary), (blame, "dim")),
        *_labelled(ranks=_ranges(explanation.ranks), hosts=fold(explanation.hosts)),
    ]
    yield list(_table(explanation.collectives))
    yield [
        Text.assemble((printable(f"    {each.file}:{each.line}: "), "dim"), printable(each.text))
        for each in explanation.evidence
    ]
    checks = ",".join(explanation.checks)
    yield _labelled(fix=explanation.fix, also=", ".join(explanation.also), checks=checks)


def _labelled(**values: str) -> list[Text]:
    return [Text.assemble((f"{label}: ", "bold"), printable(value)) for label, value in values.items() if value]


def _table(collectives: list[Waiters]) -> Iterator[Text]:
    if not collectives:
        return
    rows = [["ranks", "group", "sequence", "operation", "elements"]]
    for each in collectives[:_MAX_ROWS]:
        cells = (_ranges(each.ranks), each.group, each.sequence, each.operation, each.elements)
        rows.append(["-" if cell is None else printable(cell) for cell in cells])
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    padded = ([cell.ljust(max(map(len, column))) for cell in column] for column in columns)
    yield from (Text("    " + "  ".join(row).rstrip()) for row in zip(*padded, strict=True))
    if len(collectives) > _MAX_ROWS:
        yield Text(f"    and {len(collectives) - _MAX_ROWS} more, which --format json lists", "dim")


def _ranges(ranks: list[int]) -> str:
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
