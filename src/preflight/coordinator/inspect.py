"""Looking at a job that is running: find its ranks, watch them, and check the node of one that stands out."""

import asyncio
import dataclasses
import importlib.metadata
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import aclosing
from datetime import datetime, timezone
from pathlib import Path

from msgspec import structs

from preflight.agent.live.spy import SHIPPED_AS
from preflight.agent.records import live
from preflight.analysis.findings import JOB, Finding, Status
from preflight.coordinator import gather
from preflight.coordinator.fleet import Fleet, Progress
from preflight.coordinator.run import fleet_for, take_steps, with_descriptors_for
from preflight.explain.causes import advice_for
from preflight.explain.live.behaviour import behaviour
from preflight.explain.live.diagnose import JobCondition, diagnose
from preflight.explain.live.jobs import LiveJob, LiveRank, jobs_among
from preflight.job.hosts import Host, fold
from preflight.job.spec import Access, Job
from preflight.report.build import build_report
from preflight.report.inspection import Inspection, add_findings, add_job, inspection_of, other_job

Whose = Callable[[], live.Attempts]  # asked late, since it holds an age

_MOST_PRESSING_FIRST = ("stuck", "slow", "unknown", "busy", "running", "none")
_PEERS_TO_COMPARE = 2


@dataclasses.dataclass
class Sighting:
    inspection: Inspection
    lost: list[str]  # the hosts that could not be searched
    down: list[str]  # those of them that gave no answer at all
    is_doubtful: bool  # the job that was judged may or may not be the watched one


def inspect_job(job: Job, access: Access, seconds: float, slurm_job: str | None, progress: Progress) -> Inspection:
    return asyncio.run(look_at(job, access, seconds, slurm_job, progress)).inspection


async def look_at(
    job: Job,
    access: Access,
    seconds: float,
    slurm_job: str | None,
    progress: Progress = lambda _: None,
    watched: Whose | None = None,
) -> Sighting:
    """Of several jobs on the nodes, the answer is about the `watched` one, or else the one that is worst off."""
    access = dataclasses.replace(access, site_executables=access.site_executables | _spy())
    with with_descriptors_for(len(job.hosts)):
        async with aclosing(fleet_for(structs.replace(job, passive=True), access, progress)) as fleet:
            return await _Inspector(fleet, seconds, slurm_job, watched).inspect()


def _spy() -> dict[str, bytes]:
    """It has no wheel for some processors."""
    installed = importlib.metadata.distributions(name="py-spy")
    programs = (file for package in installed for file in package.files or () if file.name == SHIPPED_AS)
    return {program.name: Path(program.locate()).read_bytes() for program in programs}


def _those_with(is_watched: bool | None, jobs: list[LiveJob]) -> list[LiveJob]:
    return [job for job in jobs if any(rank.process.is_watched is is_watched for rank in job.ranks)]


