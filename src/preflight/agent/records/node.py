"""The survey of a node: everything that can be read without involving another."""

from __future__ import annotations

from dataclasses import field
from typing import Literal

from .amd import Amdgpu
from .gpu import GpuBus, KernelLog, Nvml
from .network import Network, OwnName
from .rdma import Adapter, GpuDirect, PluginAdapters, Verbs
from .wire import Record, Trouble

_RECORDED_PREFIXES = ("NCCL_", "RCCL_", "GLOO_", "TORCH_NCCL_", "OMPI_MCA_", "UCX_", "FI_", "MASTER_")
CHOOSE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_RECORDED_NAMES = (
    *(*CHOOSE_GPUS, "CUDA_DEVICE_ORDER", "HSA_NO_SCRATCH_RECLAIM", "HSA_FORCE_FINE_GRAIN_PCIE"),
    *("HSA_ENABLE_IPC_MODE_LEGACY", "HSA_ENABLE_SDMA", "HSA_OVERRIDE_GFX_VERSION", "HSA_XNACK"),
)


def is_recorded(variable: str) -> bool:
    """Other variables may hold secrets, so they never enter a report."""
    return variable.startswith(_RECORDED_PREFIXES) or variable in _RECORDED_NAMES


class Context(Record):
    """Who and where the agent was. Limits and devices hold for this context only."""

    hostname: str
    identity: str  # equal for two agents that share a kernel, a network stack and a name
    user: str
    uid: int
    python: str
    python_version: str
    container: bool = False
    slurm_job: str | None = None


class Limit(Record):
    """None is unlimited."""

    soft: int | None
    hard: int | None


class Space(Record):
    total_bytes: int
    free_bytes: int
    writable: bool = True
    free_inodes: int | None = None


class HostResources(Record):
    memlock: Limit
    memlock_exempt: bool
    shm: Space | None
    open_files: Limit | None = None
    processes: Limit | None = None
    stack: Limit | None = None
    memory_bytes: int | None = None
    available_bytes: int | None = None
    cgroup_memory_bytes: int | None = None  # the tightest limit above this process
    cpus: int | None = None  # that the machine has
    usable_cpus: float | None = None  # what this process's affinity and cgroups leave it


class ConfFile(Record):
    path: str
    lines: list[str]  # as written; lines about other variables are blanked


class NcclFiles(Record):
    """Which of these NCCL reads depends on its version."""

    named: ConfFile | None = None  # NCCL_CONF_FILE
    passwd_home: ConfFile | None = None
    env_home: ConfFile | None = None
    system: ConfFile | None = None


class NcclLibrary(Record):
    """What the job's own libnccl said. No path means that there is none to ask."""

    path: str | None = None
    version: int | None = None  # 22707 is 2.27.7
    result: int | None = None
    interface: str | None = None
    ip: str | None = None


class AskNccl(Record):
    pass


class ReadClock(Record):
    pass


class ReadPath(Record):
    path: str


class PathState(Record):
    error: str | None = None
    hung: bool = False


class TryTempFolder(Record):
    pass


class TempFolder(Record):
    wanted: str
    variable: str | None = None  # that names it
    hung: bool = False
    write_error: str | None = None
    used: str | None = None  # by Python, which falls back on others. The errors below are about this one
    execute_error: str | None = None
    socket_error: str | None = None


class LeaveMark(Record):
    folder: str
    name: str


class FindMarks(Record):
    folder: str
    names: dict[str, str]  # by the host that left it


class RemoveMarks(Record):
    pass


class FindProgram(Record):
    name: str
    is_module: bool
    folder: str


# hidden: its package may offer it in a way that shows only when that is run.
ProgramOutcome = Literal["found", "missing", "no main", "no folder", "hidden"]


class ProgramState(Record):
    outcome: ProgramOutcome
    error: str | None = None


class RunSiteCheck(Record):
    name: str  # of an executable that was shipped with the agent
    arguments: list[str]
    seconds: float


class SiteResult(Record):
    status: int | None  # None if it didn't run to its end
    output: list[str]


class TakeSurvey(Record):
    probes: list[str]


class Survey(Record):
    """A part is None when its probe wasn't asked for, doesn't apply here, or is in `troubles` under the same name."""

    context: Context | None = None
    env: dict[str, str] = field(default_factory=dict)
    nccl_files: NcclFiles | None = None
    network: Network | None = None
    own_name: OwnName | None = None
    host: HostResources | None = None
    gpu_bus: GpuBus | None = None
    nvml: Nvml | None = None
    adapters: list[Adapter] | None = None
    verbs: Verbs | None = None
    kernel_log: KernelLog | None = None
    counters: dict[str, dict[str, int]] | None = None  # RDMA error counters, by port
    disks: dict[str, Space] | None = None  # "tmp" and "home"
    net_plugin: bool | None = None
    old_locks: list[str] | None = None  # of builds of torch extensions
    net_plugin_names: list[str | None] | None = None  # of the network that each offers, where it could be loaded
    plugin_adapters: PluginAdapters | None = None
    gpudirect: GpuDirect | None = None
    troubles: dict[str, Trouble] = field(default_factory=dict)
    amdgpu: Amdgpu | None = None
    peer_memory_symbol: bool | None = None  # whether the kernel lets RDMA adapters reach AMD GPUs' memory
