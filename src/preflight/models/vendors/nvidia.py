"""NVIDIA: NVML, CUDA and NCCL."""

import re
from collections.abc import Iterator, Mapping

from preflight.agent.records.gpu import Gpu, GpuBus, KernelLog, Nvml, NvmlCode, NvmlError, Reading, Xid
from preflight.agent.records.node import Survey
from preflight.job.profile import XidClass
from preflight.models import cuda, xids
from preflight.models.defect import Defect
from preflight.models.vendors.vendor import LEAVE_IT_OUT, Circumstances, DirectRdma, Vendor
from preflight.models.visibility import Visibility

_HIDDEN = (NvmlCode.NO_PERMISSION, NvmlCode.BLOCKED_BY_OS)
_LACKS_IT = (NvmlCode.NOT_SUPPORTED, NvmlCode.INVALID_ARGUMENT)  # drivers differ in which they answer
_CANNOT_TELL = (*_LACKS_IT, NvmlCode.NO_PERMISSION, NvmlCode.FUNCTION_NOT_FOUND, NvmlCode.STRUCT_VERSION_MISMATCH)
_HANDLE = "nvmlDeviceGetHandleByIndex"
_CALLS: dict[Reading, tuple[str, ...]] = {
    "repairs": ("RemappedRows", "RetiredPagesPendingStatus"),
    "ecc": ("TotalEccErrors",),
    "recovery": ("FieldValues",),
    "throttle": ("CurrentClocksEventReasons", "CurrentClocksThrottleReasons"),
    "temperature": ("Temperature",),
    "pcie": ("CurrPcieLinkWidth",),
    "links": ("NvLinkState",),
    "fabric": ("GpuFabricInfoV", "GpuFabricInfo"),
    "memory": ("MemoryInfo",),
    "mode": ("ComputeMode",),
}


def command_for(gpu: Gpu, options: str) -> str:
    """Not by its index, which in a container or a cgroup is not the one that the host's administrator sees."""
    return f"nvidia-smi {options} -i {gpu.bus_id or gpu.uuid or 'BUS_ID'}"


def _errors(gpu: Gpu, reading: Reading) -> Iterator[NvmlError]:
    return filter(None, (gpu.errors.get(f"nvmlDeviceGet{call}") for call in _CALLS[reading]))


