"""The options of `run` that concern watching."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from preflight.job.inputs import UsageError
from preflight.job.options import Flag
from preflight.render import files


@dataclass
class WatchOptions:
    watch: Annotated[bool, Flag("Stay beside the job, and explain a failure or a stall.")] = False
    stall: Annotated[
        float, Flag("How long the job may make no progress. Default: 300.", "SECONDS", least=1, harmless=False)
    ] = 300
    restarts: Annotated[
        int | None,
        Flag("End a stalled job, and start it again up to N times. Implies --watch.", "N", 0, harmless=False),
    ] = None
    incidents: Annotated[Path | None, Flag("Append a line of JSON for each failure or stall.", "FILE")] = None
    on_incident: Annotated[str | None, Flag("Run this for each, with the JSON on its input.", "SHELL")] = None

    def __post_init__(self) -> None:
        self.watch |= self.restarts is not None
        if not math.isfinite(self.stall):
            raise UsageError("--stall takes a number of seconds")
        if self.watch and self.incidents:
            files.check_destination(self.incidents)
