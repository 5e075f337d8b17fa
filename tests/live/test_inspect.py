"""`preflight inspect` on real Gloo jobs. `python -m tests.live` runs each fault and look-alike ten times."""

import shlex
import subprocess
import sys

import pytest

from tests.lab import hardware
from tests.lab.cluster import ORDINARY_USER, PREFLIGHT, NodeSpec
from tests.lab.slurm import Slurm
from tests.live.jobs import FAULTS, FORMS, LOOK_ALIKES, Job, inspect, line_of

FOUR_RANKS = ["n1", "n1", "n2", "n2"]
CASES = [(FORMS[number % 3], what, number % 4) for number, what in enumerate(FAULTS)]
CASES += [("plain", what, 0) for what in LOOK_ALIKES]
LOST = {"1.MemoryInfo": "!15"}
AS_THE_USER = ["setpriv", "--reuid", ORDINARY_USER, "--regid", "4242", "--clear-groups"]


@pytest.mark.parametrize(("form", "what", "rank"), CASES)
def test_a_fault_names_its_rank_and_line_and_a_look_alike_nobody(lab, form, what, rank):
    lab = lab(2, own_pids=True)
    job = Job(lab, form, what, rank).start_ranks(FOUR_RANKS)
    found = inspect(lab, "n[1-2]", seconds=5)
    assert job.mistakes(found) == {}, found
    assert (found["world_size"], found["seen"]) == (4, 3 if what == "dead" else 4)
    assert all("train.py" in command for command in lab.processes())


def test_torchrun_two_jobs_and_the_text(lab):
    lab = lab(2, own_pids=True)
    assert (inspect(lab, "n[1-2]")["state"], inspect(lab, "n1").code) == ("none", 3)
    stuck = Job(lab, "plain", "asleep", 1)
    for number, node in enumerate(lab.specs):
        where = f"--nnodes 2 --node-rank {number} --master-addr n1 --master-port {stuck.port}"
        stuck.start(node, "torchrun", *where.split(), *stuck.arguments)
    Job(lab, "plain", "nothing", 0).start_ranks(["n2", "n2"])
    stuck.wait(2)
    done = lab.run(PREFLIGHT, "inspect", "n[1-2]")
    lines = done.stdout.splitlines()
    assert done.returncode == 1 and lines[0].startswith("STUCK  rank 1 on n2 is asleep, and the others have waited")
    assert "job: train.py of root, 2 ranks on n[1-2]" in lines
    assert f"    at: {stuck.script}:{line_of('asleep')} in misbehave" in lines
    assert "    node: the passive checks find nothing wrong with n2" in lines
    assert lines[-1].startswith("another job: train.py of root on n2 is running")


def test_mp_spawn_on_this_machine_is_never_paused(lab):
    lab = lab(1, own_pids=True)
    job = Job(lab, "spawn", "deadlocked", 1)
    job.start("n1", sys.executable, *job.arguments)
    job.wait(3).host_of = {1: "n1"}
    # A thread that is stopped or traced, however briefly, gives up its processor.
    switches = "cat /proc/$(pgrep -f spawn_mai[n] | sed -n 2p)/status | grep ctxt_switches"
    before = lab.run_on("n1", "bash", "-ec", switches).stdout
    found = inspect(lab, before=lab.inside("n1"))
    assert job.mistakes(found) == {} and "counted in the order" in found["notes"][0], found
    assert before and before == lab.run_on("n1", "bash", "-ec", switches).stdout


def test_mpirun_through_via(lab):
    lab = lab(2, own_pids=True)
    job = Job(lab, "plain", "other", 2)
    forwarded = [word for name in (*job.env, "PATH") for word in ("-x", name)]
    job.start("n1", "mpirun", "--allow-run-as-root", "-H", "n1:2,n2:1", *forwarded, sys.executable, *job.arguments)
    job.wait(3).host_of = {2: "n2"}
    assert job.mistakes(found := inspect(lab, "n[1-2]", "--via", "ssh {host}")) == {}, found


