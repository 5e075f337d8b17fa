"""A node's RDMA ports: which are its own, which are one cable, and which sit beside which GPU."""

from collections import Counter
from collections.abc import Iterable

from preflight.agent.records.gpu import PciGpu
from preflight.analysis.view import Node, lasting
from preflight.models import hca
from preflight.models.hca import AdapterPort


@lasting
def own_ports(node: Node) -> list[AdapterPort]:
    """In any state. A container's sysfs also shows the adapters that it wasn't given; a gate answers for them all."""
    every = list(hca.all_ports(node.facts.adapters or []))
    given_some = node.facts.context and node.facts.context.container and not node.job.node_only
    return (given_some and [nic for nic in every if hca.opens(node.facts.verbs, nic)]) or every


def physical(ports: Iterable[AdapterPort]) -> list[AdapterPort]:
    """One for each cable: the physical function's, or else the best of its virtual functions'."""
    ports = list(ports)
    ranked = sorted(ports, key=lambda nic: (not nic.adapter.physical_function, nic.active, nic.gigabits))
    best = {nic.cable: nic for nic in ranked}
    return [nic for nic in ports if best[nic.cable] is nic]


@lasting
def bus_gpus(node: Node) -> list[PciGpu]:
    """The machine's, whichever the job has."""
    ids = set(node.bus_ids)
    return [gpu for gpu in node.facts.gpu_bus.gpus if gpu.bus_id in ids] if node.facts.gpu_bus else []


@lasting
def job_gpus(node: Node) -> list[PciGpu]:
    """By local rank."""
    by_id = {gpu.bus_id: gpu for gpu in bus_gpus(node)}
    used = (device.gpu.bus_id for device in node.visibility.devices[: node.ranks])
    return [by_id[bus_id] for bus_id in used if bus_id in by_id]


def beside(gpus: list[PciGpu], ports: Iterable[AdapterPort]) -> list[AdapterPort]:
    """Those that share a PCIe switch with one of the GPUs. Going through the CPU is equally far for all."""
    root_ports = [gpu.path[:2] for gpu in gpus if len(gpu.path) > 2]
    return [nic for nic in ports if nic.adapter.pci_path[:2] in root_ports]


def nearest(gpu: PciGpu, ports: list[AdapterPort]) -> list[AdapterPort]:
    """Of those on the GPU's own switch. Of equally near ones, NCCL takes the fastest."""
    if len(ports := beside([gpu], ports)) < 2:
        return ports
    merit = {nic.name: (_common_depth(gpu.path, nic.adapter.pci_path), nic.gigabits) for nic in ports}
    best = max(merit.values(), default=None)
    return [nic for nic in ports if merit[nic.name] == best]


@lasting
def nearest_by_rank(node: Node) -> list[list[AdapterPort]]:
    """The open ports on the own switch of each rank's GPU."""
    return [nearest(gpu, node.open_rdma_ports) for gpu in job_gpus(node)]


@lasting
def preferred_ports(node: Node) -> list[AdapterPort]:
    """Those nearest the job's GPUs. A GPU whose own port is down goes through those of the job's other GPUs, and one
    that has none through the fastest, another GPU's if possible."""
    ports, gpus = node.open_rdma_ports or node.rdma_ports, job_gpus(node)
    near = nearest_by_rank(node) if node.open_rdma_ports else [nearest(gpu, ports) for gpu in gpus]
    names = {nic.name for nics in near for nic in nics}
    if not (names and all(beside([gpu], own_ports(node)) for gpu in gpus)):
        fastest = _fastest(ports)
        names |= {nic.name for nic in beside(bus_gpus(node), fastest) or fastest}
    return [nic for nic in ports if nic.name in names]


@lasting
def ports_that_matter(node: Node) -> list[AdapterPort]:
    """Those that the job names, or else those that NCCL prefers."""
    ports = node.open_rdma_ports or node.rdma_ports
    named = node.env.get("NCCL_IB_HCA", "").removeprefix("=")
    listed = set() if named.startswith("^") else {item.partition(":")[0] for item in named.split(",")}
    return ports if any(nic.adapter.name in listed for nic in ports) else preferred_ports(node)


def compute_ports(node: Node, good: list[AdapterPort]) -> list[AdapterPort]:
    """The cables, in any state, that are of a kind with the good ones which serve the GPUs: beside a GPU if those are,
    and of their commonest link layer."""
    cables, gpus = physical(own_ports(node)), bus_gpus(node)
    if near := beside(gpus, good):
        cables, good = beside(gpus, cables), near
    layers = Counter(nic.port.link_layer for nic in good)
    return [nic for nic in cables if not layers or nic.port.link_layer == layers.most_common(1)[0][0]]


def down_beside(node: Node, gpus: list[PciGpu]) -> list[AdapterPort]:
    """The ports that are down, of those that the job admits, beside such of these GPUs as have no fast one left."""
    own = {nic.name for nic in own_ports(node)}
    near = beside(bus_gpus(node), physical(nic for nic in node.admitted_rdma_ports if nic.name in own))
    fast = _fastest([nic for nic in near if nic.active])
    return beside([gpu for gpu in gpus if not beside([gpu], fast)], [nic for nic in near if not nic.active])


def _fastest(ports: list[AdapterPort]) -> list[AdapterPort]:
    top = max((nic.gigabits for nic in ports), default=0)
    return [nic for nic in ports if nic.gigabits == top]


def _common_depth(a: list[str], b: list[str]) -> int:
    return next((depth for depth, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
