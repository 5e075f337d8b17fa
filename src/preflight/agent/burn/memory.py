"""Patterns in a device's memory, and copies within it and over its bus."""

from __future__ import annotations

import itertools
import time
from typing import Any, Iterator

import torch

from ..ranks.exact import mistake_in
from ..records.burn import BurnDevice, Measure
from .device import Processor

_GROWTH = 4
_SCRAMBLER = 0x2545F4914F6CDD1D  # odd, so that no two addresses give one word
_ALTERNATE_BITS = 0x5555555555555555


def _pattern(number: int, block: int, device: Processor) -> Any:
    """Scrambled addresses, plain ones, zeros and alternate bits, in turn. The first are new each time."""
    words = device.block_bytes // 8
    addresses = torch.arange(block * words, (block + 1) * words, dtype=torch.int64, device=device.place)
    factor, offset = ((_SCRAMBLER + 2 * number, number), (1, 0), (0, 0), (0, _ALTERNATE_BITS))[number % 4]
    return addresses.mul_(factor).add_(offset)


def patterns(device: Processor, state: BurnDevice) -> Iterator[None]:
    """Yields after each block. All are written before any is read, so that they are read from memory and no cache.

    The memory is taken in growing steps, so that a short run has finished with some of it.
    """
    blocks: list[Any] = []

    def expected(block: int) -> Any:
        pattern = _pattern(number, block, device)
        return pattern.bitwise_not_() if inverted else pattern

    for number in itertools.count():  # noqa: B007
        wanted = max(1, _GROWTH * len(blocks))
        while len(blocks) < wanted and (not blocks or device.room() > device.block_bytes):
            blocks.append(torch.zeros(device.block_bytes // 8, dtype=torch.int64, device=device.place))
            yield
        for inverted in (False, True):
            for index, block in enumerate(blocks):
                block.copy_(expected(index))
                yield
            for index, block in enumerate(blocks):
                mistake = mistake_in(block, expected(index))
                state.memory.note(mistake and f"in block {index}, {mistake}")
                if inverted:
                    state.patterned_bytes = max(state.patterned_bytes, (index + 1) * device.block_bytes)
                yield


class Copies:
    def __init__(self, device: Processor, state: BurnDevice) -> None:
        self._device, self._state = device, state
        sources = [_pattern(0, block, device) for block in range(device.copied_blocks)]
        self._pairs = [(source, torch.zeros_like(source)) for source in sources]
        self._turns = itertools.cycle(self._pairs)
        self._pinned = sources[0].cpu().pin_memory() if device.place.type == "cuda" else None

    def measure(self, until: float) -> dict[Measure, float]:
        """In GB/s. A copy within memory both reads and writes each byte."""
        device, pinned, gigabytes = self._device, self._pinned, self._device.block_bytes / 1e9
        source, target = next(self._turns)
        target.zero_().copy_(source)
        self._state.copies.note(mistake_in(target, source))
        if pinned is None:
            return {"memory": 2 * gigabytes / device.seconds_each(self._copy_next, until)[0]}
        third = (until - time.monotonic()) / 3
        within, _ = device.seconds_each(self._copy_next, until - 2 * third)
        down, _ = device.seconds_each(lambda: pinned.copy_(source, non_blocking=True), until - third)
        target.zero_()
        up, _ = device.seconds_each(lambda: target.copy_(pinned, non_blocking=True), until)
        mistake = mistake_in(target, source)
        self._state.copies.note(mistake and f"to the host and back, {mistake}")
        return {"memory": 2 * gigabytes / within, "to host": gigabytes / down, "to device": gigabytes / up}

    def _copy_next(self) -> None:
        source, target = next(self._turns)
        target.copy_(source)
