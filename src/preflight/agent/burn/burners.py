"""The fork server's side of a burn-in: a child for each device, and the last that each has said."""

from __future__ import annotations

import asyncio
import functools
import time
from typing import Iterator

from ..children import Child
from ..records.burn import BurnDevice, EndBurn, ReadBurn, StartBurn


class Burners:
    def __init__(self, exit_seconds: float) -> None:
        self._exit_seconds = exit_seconds
        self._states: dict[int, BurnDevice] = {}
        self._following: dict[asyncio.Future[None], Child[BurnDevice]] = {}

    async def start(self, plan: StartBurn) -> None:
        ends = time.monotonic() + plan.seconds
        for local_rank in plan.local_ranks:
            state = self._states.setdefault(local_rank, BurnDevice(local_rank))
            state.stage, state.trouble = "starting", None
            child = Child(functools.partial(_burn, plan, state, ends))
            self._following[asyncio.ensure_future(self._follow(child, state, plan))] = child

    async def read(self, request: ReadBurn) -> list[BurnDevice]:
        await asyncio.wait(self._following, timeout=request.seconds, return_when=asyncio.FIRST_EXCEPTION)
        return list(self._states.values())

    async def end(self, _: EndBurn) -> list[BurnDevice]:
        following, self._following = self._following, {}
        for task in following:
            task.cancel()  # first, or our killing would be taken for a crash
        await asyncio.gather(*following, return_exceptions=True)
        await asyncio.gather(*(child.end(self._exit_seconds) for child in following.values()))
        return list(self._states.values())

    async def _follow(self, child: Child[BurnDevice], state: BurnDevice, plan: StartBurn) -> None:
        """Raises if the device doesn't get to the end."""
        while state.stage != "done" and not state.trouble:
            if await child.advance(plan.patience[state.stage]):
                assert child.latest
                state = self._states[state.local_rank] = child.latest
            else:
                state.trouble, state.disturbed = child.trouble, child.disturbed
        if state.trouble:
            raise RuntimeError(state.trouble.detail)


def _burn(plan: StartBurn, state: BurnDevice, ends: float) -> Iterator[BurnDevice]:
    from . import burner  # only after the fork, since it uses torch

    return burner.run(plan, state, ends)