def test_a_slurm_job_by_its_id(lab):
    lab = lab(2, own_pids=True)
    slurm = Slurm(lab)
    jobs = [Job(lab, "plain", what, 1) for what in ("asleep", "nothing")]
    for job in jobs:
        job.start(None, "srun", "--nodes", 2, sys.executable, *job.arguments, env=slurm.env)
        job.wait(2).host_of = {1: "n2"}
    for number, job in enumerate(jobs, 1):
        found = inspect(lab, "--job", number, env=slurm.env)
        assert job.mistakes(found) == {} and not found["other_jobs"], found
    assert inspect(lab, "--job", 1, "--transport", "ssh", env=slurm.env)["ranks"] == [1]
    unknown = inspect(lab, "--job", 99, env=slurm.env)
    assert unknown.code == 2 and "explain --job 99" in unknown.err


def test_an_ordinary_user_who_may_not_read_memory(lab):
    lab = lab(2, own_pids=True)
    denier = lab.folder / "no-ptrace"
    subprocess.run(["gcc", "-o", denier, hardware.STANDINS / "no_ptrace.c"], check=True)
    # The user can't reach the tests' Python, so the ranks change to that user once they have started.
    job = Job(lab, "plain", "asleep", 2)
    job.env["BECOME"] = 4242
    job.start_ranks(FOUR_RANKS)
    (lab.folder / "closed").touch(0)
    for node in lab.specs:
        closing = f"for pid in $(pgrep -f trai[n].py); do mount --bind {lab.folder}/closed /proc/$pid/mem; done"
        assert lab.run_on(node, "bash", "-ec", closing).returncode == 0
    python = shlex.join([*AS_THE_USER, str(denier), "/usr/bin/python3"])
    found = inspect(lab, "n[1-2]", "--python", python)
    assert (found["state"], found["ranks"], found["hosts"], found["where"]) == ("stuck", [2], ["n2"], None), found
    assert [group["doing"] for group in found["groups"]] == ["waiting", "asleep"]
    assert len(found["notes"]) == 1 and "ptrace is forbidden on n[1-2], so there are no stacks" in found["notes"][0]


def test_a_lost_gpu_is_the_nodes_fault(lab):
    healthy, lost = (NodeSpec(nvml=hardware.gpus(2) | spoilt, sys=hardware.pci_gpus(2)) for spoilt in ({}, LOST))
    lab = lab(2, healthy, own_pids=True, n2=lost)
    Job(lab, "plain", "asleep", 1).start_ranks(["n1", "n2"])
    found = inspect(lab, "n[1-2]")
    assert [found[key] for key in ("cause", "blame", "ranks", "hosts")] == ["gpu-lost", "node", [1], ["n2"]], found


def test_a_frozen_mount_is_the_nodes_fault(lab):
    lab = lab(2, own_pids=True)
    # A FUSE file system whose server never answers, and on the other node one that refuses at once.
    mount = "mount -t tmpfs x /mnt; mkdir /mnt/data; exec 7<>/dev/fuse; mount -i -t fuse"
    mount += " -o fd=7,rootmode=40000,user_id=0,group_id=0 data /mnt/data"
    assert lab.run_on("n1", "bash", "-ec", mount).returncode == 0
    assert lab.run_on("n2", "bash", "-ec", f"{mount}; sleep 600 >/dev/null 2>&1 &").returncode == 0
    Job(lab, "plain", "mount", 1).start_ranks(["n1", "n2"])
    found = inspect(lab, "n[1-2]")
    assert [found[key] for key in ("cause", "blame", "ranks", "hosts")] == ["storage", "node", [1], ["n2"]], found
    assert "/mnt/data" in found["summary"] and found["where"]["line"] == line_of("mount")


def test_a_node_that_is_cut_off(lab):
    lab = lab(3, own_pids=True)
    Job(lab, "plain", "nothing", 0).start_ranks(["n1", "n2", "n3"])
    lab.firewall("n3", "drop")
    found = inspect(lab, "n[1-3]")
    assert [found[key] for key in ("state", "blame", "hosts")] == ["stuck", "node", ["n3"]], found


@pytest.mark.parametrize("wrong", ["--seconds 0", "--seconds nan", "--job 12;id", "--transport peer"])
def test_wrong_usage(lab, wrong):
    done = lab(1, own_pids=True).run(PREFLIGHT, "inspect", *wrong.split())
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done
