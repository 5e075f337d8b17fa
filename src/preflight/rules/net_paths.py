"""Do connections between the nodes work, at full size and at speed?"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from preflight.agent.records.network import Address
from preflight.facts import Connection, Rendezvous, Transfer
from preflight.rules.check import cluster_check
from preflight.rules.culprits import Telling, tell
from preflight.rules.findings import Blame, Finding, Link, Skip, fail, passed, skip, unknown, warn
from preflight.rules.models.attribution import attribute, pair
from preflight.rules.models.interfaces import is_loopback
from preflight.rules.net_choice import advertises_loopback
from preflight.rules.routes import Routes
from preflight.rules.view import MIN_TO_COMPARE, Cluster
from preflight.rules.wording import bit_rate, count

NODE, LINK, JOB = Blame.NODE, Blame.LINK, Blame.JOB

_CHOICE_CHECKS = ("net.hostname", "net.ifname", "net.gloo")
_SLOW_FRACTION = 0.2
_OUTCOMES = {
    "timeout": "no answer",
    "refused": "refused",
    "unreachable": "no route",
    "silent": "accepted, then nothing",
    "wrong-peer": "another machine answered",
    "unresolved": "the name does not resolve",
}


def _in_play(routes: Routes) -> tuple[dict[str, Address], list[Finding]]:
    """The addresses to judge, and what is to be said of the other hosts."""
    cluster = routes.cluster
    if not cluster.multi_node:
        raise Skip("a lone node")
    addresses, others = {}, []
    for host in (node.name for node in cluster.nodes):
        if cause := cluster.failed(host, *_CHOICE_CHECKS):
            others.append(skip(f"moot after {cause}", hosts=[host]))
        elif host not in routes.addresses:
            others.append(unknown("the node's address is not known", hosts=[host]))
        elif advertises_loopback(routes.choices[host]) and cluster.job.selects("net.hostname"):
            others.append(skip("left to net.hostname", hosts=[host]))
        else:
            addresses[host] = routes.addresses[host]
    if len(addresses) == 1:
        others.append(skip("no peer is left to try", hosts=list(addresses)))
        addresses = {}
    return addresses, others


def _untried(routes: Routes, addresses: dict[str, Address], tried: set[str]) -> Iterator[Finding]:
    if missed := [host for host in addresses if host not in tried]:
        yield unknown(routes.cluster.missing("the path"), hosts=missed)


@cluster_check("net.route", "Do real connections work between the nodes, in both directions?", NODE, LINK)
def route(cluster: Cluster) -> Iterator[Finding]:
    """TCP to ephemeral ports on the addresses that the job would use, making sure that the right peer answered.
    All pairs up to 64 nodes; above that about 12 peers per node, and more around any failure. A node is blamed only
    if it fails with two or more peers that talk to others."""
    routes = Routes(cluster)
    addresses, others = _in_play(routes)
    yield from others
    results = routes.results(addresses)
    inbound, outbound = _by_host(routes, addresses)

    def of_host(host: str) -> Finding:
        address, ports = addresses[host], cluster.all_nodes[host].network.ephemeral_ports
        on = f"on {address.interface} ({address.ip})"
        failed = [each for each in inbound[host] + outbound[host] if each.outcome != "ok"]
        evidence = {"connections": _tally([each.outcome for each in failed])}
        peers = count(len(inbound[host]), "peer")
        if all(each.target == host for each in failed):
            fix = f"open the ephemeral ports {ports} in the node's firewall"
            return fail(NODE, f"accepts no connection {on} from any of {peers}", fix, evidence=evidence)
        fix = f"check the cable, switch port, routes and firewall of {address.interface}"
        return fail(NODE, f"cannot connect {on} with any of {peers}", fix, evidence=evidence)

    fix = "check the routes, firewalls and switches between them; the job needs all ephemeral TCP ports open"
    telling = Telling("TCP connection", of_host, lambda host: addresses[host].interface, fix)
    for finding in tell(attribute(list(addresses), results), telling):
        if best := routes.suggestion:
            finding.evidence["works meanwhile"] = f"{routes.variable}={best.value}"
            finding.suggested_env = {routes.variable: best.value}
        yield finding
    yield from _untried(routes, addresses, {host for ends in results for host in ends})
    possible = len(addresses) * (len(addresses) - 1) // 2
    working = sum(results.values())
    covered = "" if len(results) == possible else f" ({len(results)} tried)"
    yield passed(f"{working} of {count(possible, 'pair')} connect{covered}", evidence={"pairs tried": len(results)})


def _by_host(
    routes: Routes, addresses: dict[str, Address]
) -> tuple[dict[str, list[Connection]], dict[str, list[Connection]]]:
    inbound, outbound = defaultdict(list), defaultdict(list)
    for each in routes.connections(addresses):
        inbound[each.target].append(each)
        outbound[each.source].append(each)
    return inbound, outbound


def _tally(outcomes: list[str]) -> str:
    return ", ".join(f"{number} × {_OUTCOMES[outcome]}" for outcome, number in Counter(outcomes).items())


@cluster_check("net.mtu", "Do full-size packets get through on the chosen path?", NODE, LINK)
def mtu(cluster: Cluster) -> Iterator[Finding]:
    """One TCP segment of the largest size that both ends agreed on, each way, which needs no root. Where it vanishes,
    connections open and then hang at the first large message."""
    routes = Routes(cluster)
    addresses, others = _in_play(routes)
    yield from others
    results = routes.full_size_results(addresses)

    def of_host(host: str) -> Finding:
        name = addresses[host].interface
        size = cluster.all_nodes[host].network.interfaces[name].mtu
        summary = f"connections on {name} open, but full-size packets (MTU {size}) vanish with every peer"
        return fail(NODE, summary, f"raise the MTU of the node's switch port to {size}, or lower that of {name}")

    fix = "give every switch and router on the path the nodes' MTU, or lower the nodes'"
    telling = Telling("full-size packet", of_host, lambda host: addresses[host].interface, fix)
    yield from tell(attribute(list(addresses), results), telling)
    tried = {host for ends in results for host in ends}
    connected = {host for ends in routes.results(addresses) for host in ends}
    if cut_off := [host for host in addresses if host in connected and host not in tried]:
        yield skip("no connection to send them on", hosts=cut_off)
    yield from _untried(routes, addresses, connected)
    yield passed("full-size packets arrive")


@dataclass(frozen=True)
class Speeds:
    """The best that each direction achieved. Noise only ever slows a transfer, so the best is the truest."""

    best: dict[tuple[str, str], float]
    typical: float

    @classmethod
    def of(cls, transfers: list[Transfer]) -> "Speeds":
        best: dict[tuple[str, str], float] = {}
        first: dict[tuple[str, str], float] = {}
        for each in transfers:
            way = (each.source, each.target)
            best[way] = max(best.get(way, 0), each.bytes_per_second)
            first.setdefault(way, each.bytes_per_second)
        # With three nodes and one slow, only a third of the transfers are healthy.
        ordered = sorted(first.values())
        return cls(best, ordered[len(ordered) * 2 // 3] if len(ordered) <= 12 else statistics.median(ordered))

    @property
    def slow(self) -> list[tuple[str, str]]:
        return [way for way, rate in self.best.items() if rate < _SLOW_FRACTION * self.typical]


@cluster_check("net.bandwidth", "Is any node or link far slower than its peers?", NODE, LINK)
def bandwidth(cluster: Cluster) -> Iterator[Finding]:
    """A few MB of TCP on the job's interface. It finds a link that negotiated a low speed or is throttled, and is no
    benchmark. Below a fifth of the usual rate, a transfer is measured again, alone, before anyone is named."""
    routes = Routes(cluster)
    addresses, others = _in_play(routes)
    yield from others
    transfers = [each for each in cluster.measurements.transfers if {each.source, each.target} <= addresses.keys()]
    measured = {host for each in transfers for host in (each.source, each.target)}
    if cluster.measurements.timed_out and not measured:
        yield unknown(cluster.missing("the bandwidth"))
    if len(measured) < MIN_TO_COMPARE:
        raise Skip("too few connected nodes to compare")
    speeds = Speeds.of(transfers)
    confirmed = {(each.source, each.target) for each in transfers if each.alone}
    slow = set(speeds.slow)
    usual = f"the usual rate is {bit_rate(speeds.typical)}"
    ways: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for way in speeds.best:
        ways[way[0], "sends"].append(way)
        ways[way[1], "receives"].append(way)
    explained = set()
    for (host, verb), its in ways.items():
        if len(its) > 1 and slow.issuperset(its) and not confirmed.isdisjoint(its):
            explained.update(its)
            name, rate = addresses[host].interface, bit_rate(max(speeds.best[way] for way in its))
            fix = f"check the speed, cable and traffic shaping of {name}: ethtool {name}; tc qdisc show dev {name}"
            yield warn(NODE, f"{verb} at {rate} on {name}; {usual}", fix, hosts=[host])
    for ends, way in {pair(*way): way for way in sorted(slow & confirmed - explained)}.items():
        summary = f"{way[0]} sends to {way[1]} at {bit_rate(speeds.best[way])}; {usual}"
        link = Link(list(ends), [addresses[host].interface for host in ends])
        yield warn(LINK, summary, "check the switches and routes between them", hosts=list(ends), links=[link])
    if unmeasured := [host for host in addresses if host not in measured]:
        yield skip("no working connection to measure", hosts=unmeasured)
    yield passed(f"TCP at about {bit_rate(speeds.typical)}")


@cluster_check("net.rendezvous", "Is the master's port free, and can every node reach it?", JOB)
def rendezvous(cluster: Cluster) -> Iterator[Finding]:
    """The master listens on its port as torch's store would, and each node resolves --master-addr and connects. By
    default the master is the first good host, at its address on the job's interface."""
    attempts = cluster.measurements.rendezvous
    if not attempts:
        if cluster.measurements.timed_out:
            yield unknown(cluster.missing("the rendezvous"))
        raise Skip("no node is fit to be the master")
    for attempt in attempts:
        yield from _rendezvous_problems(attempt)
    last = attempts[-1]
    if not cluster.all_nodes[last.master].alive:
        raise Skip("moot: the master itself is not available")
    took_part = {last.master, *last.outcomes}
    if absent := [node.name for node in cluster.nodes if node.name not in took_part.union(a.master for a in attempts)]:
        yield skip("moot: the node cannot join this master", hosts=absent)
    yield passed(f"master {last.address}:{last.listening.port}")


