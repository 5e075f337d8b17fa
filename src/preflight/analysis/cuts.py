"""The parts of the fabric that explain why pairs of nodes don't connect."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from preflight.analysis.attribution import Pair
from preflight.analysis.fabric import Fabric
from preflight.analysis.pairing import Way
from preflight.analysis.routes import routes_of
from preflight.analysis.suspects import Lane, Suspect
from preflight.analysis.view import Cluster, remembered
from preflight.analysis.wiring import names_of, rails_of, wiring_of
from preflight.facts import RdmaTrial


@remembered
def tcp_cuts(cluster: Cluster) -> list[Suspect]:
    """Where nothing works at all, a setting is likelier than a switch."""
    routes = routes_of(cluster)
    ports = {host: address.interface for host, address in routes.addresses.items()}
    chains = wiring_of(cluster).chains(dict.fromkeys(ports, ""))
    lane = Lane(0, 1, ports, chains, *_ways(routes.results(routes.addresses)))
    return lane.explain(lane.bad)[0] if lane.good and lane.bad else []


@remembered
def rdma_cuts(cluster: Cluster) -> list[Suspect]:
    """A pair that works counts as good on every rail. How its ports are cabled is another question."""
    tried = {host for trial in cluster.measurements.rdma for host in (trial.a, trial.b)}
    nodes = [node for node in cluster.nodes if node.name in tried]
    fabric = Fabric(cluster, [node.name for node in nodes])
    if all(fabric.results.values()):
        return []
    lanes, rails = [], rails_of(nodes)
    failed = {ends: trial for ends, trial in fabric.trials.items() if not fabric.results[ends]}

    def results(trials: Mapping[Pair, RdmaTrial], ports: Mapping[str, str]) -> Iterator[tuple[Pair, bool]]:
        for (a, b), trial in trials.items():
            if a != b and ports.get(a) in trial.ports_a and ports.get(b) in trial.ports_b:
                error = trial.errors[trial.ports_a.index(ports[a])][trial.ports_b.index(ports[b])]
                yield (a, b), fabric.results[a, b] or not error

    names = list(map(names_of, rails))
    if not any(worked for ports in names for _, worked in results(fabric.trials, ports)):
        return []
    for number, ports in enumerate(names):
        if not all(worked for _, worked in results(failed, ports)):
            ways = _ways(dict(results(fabric.trials, ports)))
            lanes.append(Lane(number, len(rails), ports, wiring_of(cluster).chains(ports), *ways))
    return [suspect for lane in lanes for suspect in lane.explain(lane.bad)[0]]


def _ways(results: Mapping[Pair, bool]) -> Iterable[set[Way]]:
    """The good, then the bad. A connection needs both directions."""
    for wanted in (True, False):
        yield {way for (a, b), worked in results.items() if worked is wanted for way in ((a, b), (b, a))}


@remembered
def silent_switches(cluster: Cluster) -> dict[str, str]:
    """By host, the switch under which none of several nodes answers a login, while nodes elsewhere do."""
    chains = wiring_of(cluster).chains(dict.fromkeys(cluster.all_nodes, ""))
    nodes = cluster.all_nodes.values()
    silent = [node.name for node in nodes if node.facts.failure and node.facts.failure.kind == "timeout"]
    if not any(node.facts.reached and not node.facts.is_coordinator for node in nodes):
        return {}
    under = Counter(switch for chain in chains.values() for switch in chain)
    lost = Counter(switch for host in silent for switch in chains.get(host, ()))
    found = {}
    for host in silent:
        if whole := [switch for switch in chains.get(host, ()) if lost[switch] == under[switch] > 1]:
            found[host] = max(whole, key=lost.__getitem__)
    return found
