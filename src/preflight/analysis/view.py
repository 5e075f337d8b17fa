"""The facts as rules like to ask for them. A fact that is missing ends the check as unknown.

A view never changes, and remembers what has been worked out from it. New facts need a new view.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, wraps
from operator import attrgetter
from typing import Any, TypeVar

from preflight.agent.records.gpu import Gpu
from preflight.agent.records.network import Network
from preflight.agent.records.node import Context, HostResources, Survey
from preflight.agent.records.ranks import Rank
from preflight.agent.records.rdma import Adapter
from preflight.analysis.findings import Skip, Unknown
from preflight.facts import Facts, Measurements, NodeFacts
from preflight.job.environment import Variable, sourced
from preflight.job.profile import NodeRules
from preflight.job.spec import Backend, Job
from preflight.job.understood import Layout
from preflight.models import hca, interfaces, plugins, settings
from preflight.models.vendors import VENDORS
from preflight.models.vendors.vendor import DriverReading, Vendor
from preflight.models.visibility import Visibility

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)
V = TypeVar("V", "Cluster", "Node")

MEASUREMENTS_TO_ACCUSE = 3  # of slowness
MIN_TO_COMPARE = 3  # of two that differ, neither is the odd one
_NO_INTERFACE_RESULTS = (3, 5)  # of ncclGetUniqueId, before and since 2.24.3
_surveyed = attrgetter("nccl", *(each.name for each in fields(Survey) if each.name != "gpudirect"))


def majority(values: Iterable[H]) -> H | None:
    """The value that more than half have, if there are enough to compare. They may come already counted."""
    counts = Counter(values)
    if counts.total() < MIN_TO_COMPARE:
        return None
    value, number = counts.most_common(1)[0]
    return value if 2 * number > counts.total() else None


def remembered(derive: Callable[[V], T]) -> Callable[[V], T]:
    """For what several checks work out from the same view."""

    @wraps(derive)
    def recall(view: V) -> T:
        if derive not in view.derived:
            view.derived[derive] = derive(view)
        result: T = view.derived[derive]
        return result

    return recall


def lasting(derive: Callable[["Node"], T]) -> Callable[["Node"], T]:
    """For what follows from the job and the nodes' surveys alone. Later views keep it, so it must hold no view."""

    @wraps(derive)
    def recall(node: "Node") -> T:
        if derive not in node.kept:
            node.kept[derive] = derive(node)
        result: T = node.kept[derive]
        return result

    return recall


