"""What a check says."""

from collections.abc import Iterable
from enum import Enum
from typing import Any

from msgspec import Struct


class Status(str, Enum):
    """Worst first."""

    FAIL = "fail"
    UNKNOWN = "unknown"
    WARN = "warn"
    PASS = "pass"
    SKIP = "skip"

    @property
    def urgency(self) -> int:
        """Sorts the worst first."""
        return _URGENCY[self]


_URGENCY = {status: place for place, status in enumerate(Status)}


class Blame(str, Enum):
    NODE = "node"
    LINK = "link"
    JOB = "job"


NODE, LINK, JOB = Blame.NODE, Blame.LINK, Blame.JOB


class Link(Struct):
    hosts: list[str]
    devices: list[str]
    check: str = ""


class Finding(Struct, kw_only=True):
    check: str = ""
    status: Status
    blame: Blame | None = None
    hosts: list[str] = []  # where the fault lies, never its witnesses
    summary: str
    fix: str | None = None
    device: str | None = None  # a GPU's bus id, or an adapter and port
    evidence: dict[str, Any] = {}
    links: list[Link] = []  # of a bad link: the job can run without one end of each
    sides: list[list[str]] = []  # of a split: the job can run on any one
    switches: list[str] = []  # the one at fault, or those of which one is
    suggested_env: dict[str, str] = {}  # tried, and worked

    @property
    def is_problem(self) -> bool:
        return self.status in (Status.FAIL, Status.UNKNOWN, Status.WARN)


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=_URGENCY.__getitem__, default=Status.SKIP)


def passed(summary: str, **more: Any) -> Finding:
    """Holds for every host of which the check says nothing else."""
    return Finding(status=Status.PASS, summary=summary, **more)


def warn(blame: Blame, summary: str, fix: str, **more: Any) -> Finding:
    return Finding(status=Status.WARN, blame=blame, summary=summary, fix=fix, **more)


def fail(blame: Blame, summary: str, fix: str, **more: Any) -> Finding:
    return Finding(status=Status.FAIL, blame=blame, summary=summary, fix=fix, **more)


def skip(reason: str, **more: Any) -> Finding:
    return Finding(status=Status.SKIP, summary=reason, **more)


def unknown(reason: str, **more: Any) -> Finding:
    return Finding(status=Status.UNKNOWN, summary=reason, **more)


class Skip(Exception):
    """Ends a check that doesn't apply, from any depth."""


class Unknown(Exception):
    """Ends a check whose facts should be there, and aren't."""
