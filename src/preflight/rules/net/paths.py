"""Do connections between the nodes work, also with full-size packets?"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from preflight.agent.records.network import Address
from preflight.analysis.attribution import attribute, first_pairs
from preflight.analysis.cuts import tcp_cuts
from preflight.analysis.findings import JOB, LINK, NODE, Finding, Skip, fail, passed, skip, unknown
from preflight.analysis.routes import Routes, routes_of
from preflight.analysis.view import Cluster, Node
from preflight.facts import NOTHING, Connection
from preflight.job.environment import assignment
from preflight.judging.culprits import Telling, share_tried, tell
from preflight.judging.declare import cluster_check
from preflight.models.interfaces import LOOPBACK
from preflight.rules.net.choice import advertises_loopback, gloo, hostname, ifname
from preflight.rules.net.switch import switch, without_cut_switches
from preflight.units import count

_OUTCOMES = {
    "timeout": "no answer",
    "refused": "refused",
    "unreachable": "no route",
    "silent": "accepted, then nothing",
    "wrong-peer": "another machine answered",
    "unresolved": "the name does not resolve",
}


def in_play(routes: Routes, nodes: list[Node]) -> tuple[dict[str, Address], list[Finding]]:
    """The addresses to judge, and what is to be said of the other hosts."""
    cluster = routes.cluster
    if not cluster.multi_node:
        raise Skip("a lone node")
    addresses, others = {}, []
    for host in (node.name for node in nodes):
        if host not in routes.addresses:
            others.append(unknown("the node's address is not known", hosts=[host]))
        elif advertises_loopback(routes.choices[host]) and not hostname.left_out(cluster.job):
            others.append(skip(f"left to {hostname.id}", hosts=[host]))
        else:
            addresses[host] = routes.addresses[host]
    if len(addresses) == 1:
        others.append(skip("no peer is left to try", hosts=list(addresses)))
        addresses = {}
    return addresses, others


def _untried(routes: Routes, addresses: dict[str, Address]) -> Iterator[Finding]:
    results = routes.results(addresses)
    missed = set(addresses) - {host for ends in results for host in ends}
    if routes.cluster.measurements.timed_out:  # a pair that fails is the last to have its result
        planned = (ends for ends in first_pairs(list(routes.addresses)) if addresses.keys() >= set(ends))
        missed |= {host for ends in planned if ends not in results for host in ends}
    if missed:
        yield unknown(routes.cluster.missing("the path"), hosts=list(missed))


@cluster_check("net.route", "Do real connections work between the nodes, in both directions?",
    blames=[NODE, LINK, JOB], needs=["connections"], after=[hostname, ifname, gloo], consults=[switch],
    disturbs=NOTHING, foresees=["unreachable"], headline=2)  # fmt: skip
def route(cluster: Cluster, nodes: list[Node]) -> Iterator[Finding]:
    """TCP to ephemeral ports on the addresses that the job would use, making sure that the right peer answered.
    All pairs up to 64 nodes; above that about 12 peers per node and more around any failure, while burn-in goes on to
    all. A node is blamed only if it fails with two or more peers that talk to others. A node with several ranks also
    dials its own address, as they will."""
    routes = routes_of(cluster)
    if not cluster.multi_node and cluster.measurements.own_connections and routes.addresses:
        yield from _to_themselves(routes, nodes)
        yield passed("the node reaches its own address")
        return
    addresses, others = in_play(routes, nodes)
    yield from others
    results = routes.results(addresses)
    inbound, outbound = _by_host(routes, addresses)
    in_use = {addresses[host].interface for ends, worked in results.items() if worked for host in ends}

    def of_host(host: str) -> Finding:
        address, ports = addresses[host], cluster.all_nodes[host].network.ephemeral_ports
        on = f"on {address.interface} ({address.ip})"
        failed = [tried for tried in inbound[host] + outbound[host] if tried.outcome != "ok"]
        evidence = {"connections": tally([tried.outcome for tried in failed])}
        peers = count(len(inbound[host]), "peer")
        better = in_use.intersection(own.interface for own in cluster.all_nodes[host].network.addresses if own.running)
        if better and address.interface not in in_use:
            summary = f"is not reached {on}, while its peers use {', '.join(sorted(better))}"
            return fail(JOB, summary, f"set {routes.variable} to the peers' interface", evidence=evidence)
        if all(tried.target == host for tried in failed):
            fix = f"open the ephemeral ports {ports} in the node's firewall"
            return fail(NODE, f"accepts no connection {on} from any of {peers}", fix, evidence=evidence)
        fix = f"check the cable, switch port, routes and firewall of {address.interface}"
        return fail(NODE, f"cannot connect {on} with any of {peers}", fix, evidence=evidence)

    fix = "check the routes, firewalls and switches between them; the job needs all ephemeral TCP ports open"
    telling = Telling("TCP connection", of_host, lambda host: addresses[host].interface, fix)
    unexplained, cut_off = without_cut_switches(cluster, tcp_cuts, results)
    found = attribute(list(addresses), unexplained)
    told = {*found.bad_hosts, *found.undecided}
    yield from _to_themselves(routes, [node for node in nodes if node.name in addresses and node.name not in told])
    for finding in tell(found, telling):
        if best := routes.suggestion:
            finding.evidence["works meanwhile"] = assignment(routes.variable, best.value)
            finding.suggested_env = {routes.variable: best.value}
        yield finding
    yield from _untried(routes, addresses)
    told.update(host for group in (*found.bad_links, *found.sides) for host in group)
    if cut_off := [host for host in cut_off if host in addresses and host not in told]:
        yield skip(f"left to {switch.id}", hosts=cut_off)
    more, possible = cluster.measurements.more_pairs.get("connections", 0), len(addresses) * (len(addresses) - 1) // 2
    tried = min(len(results) + more, possible)
    working = tried - sum(not worked for worked in results.values())
    share = share_tried(len(addresses), tried)
    summary = f"{working} of {count(tried, 'pair')} connect{f' ({share} were tried)' if share else ''}"
    yield passed(summary, evidence={"pairs tried": tried, "pairs": possible})


def _to_themselves(routes: Routes, nodes: list[Node]) -> Iterator[Finding]:
    cluster = routes.cluster
    outcomes = {(tried.source, tried.ip): tried.outcome for tried in cluster.measurements.own_connections}
    some_do = any(outcomes.get((host, address.ip)) == "ok" for host, address in routes.addresses.items())
    for node in nodes:
        address = routes.addresses[node.name]
        if (outcome := outcomes.get((node.name, address.ip), "ok")) == "ok":
            continue
        summary = f"accepts no connection from itself on {address.interface}, so its ranks can't reach each other"
        fix = "let the node's firewall accept all that arrives on lo, as with iptables -I INPUT -i lo -j ACCEPT"
        finding = fail(JOB, summary, fix, hosts=[node.name], evidence={"connections": tally([outcome])})
        if outcomes.get((node.name, LOOPBACK.ip)) == "ok":
            finding.fix = f"{fix}; or, for a job on this node alone, export {assignment(routes.variable, 'lo')}"
            finding.suggested_env = {routes.variable: "lo"}
        elif not node.context.container and (some_do or not cluster.multi_node):
            finding.blame = NODE
        yield finding


def _by_host(
    routes: Routes, addresses: dict[str, Address]
) -> tuple[dict[str, list[Connection]], dict[str, list[Connection]]]:
    inbound, outbound = defaultdict(list), defaultdict(list)
    for tried in routes.connections(addresses):
        inbound[tried.target].append(tried)
        outbound[tried.source].append(tried)
    return inbound, outbound


def tally(outcomes: list[str]) -> str:
    return ", ".join(f"{number} × {_OUTCOMES[outcome]}" for outcome, number in Counter(outcomes).items())


@cluster_check("net.mtu", "Do full-size packets get through on the chosen path?",
    blames=[NODE, LINK], needs=["connections", "full_size"], after=[hostname, ifname, gloo], consults=[switch],
    disturbs=NOTHING)  # fmt: skip
def mtu(cluster: Cluster, nodes: list[Node]) -> Iterator[Finding]:
    """One TCP segment of the largest size that both ends agreed on, each way, which needs no root. Where it vanishes,
    connections open and then hang at the first large message."""
    routes = routes_of(cluster)
    addresses, others = in_play(routes, nodes)
    yield from others
    results = routes.full_size_results(addresses)

    def of_host(host: str) -> Finding:
        name = addresses[host].interface
        size = cluster.all_nodes[host].network.interfaces[name].mtu
        summary = f"connections on {name} open, but full-size packets (MTU {size}) vanish with every peer"
        return fail(NODE, summary, f"raise the MTU of the node's switch port to {size}, or lower that of {name}")

    fix = "give every switch and router on the path the nodes' MTU, or lower the nodes'"
    telling = Telling("full-size packet", of_host, lambda host: addresses[host].interface, fix)
    findings = list(tell(attribute(list(addresses), results), telling))
    yield from findings
    named = {host for finding in findings for host in finding.hosts}
    tried = {host for ends in results for host in ends}
    connected = {host for ends in routes.results(addresses) for host in ends}
    tried -= set(without_cut_switches(cluster, tcp_cuts, routes.results(addresses))[1]) - named
    if cut_off := [host for host in addresses if host in connected and host not in tried]:
        yield skip("no connection to send them on", hosts=cut_off)
    yield from _untried(routes, addresses)
    yield passed("full-size packets arrive")
