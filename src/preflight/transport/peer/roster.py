"""Who came to a meeting, and which nodes that makes."""

import re
import socket
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from preflight.agent.probes.context import identity
from preflight.hook.devices import in_reach
from preflight.job.meeting import Arrival, Peers
from preflight.job.spec import Access, Job, Task


class Instance(Struct, eq=False):
    """What it says of itself."""

    hostname: str
    machine: str
    rank: int | None
    least: int
    most: int
    ranks: int | None = None  # on its node, if it was told
    task: Task | None = None  # if it is one rank of the job

    @classmethod
    def this(cls, job: Job, access: Access, peers: Peers) -> "Instance":
        task = None if peers.local_rank is None else Task.seeing(peers.local_rank, *in_reach(access.env))
        return cls(socket.gethostname(), identity(), peers.rank, peers.least, peers.most, job.nproc_per_node, task)

    def arrival(self, host: str, ranks_count: bool) -> Arrival:
        return Arrival(host, self.rank if ranks_count else None, self.least, self.most)


def by_node(instances: Sequence[Instance]) -> dict[str, list[Instance]]:
    """By label, in the order of their ranks. The first of each node runs its agent."""
    nodes: dict[object, list[Instance]] = defaultdict(list)
    for instance in sorted(instances, key=lambda instance: instance.rank or 0):
        nodes[instance.machine if instance.task else instance].append(instance)
    names = Counter(first.hostname for first, *_ in nodes.values())
    labelled: dict[str, list[Instance]] = {}
    for number, node in enumerate(nodes.values()):
        name, rank = node[0].hostname, node[0].rank
        plain = re.fullmatch(r"\w[\w.-]{0,200}", name, re.ASCII) and names[name] == 1
        label = name if plain else f"rank{number if rank is None else rank}"
        labelled[f"{label}.{number}" if label in labelled else label] = node
    return labelled


def absent(instances: Sequence[Instance], peers: Peers) -> list[str]:
    """Labels for those that the job cannot do without."""
    taken = {instance.rank for instance in instances}
    labels = [f"unnamed{n}" if None in taken else f"rank{n}" for n in range(peers.most) if n not in taken]
    return labels[: max(0, peers.least - len(instances))]


def tasks_by_host(nodes: dict[str, list[Instance]]) -> dict[str, list[Task]]:
    """With one instance on every node, each may well go on to start ranks of its own, so none counts as a rank."""
    if all(len(node) == 1 for node in nodes.values()):
        return {}
    return {label: [instance.task for instance in node if instance.task] for label, node in nodes.items()}


def ranks_by_host(nodes: dict[str, list[Instance]]) -> dict[str, int]:
    """An agent has only the GPUs of the instance that started it, so it stands for the ranks that share those."""
    sharing = {label: sum(task.gpus == own[0].gpus for task in own) for label, own in tasks_by_host(nodes).items()}
    return {label: ranks for label, node in nodes.items() if (ranks := node[0].ranks or sharing.get(label))}
