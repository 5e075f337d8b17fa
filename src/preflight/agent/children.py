"""Child processes that can be abandoned.

NVML, verbs, NCCL and a dead mount can all block for ever, so they run in forks that report over a pipe. A child
inherits no descriptor: one that can't be killed must not hold the channel to the coordinator open.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import gc
import os
import signal
import sys
import time
from typing import Callable, Generic, Iterable, NoReturn, TypeVar

from .records.wire import MAX_LINE_BYTES, Trouble, decode, encode

T = TypeVar("T")

RECORDS_FD = 3
FATAL_SIGNALS = (signal.SIGALRM, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_KEPT_OUTPUT_BYTES = 1 << 20  # of the start, and as much of the end
_REAP_SECONDS = 3.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

_unreaped: set[int] = set()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """So that `end_all` can wait for grandchildren too."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(by: int = signal.SIGTERM) -> None:
    _prctl(_PR_SET_PDEATHSIG, by)


def _kill(pid: int) -> None:
    for send in (os.killpg, os.kill):  # a very young child has no group yet
        with contextlib.suppress(OSError):
            send(pid, signal.SIGKILL)


def end_all() -> None:
    for pid in _unreaped:
        _kill(pid)
    deadline = time.monotonic() + _REAP_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.002)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


def write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


def line_reader(fd: int) -> asyncio.StreamReader:
    """Lines from `fd`, which stays blocking: the same socket may be our standard output."""
    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader(limit=MAX_LINE_BYTES)

    def readable() -> None:
        try:
            data = os.read(fd, 1 << 16)
        except OSError:
            data = b""
        if data:
            reader.feed_data(data)
        else:
            loop.remove_reader(fd)
            os.close(fd)
            reader.feed_eof()

    loop.add_reader(fd, readable)
    return reader


class Child(Generic[T]):
    """Runs `work` in a fork. Each value that it yields replaces the last, so a hang loses only what came after."""

    def __init__(self, work: Callable[[], Iterable[T]], stdin: int | None = None) -> None:
        self.latest: T | None = None
        self.trouble: Trouble | None = None
        self._output = bytearray()
        self._status: int | None = None
        records, records_end = os.pipe()
        output, output_end = os.pipe()
        parent = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            _live_and_exit(work, parent, stdin, output_end, records_end)
        _unreaped.add(self.pid)
        os.close(records_end)
        os.close(output_end)
        self.records = line_reader(records)
        self._collecting = asyncio.ensure_future(self._collect(line_reader(output)))

    @property
    def output(self) -> list[str]:
        return [line for line in self._output.decode(errors="replace").splitlines() if line.strip()]

    async def advance(self, seconds: float) -> bool:
        """Wait for the next value. False when there will be none; `trouble` then says if the work is unfinished."""
        try:
            line = await asyncio.wait_for(self.records.readline(), seconds)
        except asyncio.TimeoutError:
            self.trouble = Trouble("hung", f"no answer in {seconds:.0f} s")
            return False
        if not line.endswith(b"\n"):
            self.trouble = Trouble("crashed", await self.cause_of_death())
            return False
        kind, value = decode(line)
        if kind == "value":
            self.latest = value
        elif kind == "error":
            self.trouble = Trouble("error", value)
        return bool(kind == "value")

    async def cause_of_death(self) -> str:
        await self._reap()
        await asyncio.wait([self._collecting], timeout=0.2)
        if self._status is None:
            return "closed its output"
        if os.WIFSIGNALED(self._status):
            number = os.WTERMSIG(self._status)
            return f"killed by signal {number} ({signal.strsignal(number)})"
        return f"exited with status {os.WEXITSTATUS(self._status)}"

    async def end(self) -> None:
        if self.pid in _unreaped:
            _kill(self.pid)
            await self._reap()
            await asyncio.wait([self._collecting], timeout=0.2)

    async def _reap(self) -> None:
        deadline = time.monotonic() + _REAP_SECONDS
        pause = 0.001
        while self.pid in _unreaped and time.monotonic() < deadline:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                _unreaped.discard(pid)
                self._status = status
            else:
                await asyncio.sleep(pause)
                pause = min(pause * 2, 0.05)

    async def _collect(self, reader: asyncio.StreamReader) -> None:
        while data := await reader.read(1 << 16):
            self._output += data
            del self._output[_KEPT_OUTPUT_BYTES:-_KEPT_OUTPUT_BYTES]


async def observe(work: Callable[[], Iterable[T]], seconds: float) -> Child[T]:
    """Run `work` to its end, or until it has yielded nothing for `seconds`."""
    child = Child(work)
    try:
        while await child.advance(seconds):
            pass
    finally:
        await child.end()
    return child


def _live_and_exit(
    work: Callable[[], Iterable[object]], parent: int, stdin: int | None, output: int, records: int
) -> NoReturn:
    try:
        gc.freeze()  # collecting the parent's sockets would close descriptors that are ours by then
        _unreaped.clear()
        for number in FATAL_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.setpgid(0, 0)
        die_with_parent(signal.SIGKILL)
        if os.getppid() == parent:
            _keep_only(os.open(os.devnull, os.O_RDONLY) if stdin is None else stdin, output, output, records)
            try:
                for value in work():
                    write_all(RECORDS_FD, encode(["value", value]))
                write_all(RECORDS_FD, encode(["end", None]))
            except Exception as error:
                write_all(RECORDS_FD, encode(["error", describe(error)]))
    finally:
        os._exit(0)


def _keep_only(*descriptors: int) -> None:
    """Make these 0, 1, 2 and 3, and close the rest."""
    for target, source in enumerate(descriptors):
        os.dup2(source, target)
    os.set_inheritable(RECORDS_FD, False)
    os.closerange(len(descriptors), max(map(int, os.listdir("/dev/fd"))) + 1)
