"""Waiting with a deadline."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def within(work: Awaitable[T], seconds: float | None) -> T:
    """As `asyncio.wait_for`, which before Python 3.12 loses a cancellation that comes together with the result."""
    task = asyncio.ensure_future(work)
    try:
        in_time, _ = await asyncio.wait([task], timeout=seconds)
    finally:
        if task.cancel():
            await asyncio.wait([task])
    if task.cancelled() and not in_time:
        raise asyncio.TimeoutError
    return task.result()
