"""RDMA adapters from sysfs."""

from __future__ import annotations

import re
from typing import Iterator

from ..records.rdma import Adapter, Port
from . import sysfs

_ROOT = "/sys/class/infiniband"


def read() -> Iterator[list[Adapter]]:
    yield [_adapter(name) for name in sysfs.names(_ROOT)]


def _adapter(name: str) -> Adapter:
    folder = f"{_ROOT}/{name}"
    return Adapter(
        name=name,
        ports=[_port(f"{folder}/ports/{number}", int(number)) for number in sysfs.names(folder, "ports")],
        driver=sysfs.link_name(folder, "device/driver"),
        firmware=sysfs.text(folder, "fw_ver") or None,
    )


def _port(folder: str, number: int) -> Port:
    rate = re.match(r"\d+(\.\d+)?", sysfs.text(folder, "rate") or "")
    return Port(
        number=number,
        state=_state(sysfs.text(folder, "state")),
        physical_state=_state(sysfs.text(folder, "phys_state")),
        gigabits=float(rate[0]) if rate else None,
        link_layer=sysfs.text(folder, "link_layer"),
    )


def _state(text: str | None) -> str | None:
    """`4: ACTIVE` is ACTIVE."""
    return text and text.rpartition(" ")[2]
