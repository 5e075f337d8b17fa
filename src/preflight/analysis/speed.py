"""What is slow. The coordinator measures it again, and the checks name it if it stays so."""

import statistics
from collections import defaultdict
from collections.abc import Collection

from preflight.analysis import rounds
from preflight.analysis.view import MIN_TO_COMPARE, Cluster, Node, remembered
from preflight.facts import Round
from preflight.job.profile import Floor
from preflight.job.spec import Backend

_STRAGGLER_FACTOR = 3


def gpu_times(node: Node) -> dict[int, list[float]]:
    """By CUDA index."""
    times = defaultdict(list)
    for rank in (rank for ranks in node.rounds for rank in ranks):
        if rank.work_seconds and rank.local_rank < len(node.visibility.devices):
            times[rank.local_rank].append(rank.work_seconds)
    return times


@remembered
def slow_gpus(cluster: Cluster) -> dict[tuple[str, int], float]:
    """By host and CUDA index, how many times slower each is, at its best, than the usual GPU of its model."""
    best: dict[str | None, dict[tuple[str, int], float]] = defaultdict(dict)
    for node in cluster.nodes if cluster.smoke_backend == "nccl" else ():
        for index, times in gpu_times(node).items():
            gpu = node.gpu_of(index)
            if gpu and not gpu.processes and not gpu.mig_enabled:  # else it has only a share
                best[gpu.name][node.name, index] = min(times)
    slow = {}
    for peers in (of_model for of_model in best.values() if len(of_model) >= MIN_TO_COMPARE):
        usual = statistics.median(peers.values())
        for (host, index), seconds in peers.items():
            if seconds > usual * cluster.all_nodes[host].rules.thresholds.slow_gpu_factor:
                slow[host, index] = seconds / usual
    return slow


def profile_floor(cluster: Cluster, backend: Backend, hosts: Collection[str]) -> Floor | None:
    """A profile's floor is for NCCL on all of the GPUs."""
    nodes = [cluster.all_nodes[host] for host in hosts]
    floors = [node.rules.floors.one_node if len(nodes) == 1 else node.rules.floors.many_nodes for node in nodes]
    if backend != "nccl" or not all(floors) or any(node.ranks < (node.expected_gpus or 2) for node in nodes):
        return None
    return min(filter(None, floors), key=lambda floor: floor.busbw)


def floor_for(cluster: Cluster, round_: Round) -> float | None:
    floor = profile_floor(cluster, round_.backend, round_.hosts)
    large_enough = floor and any(size >= int(floor.size_gib * 2**30) for size, _, _ in rounds.bandwidths(round_))
    return cluster.job.min_busbw or (floor.busbw if floor and large_enough else None)


def peak(round_: Round) -> float:
    return max((busbw for _, _, busbw in rounds.bandwidths(round_)), default=0.0)


def work_times(cluster: Cluster, hosts: tuple[str, ...]) -> dict[str, list[float]]:
    """By host, the time of its slowest rank's matrix product in each round."""
    times = defaultdict(list)
    for host in hosts:
        node = cluster.all_nodes[host]
        for ranks in node.rounds:
            if len(ranks) == node.ranks and all(rank.work_seconds for rank in ranks):
                times[host].append(max(rank.work_seconds or 0 for rank in ranks))
    return times


def stragglers(times: dict[str, list[float]]) -> dict[str, float]:
    """With how many times slower each is, at its best, than the usual node."""
    if len(times) < MIN_TO_COMPARE:
        return {}
    usual = statistics.median(min(seconds) for seconds in times.values())
    return {host: min(seconds) / usual for host, seconds in times.items() if min(seconds) > _STRAGGLER_FACTOR * usual}
