"""All that differs between loading a GPU and loading a CPU. ROCm's torch calls its GPUs "cuda" too."""

from __future__ import annotations

import hashlib
import os
import time
from typing import Any, Callable

from .. import cgroup
from ..probes import sysfs

# With these the libraries choose other kernels, which may round otherwise.
_LIBRARY_VARIABLES = (
    *("CUBLAS", "NVIDIA_TF32", "TORCH_BLAS", "TORCH_ALLOW_TF32", "ROCBLAS", "HIPBLASLT"),
    *("MKL_", "ONEDNN_", "DNNL_", "OPENBLAS_", "ATEN_CPU"),
)


class Processor:
    place: Any  # as torch names it
    model: str
    features: object  # that two of one model may differ in
    memory_bytes: int
    cpu: int | None = None
    types: list[str]  # the first is timed, and makes the heat
    timed_shape: tuple[int, int]  # a product's side, and the length of each of its sums
    side: int  # of the other products
    block_bytes: int  # that are patterned or copied at a time
    copied_blocks: int  # enough to overflow the caches
    batch: int  # how many operations are timed together
    quantile: float  # of the batches' times, the one that counts

    def finish(self) -> None:
        """Wait for what has been started."""

    def room(self) -> int:
        """How many more bytes may be taken."""
        raise NotImplementedError

    @property
    def build(self) -> str:
        import torch

        variables = sorted(item for item in os.environ.items() if item[0].startswith(_LIBRARY_VARIABLES))
        return hashlib.sha256(repr((str(torch.__version__), self.features, variables)).encode()).hexdigest()[:12]

    def seconds_each(self, operation: Callable[[], object], until: float) -> tuple[float, int]:
        """Repeats it until then. Gives the time that one takes, and how many there were."""
        times: list[float] = []
        self.finish()
        while not times or time.monotonic() < until:
            started = time.perf_counter()
            for _ in range(self.batch):
                operation()
            self.finish()
            times.append((time.perf_counter() - started) / self.batch)
        return sorted(times)[int(len(times) * self.quantile)], len(times) * self.batch


class CpuCore(Processor):
    """Other processes take turns with ours. So each timed operation is far shorter than a turn, and the quick ones
    count: those that nothing interrupted. A core that is slow is slow in those too."""

    timed_shape, side, block_bytes, copied_blocks, batch, quantile = (128, 1024), 128, 2 << 20, 16, 1, 0.1

    def __init__(self, index: int, processes: int) -> None:
        import torch

        cpus = sorted(os.sched_getaffinity(0))
        if processes == len(cpus) and index < processes:
            self.cpu = cpus[index]
            os.sched_setaffinity(0, [self.cpu])
        torch.set_num_threads(1)  # the number of threads changes the order of sums
        info = {name.strip(): value for name, value in sysfs.fields("/proc/cpuinfo").items()}
        self.place, self.types = torch.device("cpu"), ["fp32", "fp64", "bf16", "fp16"]
        self.model = info.get("model name") or f"{os.uname().machine} {info.get('CPU part', 'CPU')}"
        self.features = info.get("flags") or info.get("Features"), info.get("cache size"), processes
        self.memory_bytes = min(filter(None, (_host_bytes("MemTotal"), cgroup.memory_limit())))

    def room(self) -> int:
        """Asked afresh for each block, since the node's other processes are growing too."""
        return _host_room() - self.memory_bytes // 4


class GpuCard(Processor):
    copied_blocks, batch, quantile = 2, 8, 0.5

    def __init__(self, index: int) -> None:
        import torch

        is_rocm = bool(getattr(torch.version, "hip", None))
        if is_rocm:  # or rocBLAS sums with atomics, and tuning picks kernels by the clock
            os.environ["PYTORCH_TUNABLEOP_ENABLED"] = "0"
            torch.use_deterministic_algorithms(True, warn_only=True)
        torch.cuda.set_device(index)
        matmul = torch.backends.cuda.matmul
        matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False
        card = torch.cuda.get_device_properties(index)
        self.place, self.model, self.memory_bytes = torch.device("cuda", index), card.name, card.total_memory
        self.features, self._shares_the_hosts = card.multi_processor_count, bool(getattr(card, "is_integrated", False))
        self.types = ["bf16", "fp16", "fp32", "fp64"] if card.major >= 8 else ["fp16", "fp32", "fp64"]
        self.types += ["tf32"] if card.major >= 8 and not is_rocm else []
        side = 8192
        while 192 * side**2 > self.memory_bytes:  # so that the operands leave most of a small card to the patterns
            side //= 2
        self.timed_shape, self.side, self.block_bytes = (side, side), side // 2, 4 * side**2

    def finish(self) -> None:
        import torch

        torch.cuda.synchronize(self.place)

    def room(self) -> int:
        import torch

        if self._shares_the_hosts:
            return _host_room() - self.memory_bytes // 4
        return int(torch.cuda.mem_get_info(self.place)[0]) - max(self.memory_bytes // 20, 8 * self.block_bytes)


def _host_bytes(name: str) -> int:
    return int(sysfs.fields("/proc/meminfo")[name].split()[0]) << 10


def _host_room() -> int:
    return min([_host_bytes("MemAvailable"), *cgroup.memory_left()])
