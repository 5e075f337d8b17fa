"""Real traffic through a lab of three leaves."""

from tests.lab.cluster import NodeSpec
from tests.lab.leaves import Leaves
from tests.lab.slurm import Slurm


def problems(result):
    found = (each for each in result["findings"] if each["status"] in ("fail", "warn", "unknown"))
    return [(each["check"], each["status"], each["blame"], each["hosts"]) for each in found]


def test_each_fault_is_blamed_once(lab):
    """One lab for all of them, because the first check has to send the agents."""
    cluster = lab(6)
    leaves = Leaves(cluster, 2)
    options = ("n[1-6]", "--topology", leaves.file, "--smoke", "off", "--only", "net")

    healthy = cluster.check(*options)
    assert (problems(healthy), healthy["bad_switches"]) == ([], []), healthy
    assert len(healthy.one("net.switch", "pass")["hosts"]) == 6

    leaves.throttle("leaf1-up", "leaf1-down")
    result = cluster.check(*options, "--need", 4)
    assert problems(result) == [("net.switch", "warn", "link", ["n1", "n2"])], result
    assert result.one("net.switch", "warn")["summary"].startswith("the uplink of leaf1 is slow:")
    assert result["bad_switches"] == [{"switch": "leaf1", "hosts": ["n1", "n2"], "check": "net.switch"}]
    assert (result["good_hosts"], result["bad_hosts"]) == (["n3", "n4", "n5", "n6"], [])
    assert result["measurements"]["rendezvous"][-1]["master"] == "n3"
    leaves.repair("leaf1-up", "leaf1-down")

    leaves.throttle("leaf2-up", "n3-eth0", "n4-eth0")
    result = cluster.check(*options)
    assert problems(result) == [("net.switch", "warn", "link", ["n3", "n4"])], result
    assert result.one("net.switch", "warn")["summary"].startswith("the leaf switch leaf2 is slow:")
    leaves.repair("leaf2-up", "n3-eth0", "n4-eth0")

    leaves.throttle("eth0", on="n5")
    result = cluster.check(*options)
    assert (problems(result), result["bad_switches"]) == ([("net.bandwidth", "warn", "node", ["n5"])], []), result
    leaves.repair("eth0", on="n5")

    cluster.sh("ip link set leaf3-up down")
    result = cluster.check(*options[:3], *leaves.via(), "--only", "net,smoke.allreduce", "--nproc-per-node", 1)
    assert problems(result) == [("net.switch", "fail", "link", ["n5", "n6"])], result
    assert result.one("net.switch", "fail")["summary"].startswith("the uplink of leaf3 is cut:")
    assert (result["bad_hosts"], result["bad_links"]) == ([], [])
    assert result["good_hosts"] == result["smoke"]["hosts"] == ["n1", "n2", "n3", "n4"]

    result = cluster.check(*options)  # now the logins cross it too
    assert problems(result) == [("node.reachable", "fail", "link", ["n5", "n6"])], result
    assert (result["bad_hosts"], [bad["switch"] for bad in result["bad_switches"]]) == ([], ["leaf3"])


def test_inside_slurm_the_topology_is_slurms(lab):
    cluster = lab(4, sshd=False)
    leaves = Leaves(cluster, 2)
    slurm = Slurm(cluster, topology=leaves.file.read_text())
    check = ("preflight", "check", "--smoke", "off", "--only", "net.switch", "--verbose")
    done = slurm.run("salloc", "--nodes", 4, *check, env={"SLURM_TOPO_LEN": 20})
    assert "traffic flows through 2 leaf switches" in done.stdout, done


def test_a_slow_rail_of_tcp(lab):
    cluster = lab(3, NodeSpec(("eth0", "eth1")))
    Leaves(cluster, 3).throttle("eth1", on="n2")
    result = cluster.check("n[1-3]", "--only", "net.bandwidth", "--env", "GLOO_SOCKET_IFNAME=eth0,eth1")
    assert problems(result) == [("net.bandwidth", "warn", "node", ["n2"])], result
    assert "on eth1 (rail 1)" in result.one("net.bandwidth", "warn")["summary"]
