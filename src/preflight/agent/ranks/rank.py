"""What a forked rank does. It yields its state before every step that might never return."""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import time
from datetime import timedelta
from typing import Any, Iterator

from ..children import describe
from ..records.ranks import SWITCHES, Rank, RunRanks, Stage
from ..records.wire import Trouble, printable
from .workload import Workload, WrongResult, matrix_product

TORCH_TIMEOUT = timedelta(hours=1)  # ours come first, and unlike torch's they can't be overrun
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}  # or Gloo's barrier would start CUDA
# With these on, a call returns only with its result, and a hung transfer would look like a slow start-up.
_NO_BLOCKING = {"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT", "CUDA_LAUNCH_BLOCKING"}


def host_store() -> Iterator[int]:
    import torch.distributed as dist

    store = dist.TCPStore("localhost", 0, is_master=True, timeout=TORCH_TIMEOUT, wait_for_workers=False)
    yield store.port
    stay()


def run(plan: RunRanks, state: Rank) -> Iterator[Rank]:
    _flush_each_line()
    since, longest = time.monotonic(), 0.0
    try:
        for stage in _steps(plan, state):
            since, longest = time.monotonic(), max(longest, time.monotonic() - since)
            if stage != state.stage:
                state.seconds[state.stage], longest = round(longest, 1), 0.0
            state.stage = stage
            yield state
    except WrongResult as error:
        state.wrong = str(error)
    except Exception as error:
        state.trouble = Trouble("error", describe(error))
    yield state
    stay()


def _flush_each_line() -> None:
    """NCCL logs through C's stdout and never flushes it, so a hang or an abort would lose its last words."""
    libc = ctypes.CDLL(None)
    libc.setlinebuf(ctypes.c_void_p.in_dll(libc, "stdout"))


def stay() -> None:
    while True:
        signal.pause()


def _steps(plan: RunRanks, state: Rank) -> Iterator[Stage]:
    import torch
    import torch.distributed as dist

    os.environ.update(_environment(plan, state))
    device = torch.device("cpu")
    if plan.backend == "nccl":
        for name in _NO_BLOCKING:
            os.environ.pop(name, None)
        yield "cuda"
        state.gpu_uuid = str(getattr(torch.cuda.get_device_properties(state.local_rank), "uuid", "")) or None
        yield "cuda"  # so that a GPU which hangs from here on is known by it
        torch.cuda.set_device(state.local_rank)
        device = torch.device("cuda", state.local_rank)
    state.work_seconds, state.work_correct = matrix_product(device)

    yield "rendezvous"
    store = dist.TCPStore(plan.store_ip, plan.store_port, is_master=False, timeout=TORCH_TIMEOUT)
    yield "waiting"
    _meet(store, "arrived", plan.world_size)
    yield "init"
    dist.init_process_group(
        plan.backend, store=store, rank=state.rank, world_size=plan.world_size, timeout=TORCH_TIMEOUT
    )

    workload = Workload(state.rank, plan.world_size, device)
    state.operation = "all-reduce"
    yield "first collective"
    verify = workload.start_all_reduce()
    if plan.backend == "nccl":
        yield "launched"
        _meet(store, "launched", plan.world_size)
        yield "first result"
        torch.cuda.synchronize(device)
        yield "comparing"  # which loads kernels, and that may be slow
    verify()
    for state.operation, collective in workload.other_collectives().items() if plan.collectives else ():
        yield "collectives"
        if workload.attempt(collective):
            state.collectives.append(state.operation)
    state.operation = "all-reduce"
    yield "bandwidth"
    for timing in workload.timed_all_reduces(plan.sizes):
        state.timings.append(timing)
        yield "bandwidth"
    state.operation = None
    yield "done"


def _environment(plan: RunRanks, state: Rank) -> dict[str, str]:
    env = {"RANK": str(state.rank), "LOCAL_RANK": str(state.local_rank), "WORLD_SIZE": str(plan.world_size)}
    if plan.backend == "nccl":
        env.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE="")
    else:
        env.update(NO_GPUS)
    if plan.gloo_interface:
        env["GLOO_SOCKET_IFNAME"] = interface_named(plan.gloo_interface)
    if plan.switch and plan.switch in SWITCHES:
        name, _, value = plan.switch.partition("=")
        env[name] = value
    return env


def interface_named(reported: str) -> str:
    """The coordinator knows only the printable form of its name."""
    return next((name for _, name in socket.if_nameindex() if printable(name) == reported), reported)


def _meet(store: Any, occasion: str, world_size: int) -> None:
    if store.add(f"preflight/{occasion}", 1) == world_size:
        store.set(f"preflight/everyone {occasion}", "yes")
    store.wait([f"preflight/everyone {occasion}"])
