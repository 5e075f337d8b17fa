"""Reports over time, as `history` and `diff` print them. Their JSON is a public contract."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from preflight.analysis.findings import Blame, Status
from preflight.explain.model import Explanation

Action = Literal["restarted", "gave-up", "reported"]
ChangeKind = Literal["new", "worse", "eased", "recovered", "answered", "unchecked"]


class Place(Struct, frozen=True):
    """What makes a fault the same from run to run. Its wording doesn't, since readings drift."""

    host: str
    check: str
    blame: Blame | None = None  # None where the check had no answer
    device: str = ""
    peer: str = ""  # the other end of a bad link

    @property
    def hosts(self) -> list[str]:
        return [self.host, self.peer] if self.peer else [self.host]


class Fault(Struct):
    status: Status
    summaries: list[str]
    fix: str | None


class Change(Struct):
    kind: ChangeKind
    place: Place
    fault: Fault  # as it was last seen

    @property
    def ends_the_fault(self) -> bool:
        return self.kind in ("recovered", "answered")


class Side(Struct):
    started: datetime
    verdict: Status


class ChangedFact(Struct):
    name: str
    old: str
    new: str
    hosts: list[str]


class Diff(Struct):
    old: Side
    new: Side
    changes: list[Change]
    added_hosts: list[str]
    removed_hosts: list[str]
    now_skipped: dict[str, list[str]]  # by check: hosts on which it had passed
    facts: list[ChangedFact]

    @property
    def differs(self) -> bool:
        return any((self.changes, self.added_hosts, self.removed_hosts, self.now_skipped, self.facts))


class Run(Struct):
    started: datetime
    verdict: Status
    nodes: int
    good: int
    bad: int


class Stretch(Struct):
    """Runs in a row that gave a node the same verdict."""

    host: str
    verdict: Status
    since: datetime
    last_seen: datetime
    runs: int


class Episode(Struct):
    place: Place
    fault: Fault
    since: datetime
    last_seen: datetime
    ended: datetime | None


class Incident(Struct, kw_only=True):
    """A failure or a stall of a watched job."""

    schema: int = 1
    attempt: int
    time: datetime
    hosts: list[str]  # on which it ran
    explanation: Explanation  # of a stall, with all of `inspect`'s fields
    bad_hosts: list[str]  # those that were set aside for it
    action: Action
    reason: str = ""  # why it was not restarted
    exit_code: int | None = None  # None for a stall
    culprits: list[str] = []  # the explanation's hosts, spelled as in `hosts`
    evidence: str | None = None  # a folder


class History(Struct):
    """Each list is oldest first."""

    runs: list[Run]
    verdicts: list[Stretch]
    faults: list[Episode]
    incidents: list[Incident] = []

    def of(self, hosts: set[str]) -> "History":
        return History(
            self.runs,
            [stretch for stretch in self.verdicts if stretch.host in hosts],
            [episode for episode in self.faults if not hosts.isdisjoint(episode.place.hosts)],
            [
                incident
                for incident in self.incidents
                if not hosts.isdisjoint([*incident.culprits, *incident.bad_hosts])
            ],
        )
