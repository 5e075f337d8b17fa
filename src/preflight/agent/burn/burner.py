"""What the process on one device does: each kind of work in turn, and then collectives, as a training step would."""

from __future__ import annotations

import itertools
import os
import time
from typing import Callable, Iterator

import torch.distributed as dist

from ..children import describe
from ..ranks import rank
from ..ranks.workload import Workload, WrongResult
from ..records.burn import BurnDevice, BurnGroup, BurnStage, Measure, Series, StartBurn
from ..records.wire import Trouble
from .arithmetic import Arithmetic
from .device import CpuCore, GpuCard, Processor
from .memory import Copies, patterns

# Of a cycle. The timed products get the rest.
_EVERY_TYPE, _PATTERNS, _COPIES = 0.15, 0.08, 0.02
_STEPS_OF_THE_FIRST_PATTERN = 5


def run(plan: StartBurn, state: BurnDevice, ends: float) -> Iterator[BurnDevice]:
    try:
        for stage in _stages(plan, state, ends):
            state.stage = stage
            yield state
    except Exception as error:
        state.trouble = Trouble("error", describe(error))
        yield state
    rank.stay()


def _stages(plan: StartBurn, state: BurnDevice, ends: float) -> Iterator[BurnStage]:
    def record(measure: Measure, value: float) -> None:
        state.series.setdefault(measure, Series()).add(value, plan.points)

    device: Processor
    if plan.backend == "nccl":
        device = GpuCard(state.local_rank)
    else:
        os.environ.update(rank.NO_GPUS)
        device = CpuCore(state.local_rank, len(plan.local_ranks))
    os.environ["LOCAL_RANK"] = str(state.local_rank)
    state.model, state.cpu, state.memory_bytes = device.model, device.cpu, device.memory_bytes
    state.build = state.build or device.build
    yield "starting"
    arithmetic = Arithmetic(device, state)
    copies = Copies(device, state) if plan.copies else None
    together = None
    if plan.group and state.local_rank in plan.group.local_ranks:
        yield "joining"
        together = _Collectives(plan.backend, plan.group, device, state)  # NCCL takes its memory before the patterns do
    yield "starting"
    memory = patterns(device, state) if plan.memory else iter(())
    list(itertools.islice(memory, _STEPS_OF_THE_FIRST_PATTERN))

    is_over = False
    while not is_over:
        yield "load"
        started, cycle = time.monotonic(), plan.cycle_seconds
        arithmetic.try_every_type(started + _EVERY_TYPE * cycle)
        turn_ends = time.monotonic() + _PATTERNS * cycle
        for _ in memory:
            device.finish()
            if time.monotonic() > turn_ends:
                break
        for measure, rate in copies.measure(time.monotonic() + _COPIES * cycle).items() if copies else ():
            record(measure, rate)
        # However long the rest took, so that no rate rests on a few products.
        record("arithmetic", arithmetic.sustain(max(started + cycle, time.monotonic() + cycle / 2)))
        state.seconds = round(state.seconds + time.monotonic() - started, 2)
        is_over = time.monotonic() + cycle / 2 > ends
        if together:
            yield "collectives"
            is_over = together.any_says(is_over)
            record("all-reduce", together.take_turn())
    yield "done"


class _Collectives:
    def __init__(self, backend: str, group: BurnGroup, device: Processor, state: BurnDevice) -> None:
        own, size = group.first_rank + group.local_ranks.index(state.local_rank), group.world_size
        os.environ.update(RANK=str(own), WORLD_SIZE=str(size))
        if group.gloo_interface:
            os.environ["GLOO_SOCKET_IFNAME"] = rank.interface_named(group.gloo_interface)
        store = dist.TCPStore(group.store_ip, group.store_port, is_master=False, timeout=rank.TORCH_TIMEOUT)
        dist.init_process_group(backend, store=store, rank=own, world_size=size, timeout=rank.TORCH_TIMEOUT)
        self._workload, self._state, state.world_size = Workload(own, size, device.place), state, size
        self._bytes = device.block_bytes // 4
        others = self._workload.other_collectives()
        self._others = itertools.cycle([each for each in others.items() if self._try(*each)])
        self.take_turn()

    def any_says(self, yes: bool) -> bool:
        """This also waits for the slowest rank, so that the timed all-reduce doesn't."""
        return self._workload.largest(yes) == 1

    def take_turn(self) -> float:
        """The all-reduce, whose time it gives, and one of the others."""
        seconds, mistake = self._workload.exact_all_reduce(self._bytes)
        self._state.collectives.note(mistake and f"all-reduce: {mistake}")
        self._try(*next(self._others))
        return seconds

    def _try(self, name: str, collective: Callable[[], None]) -> bool:
        """False if the backend doesn't have it."""
        try:
            if not self._workload.attempt(collective):
                return False
            self._state.collectives.note(None)
        except WrongResult as error:
            self._state.collectives.note(f"{name}: {error}")
        return True
