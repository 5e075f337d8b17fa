"""TCP between nodes.

A listener speaks first and says which machine it is, so a dialler knows that the right peer answered and sends
nothing to a stranger. After that it only acknowledges blocks of bytes, each led by its length.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import struct
import time

from .children import observe
from .probes.context import identity
from .probes.network import leaves_by, port_holder
from .records.network import Dial, DialOutcome, DialResult, Endpoint, Listen, Listening, MeasureRate, StopListening

_LENGTH = struct.Struct("!I")
_ACK = b"."
_GREETING_SECONDS = 10  # the kernel accepted, so the path works; the peer may only be busy
_VISIT_SECONDS = 30
_DIALS_AT_ONCE = 128
_RATE_SECONDS = 0.2
_RATE_BLOCKS = (64 << 10, 256 << 10, 1 << 20, 2 << 20)  # growing, so that a slow link is soon left alone


def _greeting(machine: str) -> bytes:
    return f"preflight {machine}\n".encode()


class Listeners:
    def __init__(self) -> None:
        self._servers: dict[int, asyncio.AbstractServer] = {}
        self._greeting = _greeting(identity())

    async def open(self, request: Listen) -> Listening:
        try:
            listener = bind(request.port, shared=request.port != 0)  # two checks at once may both try the master's
        except OSError as error:
            holder = await observe(lambda: port_holder(request.port), seconds=5)
            return Listening(request.port, os.strerror(error.errno or 0), holder.latest)
        port = listener.getsockname()[1]
        self._servers[port] = await asyncio.start_server(self._visit, sock=listener, backlog=1024, limit=1 << 20)
        return Listening(port)

    async def close(self, request: StopListening) -> None:
        self._servers.pop(request.port).close()

    async def _visit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        limit = asyncio.get_running_loop().call_later(_VISIT_SECONDS, writer.transport.abort)
        writer.write(self._greeting)
        with contextlib.suppress(OSError, EOFError):
            while True:
                (left,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                while left:
                    left -= len(await reader.readexactly(min(left, 1 << 18)))
                writer.write(_ACK)
                await writer.drain()
        limit.cancel()
        writer.close()


def bind(port: int, shared: bool = False) -> socket.socket:
    """On the wildcard address, as torch's store does."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, dualstack_ipv6=both, reuse_port=shared)


def proof(token: str, statement: str) -> bytes:
    """Shows that we have the token, without giving it away."""
    import hmac

    return hmac.new(token.encode(errors="replace"), statement.encode(errors="replace"), "sha256").hexdigest().encode()


class _DialError(Exception):
    def __init__(self, outcome: DialOutcome) -> None:
        self.outcome = outcome


async def dial(request: Dial) -> list[DialResult]:
    slots = asyncio.Semaphore(_DIALS_AT_ONCE)

    async def one(endpoint: Endpoint) -> DialResult:
        async with slots:
            started = time.monotonic()
            try:
                connection = await _connect(endpoint, request.seconds)
            except _DialError as error:
                return DialResult(error.outcome)
            result = DialResult("ok", round((time.monotonic() - started) * 1000, 2))
            with connection:
                if request.route_from:
                    result.leaves_by = leaves_by(request.route_from, endpoint.ip)
                if request.full_size:
                    # Exactly one segment: a longer write may pass an MTU limit unsplit, through offloading.
                    result.segment_bytes = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
                    result.full_size_arrived = await _deliver(connection, result.segment_bytes, request.seconds)
            return result

    return list(await asyncio.gather(*map(one, request.endpoints)))


async def measure_rate(request: MeasureRate) -> float:
    """Bytes per second in the largest block sent, at its best, or 0 if not even a small one arrived."""
    try:
        connection = await _connect(request.endpoint, _GREETING_SECONDS)
    except _DialError:
        return 0.0
    rates, spent = {0: 0.0}, 0.0
    with connection:
        for size in (*_RATE_BLOCKS, *_RATE_BLOCKS[-1:] * request.repeats):
            started = time.perf_counter()
            if not await _deliver(connection, size, _GREETING_SECONDS):
                break
            seconds = time.perf_counter() - started
            spent = seconds + spent * (size in rates)
            rates[size] = max(rates.get(size, 0), size / seconds)
            if spent > _RATE_SECONDS:
                break
    return rates[max(rates)]


async def _connect(endpoint: Endpoint, seconds: float) -> socket.socket:
    """Like NCCL and Gloo, leave the source address to the routing table."""
    loop = asyncio.get_running_loop()
    six = ":" in endpoint.ip
    address = (endpoint.ip, endpoint.port, 0, endpoint.scope) if six else (endpoint.ip, endpoint.port)
    with contextlib.ExitStack() as on_failure:
        try:
            connection = on_failure.enter_context(socket.socket(socket.AF_INET6 if six else socket.AF_INET))
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.wait_for(loop.sock_connect(connection, address), seconds)
        except asyncio.TimeoutError:
            raise _DialError("timeout") from None
        except ConnectionRefusedError:
            raise _DialError("refused") from None
        except OSError:
            raise _DialError("unreachable") from None
        if endpoint.identity is not None:
            try:
                greeting = await asyncio.wait_for(loop.sock_recv(connection, 512), _GREETING_SECONDS)
            except (asyncio.TimeoutError, OSError):
                greeting = b""
            if greeting != _greeting(endpoint.identity):
                raise _DialError("wrong-peer" if greeting else "silent")
        on_failure.pop_all()
        return connection


async def _deliver(connection: socket.socket, size: int, seconds: float) -> bool:
    loop = asyncio.get_running_loop()
    body = size - _LENGTH.size

    async def send_and_hear() -> bool:
        await loop.sock_sendall(connection, _LENGTH.pack(body) + bytes(body))
        return await loop.sock_recv(connection, 1) == _ACK

    try:
        return await asyncio.wait_for(send_and_hear(), seconds)
    except (asyncio.TimeoutError, OSError):
        return False
