"""One run's agents, the facts that they have brought so far, and the steps that add to them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from preflight.analysis.view import Cluster, Node
from preflight.coordinator.session import Session, Traffic
from preflight.facts import NOTHING, Disturbs, Facts, Measurements, NodeFacts
from preflight.job.hosts import Host
from preflight.job.inputs import UsageError
from preflight.job.spec import Job, TransportName
from preflight.judging.declare import Check, first_failed
from preflight.models.vendors import VENDORS
from preflight.rules.catalogue import checks_for
from preflight.transport.channel import Transport

Progress = Callable[[str], None]
Work = Callable[["Fleet"], Awaitable[None]]

# Views work out the backend, the job's variables and its routes from these, so every check may count on them.
_BASIC_FACTS = {"context", "nccl_files", "network", "host", "gpu_bus", "gpus", *(v.probe for v in VENDORS.values())}
_BASIC_FACTS |= {"adapters", "plugin_adapters", "verbs", "net_plugin", "net_plugin_names"}
_BASIC_FOR_A_JOB = {"own_name", "nccl", "peer_memory_symbol"}


@dataclass(frozen=True)
class Step:
    run: Work
    adds: Collection[str]  # it runs if a chosen check needs one of these facts
    disturbs: Disturbs


def step(*, adds: Collection[str], disturbs: Disturbs) -> Callable[[Work], Step]:
    return lambda run: Step(run, adds, disturbs)


class Fleet:
    def __init__(
        self, job: Job, hosts: list[Host], transport: Transport, name: TransportName, progress: Progress
    ) -> None:
        self.job, self.progress, self.hosts, self.transport = job, progress, hosts, transport
        self._transport_name = name
        self.started = time.monotonic()
        self.facts = Facts({host.label: NodeFacts(transport=name, port=host.port) for host in hosts}, Measurements())
        self.measurements = self.facts.measurements
        self.sessions: dict[str, Session] = {}
        self.traffic = Traffic()
        self.listening: dict[str, int] = {}  # by host: the port on which its agent answers its peers
        self.importing_torch: dict[str, asyncio.Future[None]] = {}
        self.checks = [check for check in checks_for(job.profile) if not check.left_out(job)]
        self.wanted = _BASIC_FACTS.union(
            () if job.node_only else _BASIC_FOR_A_JOB, *(check.needs for check in self.checks)
        )
        self.gathered: dict[str, float] = {}  # by fact: when
        self._latest = Cluster(job, self.facts.copy())

    async def take(self, step: Step) -> None:
        if self.wanted.isdisjoint(step.adds) or (self.job.passive and step.disturbs is not NOTHING):
            return
        self.gathered = {fact: when for fact, when in self.gathered.items() if fact not in step.adds}
        try:
            await step.run(self)
        except UsageError:
            raise
        except Exception as error:  # a fault in one step must not cost the report
            self.measurements.own_errors |= dict.fromkeys(step.adds, repr(error))
        self.view()  # forgets what was judged while the step's facts were incomplete
        self.gathered |= dict.fromkeys(step.adds, time.monotonic())

    def part(self, job: Job) -> "Fleet":
        """For a job on some of these hosts, with the agents that they have. It needs no closing of its own."""
        chosen = set(job.hosts)
        hosts = [host for host in self.hosts if host.label in chosen]
        part = Fleet(job, hosts, self.transport, self._transport_name, self.progress)
        part.facts.nodes.update({label: self.facts.nodes[label] for label in job.hosts})
        part.sessions = {label: session for label, session in self.sessions.items() if label in chosen}
        return part

    def alive(self, host: str) -> bool:
        return host in self.sessions and self.facts.nodes[host].failure is None

    def view(self) -> Cluster:
        """Of the facts so far. It keeps what a check has found until that check's facts change, or a node is lost."""
        earlier, self._latest = self._latest, self._latest.later(self.facts)
        if len(earlier.nodes) == len(self._latest.nodes):
            settled = earlier.derived.keys() & self.ready()
            self._latest.derived.update({check: earlier.derived[check] for check in settled})
        earlier.forget()
        return self._latest

    def ready(self, *so_far: str) -> list[Check]:
        """The checks whose facts are in. `so_far` are those of the running step that are to count already."""
        gathered = {*self.gathered, *so_far}
        return [check for check in self.checks if gathered.issuperset(check.needs)]

    def nodes_for(self, fact: str) -> list[Node]:
        """Those on which a check that needs it isn't moot."""
        checks = [check for check in self.checks if fact in check.needs]
        return [node for node in self.view().nodes if not all(first_failed(node, check.after) for check in checks)]

    async def on_each(self, work: Callable[[Node, Session], Awaitable[None]]) -> None:
        await asyncio.gather(*(work(node, self.sessions[node.name]) for node in self.view().nodes))

    async def aclose(self) -> None:
        self._latest.forget()
        for task in self.importing_torch.values():
            task.cancel()
        await asyncio.gather(*(session.close() for session in self.sessions.values()))
        await self.transport.close()
