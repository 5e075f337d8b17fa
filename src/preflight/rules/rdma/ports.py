"""Are the RDMA ports that the job counts on up, and at their rate?"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from preflight.analysis.findings import JOB, LINK, NODE, Finding, Skip, Unknown, passed, warn
from preflight.analysis.ports import beside, bus_gpus, down_beside, own_ports, physical
from preflight.analysis.view import Cluster, Node, lasting, majority, remembered
from preflight.facts import NOTHING
from preflight.judging.declare import node_check
from preflight.models import hca
from preflight.models.hca import AdapterPort
from preflight.models.name_list import NameList
from preflight.rules.rdma.common import FIND_THE_ADAPTER, RESEAT_CABLE, fatal, why_down
from preflight.rules.rdma.expected import short_of_the_profile
from preflight.units import count


def _rates(cluster: Cluster) -> dict[str, Counter[float | None]]:
    """By port, how many nodes have it at each rate. None is down."""
    rates: dict[str, Counter[float | None]] = defaultdict(Counter)
    for node in cluster.nodes:
        for nic in own_ports(node):
            rates[nic.name][nic.gigabits if nic.active else None] += 1
    return rates


@remembered
def _usual_states(cluster: Cluster) -> dict[str, tuple[float | None, bool | None, bool]]:
    """By port: the usual rate, whether it is usually up, and whether it is down on all of several nodes."""
    return {
        name: (
            majority(rates),
            majority({True: rates.total() - rates[None], False: rates[None]}),
            rates[None] == rates.total() > 1,
        )
        for name, rates in _rates(cluster).items()
    }


@node_check("rdma.ports", "Are the ports that count active and at full rate?",
    blames=[NODE, LINK, JOB], needs=["adapters"], disturbs=NOTHING, foresees=["rdma-link"], headline=1)  # fmt: skip
def ports(node: Node) -> Iterator[Finding]:
    """NCCL silently drops a port that is down. That fails if NCCL_IB_HCA names the port, the profile expects it, or it
    was the node's last while its peers have theirs. It is a warning if most peers have it up, or most other GPUs have
    theirs. Uncabled and storage ports are ignored, and can't stand in for a port beside a GPU. Virtual functions count
    as their physical port. A container answers for the adapters that it was given, and its GPUs' share of a profile."""
    node.cluster.need_nccl()
    if short := short_of_the_profile(node):
        yield short
        return
    if node.adapters and not node.admitted_rdma_ports:
        raise Skip("NCCL would use no RDMA port")
    yield from _fewer_than_its_peers(node)
    own = {nic.name for nic in own_ports(node)}
    admitted = [nic for nic in node.admitted_rdma_ports if nic.name in own]
    cables = physical(admitted)
    missed = [] if all(nic.active for nic in admitted) else _missed_by_a_gpu(node, cables)
    wanted = hca.wanted(node.env, node.nccl_version)
    for nic in admitted:
        port, named = nic.port, _is_named(wanted, nic)
        usual, usually_up, down_everywhere = _usual_states(node.cluster)[nic.name]
        if port.state is None and named:
            raise Unknown(f"the state of {nic.name} cannot be read")
        if named and down_everywhere and port.state != "INIT":
            summary = f"NCCL_IB_HCA names {nic.name}, which is down on every node"
            yield fatal(node, JOB, summary, "take it off the list", device=nic.name)
        elif named and not nic.active:
            blame, state, fix = why_down(nic)
            yield fatal(node, blame, f"{state}, and NCCL_IB_HCA names it", fix, device=nic.name)
        elif not any(nic is cable for cable in cables):
            continue
        elif not nic.active and usually_up and not any(other.active for other in cables):
            blame, state, fix = why_down(nic)
            summary = f"{state}, and no other is up, so NCCL would use TCP where its peers use RDMA"
            yield fatal(node, blame, summary, fix, device=nic.name)
        elif not nic.active and (usually_up or (nic in missed and not down_everywhere)):
            blame, state, fix = why_down(nic)
            reason = "most peers have it up" if usually_up else "leaves its GPU without the port that the others have"
            yield warn(blame, f"{state}, and {reason}", fix, device=nic.name)
        elif nic.active and usual and 0 < nic.gigabits < usual:
            summary = f"{nic.name} runs at {nic.gigabits:g} Gb/s, and at {usual:g} on most peers"
            yield warn(NODE, summary, RESEAT_CABLE, device=nic.name)
    speeds = Counter(nic.gigabits for nic in cables if nic.active)
    if not speeds:
        raise Skip("no port is up, and none is expected to be")
    yield passed(" + ".join(f"{number} × {rate:g} Gb/s" for rate, number in speeds.most_common()))


@remembered
def _usual_cables(cluster: Cluster) -> tuple[int, int] | None:
    return majority(_for_the_gpus(node) for node in cluster.nodes)


@lasting
def _for_the_gpus(node: Node) -> tuple[int, int]:
    """How many GPUs the machine has, and how many ports, in any state, beside them."""
    gpus = bus_gpus(node)
    return len(gpus), len(beside(gpus, physical(hca.all_ports(node.facts.adapters or []))))


def _fewer_than_its_peers(node: Node) -> Iterator[Finding]:
    """An adapter that has fallen off the bus leaves no port that is down. A container may be shown only some."""
    (gpus, cables), usual = _for_the_gpus(node), _usual_cables(node.cluster)
    if usual and gpus == usual[0] and cables < usual[1] and not node.context.container:
        yield warn(
            NODE, f"has {count(cables, 'port')} beside its GPUs, and most peers have {usual[1]}", FIND_THE_ADAPTER
        )


def _is_named(wanted: NameList, nic: AdapterPort) -> bool:
    """An adapter's name alone is content with any one of its ports."""
    if wanted.inverted or not any(item.name == nic.adapter.name for item in wanted.items):
        return False
    sibling_up = any(other.state == "ACTIVE" for other in nic.adapter.ports)
    return not sibling_up or any(item.port == nic.port.number for item in wanted.items)


def _missed_by_a_gpu(node: Node, cables: list[AdapterPort]) -> list[AdapterPort]:
    """Sites cable a half or a quarter of the ports on purpose, so only a minority of GPUs can be missing theirs."""
    gpus, active = bus_gpus(node), [nic for nic in cables if nic.active]
    served = sum(bool(beside([gpu], active)) for gpu in gpus)
    return [nic for nic in down_beside(node, gpus) if nic.port.state] if 2 * served > len(gpus) else []
