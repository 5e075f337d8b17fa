"""Topology files, and finding the nodes in them."""

import json
import lzma

import pytest

import preflight
from preflight.analysis.view import Cluster
from preflight.analysis.wiring import part_of, rails_of
from preflight.facts import Facts
from preflight.job.topology.files import read_topology
from tests import facts

CONF = """# two racks
SwitchName=a Nodes=n[1-2] LinkSpeed=900
SwitchName=b Nodes=n3,n4
SwitchName=top Switches=a,b
"""
SCONTROL = """SwitchName=a Level=0 LinkSpeed=1 Nodes=n[1-2]
SwitchName=b Level=0 LinkSpeed=1 Nodes=n[3-4]
SwitchName=top Level=1 LinkSpeed=1 Nodes=n[1-4] Switches=a,b
"""
YAML = """---
- topology: racks
  cluster_default: true
  block:
    blocks:
      - {block: all, nodes: "n[1-4]"}
- topology: wires
  tree:
    switches:
      - switch: top
        children: a,b
      - switch: a
        nodes: n[1-2]
      - switch: b
        nodes: n[3-4]
"""
IBNETDISCOVER = """# Topology file
switchguid=0xa(a)
Switch\t40 "S-000000000000000a"\t\t# "MF0;a:MQM9700/U1" enhanced port 0 lid 1 lmc 0
[1]\t"H-0000000000000010"[1](10) \t\t# "n1 mlx5_0" lid 11 4xNDR
[2]\t"H-0000000000000020"[1](20) \t\t# "MT4129 ConnectX7   Mellanox Technologies" lid 12 4xNDR
[3]\t"S-000000000000000c"[1]\t\t# "top" lid 3 4xNDR
[41]\t"H-00000000000000aa"[1](aa) \t\t# "Mellanox Technologies Aggregation Node" lid 9 4xNDR

Switch\t40 "S-000000000000000b"\t\t# "b" enhanced port 0 lid 2 lmc 0
[1]\t"H-0000000000000030"[1](30) \t\t# "n1 mlx5_0" lid 13 4xNDR
[2]\t"H-0000000000000999"[1](999) \t\t# "n4 mlx5_0" lid 14 4xNDR
[3]\t"S-000000000000000c"[2]\t\t# "top" lid 3 4xNDR

Switch\t40 "S-000000000000000c"\t\t# "top" enhanced port 0 lid 3 lmc 0
[1]\t"S-000000000000000a"[3]\t\t# "MF0;a:MQM9700/U1" lid 1 4xNDR
[2]\t"S-000000000000000b"[3]\t\t# "b" lid 2 4xNDR
[3]\t"H-0000000000000077"[1](77) \t\t# "ufm mlx5_0" lid 4 4xNDR

Ca\t1 "H-0000000000000010"\t\t# "n1 mlx5_0"
[1](10) \t"S-000000000000000a"[1]\t\t# lid 11 lmc 0 "MF0;a:MQM9700/U1" lid 1 4xNDR
"""


def kubectl(top, leaf):
    names = ["n1.cluster.example", "N2", "ip-10-0-0-4", "n4"]
    items = [{"metadata": {"name": name, "labels": {top: "top", leaf: "aabb"[at]}}} for at, name in enumerate(names)]
    items[2]["status"] = {"addresses": [{"type": "InternalIP", "address": "10.0.0.4"}]}
    return json.dumps({"kind": "List", "items": [*items, {"metadata": {"name": "control-plane"}}]}, indent=4)


KUBECTL = kubectl("topology.k8s.aws/network-node-layer-2", "topology.k8s.aws/network-node-layer-3")


