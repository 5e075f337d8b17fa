"""The instance that coordinates. It listens on the job's own port, the one that is sure to be open, and frees it
before anything is checked."""

import asyncio
import contextlib
import math
import secrets
import socket
import time
from collections.abc import Callable

from preflight.agent.records.wire import HEARTBEAT_SECONDS, MAX_LINE_BYTES
from preflight.facts import Failure, NodeFacts
from preflight.job.hosts import Host
from preflight.job.meeting import Meeting, Peers
from preflight.job.spec import MAX_RANKS_PER_NODE, Access
from preflight.transport.channel import Channel, NodeError, Transport
from preflight.transport.lifeline import Lifeline
from preflight.transport.peer import messages, roster
from preflight.transport.peer.follower import leader_at
from preflight.transport.peer.messages import End, Ended, Greeting, Hello, Ping, ReportFollows, Start, Started, Welcome
from preflight.transport.peer.roster import Instance
from preflight.transport.via import ViaTransport
from preflight.transport.waiting import within

_LAST_CALL_SECONDS = 15  # for the rest, once MIN of MIN:MAX have come, or once it is clear that the job cannot start
_START_BEATS = 500  # the follower has its own, shorter deadlines
_DELIVERY_SECONDS = 60
_PING_SECONDS = 60
_LOOK_SECONDS = 0.05


class AnotherLeads(Exception):
    """The meeting's address leads to a leader that is not this one."""


