"""What all text for people shares: marks and layout."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone

from rich.text import Text

from preflight.analysis.findings import Status
from preflight.render.escaping import printable

LOOKS = {
    Status.FAIL: ("✗", "red"),
    Status.UNKNOWN: ("?", "magenta"),
    Status.WARN: ("!", "yellow"),
    Status.PASS: ("✓", "green"),
    Status.SKIP: ("-", "dim"),
}
INDENT = " " * 4


def paragraphs(blocks: Iterable[list[Text]]) -> Text:
    return Text("\n\n").join(Text("\n").join(block) for block in blocks if block)


def labelled(**values: str) -> list[Text]:
    return [Text.assemble((f"{label}: ", "bold"), printable(value)) for label, value in values.items() if value]


def aligned(rows: Sequence[Iterable[object]]) -> Iterator[str]:
    """A table's lines."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=False)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def moment(time: datetime) -> str:
    return f"{time.astimezone(timezone.utc):%Y-%m-%d %H:%M} UTC"
