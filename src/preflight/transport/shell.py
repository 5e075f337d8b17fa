"""Transports that start a shell on each node, one connection each."""

import asyncio
from abc import abstractmethod

from preflight.facts import NodeFacts
from preflight.job.hosts import Host
from preflight.job.spec import Access
from preflight.transport.channel import Channel, NodeError, Transport
from preflight.transport.launch import Launcher

_STARTS_AT_ONCE = 64


class ShellTransport(Transport):
    def __init__(self, access: Access) -> None:
        self._launcher = Launcher(access)
        self._starts = asyncio.Semaphore(_STARTS_AT_ONCE)
        self._channels: list[Channel] = []

    @abstractmethod
    async def open(self, host: Host) -> Channel:
        """A running `sh`."""

    async def start(self, host: Host, facts: NodeFacts) -> Channel:
        async with self._starts:
            channel = await self.open(host)
            self._channels.append(channel)
            try:
                await self._launcher.start(channel, facts)
            except NodeError:
                channel.abort()
                raise
            return channel

    async def close(self) -> None:
        for channel in self._channels:
            channel.end_input()
            channel.abort()
        await asyncio.gather(*(channel.wait(seconds=1) for channel in self._channels))
