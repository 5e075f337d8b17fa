"""A log's explanation for a terminal."""

from collections.abc import Iterator

from msgspec import structs
from rich.text import Text

from preflight.analysis.findings import Status
from preflight.escaping import printable
from preflight.explain.causes import ADVICE
from preflight.explain.model import Evidence, Explanation, Waiters
from preflight.job.hosts import fold, fold_numbers
from preflight.job.seating import ranks_named
from preflight.render.paths import from_here
from preflight.render.terminal import (
    INDENT,
    aligned,
    details,
    ending,
    filled_columns,
    heading,
    paragraphs,
    verdict_line,
)

_MAX_ROWS = 12


def render(explanation: Explanation) -> Text:
    if explanation.found_cause:
        status, said = Status.FAIL, f"{'the' if explanation.confidence == 'certain' else 'a likely'} cause was found"
    else:
        status, said = Status.UNKNOWN, f"no {'failure' if explanation.cause == 'none' else 'cause'} was found"
    problem = [
        heading(status, "", explanation.summary),
        *_table(explanation.collectives),
        *_quotes(explanation.evidence),
        *details({"culprit": culprit(explanation)}),
        *cause_and_fix(explanation),
    ]
    survived = [heading(Status.WARN, "", "the job went on after these errors"), *_quotes(explanation.survived)]
    notes = [f"not read: {from_here(each.file)}: {each.reason}" for each in explanation.unread[:_MAX_ROWS]]
    notes += [f"also seen: {ADVICE[cause].summary} ({cause})" for cause in explanation.also]
    if explanation.checks:
        notes.append(f"checks that look for this before a job: {','.join(explanation.checks)}")
    return paragraphs(
        [
            [verdict_line(status.value, status, said)],
            problem,
            survived if explanation.survived else [],
            [Text(printable(note)) for note in notes],
        ]
    )


def culprit(explanation: Explanation) -> str:
    return " on ".join(
        filter(None, [ranks_named(explanation.ranks) if explanation.ranks else "", fold(explanation.hosts)])
    )


def cause_and_fix(explanation: Explanation) -> list[Text]:
    if not explanation.found_cause:
        return details({"fix": explanation.fix})
    doubt = " (likely)" if explanation.confidence == "likely" else ""
    return ending(explanation.blame + doubt, f"cause: {explanation.cause}", explanation.fix)


def _quotes(quotes: list[Evidence]) -> Iterator[Text]:
    for quote in quotes:
        place = "standard input" if quote.file == "-" else from_here(quote.file)
        place += f":{quote.line}" if quote.line else ""
        yield Text.assemble((printable(f"{INDENT}{place}: "), "dim"), printable(quote.text))


def _table(collectives: list[Waiters]) -> Iterator[Text]:
    if not collectives:
        return
    yield from (Text(INDENT + line) for line in aligned(filled_columns(list(map(_cells, collectives[:_MAX_ROWS])))))
    if len(collectives) > _MAX_ROWS:
        yield Text(f"{INDENT}and {len(collectives) - _MAX_ROWS} more, which --format json lists", "dim")


def _cells(waiters: Waiters) -> dict[str, str]:
    cells = {name: "" if value is None else str(value) for name, value in structs.asdict(waiters).items()}
    return cells | {"ranks": fold_numbers(waiters.ranks)}
