"""The devices that a vendor's runtime would give a process."""

from dataclasses import dataclass

from preflight.agent.records.gpu import Gpu
from preflight.models.defect import Defect


@dataclass(frozen=True)
class Device:
    gpu: Gpu
    uuid: str | None  # a MIG instance's own, else the GPU's
    partition: int = 0

    @property
    def bus_id(self) -> str | None:
        """As the runtime tells it. A partition has its own, and a MIG instance hasn't."""
        return f"{self.gpu.bus_id[:-1]}{self.partition}" if self.partition and self.gpu.bus_id else self.gpu.bus_id


@dataclass(frozen=True)
class Visibility:
    devices: tuple[Device, ...]  # by the runtime's index
    ignored: str | None = None  # the first entry that names no GPU; it and all after it are silently dropped
    repeated: str | None = None  # an entry whose repetition hides every GPU
    guessed: bool = False  # which GPU an index means
    variable: str = "CUDA_VISIBLE_DEVICES"  # the one that has cut the list short, or else the last that applies
    counts_within: str | None = None  # another, among whose GPUs that one counts
    cure: str | None = None  # if there is a better one than to correct `variable`
    obstacle: Defect | None = None  # why the job can't start, whichever devices are named
