"""Does each RDMA port write as fast as its line and its peers?"""

from collections import defaultdict
from collections.abc import Iterator

from preflight.analysis.findings import JOB, LINK, NODE, Finding, Skip, Unknown, passed, warn
from preflight.analysis.rates import Rate, Rates, rdma_rates
from preflight.analysis.view import Cluster, Node
from preflight.facts import NETWORK, Disturbs
from preflight.judging.declare import cluster_check, first_failed, for_each
from preflight.judging.slowness import slow_things
from preflight.rules.net.switch import left_to_switch, switch, told_by_switch
from preflight.rules.rdma.common import RESEAT_CABLE
from preflight.rules.rdma.link import link, why_it_sat_out
from preflight.units import bit_rate, count


@cluster_check("rdma.bandwidth", "Does each port write as fast as its line and its peers?",
    blames=[NODE, LINK, JOB], needs=["topology", "rdma", "rdma_flows"], after=[*link.after, link], consults=[switch],
    disturbs=NETWORK | Disturbs.PROCESSORS, headline=2)  # fmt: skip
def bandwidth(cluster: Cluster, nodes: list[Node]) -> Iterator[Finding]:
    """Each port writes to itself and then to up to four partners on its rail, from its GPU's memory where it can. A
    flow under 75% of its peers or its line is measured again alone, and what stays slow is a warning. In burn-in the
    mark is 90%, and under 70% fails. Where the adapter had to wait for Python, the figure is only a lower bound and
    accuses nobody."""
    cluster.need_nccl()
    rates, hosts = rdma_rates(cluster), dict.fromkeys(node.name for node in nodes)
    findings = [
        *slow_things(cluster, rates, hosts, told_by_switch(cluster), _fix),
        *left_to_switch(cluster, rates, hosts),
        *_short_of_the_line(rates, hosts),
    ]
    yield from findings
    named = {host for finding in findings for host in finding.hosts}
    sent: dict[str, dict[int, list[Rate]]] = defaultdict(lambda: defaultdict(list))
    for flow, rate in rates.flows.items():
        sent[flow.source][flow.rail].append(rate)
    exact = {(each.source, each.rail) for each in cluster.measurements.rdma_flows if not each.lower_bound}
    usual = max(rates.usual, key=lambda peerage: (not peerage.to_itself, rates.usual[peerage]), default=None)
    at_least = 2 * len(exact) < sum(map(len, sent.values()))
    crowded = sum(
        0 < rate.in_company < rate.peerage.share * rates.expected[rate.peerage] for rate in rates.flows.values()
    )
    evidence = {"flows": len(rates.flows), "slow while all sent at once": crowded}

    def judged(node: Node) -> Iterator[Finding]:
        if node.adapters and not node.can_try_rdma:
            raise Skip(why_it_sat_out(node))
        if "RDMA write" in node.facts.troubles or (cluster.measurements.timed_out and not sent[node.name]):
            node.need(None, "RDMA write")
        own = [rate for its in sent[node.name].values() for rate in its]
        if cause := first_failed(node, [switch]):
            raise Skip(f"moot after {cause}")
        if not (own and usual):
            raise Skip("no port has a working link to measure")
        if not any(rate.best for rate in own):
            raise Unknown(f"no timed write arrived: {own[0].error}")
        pace = f"{'at least' if at_least else 'about'} {bit_rate(rates.usual[usual])}"
        partner = " to itself" * all(rate.peerage.to_itself for rate in own)
        memory = f"host memory ({why})" if (why := node.facts.why_host_memory) else "GPU memory"
        yield passed(
            f"each of {count(len(sent[node.name]), 'port')} writes {pace}{partner} from {memory}", evidence=evidence
        )

    yield from for_each((node for node in nodes if node.name not in named), judged)


def _fix(port: str, is_the_adapter: bool) -> str:
    if is_the_adapter:
        return f"no cable is involved: check the PCIe link (lspci -vv), ACS, temperature and firmware of {port}"
    return f"{port}: {RESEAT_CABLE}"


def _short_of_the_line(rates: Rates, hosts: dict[str, None]) -> Iterator[Finding]:
    for line, flows in rates.short_of_the_line.items():
        fastest, senders = rates.flows[flows[0]], {flow.source for flow in flows}
        if fastest.is_sure and (involved := [host for host in hosts if host in senders]):
            summary = (
                f"no port writes faster than {bit_rate(fastest.best)}, even alone, "
                f"although line and slot can carry {bit_rate(rates.ceilings[line])}"
            )
            fix = "look for what the ports share: ACS, the IOMMU, PCIe relaxed ordering, the MTU, or a rate limit"
            yield warn(JOB, summary, fix, hosts=involved)