class _Inspector:
    def __init__(self, fleet: Fleet, seconds: float, slurm_job: str | None, watched: Whose | None) -> None:
        self._fleet, self._seconds, self._slurm_job, self._watched = fleet, seconds, slurm_job, watched
        self._ptrace_scopes: dict[str, int | None] = {}

    async def inspect(self) -> Sighting:
        fleet = self._fleet
        processes = await self._find_ranks()
        jobs = jobs_among(processes)
        if self._watched:
            jobs = _those_with(True, jobs) or _those_with(None, jobs)
        if jobs:
            fleet.progress(f"watching {sum(len(job.ranks) for job in jobs)} ranks")
            await asyncio.gather(self._watch(jobs), *map(self._ask_ras, jobs))
            await asyncio.gather(*map(self._try_mounts, jobs))
        lost = [host for host in fleet.job.hosts if host not in processes or not fleet.alive(host)]
        busy = {host for job in jobs for host in job.hosts}
        down = list(filter(self._is_down, lost))
        empty = [host for host in processes if host not in busy] + down
        judged = [(job, diagnose(job, empty)) for job in jobs]
        judged.sort(key=lambda pair: (_MOST_PRESSING_FIRST.index(pair[1].state), -len(pair[0].ranks)))
        inspection = inspection_of(judged[0][1] if judged else self._no_job(lost))
        suspects: list[str] = []
        if judged:
            add_job(inspection, judged[0][0], self._ptrace_scopes)
            inspection.other_jobs = [other_job(*pair) for pair in judged[1:]]
            if inspection.state in ("stuck", "slow"):
                suspects = inspection.hosts or judged[0][0].hosts
        if suspects or lost:
            inspection.checked_hosts = [host for host in suspects if fleet.alive(host)]
            findings = await self._check({*suspects, *lost}, with_links=not inspection.ranks)
            if suspects:  # the checks have shown whose GPUs they have
                inspection.fix = advice_for(judged[0][1].advice, fleet.view().vendor.key).fix
            add_findings(inspection, findings)
        if unsearched := [host for host in lost if fleet.alive(host)]:
            inspection.notes.append(f"the processes on {fold(unsearched)} could not be listed")
        return Sighting(inspection, lost, down, is_doubtful=bool(jobs) and not _those_with(True, jobs))

    def _is_down(self, host: str) -> bool:
        """A node that merely refuses our login may well be running its ranks."""
        failure = self._fleet.facts.nodes[host].failure
        return failure is not None and failure.kind in ("timeout", "frozen", "died")

    def _no_job(self, lost: list[str]) -> JobCondition:
        if lost:
            return JobCondition("unknown", f"no rank was found, but {fold(lost)} could not be searched")
        whose = f" of Slurm job {self._slurm_job}" if self._slurm_job else ""
        return JobCondition("none", f"no torch.distributed rank{whose} runs on {fold(self._fleet.job.hosts)}")

    async def _find_ranks(self) -> dict[str, list[live.RankProcess]]:
        fleet = self._fleet

        async def on(host: Host) -> list[live.RankProcess] | None:
            session = await gather.start_agent(fleet, host)
            request = live.FindRanks(self._watched() if self._watched else None)
            return await session.try_ask(request, list[live.RankProcess]) if session else None

        answers = await asyncio.gather(*map(on, fleet.hosts))
        return {
            host.label: [process for process in answer if self._slurm_job in (None, process.slurm_job)]
            for host, answer in zip(fleet.hosts, answers, strict=True)
            if answer is not None
        }

    async def _watch(self, jobs: list[LiveJob]) -> None:
        async def on(host: str, ranks: list[LiveRank]) -> None:
            request = live.WatchRanks([rank.process.pid for rank in ranks], self._seconds)
            if watched := await self._fleet.sessions[host].try_ask(request, live.Watched):
                self._ptrace_scopes[host] = watched.ptrace_scope
                for rank, activity in zip(ranks, watched.activities, strict=False):
                    rank.activity = activity

        by_host = defaultdict(list)
        for rank in (rank for job in jobs for rank in job.ranks):
            by_host[rank.host].append(rank)
        await asyncio.gather(*(on(host, ranks) for host, ranks in by_host.items()))

    async def _ask_ras(self, job: LiveJob) -> None:
        """One node answers for the whole job."""
        if rank := next((rank for rank in job.ranks if "nccl" in rank.process.backends), None):
            request = live.AskRas((rank.process.env or {}).get("NCCL_RAS_ADDR"), self._seconds)
            job.ras = await self._fleet.sessions[rank.host].try_ask(request, list[list[live.Launches]]) or []

    async def _try_mounts(self, job: LiveJob) -> None:
        """On every node if any rank waits for one, since a mount is a node's fault only where its peers' answer."""

        async def on(host: str, pid: int) -> None:
            job.mounts[host] = await self._fleet.sessions[host].try_ask(live.TryMounts(pid), dict[str, bool]) or {}

        if any(behaviour(rank.activity, job.on_gpus) == "waiting for a file system" for rank in job.ranks):
            pids = {rank.host: rank.process.pid for rank in job.ranks if not rank.activity.gone}
            await asyncio.gather(*(on(host, pid) for host, pid in pids.items()))

    async def _check(self, hosts: set[str], with_links: bool) -> list[Finding]:
        """The passive checks, beside a few peers. Their word on our own login's settings says nothing of the job."""
        peers = [host for host in self._fleet.job.hosts if self._fleet.alive(host) and host not in hosts]
        chosen = {*hosts, *peers[:_PEERS_TO_COMPARE]}
        job = self._fleet.job
        skipped = [check.id for check in self._fleet.checks if check.is_between_nodes and not with_links]
        part = self._fleet.part(structs.replace(job, hosts=[*filter(chosen.__contains__, job.hosts)], skip=skipped))
        part.progress(f"checking {fold(hosts)}")
        started, clock = datetime.now(timezone.utc), time.monotonic()
        await take_steps(part)
        findings = build_report(part.job, part.facts, started, time.monotonic() - clock).findings
        unreached = {host for host in hosts if not part.alive(host)}
        return [
            finding
            for finding in findings
            if finding.is_problem and not hosts.isdisjoint(finding.hosts)
            if finding.blame is not JOB or (finding.status is Status.FAIL and unreached.issuperset(finding.hosts))
        ]
