"""NVIDIA GPUs as the kernel shows them, without calling the driver."""

from __future__ import annotations

import os
import re
from typing import Iterator

from ..records.gpu import GpuBus, PciGpu
from . import sysfs

PCI = "/sys/bus/pci/devices"
_NVIDIA = "0x10de"
_GPU_CLASSES = ("0x0300", "0x0302")  # not NVSwitches, bridges or audio functions


def read() -> Iterator[GpuBus]:
    nodes = [f"/dev/{name}" for name in sysfs.names("/dev") if re.fullmatch(r"nvidia\d+", name)]
    yield GpuBus(
        gpus=[
            PciGpu(bus_id.upper(), sysfs.link_name(PCI, bus_id, "driver"))
            for bus_id in sysfs.names(PCI)
            if sysfs.text(PCI, bus_id, "vendor") == _NVIDIA
            and (sysfs.text(PCI, bus_id, "class") or "").startswith(_GPU_CLASSES)
        ],
        module_loaded=os.path.exists("/proc/driver/nvidia/version") or os.path.exists("/sys/module/nvidia"),
        # access() consults the device cgroup too, and unlike open() it doesn't wake the GPU.
        denied_devices=[node for node in nodes if not os.access(node, os.R_OK | os.W_OK)],
        runtime_selects=os.environ.get("NVIDIA_VISIBLE_DEVICES", "all") != "all",
    )
