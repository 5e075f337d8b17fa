"""One round of the all-reduce, as a node sees it."""

from __future__ import annotations

from dataclasses import field
from typing import Literal

from .gpu import VendorName
from .wire import Record, Trouble

# In order. A rank is `waiting` once it has reached the store, until every other has. NCCL starts up in the `first
# collective`, which ends with a kernel `launched`. Once every rank's is, the `first result` needs only data to move.
Stage = Literal[
    "import", "cuda", "rendezvous", "waiting", "init", "first collective", "launched", "first result", "comparing",
    "collectives", "bandwidth", "done",
]  # fmt: skip


class ImportTorch(Record):
    pass


class Torch(Record):
    error: str | None = None
    version: str | None = None
    cuda: str | None = None  # the release of CUDA or ROCm that it was built for
    backends: list[str] = field(default_factory=list)
    libnccl: list[str] = field(default_factory=list)  # left loaded by a failed import: a preloaded one, and torch's
    vendor: VendorName = "nvidia"  # for whose GPUs, if for any


class OpenStore(Record):
    """Start the store where a round's ranks meet. The answer is its port."""

    round: int
    seconds: float


class RunRanks(Record):
    round: int
    backend: str
    store_ip: str
    store_port: int
    world_size: int
    first_rank: int
    local_ranks: list[int]
    patience: dict[Stage, float]  # seconds for each step of a stage
    sizes: list[int]  # of the timed all-reduces, in bytes
    collectives: bool = True  # the others, besides all-reduce
    gloo_interface: str | None = None
    switch: str | None = None  # a key of SWITCHES


# What NCCL's maintainers ask people to turn off, one at a time, with the path that each avoids. Narrowest first.
SWITCHES = {
    "NCCL_MNNVL_ENABLE=0": "NVLink between nodes",
    "NCCL_NVLS_ENABLE=0": "NVLink SHARP",
    "NCCL_NET_GDR_LEVEL=LOC": "GPUDirect RDMA",
    "NCCL_P2P_DISABLE=1": "peer-to-peer access between GPUs",
    "NCCL_CUMEM_HOST_ENABLE=0": "CUDA's sharing of host memory",
    "NCCL_SHM_DISABLE=1": "shared memory",
    "NCCL_NET=Socket": "the RDMA network",
    "NCCL_IB_DISABLE=1": "InfiniBand or RoCE",  # only in older reports: a network plugin need not heed it
}


class EndRound(Record):
    round: int


class Timing(Record):
    size: int
    seconds: float


class Rank(Record):
    rank: int
    local_rank: int
    stage: Stage = "import"
    operation: str | None = None  # the collective that is under way
    trouble: Trouble | None = None
    wrong: str | None = None  # how a collective's result differed from the right one
    collectives: list[str] = field(default_factory=list)  # those that gave the right result
    timings: list[Timing] = field(default_factory=list)
    work_seconds: float | None = None  # a matrix product, which involves no other rank
    work_correct: bool | None = None
    network: str | None = None  # the one NCCL says it uses
    warnings: list[str] = field(default_factory=list)  # NCCL's first
    output: list[str] = field(default_factory=list)  # the last lines of a rank that crashed
    gpu_uuid: str | None = None  # as CUDA spells it, without "GPU-" or "MIG-"; older torch doesn't tell
    seconds: dict[Stage, float] = field(default_factory=dict)  # the longest step of each stage that it got through
