import functools
import os
from typing import Annotated

import typer

from preflight.cli.groups import with_option_groups
from preflight.cli.output import TextOrJson, live_progress, print_answer
from preflight.coordinator.entry import vetted
from preflight.job import slurm
from preflight.job.describe import describe
from preflight.job.inputs import UsageError
from preflight.job.options import Options

_REACHING_NODES = "hosts hostfile transport srun_args via ssh_config identity jump host_keys python setup profile"


@functools.partial(with_option_groups, only=_REACHING_NODES.split())
def inspect(
    options: Options,
    job: Annotated[str | None, typer.Option("--job", metavar="ID", help="A running Slurm job.")] = None,
    seconds: Annotated[float, typer.Option("--seconds", metavar="S", help="How long to watch.")] = 5,
    form: TextOrJson = "text",
) -> None:
    """Say whether a running job is stuck or slow, and name the rank and its line. The job is never paused.

    Exits 0 if it is running or busy, 1 if it is slow or stuck, 2 on wrong usage, and otherwise 3.
    """
    # Imported here, so that other commands don't pay for them.
    from preflight.coordinator.inspect import inspect_job
    from preflight.render.inspection import render

    if not 1 <= seconds <= 900:
        raise UsageError("--seconds takes a number from 1 to 900")
    if options.transport == "peer":
        raise UsageError("inspect looks from outside the job, so it has no peers; name the hosts, or use --via")
    environment = dict(os.environ)
    if job is not None:
        environment |= slurm.variables_of(job)
        options.srun_args += f" --jobid={environment['SLURM_JOB_ID']}"
    plan = describe(options, [], environment)
    in_slurm = job is not None or plan.access.transport == "slurm"
    with live_progress() as progress:
        slurm_job = environment["SLURM_JOB_ID"] if in_slurm else None
        inspection = inspect_job(vetted(plan.job), plan.access, seconds, slurm_job, progress)
    print_answer(inspection, form, render)
    raise typer.Exit(inspection.exit_code)
