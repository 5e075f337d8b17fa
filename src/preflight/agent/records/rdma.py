"""RDMA adapters, as sysfs and libibverbs show them."""

from __future__ import annotations

from dataclasses import field

from .wire import Record


class Gid(Record):
    index: int
    value: str  # as an IPv6 address
    roce_version: int | None = None
    interface: str | None = None


class Port(Record):
    number: int
    state: str | None = None  # ACTIVE, DOWN, INIT, ARMED
    physical_state: str | None = None  # LinkUp, Polling, Disabled
    gigabits: float | None = None
    link_layer: str | None = None  # InfiniBand, Ethernet
    gids: list[Gid] = field(default_factory=list)  # those that are set


class Adapter(Record):
    name: str
    ports: list[Port]
    driver: str | None = None
    firmware: str | None = None
    model: str | None = None
    pci_path: list[str] = field(default_factory=list)  # from the root complex down; a software adapter has none
    physical_function: str | None = None  # the PCI address of the adapter of which this is a virtual function
    guid: str | None = None
    pcie_gigabits: float | None = None  # of its link as it is now, before the protocol takes its share


class PluginAdapters(Record):
    """By name, those that verbs don't show."""

    slingshot: list[str] = field(default_factory=list)
    gvnic: list[str] = field(default_factory=list)  # Google Cloud's


class GpuDirect(Record):
    """What CUDA says that the job's first GPU supports. None if the driver is too old for the question."""

    rdma: bool | None = None
    dma_buf: bool | None = None


class CallError(Record):
    call: str
    errno: int
    name: str  # errno numbers differ between platforms, so the node spells it
    text: str


class Verbs(Record):
    library_error: str | None = None
    list_error: CallError | None = None
    devices: dict[str, CallError | None] = field(default_factory=dict)  # with the error from opening each
    dma_buf: list[str] = field(default_factory=list)  # the devices that can register one


class Register(Record):
    devices: list[str]
    size: int
    access: int
    relaxed_ordering: bool


class Registration(Record):
    device: str
    size: int
    error: CallError | None = None


class QueueSpec(Record):
    device: str
    port: int
    gid_index: int


class OpenQueues(Record):
    """Make reliable-connection queue pairs, in place of any earlier ones. Each gets an address or an error."""

    queues: list[QueueSpec]


class QueueAddress(Record):
    error: str | None = None
    number: int = 0
    lid: int = 0
    gid: str = ""
    mtu: int = 0
    memory: int = 0  # where the peer may write, and with which key
    key: int = 0
    sequence: int = 0  # the number of its first packet
    needs_route_header: bool = False


class ConnectQueues(Record):
    """Join each queue to its peer, if it has one. The answer has an error or None for each."""

    peers: list[QueueAddress | None]
    service_level: int = 0
    traffic_class: int = 0
    pkey_index: int = 0


class ExerciseQueues(Record):
    """Write to the peers of these queues, read it back and compare. The answer has an error or None for each."""

    queues: list[int]


class StreamPort(Record):
    spec: QueueSpec
    gpu: str | None  # the UUID of the GPU whose memory to use
    queues: int


class OpenStreams(Record):
    """Make queue pairs for timed writes on these ports, in place of earlier ones. No port at all ends it."""

    ports: dict[str, StreamPort]


class OpenedStreams(Record):
    addresses: list[QueueAddress]
    in_gpu: bool = False
    why_not_in_gpu: str | None = None
    error: str | None = None


class ConnectStreams(Record):
    ports: dict[str, ConnectQueues]


class Stream(Record):
    queues: list[int]
    seconds: float


class SendStreams(Record):
    ports: dict[str, Stream]
    at_once: bool  # else one port after the other


class StreamRate(Record):
    bytes_per_second: float = 0.0
    lower_bound: bool = False
    error: str | None = None