class Nvidia(Vendor):
    key, name, probe, module = "nvidia", "NVIDIA", "nvml", "nvidia"
    source, runtime, platform, library, link, event = "NVML", "CUDA", "CUDA", "NCCL", "NVLink", "Xid"
    events_guide = "look it up in NVIDIA's Xid catalogue"
    diagnostic = "dcgmi diag -r 3"
    watch_links = "nvidia-smi nvlink -e"
    set_partitions = "nvidia-smi mig"
    give_a_pod_gpus = "give the gate's pod NVIDIA's runtime: runtimeClassName: nvidia, and NVIDIA_VISIBLE_DEVICES=all"
    reinstall_torch = "reinstall torch with its nvidia-* packages"
    match_library = "install the nvidia-nccl that torch requires"
    only_this_gpu = "CUDA_VISIBLE_DEVICES"
    direct_rdma = DirectRdma(
        marks={
            "nv_mem": ((0, 0, 0), (3, 0, 0)),
            "nvidia-peermem": ((2, 9, 8), (2, 21, 5)),
            "nv_mem_nc": ((2, 22, 3), (3, 0, 0)),
            "nvidia_peermem": ((2, 23, 4), (3, 0, 0)),
        },
        module="nvidia-peermem",
        dma_buf_by_default=True,
        lacking=("GeForce", "GB10"),
        fix="modprobe nvidia-peermem, or install NVIDIA's open kernel module",
    )

    def is_in_sight(self, facts: Survey) -> bool:
        bus, nvml = facts.gpu_bus, facts.nvml
        if bus and bus.vendor != self.key:  # one image may serve both vendors' nodes
            return False
        if bus and (bus.module_loaded or any(gpu.driver in (self.module, None) for gpu in bus.gpus)):
            return True
        return nvml is not None and not (nvml.error and nvml.error.code == NvmlCode.LIBRARY_NOT_FOUND)

    def makes(self, model: str) -> bool:
        return "NVIDIA" in model

    def reading(self, facts: Survey) -> Nvml | None:
        return facts.nvml

    def has_started(self, facts: Survey) -> bool:
        return not (facts.nvml and facts.nvml.error)

    def why_not(self, facts: Survey, where: Circumstances) -> Defect:
        assert facts.nvml and facts.nvml.error
        code, summary = facts.nvml.error.code, f"NVML does not start: {facts.nvml.error.text}"
        loaded = bool(facts.gpu_bus and facts.gpu_bus.module_loaded)
        if code == NvmlCode.VERSION_MISMATCH:
            return Defect(summary, "driver/upgraded")
        if code in (NvmlCode.GPU_IS_LOST, NvmlCode.RESET_REQUIRED):
            return Defect(summary, "gpu-lost")
        if code == NvmlCode.UNKNOWN and where.container:
            fix = "restart the container: one that is running loses its GPUs when systemd reloads on the host"
            return Defect(summary, fix=fix)
        if code in _HIDDEN or where.confined or (loaded and where.container):
            return Defect(summary, "driver/hidden")
        if code == NvmlCode.LIBRARY_NOT_FOUND and loaded:
            return Defect(summary, fix="add the folder of libnvidia-ml.so.1 to LD_LIBRARY_PATH")
        # One image often serves nodes with GPUs and without, so an idle driver alone proves no defect.
        idle_driver = code == NvmlCode.DRIVER_NOT_LOADED and not (where.expected or where.peers_have_gpus)
        if not where.on_the_bus and (idle_driver or code == NvmlCode.LIBRARY_NOT_FOUND):
            return Defect(f"{summary}, and there is no NVIDIA GPU on the PCI bus", fix=LEAVE_IT_OUT)
        return Defect(summary, "driver")

    def own_gpus(self, facts: Survey) -> list[Gpu]:
        """NVML's count may include GPUs that this user may not open."""
        listed = facts.nvml.gpus if facts.nvml else []
        return [gpu for gpu in listed if not (_HANDLE in gpu.errors and gpu.errors[_HANDLE].code in _HIDDEN)]

    def denies_gpus(self, facts: Survey) -> bool:
        bus, nvml = facts.gpu_bus, facts.nvml
        return bool((bus and bus.denied_devices) or (nvml and len(self.own_gpus(facts)) < len(nvml.gpus)))

    def withholds_gpus(self, facts: Survey, bus: GpuBus, enclosed: bool) -> bool:
        # A GPU that has fallen off the bus keeps its device file, and one that a container wasn't given has none.
        driven, own = sum(gpu.driver == self.module for gpu in bus.gpus), len(self.own_gpus(facts))
        if bus.runtime_selects or (not bus.hosts_dev and 0 < bus.device_files == own < driven):
            return True  # however the container was entered
        return enclosed and driven > max(bus.device_files, own)

    def loss(self, gpu: Gpu) -> Defect | None:
        """A GPU is lost if any call says so, even when its name still reads."""
        codes = {error.code for error in gpu.errors.values()}
        if NvmlCode.GPU_IS_LOST in codes:
            return Defect("has fallen off the bus", "gpu-lost")
        if NvmlCode.RESET_REQUIRED in codes:
            return Defect("needs a reset", fix=self.reset_advice(gpu), of_the_node=True)
        return Defect(f"cannot be opened: {gpu.errors[_HANDLE].text}", "gpu-lost") if _HANDLE in gpu.errors else None

    def silence(self, gpu: Gpu, reading: Reading, beside: list[Gpu]) -> str | None:
        return next((error.text for error in _errors(gpu, reading) if error.code not in _CANNOT_TELL), None)

    def lacks(self, gpu: Gpu, reading: Reading) -> bool:
        errors = list(_errors(gpu, reading))
        counted_no_link = reading == "links" and not errors  # then none was asked about
        return counted_no_link or any(error.code in _LACKS_IT for error in errors)

    def is_socketed(self, gpu: Gpu) -> bool:
        return bool(re.search(r"SXM|HBM3|GH200", gpu.name or ""))

    def visible(self, env: Mapping[str, str], facts: Survey) -> Visibility:
        return cuda.visible(env.get("CUDA_VISIBLE_DEVICES"), self.own_gpus(facts), env.get("CUDA_DEVICE_ORDER"))

    def events(self, log: KernelLog) -> list[Xid]:
        return log.xids

    def classify(self, event: Xid, gpu: Gpu | None) -> XidClass:
        return xids.classify(event, gpu)

    def exports_dma_buf(self, facts: Survey) -> bool:
        is_closed = facts.gpu_bus is not None and facts.gpu_bus.open_module is False
        return ((facts.nvml and facts.nvml.cuda_version) or 0) >= 11070 and not is_closed

    def reset_advice(self, gpu: Gpu) -> str:
        return f"drain the node, then run {command_for(gpu, '--gpu-reset')}"

    def status_command(self, gpu: Gpu) -> str:
        return command_for(gpu, "-q")
