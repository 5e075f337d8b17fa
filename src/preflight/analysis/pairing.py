"""Who sends to whom, in a number of rounds that doesn't grow with the cluster.

In a round each port sends to at most one peer and hears from at most one, so no two flows share a port.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from preflight.analysis.wiring import Chain

Way = tuple[str, str]  # from one host to another


def shifted(hosts: Sequence[str], stride: int) -> list[Way]:
    return [(host, hosts[(at + stride) % len(hosts)]) for at, host in enumerate(hosts) if stride % len(hosts)]


def within_leaves(hosts: Sequence[str], chains: Mapping[str, Chain], stride: int) -> list[Way]:
    """Hosts whose place is not known count as one leaf."""
    return [way for leaf in _by_leaf(hosts, chains) if stride < len(leaf) for way in shifted(leaf, stride)]


def rounds_for(hosts: Sequence[str], chains: Mapping[str, Chain]) -> list[list[Way]]:
    """Two within each leaf. Then one to the next leaf, and one to a far one, which crosses the top of the tree."""
    rounds = [within_leaves(hosts, chains, stride) for stride in (1, 2)]
    if len(leaves := _by_leaf(hosts, chains)) > 1:
        in_order = [host for leaf in leaves for host in leaf]
        near = min(max(map(len, leaves)), len(hosts) // 2)
        far = len(hosts) // 2 if len(hosts) >= 4 * near else len(hosts) - near
        rounds += [shifted(in_order, near), shifted(in_order, far if far != near else near + 1)]
    return rounds


def _by_leaf(hosts: Sequence[str], chains: Mapping[str, Chain]) -> list[list[str]]:
    leaves = defaultdict(list)
    for host in hosts:
        leaves[chains.get(host, ())[::-1]].append(host)
    return [leaves[path] for path in sorted(leaves)]
