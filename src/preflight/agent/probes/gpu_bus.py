"""GPUs as the kernel shows them, without calling the driver."""

from __future__ import annotations

import os
import re
import struct
from typing import Iterator

from ..records.gpu import GpuBus, PciGpu
from . import probe, sysfs
from .accelerators import PCI, scan

_PEER_MEMORY_MARKS = {
    "nvidia": {
        "/sys/kernel/mm/memory_peers/nv_mem/version": "nv_mem",
        "/sys/kernel/mm/memory_peers/nvidia-peermem/version": "nvidia-peermem",
        "/sys/kernel/mm/memory_peers/nv_mem_nc/version": "nv_mem_nc",
        "/sys/module/nvidia_peermem/version": "nvidia_peermem",
    },
    "amd": {f"{top}/memory_peers/amdkfd/version": "amdkfd" for top in ("/sys/kernel/mm", "/sys/kernel", "/sys")},
}
_FIRST_EXTENDED_CAPABILITY = 0x100
_ACS = 0x000D
_ACS_REDIRECTS = 0b1100  # of requests and of completions


@probe("gpu_bus")
def read() -> Iterator[GpuBus]:
    found = scan()
    gpus = list(map(_pci_gpu, found.gpus))
    bus = GpuBus(
        gpus=gpus,
        module_loaded=False,
        denied_devices=[],
        peer_memory=[name for path, name in _PEER_MEMORY_MARKS[found.vendor].items() if os.path.exists(path)],
        redirecting_bridges=_redirecting(gpus),
        virtual_machine=bool(gpus) and " hypervisor" in (sysfs.text("/proc/cpuinfo") or ""),
        hosts_dev=_file_system_of_dev() == "devtmpfs",
        switches=found.switches,
        vendor=found.vendor,
        unchecked=found.unchecked,
    )
    if found.vendor == "nvidia":
        _read_nvidias_files(bus)
    else:
        bus.module_loaded = os.path.exists("/sys/module/amdgpu")
    yield bus


def _read_nvidias_files(bus: GpuBus) -> None:
    nodes = [f"/dev/{name}" for name in sysfs.names("/dev") if re.fullmatch(r"nvidia\d+", name)]
    version = sysfs.text("/proc/driver/nvidia/version")
    bus.module_loaded = version is not None or os.path.exists("/sys/module/nvidia")
    # access() consults the device cgroup too, and unlike open() it doesn't wake the GPU.
    bus.denied_devices = [node for node in nodes if not os.access(node, os.R_OK | os.W_OK)]
    bus.device_files = len(nodes)
    bus.runtime_selects = os.environ.get("NVIDIA_VISIBLE_DEVICES", "all") != "all"
    bus.open_module = "Open Kernel Module" in version if version else None
    bus.imex_channels = len(sysfs.names("/dev/nvidia-caps-imex-channels"))
    bus.persistence_daemon = os.path.exists("/var/run/nvidia-persistenced/socket")
    bus.wsl = os.path.exists("/dev/dxg")


def _pci_gpu(bus_id: str) -> PciGpu:
    return PciGpu(
        bus_id.upper(),
        sysfs.link_name(PCI, bus_id, "driver"),
        sysfs.pci_path(PCI, bus_id),
        device_id=sysfs.text(PCI, bus_id, "device"),
        iommu=sysfs.text(PCI, bus_id, "iommu_group/type"),
    )


def _file_system_of_dev() -> str | None:
    mounted = re.findall(r"^\S+ /dev (\S+)", sysfs.text("/proc/self/mounts") or "", re.MULTILINE)
    return mounted[-1] if mounted else None


def _redirecting(gpus: list[PciGpu]) -> list[str] | None:
    # A path starts with the root complex and a root port, through which traffic reaches the CPU anyway.
    bridges = sorted({bridge for gpu in gpus for bridge in gpu.path[2:-1]})
    redirecting = []
    for bridge in bridges:
        try:
            with open(f"{PCI}/{bridge}/config", "rb") as file:
                config = file.read()
        except OSError:
            return None
        if len(config) < _FIRST_EXTENDED_CAPABILITY:  # others than root get 64 bytes
            return None
        if acs_control(config) & _ACS_REDIRECTS:
            redirecting.append(bridge)
    return redirecting


def acs_control(config: bytes) -> int:
    offset, seen = _FIRST_EXTENDED_CAPABILITY, set()
    while offset and offset not in seen and offset + 8 <= len(config):
        seen.add(offset)
        header, _, control = struct.unpack_from("<IHH", config, offset)
        if header & 0xFFFF == _ACS:
            return int(control)
        offset = header >> 20
    return 0
