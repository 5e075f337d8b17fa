"""Talking to one node's agent, and noticing when it dies or freezes."""

import asyncio
import itertools
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from preflight.agent.records.wire import FROZEN_AFTER_BEATS, HEARTBEAT, HEARTBEAT_SECONDS, Record, Trouble, encode
from preflight.facts import Failure, NodeFacts
from preflight.transport.channel import Channel, NodeError
from preflight.transport.waiting import within

T = TypeVar("T")

_BEATS_PER_OURS = 10
_REQUEST_SECONDS = 1800  # a backstop: the agent has a shorter deadline for everything that it does
_FAREWELL_SECONDS = 5
_MAX_LINES_PER_BEAT = 10_000


class NoAnswer(Exception):
    """The agent is gone, or could not do what was asked."""


class _Reply(msgspec.Struct):
    id: int | None = None  # a heartbeat has none
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None
    lost: Failure | None = None  # the agent's last line


@dataclass
class Traffic:
    """Shared by a run's sessions: how much has come from other machines."""

    lines: int = 0


class Session:
    def __init__(self, channel: Channel, facts: NodeFacts, traffic: Traffic) -> None:
        self.facts, self._channel, self._traffic = facts, channel, traffic
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[_Reply]] = {}
        self._lines_this_beat = 0
        self._tasks = [asyncio.ensure_future(self._listen()), asyncio.ensure_future(self._beat())]

    async def ask(self, request: Record, answer: type[T]) -> T:
        if self.facts.failure:
            raise NoAnswer(self.facts.failure.detail)
        number = next(self._numbers)
        waiting = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._channel.send(encode({"id": number, "request": request}))
        try:
            reply = await within(waiting, _REQUEST_SECONDS)
            if reply.error is not None:
                raise NoAnswer(reply.error)
            return msgspec.json.decode(reply.result, type=answer)
        except asyncio.TimeoutError:
            raise NoAnswer(f"no answer in {_REQUEST_SECONDS} s") from None
        except msgspec.DecodeError as error:
            self._lose(NodeError("garbage", str(error)))
            raise NoAnswer(str(error)) from None
        finally:
            del self._waiting[number]

    async def try_ask(self, request: Record, answer: type[T]) -> T | None:
        try:
            return await self.ask(request, answer)
        except NoAnswer:
            return None

    async def observe(self, probe: str, request: Record, answer: type[T]) -> T | None:
        """Why there is no answer is noted under `probe`, for the checks that need it."""
        try:
            return await self.ask(request, answer)
        except NoAnswer as error:
            self.facts.troubles[probe] = Trouble("error", str(error))
            return None

    async def close(self) -> None:
        """The agent ends its children before it exits, so once it has, nothing of ours runs on the node."""
        for task in self._tasks:
            task.cancel()
        self._channel.end_input()
        if not self.facts.failure:
            await self._channel.wait(_FAREWELL_SECONDS)

    async def _listen(self) -> None:
        try:
            while (line := await self._channel.output.readline()).endswith(b"\n"):
                self._lines_this_beat += 1
                self._traffic.lines += not self.facts.is_coordinator
                reply = msgspec.json.decode(line, type=_Reply)
                if reply.lost:
                    self._lose(NodeError.of(reply.lost))
                    return
                waiting = None if reply.id is None else self._waiting.get(reply.id)
                if waiting and not waiting.done():
                    waiting.set_result(reply)
                if self._lines_this_beat > _MAX_LINES_PER_BEAT:
                    raise ValueError("it answers without end")
        except ValueError as error:  # not JSON, or a line past the limit
            self._lose(NodeError("garbage", str(error)))
        else:
            self._lose(await self._channel.why_it_ended())

    async def _beat(self) -> None:
        # Beats are counted, not seconds, so that a pause of our own is not held against the node.
        silence: list[int] = []  # for each beat of it, the traffic so far
        for beat in itertools.count():
            if beat % _BEATS_PER_OURS == 0:
                self._channel.send(HEARTBEAT)
            await asyncio.sleep(HEARTBEAT_SECONDS)
            silence = [] if self._lines_this_beat else [*silence, self._traffic.lines]
            self._lines_this_beat = 0
            if len(silence) >= FROZEN_AFTER_BEATS:
                error = NodeError("frozen", f"no heartbeat for {len(silence) * HEARTBEAT_SECONDS:.0f} s")
                error.failure.others_silent = 2 * len(set(silence)) < len(silence)
                self._lose(error)
                return

    def _lose(self, error: NodeError) -> None:
        self.facts.failure = self.facts.failure or error.failure
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_result(_Reply(error=error.failure.detail))
        for task in self._tasks:
            task.cancel()
        self._channel.end_input()
        self._channel.abort()
