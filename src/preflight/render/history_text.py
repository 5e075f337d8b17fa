"""A history for a terminal: what is wrong and since when, and who keeps failing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import groupby

from rich.text import Text

from preflight.analysis.findings import Blame, Status
from preflight.escaping import printable
from preflight.job.hosts import fold
from preflight.render.changes_text import fault_lines, where
from preflight.render.terminal import INDENT, LOOKS, moment, paragraphs, spelled_checks, verdict_line
from preflight.report.timeline import Episode, History, Incident
from preflight.units import count


def render_cluster(history: History, limit: int) -> Text:
    if not history.runs:
        return paragraphs([[Text("no run has been recorded")], *_incidents(history, limit)])
    last = history.runs[-1]
    said = f"at {moment(last.started)}; {count(len(history.runs), 'run')} since {moment(history.runs[0].started)}"
    runs = []
    for (verdict, good, nodes), group in groupby(history.runs, lambda run: (run.verdict, run.good, run.nodes)):
        times = [run.started for run in group]
        runs.append([_stretch(verdict, times[0], times[-1], len(times), f"{good} of {count(nodes, 'node')} fit")])
    return paragraphs(
        [
            [verdict_line(last.verdict.value, last.verdict, said)],
            *_faults(history, limit),
            _section("Nodes that keep failing", _repeaters(history.faults), limit),
            *_incidents(history, limit),
            _section("Runs", reversed(runs), limit),
        ]
    )


def render_hosts(history: History, limit: int) -> Text:
    stretches = defaultdict(list)
    for stretch in reversed(history.verdicts):
        stretches[stretch.verdict, stretch.since, stretch.last_seen, stretch.runs].append(stretch.host)
    verdicts = ([_stretch(*stretch, fold(hosts))] for stretch, hosts in stretches.items())
    return paragraphs([*_faults(history, limit), *_incidents(history, limit), _section("Verdicts", verdicts, limit)])


def _faults(history: History, limit: int) -> Iterator[list[Text]]:
    standing = [episode for episode in reversed(history.faults) if not episode.ended]
    standing.sort(key=lambda episode: episode.fault.status.urgency)
    ended = sorted((past for past in history.faults if past.ended), key=lambda past: past.last_seen, reverse=True)
    yield _section("Standing faults", _episodes(standing, history.runs[-1].started), limit)
    yield _section("Past faults", _episodes(ended, history.runs[-1].started), limit)


def _incidents(history: History, limit: int) -> Iterator[list[Text]]:
    causes = defaultdict(list)
    for incident in history.incidents:
        for host in {*incident.culprits, *incident.bad_hosts}:
            causes[host].append(incident.explanation.cause)
    offenders = (
        [Text.assemble((printable(host), "bold"), f"  {len(own)} incidents: {', '.join(dict.fromkeys(own))}")]
        for host, own in sorted(causes.items(), key=lambda item: (-len(item[1]), item[0]))
        if len(own) > 1
    )
    yield _section("Nodes that keep stopping jobs", offenders, limit)
    yield _section("Incidents of watched jobs", map(_incident, reversed(history.incidents)), limit)


def _incident(incident: Incident) -> list[Text]:
    heading = f"{moment(incident.time)}  attempt {incident.attempt} on {fold(incident.hosts)}: {incident.action}"
    return [Text(printable(heading)), Text(INDENT + printable(incident.explanation.summary))]


def _section(title: str, entries: Iterable[list[Text]], limit: int) -> list[Text]:
    every = list(entries)
    lines = [line for entry in every[:limit] for line in entry]
    if len(every) > limit:
        lines.append(Text(f"and {len(every) - limit} more; see --limit", "dim"))
    return [Text(title, "bold"), *lines] if lines else []


def _stretch(verdict: Status, since: datetime, last_seen: datetime, runs: int, about: str) -> Text:
    mark, colour = LOOKS[verdict]
    span = f"{moment(since)} to {moment(last_seen)}"
    return Text.assemble(
        (f"{mark} {verdict.value:<7}", colour), f"  {span}  {count(runs, 'run'):>10}  ", printable(about)
    )


def _episodes(episodes: list[Episode], last_run: datetime) -> Iterator[list[Text]]:
    same = defaultdict(list)
    for episode in episodes:
        since = moment(episode.since)
        span = f"{since} to {moment(episode.ended)}" if episode.ended else f"since {since}"
        if not episode.ended and episode.last_seen < last_run:
            span += f", last seen {moment(episode.last_seen)}"
        same[episode.fault.status, span, tuple(episode.fault.summaries)].append(episode.place)
    for (status, span, summaries), places in same.items():
        checks = spelled_checks(place.check for place in places)
        yield [*fault_lines(status, where(places), summaries), Text(f"{INDENT}{span}; check: {checks}", "dim")]


def _repeaters(episodes: list[Episode]) -> Iterator[list[Text]]:
    """Nodes that went bad more than once. Faults that overlap in time count as one going bad."""
    by_host = defaultdict(list)
    for episode in episodes:
        if episode.fault.status is Status.FAIL and episode.place.blame is Blame.NODE:
            by_host[episode.place.host].append(episode)
    hosts = defaultdict(list)
    for host, own in by_host.items():
        if (times := _outages(own)) > 1:
            hosts[times, spelled_checks(episode.place.check for episode in own)].append(host)
    for (times, checks), alike in sorted(hosts.items(), reverse=True):
        yield [Text.assemble((printable(fold(alike)), "bold"), f"  went bad {times} times: {checks}")]


def _outages(episodes: list[Episode]) -> int:
    outages, bad_until = 0, None
    for episode in episodes:
        outages += bad_until is None or episode.since > bad_until
        if episode.ended is None:
            break
        bad_until = max(bad_until or episode.ended, episode.ended)
    return outages
