"""The arithmetic of a round, the same on CPUs and GPUs.

Values are small whole numbers, so that float32 sums are exact in any order and results are compared for equality.
"""

from __future__ import annotations

import re
import time
from typing import Any, Callable, Iterator

from ..records.ranks import Timing
from .exact import known_product, mistake_in

_ELEMENTS = 1 << 16
_ELEMENTS_PER_PEER = 16
_ALL_TO_ALL_MAX_RANKS = 512  # it connects every pair of ranks, which a large job may never do
_TIMING_SECONDS = 0.05
_LONGEST_SECONDS = 4.0
_UNSUPPORTED = re.compile(r"not support|unsupported|not implemented", re.IGNORECASE)


class WrongResult(Exception):
    pass


def _finish(device: Any) -> None:
    import torch

    if device.type == "cuda":
        torch.cuda.synchronize(device)


def matrix_product(device: Any) -> tuple[float, bool]:
    """Its median time, and whether every bit came out right."""
    import torch

    size = 4096 if device.type == "cuda" else 512
    left, right, answer = known_product(size, torch.float32, device)
    times, correct = [], True
    for _ in range(6):
        _finish(device)
        started = time.perf_counter()
        product = torch.mm(left, right)
        _finish(device)
        times.append(time.perf_counter() - started)
        correct = correct and not mistake_in(product, answer)
    warm = sorted(times[1:])
    return warm[len(warm) // 2], correct


def _value(rank: int) -> int:
    return rank % 127 + 1


class Workload:
    def __init__(self, rank: int, world_size: int, device: Any) -> None:
        import torch
        import torch.distributed

        self._torch, self._dist = torch, torch.distributed
        self._rank, self._world_size, self._device = rank, world_size, device
        self._mine = _value(rank)
        self._total = sum(map(_value, range(world_size)))

    def start_all_reduce(self) -> Callable[[], None]:
        """Gives what checks its result. On a GPU it returns once the kernel is launched."""
        data = self._pattern(_ELEMENTS) * self._mine
        self._dist.all_reduce(data)
        return lambda: _compare(data, self._pattern(_ELEMENTS) * self._total)

    def other_collectives(self) -> dict[str, Callable[[], None]]:
        collectives = {
            "broadcast": self._broadcast,
            "all-gather": self._all_gather,
            "reduce-scatter": self._reduce_scatter,
        }
        if self._world_size <= _ALL_TO_ALL_MAX_RANKS:
            collectives["all-to-all"] = self._all_to_all
        return collectives

    def attempt(self, collective: Callable[[], None]) -> bool:
        """False if this backend doesn't have it, as older Gloo lacks reduce-scatter."""
        try:
            collective()
        except RuntimeError as error:
            if self._device.type == "cpu" and _UNSUPPORTED.search(str(error)):
                return False
            raise
        return True

    def timed_all_reduces(self, sizes: list[int]) -> Iterator[Timing]:
        """Stop before a size that would not fit in memory, or would take long enough to look like a hang."""
        room = self._torch.cuda.mem_get_info(self._device)[0] // 3 if self._device.type == "cuda" else float("inf")
        room = -self.largest(-room)
        seconds_per_byte = 0.0
        for size in sizes:
            if size > room or (size > 1 << 16 and size * seconds_per_byte > _LONGEST_SECONDS):
                return
            data = self._torch.ones(size // 4, device=self._device)
            warm_up = self.largest(self._time(data, repeats=1))
            _compare(self._torch.stack([data.min(), data.max()]), self._full(2, self._world_size))
            repeats = max(1, min(20, int(_TIMING_SECONDS / warm_up)))
            seconds = self.largest(self._time(data.zero_(), repeats))
            seconds_per_byte = seconds / size
            del data
            if self._device.type == "cuda":
                self._torch.cuda.empty_cache()
            yield Timing(size, seconds)

    def exact_all_reduce(self, size: int) -> tuple[float, str | None]:
        """Its time, and what was wrong with it. The sums are as large as stays exact, so they use every bit."""
        pattern = (self._torch.arange(size // 4, device=self._device) % (2**24 // self._total) + 1).float()
        data = pattern * self._mine
        return self._time(data, repeats=1), mistake_in(data, pattern * self._total)

    def _time(self, data: Any, repeats: int) -> float:
        _finish(self._device)
        started = time.perf_counter()
        for _ in range(repeats):
            self._dist.all_reduce(data)
        _finish(self._device)
        return (time.perf_counter() - started) / repeats

    def largest(self, value: float) -> float:
        """Ranks must agree on anything that decides which collective comes next."""
        data = self._full(1, value)
        self._dist.all_reduce(data, op=self._dist.ReduceOp.MAX)
        return float(data.item())

    def _broadcast(self) -> None:
        data = self._pattern(_ELEMENTS) * self._mine
        self._dist.broadcast(data, src=0)
        _compare(data, self._pattern(_ELEMENTS) * _value(0))

    def _all_gather(self) -> None:
        parts = self._full(self._world_size * _ELEMENTS_PER_PEER, 0)
        self._dist.all_gather(list(parts.chunk(self._world_size)), self._full(_ELEMENTS_PER_PEER, self._rank))
        _compare(parts, self._rank_numbers())

    def _reduce_scatter(self) -> None:
        part = self._full(_ELEMENTS_PER_PEER, 0)
        self._dist.reduce_scatter(part, list((self._rank_numbers() % 3 + self._mine).chunk(self._world_size)))
        _compare(part, self._full(_ELEMENTS_PER_PEER, self._rank % 3 * self._world_size + self._total))

    def _all_to_all(self) -> None:
        received = self._full(self._world_size * _ELEMENTS_PER_PEER, 0)
        self._dist.all_to_all_single(received, self._rank_numbers() + self._rank * self._world_size)
        _compare(received, self._rank_numbers() * self._world_size + self._rank)

    def _full(self, elements: int, value: float) -> Any:
        return self._torch.full((elements,), float(value), device=self._device)

    def _pattern(self, elements: int) -> Any:
        return (self._torch.arange(elements, device=self._device) % 3 + 1).float()

    def _rank_numbers(self) -> Any:
        return self._torch.arange(self._world_size, device=self._device).repeat_interleave(_ELEMENTS_PER_PEER).float()


def _compare(result: Any, expected: Any) -> None:
    wrong = (result != expected).nonzero()
    if len(wrong):
        first = int(wrong[0])
        raise WrongResult(f"{result[first].item():g} instead of {expected[first].item():g}")
