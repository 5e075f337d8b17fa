"""What NCCL asks CUDA before it lets an adapter reach a GPU's memory. The driver starts, but makes no context."""

from __future__ import annotations

import ctypes
import os
from typing import Iterator

from ..records.node import Survey
from ..records.rdma import GpuDirect
from . import probe

_GPU_DIRECT_RDMA_SUPPORTED, _DMA_BUF_SUPPORTED = 116, 124  # of CUdevice_attribute


def _is_nvidias(survey: Survey) -> bool:
    return survey.gpu_bus is None or survey.gpu_bus.vendor == "nvidia"


@probe("gpudirect", after=["gpu_bus"], when=_is_nvidias)
def ask_cuda() -> Iterator[GpuDirect]:
    # cuInit takes its time over each GPU that it can see.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    cuda, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if status := cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0):
        raise RuntimeError(f"CUDA error {status}")

    def attribute(number: int) -> bool | None:
        value = ctypes.c_int()
        return None if cuda.cuDeviceGetAttribute(ctypes.byref(value), number, device) else bool(value.value)

    yield GpuDirect(attribute(_GPU_DIRECT_RDMA_SUPPORTED), attribute(_DMA_BUF_SUPPORTED))
