"""The labels in `kubectl get nodes -o json` that say where a node is."""

from collections import Counter

import msgspec
from msgspec import Struct

from preflight.job.inputs import UsageError
from preflight.job.topology.model import Plug, Topology, as_tree

# Each from the top down to the leaf. A cluster may have only some of a scheme's labels.
_SCHEMES = (
    [f"fabric.topograph.run/tier-{tier}" for tier in range(7, -1, -1)],
    [f"network.topology.nvidia.com/{tier}" for tier in ("datacenter", "core", "spine", "block", "leaf")],
    [f"topology.k8s.aws/network-node-layer-{layer}" for layer in range(1, 5)],
    [f"cloud.google.com/gce-topology-{tier}" for tier in ("block", "subblock")],
    [f"ib.coreweave.cloud/{tier}" for tier in ("fabric", "superpod", "leafgroup")],
)


class _NodeMetadata(Struct):
    name: str
    labels: dict[str, str] = {}


class _NodeAddress(Struct):
    address: str


class _NodeStatus(Struct):
    addresses: list[_NodeAddress] = []


class _ListedNode(Struct):
    metadata: _NodeMetadata
    status: _NodeStatus = msgspec.field(default_factory=_NodeStatus)


class _NodeList(Struct):
    items: list[_ListedNode]


def read(text: str, labels: list[str]) -> Topology:
    try:
        nodes = msgspec.json.decode(text, type=_NodeList).items
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"it is not what kubectl get nodes -o json prints: {error}") from None
    present = {key for node in nodes for key in node.metadata.labels}
    if absent := [key for key in labels if key not in present]:
        raise UsageError(f"no node has the label {absent[0]}")
    keys = labels or next((scheme for scheme in _SCHEMES if present.intersection(scheme)), [])
    if not keys:
        raise UsageError("no node has a label that is known to name a switch; name yours with --topology-label")
    paths = [tuple(filter(None, map(node.metadata.labels.get, keys))) for node in nodes]
    switches = {path[:depth] for path in paths for depth in range(1, len(path) + 1)}
    uses = Counter(switch[-1] for switch in switches)  # each pod may have a rack 1
    names = {switch: switch[-1] if uses[switch[-1]] == 1 else ".".join(switch) for switch in switches}
    plugs = [
        Plug(names[path], name)
        for node, path in zip(nodes, paths, strict=True)
        for name in dict.fromkeys([node.metadata.name, *(each.address for each in node.status.addresses)])
        if path
    ]
    return as_tree(plugs, {names[switch]: [names[switch[:-1]]] for switch in switches if switch[:-1]})
