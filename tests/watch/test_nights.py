"""Real Gloo jobs under `run --restarts`, over SSH and under real Slurm."""

import functools
import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.lab import hardware
from tests.lab.cluster import PREFLIGHT, Lab, NodeSpec
from tests.watch.night import MISFORTUNES, ROOT, Night, kill, line_of

WAYS = ("ssh", "slurm")
RESUME = ("examples/resume.py", "--steps", 80)


@functools.cache
def undisturbed_weights():
    with Lab(0) as lab:
        program = [ROOT / RESUME[0], *RESUME[1:], "--pause", 0]
        done = lab.run("torchrun", "--standalone", "--nproc-per-node", 2, *program)
    return re.findall(r"weights (\w+)", done.stdout)


def night_on(lab, way, **specs):
    return Night(lab(3, sshd=True, own_pids=True, **specs), way)


@pytest.mark.parametrize("misfortune", MISFORTUNES)
@pytest.mark.parametrize("way", WAYS)
def test_the_job_ends_well_on_the_spare(lab, way, misfortune):
    night = night_on(lab, way).start(*RESUME, "--pause", 0.08)
    night.wait_for("step 10:")
    misfortune(night.lab, "n2")
    night.wait_for("trained on")
    assert night.story == [(1, ["n1", "n2"], ["n2"], "restarted")], night.log
    told = night.incidents[0]["explanation"]
    assert (told["blame"], told["hosts"]) == ("node", ["n2"]), night.log
    assert "attempt 2 of at most 4 on n[1,3], without n2" in night.log
    assert re.findall(r"starting at step (\d+)", night.log)[1] != "0"
    assert len(night.weights) == 1 and night.weights == undisturbed_weights()
    if way == "ssh":  # sbatch --wait would wait for the dead node's slurmd
        assert night.wait() == 0, night.log
    else:
        night.lab.wait_until(lambda: "JobState=RUNNING" not in night.slurm.run("scontrol", "show", "job").stdout, 60)
        assert "ExitCode=0:0" in night.slurm.run("scontrol", "show", "job").stdout
        night.process.kill()


@pytest.mark.parametrize("way", WAYS)
def test_a_hang_is_restarted_a_checkpoint_left_alone_and_a_bug_not_retried(lab, way):
    night = night_on(lab, way).start("train.py", "hang", "checkpoint+bug")
    assert night.wait() != 0, night.log
    assert night.story == [(1, ["n1", "n2"], [], "restarted"), (2, ["n1", "n2"], [], "reported")], night.log
    hang, bug = (incident["explanation"] for incident in night.incidents)
    assert (hang["ranks"], hang["hosts"], hang["where"]["line"]) == ([1], ["n2"], line_of("hang"))
    assert (bug["cause"], bug["ranks"]) == ("application", [1]) and "learning_rate" in bug["summary"]
    assert night.log.count("the job is not restarted: the fault is in the program") == 1
    assert (night.folder / "attempts").read_text().split() == ["n2", "n2"] and not night.ranks_left()
    from_dumps = night.lab.run(PREFLIGHT, "explain", f"{night.incidents[0]['evidence']}/dumps", "--format", "json")
    assert json.loads(from_dumps.stdout)["ranks"] == [1], from_dumps


