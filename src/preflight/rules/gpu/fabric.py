"""The NVSwitch fabric, within a node and across a rack."""

import re
from collections import defaultdict

from preflight.agent.records.gpu import Gpu
from preflight.analysis.findings import JOB, NODE, Finding, fail, warn
from preflight.analysis.view import Cluster, Node, majority, remembered
from preflight.facts import NOTHING
from preflight.judging.causes import caused
from preflight.judging.gpus import REBOOT, NoReading, gpu_check
from preflight.models.settings import integer
from preflight.rules.gpu.devices import driver, lost

_STATES = {1: "has not started to register", 2: "is still registering"}
_REGISTERED = 3
_IN_A_RACK = re.compile(r"\bGB\d00\b")  # these trays run no Fabric Manager
_ASK_THE_RACK = "have the rack's NVLink switches and their controller (NMX-C) checked"
# The parts of NVML's health mask, gravest first: its shift, its width, and the values that mean trouble.
_TROUBLES = (
    (8, 0xF, range(2, 16), fail, "is wrongly configured for the NVSwitch fabric"),
    (4, 0x3, [1], fail, "has an unhealthy route in the NVSwitch fabric"),
    (0, 0x3, [1], warn, "has less than its full bandwidth in the NVSwitch fabric"),
    (2, 0x3, [1], warn, "is recovering a route in the NVSwitch fabric"),
    (6, 0x3, [1], warn, "is recovering from a timeout in the NVSwitch fabric"),
)


def gpus_on_board(node: Node) -> int:
    """With those that a container hides."""
    return max(len(node.own_gpus), len(node.bus_ids))


@remembered
def _boards_in_a_fabric(cluster: Cluster) -> set[tuple[str | None, int]]:
    """The same model also comes four to a board, or alone in a virtual machine, with no switch."""
    return {
        (gpu.name, gpus_on_board(node))
        for node in cluster.nodes
        for gpu in node.own_gpus
        if gpu.fabric_state == _REGISTERED
    }


@remembered
def _cliques(cluster: Cluster) -> dict[str, list[int | None]]:
    """That of each node, by rack."""
    racks = defaultdict(list)
    for node in cluster.nodes:
        for rack, clique in {(gpu.fabric_cluster, gpu.fabric_clique) for gpu in node.own_gpus}:
            if rack:
                racks[rack].append(clique)
    return dict(racks)


@gpu_check("gpu.fabric", "Has each GPU joined the NVSwitch fabric, and is it well there?",
    blames=[NODE, JOB], needs=["gpus", "gpu_bus"], after=[driver], consults=[lost], disturbs=NOTHING,
    foresees=["fabric-manager"], fine="the fabric is up", reads="fabric")  # fmt: skip
def fabric(node: Node, gpu: Gpu) -> Finding | None:
    """From Hopper on. Until a GPU is registered, CUDA fails on it with error 802. One that knows of no fabric fails
    if others on the same kind of board are in one. Where NVLink joins the nodes of a rack, the job is warned if they
    are in different partitions, or if it has no IMEX channel."""
    if not (found := _trouble(node, gpu)):
        if not gpu.fabric_state:
            raise NoReading
        return _between_nodes(node, gpu)
    if len(node.gpus) > 1 and all(_outside(node, own) for own in node.gpus):  # one cause
        found.summary, found.hosts = "no GPU has joined the NVSwitch fabric", [node.name]
    elif len(node.gpus) > 1 and all(_trouble(node, own) == found for own in node.gpus):
        found.summary, found.hosts = f"every GPU {found.summary}", [node.name]
    return found


def _trouble(node: Node, gpu: Gpu) -> Finding | None:
    in_a_rack = _IN_A_RACK.search(gpu.name or "")
    if summary := _outside(node, gpu):
        return (
            fail(NODE, summary, f"{REBOOT}; if this stays, {_ASK_THE_RACK}")
            if in_a_rack
            else caused("fabric-manager", summary)
        )
    for shift, width, bad, problem, summary in _TROUBLES:
        if (gpu.fabric_health or 0) >> shift & width in bad:
            fix = _ASK_THE_RACK if in_a_rack else f"read /var/log/fabricmanager.log; if this stays, {REBOOT}"
            return problem(NODE, summary, fix)
    return None


def _outside(node: Node, gpu: Gpu) -> str | None:
    if gpu.fabric_state in _STATES:
        return f"{_STATES[gpu.fabric_state]} with the NVSwitch fabric"
    if gpu.fabric_state:
        return f"could not join the NVSwitch fabric (status {gpu.fabric_status})" if gpu.fabric_status else None
    knows_none = gpu.fabric_state == 0 or node.vendor.lacks(gpu, "fabric")
    if knows_none and not gpu.mig_enabled and (gpu.name, gpus_on_board(node)) in _boards_in_a_fabric(node.cluster):
        return "knows of no NVSwitch fabric, while its peers are in one"
    return None


def _between_nodes(node: Node, gpu: Gpu) -> Finding | None:
    cliques = _cliques(node.cluster).get(gpu.fabric_cluster or "", [])
    if len(cliques) < 2 or node.cluster.backend != "nccl" or not integer(node.env.get("NCCL_MNNVL_ENABLE"), 1):
        return None
    if len(set(cliques)) > 1 and gpu.fabric_clique != majority(cliques):
        summary = f"is in NVLink partition {gpu.fabric_clique}, so NCCL reaches others of its rack over the network"
        return warn(JOB, summary, "choose nodes of one partition, or have the partitions changed", hosts=[node.name])
    if node.facts.gpu_bus and node.facts.gpu_bus.imex_channels == 0:
        summary = "has no IMEX channel, which NCCL needs for NVLink between nodes"
        fix = "give the job one (Slurm: switch/nvidia_imex; Kubernetes: a ComputeDomain), or set NCCL_MNNVL_ENABLE=0"
        return warn(JOB, summary, fix, hosts=[node.name])
    return None
