"""Reading the GPUs' temperature, power, slowdowns and error counters each second.

A vendor has one function here, which gives a sampler for each of its GPUs, and a place in `_VENDORS`.
"""

from __future__ import annotations

import asyncio
import functools
import time
from typing import Callable, Iterator, NamedTuple, Tuple

from ..children import Child
from ..probes import accelerators, amd_sensors, sysfs
from ..probes.nvml import GpuHandle
from ..records.burn import ErrorCounter, Gauge, Gauges, ReadGauges, Series, Slowdown
from ..records.gpu import Gpu

_PATIENCE_SECONDS = 60


class GaugeSample(NamedTuple):
    """None is what the GPU didn't tell."""

    gauges: dict[Gauge, float | None]
    slowdowns: list[Slowdown] | None
    counters: dict[ErrorCounter, int | None]


Samplers = Iterator[Tuple[Gauges, Callable[[], GaugeSample]]]

# The general slowdown comes last, because the others set it too.
_SLOWDOWNS: dict[Slowdown, int] = {"power brake": 0x80, "heat": 0x60, "hardware": 0x08}
_SM_CLOCK, _LINK_REPLAYS, _LINK_RECOVERIES = 1, 0, 1


def _slowdowns(reasons: int | None) -> list[Slowdown] | None:
    return None if reasons is None else [name for name, bits in _SLOWDOWNS.items() if reasons & bits][:1]


def _nvidia() -> Samplers:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return
    for index in range(pynvml.nvmlDeviceGetCount()):
        device = GpuHandle(Gpu(index))
        if device.handle is not None and (bus_id := device.bus_id()):
            links = [link for link in range(pynvml.NVML_NVLINK_MAX_LINKS) if device.get("NvLinkState", link)]
            yield Gauges(bus_id, device.get("Serial")), functools.partial(_sample_nvidia, device, links)


def _sample_nvidia(device: GpuHandle, links: list[int]) -> GaugeSample:
    def of_links(counter: int) -> int | None:
        counts = [device.get("NvLinkErrorCounter", link, counter) for link in links]
        return sum(counts) if counts and None not in counts else None

    reasons, milliwatts = device.clock_reasons(), device.get("PowerUsage")
    corrected, uncorrectable = device.ecc_errors()
    return GaugeSample(
        {
            "celsius": device.get("Temperature", 0),
            "watts": milliwatts and milliwatts / 1000,
            "megahertz": device.get("ClockInfo", _SM_CLOCK),
        },
        _slowdowns(reasons),
        {
            "corrected memory errors": corrected,
            "uncorrectable memory errors": uncorrectable,
            "PCIe replays": device.get("PcieReplayCounter"),
            "link replays": of_links(_LINK_REPLAYS),
            "link recoveries": of_links(_LINK_RECOVERIES),
        },
    )


def _amd() -> Samplers:
    found = accelerators.scan()
    for bus_id in found.gpus if found.vendor == "amd" else ():
        serial = sysfs.text(accelerators.PCI, bus_id, "serial_number")
        yield Gauges(bus_id.upper(), serial), _samples_of_amd(bus_id).__next__


def _samples_of_amd(bus_id: str) -> Iterator[GaugeSample]:
    """A slowdown shows only between two readings."""
    earlier = None
    while True:
        gpu, watts, megahertz, replays, metrics = amd_sensors.sample(bus_id)
        yield GaugeSample(
            {"celsius": gpu.celsius, "watts": watts, "megahertz": megahertz},
            _slowdowns(amd_sensors.slowdowns(earlier, metrics)),
            {
                "corrected memory errors": gpu.ecc_corrected,
                "uncorrectable memory errors": gpu.ecc_uncorrected,
                "PCIe replays": replays,
            },
        )
        earlier = metrics


_VENDORS = (_nvidia, _amd)


def _watch(points: int) -> Iterator[list[Gauges]]:
    samplers = [sampler for vendor in _VENDORS for sampler in vendor()]
    started = time.monotonic()
    first: dict[tuple[str, ErrorCounter], int] = {}
    while True:
        for gpu, take in samplers:
            sample, gpu.seconds = take(), round(time.monotonic() - started, 1)
            for gauge, value in sample.gauges.items():
                if value is not None:
                    gpu.series.setdefault(gauge, Series()).add(value, points)
            gpu.hottest_celsius = max(filter(None, (gpu.hottest_celsius, sample.gauges["celsius"])), default=None)
            gpu.samples += sample.slowdowns is not None
            for slowdown in sample.slowdowns or ():
                gpu.slowdowns[slowdown] = gpu.slowdowns.get(slowdown, 0) + 1
            for counter, total in sample.counters.items():
                if total is not None:  # a reset of the GPU clears it, which undoes no error
                    rise = total - first.setdefault((gpu.bus_id, counter), total)
                    gpu.rises[counter] = max(gpu.rises.get(counter, 0), rise)
        yield [gpu for gpu, _ in samplers]
        time.sleep(1 - (time.monotonic() - started) % 1)


class GaugeReader:
    """The sampling runs in a child, until the agent ends."""

    def __init__(self) -> None:
        self._child: Child[list[Gauges]] | None = None
        self._sampled = asyncio.Event()

    async def read(self, request: ReadGauges) -> list[Gauges]:
        if self._child is None:
            self._child = Child(functools.partial(_watch, request.points))
            await self._child.advance(_PATIENCE_SECONDS)  # the counters, as they are before the load
            self._following = asyncio.ensure_future(self._follow(self._child))
        elif request.wait_for_next and not self._following.done():
            self._sampled.clear()
            await self._sampled.wait()
        if self._child.trouble:
            raise RuntimeError(self._child.trouble.detail)
        return self._child.latest or []

    async def _follow(self, child: Child[list[Gauges]]) -> None:
        while not child.trouble and await child.advance(_PATIENCE_SECONDS):
            self._sampled.set()
        self._sampled.set()
