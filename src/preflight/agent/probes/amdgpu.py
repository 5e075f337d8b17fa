"""AMD GPUs, from the files of their kernel driver. A sick driver can block any of these reads."""

from __future__ import annotations

import errno
import itertools
import os
import time
from typing import Iterator

from ..records.amd import NO_SUCH_FILE, Amdgpu, DeviceAccess, KfdNode
from ..records.gpu import Gpu, GpuProcess
from ..records.node import Survey
from . import amd_sensors, probe, sysfs
from .accelerators import AMD, INSTINCT, PCI
from .amd_sensors import GpuFiles
from .gpu_processes import described

_KFD = "/sys/class/kfd/kfd"
_WIDTHS = (1, 2, 4, 8, 12, 16, 32)  # a virtual function shows none of these
_HOSTS_PROCESSES = "pid:[4026531836]"  # the kernel's first namespace, by whose numbers the driver goes
_FIRMWARE_TICKS_SECONDS = 0.005  # a few of them


def _has_instincts(survey: Survey) -> bool:
    return survey.gpu_bus is not None and survey.gpu_bus.vendor == "amd"


@probe("amdgpu", after=["gpu_bus"], when=_has_instincts)
def read() -> Iterator[Amdgpu]:
    balancing = sysfs.integer("/proc/sys/kernel/numa_balancing")
    state = Amdgpu(unfinished="the topology", kfd=_access("/dev/kfd"), kernel=os.uname().release)
    state.numa_balancing = None if balancing is None else balancing == 1
    if os.path.exists("/sys/module/amdgpu"):  # the one that comes with the kernel has no version
        state.driver = sysfs.text("/sys/module/amdgpu/version") or f"of Linux {state.kernel}"
    yield state
    found = _read_topology(state)
    hives = list(dict.fromkeys([0, *(properties.get("hive_id", 0) for _, properties in found)]))
    earlier = []
    for bus_id in dict.fromkeys(node.bus_id for node, _ in found if _is_given(node)):
        state.unfinished = f"GPU {len(state.gpus)} ({bus_id})"
        yield state
        files = GpuFiles(Gpu(len(state.gpus), bus_id=bus_id, vendor="amd"))
        earlier.append((files, amd_sensors.read_metrics(files), time.monotonic()))
        parts = [(node, properties) for node, properties in found if node.bus_id == bus_id]
        _read_gpu(files, parts)
        files.gpu.hive = hives.index(parts[0][1].get("hive_id", 0))
        state.gpus.append(files.gpu)
    for files, before, when in earlier:
        state.unfinished = f"GPU {files.gpu.index} ({files.gpu.bus_id})"
        if before:
            yield state
            time.sleep(max(0, when + _FIRMWARE_TICKS_SECONDS - time.monotonic()))
            files.gpu.nvlinks = before.links
            files.gpu.clock_reasons = amd_sensors.slowdowns(before, amd_sensors.read_metrics(files))
    state.unfinished = None
    yield state


def _is_given(node: KfdNode) -> bool:
    return node.access in ("open", "forbidden")


def _access(path: str) -> DeviceAccess:
    """Opening one wakes the GPU, so that is tried only to learn why it would fail."""
    try:
        if not os.access(path, os.R_OK | os.W_OK):
            os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        return "hidden" if error.errno == errno.EPERM else "forbidden" if error.errno == errno.EACCES else "absent"
    return "open"


def _properties(path: str) -> dict[str, int]:
    with open(path) as file:
        pairs = (line.partition(" ")[::2] for line in file.read().splitlines())
        return {name: int(value) for name, value in pairs if value.isdecimal()}


def _read_topology(state: Amdgpu) -> list[tuple[KfdNode, dict[str, int]]]:
    numbers = sorted(filter(str.isdecimal, sysfs.names(_KFD, "topology/nodes")), key=int)
    found = []
    for folder in (f"{_KFD}/topology/nodes/{number}" for number in numbers):
        try:
            properties = _properties(f"{folder}/properties")
        except PermissionError:
            state.hidden_nodes += 1
            continue
        if properties.get("simd_count"):  # else it is a CPU
            minor = properties["drm_render_minor"]
            node = KfdNode(*_place(properties), minor, _access(f"/dev/dri/renderD{minor}"))
            found.append((node, {**properties, "gpu_id": sysfs.integer(folder, "gpu_id") or 0}))
    state.nodes = [node for node, _ in found] if numbers else None
    return found


