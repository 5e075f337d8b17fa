"""Watching each rank for some seconds, in a child of its own: reading a stuck process's memory may never return."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from typing import Iterator

from ..children import observe
from ..probes import sysfs
from ..records.live import Activity, Watched, WatchRanks
from . import procfs
from .recorder import RankMemory
from .spy import NoStacks, Recording, find_spy, snapshots
from .window import AskedStacks, ask_recorder, has_window

_PAUSE_SECONDS = 0.02
_WINDOWS = 3
_SPARE_SECONDS = 8
_OPENING_SECONDS = 1
_MOST_WORKERS = 8
_GIL_LOOKS = 3


async def watch(folder: str, request: WatchRanks) -> Watched:
    spy = (await observe(lambda: [find_spy(folder)], _SPARE_SECONDS)).latest

    async def one(pid: int) -> Activity:
        child = await observe(lambda: _watch(pid, request.seconds, spy), request.seconds + _SPARE_SECONDS, False)
        activity = child.latest or Activity(pid)
        if child.trouble and not activity.stacks:
            activity.no_stacks_because = f"reading the rank failed: {child.trouble.detail}"
        return activity

    activities = await asyncio.gather(*map(one, request.pids))
    return Watched(list(activities), sysfs.integer("/proc/sys/kernel/yama/ptrace_scope"))


def _watch(pid: int, seconds: float, spy: str | None) -> Iterator[Activity]:
    activity = Activity(pid)
    opened = procfs.in_time(_open_memory, [pid], _OPENING_SECONDS)[0]
    activity.may_read_memory = _may_read_memory(pid)
    answers = has_window(pid)
    asked = AskedStacks(pid) if answers and not (spy and activity.may_read_memory) else None
    recording = asked or (Recording(spy, pid) if spy else None)
    family = _sample(activity, seconds)
    yield activity
    if activity.gone:
        return
    activity.recorder = opened[0].recorder(opened[1]) if opened else None
    try:
        if not recording:
            raise NoStacks("the py-spy that preflight brings does not run here, and the node has none on its PATH")
        activity.stacks = recording.stacks()
    except NoStacks as why:
        activity.no_stacks_because = str(why)
        yield activity
        return
    yield activity
    if answers and not activity.recorder and _is_safe_to_dump(activity, family):
        activity.recorder = ask_recorder(pid, activity.seconds)
    if asked:
        activity.holds_gil = asked.holds_gil
    elif spy and not (activity.recorder and activity.recorder.calls):
        _look_closer(activity, family, spy)
    yield activity


def _is_safe_to_dump(activity: Activity, family: list[procfs.Process]) -> bool:
    """NCCL's dump queries CUDA events, which would spoil the capture of a graph. A rank at one line captures none."""
    return len(activity.stacks) == 1 or not any("nccl" in procfs.backends(rank) for rank in family[:1])


def _may_read_memory(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/mem", "rb"):
        return True
    return False


def _open_memory(pid: int) -> tuple[RankMemory, int] | None:
    with contextlib.suppress(OSError):
        memory = RankMemory(pid)
        return memory, memory.count() or 0
    return None


def _sample(activity: Activity, seconds: float) -> list[procfs.Process]:
    """Fills in what /proc shows. Gives the rank and its children."""
    pid, started = activity.pid, time.monotonic()
    before = _family(pid)
    io_before = {member.pid: _io_bytes(member.pid) for member in before}
    samples = []
    while (now := procfs.process(pid)) and now.state != "Z":
        samples.append((now.state, sysfs.text(f"/proc/{pid}/wchan") or "0"))
        if len(samples) >= _WINDOWS and time.monotonic() - started >= seconds:
            break
        time.sleep(_PAUSE_SECONDS)
    else:
        activity.gone = True
        return []
    after = _family(pid)
    activity.seconds = round(time.monotonic() - started, 2)
    activity.state = Counter(state for state, _ in samples).most_common(1)[0][0]
    if functions := Counter(function for _, function in samples if function != "0"):
        activity.waits_in = functions.most_common(1)[0][0]
    if activity.waits_in or activity.state == "R":
        for window in range(_WINDOWS):
            part = samples[window * len(samples) // _WINDOWS : (window + 1) * len(samples) // _WINDOWS]
            activity.blocked.append(round(sum("futex" in function for _, function in part) / len(part), 2))
    if before and after:
        own = after[0].cpu_seconds - before[0].cpu_seconds
        activity.cpu = round(own / activity.seconds, 2)
        activity.childrens_cpu = round((_cpu_seconds(after) - _cpu_seconds(before) - own) / activity.seconds, 2)
        activity.grown_bytes = after[0].resident_bytes - before[0].resident_bytes
    if io_before.get(pid) is not None:
        io_after = {member.pid: _io_bytes(member.pid) or 0 for member in after}
        activity.io_bytes = sum(max(0, done - (io_before.get(member) or 0)) for member, done in io_after.items())
    return after


def _family(pid: int) -> list[procfs.Process]:
    """The rank first. A child with a process group of its own is another rank, as under Lightning."""
    everyone = list(procfs.processes())
    family = [process for process in everyone if process.pid == pid]
    for member in family:
        family += [child for child in everyone if child.parent == member.pid and not procfs.backends(child)]
    return family


def _cpu_seconds(family: list[procfs.Process]) -> float:
    return sum(member.cpu_seconds + member.ended_childrens_cpu_seconds for member in family)


def _io_bytes(pid: int) -> int | None:
    counters = sysfs.fields(f"/proc/{pid}/io")
    return int(counters["rchar"]) + int(counters["wchar"]) if counters else None


def _look_closer(activity: Activity, family: list[procfs.Process], spy: str) -> None:
    stack = activity.stacks[0]
    if stack.share > 0.5 and any(frame.file.endswith("utils/data/dataloader.py") for frame in stack.frames):
        workers = [member.pid for member in family if member.name == "pt_data_worker"]
        activity.worker_stacks = [frames for frames, _ in snapshots(spy, workers[:_MOST_WORKERS])]
    elif activity.state == "R" and (looks := snapshots(spy, [activity.pid] * _GIL_LOOKS)):
        activity.holds_gil = all(held for _, held in looks)
