"""RDMA adapters from sysfs."""

from __future__ import annotations

import os
import re
from typing import Iterator

from ..records.rdma import Adapter, Gid, Port
from . import probe, sysfs

_ROOT = "/sys/class/infiniband"
# Faults of the link itself. Retries and discards rise on healthy, busy fabrics.
_ERROR_COUNTERS = (
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/local_link_integrity_errors",
    "hw_counters/link_downed",
)


@probe("adapters")
def read() -> Iterator[list[Adapter]]:
    yield [_adapter(name) for name in sysfs.names(_ROOT)]


def _adapter(name: str) -> Adapter:
    folder = f"{_ROOT}/{name}"
    return Adapter(
        name=name,
        ports=[_port(f"{folder}/ports/{number}", int(number)) for number in sysfs.names(folder, "ports")],
        driver=sysfs.link_name(folder, "device/driver"),
        firmware=sysfs.text(folder, "fw_ver") or None,
        model=sysfs.text(folder, "board_id"),
        pci_path=sysfs.pci_path(folder, "device"),
        physical_function=sysfs.link_name(folder, "device/physfn"),
        guid=sysfs.text(folder, "node_guid"),
        pcie_gigabits=_pcie_gigabits(f"{folder}/device"),
    )


def _pcie_gigabits(device: str) -> float | None:
    speed = re.match(r"\d+(\.\d+)?", sysfs.text(device, "current_link_speed") or "")  # 32.0 GT/s PCIe
    lanes = sysfs.integer(device, "current_link_width")
    return float(speed[0]) * lanes if speed and lanes else None


def _port(folder: str, number: int) -> Port:
    rate = re.match(r"\d+(\.\d+)?", sysfs.text(folder, "rate") or "")
    port = Port(
        number=number,
        state=_state(sysfs.text(folder, "state")),
        physical_state=_state(sysfs.text(folder, "phys_state")),
        gigabits=float(rate[0]) if rate else None,
        link_layer=sysfs.text(folder, "link_layer"),
    )
    if port.state == "ACTIVE":
        indices = sorted(map(int, sysfs.names(folder, "gids")))
        # NCCL looks only at the first two of an InfiniBand port.
        port.gids = list(
            filter(None, (_gid(folder, index) for index in indices[: 2 if port.link_layer == "InfiniBand" else None]))
        )
    return port


def _gid(folder: str, index: int) -> Gid | None:
    value = sysfs.text(folder, f"gids/{index}") or ""
    if not value.strip("0:"):
        return None
    kind = sysfs.text(folder, f"gid_attrs/types/{index}")
    return Gid(
        index,
        value,
        int(kind[-1]) if kind and kind[-1] in "12" else None,
        sysfs.text(folder, f"gid_attrs/ndevs/{index}"),
    )


@probe("counters", after=["adapters"], when=lambda survey: survey.adapters)
def read_counters() -> Iterator[dict[str, dict[str, int]]]:
    """Only a few, and none after one that can't be read: on a restricted function every try fills the kernel log."""
    found: dict[str, dict[str, int]] = {}
    for name in sysfs.names(_ROOT):
        for number in sysfs.names(_ROOT, name, "ports"):
            folder = f"{_ROOT}/{name}/ports/{number}"
            if _state(sysfs.text(folder, "state")) != "ACTIVE":
                continue
            for counter in (file for file in _ERROR_COUNTERS if os.path.exists(f"{folder}/{file}")):
                if (value := sysfs.integer(folder, counter)) is None:
                    break
                found.setdefault(f"{name}:{number}", {})[os.path.basename(counter)] = value
    yield found


def _state(text: str | None) -> str | None:
    """`4: ACTIVE` is ACTIVE."""
    return text and text.rpartition(" ")[2]
