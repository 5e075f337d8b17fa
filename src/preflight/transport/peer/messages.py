"""What instances say to each other: lines of JSON that hold data, never code or commands.

The leader speaks first. So a follower sends nothing to a job that is already running on that port, and knows it by
its silence. With a token, each side proves that it has it, without sending it.
"""

import asyncio
import hmac

import msgspec
from msgspec import Struct

from preflight.agent.tcp import proof
from preflight.facts import Failure
from preflight.transport.peer.roster import Instance
from preflight.transport.waiting import within

TOKEN_VARIABLE = "PREFLIGHT_TOKEN"
PROTOCOL = 2
HANDSHAKE_SECONDS = 10
_CONTROL = b"!"  # leads our own lines; the agent's are passed through as they are


class Greeting(Struct, tag=True):
    protocol: int
    nonce: str
    leader: str = ""  # random, so that a leader knows its own greeting


class Hello(Struct, tag=True):
    instance: Instance
    nonce: str
    proof: str
    seconds_left: float | None = None  # of its --timeout


class Welcome(Struct, tag=True):
    proof: str


class Ping(Struct, tag=True):
    """From the leader, and sent back."""


class Start(Struct, tag=True):
    pass


class Starting(Struct, tag=True):
    """A heartbeat, until the agent sends its own."""


class Started(Struct, tag=True):
    failure: Failure | None


class End(Struct, tag=True):
    pass


class Ended(Struct, tag=True):
    failure: Failure


class ReportFollows(Struct, tag="Verdict"):
    size: int  # of the report that follows
    shared: str  # what the leader hands to all with it
    first_on_node: bool


Message = Greeting | Hello | Welcome | Ping | Start | Starting | Started | End | Ended | ReportFollows


def send(writer: asyncio.StreamWriter, message: Message) -> None:
    if not writer.is_closing():
        writer.write(_CONTROL + msgspec.json.encode(message) + b"\n")


def parse(line: bytes) -> Message | None:
    """None for a line of the agent's. Raises ValueError for garbage."""
    message: Message | None = msgspec.json.decode(line[1:], type=Message) if line.startswith(_CONTROL) else None
    return message


async def receive(reader: asyncio.StreamReader) -> Message | None:
    """In a handshake. None for silence or garbage."""
    try:
        return parse(await within(reader.readline(), HANDSHAKE_SECONDS))
    except (ValueError, OSError, asyncio.TimeoutError):
        return None


def signed(token: str, role: str, nonce: str) -> str:
    return proof(token, f"{role} {nonce}").decode()


def is_signed(given: str, token: str, role: str, nonce: str) -> bool:
    return hmac.compare_digest(given.encode(), signed(token, role, nonce).encode())
