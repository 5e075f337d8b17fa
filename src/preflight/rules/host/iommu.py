"""The IOMMU's part in traffic between GPUs."""

from collections.abc import Iterator

from preflight.agent.records.gpu import Gpu
from preflight.analysis.findings import NODE, Finding, Skip, passed, warn
from preflight.analysis.view import Node
from preflight.facts import NOTHING
from preflight.judging.declare import node_check
from preflight.models.settings import integer
from preflight.rules.gpu.devices import driver
from preflight.rules.gpu.links import on_an_nvlink_board


@node_check("host.iommu", "Does an IOMMU translate the traffic between GPUs?",
    blames=[NODE], needs=["gpus", "gpu_bus"], after=[driver], disturbs=NOTHING, foresees=["acs"])  # fmt: skip
def iommu(node: Node) -> Iterator[Finding]:
    """On bare metal CUDA does not support peer-to-peer traffic over PCIe through an IOMMU that translates, and NCCL
    often hangs on it. GPUs that use NVLink are not concerned, nor those without peer-to-peer, as most GeForce cards.
    RCCL asks for iommu=pt whatever links the GPUs have, except on HPE Cray's kernels."""
    node.cluster.need_nccl()
    bus = node.need(node.facts.gpu_bus, "gpu_bus")
    if bus.virtual_machine:
        raise Skip("a virtual machine needs its IOMMU")
    always = node.vendor.needs_passthrough(node.facts)
    used = {gpu.index for gpu in node.jobs_gpus}
    peers = {gpu.bus_id for gpu in node.gpus if gpu.index in used and (always or _has_peers_over_pcie(node, gpu))}
    turned_off = integer(node.env.get("NCCL_P2P_DISABLE"), 0) or node.env.get("NCCL_P2P_LEVEL") in ("LOC", "NVL", "0")
    if not always and (len(peers) < 2 or turned_off):
        raise Skip("the job has no peer-to-peer traffic over PCIe")
    modes = {gpu.iommu for gpu in bus.gpus if gpu.bus_id in peers and gpu.iommu}
    if not modes:
        raise Skip("the kernel shows no IOMMU for the GPUs")
    if any(mode.startswith("DMA") for mode in modes):
        summary = "the IOMMU translates for the GPUs, which can hang their peer-to-peer traffic"
        meanwhile = "" if always else ", or turn the IOMMU off; until then, set NCCL_P2P_DISABLE=1"
        yield warn(NODE, summary, f"boot with iommu=pt{meanwhile}")
    yield passed("the IOMMU passes the GPUs' traffic through")


def _has_peers_over_pcie(node: Node, gpu: Gpu) -> bool:
    allowed = "GeForce" not in (gpu.name or "") if gpu.peer_to_peer is None else gpu.peer_to_peer
    return allowed and not any(gpu.nvlinks or ()) and not on_an_nvlink_board(node, gpu)
