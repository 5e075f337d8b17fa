"""The products of a burn-in. Every result is compared: with a known answer, or with the first of its kind."""

from __future__ import annotations

import ctypes
import hashlib
import time
from typing import Any, Callable

import torch

from ..ranks.exact import bits_of, known_product, mistake_in
from ..records.burn import BurnDevice, Digests, Tally
from .device import Processor

_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "tf32": torch.float32,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
_KNOWN_REPEATS = 3  # of each answer, which costs more than the product


class Repetition:
    """The same work on the same random numbers must give the same bits, here and on every device like this one."""

    def __init__(self, name: str, work: Callable[..., Any], operands: list[Any], state: BurnDevice) -> None:
        self._work, self._operands = work, operands
        first = work(*operands)
        self._first, self._runs = _words(first), 0
        self._wrong = torch.zeros((), dtype=torch.int64, device=first.device)
        self._tally = state.repeated.setdefault(name, Tally())
        state.digests.setdefault(name, Digests(_digest(*operands), _digest(first)))

    def run(self) -> None:
        """Counts on the device, so that a GPU never waits for us."""
        self._wrong += (_words(self._work(*self._operands)) != self._first).any()
        self._runs += 1

    def count(self) -> None:
        self._tally.runs += self._runs
        self._tally.wrong += int(self._wrong)
        self._runs = 0
        self._wrong.zero_()


def _words(tensor: Any) -> Any:
    """Wide ones are compared fastest."""
    return bits_of(tensor).view(torch.int64)


def _digest(*tensors: Any) -> str:
    """On the host, since the device's own arithmetic is in question."""
    digest = hashlib.sha256()
    for tensor in tensors:
        copy = tensor.cpu().contiguous()
        digest.update((ctypes.c_char * (copy.numel() * copy.element_size())).from_address(copy.data_ptr()))
    return digest.hexdigest()[:12]


def _softmax_and_norm(values: Any) -> Any:
    return torch.softmax(torch.nn.functional.layer_norm(values, values.shape[1:]), dim=1)


class Arithmetic:
    def __init__(self, device: Processor, state: BurnDevice) -> None:
        self._device, self._state = device, state
        self._chance = torch.Generator(device.place).manual_seed(0)
        self._seed = int(state.seconds * 1000)
        self._types = list(filter(self._is_supported, device.types))
        state.timed_type = self._types[0]
        self._work = {name: self._product(name) for name in self._types}
        values = self._random(device.side, device.side, torch.float32)
        self._work["softmax"] = Repetition("softmax", _softmax_and_norm, [values], state)

    def sustain(self, until: float) -> float:
        """The timed type's rate, in TFLOP/s."""
        state, (side, depth) = self._state, self._device.timed_shape
        started, work = time.monotonic(), self._work[state.timed_type]
        self._choose(state.timed_type)
        seconds, products = self._device.seconds_each(work.run, until)
        work.count()
        operations = 2 * side * side * depth
        state.timed_operations += operations * products
        state.timed_seconds += time.monotonic() - started
        return operations / seconds / 1e12

    def try_every_type(self, until: float) -> None:
        for done, (name, work) in enumerate(self._work.items()):
            turn_ends = time.monotonic() + (until - time.monotonic()) / (len(self._work) - done)
            self._choose(name)
            if name in self._types:
                self._try_known_answer(name)
            work.run()
            work.count()  # which waits for it: a batch of fp64 takes some GPUs many seconds
            while time.monotonic() < turn_ends:
                work.run()
                work.count()

    def _try_known_answer(self, name: str) -> None:
        """On new numbers each time, since a fault may show only with some."""
        self._seed += 1
        left, right, answer = known_product(self._device.side, _DTYPES[name], self._device.place, self._seed)
        for _ in range(_KNOWN_REPEATS):
            self._state.known.setdefault(name, Tally()).note(mistake_in(torch.mm(left, right), answer))

    def _product(self, name: str) -> Repetition:
        device = self._device
        side, depth = device.timed_shape if name == self._state.timed_type else (device.side, device.side)
        operands = [self._random(side, depth, _DTYPES[name]), self._random(depth, side, _DTYPES[name])]
        self._choose(name)
        return Repetition(name, torch.mm, operands, self._state)

    def _random(self, rows: int, columns: int, dtype: Any) -> Any:
        """Normally distributed, since plain numbers draw less power."""
        drawn = torch.float64 if dtype == torch.float64 else torch.float32
        return torch.randn(rows, columns, dtype=drawn, device=self._device.place, generator=self._chance).to(dtype)

    def _choose(self, name: str) -> None:
        if "tf32" in self._types:
            torch.backends.cuda.matmul.allow_tf32 = name == "tf32"

    def _is_supported(self, name: str) -> bool:
        """Before 2.2, torch multiplies no float16 on CPUs."""
        ones = torch.ones(8, 8, dtype=_DTYPES[name], device=self._device.place)
        try:
            torch.mm(ones, ones)
        except RuntimeError as error:
            if "not implemented" not in str(error):
                raise
            return False
        return True
