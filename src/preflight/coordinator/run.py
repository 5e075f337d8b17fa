"""A whole check, from logging in to the report."""

import asyncio
import contextlib
import resource
import time
from datetime import datetime, timezone

from preflight.coordinator.connect import Connector
from preflight.coordinator.fleet import Fleet, Progress
from preflight.coordinator.gather import Gatherer
from preflight.coordinator.rdma import try_rdma
from preflight.coordinator.rendezvous import try_rendezvous
from preflight.coordinator.smoke import Smoke
from preflight.job.spec import Access, Job
from preflight.report.build import build_report
from preflight.report.model import Report


def run_check(job: Job, access: Access, progress: Progress = lambda _: None) -> Report:
    started, clock = datetime.now(timezone.utc), time.monotonic()

    async def measure() -> Fleet:
        fleet = Fleet(job, access, progress)
        gatherer = Gatherer(fleet)
        try:
            await asyncio.wait_for(_steps(fleet, gatherer), job.timeout)
        except asyncio.TimeoutError:
            fleet.measurements.timed_out = True
        finally:
            gatherer.stop()
            await fleet.close()
        return fleet

    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # a few descriptors per node
        wanted = max(open_files[0], 256 + 4 * len(job.hosts))
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, open_files[1]), open_files[1]))
    try:
        fleet = asyncio.run(measure())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    return build_report(job, fleet.facts, started, time.monotonic() - clock)


async def _steps(fleet: Fleet, gatherer: Gatherer) -> None:
    await gatherer.gather()
    await gatherer.run_site_checks()
    await Connector(fleet).connect()
    await try_rdma(fleet)
    await try_rendezvous(fleet)
    if gatherer.imports_torch:
        await gatherer.wait_for_torch()
        await Smoke(fleet).run()
        await try_rendezvous(fleet)  # the first good host may be another by now
    await gatherer.count_again()
