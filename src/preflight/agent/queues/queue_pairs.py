"""Real RDMA traffic: write to the peer's memory, read it back and compare."""

from __future__ import annotations

import mmap
import os
import time
from ctypes import byref

from ..probes.libibverbs import Library, VerbsError, address_of
from ..records.rdma import ConnectQueues, ExerciseQueues, OpenQueues, QueueAddress, QueueSpec
from . import verbs_structs as c
from .connection import ACCESS, COMPLETION_SECONDS, RDMA_READ, RDMA_WRITE, OpenAdapter, QueuePair, connect_all, in_words

_PAYLOAD = 8192  # two packets at the largest MTU


class _Device(OpenAdapter):
    def __init__(self, library: Library, device: int, queues: int) -> None:
        super().__init__(library, device, 2 * queues)
        # Each queue has a slot that it sends from and reads back into, and one that its peer writes.
        self.memory = mmap.mmap(-1, 2 * _PAYLOAD * queues, flags=mmap.MAP_PRIVATE)
        self.address = address_of(self.memory)
        self.region = c.ibv_mr.from_address(
            library.call("ibv_reg_mr", self.domain, self.address, len(self.memory), ACCESS)
        )
        self.slots = iter(range(0, len(self.memory), 2 * _PAYLOAD))


class _Queue(QueuePair):
    device: _Device

    def __init__(self, device: _Device, spec: QueueSpec) -> None:
        self._slot = next(device.slots)
        super().__init__(device, spec, device.address + self._slot + _PAYLOAD, device.region.rkey, depth=2)

    @property
    def data(self) -> bytes:
        return self.device.memory[self._slot : self._slot + _PAYLOAD]

    def start(self, number: int, opcode: int, data: bytes) -> str | None:
        self.device.memory[self._slot : self._slot + _PAYLOAD] = data
        piece = c.ibv_sge(self.device.address + self._slot, _PAYLOAD, self.device.region.lkey)
        return self.post(self.request(number, opcode, piece))


class QueuePairs:
    def __init__(self) -> None:
        self._library = Library()
        self._devices: dict[str, _Device] = {}
        self._queues: dict[int, _Queue] = {}

    def open(self, request: OpenQueues) -> list[QueueAddress]:
        listed = self._library.devices()
        addresses = []
        for number, spec in enumerate(request.queues):
            try:
                if spec.device not in self._devices:
                    queues = sum(queue.device == spec.device for queue in request.queues)
                    self._devices[spec.device] = _Device(self._library, listed[spec.device], queues)
                self._queues[number] = _Queue(self._devices[spec.device], spec)
                addresses.append(self._queues[number].address)
            except VerbsError as error:
                addresses.append(QueueAddress(str(error)))
        return addresses

    def connect(self, request: ConnectQueues) -> list[str | None]:
        return connect_all(self._queues, request)

    def exercise(self, request: ExerciseQueues) -> list[str | None]:
        sent = {number: os.urandom(_PAYLOAD) for number in request.queues}
        errors = self._complete(RDMA_WRITE, sent)
        errors.update(self._complete(RDMA_READ, {number: bytes(_PAYLOAD) for number in sent if number not in errors}))
        return [
            errors.get(number) or (None if self._queues[number].data == data else "the data came back changed")
            for number, data in sent.items()
        ]

    def _complete(self, opcode: int, buffers: dict[int, bytes]) -> dict[int, str]:
        errors = {}
        for number, data in buffers.items():
            if error := self._queues[number].start(number, opcode, data):
                errors[number] = error
        pending = set(buffers) - set(errors)
        deadline, done = time.monotonic() + COMPLETION_SECONDS, c.ibv_wc()
        while pending and time.monotonic() < deadline:
            time.sleep(0.001)
            for device in self._devices.values():
                while device.calls.poll_cq(device.completions, 1, byref(done)) > 0:
                    if done.wr_id in pending and done.status:
                        errors[done.wr_id] = in_words(done.status)
                    pending.discard(done.wr_id)
        return {**errors, **dict.fromkeys(pending, f"no completion in {COMPLETION_SECONDS} s")}
