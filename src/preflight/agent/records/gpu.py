"""What the driver and the PCI bus say about a node's GPUs."""

from __future__ import annotations

from dataclasses import field
from enum import IntEnum
from typing import Literal

from .wire import Record

VendorName = Literal["nvidia", "amd"]
# What a check reads of a GPU, whichever calls or files that takes.
Reading = Literal["repairs", "ecc", "recovery", "throttle", "temperature", "pcie", "links", "fabric", "memory", "mode"]


class NvmlCode(IntEnum):
    """The return codes that rules tell apart."""

    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    DRIVER_NOT_LOADED = 9
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    BLOCKED_BY_OS = 17
    VERSION_MISMATCH = 18
    STRUCT_VERSION_MISMATCH = 25
    UNKNOWN = 999


class NvmlError(Record):
    code: int
    text: str


class GpuProcess(Record):
    pid: int
    memory_bytes: int | None = None
    name: str | None = None  # a container sees neither
    user: str | None = None


class BadPages(Record):
    """Of a driver that keeps its own limit on them."""

    retired: int
    pending: int
    failed: int


class Gpu(Record):
    """Of any vendor. A reading is None if it has no such thing, or for a reason that is in `errors` or `unread`."""

    index: int
    uuid: str | None = None
    bus_id: str | None = None
    name: str | None = None
    memory_bytes: int | None = None
    capability: str | None = None
    mig_enabled: bool | None = None
    mig_uuids: list[str] = field(default_factory=list)
    errors: dict[str, NvmlError] = field(default_factory=dict)  # by NVML's call
    memory_used_bytes: int | None = None  # with what the driver reserves
    processes: list[GpuProcess] | None = None
    compute_mode: int | None = None  # 0 default, 2 prohibited, 3 one process at a time
    ecc_enabled: bool | None = None
    ecc_corrected: int | None = None  # both since the driver was loaded
    ecc_uncorrected: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    retired_pages: int | None = None
    retirement_pending: bool | None = None
    clock_reasons: int | None = None  # the bits that were set in both of two readings
    celsius: int | None = None
    power_state: int | None = None
    pcie_width: int | None = None
    nvlinks: list[bool] | None = None  # whether each link to other GPUs, NVLink or XGMI, is up
    fabric_state: int | None = None  # 0 no fabric, 1 not started, 2 in progress, 3 complete
    fabric_status: int | None = None
    recovery_action: int | None = None
    graphics_processes: list[GpuProcess] | None = None
    numa_node: int | None = None  # only where the kernel manages the GPU's memory, as on Grace
    persistence_mode: bool | None = None
    sram_threshold_exceeded: bool | None = None
    repair_pending: bool | None = None  # of a memory channel or a TPC
    unrepairable_memory: bool | None = None
    fabric_health: int | None = None  # NVML's mask
    fabric_cluster: str | None = None  # only where NVLink reaches other nodes
    fabric_clique: int | None = None
    peer_to_peer: bool | None = None  # whether the driver lets it read another GPU's memory
    vendor: VendorName = "nvidia"
    unread: dict[Reading, str] = field(default_factory=dict)  # why its file gave nothing
    off_the_bus: bool | None = None  # by its PCI configuration space
    ecc_deferred: int | None = None  # not corrected, in data that nothing has read yet
    ecc_blocks: list[str] = field(default_factory=list)  # the parts of the chip that had the uncorrected ones
    bad_pages: BadPages | None = None
    slowdown_celsius: int | None = None
    memory_celsius: int | None = None
    memory_slowdown_celsius: int | None = None
    hive: int | None = None  # which of the node's groups of linked GPUs it is in, from 1; 0 is none
    partitioning: str | None = None  # such as CPX/NPS4
    partitions: int | None = None  # that this process was given. Each is a device to the runtime


class Nvml(Record):
    error: NvmlError | None = None
    driver: str | None = None
    cuda_version: int | None = None  # the newest that the driver supports; 12040 is 12.4
    gpus: list[Gpu] = field(default_factory=list)
    unfinished: str | None = None  # what was being read when the probe stopped


class PciGpu(Record):
    bus_id: str
    driver: str | None
    path: list[str] = field(default_factory=list)  # from the root complex down to the device
    device_id: str | None = None  # equal for cards of one model
    iommu: str | None = None  # the type of its group: DMA and DMA-FQ translate, identity doesn't


class Xid(Record):
    """The latest kernel message of its kind."""

    code: int
    bus_id: str
    age_seconds: float
    text: str
    switch: bool = False  # an SXid, of the NVSwitch at that bus id
    name: str | None = None  # in place of the code, where the driver has none


class KernelLog(Record):
    readable: bool
    xids: list[Xid] = field(default_factory=list)
    amdgpu: list[Xid] = field(default_factory=list)


class GpuBus(Record):
    """One vendor's GPUs as the kernel sees them, whatever their driver says."""

    gpus: list[PciGpu]
    module_loaded: bool
    denied_devices: list[str]  # /dev/nvidiaN that exist, but that this process may not open
    device_files: int = 0  # how many /dev/nvidiaN there are
    runtime_selects: bool = False  # the container runtime was asked for only some
    open_module: bool | None = None  # NVIDIA's open kernel module, which DMA-BUF needs
    peer_memory: list[str] = field(default_factory=list)  # the marks in /sys by which NCCL knows peermem
    redirecting_bridges: list[str] | None = None  # PCIe switch ports above GPUs with ACS on; only root can tell
    virtual_machine: bool = False
    hosts_dev: bool = False  # /dev is the kernel's own, and not one that a container was given
    switches: int = 0  # NVSwitches
    imex_channels: int | None = None  # through which GPUs share memory with other nodes
    persistence_daemon: bool | None = None
    wsl: bool = False  # the driver is Windows's
    vendor: VendorName = "nvidia"
    unchecked: list[str] = field(default_factory=list)  # a name for each of the node's other accelerators
