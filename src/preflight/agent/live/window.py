"""Asking a rank that has preflight's hook for its stack and flight recorder. That needs no ptrace."""

from __future__ import annotations

import contextlib
import json
import math
import socket
import struct
import threading
import time
from collections import Counter
from types import SimpleNamespace
from typing import Any

from ..probes import sysfs
from ..records.live import Frame, Recorder, Stack
from .spy import NoStacks, commonest
from .trail import call_of, trail_of

ADDRESS = "\0preflight-rank-{pid}"
_CREDENTIALS = struct.Struct("iII")
_SECONDS = 2
SECONDS_TO_DUMP = 10  # torch's first dump with stacks takes seconds
_PAUSE_SECONDS = 0.05
_MOST_BYTES = 256 << 20


def _connect(pid: int) -> socket.socket:
    inner_pid = sysfs.fields(f"/proc/{pid}/status").get("NSpid", str(pid)).split()[-1]
    with socket.socket(socket.AF_UNIX) as rank:
        rank.settimeout(_SECONDS)
        rank.connect(ADDRESS.format(pid=inner_pid))
        if _CREDENTIALS.unpack(rank.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[0] != pid:
            raise ConnectionError("another process has that address")
        return rank.dup()


def _ask(pid: int, word: bytes, seconds: float = _SECONDS) -> bytes:
    with _connect(pid) as rank, rank.makefile("rb") as answer:
        rank.settimeout(seconds)
        rank.sendall(word)
        return answer.read(_MOST_BYTES)


def has_window(pid: int) -> bool:
    with contextlib.suppress(OSError), _connect(pid):
        return True
    return False


class AskedStacks:
    """Samples from now until `stacks` is called."""

    def __init__(self, pid: int) -> None:
        self._pid, self._enough = pid, threading.Event()
        self._samples: list[tuple[list[list[Any]], bool]] = []
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self) -> None:
        while not self._enough.wait(_PAUSE_SECONDS):
            with contextlib.suppress(OSError, ValueError):
                self._samples.append(json.loads(_ask(self._pid, b"stack")))

    def stacks(self) -> list[Stack]:
        self._enough.set()
        counts = Counter(tuple(map(tuple, frames)) for frames, _ in self._samples[:])
        if not counts:
            raise NoStacks("the rank does not answer: it is stopped, or holds the GIL in a library")
        return commonest(counts, lambda sample: [Frame(*frame) for frame in sample])

    @property
    def holds_gil(self) -> bool:
        return sum(held for _, held in self._samples) > 0.9 * len(self._samples)


def ask_recorder(pid: int, watched_seconds: float) -> Recorder | None:
    with contextlib.suppress(OSError, ValueError, AttributeError, IndexError):  # no answer, or another format
        entries = [SimpleNamespace(**entry) for entry in json.loads(_ask(pid, b"calls"))]
        entries.sort(key=lambda entry: entry.time_created_ns)
        calls = [call_of(each, each.record_id + 1, sum(map(math.prod, each.input_sizes))) for each in entries]
        now = time.time()
        made = sum(call.created > now - watched_seconds for call in calls)
        idle = round(max(0.0, now - calls[-1].created), 1)
        return Recorder(made, idle, entries[-1].timeout_ms / 1000, trail_of(calls))
    return None


def save_dump(pid: int, folder: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        rank, _, dump = _ask(pid, b"dump", SECONDS_TO_DUMP).partition(b"\n")
        with open(f"{folder}/trace_{int(rank)}", "xb") as file:
            file.write(dump)
        return True
    return False
