"""From which pairs of nodes can talk to whose fault it is, and which pairs to try."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

Pair = tuple[str, str]

ALL_PAIRS_UP_TO = 64
_STRIDES = 6  # above that, each node has twice this many peers
_EXTRA_PEERS = 12


@dataclass(frozen=True)
class Attribution:
    bad_hosts: list[str] = field(default_factory=list)  # talk to nobody, while their peers talk to each other
    bad_links: list[Pair] = field(default_factory=list)
    sides: list[list[str]] = field(default_factory=list)  # of a split, the largest first
    undecided: list[str] = field(default_factory=list)  # fail too, but the evidence can't tell whose fault it is

    @property
    def clean(self) -> bool:
        return not (self.bad_hosts or self.bad_links or self.sides or self.undecided)


def pair(a: str, b: str) -> Pair:
    return (a, b) if a < b else (b, a)


def first_pairs(hosts: Sequence[str]) -> list[Pair]:
    """All of them, or neighbours and a few ever longer strides, which cross racks and switches."""
    count = len(hosts)
    if count <= ALL_PAIRS_UP_TO:
        return [pair(a, b) for a, b in itertools.combinations(hosts, 2)]
    strides = {1, 2} | {round((count // 2) ** (step / (_STRIDES - 2))) for step in range(1, _STRIDES - 1)}
    pairs = (pair(hosts[at], hosts[(at + stride) % count]) for stride in sorted(strides) for at in range(count))
    return list(dict.fromkeys(pairs))


def further_pairs(hosts: Sequence[str], results: Mapping[Pair, bool]) -> list[Pair]:
    """Untried pairs around the failures: a node or a side that seems cut off may only have had unlucky peers."""
    groups = _groups(hosts, results)
    main = groups[0] if groups and len(groups[0]) > 1 else []
    in_main = set(main)
    # Those that only witnessed an outsider's failure need no more tries.
    on_bad_links = {
        host for ends, worked in results.items() if not worked and in_main.issuperset(ends) for host in ends
    }
    pairs = []
    for offset, host in enumerate(host for host in hosts if host not in in_main or host in on_bad_links):
        pairs += [pair(host, peer) for peer in _spread(main, offset) if peer != host]
    sides = [group for group in groups if len(group) > 1][:_EXTRA_PEERS]
    for a, b in itertools.combinations(sides, 2):
        pairs += map(pair, _spread(a, 0), _spread(b, 1))
    pairs += [pair(group[0], side[0]) for group in groups if len(group) == 1 for side in sides]
    return [ends for ends in dict.fromkeys(pairs) if ends not in results]


def _spread(hosts: Sequence[str], offset: int) -> list[str]:
    count = min(_EXTRA_PEERS, len(hosts))
    return [hosts[(offset + step * len(hosts) // count) % len(hosts)] for step in range(count)]


def attribute(hosts: Sequence[str], results: Mapping[Pair, bool]) -> Attribution:
    """`results` may hold pairs with other hosts; they are ignored."""
    groups = _groups(hosts, results)
    group_of = {host: number for number, group in enumerate(groups) for host in group}
    failed = [(a, b) for (a, b), worked in results.items() if not worked and a in group_of and b in group_of]

    def talks(host: str) -> bool:
        return len(groups[group_of[host]]) > 1

    witnesses: dict[str, list[str]] = defaultdict(list)
    for a, b in failed:
        witnesses[a].append(b)
        witnesses[b].append(a)
    silent = [host for host in hosts if host in witnesses and not talks(host)]
    bad = {host for host in silent if sum(map(talks, witnesses[host])) >= 2}
    across = {
        group_of[host] for a, b in failed if talks(a) and talks(b) and group_of[a] != group_of[b] for host in (a, b)
    }
    return Attribution(
        bad_hosts=[host for host in silent if host in bad],
        bad_links=[(a, b) for a, b in failed if group_of[a] == group_of[b]],
        sides=[groups[number] for number in sorted(across)],
        undecided=[host for host in silent if host not in bad],
    )


def _groups(hosts: Sequence[str], results: Mapping[Pair, bool]) -> list[list[str]]:
    """Hosts joined by working pairs, the largest group first, each in the order given."""
    leader = {host: host for host in hosts}

    def find(host: str) -> str:
        while leader[host] != host:
            leader[host] = host = leader[leader[host]]
        return host

    for (a, b), worked in results.items():
        if worked and a in leader and b in leader:
            leader[find(a)] = find(b)
    groups: dict[str, list[str]] = defaultdict(list)
    for host in hosts:
        groups[find(host)].append(host)
    return sorted(groups.values(), key=len, reverse=True)


class Reach:
    """Who can be expected to reach whom, where only some pairs were tried."""

    def __init__(self, hosts: Sequence[str], results: Mapping[Pair, bool]) -> None:
        groups = [group for group in _groups(hosts, results) if len(group) > 1]
        self._results, self._group = results, {host: number for number, group in enumerate(groups) for host in group}
        self.talking = [host for host in hosts if host in self._group]
        self.main = groups[0] if groups else []

    def joins(self, a: str, b: str) -> bool:
        return self._results.get(pair(a, b), self._group.get(a, -1) == self._group.get(b))


def without_links(hosts: Sequence[str], links: Iterable[Pair]) -> list[str]:
    """A large subset that holds no bad link. Of two equal ends, the one given first stays."""
    peers: dict[str, set[str]] = defaultdict(set)
    present = set(hosts)
    for a, b in links:
        if a in present and b in present:
            peers[a].add(b)
            peers[b].add(a)
    kept: set[str] = set()
    for host in sorted(hosts, key=lambda host: len(peers[host])):
        if kept.isdisjoint(peers[host]):
            kept.add(host)
    return [host for host in hosts if host in kept]
