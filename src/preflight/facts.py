"""Everything that a run observed. Rules see this and the job, and nothing else."""

from dataclasses import field
from enum import Flag, auto
from typing import Any, Literal

from msgspec import Struct, structs

from preflight.agent.records.burn import BurnDevice, Gauges
from preflight.agent.records.gpu import KernelLog
from preflight.agent.records.network import DialOutcome, Listening
from preflight.agent.records.node import NcclLibrary, PathState, ProgramState, SiteResult, Survey, TempFolder
from preflight.agent.records.ranks import Rank, Torch
from preflight.agent.records.rdma import Registration
from preflight.job.spec import Backend
from preflight.job.topology.model import Topology


class Disturbs(Flag):
    """What gathering a fact would take from a job that is running."""

    NOTHING = 0
    NETWORK = auto()
    MASTER_PORT = auto()
    PROCESSORS = auto()  # GPUs and CPUs


NOTHING, NETWORK, MASTER_PORT, EVERYTHING = Disturbs.NOTHING, Disturbs.NETWORK, Disturbs.MASTER_PORT, ~Disturbs.NOTHING
BETWEEN_NODES = frozenset({"connections", "rdma", "rendezvous"})  # facts that a gate doesn't gather

LoginFault = Literal[
    "name", "refused", "timeout", "key", "host-key-unknown", "host-key-changed", "jump", "login", "absent"
]
AgentFault = Literal["setup", "no-python", "old-python", "start", "garbage", "died", "frozen", "killed", "starting"]


class Failure(Struct):
    """Why a node has no agent, or no longer has one."""

    kind: LoginFault | AgentFault
    detail: str
    fix: str = ""  # where only the transport knows it
    others_silent: bool = False  # the other nodes weren't heard from either, so the trouble may be at our end


class Clock(Struct):
    ahead_seconds: float  # of the coordinator's
    uncertainty_seconds: float


class SharedFolder(Struct):
    written: PathState  # this node's own mark
    seen: dict[str, bool]  # the marks that it looked for, by the host that left them


class NodeBurn(Struct):
    """The last that was heard of a node under load."""

    devices: list[BurnDevice] = []
    gauges: list[Gauges] = []
    counters_before: dict[str, dict[str, int]] | None = None  # of its ports
    counters_after: dict[str, dict[str, int]] | None = None
    kernel_log: KernelLog | None = None


class NodeFacts(Survey):
    transport: str = ""
    by_openssh: bool = False  # the ssh transport handed over from fabric to OpenSSH's client
    port: int | None = None  # if one was given with its name
    is_coordinator: bool = False  # so reaching it says nothing about the way to the others
    reached: bool = False
    started: bool = False
    failure: Failure | None = None
    nccl: NcclLibrary | None = None
    registrations: list[Registration] | None = None
    torch: Torch | None = None
    why_host_memory: str | None = None  # RDMA was timed from there, and not from a GPU's
    counters_later: dict[str, dict[str, int]] | None = None
    clock: Clock | None = None
    paths: dict[str, PathState] = field(default_factory=dict)
    tmp: TempFolder | None = None
    shared: dict[str, SharedFolder] = field(default_factory=dict)
    program: ProgramState | None = None
    site: dict[str, SiteResult] = field(default_factory=dict)
    burn: NodeBurn | None = None


class Connection(Struct, omit_defaults=True, gc=False):
    source: str
    target: str
    ip: str
    outcome: DialOutcome
    milliseconds: float | None = None
    segment_bytes: int | None = None
    full_size_arrived: bool | None = None
    leaves_by: str | None = None  # the source's interface; asked only where it has several on one subnet


class Transfer(Struct, gc=False):
    source: str
    target: str
    bytes_per_second: float
    alone: bool = False  # measured again, with nothing else under way
    rail: int = 0  # which of the job's interfaces


class RdmaFlow(Struct, omit_defaults=True, gc=False):
    """Writes from one port to another on its rail, or to itself."""

    source: str
    target: str
    rail: int
    source_port: str
    target_port: str
    bytes_per_second: float
    gpu_ends: int = 0  # how many of the two used a GPU's memory
    alone: bool = False
    lower_bound: bool = False  # the adapter had to wait for us
    error: str | None = None


class RdmaTrial(Struct, omit_defaults=True):
    """Two nodes, each port of one with each of the other."""

    a: str
    b: str
    ports_a: list[str]
    ports_b: list[str]
    errors: list[list[str | None]]  # by port of a, then of b
    need_route_header: list[str] = []  # the hosts with an InfiniBand port that takes no address without one


class Rendezvous(Struct):
    """The master listened on its port, and the others dialled it."""

    master: str
    address: str
    listening: Listening
    outcomes: dict[str, DialOutcome | Literal["unresolved"]] = {}
    resolved: dict[str, list[str]] = {}


# whole: every node that might run the job. The others are steps of isolation.
Purpose = Literal["whole", "alone", "pair", "search", "gpu", "switch"]


class Round(Struct):
    """One all-reduce over one group of nodes."""

    purpose: Purpose
    backend: Backend
    ranks: dict[str, list[Rank]]  # by host; empty for one that gave no answer
    seconds: float = 0.0
    switch: str | None = None
    errors: dict[str, str] = {}  # by host: why it gave no answer

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(self.ranks)

    @property
    def all_ranks(self) -> list[Rank]:
        return [rank for ranks in self.ranks.values() for rank in ranks]

    @property
    def passed(self) -> bool:
        return all(self.ranks.values()) and all(rank.stage == "done" for own in self.ranks.values() for rank in own)


class Breakdown(Struct):
    """Collectives under load failed, although every node and device of their group still worked."""

    hosts: list[str]
    after_seconds: float
    detail: str


class BurnRun(Struct):
    planned_seconds: float  # of load
    seconds: float = 0.0
    finished: bool = False
    restarts: int = 0  # after a node or a device had failed
    breakdowns: list[Breakdown] = []


class Measurements(Struct):
    """What involved more than one node. Of two connections to one address, the later counts."""

    connections: list[Connection] = []
    own_connections: list[Connection] = []  # of a node to itself, as its ranks make them
    transfers: list[Transfer] = []
    rdma: list[RdmaTrial] = []  # of two for one pair, the later counts
    rendezvous: list[Rendezvous] = []
    handed_out: Rendezvous | None = None  # with rank 0, at the name that torchrun would give the ranks
    master_elsewhere: bool = False  # it is a node of the job that was not checked
    rounds: list[Round] = []
    burn: BurnRun | None = None
    timed_out: bool = False
    rdma_flows: list[RdmaFlow] = []
    topology: Topology | None = None  # of these nodes, as they were named
    more_pairs: dict[str, int] = {}  # for "connections" and "rdma": how many worked too, and are only counted
    own_errors: dict[str, str] = {}  # by fact: the error in preflight that kept it from being gathered


class Facts(Struct):
    nodes: dict[str, NodeFacts]
    measurements: Measurements

    def copy(self, earlier: "Facts | None" = None) -> "Facts":
        """That later steps don't change. They only ever set a field, or add to one.

        It shares with an `earlier` copy the nodes that are as they were.
        """
        nodes, known = {}, earlier.nodes if earlier else {}
        for host, node in self.nodes.items():
            same = host in known and vars(known[host]) == vars(node)
            nodes[host] = known[host] if same else NodeFacts(**_copied(vars(node)))
        return Facts(nodes, Measurements(**_copied(structs.asdict(self.measurements))))


def _copied(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value.copy() if type(value) in (list, dict) else value for name, value in fields.items()}
