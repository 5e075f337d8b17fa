"""Where Slurm's variables say that we are, and asking Slurm about a job."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from preflight.job.hosts import Host, parse_hosts
from preflight.job.inputs import UsageError, quoted

VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
SETS_VISIBLE_DEVICES = "Slurm sets it for each task, wherever it manages the GPUs"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script and salloc's shell are steps too
_COMMAND_SECONDS = 15
_FILTERS = ("SACCT_", "SINFO_", "SQUEUE_", "SLURM_TOPO_LEN")  # they would hide jobs or nodes, or cut lines short
FORGOTTEN = "Invalid job id"  # the controller keeps a job for MinJobAge, five minutes by default


def allocation(env: Mapping[str, str]) -> list[Host]:
    return parse_hosts([env.get("SLURM_JOB_NODELIST", "")]) if "SLURM_JOB_ID" in env else []


def inside_a_task(env: Mapping[str, str]) -> bool:
    step = env.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in env


def variables_of(job_id: str) -> dict[str, str]:
    """Those that lead to the nodes of a running job."""
    refuse_wrong_id(job_id)
    if_over = f"if it has ended, use preflight explain --job {job_id}"
    try:
        rows = ask("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%A %T %N").splitlines()
    except UsageError as error:
        if FORGOTTEN not in str(error):
            raise
        rows = []
    if not rows:
        raise UsageError(f"Slurm's controller has no job {job_id}; {if_over}")
    number, state, *nodes = only_job(job_id, rows).split()
    if state not in ("RUNNING", "SUSPENDED", "STOPPED"):
        raise UsageError(f"job {job_id} is {state.lower()}, not running; {if_over}")
    return {"SLURM_JOB_ID": number, "SLURM_JOB_NODELIST": nodes[0], "SLURM_STEP_ID": ""}


def refuse_wrong_id(job_id: str) -> None:
    if not re.fullmatch(r"\d{1,10}(?:[_+]\d{1,10})?", job_id, re.ASCII):
        raise UsageError(f"--job takes a Slurm job's id, such as 4242 or 4242_7, not {quoted(job_id)}")


def only_job(job_id: str, records: list[str]) -> str:
    if len(records) > 1:
        raise UsageError(f"{job_id} stands for {len(records)} jobs; name one, as in {job_id}_0 or {job_id}+0")
    return records[0]


def ask(*command: str) -> str:
    try:
        return output_of(command, _COMMAND_SECONDS)
    except subprocess.TimeoutExpired:
        raise UsageError(f"{command[0]} got no answer in {_COMMAND_SECONDS} s") from None
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.CalledProcessError as error:
        raise UsageError(f"{command[0]} failed: {quoted(last_words(error))}") from None


def output_of(command: Sequence[str], seconds: float, conf: str | None = None) -> str:
    """Of one of Slurm's programs, whatever filters the user has set for it. Raises what `subprocess.run` does."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=env | ({"SLURM_CONF": conf} if conf else {}),
        timeout=seconds,
        check=True,
    ).stdout


def last_words(error: subprocess.CalledProcessError) -> str:
    return str(error.stderr or error.stdout).strip().rpartition("\n")[2]
