from typing import Annotated

import typer

from preflight.cli.checking import checked
from preflight.cli.groups import with_option_groups
from preflight.cli.job_options import JobOptions
from preflight.cli.output import OutputOptions

Hosts = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[HOSTS]...",
        help="gpu[01-16], a,b or user@host:2222. Default: the Slurm allocation, else this machine.",
    ),
]


@with_option_groups
def check(job_options: JobOptions, output_options: OutputOptions, hosts: Hosts = None) -> None:
    """Say whether a job will run on these nodes.

    Exits 0 on a pass or warning, 1 on a failure, 2 on wrong usage, and 3 when something could not be checked.
    """
    report = checked(job_options, hosts or [])
    raise typer.Exit(output_options.deliver(report))
