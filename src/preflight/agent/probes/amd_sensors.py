"""One AMD GPU's sensors and error counters, from its folder in /sys. A reading takes a few small files.

Never read xgmi_error or pcie_bw: reading clears the first, and the second sleeps for a second.
"""

from __future__ import annotations

import errno
import re
import struct
from typing import NamedTuple

from ..records.amd import NO_SUCH_FILE
from ..records.gpu import BadPages, Gpu, Reading
from . import sysfs
from .accelerators import PCI

_EDGE, _JUNCTION, _MEMORY = 1, 2, 3
_COUNTERS = re.compile(r"aca_(\w+)|(\w+)_err_count")
_NOT_OFFERED = (errno.ENOENT, errno.EOPNOTSUPP)
# By version of gpu_metrics: the offsets of the counters of slowdowns, and of the links' states.
_METRICS = {(1, 6): (32, None), (1, 7): (40, 264), (1, 8): (40, 264)}
_METRICS_BYTES = 280
_NOT_FILLED_IN = 0xFFFFFFFF
# The bit of `Gpu.clock_reasons` for each counter: PROCHOT, the power cap, and the heat of chip, regulator and memory.
_REASONS = (0x08, 0x04, 0x20, 0x20, 0x20)


class GpuFiles:
    """A file that can't be read gives None, and the reason is noted in the GPU's record."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.folder = gpu, f"{PCI}/{(gpu.bus_id or '').lower()}"
        # The driver refuses to read the sensors of a GPU that it has put to sleep, and that is no fault.
        self.asleep = sysfs.text(self.folder, "power/runtime_status") == "suspended"

    def content(self, reading: Reading, name: str) -> bytes | None:
        try:
            with open(f"{self.folder}/{name}", "rb") as file:
                return file.read()
        except OSError as error:
            if not self.asleep:
                self.gpu.unread[reading] = NO_SUCH_FILE if error.errno in _NOT_OFFERED else f"{name}: {error.strerror}"
            return None

    def matches(self, reading: Reading, name: str, line: str) -> list[re.Match[str]] | None:
        """Of each line. A file with a line of another form is not understood."""
        if (content := self.content(reading, name)) is None:
            return None
        lines = content.decode(errors="replace").strip("\0\n ").splitlines()
        found = [re.fullmatch(line, each.strip()) for each in lines]
        if not all(found):
            self.gpu.unread[reading] = f"{name} says {lines[found.index(None)][:80]!r}"
            return None
        return list(filter(None, found))

    def number(self, reading: Reading, name: str) -> int | None:
        found = self.matches(reading, name, r"-?\d+")
        return int(found[0][0]) if found else None


class Metrics(NamedTuple):
    """Of gpu_metrics. The counters say in how many of the firmware's ticks each cause has slowed the GPU."""

    ticks: int
    slowed: tuple[int, ...]
    links: list[bool] | None


class AmdSample(NamedTuple):
    gpu: Gpu  # with only its temperatures and its counts of errors
    watts: float | None
    megahertz: float | None
    pcie_replays: int | None
    metrics: Metrics | None  # `slowdowns` compares two


def sample(bus_id: str) -> AmdSample:
    """What changes under load, cheaply enough to be read every second."""
    files = GpuFiles(Gpu(0, bus_id=bus_id, vendor="amd"))
    read_temperatures(files)
    read_errors(files)
    hwmon = _hwmon(files)

    def millions(name: str) -> float | None:
        return None if (number := sysfs.integer(files.folder, hwmon, name)) is None else number / 1e6

    watts, megahertz = millions("power1_input") or millions("power1_average"), millions("freq1_input")
    return AmdSample(files.gpu, watts, megahertz, sysfs.integer(files.folder, "pcie_replay_count"), read_metrics(files))


def _hwmon(files: GpuFiles) -> str:
    return f"hwmon/{next(iter(sysfs.names(files.folder, 'hwmon')), '')}"


def read_temperatures(files: GpuFiles) -> None:
    gpu, hwmon = files.gpu, _hwmon(files)
    chip = _JUNCTION if f"temp{_JUNCTION}_input" in sysfs.names(files.folder, hwmon) else _EDGE

    def degrees(thousandths: int | None) -> int | None:
        return thousandths // 1000 if thousandths else None

    gpu.celsius = degrees(files.number("temperature", f"{hwmon}/temp{chip}_input"))
    gpu.slowdown_celsius, gpu.memory_celsius, gpu.memory_slowdown_celsius = (
        degrees(sysfs.integer(files.folder, hwmon, name))
        for name in (f"temp{chip}_crit", f"temp{_MEMORY}_input", f"temp{_MEMORY}_crit")
    )


def read_errors(files: GpuFiles) -> None:
    """Since the driver was loaded. Without the memory's own block, or with one that is mute, zero proves nothing."""
    gpu, blocks = files.gpu, {}
    for name in filter(None, map(_COUNTERS.fullmatch, sysfs.names(files.folder, "ras"))):
        counts = {line[1]: int(line[2]) for line in files.matches("ecc", f"ras/{name[0]}", r"(\w+): (\d+)") or ()}
        if "ue" in counts:
            blocks[name[1] or name[2]] = counts
        elif not files.asleep:
            gpu.unread.setdefault("ecc", f"ras/{name[0]} has no count")
    if "umc" not in blocks and not files.asleep:
        gpu.unread.setdefault("ecc", NO_SUCH_FILE)
    gpu.ecc_blocks = [block for block, counts in blocks.items() if counts["ue"]]
    if gpu.ecc_blocks or (blocks and "ecc" not in gpu.unread):
        gpu.ecc_enabled = True
        gpu.ecc_uncorrected, gpu.ecc_corrected, gpu.ecc_deferred = (
            sum(counts.get(kind, 0) for counts in blocks.values()) for kind in ("ue", "ce", "de")
        )


def read_bad_pages(files: GpuFiles) -> None:
    if (pages := files.matches("repairs", "ras/gpu_vram_bad_pages", r"0x\w+ : 0x\w+ : ([RPF])")) is not None:
        files.gpu.bad_pages = BadPages(*(sum(page[1] == state for page in pages) for state in "RPF"))


def read_metrics(files: GpuFiles) -> Metrics | None:
    """Each version has a layout of its own, so one that we don't know gives nothing."""
    table = files.content("links", "gpu_metrics") or b""
    if len(table) < _METRICS_BYTES or (table[2], table[3]) not in _METRICS:
        return None
    counters_at, links_at = _METRICS[table[2], table[3]]
    ticks, *slowed = struct.unpack_from("<6I", table, counters_at)
    states = struct.unpack_from("<8H", table, links_at) if links_at else ()
    return Metrics(ticks, tuple(slowed), [bool(state) for state in states if state in (0, 1)] or None)


def slowdowns(before: Metrics | None, after: Metrics | None) -> int | None:
    """The reasons for which the GPU was slowed between two readings, as in `Gpu.clock_reasons`."""
    if not (before and after) or before.ticks == after.ticks or _NOT_FILLED_IN in after.slowed:
        return None
    return sum({reason for reason, first, last in zip(_REASONS, before.slowed, after.slowed) if first != last})
