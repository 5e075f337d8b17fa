"""How the host is set up: its clock, and its PCIe switches."""

import statistics
from collections.abc import Iterator

from preflight.analysis.findings import NODE, Finding, Skip, passed, warn
from preflight.analysis.view import Cluster, Node, remembered
from preflight.facts import NOTHING
from preflight.judging.causes import caused
from preflight.judging.declare import node_check
from preflight.units import count


@remembered
def _usual_offset(cluster: Cluster) -> float:
    offsets = [node.facts.clock.ahead_seconds for node in cluster.nodes if node.facts.clock]
    return statistics.median(offsets + [0.0] * (len(offsets) < 3))


@node_check("host.clock", "Do the nodes' clocks agree?",
    blames=[NODE], needs=["clock"], disturbs=NOTHING)  # fmt: skip
def clock(node: Node) -> Iterator[Finding]:
    """Against the median of the nodes, so a wrong clock on this machine accuses nobody; with two nodes it breaks
    the tie. The time that the answer took is allowed for."""
    if len(node.cluster.nodes) < 2:
        raise Skip("too few nodes to compare")
    reading = node.need(node.facts.clock, "clock")
    off = reading.ahead_seconds - _usual_offset(node.cluster)
    if abs(off) - reading.uncertainty_seconds > node.rules.thresholds.clock_seconds:
        summary = f"the clock is {abs(off):.0f} s {'ahead of' if off > 0 else 'behind'} the others'"
        yield warn(NODE, summary, "start chrony or systemd-timesyncd")
    yield passed("clocks agree")


@node_check("host.acs", "Does PCIe access control send traffic between GPUs through the CPU?",
    blames=[NODE], needs=["gpu_bus"], disturbs=NOTHING, foresees=["acs"])  # fmt: skip
def acs(node: Node) -> Iterator[Finding]:
    """ACS on a PCIe switch slows peer-to-peer and GPUDirect traffic, or hangs it. Only root can read the setting, and
    virtual machines need it on."""
    node.cluster.need_nccl()
    bus = node.need(node.facts.gpu_bus, "gpu_bus")
    if bus.virtual_machine:
        raise Skip("a virtual machine needs ACS")
    if not any(gpu.path[2:-1] for gpu in bus.gpus):
        raise Skip("no GPU is behind a PCIe switch")
    if bus.redirecting_bridges is None:
        raise Skip("only root may read it")
    if bus.redirecting_bridges:
        summary = f"ACS is on at {count(len(bus.redirecting_bridges), 'PCIe switch port')} above the GPUs"
        yield caused("acs", summary, warn, node.vendor, evidence={"bridges": " ".join(bus.redirecting_bridges)})
    yield passed("ACS is off")
