"""What RDMA traffic will meet on the node: its GID, its way to the GPU, and errors on the wire."""

from collections.abc import Iterator

from preflight.agent.records.rdma import GpuDirect
from preflight.analysis.findings import JOB, NODE, Finding, Skip, passed, warn
from preflight.analysis.ports import ports_that_matter
from preflight.analysis.view import Node
from preflight.facts import NOTHING
from preflight.judging.declare import node_check
from preflight.models import gid
from preflight.models.settings import NEWEST, dotted, integer
from preflight.rules.gpu.devices import driver
from preflight.rules.rdma.common import fatal, ports_in_use

_STUCK_AT = {"link_downed": 255, "link_error_recovery": 255, "local_link_integrity_errors": 15}


@node_check("rdma.gid", "Does the GID that NCCL would pick on each RoCE port work across a network?",
    blames=[NODE, JOB], needs=["adapters"], disturbs=NOTHING, foresees=["rdma-connect"])  # fmt: skip
def gid_choice(node: Node) -> Iterator[Finding]:
    """NCCL before 2.21.5 takes entry 0, which is link-local. A fixed NCCL_IB_GID_INDEX is used unchecked, though
    the table differs between nodes and in containers."""
    ports_in_use(node)
    ports = [nic for nic in ports_that_matter(node) if nic.port.link_layer == "Ethernet"]
    if not ports:
        raise Skip("no RoCE port")
    if not any(nic.port.gids for nic in ports):
        raise Skip("the GID tables cannot be read")
    fixed = integer(node.env.get("NCCL_IB_GID_INDEX"), -1) >= 0
    for nic in ports:
        number = gid.index(nic.port, node.env, node.nccl_version)
        chosen, best = gid.entry(nic.port, number), gid.entry(nic.port, gid.automatic(nic.port, {}))
        subject = node.spelled("NCCL_IB_GID_INDEX") if fixed else f"NCCL's choice, GID {number},"
        good = best if best and gid.usable(best) and best.roce_version != 1 else None
        fix = f"give the interface of {nic.name} an IP address"
        if good:
            chooses_well = fixed and node.nccl_version >= (2, 21, 5)
            fix = "unset NCCL_IB_GID_INDEX" if chooses_well else f"export NCCL_IB_GID_INDEX={good.index}"
        if chosen is None:
            yield fatal(node, JOB, f"{subject} is empty on {nic.name}", fix, device=nic.name)
        elif not gid.usable(chosen) or chosen.roce_version == 1:
            kind = "RoCE v1" if chosen.roce_version == 1 else "link-local"
            summary = f"{subject} is {kind} on {nic.name}, and crosses no router"
            yield warn(JOB if good else NODE, summary, fix, device=nic.name)
    assumed = node.nccl_version == NEWEST and not (fixed or node.job.node_only)
    proviso = ", if NCCL is 2.21.5 or newer; its version is not known" if assumed else ""
    yield passed(f"routable RoCE v2 GIDs{proviso}")


@node_check("rdma.gpudirect", "Can the adapters reach GPU memory directly?",
    blames=[NODE, JOB], needs=["gpu_bus", "verbs"], after=[driver], disturbs=NOTHING, foresees=["acs"])  # fmt: skip
def gpudirect(node: Node) -> Iterator[Finding]:
    """Through nvidia-peermem or through DMA-BUF; either is enough. With neither, every message is copied through
    the host's memory. CUDA has the last word on what the GPU supports, and is asked only before an all-reduce. RCCL
    goes through amdgpu's peer memory, and uses DMA-BUF only with NCCL_DMABUF_ENABLE=1."""
    ports_in_use(node)
    hardware = {nic.adapter.name for nic in ports_that_matter(node) if nic.adapter.driver}
    said, vendor, ways = node.facts.gpudirect or GpuDirect(), node.vendor, node.vendor.direct_rdma
    if not hardware or not node.gpus:
        raise Skip("this hardware has no GPUDirect RDMA")
    if said.rdma is False:
        raise Skip("CUDA says that this GPU has no GPUDirect RDMA")
    if said.rdma is None and any(part in (node.gpus[0].name or "") for part in ways.lacking):
        raise Skip("this hardware has no GPUDirect RDMA")

    def through(way: str, confirmed: bool | None) -> Finding:
        unconfirmed = f"{way} is in place; {vendor.runtime} has not confirmed GPUDirect"
        return passed(f"GPUDirect through {way}" if confirmed else unconfirmed)

    bus, verbs = node.need(node.facts.gpu_bus, "gpu_bus"), node.need(node.facts.verbs, "verbs")
    releases = [ways.marks[mark] for mark in bus.peer_memory]
    if node.facts.peer_memory_symbol or any(first <= node.nccl_version <= last for first, last in releases):
        yield through("peermem", said.rdma)
        return
    if not node.open_rdma_ports:
        raise Skip("verbs can open no adapter")
    setting = node.env.get("NCCL_DMABUF_ENABLE")
    wanted = integer(setting, ways.dma_buf_by_default or node.job.node_only)  # any job may turn it on
    exports = vendor.exports_dma_buf(node.facts) if said.dma_buf is None else said.dma_buf
    has_dma_buf = node.nccl_version >= (2, 13, 4) and exports and hardware.intersection(verbs.dma_buf)
    if wanted and has_dma_buf:
        yield through("DMA-BUF", said.rdma and said.dma_buf)
    elif ways.also_by_symbol and node.facts.peer_memory_symbol is None:
        raise Skip("only the kernel's symbols could show peer memory, and they were not read")
    elif has_dma_buf and not ways.dma_buf_by_default:
        summary = f"there is no {ways.module} and DMA-BUF is off, so RDMA goes through the host's memory"
        yield warn(JOB, summary, "export NCCL_DMABUF_ENABLE=1")
    elif node.has_efa:
        raise Skip("EFA's driver has its own way to GPU memory, which was not tried")
    elif newer := [first for first, _ in releases if first > node.nccl_version]:
        summary = f"NCCL {dotted(node.nccl_version)} overlooks this peermem, so RDMA goes through the host's memory"
        yield warn(JOB, summary, f"use NCCL {dotted(max(newer))} or newer")
    else:
        summary = f"neither {ways.module} nor DMA-BUF is available, so RDMA goes through the host's memory"
        yield warn(NODE, summary, ways.fix)


@node_check("rdma.counters", "Are errors rising on a port?",
    blames=[NODE], needs=["counters", "counters_later"], disturbs=NOTHING, foresees=["rdma-link"])  # fmt: skip
def counters(node: Node) -> Iterator[Finding]:
    """Link errors are read at the start of the check and at its end. Lifetime totals say nothing: healthy ports
    carry large ones. A counter that is stuck at its maximum can't be judged, and is listed."""
    names = [nic.name for nic in ports_in_use(node)]
    before = node.need(node.facts.counters, "counters")
    if not any(name in before for name in names):
        raise Skip("the adapters show no error counters")
    after = node.need(node.facts.counters_later, "counters")
    stuck = []
    for name in (name for name in names if name in before):
        rises = {counter: after.get(name, {}).get(counter, value) - value for counter, value in before[name].items()}
        stuck += [
            f"{name} {counter}" for counter, value in before[name].items() if value == _STUCK_AT.get(counter, 65535)
        ]
        if rising := {counter: rise for counter, rise in rises.items() if rise > 0}:
            summary = f"{', '.join(rising)} rose on {name} during the check"
            yield warn(NODE, summary, "clean, reseat or replace the cable", device=name, evidence=rising)
    yield passed("no error counter rises", evidence={"stuck at their maximum": stuck} if stuck else {})
