"""Can every node reach the master?"""

from collections.abc import Iterator

from preflight.analysis.findings import JOB, Finding, Skip, fail, passed, skip, unknown
from preflight.analysis.routes import routes_of
from preflight.analysis.view import Cluster, Node
from preflight.facts import MASTER_PORT, Rendezvous
from preflight.judging.declare import cluster_check
from preflight.models.interfaces import is_loopback
from preflight.rules.launch.ranks import ranks_fit
from preflight.rules.net.paths import tally


@cluster_check("net.rendezvous", "Is the master's port free, and can every node reach it?",
    blames=[JOB], needs=["rendezvous"], after=[ranks_fit],
    disturbs=MASTER_PORT, foresees=["port-in-use", "rendezvous"])  # fmt: skip
def rendezvous(cluster: Cluster, nodes: list[Node]) -> Iterator[Finding]:
    """The master listens on its port as torch's store would, and each node resolves --master-addr and connects. By
    default the master is the first good host, at its address on the job's interface. Where the job's own store
    listens already, the nodes connect to that and send nothing. torchrun's c10d rendezvous also goes by host names:
    a node hosts it only if its own name leads to the endpoint, and the ranks are told rank 0's name, whatever the
    endpoint was. So every node resolves that name too, and connects."""
    if cluster.job.master_store == "any moment":
        raise Skip("the job has started, and may use the master's port at any moment")
    if cluster.measurements.master_elsewhere:
        raise Skip(f"the master, {cluster.job.master_addr}, is another machine, and only this node was checked")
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
    took_part = {*last.outcomes, *(attempt.master for attempt in attempts)}
    if absent := [node.name for node in nodes if node.name not in took_part]:
        yield skip("moot: the node cannot join this master", hosts=absent)
    if set(last.outcomes.values()) == {"ok"}:
        yield from list(_who_hosts(cluster, last)) or _finding_rank_0(cluster)
    yield passed(f"master {last.address}:{last.listening.port}")


def _who_hosts(cluster: Cluster, attempt: Rendezvous) -> Iterator[Finding]:
    """Each torchrun asks whether the endpoint is its own node, by resolving both that and its host name."""
    layout, endpoint = cluster.layout, cluster.job.master_addr
    if not (layout and layout.hosts_by_name and endpoint) or endpoint == "localhost" or is_loopback(endpoint):
        return
    for node in map(cluster.all_nodes.__getitem__, attempt.outcomes):
        own, context, meant = node.facts.own_name, node.facts.context, set(attempt.resolved.get(node.name, ()))
        if not (own and context) or endpoint == context.hostname:
            continue
        if not own.ips:
            summary = f"the node's own name does not resolve, and {layout.launcher}'s c10d rendezvous needs it to"
            yield fail(JOB, summary, "map the name to the node's address in /etc/hosts", hosts=[node.name])
        elif (
            (layout.copies or cluster.job.meeting or node.facts.is_coordinator)  # else its command may be another
            and node.name == attempt.master
            and meant.intersection(address.ip for address in node.network.addresses)
            and meant.isdisjoint(own.ips)
            and not endpoint.startswith(f"{context.hostname}.")
        ):
            summary = f"no node would host the rendezvous at {endpoint}: this one's name resolves to {own.ips[0]}"
            fix = f"add --rdzv-conf is_host=1 on this node alone, or map its name to {min(meant)} in /etc/hosts"
            yield fail(JOB, summary, fix, hosts=[node.name])


def _finding_rank_0(cluster: Cluster) -> Iterator[Finding]:
    attempt = cluster.measurements.handed_out
    if not cluster.hands_out_name:
        return
    if attempt is None or attempt.listening.error or not cluster.all_nodes[attempt.master].alive:
        yield unknown(cluster.missing("the name that torchrun hands out"))
        return
    own = routes_of(cluster).master_address(attempt.master) if cluster.multi_node else None
    fix = "give torchrun --local-addr 127.0.0.1"
    if cluster.multi_node:
        example = f", as in --local-addr {own.ip} on {attempt.master}" if own else " with --local-addr"
        fix = f"give each torchrun its node's address{example}; or put all nodes' names in DNS or /etc/hosts"
    for host, outcome in attempt.outcomes.items():
        if outcome != "ok":
            ips = attempt.resolved[host]
            where = f"leads to {ips[0]} here ({tally([outcome])})" if ips else "does not resolve here"
            summary = f"torchrun would tell the ranks to find rank 0 at {attempt.address}, which {where}"
            yield fail(JOB, summary, fix, hosts=[host])
    asked = cluster.measurements.rendezvous[-1].outcomes
    if silent := [node.name for node in cluster.nodes if node.name in asked and node.name not in attempt.outcomes]:
        yield unknown(cluster.missing("the way to rank 0"), hosts=silent)


def _rendezvous_problems(attempt: Rendezvous) -> Iterator[Finding]:
    port = attempt.listening.port
    if attempt.listening.error:
        holder = f" by {attempt.listening.holder}" if attempt.listening.holder else ""
        summary = f"the master's port {port} cannot be used: {attempt.listening.error}{holder}"
        yield fail(JOB, summary, "choose another --master-port, or end what holds this one", hosts=[attempt.master])
        return
    failed = {host: outcome for host, outcome in attempt.outcomes.items() if outcome != "ok"}
    misled = {host for host in failed if all(map(is_loopback, attempt.resolved.get(host, ["an address"])))}
    if attempt.resolved.get(attempt.master):  # on the master itself a loopback address is right
        misled.discard(attempt.master)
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
            evidence={"connections": tally([failed[host] for host in blocked])},
        )
