"""Does RDMA traffic get between the nodes, on every rail that the job uses?"""

from collections import defaultdict
from collections.abc import Iterator

from preflight.analysis.attribution import attribute
from preflight.analysis.cuts import rdma_cuts
from preflight.analysis.fabric import Fabric
from preflight.analysis.findings import JOB, LINK, NODE, Finding, Skip, fail, passed, skip, warn
from preflight.analysis.view import Cluster, Node
from preflight.facts import NOTHING
from preflight.judging.culprits import Telling, share_tried, tell
from preflight.judging.declare import cluster_check, first_failed, for_each
from preflight.models.settings import dotted, integer
from preflight.rules.net.paths import route
from preflight.rules.net.switch import switch, without_cut_switches
from preflight.rules.rdma.devices import devices
from preflight.rules.rdma.memory import memlock, register
from preflight.rules.rdma.path import gid_choice
from preflight.rules.rdma.ports import ports
from preflight.rules.rdma.rails import crossed_rails, missing_rail
from preflight.units import count


@cluster_check("rdma.link", "Does real RDMA traffic get between the nodes, on each rail?",
    blames=[NODE, LINK, JOB], needs=["rdma"], after=[devices, register, memlock, gid_choice],
    consults=[route, ports, switch], disturbs=NOTHING, foresees=["rdma-connect", "rdma-link"])  # fmt: skip
def link(cluster: Cluster, nodes: list[Node]) -> Iterator[Finding]:
    """Queue pairs join every port of a node to every port of a peer, with NCCL's GID; data is written, read back and
    compared. This catches ports that are ACTIVE, with working IP, and lose every RDMA packet. All pairs up to 8
    nodes, else 4 peers each and more around a failure, while burn-in goes on to all. Only ports that the job names, or
    that are nearest its GPUs, can fail. Where the rails don't route to each other, every node needs every rail, and
    each local rank's port must reach that of the same local rank on the peer. A lone node talks to itself."""
    cluster.need_nccl()
    hosts = [node.name for node in nodes if node.can_try_rdma and not _cut_off_on_the_same_wire(node)]
    fabric = Fabric(cluster, hosts)
    named = set(fabric.missing_rails)
    for node in (node for node in nodes if node.name in named):
        moot = first_failed(node, [ports])
        yield skip(f"moot after {moot}", hosts=[node.name]) if moot else missing_rail(node, fabric)
    stranded = {end for ends in fabric.missing_rails.values() for end in ends}
    between = {(a, b): worked for (a, b), worked in fabric.results.items() if a != b and named.isdisjoint((a, b))}
    tried = len(between) + cluster.measurements.more_pairs.get("rdma", 0)
    between, cut_off = without_cut_switches(cluster, rdma_cuts, between)
    found = attribute(hosts, between)

    def of_host(host: str) -> Finding:
        dead = [port for port in fabric.dead_ports(host) if port in fabric.matter[host]] or sorted(fabric.matter[host])
        summary = f"RDMA gets nowhere from {', '.join(dead)}, although ACTIVE: {fabric.why(host, dead)}"
        fix = "check its cable and switch port; for RoCE also its address, its MTU, and that UDP port 4791 is open"
        for setting in gid_choice.problems(cluster.all_nodes[host]):
            if setting.blame is JOB:
                return fail(JOB, summary, setting.fix or fix, device=dead[0])
        return fail(NODE, summary, fix, device=dead[0])

    failing: dict[str, set[str]] = defaultdict(set)
    for ends in (ends for ends, worked in between.items() if not worked):
        for host in ends:
            failing[host] |= fabric.matter[host].intersection(fabric.unserved(fabric.trials[ends]))
    fix = "check the switches between them; for RoCE also routes, MTUs, and that UDP port 4791 is open"
    for finding in tell(found, Telling("RDMA packet", of_host, lambda host: ",".join(sorted(failing[host])), fix)):
        first = finding.hosts[0]
        if finding.blame is LINK:
            failed = sorted(failing[first])
            finding.evidence = {"ports": " ".join(failed), "error": fabric.why(first, failed)}
        named.update(finding.hosts)
        yield finding
    for finding in crossed_rails(cluster, fabric, [host for host in hosts if host not in named]):
        named.update(finding.hosts)
        yield finding
    if left := [host for host in cut_off if host in fabric.matter and host not in named]:
        named.update(left)
        yield skip(f"left to {switch.id}", hosts=left)
    share = share_tried(len(hosts) - len(fabric.missing_rails), tried)
    covered = f" ({count(tried, 'pair')} of nodes tried, {share})" if share else ""
    demanding = {host for trial in fabric.trials.values() for host in trial.need_route_header}
    # Behind a cut uplink a port reaches only its own rail, however the others are joined.
    separate = (Fabric(cluster, list(set(hosts) - set(cut_off))) if cut_off else fabric).rails_are_separate
    works = {host for ends, worked in fabric.results.items() if worked for host in ends}

    def judged(node: Node) -> Iterator[Finding]:
        if node.adapters and node.name not in fabric.matter:
            raise Skip(why_it_sat_out(node))
        if node.name not in fabric.trials_of:
            if (
                "queue pair" not in node.facts.troubles
                and any(host != node.name for host in hosts)
                and not cluster.measurements.timed_out
            ):
                raise Skip("no peer could take part")
            node.need(None, "queue pair")
        if dead := [port for port in fabric.dead_ports(node.name) if (node.name, port) not in stranded]:
            on_a_rail = fabric.matter[node.name].intersection(dead)
            role = "" if on_a_rail else "; it is far from the job's GPUs, but NCCL may use it"
            fix = f"repair it, or leave it out: NCCL_IB_HCA=^={','.join(dead)}"
            summary = f"RDMA gets nowhere from {', '.join(dead)}: {fabric.why(node.name, dead)}{role}"
            yield warn(NODE if on_a_rail else JOB, summary, fix)
        if separate and node.name in works and integer(node.env.get("NCCL_CROSS_NIC"), 2) != 0:
            summary = "the rails don't route to each other, and NCCL may connect across them"
            yield warn(JOB, summary, "export NCCL_CROSS_NIC=0")
        if node.name in demanding and node.nccl_version < (2, 30, 7) and not cluster.is_all_of_a_one_node_job:
            summary = f"the ports demand a global route header, which NCCL {dotted(node.nccl_version)} doesn't send"
            yield warn(JOB, summary, "use NCCL 2.30.7 or newer, or a network plugin that sends it")
        arrives = len(fabric.tried_ports(node.name)) - len(fabric.dead_ports(node.name))
        yield passed(f"RDMA traffic arrives on {count(arrives, 'port')}{covered}", evidence={"pairs tried": tried})

    yield from for_each((node for node in nodes if node.name not in named), judged)


def why_it_sat_out(node: Node) -> str:
    if node.has_efa:
        return "EFA has no reliable-connection queue pairs"
    return f"moot after {route.id}" if node.open_rdma_ports else "NCCL would use no RDMA port"


def _cut_off_on_the_same_wire(node: Node) -> bool:
    """RoCE shares its interface with TCP, so it could only repeat TCP's failure."""
    cut_off = any(problem.blame is NODE for problem in route.problems(node))
    first = node.nccl_choice.first if cut_off else None
    return first is not None and all(
        any(gid.interface == first.interface for gid in nic.port.gids) for nic in node.open_rdma_ports
    )