def _place(properties: dict[str, int]) -> tuple[str, int]:
    """The GPU's bus id, and the partition's number, which the driver puts where a PCI function would be."""
    location = properties["location_id"]
    slot, function = f"{properties.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}", location & 7
    if function and sysfs.link_name(PCI, f"{slot}.{function}", "driver") == "amdgpu":  # a function after all
        return f"{slot}.{function}".upper(), 0
    return f"{slot}.0".upper(), function


def _read_gpu(files: GpuFiles, parts: list[tuple[KfdNode, dict[str, int]]]) -> None:
    gpu, properties = files.gpu, parts[0][1]
    device, target = f"0x{properties.get('device_id', 0):04x}", properties.get("gfx_target_version", 0)
    gpu.name = INSTINCT.get(device) or sysfs.text(files.folder, "product_name") or f"AMD GPU {device}"
    gpu.uuid = f"GPU-{properties['unique_id']:016x}" if properties.get("unique_id") else None
    gpu.capability = f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}" if target else None
    modes = (sysfs.text(files.folder, f"current_{kind}_partition") for kind in ("compute", "memory"))
    gpu.partitioning = "/".join(filter(None, modes)) or None
    gpu.partitions = sum(_is_given(node) for node, _ in parts)
    gpu.off_the_bus = _is_off_the_bus(files.folder)
    gpu.memory_bytes = files.number("memory", "mem_info_vram_total")
    if gpu.partitions == _partitions_in(gpu.partitioning, len(parts)):  # else others' jobs count in it
        gpu.memory_used_bytes = files.number("memory", "mem_info_vram_used")
    gpu.processes = _processes([each["gpu_id"] for node, each in parts if _is_given(node)])
    gpu.power_state = int(files.asleep)
    _read_pcie(files)
    amd_sensors.read_errors(files)
    amd_sensors.read_bad_pages(files)
    amd_sensors.read_temperatures(files)


def _partitions_in(mode: str | None, seen: int) -> int:
    """A cgroup leaves no trace of the partitions that it hides, but a GPU in CPX has at least four."""
    return max(seen, {"DPX": 2, "TPX": 3, "QPX": 4, "CPX": 4}.get((mode or "")[:3], 1))


def _is_off_the_bus(folder: str) -> bool | None:
    """A device that is gone reads as all ones."""
    try:
        with open(f"{folder}/config", "rb", buffering=0) as config:
            return config.read(16) == b"\xff" * 16
    except OSError:
        return None


def _read_pcie(files: GpuFiles) -> None:
    """The GPU sits behind a switch of its own, whose inner link is always whole."""
    upwards = reversed(sysfs.pci_path(files.folder))
    own = itertools.takewhile(lambda step: sysfs.text(PCI, step, "vendor") == AMD, upwards)
    widths = [sysfs.integer(PCI, step, "current_link_width") for step in own]
    files.gpu.pcie_width = min((width for width in widths if width and width in _WIDTHS), default=None)
    if files.gpu.pcie_width is None:
        files.gpu.unread["pcie"] = NO_SUCH_FILE


def _processes(gpu_ids: list[int]) -> list[GpuProcess] | None:
    """Each process that has started ROCm is listed for every GPU, so only one that holds memory there counts."""
    if not os.path.isdir(f"{_KFD}/proc"):
        return None
    found = []
    for pid in filter(str.isdecimal, sysfs.names(_KFD, "proc")):
        if held := sum(sysfs.integer(_KFD, "proc", pid, f"vram_{gpu_id}") or 0 for gpu_id in gpu_ids):
            found.append(GpuProcess(int(pid), held))
    return list(map(described, found)) if sysfs.link_name("/proc/self/ns/pid") == _HOSTS_PROCESSES else found


def _may_have_peer_memory(survey: Survey) -> bool:
    return bool(_has_instincts(survey) and survey.adapters and survey.gpu_bus and not survey.gpu_bus.peer_memory)


@probe("peer_memory_symbol", after=["gpu_bus", "adapters"], when=_may_have_peer_memory)
def find_peer_memory() -> Iterator[bool]:
    """RCCL's last resort, on kernels that leave no mark in /sys. The kernel takes a while to list its symbols."""
    with open("/proc/kallsyms", "rb") as symbols:
        yield b"ib_register_peer_memory_client" in symbols.read()
