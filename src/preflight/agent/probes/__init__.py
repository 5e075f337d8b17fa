"""Probes read one part of a node, each in a child that can be abandoned. Every module here is imported at the start."""

from __future__ import annotations

from typing import Callable, Iterator, NamedTuple, Sequence, TypeVar

from ..records.node import Survey

# Without persistence mode NVML takes seconds per GPU, and a resolver tries each dead server for 10 s.
PROBE_SECONDS = 30
PROBE_NAME_PREFIX = "probe:"

Reader = TypeVar("Reader", bound=Callable[[], Iterator[object]])


class Probe(NamedTuple):
    read: Callable[[], Iterator[object]]
    after: Sequence[str]
    when: Callable[[Survey], object]


PROBES: dict[str, Probe] = {}


def probe(
    field: str, after: Sequence[str] = (), when: Callable[[Survey], object] = lambda _: True
) -> Callable[[Reader], Reader]:
    """Declares the function that fills this field of Survey. It runs only if `when` holds of the fields in `after`."""

    def declare(read: Reader) -> Reader:
        PROBES[field] = Probe(read, after, when)
        return read

    return declare
