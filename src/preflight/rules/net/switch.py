"""Is a switch or its uplink slow or cut?"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from preflight.analysis.attribution import Pair
from preflight.analysis.cuts import rdma_cuts, tcp_cuts
from preflight.analysis.findings import JOB, LINK, Finding, Skip, fail, passed, skip, unknown, warn
from preflight.analysis.rates import Rates, rdma_rates, tcp_rates
from preflight.analysis.suspects import OF_A_LEAF, OF_A_PORT, OF_AN_UPLINK, OF_SWITCHES, Element, Suspect
from preflight.analysis.view import Cluster, Node, remembered
from preflight.facts import NETWORK, Disturbs
from preflight.judging.declare import cluster_check
from preflight.judging.slowness import in_words, on_rails, pace_of, problem_for
from preflight.rules.net.choice import gloo, hostname, ifname

_FIX_AN_UPLINK = "check the cables, error counters, negotiated speeds and traffic shaping of the uplinks of {}"


@dataclass(frozen=True)
class _Symptom:
    network: str
    rates: Rates | None  # None where nothing gets through
    suspects: list[Suspect]


@cluster_check("net.switch", "Is a switch or its uplink slow or cut?",
    blames=[LINK, JOB], needs=["topology", "connections", "transfers", "rates"], after=[hostname, ifname, gloo],
    disturbs=NETWORK | Disturbs.PROCESSORS, headline=3)  # fmt: skip
def switch(cluster: Cluster, nodes: list[Node]) -> Iterator[Finding]:
    """With --topology, or with Slurm's own inside an allocation, pairs are chosen within and across leaves, for TCP and
    for each RDMA rail. The smallest part that explains the slow or failed ones is named, and one good flow through a
    part clears it. Uplinks are named only if two of their nodes are slow with two other leaves, even alone. The nodes
    under a bad switch are not bad hosts, and with --need they are the last to be chosen."""
    topology = cluster.measurements.topology
    if not cluster.multi_node:
        raise Skip("a lone node")
    if topology is None:
        if cluster.measurements.timed_out and cluster.job.topology:
            yield unknown(cluster.missing("the topology"))
        raise Skip("no topology is known; --topology gives one")
    placed, hosts = {plug.host for plug in topology.plugs}, {node.name for node in nodes}
    if absent := [node.name for node in nodes if node.name not in placed]:
        fix = "give --topology a file that has these nodes, under the same names or with their adapters' GUIDs"
        yield warn(JOB, "not in the topology, so no switch can be named for it", fix, hosts=absent)
    for names, symptoms in _by_switch(cluster).items():
        finding = _finding(cluster, names, symptoms)
        finding.hosts = [host for host in finding.hosts if host in hosts]
        yield from [finding] if finding.hosts else ()
    lanes = [*tcp_rates(cluster).lanes, *rdma_rates(cluster).lanes]
    leaves = {chain[0] for lane in lanes for chain in lane.chains.values()}
    measured = {host for lane in lanes for host in lane.chains}
    if rest := [node.name for node in nodes if node.name in placed and node.name not in measured]:
        late = cluster.measurements.timed_out
        yield unknown(cluster.missing("its switch"), hosts=rest) if late else skip("no flow was timed", hosts=rest)
    yield passed(f"traffic flows through {len(leaves)} leaf switch{'es' * (len(leaves) != 1)}")


@remembered
def _by_switch(cluster: Cluster) -> Mapping[tuple[str, ...], list[_Symptom]]:
    """All that is wrong with one switch is one fault, on however many rails and networks it shows."""
    found = defaultdict(list)
    for network, rates, suspects in (
        ("TCP", None, tcp_cuts(cluster)),
        ("RDMA", None, rdma_cuts(cluster)),
        ("RDMA", rdma_rates(cluster), rdma_rates(cluster).explained[0]),
        ("TCP", tcp_rates(cluster), tcp_rates(cluster).explained[0]),
    ):
        by_names = defaultdict(list)
        for suspect in (each for each in suspects if each.part.element in OF_SWITCHES):
            by_names[_switches(suspect)].append(suspect)
        for names, its in by_names.items():
            found[names].append(_Symptom(network, rates, its))
    return found


def _switches(suspect: Suspect) -> tuple[str, ...]:
    return tuple(sorted(filter(None, (suspect.part.name, suspect.part.other))))


def _finding(cluster: Cluster, names: tuple[str, ...], symptoms: list[_Symptom]) -> Finding:
    first = symptoms[0]
    elements = {each.part.element for each in first.suspects}
    state, name = "slow" if first.rates else "cut", " and ".join(names)
    fix = _FIX_AN_UPLINK.format(name or "every leaf")
    if elements.intersection(OF_A_LEAF):
        subject = f"the leaf switch {name} is {'slow' if first.rates else 'down'}"
        fix = f"check the power, log, port speeds and error counters of {name}"
    elif elements.intersection(OF_AN_UPLINK):
        one_way = {Element.UPLINK: " on the way up", Element.DOWNLINK: " on the way down"}
        subject = f"the uplink of {name} is {state}{one_way[min(elements, key=str)] if len(elements) == 1 else ''}"
    elif Element.BETWEEN in elements:
        subject = f"the way between {name} is {state}, and which of the two is at fault can't be told"
    else:
        subject = f"every way {f'through {name}' if name else 'between the leaves'} is {state}"
        fix = f"check {name or 'the spine'}, and the uplinks that lead to it"
    problem = problem_for(cluster, first.rates, pace_of(first.rates, first.suspects)) if first.rates else fail
    finding = problem(LINK, f"{subject}: {_seen(first)}", fix, switches=list(names))
    finding.evidence = {"also": [_seen(each) for each in symptoms[1:]]} if symptoms[1:] else {}
    suspects = [each for symptom in symptoms for each in symptom.suspects]
    finding.hosts = list(dict.fromkeys(host for each in suspects for side in _sides(each) for host in side))
    if not elements.intersection(OF_A_LEAF):
        finding.sides = _sides(first.suspects[0])
        if len(finding.sides) == 1:
            inside = set(finding.hosts)
            finding.sides.insert(0, [node.name for node in cluster.nodes if node.name not in inside])
    return finding


def _seen(symptom: _Symptom) -> str:
    rails = on_rails(each.lane for each in symptom.suspects)
    if symptom.rates is None:
        return f"no {symptom.network} traffic gets through{rails}"
    return f"it carries {symptom.network} {in_words(symptom.rates, pace_of(symptom.rates, symptom.suspects), rails)}"


def _sides(suspect: Suspect) -> list[list[str]]:
    """The hosts that it cuts off, in groups that can still talk among themselves."""
    lane = suspect.lane
    if suspect.part.element is Element.SPINE:
        names: Iterable[str] = sorted({lane.branch(*ends) for way in suspect.ways for ends in (way, way[::-1])})
    else:
        names = _switches(suspect)
    return [lane.beneath[name] for name in names]


def told_by_switch(cluster: Cluster) -> Callable[[Suspect], bool]:
    """Whether this check has named a suspect. Where it is left out or turned off, the others say what they saw."""
    named = {tuple(each.switches) for each in switch.judge(cluster).findings if each.blame is LINK}
    return lambda suspect: suspect.part.element in OF_SWITCHES and _switches(suspect) in named


def without_cut_switches(
    cluster: Cluster, cuts: Callable[[Cluster], list[Suspect]], results: Mapping[Pair, bool]
) -> tuple[dict[Pair, bool], list[str]]:
    """The results less the failures that this check has explained, and the hosts that it has named for them."""
    if all(results.values()) or not (cluster.measurements.topology and switch.judge(cluster).problems):
        return dict(results), []
    told = list(filter(told_by_switch(cluster), cuts(cluster)))
    explained = {way for suspect in told for way in suspect.ways}
    hosts = dict.fromkeys(host for suspect in told for side in _sides(suspect) for host in side)
    return {ends: worked for ends, worked in results.items() if ends not in explained}, list(hosts)


def left_to_switch(cluster: Cluster, rates: Rates, hosts: Collection[str]) -> Iterator[Finding]:
    """So that nodes under a slow switch get no pass for their bandwidth."""
    suspects = rates.explained[0]
    under = {host for each in filter(told_by_switch(cluster), suspects) for side in _sides(each) for host in side}
    under -= {each.part.name for each in suspects if each.part.element in OF_A_PORT}
    if left := [host for host in hosts if host in under]:
        yield skip(f"left to {switch.id}", hosts=left)
