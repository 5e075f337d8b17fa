"""What can be seen of a running job from outside it."""

from __future__ import annotations

from dataclasses import field

from .wire import Record

MARK = "PYTHON_PREFLIGHT_WATCH"  # DeepSpeed passes on what starts with PYTHON


class Frame(Record):
    file: str
    line: int
    function: str


class Call(Record):
    """An entry of torch's flight recorder."""

    group: str
    sequence: int  # comparable within the group, unless the call is point-to-point
    operation: str  # such as "all_reduce" or "send 0->3"
    elements: int
    created: float  # by its node's clock
    finished: bool
    pair_sequence: int | None = None  # only of a point-to-point call
    number: int = 0  # its place in the recorder, from 1


class Trail(Record):
    """How far one rank has come."""

    waiting: Call | None = None  # its oldest unfinished call
    recent: list[Call] = field(default_factory=list)  # oldest first, up to that one
    finished: dict[str, int] = field(default_factory=dict)  # by group: the collective up to which all are
    usual: bool = False  # its last call has followed the one before it earlier too
    newest: float | None = None  # when it made a call last
    longest_gap: float = 0  # between two calls


class Recorder(Record):
    calls: int  # made while it was watched
    idle_seconds: float  # since the last
    timeout_seconds: float
    trail: Trail


class Attempts(Record):
    """How to know the processes that one `run --watch` has started, in all of its attempts."""

    mark: str  # the value of MARK in their environment
    logins: list[str]  # as SSH_CONNECTION has them, of the job's own ssh clients, which pass on no variable
    age_seconds: float  # none of them is older
    slurm_job: str | None
    may_be_unmarked: bool  # they are started by something that we couldn't read


class FindRanks(Record):
    watched: Attempts | None = None


class SaveDumps(Record):
    attempts: Attempts
    folder: str


class EndAttempts(Record):
    attempts: Attempts


class Cleared(Record):
    survivors: list[int]
    strangers: list[int]  # ranks that may be the job's, on a node where no rank is known to be


class RankProcess(Record):
    pid: int
    parent: int
    user: str
    age_seconds: float
    backends: list[str]  # none until it has a process group
    env: dict[str, str] | None  # the launchers' variables; None if we may not read them
    program: str = ""
    slurm_job: str | None = None
    inner_pid: int | None = None  # its number in its own container
    addresses: list[str] = field(default_factory=list)  # by which NCCL's RAS may know it
    is_watched: bool | None = False  # it is of the attempts that were asked about; None if it may be


class WatchRanks(Record):
    pids: list[int]
    seconds: float


class Stack(Record):
    frames: list[Frame]  # innermost first
    share: float  # of the samples


class Activity(Record):
    """What a rank did while it was watched. None is what we may not see."""

    pid: int
    seconds: float = 0
    gone: bool = False
    state: str = ""  # of its main thread, most of the time: a letter of ps
    waits_in: str | None = None  # the kernel's function, most of the time
    blocked: list[float] = field(default_factory=list)  # in each third of the time: its share on a lock or condition
    cpu: float = 0  # cores that its own threads kept busy
    childrens_cpu: float = 0
    io_bytes: int | None = None  # read and written, with its children; Gloo's traffic counts
    grown_bytes: int = 0  # of memory
    may_read_memory: bool = False
    recorder: Recorder | None = None
    stacks: list[Stack] = field(default_factory=list)  # of its main thread, commonest first
    no_stacks_because: str | None = None
    holds_gil: bool | None = None  # asked only of a rank that computes and calls nothing
    worker_stacks: list[list[Frame]] = field(default_factory=list)  # asked only of one that waits for its data loader


class Watched(Record):
    activities: list[Activity]
    ptrace_scope: int | None = None  # Yama's


class AskRas(Record):
    """Ask NCCL's RAS service twice, so many seconds apart."""

    address: str | None
    seconds: float


class Launches(Record):
    """What RAS says of one process in one communicator."""

    communicator: str
    address: str
    pid: int
    count: int | None  # None if the process doesn't answer
    highest: int  # of any process in the communicator


class TryMounts(Record):
    pid: int
