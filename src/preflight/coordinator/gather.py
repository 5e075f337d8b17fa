"""The steps that involve one node at a time."""

import asyncio
import dataclasses
import itertools
import time

from preflight.agent.probes.context import identity
from preflight.agent.records.node import AskNccl, NcclLibrary, PathState, ReadClock, ReadPath, Survey, TakeSurvey
from preflight.agent.records.ranks import ImportTorch, Torch
from preflight.agent.records.rdma import Registration
from preflight.agent.records.wire import Trouble
from preflight.analysis.fitness import fit_hosts
from preflight.analysis.view import Node
from preflight.coordinator.fleet import Fleet, step
from preflight.coordinator.session import NoAnswer, Session
from preflight.facts import EVERYTHING, NOTHING, Clock
from preflight.job.hosts import Host, fold
from preflight.judging.declare import findings_of
from preflight.models import hca, plugins
from preflight.transport.channel import NodeError

_NCCL_PROBES = ["verbs", "net_plugin", "net_plugin_names"]  # only for a job that turns out to use NCCL
_ASKED_LATER = ("env", "troubles", "gpudirect", *_NCCL_PROBES)
_PROBES = [field.name for field in dataclasses.fields(Survey) if field.name not in _ASKED_LATER]
_COUNTING_SECONDS = 0.2  # at least


@step(adds=[*_PROBES, "gpus"], disturbs=NOTHING)
async def survey(fleet: Fleet) -> None:
    """Start the agents. A node that is slow to log in holds no other up. "gpus" is what any vendor's driver says."""

    async def on(host: Host) -> None:
        facts = fleet.facts.nodes[host.label]
        if not (session := await start_agent(fleet, host)):
            return
        if "torch" in fleet.wanted:  # it takes longest, so it runs beside the other steps
            fleet.importing_torch[host.label] = asyncio.ensure_future(_import_torch(session))
        await _run_probes(session, [probe for probe in _PROBES if probe in fleet.wanted])
        facts.is_coordinator = facts.context is not None and facts.context.identity == own_identity
        fleet.progress(f"probed {next(probed)} of {len(fleet.hosts)} nodes")

    probed, own_identity = itertools.count(1), identity()
    await asyncio.gather(*map(on, fleet.hosts))


async def start_agent(fleet: Fleet, host: Host) -> Session | None:
    """Unless that has been tried."""
    facts = fleet.facts.nodes[host.label]
    if host.label not in fleet.sessions and not facts.failure:
        try:
            fleet.sessions[host.label] = Session(await fleet.transport.start(host, facts), facts, fleet.traffic)
        except NodeError as error:
            facts.failure = error.failure
    return fleet.sessions.get(host.label)


async def _run_probes(session: Session, probes: list[str]) -> None:
    try:
        taken = await session.ask(TakeSurvey(probes), Survey)
    except NoAnswer as error:
        taken = Survey(env=session.facts.env, troubles=dict.fromkeys(probes, Trouble("error", str(error))))
    vars(session.facts).update({name: getattr(taken, name) for name in ("env", *probes)})
    session.facts.troubles |= taken.troubles


async def _import_torch(session: Session) -> None:
    session.facts.torch = await session.observe("torch", ImportTorch(), Torch)


@step(adds=["gpudirect"], disturbs=EVERYTHING)
async def ask_cuda(fleet: Fleet) -> None:
    """Starting the driver takes a moment, which is spent while torch still loads."""

    async def on(node: Node, session: Session) -> None:
        if node.cluster.smoke_backend == "nccl" and node.open_rdma_ports and node.visibility.devices:
            await _run_probes(session, ["gpudirect"])

    cluster = fleet.view()
    fit = fit_hosts(cluster, findings_of(fleet.ready(), cluster))  # on a broken GPU it might hang
    await asyncio.gather(*(on(cluster.all_nodes[host], fleet.sessions[host]) for host in fit))


@step(adds=["torch"], disturbs=EVERYTHING)
async def wait_for_torch(fleet: Fleet) -> None:
    while waiting := {host: task for host, task in fleet.importing_torch.items() if not task.done()}:
        fleet.progress(f"importing torch on {fold(waiting)}")
        await asyncio.wait(waiting.values(), timeout=1)


@step(adds=["clock"], disturbs=NOTHING)
async def read_clocks(fleet: Fleet) -> None:
    async def on(_: Node, session: Session) -> None:
        before = time.time()
        if theirs := await session.observe("clock", ReadClock(), float):
            after = time.time()
            session.facts.clock = Clock(round(theirs - (before + after) / 2, 3), round((after - before) / 2, 3))

    await fleet.on_each(on)


@step(adds=["paths"], disturbs=NOTHING)
async def read_paths(fleet: Fleet) -> None:
    async def read(session: Session, path: str) -> None:
        if state := await session.observe("paths", ReadPath(path), PathState):
            session.facts.paths[path] = state

    async def on(node: Node, session: Session) -> None:
        await asyncio.gather(*(read(session, path) for path in {*fleet.job.paths, *node.rules.expect.paths}))

    await fleet.on_each(on)


@step(adds=["nccl", *_NCCL_PROBES], disturbs=NOTHING)
async def ask_libraries(fleet: Fleet) -> None:
    async def on(node: Node, session: Session) -> None:
        if node.cluster.backend == "nccl" and "nccl" in fleet.wanted:
            session.facts.nccl = await session.observe("nccl", AskNccl(), NcclLibrary)
        if node.cluster.backend == "nccl" and (node.facts.adapters or plugins.fabric_of(node.facts)):
            await _run_probes(session, _NCCL_PROBES)

    fleet.progress("asking NCCL and the RDMA adapters")
    await fleet.on_each(on)


@step(adds=["registrations"], disturbs=NOTHING)
async def register_memory(fleet: Fleet) -> None:
    async def on(node: Node, session: Session) -> None:
        if node.open_rdma_ports:
            request = hca.registration(node.open_rdma_ports, node.env, node.nccl_version)
            session.facts.registrations = await session.observe("registrations", request, list[Registration])

    await fleet.on_each(on)


@step(adds=["counters_later"], disturbs=NOTHING)
async def count_again(fleet: Fleet) -> None:
    """Error counters matter only if they rise, at best under our own traffic."""

    async def on(node: Node, session: Session) -> None:
        if node.facts.counters:
            await asyncio.sleep(fleet.gathered["counters"] + _COUNTING_SECONDS - time.monotonic())
            if taken := await session.observe("counters", TakeSurvey(["counters"]), Survey):
                session.facts.counters_later = taken.counters

    await fleet.on_each(on)


@step(adds=["context"], disturbs=NOTHING)
async def call_the_roll(fleet: Fleet) -> None:
    """A node counts as working, and as a witness against one that was lost, only if it still answers at the end."""
    await asyncio.gather(*(session.try_ask(ReadClock(), float) for session in fleet.sessions.values()))
