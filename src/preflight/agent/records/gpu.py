"""What NVML and the PCI bus say about a node's GPUs."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

from .wire import Record


class NvmlCode(IntEnum):
    """The return codes that rules tell apart."""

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


@dataclass
class NvmlError(Record):
    code: int
    text: str


@dataclass
class Gpu(Record):
    """A reading is None when its call failed; `errors` then has the reason, under the call's name."""

    index: int
    uuid: str | None = None
    bus_id: str | None = None
    name: str | None = None
    memory_bytes: int | None = None
    capability: str | None = None
    mig_enabled: bool | None = None
    mig_uuids: list[str] = field(default_factory=list)
    errors: dict[str, NvmlError] = field(default_factory=dict)


@dataclass
class Nvml(Record):
    error: NvmlError | None = None
    driver: str | None = None
    cuda_version: int | None = None  # the newest that the driver supports; 12040 is 12.4
    gpus: list[Gpu] = field(default_factory=list)
    unfinished: str | None = None  # what was being read when the probe stopped


@dataclass
class PciGpu(Record):
    bus_id: str
    driver: str | None


@dataclass
class GpuBus(Record):
    """GPUs as the kernel sees them, whatever NVML says."""

    gpus: list[PciGpu]
    module_loaded: bool
    denied_devices: list[str]  # /dev/nvidiaN that exist, but that this process may not open
    runtime_selects: bool = False  # the container runtime was asked for only some
