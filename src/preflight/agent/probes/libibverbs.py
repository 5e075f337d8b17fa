"""libibverbs through ctypes."""

from __future__ import annotations

import ctypes
import errno
import os
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint8, c_uint64, c_void_p
from typing import Any

from ..records.rdma import CallError
from ..records.wire import printable

RELAXED_ORDERING = 1 << 20  # of a region's access flags

# Result, then arguments. Undeclared, ctypes would cut pointers to 32 bits.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ibv_get_device_list": (ctypes.POINTER(c_void_p), ctypes.POINTER(c_int)),
    "ibv_get_device_name": (c_char_p, c_void_p),
    "ibv_open_device": (c_void_p, c_void_p),
    "ibv_close_device": (c_int, c_void_p),
    "ibv_alloc_pd": (c_void_p, c_void_p),
    "ibv_dealloc_pd": (c_int, c_void_p),
    "ibv_reg_mr": (c_void_p, c_void_p, c_void_p, c_size_t, c_int),
    "ibv_reg_mr_iova2": (c_void_p, c_void_p, c_void_p, c_size_t, c_uint64, c_uint),
    "ibv_dereg_mr": (c_int, c_void_p),
    "ibv_reg_dmabuf_mr": (c_void_p, c_void_p, c_uint64, c_size_t, c_uint64, c_int, c_int),
    "ibv_query_port": (c_int, c_void_p, c_uint8, c_void_p),
    "ibv_query_gid": (c_int, c_void_p, c_uint8, c_int, c_void_p),
    "ibv_create_cq": (c_void_p, c_void_p, c_int, c_void_p, c_void_p, c_int),
    "ibv_create_qp": (c_void_p, c_void_p, c_void_p),
    "ibv_modify_qp": (c_int, c_void_p, c_void_p, c_int),
}


class VerbsError(Exception):
    def __init__(self, call: str, number: int) -> None:
        super().__init__(f"{call}: {os.strerror(number)}")
        self.record = CallError(call, number, errno.errorcode.get(number, str(number)), os.strerror(number))


class Library:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libibverbs.so.1", use_errno=True)
        for name in filter(self.has, _SIGNATURES):
            function = getattr(self._library, name)
            function.restype, *function.argtypes = _SIGNATURES[name]

    def has(self, name: str) -> bool:
        return hasattr(self._library, name)

    def call(self, name: str, *arguments: object) -> Any:
        """Raise VerbsError for a null pointer or a non-zero status."""
        function = getattr(self._library, name)
        ctypes.set_errno(0)
        result = function(*arguments)
        if function.restype is c_int:
            if result:
                raise VerbsError(name, result if result > 0 else ctypes.get_errno())
        elif not result:
            raise VerbsError(name, ctypes.get_errno())
        return result

    def register(self, domain: int, address: int, size: int, access: int, relaxed_ordering: bool) -> Any:
        """The header's macro takes relaxed ordering to another function, which old libraries lack."""
        if relaxed_ordering and self.has("ibv_reg_mr_iova2"):
            return self.call("ibv_reg_mr_iova2", domain, address, size, address, access | RELAXED_ORDERING)
        return self.call("ibv_reg_mr", domain, address, size, access)

    def devices(self) -> dict[str, int]:
        count = c_int()
        listed = self.call("ibv_get_device_list", ctypes.byref(count))
        return {
            printable(os.fsdecode(self.call("ibv_get_device_name", device))): device for device in listed[: count.value]
        }


def address_of(buffer: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
