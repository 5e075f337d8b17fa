"""The job to be checked, and how to reach its nodes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from preflight.job.environment import Variable
from preflight.job.hosts import Host
from preflight.job.meeting import Meeting
from preflight.job.profile import Profile
from preflight.job.seating import Seating
from preflight.job.topology.model import Topology
from preflight.job.understood import Understood

Backend = Literal["nccl", "gloo"]
BackendChoice = Literal["auto", "nccl", "gloo"]
SmokeChoice = Literal["auto", "nccl", "gloo", "off"]
_Selectable = Literal["local", "ssh", "slurm", "peer"]  # each is a module of `transport`
TransportChoice = Literal["auto", _Selectable]
TransportName = Literal[_Selectable, "via", "rank"]
# Whether torch's store listens on the master's port. We may listen there ourselves only while it is still to come.
MasterStore = Literal["to come", "up", "any moment"]
InsideChoice = Literal["auto", "on", "off"]
HostKeyPolicy = Literal["strict", "accept-new", "off"]

DEFAULT_MASTER_PORT = 29500
MAX_RANKS_PER_NODE = 256


class Task(Struct):
    """A process of the job, with the GPUs that it gets. None means that nothing chooses them."""

    local_id: int
    gpus: list[str] | None

    @classmethod
    def seeing(cls, local_id: int, devices: Iterable[str], visible: str | None, first: str | None = None) -> "Task":
        """With device cgroups each task counts from 0, so only the device files that it may open tell GPUs apart."""
        gpus = sorted(devices, key=int)
        values = [value for value in (first, visible) if value is not None]
        for value in values:
            entries = [entry for entry in value.split(",") if entry and entry != "NoDevFiles"]
            gpus = [gpus[int(e)] if e.isdecimal() and int(e) < len(gpus) else e for e in entries]
        return cls(local_id, gpus if gpus or values else None)


class Job(Struct, kw_only=True):
    """Everything that a verdict depends on besides the facts. It is saved in the report, so it holds no secret."""

    hosts: list[str]
    env: dict[str, Variable] = {}
    nproc_per_node: int | None = None
    ranks_by_host: dict[str, int] = {}
    tasks: dict[str, list[Task]] = {}  # by host, where each may have GPUs of its own
    launch: Understood | None = None  # only for `run`
    meeting: Meeting | None = None  # only among peers
    seating: Seating | None = None  # only from inside the job
    inside_follows: bool = False
    mpi_version: str | None = None  # of the mpirun that launches it
    master_addr: str | None = None
    master_port: int = DEFAULT_MASTER_PORT  # 0 is any that is free
    master_store: MasterStore = "to come"
    backend: BackendChoice = "auto"
    smoke: SmokeChoice = "auto"
    sweep: bool = False
    burn_seconds: float | None = None  # only for `burn-in`
    min_busbw: float | None = None
    gpus: int | None = None
    profile: Profile = msgspec.field(default_factory=Profile)
    paths: list[str] = []
    shared: list[str] = []
    topology: Topology | None = None  # the site's; a report keeps only its own nodes' part, among the measurements
    only: list[str] = []
    skip: list[str] = []
    passive: bool = False
    node_only: bool = False  # a gate has no job in mind, so it resolves no name and loads no libnccl
    all_gpus_given: bool = False  # so a GPU that is missing is not merely hidden by a container or a cgroup
    need: int | None = None
    strict: bool = False
    timeout: float | None = None


@dataclass(frozen=True)
class Access:
    """How the agent gets onto the nodes. Never saved: commands and variables may hold secrets."""

    hosts: list[Host]
    transport: TransportName
    via: list[str] = field(default_factory=list)
    srun_args: list[str] = field(default_factory=list)
    local_hosts: frozenset[str] = frozenset()  # mpirun starts its ranks on this machine without logging in
    ssh_config: Path | None = None
    identity: Path | None = None
    jump: str | None = None
    host_keys: HostKeyPolicy | None = None
    python: str | None = None
    setup: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    site_executables: dict[str, bytes] = field(default_factory=dict)
