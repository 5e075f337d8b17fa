"""The children that hold queue pairs open from one request to the next."""

from __future__ import annotations

import asyncio
from typing import Any, Callable, Mapping, NoReturn

from ..records.rdma import (
    ConnectQueues,
    ConnectStreams,
    ExerciseQueues,
    OpenedStreams,
    OpenQueues,
    OpenStreams,
    SendStreams,
    Stream,
    StreamPort,
    StreamRate,
)
from ..serving import Handler, serve_parent
from ..worker import Lose, Worker

_SECONDS = 60


class QueueHolder:
    def __init__(self, lose: Lose) -> None:
        self._lose = lose
        self._worker: Worker | None = None

    async def open(self, request: OpenQueues) -> object:
        if self._worker:
            await self._worker.end()
            self._worker = None
        if request.queues:
            self._worker = Worker("the process that holds queue pairs", _hold, self._lose, may_crash=True)
        return await self.ask(request)

    async def ask(self, request: object) -> object:
        return await self._worker.ask(request, _SECONDS) if self._worker else []


class StreamHolder:
    """Each port has a process of its own, since threads would take turns at posting."""

    def __init__(self, lose: Lose) -> None:
        self._lose = lose
        self._workers: dict[str, Worker] = {}

    async def open(self, request: OpenStreams) -> object:
        if not request.ports:
            ending, self._workers = self._workers, {}
            await asyncio.gather(*(worker.end() for worker in ending.values()))
        for port in request.ports.keys() - self._workers.keys():
            self._workers[port] = Worker(f"the process that writes on {port}", _stream, self._lose, may_crash=True)
        return await self._ask(request.ports, lambda error: OpenedStreams([], error=error))

    async def connect(self, request: ConnectStreams) -> object:
        return await self._ask(request.ports, lambda error: None)  # sending will tell

    async def send(self, request: SendStreams) -> object:
        rates = {}
        for ports in [request.ports] if request.at_once else [dict([each]) for each in request.ports.items()]:
            rates.update(await self._ask(ports, lambda error: StreamRate(lower_bound=True, error=error)))
        return rates

    async def _ask(self, requests: Mapping[str, object], failed: Callable[[str], object]) -> dict[str, object]:
        async def one(port: str) -> object:
            try:
                return await self._workers[port].ask(requests[port], _SECONDS)
            except RuntimeError as error:
                return failed(str(error))

        return dict(zip(requests, await asyncio.gather(*map(one, requests))))


def _hold() -> NoReturn:
    from .queue_pairs import QueuePairs

    pairs = QueuePairs()
    _serve({OpenQueues: pairs.open, ConnectQueues: pairs.connect, ExerciseQueues: pairs.exercise})


def _stream() -> NoReturn:
    from .streams import Streams

    streams = Streams()
    _serve({StreamPort: streams.open, ConnectQueues: streams.connect, Stream: streams.send})


def _serve(calls: Mapping[type, Callable[[Any], object]]) -> NoReturn:
    def in_thread(call: Callable[[Any], object]) -> Handler:  # so that the heartbeat goes on while an adapter is slow
        return lambda request: asyncio.get_running_loop().run_in_executor(None, call, request)

    serve_parent({kind: in_thread(call) for kind, call in calls.items()})
