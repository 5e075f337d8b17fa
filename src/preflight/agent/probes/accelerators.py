"""Which accelerators are on the PCI bus, by their ids alone."""

from __future__ import annotations

from typing import NamedTuple

from ..records.gpu import VendorName
from . import sysfs

PCI = "/sys/bus/pci/devices"
AMD = "0x1002"
_NVIDIA = "0x10de"
_GPU_CLASSES = ("0x0300", "0x0302")  # not NVSwitches, bridges or audio functions
_SWITCH_CLASS = "0x0680"
_BRIDGES = "0x06"
_ACCELERATOR_CLASS = "0x1200"  # from MI300 on. Older ones share theirs with processors' own graphics

_INSTINCTS = {
    "MI100": "738c 738e",
    "MI210": "740f 7410",
    "MI250X": "7408",
    "MI250X/MI250": "740c",
    "MI300A": "74a0",
    "MI300X": "74a1 74a9 74b5 74bd",
    "MI308X": "74a2 74a8 74b6",
    "MI325X": "74a5 74b9",
    "MI350X": "75a0 75b0",
    "MI355X": "75a3 75b3",
}
INSTINCT = {f"0x{device}": f"AMD Instinct {model}" for model, ids in _INSTINCTS.items() for device in ids.split()}

# By vendor: the name, and how its device ids start. These vendors also make adapters, disks and laptops' graphics.
_OTHERS = {
    "0x1da3": ("Intel Gaudi", ("0x",)),
    "0x1d0f": ("AWS Trainium or Inferentia", ("0x706", "0x716", "0x726", "0x736")),
    "0x1ae0": (
        "Google TPU",
        ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"),
    ),
    "0x8086": ("Intel Data Center GPU", ("0x0bd", "0x0be", "0x0b69", "0x0b6e", "0x56c")),
}


class Accelerators(NamedTuple):
    vendor: VendorName
    gpus: list[str]  # the bus ids of that vendor's
    switches: int
    unchecked: list[str]  # a name for each of the others


def scan() -> Accelerators:
    """A node is judged as one vendor's. That is NVIDIA, unless it has Instincts and NVIDIA's driver has no GPU."""
    nvidia, instincts, switches, others = [], {}, 0, []
    for bus_id in sysfs.names(PCI):
        vendor = sysfs.text(PCI, bus_id, "vendor")
        if vendor == _NVIDIA:
            kind = sysfs.text(PCI, bus_id, "class") or ""
            nvidia += [bus_id] * kind.startswith(_GPU_CLASSES)
            switches += kind.startswith(_SWITCH_CLASS)
        elif vendor == AMD:
            device = sysfs.text(PCI, bus_id, "device") or ""
            if device in INSTINCT or (sysfs.text(PCI, bus_id, "class") or "").startswith(_ACCELERATOR_CLASS):
                instincts[bus_id] = INSTINCT.get(device, "AMD Instinct")
        elif vendor in _OTHERS and (sysfs.text(PCI, bus_id, "device") or "").startswith(_OTHERS[vendor][1]):
            others += [_OTHERS[vendor][0]] * (not (sysfs.text(PCI, bus_id, "class") or "").startswith(_BRIDGES))
    if instincts and not any(sysfs.link_name(PCI, bus_id, "driver") == "nvidia" for bus_id in nvidia):
        return Accelerators("amd", list(instincts), 0, others)
    return Accelerators("nvidia", nvidia, switches, [*instincts.values(), *others])
