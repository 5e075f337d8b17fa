"""Each fault of a simulated fabric is blamed on the right part, once."""

import random
import re

import pytest

from preflight.render import formats
from preflight.report.anonymous import anonymised
from preflight.report.model import load_report
from tests.fabric import faults
from tests.fabric.simulation import TCP, SimulatedFabric


@pytest.mark.parametrize("known", ["ports", "nodes"])
@pytest.mark.parametrize("fault", faults.FAULTS)
def test_a_fault_is_blamed_once(fault, known):
    for seed, (nodes, leaf, oversubscribed) in enumerate([(6, 2, 1), (11, 3, 3)]):
        fabric = SimulatedFabric(nodes, leaf, 2, known=known, oversubscribed=oversubscribed, seed=seed)
        expected = faults.plant(fabric, fault, random.Random(seed), rails=2)
        assert fabric.run() == expected, fabric.findings
        assert fabric.report.bad_hosts == []


def test_four_faults_at_once_among_eight_rails():
    fabric = SimulatedFabric(32, 4)
    fabric.limits = {("up", 1, 0): 100, ("down", 1, 0): 100, ("leaf", 3, 5): 150, ("out", "n22", 6): 200}
    fabric.limits |= {("up", 7, 2): 0}
    assert sorted(fabric.run()) == [
        ("net.switch", "fail", "link", ["leaf7r2"]),
        ("net.switch", "warn", "link", ["leaf1r0"]),
        ("net.switch", "warn", "link", ["leaf3r5"]),
        ("rdma.bandwidth", "warn", "node", ["n22"]),
    ]
    slow = fabric.said("rdma.bandwidth", "warn")
    assert (slow.device, "on mlx5_6:1 (rail 6)" in slow.summary) == ("mlx5_6:1", True)
    assert fabric.report.good_hosts == fabric.hosts[:28]
    assert {bad.switch: bad.hosts for bad in fabric.report.bad_switches}["leaf3r5"] == fabric.under(3)


@pytest.mark.parametrize("nodes", [12, 48])
def test_the_rounds_do_not_grow_with_the_cluster(nodes):
    fabric = SimulatedFabric(nodes, 4, 2)
    assert (fabric.run(), set(fabric.rounds.values())) == ([], {5})


@pytest.mark.parametrize("known", ["nodes", None])
def test_oversubscription_is_no_fault(known):
    assert SimulatedFabric(48, 8, 1, known=known, oversubscribed=8).run() == []


def test_one_slow_pair_is_found_among_flows_that_are_merely_crowded():
    fabric = SimulatedFabric(48, 8, 1, oversubscribed=4)
    fabric.limits = {("pair", "n3", "n11", 0): 50}
    assert fabric.run() == [("rdma.bandwidth", "warn", "link", ["n3", "n11"])]
    assert max(fabric.rounds.values()) < 15


@pytest.mark.parametrize("sizes", [(18, 3, 10), (3, 2, 20, 4)])
@pytest.mark.parametrize("way", ["up", "down"])
def test_leaves_of_uneven_size(sizes, way):
    fabric = SimulatedFabric(sum(sizes), sizes, 1)
    fabric.limits = {(way, 2, 0): 100}
    assert fabric.run() == [("net.switch", "warn", "link", ["leaf2r0"])]


def test_a_pods_uplink_and_the_spine():
    fabric = SimulatedFabric(24, 4, 1, pod=2, known="nodes")
    fabric.limits = {("pod", 1, 0): 50}
    assert fabric.run() == [("net.switch", "warn", "link", ["pod1"])]
    fabric = SimulatedFabric(12, 4, 1, known="nodes")
    fabric.limits = {("spine", 0): 50}
    assert fabric.run() == [("net.switch", "warn", "link", ["pod0"])]


@pytest.mark.parametrize(("gigabits", "status"), [(10, "warn"), (0, "fail")])
def test_of_two_leaves_neither_is_singled_out(gigabits, status):
    fabric = SimulatedFabric(7, 4, 1, known="nodes")
    fabric.limits = {("up", 0, TCP): gigabits}
    assert (fabric.run(), fabric.report.bad_switches) == ([("net.switch", status, "link", ["leaf0", "leaf1"])], [])
    assert fabric.report.good_hosts == (fabric.hosts if gigabits else fabric.under(0))


def test_a_node_that_is_alone_on_its_leaf_is_not_blamed():
    fabric = SimulatedFabric(9, 4, 1, burn_seconds=1)
    fabric.limits = {("up", 2, 0): 50}
    assert (fabric.run(), fabric.report.bad_hosts) == ([("rdma.bandwidth", "fail", "link", ["n9"])], [])


def test_two_slow_neighbours_do_not_frame_the_node_that_both_send_to():
    fabric = SimulatedFabric(12, 12, 1, known=None)
    fabric.limits = {("out", "n10", 0): 100, ("out", "n11", 0): 50}
    assert fabric.run() == [("rdma.bandwidth", "warn", "node", [host]) for host in ("n10", "n11")]


@pytest.mark.parametrize("without", [{"known": None}, {"known": "nodes", "skip": ["net.switch"]}])
@pytest.mark.parametrize(("gigabits", "check"), [(1, "net.bandwidth"), (0, "net.route")])
def test_without_the_switches_a_bad_uplink_is_still_one_problem(without, gigabits, check):
    fabric = SimulatedFabric(6, 2, 1, **without)
    fabric.limits = {("up", 1, TCP): gigabits, ("down", 1, TCP): gigabits}
    assert [(each[0], each[2]) for each in fabric.run()] == [(check, "link")]


