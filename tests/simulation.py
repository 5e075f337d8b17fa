"""Simulated agents for the coordinator's real steps, on a clock that jumps over every wait."""

import asyncio
import selectors

import msgspec

from preflight.coordinator.fleet import Fleet
from preflight.coordinator.session import Session
from preflight.job.hosts import Host


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now, selector = 0.0, selectors.DefaultSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, seconds):
        self.now += seconds
        return []

    def time(self):
        return self.now


class Agent(Session):
    """Has no connection and no heartbeat. Its answers go through JSON, so no two share an object."""

    def __init__(self, host, facts, answer):
        self._host, self.facts, self._answer = host, facts, answer

    async def ask(self, request, answer):
        return msgspec.json.decode(msgspec.json.encode(await self._answer(self._host, request)), type=answer)

    async def close(self):
        pass


class _NoTransport:
    async def close(self):
        pass


def fleet_of(job, answer, facts=None):
    """`answer` is given a host and a request. `facts` are those that count as gathered already."""
    fleet = Fleet(job, [Host(host, host) for host in job.hosts], _NoTransport(), "ssh", lambda _: None)
    if facts:
        fleet.facts, fleet.measurements = facts, facts.measurements
    fleet.sessions = {host: Agent(host, node, answer) for host, node in fleet.facts.nodes.items()}
    return fleet


def run_jumping(work):
    """Gives the seconds that it would have taken."""
    loop = JumpingLoop()
    try:
        loop.run_until_complete(work)
    finally:
        loop.close()
    return loop.now
