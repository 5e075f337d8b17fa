"""AMD: the amdgpu driver, HIP and RCCL."""

import re
from collections.abc import Mapping

from preflight.agent.records.amd import NO_SUCH_FILE, AmdEvent, Amdgpu
from preflight.agent.records.gpu import Gpu, GpuBus, KernelLog, Reading, Xid
from preflight.agent.records.node import Survey
from preflight.job.profile import XidClass
from preflight.models import hip, variable_names
from preflight.models.defect import Defect
from preflight.models.settings import Version
from preflight.models.vendors.vendor import LEAVE_IT_OUT, REBOOT, Circumstances, DirectRdma, Vendor
from preflight.models.visibility import Visibility

# AMD publishes no such catalogue. A program can cause what only warns, and so can a GPU that is failing.
_EVENTS: dict[XidClass, tuple[AmdEvent, ...]] = {
    "reboot": ("lost-from-bus", "init-failed", "reset-failed", "fatal-error"),
    "replace": ("bad-page-limit",),
    "cooling": ("critical-temperature",),
    "reset": ("uncorrectable-error", "poison-consumed"),
    "application": ("page-fault", "oversubscribed"),
}
_RCCL_OF_ROCM_6_4 = (2, 22, 0)


def _amd_smi(gpu: Gpu, words: str) -> str:
    return f"amd-smi {words} --gpu {(gpu.bus_id or 'BUS_ID').lower()}"


