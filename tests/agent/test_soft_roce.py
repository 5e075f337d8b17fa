"""The real libibverbs and the kernel's RDMA stack."""

import ctypes
import subprocess

import pytest

from preflight.agent.queues import verbs_structs
from tests.lab import guests
from tests.lab.cluster import NodeSpec


@pytest.fixture
def cluster(lab):
    built = lab(1, NodeSpec(guests.RAILS))
    yield built
    print(guests.last_words(built))  # shown if the test has failed


def test_registration_and_traffic_on_soft_roce(cluster):
    """One test, because booting takes longer than all of its steps."""
    hosts = guests.boot(cluster, "n2", "n3")
    options = ("--python", guests.PYTHON, "--backend", "nccl", "--only", "rdma,net.route")

    limited = cluster.check(hosts[0], *options, "--setup", "ulimit -l 64")
    assert limited.failures == [("rdma.register", "job", hosts[:1])], limited
    assert "ENOMEM" in limited.one("rdma.register", "fail")["summary"]

    healthy = cluster.check(*hosts, *options)
    assert healthy.code == 0, healthy
    for check in ("rdma.devices", "rdma.register", "rdma.memlock", "rdma.gid", "rdma.counters"):
        assert healthy.one(check, "pass")["hosts"] == hosts
    assert healthy.one("rdma.link", "warn")["fix"] == "export NCCL_CROSS_NIC=0"
    reaches = [[error is None for error in row] for row in healthy["measurements"]["rdma"][0]["errors"]]
    assert reaches == [[True, False], [False, True]]

    flows = healthy["measurements"]["rdma_flows"]
    ways = {(flow["source"], flow["target"], flow["source_port"]) for flow in flows if flow["bytes_per_second"]}
    assert ways == {(a, b, port) for a in hosts for b in hosts for port in ("rxe0:1", "rxe1:1")}

    one_rail = (*options, "--env", "NCCL_IB_HCA==rxe0", "--skip", "rdma.bandwidth")
    assert cluster.check(*hosts, *one_rail).one("rdma.link", "pass")["hosts"] == hosts
    assert cluster.check(hosts[0], *one_rail).one("rdma.link", "pass")["hosts"] == hosts[:1]

    guests.drop_roce(cluster, "n3")
    dropped = cluster.check(*hosts, *one_rail)
    assert dropped.failures == [("rdma.link", "link", hosts)], dropped
    assert dropped.one("rdma.link", "fail")["evidence"] == {"ports": "rxe0:1", "error": "retries exceeded"}
    assert dropped.one("net.route", "pass")["hosts"] == dropped.one("rdma.ports", "pass")["hosts"] == hosts


@pytest.mark.lab
def test_the_structures_are_laid_out_as_in_the_header(tmp_path):
    nested = {"poll_cq": "ops.poll_cq", "post_send": "ops.post_send", "remote_addr": "wr.rdma.remote_addr"}
    lines = ["#include <infiniband/verbs.h>"]
    for name, structure in vars(verbs_structs).items():
        if name.startswith("ibv_"):
            for field, _ in (each for each in structure._fields_ if not each[0].startswith("_")):
                path = "wr.rdma.rkey" if (name, field) == ("ibv_send_wr", "rkey") else nested.get(field, field)
                lines.append(
                    f'_Static_assert(offsetof(struct {name}, {path}) == {getattr(structure, field).offset}, "");'
                )
            if name not in ("ibv_context", "ibv_qp"):  # of which we only read the start
                lines.append(f'_Static_assert(sizeof(struct {name}) <= {ctypes.sizeof(structure)}, "");')
    (tmp_path / "layout.c").write_text("\n".join(lines))
    compiled = subprocess.run(["gcc", "-fsyntax-only", tmp_path / "layout.c"], capture_output=True, text=True)
    assert (compiled.returncode, compiled.stderr) == (0, "")
