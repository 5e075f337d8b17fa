"""A whole check, from logging in to the report."""

import asyncio
import contextlib
import resource
import time
from collections.abc import Iterator
from datetime import datetime, timezone

from preflight.coordinator import (
    burn,
    connect,
    folders,
    gather,
    rates,
    rdma,
    rdma_rates,
    rendezvous,
    site,
    smoke,
    topology,
)
from preflight.coordinator.fleet import Fleet, Progress
from preflight.facts import Facts
from preflight.job.spec import Access, Job
from preflight.report.build import build_report
from preflight.report.model import Report
from preflight.transport import open_transport

STEPS = (
    gather.survey,
    gather.read_clocks,
    gather.read_paths,
    folders.try_tmp,
    folders.try_shared,
    folders.find_program,
    gather.ask_libraries,
    gather.register_memory,
    site.run_site_checks,  # before the all-reduce: they may use the GPUs, and may rule a node out
    topology.place_nodes,
    connect.connect,
    rates.measure_rates,
    rdma.try_rdma,
    rdma_rates.measure_rdma_rates,
    rendezvous.try_rendezvous,
    gather.ask_cuda,
    gather.wait_for_torch,
    smoke.all_reduce,
    rendezvous.try_rendezvous,  # the first good host may be another by now
    gather.count_again,
    burn.burn_in,
    gather.call_the_roll,
)


def run_check(job: Job, access: Access, progress: Progress = lambda _: None) -> Report:
    started, clock = datetime.now(timezone.utc), time.monotonic()

    async def measured() -> Facts:
        return await measure(fleet_for(job, access, progress))

    with with_descriptors_for(len(job.hosts)):
        facts = asyncio.run(measured())
    return build_report(job, facts, started, time.monotonic() - clock)


def fleet_for(job: Job, access: Access, progress: Progress) -> Fleet:
    return Fleet(job, access.hosts, open_transport(access), access.transport, progress)


async def measure(fleet: Fleet) -> Facts:
    async with contextlib.aclosing(fleet):
        try:
            await take_steps_in_time(fleet)
        except asyncio.CancelledError:
            if not fleet.measurements.burn:  # hours of load are worth a report
                raise
    return fleet.facts


async def take_steps_in_time(fleet: Fleet) -> None:
    try:
        await asyncio.wait_for(take_steps(fleet), fleet.job.timeout)
    except asyncio.TimeoutError:
        fleet.measurements.timed_out = True


@contextlib.contextmanager
def with_descriptors_for(nodes: int) -> Iterator[None]:
    """Raise the soft limit on open files, and put it back: a job that we become must have its own."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 256 + 4 * nodes), hard), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def take_steps(fleet: Fleet) -> None:
    for step in STEPS:
        await fleet.take(step)
