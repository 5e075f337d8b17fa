"""How fast one port writes.

A message of 4 MiB lasts 84 µs at 400 Gb/s, and posting one from Python takes a few. So with 128 of them under way the
adapter sets the pace. Where it ran dry all the same, the rate is only a lower bound.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import time
from ctypes import byref

from ..probes import sysfs
from ..probes.libibverbs import Library, VerbsError, address_of
from ..records.rdma import ConnectQueues, OpenedStreams, QueueSpec, Stream, StreamPort, StreamRate
from . import gpu_memory
from . import verbs_structs as c
from .connection import ACCESS, COMPLETION_SECONDS, RDMA_WRITE, OpenAdapter, QueuePair, connect_all, in_words

_SMALLEST, _LARGEST = 16 << 10, 4 << 20
_FEWEST, _MOST = 4, 128  # messages under way
_COMPLETIONS = 1024  # with room for those of streams that were given up
_IDLE_SHARE = 0.02


class _StreamError(Exception):
    pass


class Streams:
    def __init__(self) -> None:
        self._outlet: _Outlet | None = None
        self._queues: dict[int, QueuePair] = {}
        self._errors: list[str | None] = []

    def open(self, request: StreamPort) -> OpenedStreams:
        outlet = self._outlet = self._outlet or _Outlet(request.spec, request.gpu)
        self._queues = {number: outlet.new_queue() for number in range(request.queues)}
        return OpenedStreams([queue.address for queue in self._queues.values()], outlet.in_gpu, outlet.why_not_in_gpu)

    def connect(self, request: ConnectQueues) -> list[str | None]:
        self._errors = connect_all(self._queues, request)
        return self._errors

    def send(self, request: Stream) -> StreamRate:
        assert self._outlet
        if refused := next(filter(None, (self._errors[number] for number in request.queues)), None):
            return StreamRate(error=refused)
        try:
            return self._outlet.measure([self._queues[number] for number in request.queues], request.seconds)
        except _StreamError as error:
            return StreamRate(error=str(error))


class _Outlet:
    """A port with its buffer. It sends from the first half, and its peers write to the second."""

    def __init__(self, spec: QueueSpec, gpu: str | None) -> None:
        self._spec, self._numbers = spec, itertools.count()
        self._cpus = _cpus_near(spec.device)
        self._move_near()  # before the buffer is touched, so that it lies on the adapter's socket
        library = Library()
        self._adapter = OpenAdapter(library, library.devices()[spec.device], _COMPLETIONS)
        self.why_not_in_gpu = self._try_gpu(gpu) if gpu else None
        self.in_gpu = bool(gpu) and not self.why_not_in_gpu
        if not self.in_gpu:
            self._memory = mmap.mmap(-1, 2 * _LARGEST, flags=mmap.MAP_PRIVATE)
            address = address_of(self._memory)
            self._use(address, library.register(self._adapter.domain, address, 2 * _LARGEST, ACCESS, True))

    def _try_gpu(self, uuid: str) -> str | None:
        """Why its memory can't be used. With ACS in the way it registers well, and only a write fails."""
        try:
            self._use(*gpu_memory.register(self._adapter, uuid, 2 * _LARGEST))
            near, far = self.new_queue(), self.new_queue()
            near.connect(far.address, ConnectQueues([]))
            far.connect(near.address, ConnectQueues([]))
            self._write([near], _SMALLEST, 1, 0)
        except (gpu_memory.NoGpuMemory, VerbsError, _StreamError) as error:
            return str(error)
        return None

    def _use(self, address: int, region: int) -> None:
        self._address, self._region = address, c.ibv_mr.from_address(region)

    def _move_near(self) -> None:
        with contextlib.suppress(OSError):  # none of them is the job's
            os.sched_setaffinity(0, self._cpus)

    def new_queue(self) -> QueuePair:
        return QueuePair(self._adapter, self._spec, self._address + _LARGEST, self._region.rkey, _MOST)

    def measure(self, queues: list[QueuePair], seconds: float) -> StreamRate:
        """Growing messages warm the path up, and show how much can be under way on it and still arrive in time."""
        self._move_near()
        size, rate = _SMALLEST, self._write(queues, _SMALLEST, len(queues), 0).bytes_per_second
        while size < _LARGEST and 4 * size * _FEWEST < rate * seconds:
            size *= 4
            rate = max(rate, self._write(queues, size, len(queues), 0).bytes_per_second)
        return self._write(queues, size, max(_FEWEST, min(_MOST, int(rate * seconds / 2 / size))), seconds)

    def _write(self, queues: list[QueuePair], size: int, depth: int, seconds: float) -> StreamRate:
        """Keep `depth` messages under way for `seconds`. The time runs from the first post."""
        piece = c.ibv_sge(self._address, size, self._region.lkey)
        work = {
            number: (queue, queue.request(number, RDMA_WRITE, piece)) for queue, number in zip(queues, self._numbers)
        }
        poll, completions, done = self._adapter.calls.poll_cq, self._adapter.completions, c.ibv_wc()
        due = list(itertools.islice(itertools.cycle(work), depth))
        posted = finished = 0
        best = StreamRate(lower_bound=True)
        idle = 0.0  # at most so long has the adapter had nothing to do
        started = busy_at = time.perf_counter()
        while True:
            for number in due:
                queue, request = work[number]
                if error := queue.post(request):
                    raise _StreamError(error)
            earlier, posted = posted or len(due), posted + len(due)
            due = []
            looked_at = time.perf_counter()
            while poll(completions, 1, byref(done)) > 0:
                if done.wr_id in work:
                    if done.status:
                        raise _StreamError(in_words(done.status))
                    due.append(done.wr_id)  # so a queue on a faster path gets more to send
            now = time.perf_counter()
            finished += len(due)
            ran_dry = finished >= earlier  # perhaps, before we posted
            unseen, elapsed, busy_at = now - busy_at, now - started, now if ran_dry else looked_at
            if due and elapsed >= seconds:
                # The moment of a completion is known only as well as we were watching, so each gives a reading.
                best.bytes_per_second = max(best.bytes_per_second, finished * size / elapsed)
                best.lower_bound &= idle + unseen > _IDLE_SHARE * elapsed
                due = []
                if finished == posted:
                    return best
            idle += unseen * ran_dry
            if elapsed > seconds + COMPLETION_SECONDS:
                raise _StreamError(f"no completion in {COMPLETION_SECONDS} s")


def _cpus_near(adapter: str) -> set[int]:
    listed = sysfs.text("/sys/class/infiniband", adapter, "device/local_cpulist") or ""  # 0-55,112-167
    spans = (span.split("-") for span in listed.split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)} & os.sched_getaffinity(0)
