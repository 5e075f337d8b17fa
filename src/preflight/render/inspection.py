"""A live job for a terminal: its state, the ranks folded by stack, then the odd one."""

import re
from collections.abc import Iterator

from rich.text import Text

from preflight.agent.records.live import Frame
from preflight.analysis.findings import Status
from preflight.escaping import printable
from preflight.explain.collectives.frames import own_frame, spelled
from preflight.job.hosts import fold
from preflight.job.seating import ranks_named
from preflight.render.explanation import cause_and_fix, culprit
from preflight.render.paths import from_home
from preflight.render.terminal import INDENT, details, heading, paragraphs, verdict_line
from preflight.render.text import distinct_problems, problem_lines
from preflight.report.inspection import Group, Inspection
from preflight.units import count, duration

_STATUSES = {"running": Status.PASS, "busy": Status.PASS, "slow": Status.WARN, "stuck": Status.FAIL}
_PYTHONS_FOLDER = re.compile(r"^.*(/(site|dist)-packages|/lib(64)?/python[\d.t]+)/")
_MOST_GROUPS = 8
_CALLERS_SHOWN = 2


def render(inspection: Inspection) -> Text:
    blocks = [list(_headline(inspection)), list(_groups(inspection)), _culprit(inspection)]
    blocks += [list(problem_lines(*problem)) for problem in distinct_problems(inspection.findings)]
    notes = [f"note: {note}" for note in inspection.notes]
    notes += [
        f"another job: {job.program or 'a program'} of {job.user} on {fold(job.hosts)} is {job.state}: {job.summary}"
        for job in inspection.other_jobs
    ]
    return paragraphs([*blocks, [Text(printable(note), "dim") for note in notes]])


def _headline(inspection: Inspection) -> Iterator[Text]:
    yield verdict_line(inspection.state, _STATUSES.get(inspection.state, Status.UNKNOWN), inspection.summary)
    if inspection.world_size:
        hosts = fold({host for group in inspection.groups for host in group.hosts})
        found = "" if inspection.seen == inspection.world_size else f"{inspection.seen} of "
        ranks = found + count(inspection.world_size, "rank")
        yield Text(printable(f"job: {inspection.program or 'a program'} of {inspection.user}, {ranks} on {hosts}"))


def _groups(inspection: Inspection) -> Iterator[Text]:
    culprits = set(inspection.ranks)
    shown = sorted(inspection.groups, key=lambda group: culprits.isdisjoint(group.ranks))[:_MOST_GROUPS]
    for group in sorted(shown, key=lambda group: not culprits.isdisjoint(group.ranks)):
        yield from _group(group, "bold" if culprits.isdisjoint(group.ranks) else "bold red")
    if left := len(inspection.groups) - len(shown):
        yield Text(f"and {count(left, 'more stack')}, which --format json lists", "dim")


def _group(group: Group, style: str) -> Iterator[Text]:
    yield Text.assemble((ranks_named(group.ranks), style), printable(f" on {fold(group.hosts)}: {group.doing}"))
    own = own_frame(group.stack)
    at = group.stack.index(own) if own else len(group.stack)
    # Of the library's frames, only the one in which the rank stands.
    yield from (Text(INDENT + printable(_short(frame)), "dim") for frame in group.stack[: min(at, 1)])
    callers = [frame for frame in group.stack[at:] if own and own_frame([frame, own]) is frame]
    yield from (Text(INDENT + printable(_short(frame))) for frame in callers[: 1 + _CALLERS_SHOWN])


def _short(frame: Frame) -> str:
    return from_home(_PYTHONS_FOLDER.sub("", spelled(frame)))


def _culprit(inspection: Inspection) -> list[Text]:
    waited, limit = inspection.waited_seconds, inspection.timeout_seconds
    clean = set(inspection.checked_hosts) - {host for finding in inspection.findings for host in finding.hosts}
    lines = {
        "at": from_home(spelled(inspection.where)) if inspection.where else "",
        "for": duration(waited) + (f"; torch gives up after {duration(limit)}" if limit else "") if waited else "",
        "node": f"the passive checks find nothing wrong with {fold(clean)}" if clean else "",
    }
    told = [*details(lines), *cause_and_fix(inspection)]
    status = _STATUSES.get(inspection.state, Status.UNKNOWN)
    if who := culprit(inspection):
        title = f"the job waits for {who}" if status is Status.PASS else f"the trouble is with {who}"
    else:
        title = "nothing is seen to be wrong" if status is Status.PASS else "no rank can be named as the culprit"
    return [heading(status, "", title), *told] if who or told else []
