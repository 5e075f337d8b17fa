"""A log's explanation for a terminal."""

from collections.abc import Iterator

from rich.text import Text

from preflight.explain.model import Evidence, Explanation, Waiters
from preflight.job.hosts import fold, fold_numbers
from preflight.render.escaping import printable
from preflight.render.terminal import INDENT, aligned, labelled, paragraphs

_MAX_ROWS = 12


def render(explanation: Explanation) -> Text:
    return paragraphs(_blocks(explanation))


def _blocks(explanation: Explanation) -> Iterator[list[Text]]:
    found = explanation.found_cause
    title = (explanation.cause, "bold red" if found else "bold magenta")
    blame = f"  [{explanation.blame}, {explanation.confidence}]" if found else ""
    yield [
        Text.assemble(title, "  ", printable(explanation.summary), (blame, "dim")),
        *labelled(ranks=fold_numbers(explanation.ranks), hosts=fold(explanation.hosts)),
    ]
    yield list(_table(explanation.collectives))
    yield _quotes(explanation.evidence)
    if explanation.survived:
        yield [Text("the job went on after:", "bold"), *_quotes(explanation.survived)]
    unread = [f"{each.file}: {each.reason}" for each in explanation.unread[:_MAX_ROWS]]
    yield [line for each in unread for line in labelled(unread=each)]
    checks = ",".join(explanation.checks)
    yield labelled(fix=explanation.fix, also=", ".join(explanation.also), checks=checks)


def _quotes(quotes: list[Evidence]) -> list[Text]:
    places = (f"{quote.file}:{quote.line}" if quote.line else quote.file for quote in quotes)
    return [
        Text.assemble((printable(f"{INDENT}{place}: "), "dim"), printable(quote.text))
        for place, quote in zip(places, quotes, strict=True)
    ]


def _table(collectives: list[Waiters]) -> Iterator[Text]:
    if not collectives:
        return
    rows = [
        ("ranks", "group", "sequence", "operation", "elements"),
        *(
            (fold_numbers(waiters.ranks), waiters.group, waiters.sequence, waiters.operation, waiters.elements)
            for waiters in collectives[:_MAX_ROWS]
        ),
    ]
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {None}]
    shown = [["-" if cell is None else cell for cell in row] for row in zip(*columns, strict=True)]
    yield from (Text(INDENT + line) for line in aligned(shown))
    if len(collectives) > _MAX_ROWS:
        yield Text(f"{INDENT}and {len(collectives) - _MAX_ROWS} more, which --format json lists", "dim")
