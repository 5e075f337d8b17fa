"""From a command's options to its report."""

import os

from preflight.cli.job_options import JobOptions
from preflight.cli.output import complain, live_progress
from preflight.coordinator.run import run_check
from preflight.job import slurm
from preflight.job.hosts import parse_hosts
from preflight.job.inputs import UsageError
from preflight.job.launchers.model import Launch
from preflight.job.launchers.torchrun import peers_in
from preflight.report.model import Report
from preflight.transport.slurm.tasks import TasksUnknown, tasks_by_host


def checked(options: JobOptions, hosts: list[str], launch: Launch | None = None) -> Report:
    launch = launch or Launch()
    if options.transport == "peer" and not launch.peers:
        launch.peers = peers_in(os.environ)
    if launch.srun_options is not None:
        _ask_srun(launch, launch.srun_options)
    job, access = options.describe(hosts, launch)
    for note in launch.notes:
        complain(note)
    with live_progress() as progress:
        if access.transport == "peer" and launch.peers:
            from preflight.coordinator.peers import run_among_peers

            return run_among_peers(job, access, launch.peers, options.peer_timeout, progress, complain)
        return run_check(job, access, progress)


def _ask_srun(launch: Launch, srun_options: list[str]) -> None:
    allocated = slurm.allocation(os.environ)
    if not allocated:
        raise UsageError(
            "outside an allocation srun has no nodes yet; use salloc or sbatch, or: srun preflight run -- ..."
        )
    try:
        launch.tasks = tasks_by_host(srun_options)
    except TasksUnknown as reason:
        launch.notes.append(f"could not see where srun's tasks would land ({reason}); checking the whole allocation")
        launch.ranks = None
        return
    launch.hosts = [host for host in allocated if host.name in launch.tasks] or parse_hosts(launch.tasks)
    for host, tasks in launch.tasks.items():
        gpus = len({gpu for task in tasks for gpu in task.gpus or ()})
        if launch.ranks or gpus:
            launch.ranks_by_host[host] = len(tasks) * launch.ranks if launch.ranks else gpus