def test_a_whole_rail():
    fabric = SimulatedFabric(4, 4, 4, known=None)
    fabric.limits = {("leaf", 0, 2): 100}
    assert fabric.run() == [("rdma.bandwidth", "warn", "link", fabric.hosts)]
    fabric = SimulatedFabric(4, 4, 4, known=None)
    fabric.limits = {("adapter", host, 2): 100 for host in fabric.hosts}
    assert fabric.run() == [("rdma.bandwidth", "warn", "job", fabric.hosts)]


@pytest.mark.parametrize(("pcie", "warned"), [(512, True), (256, False)])
def test_ports_that_are_all_slow_are_held_to_what_line_and_slot_can_carry(pcie, warned):
    fabric = SimulatedFabric(3, 3, 2)
    fabric.limits = {("adapter", host, rail): 195 for host in fabric.hosts for rail in (0, 1)}
    for adapter in (adapter for node in fabric.nodes.values() for adapter in node.adapters):
        adapter.pcie_gigabits = pcie
    assert fabric.run() == [("rdma.bandwidth", "warn", "job", fabric.hosts)] * warned


@pytest.mark.parametrize(
    ("gigabits", "burn", "status"), [(330, None, None), (330, 1, "warn"), (250, None, "warn"), (250, 1, "fail")]
)
def test_burn_in_is_stricter(gigabits, burn, status):
    fabric = SimulatedFabric(1, 1, known=None, burn_seconds=burn)
    fabric.limits = {("adapter", "n1", 3): gigabits}
    assert fabric.run() == ([("rdma.bandwidth", status, "node", ["n1"])] if status else [])


def test_a_lower_bound_is_neither_a_fault_nor_a_pass():
    fabric = SimulatedFabric(6, 3, 2)
    fabric.python_limited = {"n2"}
    assert (fabric.run(), fabric.said("rdma.bandwidth", "skip").hosts) == ([], ["n2"])


def test_lower_bounds_of_its_peers_do_not_excuse_a_slow_adapter():
    fabric = SimulatedFabric(3, 3, 2)
    fabric.python_limited, fabric.limits = {"n1"}, {("adapter", "n2", 1): 50}
    assert fabric.run() == [("rdma.bandwidth", "warn", "node", ["n2"])]


def test_a_port_at_a_lower_line_rate_is_told_once():
    fabric = SimulatedFabric(4, 4, 2, only=["rdma.ports", "rdma.bandwidth"])
    fabric.nodes["n2"].adapters[1].ports[0].gigabits = 100
    fabric.limits = {("adapter", "n2", 1): 98}
    assert fabric.run() == [("rdma.ports", "warn", "node", ["n2"])]


@pytest.mark.parametrize(
    ("need", "chosen"), [(4, "n5 n6 n7 n8"), (6, "n5 n6 n7 n8 n9 n10"), (7, "n5 n6 n7 n8 n9 n10 n1")]
)
def test_spares_avoid_a_bad_switch(need, chosen):
    fabric = SimulatedFabric(10, 4, 1, need=need)
    fabric.limits = {("up", 0, 0): 50}
    fabric.run()
    assert fabric.report.good_hosts == chosen.split()


@pytest.mark.parametrize(("rail", "check", "nodes"), [(TCP, "net.route", 80), (0, "rdma.link", 20)])
def test_a_check_says_what_share_it_tried_and_burn_in_tries_all(rail, check, nodes):
    brief, thorough = (SimulatedFabric(nodes, 8, 1, known=None, burn_seconds=burn) for burn in (None, 3600))
    brief.limits = thorough.limits = {("pair", "n3", "n11", rail): 0}
    assert brief.run() == []
    assert ("14% of all 3160" if rail == TCP else "21% of all 190") in brief.said(check).summary
    assert thorough.run() == [(check, "fail", "link", ["n3", "n11"])]
    assert thorough.said(check).evidence["pairs tried"] == nodes * (nodes - 1) // 2
    assert len(thorough.report.measurements.connections) < 16 * nodes + 20 * 19


def test_a_report_keeps_its_own_part_of_the_topology_and_can_be_shared(tmp_path):
    fabric = SimulatedFabric(12, 3, 2)
    fabric.job.hosts = fabric.hosts = fabric.hosts[:9]
    fabric.nodes = {host: fabric.nodes[host] for host in fabric.hosts}
    for plug in fabric.job.topology.plugs:
        plug.leaf = plug.leaf.replace("leaf", "zurich")
    parents = fabric.job.topology.parents
    fabric.job.topology.parents = {switch.replace("leaf", "zurich"): parent for switch, parent in parents.items()}
    fabric.limits = {("leaf", 1, 1): 50}
    fabric.run()
    (saved := tmp_path / "report.json").write_text(fabric.report.to_json())
    assert ("zurich1r1" in saved.read_text(), "zurich3" in saved.read_text()) == (True, False)
    shared = anonymised(load_report(saved))
    assert (shared.judged_alike, "zurich" in shared.report.to_json()) == (True, False)
    marked = re.findall(r'<span class="switch warn">! (.*?)</span>', formats.render(shared.report, "html"))
    assert marked == [shared.report.bad_switches[0].switch]
    assert 'switch_bad{check="net.switch",switch="zurich1r1"} 1' in formats.render(fabric.report, "prometheus")
