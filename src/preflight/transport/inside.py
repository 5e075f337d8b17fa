"""Ranks that call in from inside a job, and the agent that one of them starts on each node."""

import asyncio
import contextlib
import hmac
import json
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec

from preflight.agent.bootstrap import MARK
from preflight.agent.records.wire import MAX_LINE_BYTES
from preflight.facts import Failure, NodeFacts
from preflight.hook import watch
from preflight.hook.seat import Seat
from preflight.hook.ticket import CONNECT_SECONDS, GREETING, signed
from preflight.job.hosts import Host
from preflight.transport.bundle import Bundle
from preflight.transport.channel import Channel, NodeError, Transport
from preflight.transport.sockets import SocketChannel
from preflight.transport.waiting import within

_START_SECONDS = 30
_DEAD_AFTER_MILLISECONDS = 10_000  # or a restarted job would meet the ranks of a node that lost its power
_MAX_WORLD_SIZE = 1 << 20

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(eq=False)
class Caller:
    seat: Seat
    writer: asyncio.StreamWriter
    came: float = field(default_factory=time.monotonic)
    released: float | None = None
    joined: bool = False  # its init_process_group has returned

    def tell(self, word: str, rest: str = "") -> None:
        if not self.writer.is_closing():
            self.writer.write(f"{word} {' '.join(rest.split())}\n".encode(errors="replace"))

    def release(self) -> None:
        self.released = self.released or time.monotonic()
        self.tell(watch.GO)


class Door:
    """Lets in only those who have the job's token."""

    def __init__(self, token: str, bundle: Bundle, changed: Callable[[], None]) -> None:
        self._token, self._changed, self.bundle = token, changed, bundle
        self.callers: dict[Caller, None] = {}  # that are still connected, in the order in which they came
        self.anyone_came = False
        self._expected: dict[str, asyncio.Future[Streams]] = {}

    async def open(self, listener: socket.socket) -> None:
        """Until it is cancelled."""
        async with await asyncio.start_server(self._welcome, sock=listener, backlog=4096, limit=MAX_LINE_BYTES):
            while True:
                await asyncio.sleep(1)
                for caller in self.callers:
                    caller.tell(watch.BEAT)

    def dismiss(self, caller: Caller) -> None:
        self.callers.pop(caller, None)
        with contextlib.suppress(OSError):
            caller.writer.write_eof()  # a close could cost it our last line, if one of its own is unread

    async def agent_of(self, caller: Caller) -> Streams:
        key = secrets.token_hex(8)
        self._expected[key] = asyncio.get_running_loop().create_future()
        caller.tell(watch.AGENT, key)
        try:
            return await self._expected[key]
        finally:
            del self._expected[key]

    async def _welcome(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, ValueError, asyncio.TimeoutError, asyncio.CancelledError):
            first = await within(self._shake_hands(reader, writer), CONNECT_SECONDS)
            word, _, key = first.decode().strip().partition(" ")
            if word == watch.AGENT and key in self._expected:
                self._expected[key].set_result((reader, writer))
                return
            seat = msgspec.convert(json.loads(first), Seat)
            if 0 < seat.world_size <= _MAX_WORLD_SIZE:
                await self._attend(Caller(seat, writer), reader)
        writer.close()

    async def _shake_hands(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes:
        ours, ip = secrets.token_hex(16), writer.get_extra_info("sockname")[0].removeprefix("::ffff:")
        writer.write(f"{GREETING} {ours}\n".encode())
        theirs, proof = (await reader.readline()).split()
        if not hmac.compare_digest(proof, signed(self._token, "rank", ours, ip).encode()):
            raise ValueError("a stranger")
        writer.write(f"{signed(self._token, 'coordinator', theirs.decode(), ip)}\n".encode())
        return await reader.readline()

    async def _attend(self, caller: Caller, reader: asyncio.StreamReader) -> None:
        connection = caller.writer.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_AFTER_MILLISECONDS)
        self.callers[caller], self.anyone_came = None, True
        self._changed()
        try:
            while await reader.readline() == watch.JOINED:
                caller.joined = True
        finally:
            self.callers.pop(caller, None)
            self._changed()


class RankTransport(Transport):
    def __init__(self, door: Door, callers: Mapping[str, Caller]) -> None:
        self._door, self._callers = door, callers
        self._channels: list[Channel] = []

    async def start(self, host: Host, facts: NodeFacts) -> Channel:
        facts.reached = True
        try:
            channel = await within(self._start(self._callers[host.label]), _START_SECONDS)
        except (OSError, asyncio.TimeoutError):
            raise NodeError("start", "its first rank could not start it") from None
        facts.started = True
        return channel

    async def _start(self, caller: Caller) -> Channel:
        reader, writer = await self._door.agent_of(caller)
        try:
            writer.write(self._door.bundle.with_length)
            if await reader.readline() != f"{MARK}ready\n".encode():
                raise ConnectionError
        except BaseException:
            writer.close()
            raise
        self._channels.append(SocketChannel(reader, writer, _ended))
        return self._channels[-1]

    async def close(self) -> None:
        for channel in self._channels:
            channel.abort()


async def _ended() -> Failure:
    return Failure("died", "its connection closed")
