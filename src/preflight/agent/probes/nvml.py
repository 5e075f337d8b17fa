"""GPUs through NVML. Every call may fail by itself, and none takes the others with it."""

from __future__ import annotations

import ctypes
from typing import Any, Iterator

from ..records.gpu import Gpu, GpuProcess, Nvml, NvmlCode, NvmlError
from . import probe
from .gpu_processes import described

_SINCE_LOAD = 0
_NVLINK_COUNT = 91
_RECOVERY_ACTION = 230
_MOST_NVLINKS = 18
_PEER_READS, _PEER_OK = 0, 0


@probe("nvml")
def read() -> Iterator[Nvml]:
    import pynvml

    state = Nvml(unfinished="nvmlInit")
    yield state
    try:
        pynvml.nvmlInit()
        state.driver = pynvml.nvmlSystemGetDriverVersion()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        yield Nvml(error=_recorded(error))
        return
    state.cuda_version = _attempt({}, "nvmlSystemGetCudaDriverVersion")
    devices = []
    for index in range(count):
        state.unfinished = f"GPU {index}"
        yield state
        devices.append(GpuHandle(Gpu(index)))
        state.gpus.append(_read_gpu(devices[-1]))
    state.unfinished = "the paths between GPUs"
    yield state
    _read_peers([device for device in devices if device.gpu.uuid])
    state.unfinished = None
    yield state


def _recorded(error: Any) -> NvmlError:
    import pynvml

    if not isinstance(error, pynvml.NVMLError):  # the bindings lack the function, or choke on its answer
        return NvmlError(
            NvmlCode.FUNCTION_NOT_FOUND if isinstance(error, AttributeError) else NvmlCode.UNKNOWN, str(error)
        )
    try:
        return NvmlError(error.value, str(error))
    except pynvml.NVMLError:  # spelling a rare code is itself a call into the library
        return NvmlError(error.value, f"NVML error {error.value}")


def _attempt(errors: dict[str, NvmlError], function: str, *arguments: object) -> Any:
    import pynvml

    try:
        return getattr(pynvml, function)(*arguments)
    except Exception as error:
        recorded = _recorded(error)
        if recorded.code == NvmlCode.GPU_IS_LOST or function not in errors:
            errors[function] = recorded
        return None


class GpuHandle:
    """Calls `nvmlDeviceGet...` on one GPU. A call that fails gives None and is noted in the GPU's errors."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.handle = _attempt(gpu.errors, "nvmlDeviceGetHandleByIndex", gpu.index)

    def get(self, name: str, *arguments: object) -> Any:
        return _attempt(self.gpu.errors, f"nvmlDeviceGet{name}", self.handle, *arguments)

    def field(self, number: int) -> int | None:
        values = self.get("FieldValues", [number])
        return int(values[0].value.uiVal) if values and not values[0].nvmlReturn else None

    def filled(self, name: str, struct_type: str) -> Any:
        """For the calls that fill in a struct."""
        struct = _attempt({}, struct_type)
        return struct if struct and self.get(name, ctypes.byref(struct)) is not None else None

    def bus_id(self) -> str | None:
        """With the kernel's four digits for the domain, where NVML has eight."""
        if not (pci := self.get("PciInfo")):
            return None
        domain, _, rest = pci.busId.upper().partition(":")
        return f"{int(domain, 16):04X}:{rest}"

    def clock_reasons(self) -> int | None:
        reasons: int | None = self.get("CurrentClocksEventReasons")
        return self.get("CurrentClocksThrottleReasons") if reasons is None else reasons  # its name before driver 535

    def ecc_errors(self) -> tuple[int | None, int | None]:
        """The corrected ones, and the others."""
        return self.get("TotalEccErrors", 0, _SINCE_LOAD), self.get("TotalEccErrors", 1, _SINCE_LOAD)


