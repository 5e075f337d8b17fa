"""Is any node or link far slower than its peers?"""

from collections.abc import Iterator

from preflight.analysis.findings import LINK, NODE, Finding, Skip, passed, skip, unknown
from preflight.analysis.rates import tcp_rates
from preflight.analysis.routes import routes_of
from preflight.analysis.view import MIN_TO_COMPARE, Cluster, Node
from preflight.facts import NETWORK
from preflight.judging.declare import cluster_check
from preflight.judging.slowness import slow_things
from preflight.rules.net.choice import gloo, hostname, ifname
from preflight.rules.net.paths import in_play
from preflight.rules.net.switch import left_to_switch, switch, told_by_switch
from preflight.units import bit_rate


@cluster_check("net.bandwidth", "Is any node or link far slower than its peers?",
    blames=[NODE, LINK], needs=["topology", "connections", "transfers"], after=[hostname, ifname, gloo],
    consults=[switch], disturbs=NETWORK)  # fmt: skip
def bandwidth(cluster: Cluster, nodes: list[Node]) -> Iterator[Finding]:
    """A few MB of TCP on each interface that carries the job. It finds a link that negotiated a low speed or is
    throttled, and is no benchmark. Below a fifth of the usual rate, a transfer is measured again, alone, before anyone
    is named. A node is named only if it is slow with two peers that are fast with others."""
    addresses, others = in_play(routes_of(cluster), nodes)
    yield from others
    rates = tcp_rates(cluster)
    measured = addresses.keys() & {host for ports in rates.ports.values() for host in ports}
    if cluster.measurements.timed_out and not measured:
        yield unknown(cluster.missing("the bandwidth"))
    if len(measured) < MIN_TO_COMPARE:
        raise Skip("too few connected nodes to compare")
    yield from slow_things(cluster, rates, addresses, told_by_switch(cluster), _fix)
    yield from left_to_switch(cluster, rates, addresses)
    if unmeasured := [host for host in addresses if host not in measured]:
        yield skip("no working connection to measure", hosts=unmeasured)
    yield passed(f"TCP at about {bit_rate(max(rates.usual.values()))}")


def _fix(name: str, _: bool) -> str:
    return f"check the speed, cable and traffic shaping of {name}: ethtool {name}; tc qdisc show dev {name}"
