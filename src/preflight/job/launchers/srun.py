"""Slurm's srun. A trial step with the job's options shows where its tasks would land, and which GPUs each would get."""

import functools
import re
import subprocess
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from preflight.agent.records.node import CHOOSE_GPUS
from preflight.hook.devices import KFD_PROPERTIES
from preflight.job import slurm
from preflight.job.environment import CALLER, COMMAND, Variables, sourced
from preflight.job.hosts import parse_hosts
from preflight.job.launchers.model import ANY_PORT, NODE_NUMBER, TASK_NUMBER, Command, Launch, Whereabouts
from preflight.job.launchers.srun_options import split_srun
from preflight.job.spec import Task

_CONTAINER = "(no-)?container.*|environment"
_IMAGE_OPTIONS = ("container", "container-image", "container-name", "environment")
_IMAGE_VARIABLES = ("PYXIS_CONTAINER_IMAGE", "PYXIS_CONTAINER_NAME", "SRUN_CONTAINER")
# These would send elsewhere what we need to read, run the user's scripts, write files, or wait for an image.
_NOT_FOR_THE_TRIAL = re.compile(
    f"output|error|input|label|pty|unbuffered|async|chdir|(task-)?(pro|epi)log|bcast.*|send-libs|{_CONTAINER}"
    "|SLURM_((TASK_)?(PRO|EPI)LOG|STD(IN|OUT|ERR)MODE|BCAST.*)|SRUN_(INPUT|OUTPUT|ERROR)|(PYXIS|SRUN)_CONTAINER.*"
)
_FOR_THE_AGENTS = re.compile(f"propagate|network|(?!container-save)({_CONTAINER})")
_NOT_THE_ONLY_STARTER = ("SLURM_HET_SIZE", "OMPI_COMM_WORLD_SIZE")
_MAY_TAKE_FEWER_NODES = ("nodes", "ntasks", "nodelist", "nodefile", "exclude", "relative")
_TRIAL_SECONDS = 120
_MARK = "preflight-task"
_REPORT = f"""
devices=
for device in /dev/nvidia[0-9]*; do [ -r "$device" ] && devices="$devices,${{device#/dev/nvidia}}"; done
visible=${{CUDA_VISIBLE_DEVICES-unset}}
if [ -z "$devices" ] && [ -e /dev/kfd ] && [ ! -e /dev/nvidiactl ]; then
    for minor in $(cat {KFD_PROPERTIES} 2>/dev/null | sed -n 's/^drm_render_minor //p'); do
        [ -r "/dev/dri/renderD$minor" ] && devices="$devices,$minor"
    done
    visible=${{HIP_VISIBLE_DEVICES-$visible}}${{ROCR_VISIBLE_DEVICES+|$ROCR_VISIBLE_DEVICES}}
fi
echo "{_MARK} $SLURMD_NODENAME $SLURM_LOCALID ${{devices:-,}} $visible"
"""


def read(command: Command) -> Launch:
    options, words = split_srun(command.arguments)
    given, env = {option.name: option.value or "" for option in options}, command.env
    export = given.get("export") or env.get("SRUN_EXPORT_ENV") or env.get("SLURM_EXPORT_ENV")
    step = _step(export or "ALL", command)
    in_image = starts_an_image(given, env)
    place = Whereabouts(None if in_image else command.place.folder, _task_variables(given, env))
    place = place.within(given.get("chdir") or env.get("SLURM_WORKING_DIR") or env.get("SLURM_REMOTE_CWD"))
    launch = (
        replace(command, variables=step.env).unread() if words is None else command.read_inner(words, step.env, place)
    )
    launch.start_as_ranks(launch)
    launch.withheld = step.withheld | launch.withheld
    if not launch.starts_own_ranks:
        launch.ranks = None if launch.opaque else 1
    launch.launcher, launch.peers, launch.hosts, launch.starts_own_ranks = "srun", None, [], False
    launch.nodes_to_come = not slurm.allocation(env)
    launch.srun_context = [f"--export={export}"] if export else []
    if words is None:  # so we have only some of its options, and start no step with them
        launch.in_container |= in_image or any(word.startswith("--container") for word in command.arguments)
        launch.assumed.append("srun uses the whole allocation")
        return launch
    launch.in_container |= in_image
    launch.agents_in_image = in_image
    launch.srun_context += [option.word for option in options if _FOR_THE_AGENTS.fullmatch(option.name)]
    trial = [option.word for option in options if not _NOT_FOR_THE_TRIAL.fullmatch(option.name)]
    if chosen := [f"{name}={launch.env[name].value}" for name in CHOOSE_GPUS if name in launch.env]:
        trial += ["/usr/bin/env", *chosen]  # set behind srun, so they hold
    if not launch.nodes_to_come:
        trial_env = {name: value for name, value in env.items() if not _NOT_FOR_THE_TRIAL.fullmatch(name)}
        launch.find_hosts = functools.partial(_ask_srun, trial, trial_env)
    return launch


