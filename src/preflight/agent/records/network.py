"""A node's addresses and names, and TCP connections between nodes."""

from __future__ import annotations

from typing import Literal

from .wire import Record

DialOutcome = Literal["ok", "timeout", "refused", "unreachable", "silent", "wrong-peer"]


class Address(Record):
    interface: str
    ip: str
    prefix: int
    scope: int = 0  # of a link-local IPv6 address
    running: bool = True


class Interface(Record):
    mtu: int | None = None
    megabits: int | None = None
    physical: bool = False


class Network(Record):
    addresses: list[Address]  # in getifaddrs order, which decides NCCL's choice
    interfaces: dict[str, Interface]
    ephemeral_ports: str | None = None


class OwnName(Record):
    """What the node's host name resolves to, on the node itself."""

    ips: list[str]
    bindable_ip: str | None


class Resolve(Record):
    name: str


class AskFullName(Record):
    """As torchrun works it out, with a reverse look-up."""


class Listen(Record):
    """Answer on every address. Port 0 takes an ephemeral one."""

    port: int = 0


class Listening(Record):
    port: int
    error: str | None = None
    holder: str | None = None


class StopListening(Record):
    port: int


class Endpoint(Record):
    ip: str
    port: int
    identity: str | None  # of the machine that should answer; None where the listener is not ours
    scope: int = 0


class Dial(Record):
    endpoints: list[Endpoint]
    seconds: float
    full_size: bool = False
    route_from: str | None = None  # an address of the dialler's, to ask which way its packets would take


class DialResult(Record):
    outcome: DialOutcome
    milliseconds: float | None = None
    segment_bytes: int | None = None
    full_size_arrived: bool | None = None
    leaves_by: str | None = None


class MeasureRate(Record):
    endpoint: Endpoint
    repeats: int = 0  # of the largest block, while there is time
