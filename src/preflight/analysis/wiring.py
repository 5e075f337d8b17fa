"""Where the job's nodes and ports are in the site's topology, and which ports are on one rail."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

from preflight.analysis.ports import physical, ports_that_matter
from preflight.analysis.view import Cluster, Node, remembered
from preflight.job.hosts import parse_hosts
from preflight.job.topology.model import Plug, Topology
from preflight.models.hca import AdapterPort

Chain = tuple[str, ...]  # the switches above a port, from its leaf to the top
Rail = dict[str, AdapterPort]  # by host


def part_of(topology: Topology, cluster: Cluster) -> Topology:
    """What concerns these nodes, under the names that they and their adapters have here."""
    by_guid: dict[str, list[Plug]] = defaultdict(list)
    by_name: dict[str, list[Plug]] = defaultdict(list)
    for plug in topology.plugs:
        if plug.guid:
            by_guid[plug.guid.zfill(16)].append(plug)
        for name in {plug.host.lower(), _short(plug.host)} - {""}:
            by_name[name].append(plug)

    def plugs_of(node: Node) -> Iterator[Plug]:
        named = next(filter(None, map(by_name.get, _names(node))), [])
        if len(leaves := {plug.leaf for plug in named if not plug.port}) == 1:
            yield Plug(leaves.pop(), node.name)
        for adapter in node.facts.adapters or ():
            # An adapter's description often lacks the host's name, or has an old one.
            known = by_guid.get((adapter.guid or "").replace(":", ""))
            for plug in known or (plug for plug in named if plug.adapter == adapter.name):
                yield Plug(plug.leaf, node.name, adapter.name, plug.port)

    plugs = [plug for node in cluster.all_nodes.values() for plug in plugs_of(node)]
    used = {switch for leaf in {plug.leaf for plug in plugs} for switch in topology.chain(leaf)}
    return Topology(plugs, {switch: parent for switch, parent in topology.parents.items() if switch in used})


def _names(node: Node) -> Iterator[str]:
    """The surest first. A pod on its node's network is known by that node's address."""
    names = [parse_hosts([node.name])[0].name, *([node.facts.context.hostname] if node.facts.context else [])]
    yield from map(str.lower, names)
    yield from map(_short, names)
    yield from (address.ip for address in (node.facts.network.addresses if node.facts.network else ()))


def _short(name: str) -> str:
    short = name.lower().partition(".")[0]
    return name if short.isdecimal() else short


class Wiring:
    def __init__(self, topology: Topology) -> None:
        self._chain = cache(topology.chain)
        self._leaves = {(plug.host, plug.port and f"{plug.adapter}:{plug.port}"): plug.leaf for plug in topology.plugs}

    def chains(self, ports: Mapping[str, str]) -> dict[str, Chain]:
        """By host, for those whose place is known: that of the port, or else that of the whole node."""
        leaves = {host: self._leaves.get((host, port)) or self._leaves.get((host, 0)) for host, port in ports.items()}
        return {host: self._chain(leaf) for host, leaf in leaves.items() if leaf}


@remembered
def wiring_of(cluster: Cluster) -> Wiring:
    return Wiring(cluster.measurements.topology or Topology([], {}))


def rails_of(nodes: list[Node]) -> list[Rail]:
    """Ports are on one rail if they have the same place in their nodes, as NCCL assumes."""
    own = {node.name: sorted(physical(ports_that_matter(node)), key=_slot) for node in nodes}
    layouts = Counter(tuple((_slot(nic), nic.name) for nic in nics) for nics in own.values())
    usual = max(layouts, key=lambda layout: (layouts[layout], len(layout)), default=())
    by_slot, by_name = ({key: rail for rail, key in enumerate(keys)} for keys in _unzipped(usual))
    rails: dict[int, Rail] = defaultdict(dict)
    for host, nics in own.items():
        places = [by_slot.get(_slot(nic)) for nic in nics]
        if None in places:
            places = [by_name.get(nic.name) for nic in nics]
        for position, (place, nic) in enumerate(zip(places, nics, strict=True)):
            rails[position if place is None or None in places else place][host] = nic
    return [rails[number] for number in sorted(rails)]


def _unzipped(layout: tuple[tuple[str, str], ...]) -> tuple[list[str], list[str]]:
    return [slot for slot, _ in layout], [name for _, name in layout]


def _slot(nic: AdapterPort) -> str:
    return f"{nic.adapter.pci_path[-1]}:{nic.port.number}" if nic.adapter.pci_path else nic.name


def names_of(rail: Rail) -> dict[str, str]:
    return {host: nic.name for host, nic in rail.items()}
