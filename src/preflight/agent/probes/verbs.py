"""What NCCL does first with an RDMA adapter: list it, open it, register memory."""

from __future__ import annotations

import contextlib
import errno
import mmap
from typing import Iterator

from ..records.rdma import CallError, Register, Registration, Verbs
from . import probe
from .libibverbs import Library, VerbsError, address_of


@probe("verbs", after=["adapters"], when=lambda survey: survey.adapters)
def list_devices() -> Iterator[Verbs]:
    try:
        library = Library()
        devices = library.devices()
    except OSError as error:
        yield Verbs(library_error=str(error))
    except VerbsError as error:
        yield Verbs(list_error=error.record)
    else:
        opened = {name: _try_open(library, device) for name, device in devices.items()}
        yield Verbs(
            devices=opened,
            dma_buf=[name for name in devices if not opened[name] and _takes_dma_buf(library, devices[name])],
        )


def _takes_dma_buf(library: Library, device: int) -> bool:
    """NCCL's own test: an adapter that supports it gets as far as objecting to the descriptor."""
    try:
        if library.has("ibv_reg_dmabuf_mr"):
            domain = library.call("ibv_alloc_pd", library.call("ibv_open_device", device))
            library.call("ibv_reg_dmabuf_mr", domain, 0, 0, 0, -1, 0)
    except VerbsError as error:
        return error.record.errno not in (errno.EOPNOTSUPP, errno.EPROTONOSUPPORT)
    return False


def _try_open(library: Library, device: int) -> CallError | None:
    try:
        library.call("ibv_close_device", library.call("ibv_open_device", device))
    except VerbsError as error:
        return error.record
    return None


def register(request: Register) -> Iterator[list[Registration]]:
    """One adapter at a time, because the kernel adds up a process's registrations."""
    library = Library()
    devices = library.devices()
    buffer = mmap.mmap(-1, request.size, flags=mmap.MAP_PRIVATE)
    done = []
    for name in request.devices:
        done.append(Registration(name, request.size, _try_register(library, devices[name], buffer, request)))
        yield done


def _try_register(library: Library, device: int, buffer: mmap.mmap, request: Register) -> CallError | None:
    address = address_of(buffer)
    try:
        with contextlib.ExitStack() as release:
            context = library.call("ibv_open_device", device)
            release.callback(library.call, "ibv_close_device", context)
            domain = library.call("ibv_alloc_pd", context)
            release.callback(library.call, "ibv_dealloc_pd", domain)
            region = library.register(domain, address, request.size, request.access, request.relaxed_ordering)
            library.call("ibv_dereg_mr", region)
    except VerbsError as error:
        return error.record
    return None
