"""GPUs through NVML. Every call may fail by itself, and none takes the others with it."""

from __future__ import annotations

from typing import Any, Iterator

from ..records.gpu import Gpu, Nvml, NvmlError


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
    for index in range(count):
        state.unfinished = f"GPU {index}"
        yield state
        state.gpus.append(_read_gpu(index))
    state.unfinished = None
    yield state


def _recorded(error: Any) -> NvmlError:
    import pynvml

    try:
        return NvmlError(error.value, str(error))
    except pynvml.NVMLError:  # spelling a rare code is itself a call into the library
        return NvmlError(error.value, f"NVML error {error.value}")


def _attempt(errors: dict[str, NvmlError], function: str, *arguments: object) -> Any:
    import pynvml

    try:
        return getattr(pynvml, function)(*arguments)
    except pynvml.NVMLError as error:
        errors[function] = _recorded(error)
        return None


class Device:
    """Calls `nvmlDeviceGet...` on one GPU. A call that fails gives None and is noted in the GPU's errors."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.handle = _attempt(gpu.errors, "nvmlDeviceGetHandleByIndex", gpu.index)

    def get(self, name: str, *arguments: object) -> Any:
        return _attempt(self.gpu.errors, f"nvmlDeviceGet{name}", self.handle, *arguments)


def _read_gpu(index: int) -> Gpu:
    gpu = Gpu(index)
    device = Device(gpu)
    if device.handle is None:
        return gpu
    gpu.uuid = device.get("UUID")
    gpu.name = device.get("Name")
    if pci := device.get("PciInfo"):
        domain, _, rest = pci.busId.upper().partition(":")
        gpu.bus_id = f"{int(domain, 16):04X}:{rest}"
    if memory := device.get("MemoryInfo"):
        gpu.memory_bytes = memory.total
    if capability := device.get("CudaComputeCapability"):
        gpu.capability = "{}.{}".format(*capability)
    if mig := device.get("MigMode"):
        gpu.mig_enabled = bool(mig[0])
    if gpu.mig_enabled:
        slots = range(device.get("MaxMigDeviceCount") or 0)
        handles = filter(None, (device.get("MigDeviceHandleByIndex", slot) for slot in slots))
        gpu.mig_uuids = list(filter(None, (_attempt({}, "nvmlDeviceGetUUID", handle) for handle in handles)))
    return gpu
