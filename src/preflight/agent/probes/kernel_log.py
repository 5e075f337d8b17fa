"""The GPU driver's errors in the kernel log."""

from __future__ import annotations

import os
import re
import time
from typing import Iterable, Iterator

from ..records.amd import AmdEvent
from ..records.gpu import KernelLog, NvmlCode, Xid
from ..records.node import Survey
from . import probe

_RECORD = re.compile(r"\d+,\d+,(\d+),[^;]*;(.*)")
_BUS = r"([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_BUS}[^)]*\): (\d+)")  # a MIG instance may follow the bus id
_SXID = re.compile(rf"SXid \(PCI:{_BUS}[^)]*\): (\d+), (?:Fatal|Non-fatal)")  # further lines only add data
_FALLEN = re.compile(rf"NVRM: .{{0,40}}?{_BUS}.*fallen off the bus")  # some drivers give it no number
_FALLEN_OFF_THE_BUS = 79
_AMDGPU = rf"amdgpu {_BUS}(\.\d): "
_AMD_EVENTS: dict[AmdEvent, str] = {
    "lost-from-bus": r"device lost from bus",
    "init-failed": r"Fatal error during GPU init",
    "reset-failed": r"GPU reset\(\d+\) failed",
    "critical-temperature": r"Critical Temperature Fault",
    "bad-page-limit": r"Saved bad pages \d+ reaches threshold|RAS records: ?\d+ exceed threshold",
    "fatal-error": r"ERREVENT_ATHUB_INTERRUPT",
    "uncorrectable-error": r"(?<!\d)[1-9]\d* (?:new )?uncorrectable hardware error",
    "poison-consumed": r"RAS poison consumption",
    "reset": r"GPU reset begin!",
    "ring-timeout": r"ring \S+ timeout(?!, but soft recovered)",
    "preemption-timeout": r"[Qq]ueue preemption time out",
    "smu-busy": r"SMU: I'm not done with your previous command",
    "thermal-throttling": r"GPU thermal throttling temperature reached",
    "page-fault": r"page fault \(src_id:",
    "oversubscribed": r"Runlist is getting oversubscribed",
}


def _gpu_in_sight(survey: Survey) -> bool:
    bus, nvml = survey.gpu_bus, survey.nvml
    has_library = nvml and not (nvml.error and nvml.error.code == NvmlCode.LIBRARY_NOT_FOUND)
    return bool(has_library or (bus and (bus.module_loaded or bus.gpus)))


@probe("kernel_log", after=["gpu_bus", "nvml"], when=_gpu_in_sight)
def read() -> Iterator[KernelLog]:
    try:
        log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        yield KernelLog(readable=False)
    else:
        lines, now = _text(log).splitlines(), time.monotonic()
        yield KernelLog(True, xids(lines, now), amdgpu_events(lines, now))


def _text(log: int) -> str:
    records = []
    while True:
        try:
            record = os.read(log, 1 << 16)
        except BrokenPipeError:
            continue  # the kernel overwrote records while we read
        except BlockingIOError:
            break
        if not record:
            break
        records.append(record)
    return b"".join(records).decode(errors="replace")


def xids(lines: Iterable[str], seconds_since_boot: float) -> list[Xid]:
    latest = {}
    for record in filter(None, map(_RECORD.match, lines)):
        text = record[2]
        if found := _XID.search(text) or _SXID.search(text):
            code = int(found[2])
        elif found := _FALLEN.search(text):
            code = _FALLEN_OFF_THE_BUS
        else:
            continue
        bus_id = f"{found[1].upper()}.0"
        age = _age(record, seconds_since_boot)
        latest[bus_id, code, "Fatal" in text] = Xid(code, bus_id, age, text[:300], switch=found.re is _SXID)
    return list(latest.values())


def amdgpu_events(lines: Iterable[str], seconds_since_boot: float) -> list[Xid]:
    """Those that name their GPU."""
    latest = {}
    for record in filter(None, (_RECORD.match(line) for line in lines if "amdgpu " in line)):
        text = record[2]
        name = next((name for name, wording in _AMD_EVENTS.items() if re.search(wording, text)), None)
        if name and (device := re.search(_AMDGPU, text)):
            bus_id = (device[1] + device[2]).upper()
            latest[bus_id, name] = Xid(0, bus_id, _age(record, seconds_since_boot), text[:300], name=name)
    return list(latest.values())


def _age(record: re.Match[str], seconds_since_boot: float) -> int:
    return round(max(0.0, seconds_since_boot - int(record[1]) / 1e6))
