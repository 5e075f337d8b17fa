"""What every transport provides."""

import asyncio
import contextlib
from abc import ABC, abstractmethod

from preflight.agent.records.wire import MAX_LINE_BYTES
from preflight.facts import AgentFault, Failure, LoginFault, NodeFacts
from preflight.job.hosts import Host
from preflight.transport.waiting import within


class NodeError(Exception):
    """This node has no agent, or no longer has one. The others carry on."""

    def __init__(self, kind: LoginFault | AgentFault, detail: str, fix: str = "") -> None:
        super().__init__(detail)
        self.failure = Failure(kind, detail, fix)

    @classmethod
    def of(cls, failure: Failure) -> "NodeError":
        return cls(failure.kind, failure.detail, failure.fix)


class Channel(ABC):
    """The input and output of a process on a node."""

    def __init__(self) -> None:
        self.output = asyncio.StreamReader(limit=MAX_LINE_BYTES)
        self.finished = asyncio.Event()

    @abstractmethod
    def send(self, data: bytes) -> None:
        """Never blocks, and never fails: a broken channel shows as the end of `output`."""

    @abstractmethod
    def end_input(self) -> None: ...

    @abstractmethod
    def abort(self) -> None: ...

    @abstractmethod
    async def why_it_ended(self) -> NodeError:
        """Once `output` has."""

    async def wait(self, seconds: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await within(self.finished.wait(), seconds)


class Transport(ABC):
    @abstractmethod
    async def start(self, host: Host, facts: NodeFacts) -> Channel:
        """A running agent, or NodeError. How far it got is noted in `facts`."""

    @abstractmethod
    async def close(self) -> None: ...
