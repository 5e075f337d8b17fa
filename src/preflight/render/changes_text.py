"""Changes for a terminal or for cron's mail."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from rich.text import Text

from preflight.analysis.findings import Status
from preflight.escaping import printable
from preflight.job.hosts import fold
from preflight.render import text
from preflight.render.terminal import INDENT, ending, heading, moment, paragraphs, spelled_checks
from preflight.report.model import Report
from preflight.report.timeline import Change, ChangeKind, Diff, Place

# The title of each kind, and the look of those that aren't a problem of this run.
_KINDS: dict[ChangeKind, tuple[str, Status | None]] = {
    "new": ("new", None),
    "worse": ("worse", None),
    "eased": ("now only a warning", None),
    "recovered": ("recovered", Status.PASS),
    "answered": ("can be checked again", Status.PASS),
    "unchecked": ("not seen to recover", Status.SKIP),
}


def where(places: Iterable[Place]) -> str:
    ends = [place.hosts for place in places]
    links = dict.fromkeys(" <-> ".join(hosts) for hosts in ends if len(hosts) == 2)
    return printable(", ".join(filter(None, [fold({hosts[0] for hosts in ends if len(hosts) == 1}), *links])))


def render_news(changes: list[Change], report: Report) -> Text:
    now = [text.headline(report, len(text.distinct_problems(report.findings)))]
    if report.bad_hosts:
        now.append(Text(printable(f"bad hosts: {fold(report.bad_hosts)}")))
    return paragraphs([*_told(changes), now])


def render_diff(diff: Diff) -> Text:
    old, new = (f"{side.verdict.value.upper()} at {moment(side.started)}" for side in (diff.old, diff.new))
    lines = [
        f"{what}: {fold(hosts)}"
        for what, hosts in (("only in the new report", diff.added_hosts), ("only in the old", diff.removed_hosts))
        if hosts
    ]
    lines += [f"{fact.name}: {fact.old} -> {fact.new} on {fold(fact.hosts)}" for fact in diff.facts]
    skipped = defaultdict(list)
    for check, hosts in diff.now_skipped.items():
        skipped[tuple(hosts)].append(check)
    lines += [f"passed before, skipped now: {spelled_checks(ids)} on {fold(hosts)}" for hosts, ids in skipped.items()]
    rest = [Text(printable(line)) for line in lines] if diff.differs else [Text("nothing changed")]
    return paragraphs([[Text(f"{old} -> {new}", "bold")], *_told(diff.changes), rest])


def _told(changes: list[Change]) -> Iterator[list[Text]]:
    """Each once, whatever the number of hosts, and of checks that lack the same fact."""
    same = defaultdict(list)
    for change in sorted(changes, key=_gravest_first):
        fault = change.fault
        same[change.kind, fault.status, change.place.blame, tuple(fault.summaries), fault.fix].append(change.place)
    for (kind, status, blame, summaries, fix), places in same.items():
        title, look = _KINDS[kind]
        checks = f"check: {spelled_checks(place.check for place in places)}"
        yield [
            *fault_lines(look or status, f"{title} on {where(places)}{', was' if look else ''}", summaries),
            *ending(blame.value if blame else None, checks, None if look else fix),
        ]


def fault_lines(status: Status, title: str, summaries: Sequence[str]) -> list[Text]:
    first, *others = summaries
    return [heading(status, title, first), *(Text(INDENT + printable(other)) for other in others)]


def _gravest_first(change: Change) -> tuple[int, int]:
    return get_args(ChangeKind).index(change.kind), change.fault.status.urgency