def _rendezvous_problems(attempt: Rendezvous) -> Iterator[Finding]:
    port = attempt.listening.port
    if attempt.listening.error:
        holder = f" by {attempt.listening.holder}" if attempt.listening.holder else ""
        summary = f"the master's port {port} cannot be used: {attempt.listening.error}{holder}"
        yield fail(JOB, summary, "choose another --master-port, or end what holds this one", hosts=[attempt.master])
        return
    failed = {host: outcome for host, outcome in attempt.outcomes.items() if outcome != "ok"}
    misled = {host for host in failed if all(map(is_loopback, attempt.resolved.get(host, ["an address"])))}
    for host in (host for host in failed if host in misled):
        where = f"resolves to {attempt.resolved[host][0]}" if attempt.resolved[host] else "does not resolve"
        fix = "give --master-addr as an address that every node can reach"
        yield fail(JOB, f"the master's address {attempt.address} {where} here", fix, hosts=[host])
    if blocked := [host for host in failed if host not in misled]:
        everyone = not any(outcome == "ok" for host, outcome in attempt.outcomes.items() if host != attempt.master)
        who = "no node can" if everyone else "cannot"
        yield fail(
            JOB,
            f"{who} reach the master at {attempt.address}:{port}",
            f"open port {port} on the master, or choose another --master-addr or --master-port",
            hosts=[attempt.master] if everyone else blocked,
            evidence={"connections": _tally([failed[host] for host in blocked])},
        )
