"""An instance that follows: it starts its own agent, with its own settings, and passes requests and answers along."""

import asyncio
import contextlib
import json
import secrets
import time

from preflight.agent.records.wire import HEARTBEAT_SECONDS, MAX_LINE_BYTES
from preflight.facts import NodeFacts
from preflight.job.meeting import Peers
from preflight.job.spec import Access, Job
from preflight.transport.bundle import shipped_name
from preflight.transport.channel import Channel, NodeError
from preflight.transport.peer import messages
from preflight.transport.peer.messages import (
    End,
    Ended,
    Greeting,
    Hello,
    Ping,
    ReportFollows,
    Start,
    Started,
    Starting,
    Welcome,
)
from preflight.transport.peer.roster import Instance
from preflight.transport.via import ViaTransport
from preflight.transport.waiting import within

_RETRY_SECONDS = 0.25
_SILENCE_SECONDS = 600  # on top of the wait for the others; the leader sends heartbeats while it checks
_MAX_REPORT_BYTES = 2 << 30
_FAREWELL_SECONDS = 5


class PortIsAnothers(Exception):
    """Something that isn't preflight listens on the master's port: the job, if it is already running."""


class NoLeader(NodeError):
    """Nothing answered."""


async def reach_leader(peers: Peers, seconds: float) -> tuple[asyncio.StreamReader, asyncio.StreamWriter, Greeting]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            connecting = asyncio.open_connection(peers.address, peers.meeting_port, limit=MAX_LINE_BYTES)
            reader, writer = await within(connecting, messages.HANDSHAKE_SECONDS)
        except (OSError, UnicodeError, asyncio.TimeoutError):  # a pod's name resolves only once it runs
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        with contextlib.ExitStack() as unless_greeted:
            unless_greeted.callback(writer.close)
            greeting = await messages.receive(reader)
            if isinstance(greeting, Greeting):
                unless_greeted.pop_all()
                return reader, writer, greeting
            if not (reader.at_eof() or reader.exception()):  # a proxy closes at once, while nothing is behind it
                raise PortIsAnothers
        await asyncio.sleep(_RETRY_SECONDS)
    raise NoLeader("absent", f"nothing answered at {peers.address}:{peers.meeting_port} in {seconds:g} s")


async def leader_at(peers: Peers, seconds: float) -> str | None:
    """Who greets at the meeting's address, if anyone does."""
    try:
        _, writer, greeting = await reach_leader(peers, seconds)
    except (NoLeader, PortIsAnothers):
        return None
    writer.close()
    return greeting.leader


class Follower:
    def __init__(self, job: Job, access: Access, peers: Peers, token: str) -> None:
        self._job, self._access, self._peers, self._token = job, access, peers, token
        self._local = ViaTransport(access)
        self._agent: Channel | None = None
        self._deadline = job.timeout and time.monotonic() + job.timeout

    async def follow(self, seconds: float) -> tuple[bytes, ReportFollows]:
        """The leader's report, and what came with it. Raises NodeError if there is no leader to be had."""
        reader, writer, greeting = await reach_leader(self._peers, seconds)
        try:
            await self._introduce(reader, writer, greeting)
            return await self._serve(reader, writer, seconds + _SILENCE_SECONDS)
        except (OSError, EOFError, ValueError, asyncio.TimeoutError):
            raise NodeError("absent", "it went away before giving its verdict") from None
        finally:
            writer.close()
            await self._end_agent()
            await self._local.close()

    async def _introduce(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, greeting: Greeting) -> None:
        if greeting.protocol != messages.PROTOCOL:
            raise NodeError("login", "it runs another release of preflight", "install the same one on every node")
        nonce = secrets.token_hex(16)
        proof = messages.signed(self._token, "follower", greeting.nonce)
        left = self._deadline and self._deadline - time.monotonic()
        messages.send(writer, Hello(Instance.this(self._job, self._access, self._peers), nonce, proof, left))
        welcome = await messages.receive(reader)
        if not (isinstance(welcome, Welcome) and messages.is_signed(welcome.proof, self._token, "leader", nonce)):
            fix = f"give every node the same {messages.TOKEN_VARIABLE}"
            raise NodeError("login", "it turned this node away", fix)

    async def _serve(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float
    ) -> tuple[bytes, ReportFollows]:
        relaying = None
        while line := await within(reader.readline(), seconds):
            message = messages.parse(line)
            if isinstance(message, Start) and not relaying:
                relaying = asyncio.ensure_future(self._run_agent(writer))
            elif isinstance(message, Ping):
                messages.send(writer, message)
            elif isinstance(message, End) and self._agent:
                self._agent.end_input()
            elif isinstance(message, ReportFollows) and message.size <= _MAX_REPORT_BYTES:
                return await within(reader.readexactly(message.size), seconds), message
            elif message is None and self._agent:
                self._agent.send(self._vetted(line))
        raise EOFError

    def _vetted(self, line: bytes) -> bytes:
        """The one request that starts a program must ask for just what our own profile says."""
        message = json.loads(line)
        request = message.get("request") if isinstance(message, dict) else None
        if isinstance(request, dict) and request.get("@") == "RunSiteCheck":
            checks = [check for rules in self._job.profile.all_rules for check in rules.site.values()]
            if (request.get("name"), request.get("arguments")) not in [
                (shipped_name(check.run), check.arguments) for check in checks
            ]:
                request["name"] = request["arguments"] = ""  # answered as an error
        return json.dumps(message).encode() + b"\n"

    async def _run_agent(self, writer: asyncio.StreamWriter) -> None:
        async def beat() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                messages.send(writer, Starting())

        beating = asyncio.ensure_future(beat())
        try:
            agent = self._agent = await self._local.start(self._access.hosts[0], NodeFacts())
        except NodeError as error:
            messages.send(writer, Started(error.failure))
            return
        finally:
            beating.cancel()
        messages.send(writer, Started(None))
        with contextlib.suppress(ValueError):
            while (line := await agent.output.readline()).endswith(b"\n") and not writer.is_closing():
                writer.write(line)
        messages.send(writer, Ended((await agent.why_it_ended()).failure))

    async def _end_agent(self) -> None:
        if self._agent:
            self._agent.end_input()
            await self._agent.wait(_FAREWELL_SECONDS)
