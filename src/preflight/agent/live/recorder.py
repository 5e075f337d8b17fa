"""Reading torch's flight recorder from a rank's memory, since a job that wasn't prepared can't be asked for it.

The layout is that of torch 2.13 on a 64-bit machine. Another is noticed by what must hold in this one, and left unread.
"""

from __future__ import annotations

import math
import mmap
import os
import re
import struct
import time
from typing import Iterator

from ..probes import sysfs
from ..records.live import Call, Recorder
from .trail import trail_of

_POINTERS = {
    "libtorch_cpu.so": b"_ZZN4c10d14FlightRecorderIN3c105EventEE3getEvE8instance",
    "libtorch_cuda.so": b"_ZZN4c10d14FlightRecorderIN3c104cuda9CUDAEventEE3getEvE8instance",
    "libtorch_hip.so": b"_ZZN4c10d14FlightRecorderIN3c104cuda9CUDAEventEE3getEvE8instance",
}
_HEAD = struct.Struct("<48x QQ 8x QQQ")  # the entries' start and end, how many fit, the next one's place, the count
_ENTRY = struct.Struct(
    "<Q 48x 32s"  # its number, and its group's name
    "QQ 8x 32s"  # the collective's and the pair's sequence numbers, and the operation
    "32x qq ?"  # when it was made, its time-out, whether it is point-to-point
    "47x QI 132x QI"  # how many dimensions each input has, and their sizes
    "108x ? 7x"  # whether it has been retired
)
_SHORT_STRING = 15  # libstdc++ keeps one within its own 32 bytes
_OPERATION = re.compile(r"[a-z]{4}:([\w <>-]{1,60})")
_MOST_ENTRIES = 1 << 16
_MOST_DIMENSIONS = 4096
_SYMBOL_TABLE, _SYMBOL_BYTES = 2, 24


class RankMemory:
    """Opening it needs the right to trace the rank, but doesn't."""

    def __init__(self, pid: int) -> None:
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        self._pointers = list(_pointers(pid))

    def count(self) -> int | None:
        """Of the calls so far."""
        heads = list(self._heads())
        return sum(head[-1] for head in heads) if heads else None

    def recorder(self, earlier_count: int) -> Recorder | None:
        try:
            # A job with two backends has a recorder for each.
            read = [entry for head in self._heads() for entry in self._entries(*head)]
            read.sort(key=lambda entry: entry[0].created)
            if not read:
                return None
            trail = trail_of([call for call, _ in read])
            entries = {id(call): entry for call, entry in read}
            for call in trail.recent:
                call.elements = self._elements(*entries[id(call)][8:12])
        except (OSError, OverflowError, ValueError, struct.error):
            return None
        last = entries[id(trail.recent[-1])]
        idle = max(0.0, time.time() - read[-1][0].created)
        return Recorder((self.count() or 0) - earlier_count, round(idle, 1), last[6] / 1000, trail)

    def _read(self, address: int, size: int) -> bytes:
        return os.pread(self._memory, size, address)

    def _heads(self) -> Iterator[tuple[int, int, int, int]]:
        for pointer in self._pointers:
            try:
                (address,) = struct.unpack("<Q", self._read(pointer, 8))
                start, end, capacity, _, count = _HEAD.unpack(self._read(address, _HEAD.size))
            except (OSError, OverflowError, struct.error):  # not made yet, or the rank has gone
                continue
            held, rest = divmod(end - start, _ENTRY.size)
            if count and not rest and abs(held - min(count, capacity)) <= 1:  # it may be adding one just now
                yield start, held, capacity, count

    def _entries(self, start: int, held: int, capacity: int, count: int) -> Iterator[tuple[Call, tuple[int, ...]]]:
        for number in range(max(0, count - min(held, _MOST_ENTRIES)), count):
            entry = _ENTRY.unpack(self._read(start + number % capacity * _ENTRY.size, _ENTRY.size))
            own_number, group, sequence, pair_sequence, name, created, _, is_pair, *_, retired = entry
            if own_number != number:
                continue  # overwritten meanwhile
            if not (operation := _OPERATION.fullmatch(self._text(name))):
                raise ValueError("another layout")
            pair = pair_sequence if is_pair else None
            yield Call(self._text(group), sequence, operation[1], 0, created / 1e9, retired, pair, number + 1), entry

    def _text(self, string: bytes) -> str:
        address, length = struct.unpack_from("<QQ", string)
        content = string[16 : 16 + length] if length <= _SHORT_STRING else self._read(address, min(length, 200))
        return content.decode(errors="replace")

    def _elements(self, dimensions_at: int, inputs: int, sizes_at: int, sizes: int) -> int:
        def numbers(address: int, count: int) -> tuple[int, ...]:
            return struct.unpack(f"<{count}q", self._read(address, 8 * count))

        if max(inputs, sizes) > _MOST_DIMENSIONS:
            return 0
        left = iter(numbers(sizes_at, sizes))
        return sum(math.prod(size for _, size in zip(range(n), left)) for n in numbers(dimensions_at, inputs))


def _pointers(pid: int) -> Iterator[int]:
    maps = sysfs.text(f"/proc/{pid}/maps") or ""
    for library, symbol in _POINTERS.items():
        if mapped := re.search(rf"^([0-9a-f]+)-.*? (/.*/{re.escape(library)})$", maps, re.MULTILINE):
            try:
                offset = _symbol_offset(f"/proc/{pid}/root{mapped[2]}", symbol)
            except (OSError, ValueError, struct.error):
                continue
            if offset:
                yield int(mapped[1], 16) + offset


def _symbol_offset(path: str, symbol: bytes) -> int | None:
    """The symbol is local, so a stripped build lacks it. Searching is far quicker than walking a million symbols."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf:
        table, entry_bytes, count = struct.unpack_from("<40x Q 10x HH", elf)
        sections = [struct.unpack_from("<4x I 16x QQ I", elf, table + index * entry_bytes) for index in range(count)]
        for _, start, size, link in (section for section in sections if section[0] == _SYMBOL_TABLE):
            _, names, names_size, _ = sections[link]
            name = elf.find(symbol + b"\0", names, names + names_size)
            at = start - 1
            while name >= 0 and (at := elf.find(struct.pack("<I", name - names), at + 1, start + size)) >= 0:
                if (at - start) % _SYMBOL_BYTES == 0:
                    return int(struct.unpack_from("<Q", elf, at + 8)[0])
    return None
