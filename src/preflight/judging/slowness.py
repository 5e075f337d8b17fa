"""Slow ports and flows, told as findings, for TCP and RDMA alike."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from preflight.analysis.attribution import attribute, pair
from preflight.analysis.findings import JOB, LINK, NODE, Blame, Finding, Link, fail, skip, warn
from preflight.analysis.pairing import Way
from preflight.analysis.rates import Rate, Rates
from preflight.analysis.suspects import OF_A_PORT, OF_SWITCHES, Element, Lane, Suspect
from preflight.analysis.view import Cluster
from preflight.job.hosts import fold, fold_numbers
from preflight.units import bit_rate, count

_UNACCEPTABLE = 0.7  # of the usual rate
_FLOWS_SPELLED = 4
_VERBS = {Element.ADAPTER: "writes to itself", Element.SENDER: "sends", Element.RECEIVER: "receives"}


def pace_of(rates: Rates, suspects: Iterable[Suspect]) -> Rate:
    """The best of the flows that accuse them."""
    measured = [rates.of(each.lane, way) for each in suspects for way in each.ways if _is_its_own(each, way)]
    return max(measured, key=lambda rate: (rate.is_sure, rate.best))


def _is_its_own(suspect: Suspect, way: Way) -> bool:
    return way[0] == way[1] or suspect.part.element not in (Element.ADAPTER, Element.ADAPTERS)


def in_words(rates: Rates, rate: Rate, where: str = "") -> str:
    pace = f"at {bit_rate(rate.best)}" if rate.best else f"nothing ({rate.error})"
    return f"{pace}{where}; the usual rate is {bit_rate(rates.expected[rate.peerage])}"


def problem_for(cluster: Cluster, rates: Rates, rate: Rate) -> Callable[..., Finding]:
    """A job still runs on slow hardware, but nobody should accept it."""
    is_far_off = rate.peerage.line and rate.best < _UNACCEPTABLE * rates.expected[rate.peerage]
    return fail if cluster.job.burn_seconds and is_far_off else warn


def on_rails(lanes: Iterable[Lane]) -> str:
    rails = {lane.rail: lane.rails for lane in lanes}
    if len(rails) == (among := max(rails.values())):
        return " (every rail)" * (among > 1)
    return f" (rail{'s' * (len(rails) > 1)} {fold_numbers(rails)})"


def slow_things(
    cluster: Cluster,
    rates: Rates,
    hosts: Collection[str],
    told: Callable[[Suspect], bool],
    fix_for: Callable[[str, bool], str],
) -> Iterator[Finding]:
    """Among `hosts`, and without what another check has `told`. A fix is for a port, or for its adapter."""
    suspects, strays = rates.explained
    by_host, by_element = defaultdict(list), defaultdict(list)
    for suspect in suspects:
        if suspect.part.element in OF_A_PORT:
            by_host[suspect.part.name].append(suspect)
        elif suspect.part.element not in OF_SWITCHES:
            by_element[suspect.part.element].append(suspect)
        elif not told(suspect):
            strays = strays + [(suspect.lane, way) for way in suspect.ways if rates.of(suspect.lane, way).is_sure]
    findings = [_of_a_node(cluster, rates, host, its, fix_for) for host, its in by_host.items() if host in hosts]
    findings += [_of_rails(cluster, rates, its, hosts) for its in by_element.values()]
    if strays := [(lane, way) for lane, way in strays if way[0] in hosts and way[1] in hosts]:
        findings.append(_of_flows(cluster, rates, strays, set(by_host)))
    yield from (finding for finding in findings if finding.hosts)
    named = {host for finding in findings for host in finding.hosts}
    explained = {(each.lane, way) for each in suspects for way in each.ways}.union(strays)
    doubtful = {
        each.part.name
        for lane in rates.lanes
        if any((lane, way) not in explained for way in lane.bad)
        for each in lane.explain(None)[0]
        if each.part.element in OF_A_PORT and not all((lane, way) in explained for way in each.ways)
    }
    if unsure := [host for host in hosts if host in doubtful and host not in named]:
        yield skip("a port seemed slow, but its figure is only a lower bound or could not be confirmed", hosts=unsure)


def _of_a_node(
    cluster: Cluster, rates: Rates, host: str, suspects: list[Suspect], fix_for: Callable[[str, bool], str]
) -> Finding:
    elements, rate = {each.part.element for each in suspects}, pace_of(rates, suspects)
    lanes = list(dict.fromkeys(each.lane for each in suspects))
    ports = [lane.ports[host] for lane in lanes]
    where = f" on {', '.join(ports)}{on_rails(lanes)}"
    summary = f"{' and '.join(_VERBS[each] for each in _VERBS if each in elements)} {in_words(rates, rate, where)}"
    blame: Blame = NODE
    leaves = [(lane, chain[0]) for lane in lanes if (chain := lane.chains.get(host))]
    if Element.ADAPTER not in elements and leaves and all(len(lane.beneath[leaf]) == 1 for lane, leaf in leaves):
        blame, summary = LINK, f"{summary}; no other checked node is on {leaves[0][1]}, so it may be that switch"
    fix = fix_for(ports[0], Element.ADAPTER in elements)
    return problem_for(cluster, rates, rate)(blame, summary, fix, hosts=[host], device=ports[0])


def _of_rails(cluster: Cluster, rates: Rates, suspects: list[Suspect], hosts: Collection[str]) -> Finding:
    lanes, rate = [each.lane for each in suspects], pace_of(rates, suspects)
    ends = {host: each.lane.ports[host] for each in suspects for way in each.ways for host in way}
    ports = ", ".join(dict.fromkeys(each.lane.ports[each.ways[0][0]] for each in suspects))
    where = f" on {ports}{on_rails(lanes)}"
    involved = [host for host in hosts if host in ends]
    if suspects[0].part.element is Element.ADAPTERS:
        fix = "compare that adapter's PCIe slot, ACS and firmware settings with the others'; it is no one node's fault"
        return warn(JOB, f"most nodes write to themselves {in_words(rates, rate, where)}", fix, hosts=involved)
    summary = f"all nodes send to each other {in_words(rates, rate, where)}"
    return problem_for(cluster, rates, rate)(LINK, summary, "check the switches of that rail", hosts=involved)


def _of_flows(cluster: Cluster, rates: Rates, flows: list[tuple[Lane, Way]], accused: set[str]) -> Finding:
    pairs = {pair(*way): (lane, way) for lane, way in flows}
    lane, way = flows[0]
    where = f" from {lane.ports[way[0]]} to {lane.ports[way[1]]}{on_rails([lane])}"
    summary = f"{way[0]} sends to {way[1]} {in_words(rates, rates.of(lane, way), where)}"
    links = [Link(list(ends), [its.ports[host] for host in ends]) for ends, (its, _) in pairs.items()]
    finding = warn(LINK, summary, "check the switches and routes between them", links=links)
    finding.hosts = list(dict.fromkeys(host for ends in pairs for host in ends))
    if others := [" and ".join(ends) for ends in pairs if ends != pair(*way)]:
        more = f", and {count(len(others) - _FLOWS_SPELLED, 'more pair')}" * (len(others) > _FLOWS_SPELLED)
        finding.evidence["as slow"] = "; ".join(others[:_FLOWS_SPELLED]) + more
        results = {pair(*each): True for each in lane.good} | {pair(*each): False for each in lane.bad}
        if sides := attribute([host for host in lane.ports if host not in accused], results).sides:
            finding.evidence["fast only within"] = " | ".join(map(fold, sides))
        if not lane.chains:
            finding.fix = f"{finding.fix}; with --topology, preflight can name the switch"
    return finding