class Leader(Transport):
    def __init__(self, access: Access, peers: Peers, own: Instance, token: str, deadline: float) -> None:
        self._peers, self._own, self._token, self._deadline = peers, own, token, deadline
        self._name = secrets.token_hex(16)
        self._local = ViaTransport(access)
        self._followers: dict[Instance, _Follower] = {}
        self._another_leads = False
        self._waited = 0.0
        self.nodes: dict[str, list[Instance]] = {}  # by label
        self.absent: list[str] = []

    @property
    def seconds_left(self) -> float:
        """Until the first --timeout ends. An instance that left then would look like a node that died."""
        return min([self._deadline, *(follower.deadline for follower in self._followers.values())]) - time.monotonic()

    @property
    def meeting(self) -> Meeting:
        labels = {instance: label for label, node in self.nodes.items() for instance in node}
        ranks_count = self._peers.hosted_by_rank_0
        arrivals = [instance.arrival(labels.get(instance, ""), ranks_count) for instance in self._present]
        return Meeting(arrivals, per_rank=self._own.task is not None)

    async def assemble(self, listener: socket.socket, seconds: float, has_the_address: bool) -> None:
        """An address that isn't ours may still lead here, through a Service or NAT. Dialling it shows."""
        server = await asyncio.start_server(self._welcome, sock=listener, backlog=4096, limit=MAX_LINE_BYTES)
        began = time.monotonic()
        dialling = None if has_the_address else asyncio.ensure_future(self._dial_own_address(seconds))
        try:
            if await self._wait_until(
                lambda: len(self._present) >= self._peers.least or not self.meeting.fits, seconds
            ):
                await self._wait_until(self._all_came, min(seconds, _LAST_CALL_SECONDS, self.seconds_left / 2))
        finally:
            server.close()
            if dialling:
                dialling.cancel()
        self._token = secrets.token_hex()  # nobody in mid-handshake gets in
        self._waited = round(time.monotonic() - began)
        self.nodes = roster.by_node(self._present)
        if self.meeting.fits:  # else it isn't known how many should have come
            self.absent = [label for label in roster.absent(self._present, self._peers) if label not in self.nodes]
        self._pinging = asyncio.ensure_future(self._keep_those_without_an_agent())

    async def start(self, host: Host, facts: NodeFacts) -> Channel:
        if host.label not in self.nodes:
            raise NodeError("absent", f"it did not join in {self._waited:g} s")
        follower = self._followers.get(self.nodes[host.label][0])
        if follower is None:
            return await self._local.start(host, facts)
        facts.reached = True
        await follower.start()
        facts.started = True
        return follower

    async def close(self) -> None:
        await self._local.close()

    async def announce(self, report: bytes, brief: bytes, shared: str) -> None:
        """Only the first on each node needs the whole report."""
        firsts = {node[0] for node in self.nodes.values()}
        await asyncio.gather(
            *(
                follower.tell(report if instance in firsts else brief, shared, instance in firsts)
                for instance, follower in self._followers.items()
            )
        )

    @property
    def _present(self) -> list[Instance]:
        return [self._own, *self._followers]

    def _all_came(self) -> bool:
        return len(self._present) >= max(instance.most for instance in self._present)

    async def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        until = time.monotonic() + seconds
        while not self._another_leads:
            self._followers = {key: value for key, value in self._followers.items() if not value.finished.is_set()}
            if (met := condition()) or min(until - time.monotonic(), self.seconds_left) <= 0:
                return met
            await asyncio.sleep(_LOOK_SECONDS)
        raise AnotherLeads

    async def _dial_own_address(self, seconds: float) -> None:
        self._another_leads = await leader_at(self._peers, seconds) not in (None, self._name)

    async def _keep_those_without_an_agent(self) -> None:
        """They hear nothing else until the verdict, and would take a long check for a leader that is gone."""
        while True:
            await asyncio.sleep(_PING_SECONDS)
            for instance in (instance for node in self.nodes.values() for instance in node[1:]):
                if instance in self._followers:
                    self._followers[instance].ping()

    async def _welcome(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonce = secrets.token_hex(16)
        messages.send(writer, Greeting(messages.PROTOCOL, nonce, self._name))
        hello = await messages.receive(reader)

        def is_admitted(hello: Hello) -> bool:
            sane = (hello.instance.rank or 0) >= 0 and 1 <= (hello.instance.ranks or 1) <= MAX_RANKS_PER_NODE
            return sane and messages.is_signed(hello.proof, self._token, "follower", nonce)

        if isinstance(hello, Hello) and is_admitted(hello):
            await self._drop_if_dead(hello.instance.rank)
        if not (isinstance(hello, Hello) and is_admitted(hello)):  # the meeting may have closed meanwhile
            writer.close()
            return
        messages.send(writer, Welcome(messages.signed(self._token, "leader", hello.nonce)))
        deadline = math.inf if hello.seconds_left is None else time.monotonic() + hello.seconds_left
        self._followers[hello.instance] = _Follower(reader, writer, deadline)

    async def _drop_if_dead(self, rank: int | None) -> None:
        """A machine that dies closes no connection, and its replacement is not a second one with that rank."""
        earlier = next((follower for instance, follower in self._followers.items() if instance.rank == rank), None)
        if earlier and rank is not None and self._peers.hosted_by_rank_0:
            await earlier.drop_unless_it_answers()


class _Follower(Channel):
    """A follower's agent, through the follower. The socket outlives the agent, to carry the verdict."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, deadline: float) -> None:
        super().__init__()
        self._writer, self.deadline = writer, deadline
        self._answered = asyncio.Event()
        self._started: asyncio.Future[Started] = asyncio.get_running_loop().create_future()
        self._lifeline = Lifeline()
        self._ending = Failure("died", "its preflight went away")
        self._pumping = asyncio.ensure_future(self._pump(reader))

    async def start(self) -> None:
        messages.send(self._writer, Start())
        for _ in range(_START_BEATS):
            await asyncio.wait([self._started], timeout=HEARTBEAT_SECONDS)
            if self._started.done():
                if failure := self._started.result().failure:
                    raise NodeError.of(failure)
                return
            self._lifeline.silent_beats += 1
            if failure := self._ending if self.finished.is_set() else self._lifeline.frozen():
                raise NodeError.of(failure)
        raise NodeError("start", "its preflight did not finish starting it")

    async def why_it_ended(self) -> NodeError:
        return NodeError.of(self._ending)

    def send(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    def end_input(self) -> None:
        messages.send(self._writer, End())

    abort = end_input

    def ping(self) -> None:
        self._answered.clear()
        messages.send(self._writer, Ping())

    async def drop_unless_it_answers(self) -> None:
        self.ping()
        try:
            await within(self._answered.wait(), messages.HANDSHAKE_SECONDS / 2)
        except asyncio.TimeoutError:
            self._writer.close()
            self.finished.set()

    async def tell(self, report: bytes, shared: str, first_on_node: bool) -> None:
        messages.send(self._writer, ReportFollows(len(report), shared, first_on_node))
        self.send(report)
        self._writer.close()
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            await within(self._writer.wait_closed(), _DELIVERY_SECONDS)

    async def _pump(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError, ValueError):
            while line := await reader.readline():
                self._lifeline.hear()
                message = messages.parse(line)
                if message is None:
                    self.output.feed_data(line)
                elif isinstance(message, Started) and not self._started.done():
                    self._started.set_result(message)
                elif isinstance(message, Ping):
                    self._answered.set()
                elif isinstance(message, Ended):
                    self._ending = message.failure
                    break
        self.output.feed_eof()
        self.finished.set()
