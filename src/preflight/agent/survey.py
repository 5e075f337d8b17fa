"""Running probes, each in a child of its own and under its own deadline."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import pkgutil
import socket
import time
from typing import Callable, Iterable, TypeVar

from . import probes
from .children import describe, observe
from .probes import PROBE_NAME_PREFIX, PROBE_SECONDS, PROBES, host, nccl, network, verbs
from .records.network import AskFullName, Resolve
from .records.node import (
    AskNccl,
    NcclLibrary,
    PathState,
    ReadClock,
    ReadPath,
    Survey,
    TakeSurvey,
    TempFolder,
    TryTempFolder,
    is_recorded,
)
from .records.rdma import Register, Registration
from .records.wire import Trouble

T = TypeVar("T")

_NCCL_SECONDS = 120  # a library of several hundred MB, often on NFS
PATH_SECONDS = 15

for _module in pkgutil.iter_modules(probes.__path__, f"{probes.__name__}."):
    importlib.import_module(_module.name)


class Surveyor:
    """Remembers what it found, for the conditions of probes in later requests."""

    def __init__(self) -> None:
        self._known = Survey()
        self._runs: dict[str, asyncio.Future[Trouble | None]] = {}

    async def take(self, request: TakeSurvey) -> Survey:
        troubles = await asyncio.gather(*map(self._start, request.probes))
        return Survey(
            env={name: value for name, value in os.environ.items() if is_recorded(name)},
            troubles={name: trouble for name, trouble in zip(request.probes, troubles) if trouble},
            **{name: getattr(self._known, name) for name in request.probes},
        )

    def _start(self, name: str) -> asyncio.Future[Trouble | None]:
        self._runs[name] = asyncio.ensure_future(self._run(name))
        return self._runs[name]

    async def _run(self, name: str) -> Trouble | None:
        probe = PROBES[name]
        await asyncio.gather(*(self._runs.get(earlier) or self._start(earlier) for earlier in probe.after))
        found = trouble = None
        try:
            if probe.when(self._known):
                child = await observe(lambda: _under_its_name(name), PROBE_SECONDS)
                found, trouble = child.latest, child.trouble
        except Exception as error:  # such as no process to be had, which must not cost the other probes their results
            trouble = Trouble("error", describe(error))
        setattr(self._known, name, found)
        return trouble


def _under_its_name(probe: str) -> Iterable[object]:
    """So that `ps`, and the next gate, can tell what a process that won't die was doing."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(PROBE_NAME_PREFIX + probe)
    return PROBES[probe].read()


async def ask_nccl(_: AskNccl) -> NcclLibrary:
    child = await observe(nccl.ask_library, _NCCL_SECONDS)
    if child.trouble and child.trouble.kind != "error" and not child.latest:  # an error means that there is none
        raise RuntimeError(child.trouble.detail)
    library = child.latest or NcclLibrary()
    library.interface, library.ip = nccl.bootstrap_address(child.output)
    return library


async def register(request: Register) -> list[Registration]:
    return await required(lambda: verbs.register(request))


async def resolve(request: Resolve) -> list[str]:
    return await required(lambda: [network.resolve(request.name)])


async def full_name(_: AskFullName) -> str:
    return await required(lambda: [socket.getfqdn()])


async def read_clock(_: ReadClock) -> float:
    return time.time()


async def read_path(request: ReadPath) -> PathState:
    return await state_of(lambda: host.read_path(request.path))


async def try_tmp(_: TryTempFolder) -> TempFolder:
    def try_out() -> Iterable[TempFolder]:
        from . import temp_folder  # only the child pays for its imports

        return temp_folder.try_out()

    child = await observe(try_out, PATH_SECONDS)
    if child.latest is None or (child.trouble and (child.trouble.kind != "hung" or child.disturbed)):
        raise RuntimeError(child.trouble.detail if child.trouble else "no answer")
    child.latest.hung = child.trouble is not None
    return child.latest


async def state_of(use_path: Callable[[], Iterable[PathState]]) -> PathState:
    child = await observe(use_path, PATH_SECONDS)
    if child.trouble:
        if child.trouble.kind != "hung" or child.disturbed:  # the probe's trouble, and not the path's
            raise RuntimeError(child.trouble.detail)
        return PathState(child.trouble.detail, hung=True)
    return child.latest or PathState()


async def required(work: Callable[[], Iterable[T]], seconds: float | None = None) -> T:
    child = await observe(work, seconds or PROBE_SECONDS)
    if child.trouble or child.latest is None:
        raise RuntimeError((child.trouble or Trouble("error", "no answer")).detail)
    return child.latest
