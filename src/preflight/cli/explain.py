from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from preflight.cli.output import TextOrJson, print_answer
from preflight.job.inputs import UsageError
from preflight.render.explanation import render
from preflight.report.model import ExitCode
from preflight.rules.catalogue import checks_that_foresee


def explain(
    logs: Annotated[
        list[Path] | None, typer.Argument(metavar="[LOG...]", help="Files, folders, or - for standard input.")
    ] = None,
    job: Annotated[
        str | None, typer.Option(metavar="SLURM_JOB_ID", help="Read this job's output, and ask Slurm how it ended.")
    ] = None,
    form: TextOrJson = "text",
) -> None:
    """Say why a job failed, from its logs or its flight-recorder dumps.

    Exits 0 with a cause, 2 on wrong usage, and 3 when the logs show no cause or no failure.
    """
    # Imported here, so that other commands don't pay for compiling the patterns.
    from preflight.explain.collectives.dumps import is_dump, read_dumps
    from preflight.explain.diagnose import explain_logs
    from preflight.explain.files import expand, read_logs
    from preflight.explain.slurm_job import find_job

    if not logs and job is None:
        raise UsageError("give a job's logs, or --job SLURM_JOB_ID")
    slurm_job = None if job is None else find_job(job)
    files = expand([*(logs or []), *(slurm_job.files() if slurm_job else [])])
    dumps = dict.fromkeys(filter(is_dump, files))
    texts = chain(read_logs(file for file in files if file not in dumps), slurm_job.records() if slurm_job else [])
    explanation = explain_logs(texts, read_dumps(list(dumps)) if dumps else None)
    explanation.checks = checks_that_foresee(explanation.cause)
    print_answer(explanation, form, render)
    raise typer.Exit(ExitCode.OK if explanation.found_cause else ExitCode.UNKNOWN)
