"""How the all-reduce that passed went: over which network, how fast, and who held it up."""

from collections.abc import Iterator

from preflight.analysis import rounds
from preflight.analysis.findings import JOB, LINK, NODE, Finding, Skip, passed, skip, warn
from preflight.analysis.speed import floor_for, peak, stragglers, work_times
from preflight.analysis.view import MEASUREMENTS_TO_ACCUSE, MIN_TO_COMPARE, Cluster, Node
from preflight.facts import EVERYTHING, Round
from preflight.judging.declare import cluster_check, for_each
from preflight.models import hca, plugins
from preflight.rules.gpu.compute import compute
from preflight.rules.smoke.results import absent, allreduce, collectives
from preflight.units import size


def _proof(cluster: Cluster) -> tuple[Round | None, list[Finding]]:
    """The largest round that passed, and what is to be said of the nodes outside it."""
    proof = max(rounds.proofs(cluster.measurements.rounds), key=lambda round_: len(round_.ranks), default=None)
    outside = [node for node in cluster.nodes if not (proof and node.name in proof.ranks)]
    return proof, list(for_each(outside, lambda node: absent(node, [allreduce, collectives])))


@cluster_check("smoke.transport", "Did NCCL use RDMA where it is there?",
    blames=[JOB], needs=["torch", "all_reduce", "gpudirect"], consults=[allreduce, collectives], disturbs=EVERYTHING,
    foresees=["rdma-fallback", "efa"], headline=2)  # fmt: skip
def transport(cluster: Cluster, nodes: list[Node]) -> Iterator[Finding]:
    """Reads which network NCCL says it chose. Falling back to TCP is silent, and the job runs many times slower.
    That is a warning where the node has something better: an RDMA port that is up, Slingshot, or the GPU networks of
    Google Cloud's A3."""
    if cluster.smoke_backend == "gloo":
        raise Skip("the all-reduce did not use NCCL")
    proof, others = _proof(cluster)
    yield from others
    for host, ranks in proof.ranks.items() if proof else ():
        node, network = cluster.all_nodes[host], ranks[0].network
        if proof and len(proof.ranks) == 1:
            yield skip("one node uses no network", hosts=[host])
        elif network is None:
            yield skip("this NCCL does not log its network", hosts=[host])
        elif network in ("Socket", "FastSocket") and (better := _better_than_tcp(node)):
            yield warn(JOB, f"NCCL used TCP, although {better[0]}", better[1], hosts=[host])
        else:
            copied = node.facts.gpudirect and node.facts.gpudirect.rdma is False
            yield passed(f"over {network}" + (", through the host's memory" if copied else ""), hosts=[host])


def _better_than_tcp(node: Node) -> tuple[str, str] | None:
    """What the node has, and how to come by it."""
    why = "NCCL_DEBUG=INFO makes NCCL say why it passed over the adapters"
    if fabric := plugins.fabric_of(node.facts):
        return f"the node has {fabric.name}, for the {fabric.plugin} plugin", f"{fabric.fix}; {why}"
    if any(nic.active for nic in hca.all_ports(node.facts.adapters or [])):
        return "RDMA ports are up", f"see the rdma checks; {why}"
    return None


@cluster_check("smoke.bandwidth", "Is the all-reduce as fast as it should be?",
    blames=[LINK], needs=["torch", "all_reduce", "timings"], consults=[allreduce, collectives],
    disturbs=EVERYTHING)  # fmt: skip
def bandwidth(cluster: Cluster, nodes: list[Node]) -> Iterator[Finding]:
    """The peak bus bandwidth, as nccl-tests defines it, over a few sizes, or over all with --sweep. It is held
    against --min-busbw, or the profile's floor at the size that it names; with neither it is only reported. A miss is
    measured again first."""
    proof, others = _proof(cluster)
    yield from others
    if proof is None:
        return
    if len(proof.all_ranks) == 1:
        raise Skip("one rank sends nothing")
    hosts = proof.hosts
    best = max((run for run in cluster.measurements.rounds if run.hosts == hosts and run.passed), key=peak)
    table = [
        {"size": size(bytes_), "algbw GB/s": round(algbw, 3), "busbw GB/s": round(busbw, 3)}
        for bytes_, algbw, busbw in rounds.bandwidths(best)
    ]
    measured, floor = f"busbw {peak(best):.3g} GB/s", floor_for(cluster, best)
    if floor is None:
        yield skip(f"{measured}, with no floor to hold it against", evidence={"sizes": table})
    elif peak(best) < floor:
        fix = "see the other warnings, then look for a congested or degraded link; --sweep shows every size"
        summary = f"{measured}, below the floor of {floor:g}"
        yield warn(LINK, summary, fix, hosts=list(proof.hosts), evidence={"sizes": table})
    yield passed(measured, evidence={"sizes": table})


@cluster_check("smoke.straggler", "Would one node keep the others waiting?",
    blames=[NODE], needs=["torch", "all_reduce", "work_times"], consults=[compute, allreduce, collectives],
    disturbs=EVERYTHING)  # fmt: skip
def straggler(cluster: Cluster, nodes: list[Node]) -> Iterator[Finding]:
    """Inside a collective every rank takes equally long, so each rank times the same matrix product before it. A
    node is named if it takes three times as long as the usual one in three measurements."""
    proof, others = _proof(cluster)
    yield from others
    if proof is None:
        return
    times = work_times(cluster, proof.hosts)
    if len(times) < MIN_TO_COMPARE:
        raise Skip("too few nodes to compare")
    for host, factor in stragglers(times).items():
        if compute.problems(cluster.all_nodes[host]):
            yield skip(f"moot after {compute.id}", hosts=[host])
        elif len(times[host]) >= MEASUREMENTS_TO_ACCUSE:
            summary = f"takes {factor:.1f} times as long as its peers for the same work, so every step waits for it"
            yield warn(NODE, summary, "look for other processes, throttling or a slower model", hosts=[host])
        else:
            yield skip("slow once, and not measured again", hosts=[host])
    yield passed("no straggler")
