"""Real Gloo jobs under torchrun on two nodes, each broken in one way."""

import sys

import pytest

from preflight.explain.diagnose import explain_lines
from tests.lab.cluster import NodeSpec, ip

JOB = """
import datetime, os, signal, time, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
rank = dist.get_rank()
dist.all_reduce(torch.ones(4))
{fault}
dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
"""


def run_job(cluster, fault="", before="", nodes=(1, 2), options="", wait="wait"):
    (cluster.folder / "job.py").write_text(JOB.format(fault=fault))
    launch = f"{sys.executable} -m torch.distributed.run --nnodes 2 --master-addr {ip('n1')} {options}"
    starts = [f"ssh n{node} '{before} {launch} --node-rank {node - 1} {cluster.folder}/job.py' &" for node in nodes]
    cluster.sh("\n".join(["exec >job.log 2>&1", *starts, f"{wait} || true"]))
    return (cluster.folder / "job.log").read_text()


@pytest.mark.parametrize(
    ("fault", "cause", "ranks"),
    [
        ("if rank == 1: {}['label']", "application", [1]),
        ("if rank == 1: os.kill(os.getpid(), signal.SIGKILL)", "killed", [1]),
        (
            "if rank == 1: time.sleep(3)\ndist.monitored_barrier(timeout=datetime.timedelta(seconds=1))",
            "stalled-rank",
            [1],
        ),
        ("dist.all_reduce(torch.ones(4 + 400 * rank))", "desync", []),
    ],
    ids=["exception", "sigkill", "late rank", "unequal sizes"],
)
def test_a_fault_in_the_program(lab, fault, cause, ranks):
    log = run_job(lab(2), fault)
    explanation = explain_lines(log.splitlines())
    assert (explanation.cause, explanation.ranks) == (cause, ranks), log


def test_a_healthy_job(lab):
    # On one node, since two launchers race at their exit and one may then log an error.
    log = run_job(lab(1), "print('summed')", nodes=[1], options="--nnodes 1 --nproc-per-node 2")
    assert (explain_lines(log.splitlines()).cause, log.count("summed")) == ("none", 2), log


def test_an_interface_that_does_not_exist(lab):
    log = run_job(lab(2), before="GLOO_SOCKET_IFNAME=eth9")
    assert explain_lines(log.splitlines()).cause == "no-interface", log


def test_a_node_that_never_starts(lab):
    log = run_job(lab(2), nodes=[1], options="--rdzv-conf timeout=2")
    assert explain_lines(log.splitlines()).cause == "rendezvous", log


def test_names_that_resolve_to_loopback(lab):
    # The rank that listens waits several times its time-out, so the log is read once the other has failed.
    log = run_job(lab(2, every=NodeSpec(own_name="127.0.1.1")), wait="wait -n")
    assert explain_lines(log.splitlines()).cause == "hostname", log