def _read_gpu(device: GpuHandle) -> Gpu:
    gpu = device.gpu
    if device.handle is None:
        return gpu
    gpu.uuid = device.get("UUID")
    gpu.name = device.get("Name")
    gpu.bus_id = device.bus_id()
    if memory := device.get("MemoryInfo"):
        gpu.memory_bytes, gpu.memory_used_bytes = memory.total, memory.used
    if (numa_node := device.get("NumaNodeId")) is not None and numa_node >= 0:
        gpu.numa_node = numa_node
    gpu.persistence_mode = _flag(device.get("PersistenceMode"))
    if capability := device.get("CudaComputeCapability"):
        gpu.capability = "{}.{}".format(*capability)
    if mig := device.get("MigMode"):
        gpu.mig_enabled = bool(mig[0])
    if gpu.mig_enabled:
        slots = range(device.get("MaxMigDeviceCount") or 0)
        handles = filter(None, (device.get("MigDeviceHandleByIndex", slot) for slot in slots))
        gpu.mig_uuids = list(filter(None, (_attempt({}, "nvmlDeviceGetUUID", handle) for handle in handles)))
    reasons = device.clock_reasons()
    _read_use(device)
    _read_memory_health(device)
    _read_links(device)
    _read_fabric(device)
    gpu.recovery_action = device.field(_RECOVERY_ACTION)
    # A hardware slowdown also shows for a moment while the clocks change, so it must be seen twice.
    gpu.clock_reasons = reasons and reasons & (device.clock_reasons() or 0)
    gpu.celsius = device.get("Temperature", 0)
    return gpu


def _flag(answer: int | None) -> bool | None:
    return None if answer is None else bool(answer)


def _read_use(device: GpuHandle) -> None:
    gpu = device.gpu
    gpu.compute_mode = device.get("ComputeMode")
    gpu.processes, gpu.graphics_processes = (
        running and [described(GpuProcess(process.pid, process.usedGpuMemory)) for process in running]
        for running in (device.get("ComputeRunningProcesses_v3"), device.get("GraphicsRunningProcesses_v3"))
    )


def _read_memory_health(device: GpuHandle) -> None:
    gpu = device.gpu
    if mode := device.get("EccMode"):
        gpu.ecc_enabled = bool(mode[0])
    gpu.ecc_corrected, gpu.ecc_uncorrected = device.ecc_errors()
    if rows := device.get("RemappedRows"):
        gpu.remap_pending, gpu.remap_failed = bool(rows[2]), bool(rows[3])
    elif (pending := device.get("RetiredPagesPendingStatus")) is not None:
        gpu.retirement_pending = bool(pending)
        gpu.retired_pages = sum(len(device.get("RetiredPages", cause) or ()) for cause in (0, 1))
    if sram := device.filled("SramEccErrorStatus", "c_nvmlEccSramErrorStatus_v1_t"):
        gpu.sram_threshold_exceeded = bool(sram.bThresholdExceeded)
    if repairs := device.get("RepairStatus"):
        gpu.repair_pending = any(repairs)
    gpu.unrepairable_memory = _flag(device.get("UnrepairableMemoryFlag_v1"))


def _read_links(device: GpuHandle) -> None:
    gpu = device.gpu
    gpu.power_state = device.get("PerformanceState")
    gpu.pcie_width = device.get("CurrPcieLinkWidth")
    count = device.field(_NVLINK_COUNT)
    states = [device.get("NvLinkState", link) for link in range(_MOST_NVLINKS if count is None else count)]
    gpu.nvlinks = [bool(state) for state in states if state is not None] or None


def _read_fabric(device: GpuHandle) -> None:
    gpu = device.gpu
    if fabric := device.filled("GpuFabricInfoV", "c_nvmlGpuFabricInfoV_t"):
        gpu.fabric_health = fabric.healthMask
    elif not (fabric := device.filled("GpuFabricInfo", "c_nvmlGpuFabricInfo_t")):  # all that driver 535 has
        return
    gpu.fabric_state, gpu.fabric_status = fabric.state, fabric.status
    if any(cluster := bytes(fabric.clusterUuid)):
        gpu.fabric_cluster, gpu.fabric_clique = cluster.hex(), fabric.cliqueId


def _read_peers(devices: list[GpuHandle]) -> None:
    for device in devices:
        for other in devices:
            if other is not device and not device.gpu.peer_to_peer:
                # Errors aren't kept: they may be about the other GPU.
                status = _attempt({}, "nvmlDeviceGetP2PStatus", device.handle, other.handle, _PEER_READS)
                if status is not None:
                    device.gpu.peer_to_peer = status == _PEER_OK
