"""`explain --job`, with real Slurm. The lab keeps no accounts, so a stand-in answers for sacct."""

import json
import os
import subprocess

import pytest

from preflight.explain import slurm_job
from preflight.job.inputs import UsageError
from tests.lab.cluster import PREFLIGHT, Lab
from tests.lab.slurm import Slurm

FORGETFUL = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"
OLD_FIELDS = "JobID JobIDRaw State ExitCode NodeList User JobName WorkDir SubmitLine"


@pytest.fixture(scope="module")
def slurm():
    with Lab(1) as lab:
        yield Slurm(lab, "KillWait=1")


def submitted(slurm, script, *options, until):
    job = slurm.run("sbatch", "--parsable", *options, "--wrap", script).stdout.strip()
    slurm.lab.wait_until(lambda: until in slurm.run("scontrol", "show", "job", job).stdout, 60)
    return job


def explained(slurm, job):
    done = slurm.run(PREFLIGHT, "explain", "--job", job, "--format", "json")
    return json.loads(done.stdout) if done.stdout else done.stderr


@pytest.mark.lab
def test_the_files_of_a_job_are_found(slurm):
    script = "echo fine; echo '[rank1]: KeyError: 1' >&2; exit 1"
    job = submitted(slurm, script, "-J", "my run", "-o", "%x-%j.out", "-e", "%x-%N-%4j.err", until="JobState=FAILED")
    answer = explained(slurm, job)
    assert (answer["cause"], answer["ranks"], answer["unread"]) == ("application", [1], [])
    assert answer["evidence"][0]["file"].endswith(f"my run-n1-{job:0>4}.err")


@pytest.mark.lab
def test_slurms_word_counts_where_the_log_is_gone(slurm):
    job = submitted(slurm, "sleep 60", "-o", "gone.out", until="JobState=RUNNING")
    slurm.lab.wait_until((slurm.lab.folder / "gone.out").exists, 30)
    slurm.run("scancel", job)
    slurm.lab.wait_until(lambda: "JobState=CANCELLED" in slurm.run("scontrol", "show", "job", job).stdout, 60)
    (slurm.lab.folder / "gone.out").unlink()
    answer = explained(slurm, job)
    assert (answer["cause"], answer["evidence"][0]["file"], len(answer["unread"])) == ("stopped", "scontrol", 1)


@pytest.mark.lab
def test_jobs_that_cannot_be_explained(slurm):
    assert "has not started" in explained(slurm, submitted(slurm, "true", "--hold", until="PENDING"))
    array = submitted(slurm, "true", "--array=0-1", until="ArrayTaskId=0 ")
    assert "stands for 2 jobs" in explained(slurm, array)
    assert "pass its log instead" in explained(slurm, "999")


def stand_in(folder, **scripts):
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)


@pytest.mark.parametrize(
    ("fields", "more", "name"),
    [
        (OLD_FIELDS, ["sbatch job.sh"], "slurm-40_2.out"),
        (OLD_FIELDS, ["sbatch --output=%x.%j.log job.sh"], "run.42.log"),
        (f"{OLD_FIELDS} StdOut StdErr", ["sbatch job.sh", "%u-%A.out", ""], "trainer-40.out"),
    ],
)
@pytest.mark.parametrize(
    ("state", "log", "cause"),
    [
        ("TIMEOUT", "step 9", "stopped"),
        ("OUT_OF_MEMORY", "Killed", "killed"),
        ("FAILED", "step 9", "unknown"),
        ("COMPLETED", "step 9", "none"),
    ],
)
@pytest.mark.slow
def test_a_job_that_has_left_the_controller(tmp_path, fields, more, name, state, log, cause):
    row = "\x1f".join(["40_2", "42", state, "0:0", "n1", "trainer", "run", str(tmp_path), *more])
    stand_in(tmp_path, scontrol=FORGETFUL, sacct=f"[ $1 = --helpformat ] && echo {fields} || echo '{row}'")
    (tmp_path / name).write_text(log)
    command = [PREFLIGHT, "explain", "--job", "40_2", "--format", "json"]
    done = subprocess.run(command, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, timeout=60)
    answer = json.loads(done.stdout)
    assert (answer["cause"], answer["unread"]) == (cause, [])


@pytest.mark.parametrize(
    ("job", "scripts", "said"),
    [
        ("--all", {}, "takes a Slurm job's id"),
        ("7", {}, "cannot run scontrol"),
        ("7", {"scontrol": "exec /bin/sleep 60"}, "scontrol got no answer"),
        ("7", {"scontrol": FORGETFUL, "sacct": "exec /bin/sleep 60"}, "sacct got no answer"),
        ("7", {"scontrol": FORGETFUL, "sacct": "true"}, "sacct has none either"),
    ],
)
@pytest.mark.slow
def test_trouble_with_slurm_is_one_line(tmp_path, monkeypatch, job, scripts, said):
    stand_in(tmp_path, **scripts)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("preflight.job.slurm._COMMAND_SECONDS", 2)
    with pytest.raises(UsageError, match=said):
        slurm_job.find_job(job)