def notice_a_short_step(launch: Launch, env: Mapping[str, str]) -> None:
    """With srun in front of us, nobody need wait for more peers than the whole allocation has."""
    if not (launch.peers and launch.layout and slurm.inside_a_task(env)) or env.keys() & _NOT_THE_ONLY_STARTER:
        return
    nodes = len(slurm.allocation(env))
    one_on_each = env.get("SLURM_STEP_NUM_TASKS") == env.get("SLURM_STEP_NUM_NODES") == str(nodes)
    if one_on_each and 1 < nodes < launch.layout.least:
        launch.layout.copies = [1] * nodes
        launch.peers, launch.master_addr, launch.master_port = None, None, ANY_PORT


def starts_an_image(options: Collection[str], env: Mapping[str, str]) -> bool:
    return any(name in options for name in _IMAGE_OPTIONS) or any(map(env.get, _IMAGE_VARIABLES))


def _task_variables(given: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """srun sets most of Slurm's variables anew, to describe the step."""
    known = {name: env[name] for name in ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_SUBMIT_DIR") if name in env}
    nodes = given.get("nodes", "") if given.keys() & _MAY_TAKE_FEWER_NODES else env.get("SLURM_JOB_NUM_NODES", "")
    if nodes.isdecimal():
        known |= dict.fromkeys(("SLURM_NNODES", "SLURM_STEP_NUM_NODES"), nodes)
        if nodes == env.get("SLURM_JOB_NUM_NODES"):
            known["SLURM_JOB_NUM_NODES"] = nodes
    return known | {"SLURM_PROCID": TASK_NUMBER, "SLURM_NODEID": NODE_NUMBER}


def _step(export: str, command: Command) -> Launch:
    """The variables with which srun starts a task. With ALL, one that is set already wins over --export's value."""
    items = re.findall(r"""(?:'[^']*'|"[^"]*"|[^,])+""", export)
    own = sourced(dict(item.split("=", 1) for item in items if "=" in item), COMMAND)
    step = Launch(env=own | command.variables)
    if "ALL" not in map(str.upper, items):
        sent: Variables = {
            name: variable
            for name, variable in command.variables.items()
            if name in items or name.startswith("SLURM_") or (name, variable.source) == ("PATH", CALLER)
        }
        step.pass_only(sent | own, "srun passes on only what --export or SLURM_EXPORT_ENV names")
    step.withhold(slurm.VISIBLE_DEVICES, slurm.SETS_VISIBLE_DEVICES)
    return step


def _ask_srun(options: list[str], env: Mapping[str, str], launch: Launch) -> None:
    allocated = slurm.allocation(env)
    try:
        placed = tasks_by_host(options, env)
    except ChildProcessError as reason:
        launch.notes.append(f"could not see where srun's tasks would land: {reason}")
        launch.assumed.append("srun uses the whole allocation")
        launch.ranks = None
        return
    launch.hosts = [host for host in allocated if host.name in placed] or parse_hosts(placed)
    launch.tasks = {} if launch.opaque else placed  # only if we know what each task needs
    if launch.layout:
        launch.layout.copies = [len(tasks) for tasks in placed.values()]
        launch.layout.more_may_join = len(placed) == 1 < len(allocated)
    for host, tasks in placed.items():
        gpus = len({gpu for task in tasks for gpu in task.gpus or ()})
        if launch.ranks or gpus:
            launch.ranks_by_host[host] = len(tasks) * launch.ranks if launch.ranks else gpus


def tasks_by_host(options: list[str], env: Mapping[str, str]) -> dict[str, list[Task]]:
    step = ["srun", *options, "/bin/sh", "-c", _REPORT]
    try:
        done = subprocess.run(
            step, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env=env, timeout=_TRIAL_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        raise ChildProcessError(f"srun did not answer in {_TRIAL_SECONDS} s") from None
    if done.returncode:
        raise ChildProcessError(next(iter(done.stderr.splitlines()), f"srun exited with status {done.returncode}"))
    found = defaultdict(list)
    for host, local_id, devices, values in re.findall(rf"{_MARK} (\S+) (\d+) (\S+) (.*)", done.stdout):
        chosen = (None if value == "unset" else value for value in values.split("|", 1))
        task = Task.seeing(int(local_id), re.findall("[0-9]+", devices), *chosen)
        found[host].append(task)
    return {host: sorted(tasks, key=lambda task: task.local_id) for host, tasks in found.items()}
