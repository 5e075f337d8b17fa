"""Running probes, each in a child of its own and under its own deadline."""

from __future__ import annotations

import asyncio
import os
from typing import Callable, Iterable, TypeVar

from .children import observe
from .probes import context, gpu_bus, host, nccl, network, nvml, rdma, verbs
from .records.network import Resolve
from .records.node import AskNccl, NcclLibrary, Survey, TakeSurvey, is_recorded
from .records.rdma import Register, Registration
from .records.wire import Trouble

T = TypeVar("T")

# Without persistence mode NVML takes seconds per GPU, and a resolver tries each dead server for 10 s.
_PROBE_SECONDS = 30
_NCCL_SECONDS = 120  # a library of several hundred MB, often on NFS

# By the field of Survey that each fills.
_PROBES: dict[str, Callable[[], Iterable[object]]] = {
    "context": context.read,
    "nccl_files": nccl.read_files,
    "network": network.read,
    "own_name": network.resolve_own_name,
    "host": host.read,
    "gpu_bus": gpu_bus.read,
    "nvml": nvml.read,
    "adapters": rdma.read,
    "verbs": verbs.list_devices,
}


async def take(request: TakeSurvey) -> Survey:
    survey = Survey(env={name: value for name, value in os.environ.items() if is_recorded(name)})

    async def run(name: str) -> None:
        child = await observe(_PROBES[name], _PROBE_SECONDS)
        setattr(survey, name, child.latest)
        if child.trouble:
            survey.troubles[name] = child.trouble

    await asyncio.gather(*map(run, request.probes))
    return survey


async def ask_nccl(_: AskNccl) -> NcclLibrary:
    child = await observe(nccl.ask_library, _NCCL_SECONDS)
    library = child.latest or NcclLibrary()
    library.interface, library.ip = nccl.bootstrap_address(child.output)
    return library


async def register(request: Register) -> list[Registration]:
    return await _required(lambda: verbs.register(request))


async def resolve(request: Resolve) -> list[str]:
    return await _required(lambda: [network.resolve(request.name)])


async def _required(work: Callable[[], Iterable[T]]) -> T:
    child = await observe(work, _PROBE_SECONDS)
    if child.trouble or child.latest is None:
        raise RuntimeError((child.trouble or Trouble("error", "no answer")).detail)
    return child.latest
