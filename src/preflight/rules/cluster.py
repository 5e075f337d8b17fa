"""The odd node out."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from preflight.analysis.findings import JOB, NODE, Blame, Finding, Skip, fail, passed, warn
from preflight.analysis.ports import ports_that_matter
from preflight.analysis.routes import routes_of
from preflight.analysis.view import MIN_TO_COMPARE, Cluster, Node, majority
from preflight.facts import NOTHING
from preflight.job.hosts import fold
from preflight.judging.declare import cluster_check, first_failed
from preflight.models.settings import NEWEST, dotted
from preflight.rules.gpu.devices import driver
from preflight.rules.rdma.devices import devices, selection
from preflight.rules.rdma.ports import ports

# Ranks that disagree on these pick different algorithms or transports, and hang.
_MUST_AGREE = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_NET", "NCCL_BUFFSIZE", "NCCL_SOCKET_FAMILY")
_PER_NODE = (
    "NCCL_SOCKET_IFNAME",
    "NCCL_IB_HCA",
    "NCCL_IB_GID_INDEX",
    "NCCL_HOSTID",
    "NCCL_DEBUG",
    "NCCL_TOPO",
    "NCCL_CONF",
    "NCCL_IB_DISABLE",
)


@dataclass(frozen=True)
class Trait:
    name: str
    of: Callable[[Node], str | None]  # None takes the node out of the comparison
    blame: Blame
    breaks_the_job: bool = False
    matters_between_two: bool = False  # although neither is the odd one


@cluster_check("cluster.consistency", "Is any node the odd one out?",
    blames=[NODE, JOB], needs=["gpus", "adapters", "nccl", "nccl_files"], consults=[driver, devices, ports, selection],
    disturbs=NOTHING, foresees=["version-mismatch"])  # fmt: skip
def consistency(cluster: Cluster, nodes: list[Node]) -> Iterator[Finding]:
    """The minority is named against the majority, for the driver, GPU model, torch, NCCL, firmware, link layer, MTU
    and NCCL's settings. Only what breaks a job fails: NCCL's version, the link layer, and a few settings. Two
    nodes are compared for those, the GPU model and torch, and neither is blamed."""
    compared = []
    for trait in _traits(cluster):
        values = {node.name: value for node in nodes if (value := trait.of(node)) is not None}
        if len(values) >= (2 if trait.breaks_the_job or trait.matters_between_two else MIN_TO_COMPARE):
            compared.append(trait.name)
            yield from _differences(trait, values)
    if not compared or len(nodes) < MIN_TO_COMPARE:
        raise Skip("too few nodes to compare")
    yield passed("the nodes are alike", evidence={"compared": ", ".join(compared)})


def _differences(trait: Trait, values: dict[str, str]) -> Iterator[Finding]:
    problem = fail if trait.breaks_the_job else warn
    groups = defaultdict(list)
    for host, value in values.items():
        groups[value].append(host)
    if (usual := majority(values.values())) is not None:
        for value, hosts in groups.items():
            if value != usual:
                summary = f"{trait.name} is {value}, and {usual} on most nodes"
                yield problem(trait.blame, summary, "make it the same as on the others", hosts=hosts)
    elif len(groups) > 1:
        spread = "; ".join(f"{value} on {fold(hosts)}" for value, hosts in list(groups.items())[:8])
        sides = sorted(groups.values(), key=len, reverse=True) if trait.breaks_the_job else []
        fix = "make it the same everywhere"
        yield problem(JOB, f"{trait.name} differs: {spread}", fix, hosts=list(values), sides=sides)


def _traits(cluster: Cluster) -> Iterator[Trait]:
    addresses = routes_of(cluster).addresses

    def mtu(node: Node) -> str | None:
        usable = node.name in addresses and addresses[node.name].interface != "lo"
        interface = node.network.interfaces.get(addresses[node.name].interface) if usable else None
        return str(interface.mtu) if interface and interface.mtu else None

    yield Trait("the driver", lambda node: node.driver.driver if node.driver else None, NODE)
    yield Trait("the GPUs' partitioning", lambda node: _joined(gpu.partitioning for gpu in node.jobs_gpus), JOB)
    yield Trait("the GPU model", _gpu_model, JOB, matters_between_two=True)
    yield Trait("torch", _torch_version, JOB, matters_between_two=True)
    yield Trait("the MTU", mtu, NODE)
    if cluster.backend != "nccl":
        return
    if len({node.vendor for node in cluster.nodes}) > 1:
        yield Trait("the GPUs' maker", lambda node: node.vendor.name if node.has_gpus else None, JOB, True)
    yield Trait(
        cluster.vendor.library,
        lambda node: None if node.nccl_version == NEWEST else dotted(node.nccl_version),
        JOB,
        True,
    )
    yield Trait("the link layer", _link_layer, JOB, True)
    for model in sorted({adapter.model or "" for node in cluster.nodes for adapter in node.facts.adapters or []}):
        yield Trait(f"the firmware of {model or 'the adapters'}", _firmware(model), NODE)
    for name in sorted(
        {name for node in cluster.nodes for name in node.env if name.startswith(("NCCL_", cluster.vendor.library))}
    ):
        if not name.startswith(_PER_NODE):
            yield Trait(name, _setting(name), JOB, name in _MUST_AGREE)


def _joined(values: Iterator[str | None]) -> str | None:
    return " + ".join(sorted(set(filter(None, values)))) or None


def _gpu_model(node: Node) -> str | None:
    return _joined(gpu.name for gpu in node.jobs_gpus)


def _torch_version(node: Node) -> str | None:
    return node.facts.torch.version if node.facts.torch else None


def _link_layer(node: Node) -> str | None:
    """A node that silently falls back to TCP can't talk to those that don't."""
    if node.facts.adapters is None or "verbs" in node.facts.troubles or first_failed(node, consistency.consults):
        return None
    if node.has_efa:
        return "EFA"
    layers = {nic.port.link_layer for nic in ports_that_matter(node)} if node.open_rdma_ports else set()
    return "InfiniBand" if "InfiniBand" in layers else "RoCE" if layers else "TCP"


def _firmware(model: str) -> Callable[[Node], str | None]:
    return lambda node: _joined(
        adapter.firmware for adapter in node.facts.adapters or [] if (adapter.model or "") == model
    )


def _setting(name: str) -> Callable[[Node], str | None]:
    def of(node: Node) -> str | None:
        if node.facts.nccl_files is None:
            return None
        value = node.env.get(name)
        return "unset" if value is None else repr(value.lower() if name in _MUST_AGREE else value)

    return of
