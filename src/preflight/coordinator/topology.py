"""Finding the nodes in the site's topology."""

import asyncio
import os

from preflight.analysis.view import MIN_TO_COMPARE
from preflight.analysis.wiring import part_of
from preflight.coordinator.fleet import Fleet, step
from preflight.facts import NOTHING
from preflight.job import slurm
from preflight.job.inputs import UsageError
from preflight.job.topology.model import Topology


@step(adds=["topology"], disturbs=NOTHING)
async def place_nodes(fleet: Fleet) -> None:
    topology = fleet.job.topology
    if not topology and "SLURM_JOB_ID" in os.environ and len(fleet.hosts) >= MIN_TO_COMPARE:
        topology = await asyncio.to_thread(_slurms)
    if topology and topology.plugs:
        fleet.measurements.topology = part_of(topology, fleet.view())


def _slurms() -> Topology | None:
    """Nobody asked for it, so it may be missing, as scontrol is in most containers."""
    from preflight.job.topology.slurm import read_conf

    try:
        return read_conf(slurm.ask("scontrol", "show", "topology"))
    except UsageError:
        return None
