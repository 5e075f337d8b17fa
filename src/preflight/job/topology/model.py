"""A fabric as a tree of switches."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct, structs

from preflight.job.hosts import fold
from preflight.job.inputs import UsageError, quoted


class Plug(Struct, omit_defaults=True):
    """What hangs on a leaf: one port of an adapter or, where no port is given, the whole node."""

    leaf: str
    host: str = ""
    adapter: str = ""
    port: int = 0
    guid: str = ""  # the adapter's


class Topology(Struct):
    plugs: list[Plug]
    parents: dict[str, str]  # by switch

    def chain(self, switch: str) -> tuple[str, ...]:
        """From this switch to the top."""
        chain = [switch]
        while parent := self.parents.get(chain[-1]):
            if parent in chain:
                raise UsageError(f"the switch {quoted(parent)} is above itself")
            chain.append(parent)
        return tuple(chain)


def as_tree(plugs: list[Plug], above: Mapping[str, Collection[str]]) -> Topology:
    """Switches that stand side by side become one, such as spine[1-4]: we can't tell which a packet takes."""
    beside: dict[object, set[str]] = defaultdict(set)
    for plug in plugs:
        beside[plug.host, plug.adapter, plug.guid, plug.port].add(plug.leaf)
    names = _joined(beside.values())
    while True:
        parents: dict[str, set[str]] = defaultdict(set)
        for switch, its in above.items():
            parents[names.get(switch, switch)].update(its)
        if (wider := _joined([*beside.values(), *parents.values()])) == names:
            break
        names = wider
    topology = Topology(
        [structs.replace(plug, leaf=names[plug.leaf]) for plug in plugs],
        {switch: names[min(its)] for switch, its in parents.items() if its},
    )
    for switch in topology.parents:
        topology.chain(switch)
    return topology


def _joined(sets: Iterable[set[str]]) -> dict[str, str]:
    """By switch, one name for it and all that share a set with it."""
    groups: dict[str, frozenset[str]] = {}
    for members in set(map(frozenset, sets)):
        whole = members.union(*{groups[member] for member in members if member in groups})
        groups |= dict.fromkeys(whole, whole)
    names = {group: fold(group) for group in set(groups.values())}
    return {switch: names[group] for switch, group in groups.items()}
