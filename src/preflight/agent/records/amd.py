"""What AMD's kernel driver says, beyond what every vendor's GPUs have in common."""

from __future__ import annotations

from dataclasses import field
from typing import Literal

from .gpu import Gpu
from .wire import Record

# Of a device file. hidden: a device cgroup denies it. forbidden: its owner, group and mode do.
DeviceAccess = Literal["open", "absent", "hidden", "forbidden"]

NO_SUCH_FILE = "its file in /sys is missing"

# The driver numbers none of its messages, so these are our names for them.
AmdEvent = Literal[
    "lost-from-bus", "init-failed", "reset-failed", "critical-temperature", "bad-page-limit", "fatal-error",
    "uncorrectable-error", "poison-consumed", "reset", "ring-timeout", "preemption-timeout", "smu-busy",
    "thermal-throttling", "page-fault", "oversubscribed",
]  # fmt: skip


class KfdNode(Record):
    """What ROCm takes for a device: a GPU, or one partition of it."""

    bus_id: str  # of the GPU
    partition: int
    render_minor: int
    access: DeviceAccess  # to /dev/dri/renderD<minor>


class Amdgpu(Record):
    driver: str | None = None
    gpus: list[Gpu] = field(default_factory=list)  # those of which this process was given some part
    nodes: list[KfdNode] | None = None  # in ROCm's order. None if the driver shows no topology
    hidden_nodes: int = 0  # more, of which a device cgroup lets nothing be read
    kfd: DeviceAccess = "absent"
    numa_balancing: bool | None = None
    kernel: str | None = None
    unfinished: str | None = None  # what was being read when the probe stopped
