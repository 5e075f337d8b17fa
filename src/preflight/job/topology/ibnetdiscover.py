"""What ibnetdiscover prints: every switch, and what each of its ports leads to."""

import re
from collections import Counter, defaultdict

from preflight.job.inputs import UsageError, quoted
from preflight.job.topology.model import Plug, Topology, as_tree

# Switch	65 "S-2c5e..."		# "MF0;leaf-04:MQM9701/U1" enhanced port 0 lid 73 lmc 0
_SWITCH = re.compile(r'Switch\s+\d+\s+"S-(\w+)"(?:\s*#\s*"(.*)")?')
# [1]	"H-e09d..."[1](e09d...) 		# "gpu01 mlx5_5" lid 647 4xNDR
_CABLE = re.compile(r'\[\d+\](?:\[ext \d+\])?\s+"([SHR])-(\w+)"\[(\d+)\][^#]*(?:#\s*"(.*)")?')
_OWN_NAME = re.compile(r"MF\d;([^:]+):.*")
_HOST_AND_ADAPTER = re.compile(r"(\S+) (\S+)")


def read(text: str) -> Topology:
    described: dict[str, str] = {}
    neighbours: dict[str, set[str]] = defaultdict(set)
    plugs: list[Plug] = []
    switch = None
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if found := _SWITCH.match(line):
            switch = found[1]
            described[switch] = _OWN_NAME.sub(r"\1", found[2] or "").strip()
        elif line.startswith(("Ca", "Rt")):  # their cables were listed with the switches
            switch = None
        elif switch and line.startswith("["):
            if not (found := _CABLE.match(line)):
                raise UsageError(f"line {number}: {quoted(line)} is not a port as ibnetdiscover prints it")
            kind, guid, port, description = found.groups("")
            if kind == "S":
                neighbours[switch].add(guid)
            elif kind == "H" and "Aggregation Node" not in description:  # that is SHARP, inside the switch
                named = _HOST_AND_ADAPTER.fullmatch(description)
                host, adapter = named.groups() if named else ("", "")
                plugs.append(Plug(switch, host, adapter, int(port), guid.lower()))
    if missing := set().union(*neighbours.values()) - described.keys():
        raise UsageError(
            f"cables lead to the switch S-{min(missing)}, which is not listed; the file seems to be cut short"
        )
    uses = Counter(described.values())  # unmanaged switches all bear their maker's name
    names = {guid: name if name and uses[name] == 1 else f"S-{guid}" for guid, name in described.items()}
    above = _above(neighbours, Counter(plug.leaf for plug in plugs))
    for plug in plugs:
        plug.leaf = names[plug.leaf]
    return as_tree(plugs, {names[guid]: [names[other] for other in its] for guid, its in above.items()})


def _above(neighbours: dict[str, set[str]], adapters: Counter[str]) -> dict[str, set[str]]:
    """Up is away from the leaves. A spine may have an adapter or two as well, such as the subnet manager's."""

    def is_leaf(switch: str) -> bool:
        fuller = sum(adapters[other] > adapters[switch] for other in neighbours[switch])
        return fuller < 2 or 2 * fuller <= len(neighbours[switch])

    above: dict[str, set[str]] = {}
    level = set(filter(is_leaf, list(adapters)))
    while level:
        above |= {switch: {other for other in neighbours[switch] - level if other not in above} for switch in level}
        level = set().union(*(above[switch] for switch in level))
    return above
