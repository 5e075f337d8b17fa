"""A burn-in, as a node sees it. No record grows with the time that it runs."""

from __future__ import annotations

from dataclasses import field
from typing import Literal

from .wire import Record, Trouble

# `joining` and `collectives` wait for other ranks. In the other two a device depends on nobody.
BurnStage = Literal["starting", "joining", "load", "collectives", "done"]
# In TFLOP/s; in GB/s within the device's memory, to it from the host, and back; in seconds.
Measure = Literal["arithmetic", "memory", "to device", "to host", "all-reduce"]
Gauge = Literal["celsius", "watts", "megahertz"]
Slowdown = Literal["power brake", "heat", "hardware"]  # being idle and the power cap are normal, so they are none
ErrorCounter = Literal[
    "uncorrectable memory errors", "corrected memory errors", "PCIe replays", "link replays", "link recoveries"
]


class Series(Record):
    """Evenly spaced in time. When it is full, neighbours merge."""

    values: list[float] = field(default_factory=list)
    samples_each: int = 1
    pending: int = 0  # samples that make no whole value yet
    pending_sum: float = 0.0

    def add(self, sample: float, points: int) -> None:
        self.pending, self.pending_sum = self.pending + 1, self.pending_sum + sample
        if self.pending == self.samples_each:
            self.values.append(_short(self.pending_sum / self.pending))
            self.pending, self.pending_sum = 0, 0.0
        if len(self.values) >= points and len(self.values) % 2 == 0:
            self.values = [_short((a + b) / 2) for a, b in zip(self.values[::2], self.values[1::2])]
            self.samples_each *= 2


def _short(value: float) -> float:
    return float(f"{value:.4g}")


class Tally(Record):
    """How often one test ran on one device, and how often its result was wrong."""

    runs: int = 0
    wrong: int = 0
    first: str | None = None  # how the first wrong one was wrong

    def note(self, mistake: str | None) -> None:
        self.runs, self.wrong, self.first = self.runs + 1, self.wrong + bool(mistake), self.first or mistake


class Digests(Record):
    inputs: str
    result: str


class BurnDevice(Record):
    """A GPU, or one process on the CPUs."""

    local_rank: int
    stage: BurnStage = "starting"
    trouble: Trouble | None = None
    disturbed: bool = False  # its process was stopped or killed from outside
    model: str = ""
    build: str = ""  # a digest of all else that may change a result's bits: torch, the processor's features, variables
    cpu: int | None = None  # to which it was pinned
    seconds: float = 0.0  # under load
    timed_type: str = ""
    timed_operations: float = 0.0
    timed_seconds: float = 0.0  # by the wall clock, with the comparisons
    known: dict[str, Tally] = field(default_factory=dict)  # products with a known answer, by number type
    repeated: dict[str, Tally] = field(default_factory=dict)  # the same random work again, by number type or function
    digests: dict[str, Digests] = field(default_factory=dict)  # of that work
    memory: Tally = field(default_factory=Tally)
    memory_bytes: int = 0  # that the device has; for CPUs, the node
    patterned_bytes: int = 0  # in which every bit has been read back both set and clear
    copies: Tally = field(default_factory=Tally)
    collectives: Tally = field(default_factory=Tally)
    world_size: int = 0
    series: dict[Measure, Series] = field(default_factory=dict)

    @property
    def own_tallies(self) -> list[Tally]:
        """Of the tests in which no other device has a part."""
        return [*self.known.values(), *self.repeated.values(), self.memory, self.copies]

    @property
    def has_erred(self) -> bool:
        return any(tally.wrong for tally in self.own_tallies)

    @property
    def failed_alone(self) -> bool:
        """Errors and time-outs in a collective may be echoes, and torch aborts whichever rank sees one."""
        if self.trouble is None:
            return False
        crashed = self.trouble.kind == "crashed" and "signal 6 " not in self.trouble.detail
        return crashed or self.disturbed or self.stage in ("starting", "load")


class BurnGroup(Record):
    """The ranks that run collectives together."""

    store_ip: str
    store_port: int
    world_size: int
    first_rank: int
    local_ranks: list[int]
    gloo_interface: str | None = None


class StartBurn(Record):
    """A device that has run before goes on from what it had counted."""

    backend: str
    local_ranks: list[int]
    seconds: float
    cycle_seconds: float  # in which each kind of work has one turn
    points: int  # of a series, at most
    patience: dict[BurnStage, float]
    memory: bool = True
    copies: bool = True
    group: BurnGroup | None = None


class ReadBurn(Record):
    """The answer comes after this long, or as soon as all devices are done or one is in trouble."""

    seconds: float


class EndBurn(Record):
    pass


class Gauges(Record):
    """What one GPU's sensors and counters said under load, in no vendor's terms."""

    bus_id: str
    serial: str | None = None
    seconds: float = 0.0
    series: dict[Gauge, Series] = field(default_factory=dict)
    hottest_celsius: float | None = None
    samples: int = 0  # that told whether it was slowed down
    slowdowns: dict[Slowdown, int] = field(default_factory=dict)  # in how many of them
    rises: dict[ErrorCounter, int] = field(default_factory=dict)  # of each counter that it has


class ReadGauges(Record):
    """The first starts the sampling."""

    points: int
    wait_for_next: bool = False  # the latest sample may be a second old