class Amd(Vendor):
    key, name, probe, module = "amd", "AMD", "amdgpu", "amdgpu"
    source, runtime, platform, library, link, event = "amdgpu", "HIP", "ROCm", "RCCL", "XGMI link", "amdgpu error"
    events_guide = "read dmesg around that line, and suspect the GPU if other jobs meet it too"
    diagnostic = "the ROCm Validation Suite (rvs)"
    watch_links = "amd-smi xgmi"
    set_partitions = "amd-smi set --compute-partition and --memory-partition"
    give_a_pod_gpus = "make the gate's pod privileged, and mount the host's /dev in it"
    reinstall_torch = "reinstall the ROCm build of torch"
    match_library = "install the ROCm that torch was built for"
    only_this_gpu = hip.HIP
    direct_rdma = DirectRdma(
        marks={"amdkfd": ((0, 0, 0), (3, 0, 0))},
        module="peer memory",
        dma_buf_by_default=False,
        lacking=(),
        fix="install the adapters' own RDMA driver, and then amdgpu-dkms, so that it is built with peer memory",
        also_by_symbol=True,
    )
    own_settings = variable_names.READ_BY_RCCL
    own_values = ("NCCL_DEBUG=ERROR",)

    def is_in_sight(self, facts: Survey) -> bool:
        """GPUs that the host has handed to virtual machines are theirs."""
        bus = facts.gpu_bus
        return bool(bus and bus.vendor == self.key and any(gpu.driver in (self.module, None) for gpu in bus.gpus))

    def makes(self, model: str) -> bool:
        return bool(re.search(r"\b(AMD|Instinct|MI\d{3})", model, re.IGNORECASE))

    def reading(self, facts: Survey) -> Amdgpu | None:
        """Where the bus has none of its GPUs, the probe doesn't run."""
        return Amdgpu() if facts.gpu_bus and facts.gpu_bus.vendor != self.key else facts.amdgpu

    def has_started(self, facts: Survey) -> bool:
        driver = self.reading(facts)
        return not driver or bool(
            driver.unfinished or (driver.nodes is not None and driver.kfd in ("open", "forbidden"))
        )

    def why_not(self, facts: Survey, where: Circumstances) -> Defect:
        driver, bus = self.reading(facts), facts.gpu_bus
        assert driver
        if not (bus and where.on_the_bus):
            summary = "there is no AMD GPU on the PCI bus"
            is_lost = where.expected and not where.container
            return Defect(summary, "gpu-lost") if is_lost else Defect(summary, fix=LEAVE_IT_OUT)
        if not any(gpu.driver == self.module for gpu in bus.gpus):
            state = "has taken none of the GPUs" if bus.module_loaded else "is not loaded"
            return Defect(f"the amdgpu driver {state}", "driver")
        if driver.kfd == "hidden":
            return Defect("a device cgroup denies /dev/kfd", "driver/hidden")
        lacking = "/dev/kfd" if driver.kfd == "absent" else "/sys/class/kfd"
        return Defect(f"there is no {lacking}", "driver" if bus.hosts_dev and not where.container else "driver/hidden")

    def own_gpus(self, facts: Survey) -> list[Gpu]:
        return facts.amdgpu.gpus if facts.amdgpu else []

    def denies_gpus(self, facts: Survey) -> bool:
        driver = facts.amdgpu or Amdgpu()
        return bool(driver.hidden_nodes) or any(node.access == "hidden" for node in driver.nodes or ())

    def withholds_gpus(self, facts: Survey, bus: GpuBus, enclosed: bool) -> bool:
        """The kernel's own /dev has a render node for each device that the driver knows."""
        nodes = (facts.amdgpu and facts.amdgpu.nodes) or []
        return not bus.hosts_dev and any(node.access == "absent" for node in nodes)

    def loss(self, gpu: Gpu) -> Defect | None:
        return Defect("has fallen off the bus", "gpu-lost") if gpu.off_the_bus else None

    def silence(self, gpu: Gpu, reading: Reading, beside: list[Gpu]) -> str | None:
        """Virtual functions and older drivers lack some files, but then all of a node's GPUs do."""
        reading = "links" if reading == "throttle" else reading  # one file has both
        alike = (other for other in beside if other.name == gpu.name and not other.power_state)
        return None if all(other.unread.get(reading) == NO_SUCH_FILE for other in alike) else gpu.unread.get(reading)

    def lacks(self, gpu: Gpu, reading: Reading) -> bool:
        return False

    def is_socketed(self, gpu: Gpu) -> bool:
        return bool(re.search(r"MI(25|3)\d", gpu.name or ""))

    def visible(self, env: Mapping[str, str], facts: Survey) -> Visibility:
        return hip.visible(env, facts.amdgpu or Amdgpu())

    def events(self, log: KernelLog) -> list[Xid]:
        return log.amdgpu

    def classify(self, event: Xid, gpu: Gpu | None) -> XidClass:
        return next((kind for kind, names in _EVENTS.items() if event.name in names), "warn")

    def exports_dma_buf(self, facts: Survey) -> bool:
        return True

    def reset_advice(self, gpu: Gpu) -> str:
        """A reset takes every GPU of the hive with it, so no job can stay on the others."""
        reset = _amd_smi(gpu, "reset --gpureset")
        return f"{REBOOT}, or reset its XGMI hive with {reset}" if gpu.hive else f"drain the node, then run {reset}"

    def after_ecc_errors(self, gpu: Gpu) -> str:
        """The counts are the driver's, and outlive a reset."""
        return f"{REBOOT}, after saving the output of {_amd_smi(gpu, 'metric --ecc-blocks')}"

    def status_command(self, gpu: Gpu) -> str:
        return _amd_smi(gpu, "metric")

    def needs_passthrough(self, facts: Survey) -> bool:
        """RCCL itself excuses HPE Cray's kernels."""
        return "cray" not in ((facts.amdgpu and facts.amdgpu.kernel) or "")

    def host_wishes(self, facts: Survey) -> list[Defect]:
        summary = "automatic NUMA balancing is on, which makes RCCL's speed vary"
        wish = Defect(summary, fix="sysctl -w kernel.numa_balancing=0", of_the_node=True)
        return [wish] if facts.amdgpu and facts.amdgpu.numa_balancing else []

    def job_wishes(self, env: Mapping[str, str], gpus: list[Gpu], library: Version) -> list[Defect]:
        is_slow = library < _RCCL_OF_ROCM_6_4 and any(gpu.capability == "gfx942" for gpu in gpus)
        summary = "before ROCm 6.4, RCCL is slow on these GPUs without HSA_NO_SCRATCH_RECLAIM=1"
        wish = Defect(summary, fix="export HSA_NO_SCRATCH_RECLAIM=1")
        return [wish] if is_slow and env.get("HSA_NO_SCRATCH_RECLAIM") != "1" else []