def test_without_ptrace_the_hook_names_the_line_and_a_repeat_offender_is_set_aside(lab):
    night = night_on(lab, "ssh")
    denier = night.folder / "no-ptrace"
    subprocess.run(["gcc", "-o", denier, hardware.STANDINS / "no_ptrace.c"], check=True)
    # The agent can neither open a rank's memory nor read it by a system call.
    close = 'for file in /proc/[0-9]*/mem; do mount --bind /proc/sys/vm/drop_caches "$file"; done 2>/dev/null'
    python = shlex.join(["unshare", "--mount", "sh", "-c", f'{close}; exec "$@"', "sh", str(denier), sys.executable])
    night.start("train.py", "hang", "spin", "nothing", more=["--python", python, "--history", "history.db"])
    assert night.wait() == 0, night.log
    assert night.story == [(1, ["n1", "n2"], [], "restarted"), (2, ["n1", "n2"], ["n2"], "restarted")], night.log
    assert [each["explanation"]["where"]["line"] for each in night.incidents] == [line_of("hang"), line_of("spin")]
    assert all(each["explanation"]["waited_seconds"] >= 4 for each in night.incidents)
    assert (night.folder / "attempts").read_text().split() == ["n2", "n2", "n3"]
    assert "n2  2 incidents: stalled-rank" in night.lab.run(PREFLIGHT, "history", "--history", "history.db").stdout


def test_a_script_that_passes_on_no_variable_is_ended_and_another_job_is_not(lab):
    """It also waits for ever after a bug, which is no reason to try again."""
    night = night_on(lab, "ssh")
    launch = f"cd {night.folder}; {sys.executable} -m torch.distributed.run --nnodes 2 --master-addr n1"
    (night.folder / "launch.sh").write_text(
        f'#!/bin/sh\nssh -n n1 "{launch} --node-rank 0 $*" &\nssh -n n2 "{launch} --node-rank 1 $*"\nwait\n'
    )
    (night.folder / "launch.sh").chmod(0o755)
    night.start("train.py", "worker+bug", more=["--inside", "off"], launcher="./launch.sh")
    night.lab.wait_until((night.folder / "attempts").exists, seconds=200)
    bystander = f"RANK=0 setsid --fork {sys.executable} -c 'import time; time.sleep(600)' bystander >/dev/null 2>&1"
    assert night.lab.run("ssh", "n2", bystander).returncode == 0
    assert night.wait() == 124, night.log
    assert night.story == [(1, ["n1", "n2"], [], "reported")] and not night.ranks_left(), night.log
    assert "is gone" in night.log and "learning_rate" in night.incidents[0]["explanation"]["summary"]
    assert [line for line in night.lab.processes() if "bystander" in line]


def test_it_gives_up_when_too_few_nodes_are_left(lab):
    night = night_on(lab, "ssh").start(*RESUME, "--pause", 1)
    night.wait_for("starting at step")
    kill(night.lab, "n3")
    kill(night.lab, "n2")
    assert night.wait() != 0
    assert night.story == [(1, ["n1", "n2"], ["n2"], "gave-up")], night.log
    assert "giving up: too few nodes are left, 1 of the 2 that the job needs" in night.log
    assert not night.ranks_left()


@pytest.mark.parametrize("what", ["the job", "the step", "a warning"])
def test_a_cancellation_is_no_incident(lab, what):
    night = night_on(lab, "slurm").start(*RESUME, "--pause", 1)
    night.wait_for("starting at step")
    steps = night.slurm.run("squeue", "--steps", "--noheader", "--format=%i %j").stdout
    ways = {"the job": [1], "the step": re.findall(r"(\S+) bash", steps), "a warning": ["--batch", "--signal=USR1", 1]}
    night.slurm.run("scancel", *ways[what])
    night.wait()
    assert (night.incidents, night.log.count("starting at step")) == ([], 1), night.log


def test_among_peers_it_explains_and_leaves_restarting_to_the_platform(lab):
    night = Night(lab(2, NodeSpec(), own_pids=True), "slurm")
    torchrun = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint n1 train.py bug"
    run = f"{PREFLIGHT} run --restarts 2 --incidents peers.jsonl -- {torchrun}"
    done = night.slurm.run("srun", "--nodes", 2, *run.split())
    assert done.returncode == 1 and "restarting is left to the platform" in done.stderr, done
    assert [each["action"] for each in night.incidents] == ["reported"] * 2
    assert "application" in [each["explanation"]["cause"] for each in night.incidents]
    assert len((night.folder / "attempts").read_text().split()) == 1
