"""What all text for people shares: marks and layout."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timezone

from rich.text import Text

from preflight.analysis.findings import Status
from preflight.escaping import printable
from preflight.units import count

LOOKS = {
    Status.FAIL: ("✗", "red"),
    Status.UNKNOWN: ("?", "magenta"),
    Status.WARN: ("!", "yellow"),
    Status.PASS: ("✓", "green"),
    Status.SKIP: ("-", "dim"),
}
INDENT = " " * 4
_CHECKS_SPELLED = 4


def paragraphs(blocks: Iterable[list[Text]]) -> Text:
    return Text("\n\n").join(Text("\n").join(block) for block in blocks if block)


def verdict_line(verdict: str, status: Status, said: str) -> Text:
    return Text.assemble((verdict.upper(), f"bold {LOOKS[status][1]}"), "  ", printable(said))


def heading(status: Status, where: str, said: str) -> Text:
    """A problem's first line. All else about it is indented."""
    mark, colour = LOOKS[status]
    return Text.assemble((printable(f"{mark} {where}:" if where else mark), f"bold {colour}"), " ", printable(said))


def details(values: Mapping[str, str]) -> list[Text]:
    return [Text.assemble(INDENT, (f"{label}: ", "bold"), printable(value)) for label, value in values.items() if value]


def ending(blame: str | None, ids: str, fix: str | None) -> list[Text]:
    """A problem's last lines. The ids and the fix each end their line, where they are easy to copy."""
    return [Text(INDENT + printable(f"blame: {blame}; {ids}" if blame else ids), "dim"), *details({"fix": fix or ""})]


def spelled_checks(checks: Iterable[str]) -> str:
    """With commas alone, as --skip takes them."""
    names = list(dict.fromkeys(checks))
    many = len(names) > _CHECKS_SPELLED
    return printable(f"{names[0]} and {count(len(names) - 1, 'more check')}" if many else ",".join(names))


def filled_columns(rows: Sequence[Mapping[str, str]]) -> list[list[str]]:
    """A table under its heading, without the columns that are empty."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    return [columns, *([row[name] or "-" for name in columns] for row in rows)]


def aligned(rows: Sequence[Iterable[object]]) -> Iterator[str]:
    """A table's lines."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=False)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def moment(time: datetime) -> str:
    return f"{time.astimezone(timezone.utc):%Y-%m-%d %H:%M} UTC"
