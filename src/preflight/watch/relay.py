"""Carries a job's output to the user, and keeps its start and its end. It needs the standard library alone.

It is a process of its own, so that the job's output still has a reader if the supervisor is busy or killed. It also
shares the job's process group and blocks the signals that are passed on, so it can tell which the job got anyway.

Run as `relay.py CONTROL FROM:TO...`, with descriptors.
"""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections import deque
from multiprocessing.connection import Connection

HEAD_BYTES, TAIL_BYTES = 1 << 20, 32 << 20
_CHUNK_BYTES = 1 << 16
_DRAIN_BYTES = 1 << 20  # more than a pipe holds, so what follows was written after the question


class Kept:
    def __init__(self) -> None:
        self._head, self._tail, self._dropped_lines = bytearray(), deque([bytearray()]), 0

    def add(self, data: bytes) -> None:
        if len(self._head) < HEAD_BYTES:
            self._head += data
            return
        self._tail[-1] += data
        if len(self._tail[-1]) >= _CHUNK_BYTES:
            self._tail.append(bytearray())
        while sum(map(len, self._tail)) > TAIL_BYTES:
            self._dropped_lines += self._tail.popleft().count(b"\n")

    def parts(self) -> tuple[bytes, int, bytes]:
        return bytes(self._head), self._dropped_lines, b"".join(self._tail)


class Carrier(threading.Thread):
    def __init__(self, source: int, sink: int, kept: Kept, lock: threading.Lock) -> None:
        super().__init__()
        self._source, self._sink, self._kept, self._lock = source, sink, kept, lock
        self._is_writing, self._carried, self._last = False, 0, time.monotonic()
        self.reader_left = False

    def run(self) -> None:
        with contextlib.suppress(OSError):  # a terminal that nobody has open any more
            while self._carry():
                pass
        os.close(self._source)  # so that the job meets a closed pipe, as it would have

    def _carry(self) -> bool:
        _wait_for(self._source, select.POLLIN)
        self._is_writing = True
        data = os.read(self._source, _CHUNK_BYTES)
        with self._lock:
            self._kept.add(data)
        self._write(data)
        self._carried, self._last, self._is_writing = self._carried + len(data), time.monotonic(), False
        return bool(data) and not self.reader_left

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._sink, data) :]
            except BlockingIOError:
                _wait_for(self._sink, select.POLLOUT)
            except OSError as error:  # a full disk costs the log, and not the job
                self.reader_left = isinstance(error, BrokenPipeError)
                return

    def drain(self) -> None:
        enough = self._carried + _DRAIN_BYTES
        while self.is_alive() and self._carried < enough:
            if not _wait_for(self._source, select.POLLIN, 0) and not self._is_writing:
                return
            time.sleep(0.002)

    def silence(self) -> float | None:
        """None while the user holds the output up, as with Ctrl-S, and so may be holding the job up."""
        seconds, carried = time.monotonic() - self._last, self._carried
        if self._is_writing and self.is_alive():
            time.sleep(0.2)
            return None if self._carried == carried else 0
        return seconds


def _wait_for(descriptor: int, event: int, milliseconds: int | None = None) -> bool:
    waiting = select.poll()
    waiting.register(descriptor, event)
    return bool(waiting.poll(milliseconds))


def main(control: str, *pairs: str) -> None:
    kept, lock = Kept(), threading.Lock()
    streams = [Carrier(int(source), int(sink), kept, lock) for source, _, sink in (p.partition(":") for p in pairs)]
    for stream in streams:
        stream.start()

    def output() -> tuple[bytes, int, bytes]:
        with lock:
            return kept.parts()

    def drain() -> bool:
        for stream in streams:
            stream.drain()
        return any(stream.reader_left for stream in streams)

    answers = {
        "silence": lambda: [stream.silence() for stream in streams],
        "signal": lambda number: bool(signal.sigtimedwait([number], 0.1)),  # Slurm signals one process after another
        "drain": drain,
        "output": output,
    }
    with contextlib.suppress(EOFError, OSError), Connection(int(control)) as supervisor:
        while True:
            question, *arguments = supervisor.recv()
            supervisor.send(answers[question](*arguments))  # type: ignore[operator]


if __name__ == "__main__":
    main(*sys.argv[1:])