@dataclass(frozen=True, eq=False)
class Cluster:
    job: Job
    facts: Facts
    derived: dict[object, Any] = field(default_factory=dict)
    kept: dict[str, dict[object, Any]] = field(default_factory=lambda: defaultdict(dict))  # by host

    def later(self, facts: Facts) -> "Cluster":
        """A view of these facts as they are now."""
        now, before = facts.copy(self.facts), self.facts.nodes
        if all(node is before[host] or _surveyed(node) == _surveyed(before[host]) for host, node in now.nodes.items()):
            return Cluster(self.job, now, kept=self.kept)
        return Cluster(self.job, now)

    def forget(self) -> None:
        """A view and its nodes hold each other, and would else last until the collector's next full pass."""
        self.derived.clear()
        for name in vars(self).keys() - {each.name for each in fields(self)}:
            del vars(self)[name]

    @property
    def measurements(self) -> Measurements:
        return self.facts.measurements

    @cached_property
    def all_nodes(self) -> Mapping[str, "Node"]:
        return {host: Node(host, self.facts.nodes[host], self, self.job, self.kept[host]) for host in self.job.hosts}

    @cached_property
    def nodes(self) -> Sequence["Node"]:
        return [node for node in self.all_nodes.values() if node.alive]

    @cached_property
    def positions(self) -> Mapping[str, int]:
        return {host: position for position, host in enumerate(self.job.hosts)}

    @cached_property
    def backend(self) -> Backend:
        if self.job.backend != "auto":
            return self.job.backend
        wanted = self.job.smoke == "nccl" or any(node.expected_gpus for node in self.all_nodes.values())
        return "nccl" if wanted or any(node.has_gpus for node in self.all_nodes.values()) else "gloo"

    @cached_property
    def vendor(self) -> Vendor:
        """That of most nodes."""
        seen = Counter(node.own_vendor for node in self.all_nodes.values() if node.own_vendor)
        return seen.most_common(1)[0][0] if seen else VENDORS["nvidia"]

    @property
    def smoke_backend(self) -> Backend | None:
        if self.job.smoke == "off" or self.job.passive:
            return None
        return self.backend if self.job.smoke == "auto" else self.job.smoke

    @property
    def multi_node(self) -> bool:
        return len(self.job.hosts) > 1

    @property
    def is_all_of_a_one_node_job(self) -> bool:
        """A lone node may also be one of many, checked by itself. Only the launch command or the ranks can tell."""
        launch, seating = self.job.launch, self.job.seating
        if self.multi_node or launch is None:
            return False
        if seating:
            return seating.is_whole
        layout = launch.layout
        if layout and (layout.most > 1 or layout.more_may_join):
            return False
        return launch.read == "fully" or bool(layout and layout.alone)

    @property
    def layout(self) -> Layout | None:
        """That of the launch command, if its copies run beside the agents and meet on just these nodes."""
        launch = self.job.launch
        if not (launch and launch.layout) or (launch.layout.most > 1) != self.multi_node:
            return None
        elsewhere = launch.in_container and not all(n.facts.context and n.facts.context.container for n in self.nodes)
        return None if elsewhere else launch.layout

    @property
    def hands_out_name(self) -> bool:
        return self.layout is not None and self.layout.hands_out_name

    @cached_property
    def ranks_by_host(self) -> dict[str, list[list[Rank]]]:
        found = defaultdict(list)
        for round_ in self.measurements.rounds:
            for host, ranks in round_.ranks.items():
                if ranks and not round_.switch:
                    found[host].append(ranks)
        return dict(found)

    @cached_property
    def first_names(self) -> dict[str, "Node"]:
        """By identity, the first node that was given for each machine."""
        return {node.facts.context.identity: node for node in reversed(self.nodes) if node.facts.context}

    def need_nccl(self) -> None:
        if self.backend != "nccl":
            raise Skip("the job does not use NCCL")

    def missing(self, what: str) -> str:
        return "--timeout ended the run first" if self.measurements.timed_out else f"{what} was not measured"


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    facts: NodeFacts
    cluster: Cluster
    job: Job
    kept: dict[object, Any] = field(default_factory=dict)
    derived: dict[object, Any] = field(default_factory=dict)

    @property
    def alive(self) -> bool:
        return self.facts.started and self.facts.failure is None

    @cached_property
    @lasting
    def rules(self) -> NodeRules:
        return self.job.profile.rules_for(self.name)

    @property
    def expected_gpus(self) -> int | None:
        return self.job.gpus or self.rules.expect.gpus

    def need(self, fact: T | None, probe: str) -> T:
        if fact is not None:
            return fact
        if trouble := self.facts.troubles.get(probe):
            raise Unknown(f"the {probe} probe failed: {trouble.detail}")
        raise Unknown(self.cluster.missing(probe))

    @property
    def context(self) -> Context:
        return self.need(self.facts.context, "context")

    def need_the_jobs_own_context(self) -> None:
        """For what follows from the job's user, variables and limits, and not from the machine."""
        if self.job.node_only:
            raise Skip("it depends on the job, and a gate has no job in mind")
        if self.job.launch and self.job.launch.in_container and not self.context.container:
            raise Skip("the ranks have that of a container that the command starts")

    @property
    def twin(self) -> "Node | None":
        """An earlier node that is this very machine, under another name."""
        first = self.cluster.first_names[self.context.identity]
        return None if first.name == self.name else first

    @property
    def network(self) -> Network:
        return self.need(self.facts.network, "network")

    @property
    def host(self) -> HostResources:
        return self.need(self.facts.host, "host")

    @cached_property
    @lasting
    def nccl_version(self) -> settings.Version:
        return settings.version_of(self.facts.nccl.version if self.facts.nccl else None)

    @cached_property
    @lasting
    def settings(self) -> dict[str, Variable]:
        given = sourced(self.facts.env, "the rank's environment") if self.job.seating else self.job.env
        return settings.effective(given, self.facts.env, self.facts.nccl_files, self.nccl_version)

    @cached_property
    @lasting
    def env(self) -> dict[str, str]:
        return {name: variable.value for name, variable in self.settings.items()}

    def spelled(self, name: str) -> str:
        """`NAME=value (from its source)`, for a finding."""
        variable = self.settings[name]
        plain = variable.value.isprintable() and " " not in variable.value and not variable.value.startswith("=")
        return f"{name}={variable.value if plain else repr(variable.value)} (from {variable.source})"

    @cached_property
    @lasting
    def nccl_choice(self) -> interfaces.Choice:
        """Our model's, unless the job's own library said otherwise."""
        addresses = self.network.addresses
        modelled = interfaces.nccl_choice(addresses, self.env, self.nccl_version)
        library = self.facts.nccl
        if library and library.result in _NO_INTERFACE_RESULTS and modelled.addresses:
            return interfaces.Choice(problem="leaves the job's libnccl without an interface")
        said = [own for own in addresses if library and (own.interface, own.ip) == (library.interface, library.ip)]
        return interfaces.Choice((said[0],)) if said and said[0] != modelled.first else modelled

    @cached_property
    @lasting
    def gloo_choice(self) -> interfaces.Choice:
        value = self.env.get("GLOO_SOCKET_IFNAME", "")
        own_name = self.need(self.facts.own_name, "own_name") if len(value) < 2 else None
        return interfaces.gloo_choice(self.network.addresses, own_name, value)

    @cached_property
    @lasting
    def own_vendor(self) -> Vendor | None:
        return next((vendor for vendor in VENDORS.values() if vendor.is_in_sight(self.facts)), None)

    @cached_property
    def vendor(self) -> Vendor:
        """A node with no GPU in sight is judged for those that its profile expects, or that its peers have."""
        expected = (vendor for vendor in VENDORS.values() if vendor.makes(self.rules.expect.gpu_model or ""))
        return self.own_vendor or next(expected, None) or self.cluster.vendor

    @property
    def has_gpus(self) -> bool:
        """Or at least their driver."""
        return self.own_vendor is not None

    @cached_property
    @lasting
    def driver(self) -> DriverReading | None:
        return self.vendor.reading(self.facts)

    @cached_property
    @lasting
    def unchecked_accelerators(self) -> str:
        """Those of other makers, in words."""
        names = Counter(self.facts.gpu_bus.unchecked if self.facts.gpu_bus else ())
        return " + ".join(f"{number} × {name}" for name, number in names.items())

    @property
    def has_only_unchecked_accelerators(self) -> bool:
        return bool(self.unchecked_accelerators) and not (self.bus_ids or self.own_gpus)

    @cached_property
    @lasting
    def bus_ids(self) -> list[str]:
        """GPUs on the PCI bus, less those that another driver has, and cards of a model that ours doesn't take."""
        bus = self.facts.gpu_bus
        if bus is None:
            return []
        module = VENDORS[bus.vendor].module
        driven = {gpu.device_id for gpu in bus.gpus if gpu.driver == module}
        return [g.bus_id for g in bus.gpus if g.driver in (module, None) and (not driven or g.device_id in driven)]

    @cached_property
    @lasting
    def confined(self) -> bool:
        """Whether a container or a cgroup may be hiding GPUs. One that was given them all hides none."""
        bus, context = self.facts.gpu_bus, self.facts.context
        if self.vendor.denies_gpus(self.facts):
            return True
        # Slurm's plugins start containers of many kinds. A Prolog has a job's id too, but sees the whole node.
        enclosed = bool(context and (context.container or (context.slurm_job and not self.job.node_only)))
        return bool(bus and not self.job.all_gpus_given and self.vendor.withholds_gpus(self.facts, bus, enclosed))

    def need_gpus(self) -> None:
        if self.has_only_unchecked_accelerators:
            raise Skip(f"preflight cannot judge its {self.unchecked_accelerators}")
        if self.cluster.backend != "nccl" and not self.has_gpus:
            self.need(self.driver, self.vendor.probe)
            raise Skip("no NVIDIA or AMD GPU")

    @property
    def gpus(self) -> list[Gpu]:
        self.need_gpus()
        driver, started = self.need(self.driver, self.vendor.probe), self.vendor.has_started(self.facts)
        if not started and self.cluster.backend != "nccl":
            raise Skip("no GPU is at hand, and a Gloo job needs none")
        if not started or driver.unfinished:
            raise Unknown(f"{self.vendor.source} did not answer")
        return self.own_gpus

    @cached_property
    @lasting
    def own_gpus(self) -> list[Gpu]:
        return self.vendor.own_gpus(self.facts)

    @cached_property
    @lasting
    def visibility(self) -> Visibility:
        return self.vendor.visible(self.env, self.facts)

    @cached_property
    @lasting
    def jobs_gpus(self) -> list[Gpu]:
        """Those on which the ranks would land."""
        used = {device.gpu.index for device in self.visibility.devices[: self.ranks]}
        return [gpu for gpu in self.own_gpus if gpu.index in used]

    @cached_property
    @lasting
    def ranks(self) -> int:
        given = self.job.nproc_per_node or self.job.ranks_by_host.get(self.name)
        return given or len(self.visibility.devices) or (1 if self.cluster.multi_node else 2)

    @property
    def adapters(self) -> list[Adapter]:
        self.cluster.need_nccl()
        adapters = self.need(self.facts.adapters, "adapters")
        if not adapters:
            raise Skip("no RDMA adapter")
        return adapters

    @cached_property
    @lasting
    def has_efa(self) -> bool:
        return plugins.fabric_of(self.facts) is plugins.EFA

    @property
    def can_try_rdma(self) -> bool:
        return bool(self.open_rdma_ports) and not self.has_efa

    @property
    def rounds(self) -> list[list[Rank]]:
        """This node's ranks in each all-reduce that it took part in."""
        return self.cluster.ranks_by_host.get(self.name, [])

    @cached_property
    def _uuids_by_rank(self) -> dict[int, set[str]]:
        said = defaultdict(set)
        for rank in (rank for ranks in self.rounds for rank in ranks):
            if rank.gpu_uuid is not None:
                said[rank.local_rank].add(rank.gpu_uuid)
        return said

    def gpu_of(self, local_rank: int) -> Gpu | None:
        """The card that CUDA gave this rank, by the rank's own word where there is one: CUDA's order isn't NVML's."""
        said = self._uuids_by_rank.get(local_rank, set())
        for gpu in self.own_gpus if said else ():
            if any(uuid and uuid.partition("-")[2] in said for uuid in (gpu.uuid, *gpu.mig_uuids)):
                return gpu
        return next((device.gpu for device in self.visibility.devices[local_rank:]), None)

    @cached_property
    @lasting
    def admitted_rdma_ports(self) -> list[hca.AdapterPort]:
        """In any state. A gate can't see the plugins that jobs will bring."""
        return hca.admitted(self.facts, self.env, self.nccl_version, assume_plugin=self.job.node_only)

    @cached_property
    @lasting
    def rdma_ports(self) -> list[hca.AdapterPort]:
        """Those that NCCL would use, if verbs can open them."""
        return [nic for nic in self.admitted_rdma_ports if nic.active]

    @cached_property
    @lasting
    def open_rdma_ports(self) -> list[hca.AdapterPort]:
        return hca.opened(self.rdma_ports, self.facts.verbs, self.nccl_version)
