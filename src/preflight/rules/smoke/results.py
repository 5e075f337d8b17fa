"""Do the all-reduce and the other collectives give the right results?"""

from collections.abc import Iterator, Sequence

from preflight.analysis import rounds
from preflight.analysis.findings import JOB, LINK, NODE, Finding, Skip, Unknown, passed, skip, unknown
from preflight.analysis.view import Cluster, Node, remembered
from preflight.facts import EVERYTHING, Round
from preflight.judging.declare import Check, cluster_check, first_failed, for_each
from preflight.rules.gpu.compute import broken_torch, compute, starts_cuda
from preflight.rules.smoke.culprits import culprits_of
from preflight.units import count


@remembered
def _ruled_out(cluster: Cluster) -> dict[str, str]:
    """By host, the first check whose failure kept it out of the all-reduce."""
    from preflight.rules.catalogue import checks_for  # which imports this module

    earlier = [check for check in checks_for(cluster.job.profile) if "all_reduce" not in check.needs]
    return {node.name: cause for node in cluster.nodes if (cause := first_failed(node, earlier))}


def absent(node: Node, after: Sequence[Check]) -> Iterator[Finding]:
    """What to say of a node that has no result of its own."""
    cluster = node.cluster
    if cause := _ruled_out(cluster).get(node.name) or first_failed(node, after):
        raise Skip(f"moot after {cause}")
    rounds.skip_if_python_is_guessed(node)
    if reason := rounds.cannot_start(node):
        fix = "name the job's interpreter with --python or --setup"
        fix += "" if cluster.job.burn_seconds else ", or add --smoke off"
        yield unknown(reason, fix=fix if node.facts.torch else None)
        return
    if cluster.measurements.timed_out:
        raise Unknown(cluster.missing("the all-reduce"))
    if node.rounds and allreduce.left_out(cluster.job):
        raise Unknown(f"it fails an all-reduce, and {allreduce.id} is left out")
    yield skip("took no part in an all-reduce that passed")


@cluster_check("smoke.allreduce", "Does a real all-reduce give the right sum on every rank?",
    blames=[NODE, LINK, JOB], needs=["torch", "all_reduce"], consults=[starts_cuda, compute],
    disturbs=EVERYTHING, foresees=["gpu-isolation", "imex", "timeout"], headline=1)  # fmt: skip
def allreduce(cluster: Cluster, nodes: list[Node]) -> Iterator[Finding]:
    """Runs on the nodes that are still fit. If it fails, each node runs alone, then in pairs, then suspects with
    proven nodes, until a node, GPU or link is named; a last round proves the rest. A failed NCCL round is repeated
    with one path turned off at a time, such as peer-to-peer or GPUDirect, and the setting that cures it is named."""
    yield from _judge(cluster, allreduce)


@cluster_check("smoke.collectives", "Do the other collectives give the right results?",
    blames=[NODE, LINK, JOB], needs=["torch", "all_reduce", "collectives"], consults=[starts_cuda, compute, allreduce],
    disturbs=EVERYTHING)  # fmt: skip
def collectives(cluster: Cluster, nodes: list[Node]) -> Iterator[Finding]:
    """Broadcast, all-gather, reduce-scatter and all-to-all, where the backend has them. All-to-all connects every
    pair of ranks, so it is left out above 512."""
    yield from _judge(cluster, collectives)


def _judge(cluster: Cluster, check: Check) -> Iterator[Finding]:
    sound = {node.name for node in cluster.nodes if not first_failed(node, [starts_cuda, compute])}
    counted = rounds.counted(cluster.measurements.rounds, sound)
    failed = [round_ for round_ in counted if not round_.passed and round_.purpose != "switch"]
    named = set()
    if check is allreduce:
        for node in cluster.nodes:
            if node.name in sound and (finding := broken_torch(node)):
                named.add(node.name)
                yield finding
    if failed and _check_of(failed[0]) is check:
        for finding in culprits_of(cluster, counted, failed):
            named.update(finding.hosts)
            yield finding
    elif failed and check is collectives and allreduce.left_out(cluster.job):
        raise Unknown("the all-reduce before them failed")

    def got_through(round_: Round) -> bool:
        return round_.passed or (check is allreduce and _check_of(round_) is collectives)

    through = [round_ for round_ in counted if round_.purpose == "whole" and got_through(round_)]
    spoken_for = named | {host for round_ in through for host in round_.ranks}
    rest = (node for node in cluster.nodes if node.name not in spoken_for)
    yield from for_each(rest, lambda node: absent(node, check.consults))
    if through:
        ranks = max(through, key=lambda round_: len(round_.ranks)).all_ranks
        if check is allreduce:
            yield passed(f"{count(len(ranks), 'rank')} got the right sum with {through[-1].backend}")
        else:
            yield passed(", ".join(ranks[0].collectives))


def _check_of(round_: Round) -> Check:
    troubled = [rank for rank in round_.all_ranks if rank.trouble or rank.wrong]
    later = troubled and all(rank.stage == "collectives" for rank in troubled)
    return collectives if later else allreduce