def chains(tmp_path, text, labels=(), name="topology"):
    (path := tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    scene = facts.Scene(4)
    for number, node in enumerate(scene.nodes.values(), 1):
        node.adapters[0].guid = f"0000:0000:0000:00{number}0"
    own = part_of(read_topology(path, list(labels)), Cluster(scene.job, Facts(scene.nodes, scene.measurements)))
    return [" ".join([plug.host, *own.chain(plug.leaf)]) for plug in own.plugs]


TWO_LEAVES = ["n1 a top", "n2 a top", "n3 b top", "n4 b top"]


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n")], ids=["unix", "windows"])
@pytest.mark.parametrize(
    "text",
    [CONF, SCONTROL, YAML, IBNETDISCOVER, KUBECTL, CONF.lower().replace("n3,", "n3,\\\n  ").replace("=a ", ' = "a" ')],
    ids=["conf", "scontrol", "yaml", "ibnetdiscover", "kubectl", "typed"],
)
def test_every_format_gives_the_same_tree(tmp_path, text, saved):
    assert chains(tmp_path, saved(text)) == TWO_LEAVES


def test_a_packed_file_and_a_sites_own_labels(tmp_path):
    assert chains(tmp_path, lzma.compress(IBNETDISCOVER.encode()), name="fabric.xz") == TWO_LEAVES
    assert chains(tmp_path, kubectl("row", "rack"), ["row", "rack"]) == TWO_LEAVES


def test_switches_side_by_side_are_one(tmp_path):
    text = CONF.replace("=top", "=s1") + "SwitchName=s2 Switches=b,a\nSwitchName=c Nodes=n[3-4]\n"
    assert chains(tmp_path, text)[1:3] == ["n2 a s[1-2]", "n3 b,c s[1-2]"]


def test_blocks_are_leaves(tmp_path):
    text = "BlockName=a Nodes=n[1-3]\nBlockName=b Nodes=n4\nBlockName=spare\nBlockSizes=2,4\n"
    assert chains(tmp_path, text)[2:] == ["n3 a", "n4 b"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "names no switch"),
        ("n[1-4]\n", "--topology takes Slurm's"),
        (CONF.replace("Switches=a,b", "Switches=a,c"), "'top' lists the switch 'c', which is not defined"),
        (CONF.replace("Nodes=n3", "Node=n3"), "line 3: there is no setting 'node'"),
        (CONF.replace("n3,n4", "n3 n4"), "line 3: expected settings .* not 'n4'"),
        (CONF.replace("n[1-2]", "n[1-2"), "line 2: 'n\\[1-2' is not a host name"),
        (CONF.replace("Name=b", "Name=a"), "line 3: 'a' is defined twice"),
        (CONF.replace(" Nodes=n3,n4", ""), "line 3: 'b' needs either"),
        (CONF + "Include more.conf\n", "Include is not followed"),
        (CONF + "SwitchName=x Switches=y\nSwitchName=y Switches=x\n", "is above itself"),
        (YAML.replace("children: a,b", "children: {a: b}"), "not a valid topology.yaml"),
        ("- topology: none\n  flat: true\n", "puts no node on any switch"),
        (IBNETDISCOVER.partition('Switch\t40 "S-000000000000000c')[0], "seems to be cut short"),
        (IBNETDISCOVER[: IBNETDISCOVER.index("0020")], "line 5: .* is not a port"),
        (KUBECTL[:-20], "not what kubectl get nodes -o json prints"),
        (kubectl("row", "rack"), "name yours with --topology-label"),
    ],
)
def test_a_bad_file_is_refused_before_any_login(tmp_path, text, said):
    (path := tmp_path / "topology").write_text(text)
    with pytest.raises(preflight.UsageError, match=f"topology.*{said}"):
        preflight.check(via="false", topology=path)


def test_nodes_that_the_topology_lacks_are_named(tmp_path):
    (path := tmp_path / "topology").write_text(CONF)
    scene = facts.Scene(6)
    cluster = Cluster(scene.job, Facts(scene.nodes, scene.measurements))
    scene.measurements.topology = part_of(read_topology(path, []), cluster)
    assert scene.problems() == ["net.switch warn job n5,n6"]


def test_a_node_that_lacks_a_port_keeps_its_others_on_their_rails():
    scene = facts.Scene(3)
    facts.with_adapters(scene.last, facts.adapter("mlx5_1"))
    rails = rails_of(list(Cluster(scene.job, Facts(scene.nodes, scene.measurements)).nodes))
    assert [list(rail) for rail in rails] == [["n1", "n2"], ["n1", "n2", "n3"]]
