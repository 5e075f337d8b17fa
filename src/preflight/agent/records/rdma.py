"""RDMA adapters, as sysfs and libibverbs show them."""

from __future__ import annotations

from dataclasses import dataclass, field

from .wire import Record


@dataclass
class Port(Record):
    number: int
    state: str | None = None  # ACTIVE, DOWN, INIT, ARMED
    physical_state: str | None = None  # LinkUp, Polling, Disabled
    gigabits: float | None = None
    link_layer: str | None = None  # InfiniBand, Ethernet


@dataclass
class Adapter(Record):
    name: str
    ports: list[Port]
    driver: str | None = None
    firmware: str | None = None


@dataclass
class CallError(Record):
    call: str
    errno: int
    name: str  # errno numbers differ between platforms, so the node spells it
    text: str


@dataclass
class Verbs(Record):
    library_error: str | None = None
    list_error: CallError | None = None
    devices: dict[str, CallError | None] = field(default_factory=dict)  # with the error from opening each


@dataclass
class Register(Record):
    devices: list[str]
    size: int
    access: int
    relaxed_ordering: bool


@dataclass
class Registration(Record):
    device: str
    size: int
    error: CallError | None = None
