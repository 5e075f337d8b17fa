"""Step 1: start the agents, and have each survey its node while torch is imported beside it."""

import asyncio
from typing import TypeVar

from preflight.agent.records.node import AskNccl, NcclLibrary, Survey, TakeSurvey
from preflight.agent.records.ranks import ImportTorch, Torch
from preflight.agent.records.rdma import Register, Registration
from preflight.agent.records.wire import Record, Trouble
from preflight.coordinator.fleet import Fleet
from preflight.coordinator.session import NoAnswer, Session
from preflight.job.hosts import Host, fold
from preflight.rules.catalogue import CHECKS
from preflight.rules.models import hca
from preflight.rules.view import Node

T = TypeVar("T")

_PROBES = ["context", "nccl_files", "network", "own_name", "host", "gpu_bus", "nvml", "adapters"]


class Gatherer:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._importing: dict[str, asyncio.Future[None]] = {}
        self._surveyed = 0
        smoke_checks = [check for check in CHECKS if check.startswith("smoke.")]
        self.imports_torch = fleet.job.smoke != "off" and fleet.wants("gpu.cuda", *smoke_checks)

    async def gather(self) -> None:
        fleet = self._fleet
        await asyncio.gather(*map(self._survey, fleet.hosts))
        cluster = fleet.view()
        if cluster.backend != "nccl":
            return
        fleet.progress("asking NCCL and the RDMA adapters")
        await asyncio.gather(*(self._ask_libraries(fleet.sessions[node.name]) for node in cluster.nodes))
        if fleet.wants("rdma.register"):
            await asyncio.gather(*map(self._register, fleet.view().nodes))

    async def wait_for_torch(self) -> None:
        while waiting := {host: task for host, task in self._importing.items() if not task.done()}:
            self._fleet.progress(f"importing torch on {fold(waiting)}")
            await asyncio.wait(waiting.values(), timeout=1)

    def stop(self) -> None:
        for task in self._importing.values():
            task.cancel()

    async def _survey(self, host: Host) -> None:
        if session := await self._fleet.start(host):
            if self.imports_torch:
                self._importing[host.label] = asyncio.ensure_future(self._import_torch(session))
            try:
                vars(session.facts).update(vars(await session.ask(TakeSurvey(_PROBES), Survey)))
            except NoAnswer as error:
                session.facts.troubles = dict.fromkeys(_PROBES, Trouble("error", str(error)))
        self._surveyed += 1
        self._fleet.progress(f"probed {self._surveyed} of {len(self._fleet.hosts)} nodes")

    async def _import_torch(self, session: Session) -> None:
        session.facts.torch = await _noting_trouble(session, "torch", ImportTorch(), Torch)

    async def _ask_libraries(self, session: Session) -> None:
        facts = session.facts
        facts.nccl = await _noting_trouble(session, "nccl", AskNccl(), NcclLibrary)
        if facts.adapters and (survey := await _noting_trouble(session, "verbs", TakeSurvey(["verbs"]), Survey)):
            facts.verbs = survey.verbs
            facts.troubles |= survey.troubles

    async def _register(self, node: Node) -> None:
        if devices := list(dict.fromkeys(each.adapter.name for each in node.open_rdma_ports)):
            version = node.nccl_version
            request = Register(
                devices, hca.REGISTER_BYTES, hca.access_flags(version), hca.relaxed_ordering(node.env, version)
            )
            session = self._fleet.sessions[node.name]
            node.facts.registrations = await _noting_trouble(session, "registrations", request, list[Registration])


async def _noting_trouble(session: Session, probe: str, request: Record, answer: type[T]) -> T | None:
    try:
        return await session.ask(request, answer)
    except NoAnswer as error:
        session.facts.troubles[probe] = Trouble("error", str(error))
        return None
