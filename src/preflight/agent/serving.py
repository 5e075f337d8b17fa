"""Answering requests on a pair of descriptors, several at a time."""

from __future__ import annotations

import asyncio
from typing import Any, Awaitable, Callable, Mapping

from .children import describe, line_reader, write_all
from .records.wire import decode, encode


async def serve(
    handlers: Mapping[type, Callable[[Any], Awaitable[object]]],
    replies_fd: int,
    on_input: Callable[[], object] = lambda: None,
) -> None:
    """Return when standard input closes."""

    async def answer(number: int, request: object) -> None:
        try:
            reply = {"id": number, "result": await handlers[type(request)](request)}
        except Exception as error:
            reply = {"id": number, "error": describe(error)}
        write_all(replies_fd, encode(reply))

    running: set[asyncio.Future[None]] = set()  # the loop alone would not keep them alive
    async for line in line_reader(0):
        on_input()
        message = decode(line)
        if message:  # else a heartbeat
            task = asyncio.ensure_future(answer(message["id"], message["request"]))
            running.add(task)
            task.add_done_callback(running.discard)
