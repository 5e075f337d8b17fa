"""Memory of a GPU that an adapter can reach, through the driver's own library. Only NVIDIA's is known."""

from __future__ import annotations

import ctypes
import os
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from ..probes.libibverbs import RELAXED_ORDERING, VerbsError
from .connection import ACCESS, OpenAdapter

_PAGE = 1 << 16  # a DMA-BUF is made of whole pages of the host, and Arm's are this large
_DMA_BUF_FD = 1  # of CUmemRangeHandleType


class NoGpuMemory(Exception):
    pass


def register(adapter: OpenAdapter, uuid: str, size: int) -> tuple[int, int]:
    """The address of `size` new bytes, and their region. The process must not have started CUDA yet."""
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoGpuMemory("libcuda.so.1 cannot be loaded") from None

    def call(name: str, *arguments: object) -> None:
        if not hasattr(cuda, name):
            raise NoGpuMemory(f"the driver has no {name}")
        if status := getattr(cuda, name)(*arguments):
            raise NoGpuMemory(f"{name} gave CUDA error {status}")

    device, context, start, descriptor = c_int(), c_void_p(), c_uint64(), c_int()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), 0)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", byref(start), c_size_t(size + _PAGE))
    address, library = start.value + -start.value % _PAGE, adapter.library
    try:
        return address, library.register(adapter.domain, address, size, ACCESS, relaxed_ordering=True)  # by peermem
    except VerbsError:
        if not library.has("ibv_reg_dmabuf_mr"):
            raise
    call(
        "cuMemGetHandleForAddressRange", byref(descriptor), c_uint64(address), c_size_t(size), _DMA_BUF_FD, c_uint64(0)
    )
    access = ACCESS | RELAXED_ORDERING
    return address, library.call("ibv_reg_dmabuf_mr", adapter.domain, 0, size, address, descriptor, access)
