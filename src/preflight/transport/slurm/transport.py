"""No SSH and no process per node. The step's input carries the agent, our addresses and a token, and no more."""

import asyncio
import functools
import hmac
import json
import secrets

from preflight.agent import tcp
from preflight.agent.bootstrap import SRUN_SECONDS
from preflight.agent.records.wire import HEARTBEAT, MAX_LINE_BYTES
from preflight.facts import Failure, NodeFacts
from preflight.job.hosts import Host
from preflight.job.spec import Access
from preflight.transport.bundle import Bundle
from preflight.transport.channel import Channel, NodeError, Transport
from preflight.transport.lifeline import wait_a_beat
from preflight.transport.script import shell_script
from preflight.transport.slurm.ports import listen_as_srun_does
from preflight.transport.slurm.step import SrunStep
from preflight.transport.sockets import SocketChannel, own_ips
from preflight.transport.waiting import within

_HELLO_SECONDS = 10
_BEATS_PER_OURS = 10
_LAUNCHES = 4


class SlurmTransport(Transport):
    def __init__(self, access: Access) -> None:
        self._access = access
        self._channels: dict[str, SocketChannel] = {}
        self._failures: dict[str, Failure] = {}
        self._changed = asyncio.Event()
        self._step = SrunStep([], self._changed.set)
        self._token = ""
        self._launching: asyncio.Future[None] | None = None

    async def start(self, host: Host, facts: NodeFacts) -> Channel:
        # One dead node ends the whole step, so nobody starts work until every node has answered or been left out.
        self._launching = self._launching or asyncio.ensure_future(self._launch())
        await asyncio.shield(self._launching)
        facts.reached = host.name in self._channels or host.name in self._step.reached
        if failure := self._failures.get(host.name):
            raise NodeError.of(failure)
        facts.started = True
        return self._channels[host.name]

    async def close(self) -> None:
        if self._launching:
            self._launching.cancel()
        for channel in self._channels.values():
            channel.abort()
        await self._step.stop(seconds=2 if self._channels else 0)

    async def _launch(self) -> None:
        listener = await listen_as_srun_does()
        server = await asyncio.start_server(self._welcome, sock=listener, backlog=4096, limit=MAX_LINE_BYTES)
        hosts = [host.name for host in self._access.hosts]
        try:
            for _ in range(_LAUNCHES):
                step = await self._run_step(hosts, listener.getsockname()[1])
                self._failures |= {host: step.why_it_exited(host) for host in step.never_started}
                self._failures |= step.lost
                hosts = [host for host in hosts if host not in self._failures]
                if not (step.is_spoilt and hosts):
                    break
                await step.stop()
        finally:
            server.close()
        for host in (host for host in hosts if host not in self._channels or step.is_spoilt):
            self._failures[host] = _no_agent(step, host)

    async def _run_step(self, hosts: list[str], port: int) -> SrunStep:
        access = self._access
        for channel in self._channels.values():
            channel.abort()
        self._channels, self._token = {}, secrets.token_hex(16)
        step = self._step = SrunStep(hosts, self._changed.set)
        bundle = Bundle(access.site_executables)
        order = {
            "digest": bundle.digest,
            "env": access.env,
            "dial": {"ips": own_ips(), "port": port, "token": self._token},
        }
        data = json.dumps(order).encode() + b"\n" + bundle.with_length
        await step.start(shell_script(access.python, access.setup, under_srun=True), data, access.srun_args)

        def all_have_come() -> bool:
            return bool(step.ended or step.lost) or len(self._channels.keys() | step.exited.keys()) >= len(hosts)

        for beat in range(SRUN_SECONDS):
            await wait_a_beat(self._changed, lambda: all_have_come() or step.never_started)
            if step.never_started:
                await step.wait_for_last_words()  # its shell's first word may still be on its way
            if all_have_come() or step.never_started:
                break
            step.count_a_beat(started=self._channels)
            if beat % _BEATS_PER_OURS == 0:  # or those that came early would take us for dead
                for channel in self._channels.values():
                    channel.send(HEARTBEAT)
        await step.wait_for_last_words()
        return step

    async def _welcome(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """We prove ourselves first, because an agent tries several addresses, and some may be a stranger's."""
        writer.write(tcp.proof(self._token, "coordinator") + b"\n")
        try:
            host, proof = (await within(reader.readline(), _HELLO_SECONDS)).decode().split()
        except (ValueError, OSError, asyncio.TimeoutError):
            host = proof = ""
        if (
            host in self._step.hosts
            and host not in self._channels
            and hmac.compare_digest(proof.encode(), tcp.proof(self._token, f"agent {host}"))
        ):
            writer.write(b"\n")
            self._channels[host] = SocketChannel(
                reader, writer, functools.partial(self._step.why_its_agent_ended, host)
            )
            self._changed.set()
        else:
            writer.close()


def _no_agent(step: SrunStep, host: str) -> Failure:
    if step.is_spoilt:
        return Failure("login", f"other nodes ended srun's step {_LAUNCHES} times", "check again without them")
    if step.is_still_starting(host):
        return Failure("starting", f"srun was still starting after {SRUN_SECONDS} s, as while it imports an image")
    if host in step.exited or step.status_of_agent(host):
        return step.why_it_exited(host)
    if host in step.reached:
        return Failure("start", step.ended or f"it did not dial back in {SRUN_SECONDS} s")
    return Failure("login", step.ended or "", "check --srun-args, and that the allocation still stands")
