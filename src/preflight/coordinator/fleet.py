"""One run's agents, and the facts that they have brought so far."""

import asyncio
from collections.abc import Callable

from preflight.coordinator.session import Session
from preflight.facts import Facts, Measurements, NodeFacts
from preflight.job.hosts import Host
from preflight.job.spec import Access, Job
from preflight.rules.findings import Finding
from preflight.rules.judge import judge
from preflight.rules.view import Cluster
from preflight.transport.channel import Channel, NodeError, Transport
from preflight.transport.command import CommandTransport
from preflight.transport.launch import Launcher

Progress = Callable[[str], None]

_STARTS_AT_ONCE = 64


class Fleet:
    def __init__(self, job: Job, access: Access, progress: Progress) -> None:
        self.job, self.progress, self.hosts = job, progress, access.hosts
        self.facts = Facts({host: NodeFacts(transport=access.transport) for host in job.hosts}, Measurements())
        self.measurements = self.facts.measurements
        self.sessions: dict[str, Session] = {}
        self._transport = _transport(access)
        self._launcher = Launcher(access)
        self._channels: list[Channel] = []
        self._starts = asyncio.Semaphore(_STARTS_AT_ONCE)

    async def start(self, host: Host) -> Session | None:
        facts = self.facts.nodes[host.label]
        async with self._starts:
            channel = None
            try:
                channel = await self._transport.open(host)
                self._channels.append(channel)
                await self._launcher.start(channel, facts)
            except NodeError as error:
                facts.failure = error.failure
                if channel:
                    channel.abort()
                return None
        self.sessions[host.label] = Session(host.label, channel, facts)
        return self.sessions[host.label]

    def alive(self, host: str) -> bool:
        return host in self.sessions and self.facts.nodes[host].failure is None

    def wants(self, *checks: str) -> bool:
        return any(map(self.job.selects, checks))

    def view(self) -> Cluster:
        return Cluster(self.job, self.facts)

    def judged(self, leaving_out: str = "") -> tuple[Cluster, list[Finding]]:
        cluster = self.view()
        return cluster, judge(cluster, leaving_out)

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in self.sessions.values()))
        for channel in self._channels:
            channel.end_input()
            channel.abort()
        await asyncio.gather(*(channel.wait(seconds=1) for channel in self._channels))
        self._transport.close()


def _transport(access: Access) -> Transport:
    if access.transport != "ssh":
        return CommandTransport(access.via)
    # paramiko takes a fifth of a second to import, which a local check need not pay.
    from preflight.transport.ssh.transport import SshTransport

    return SshTransport(access)
