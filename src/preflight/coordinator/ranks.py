"""Running one all-reduce over one group of nodes."""

import asyncio
import itertools
import time
from collections.abc import Mapping

from preflight.agent.records.ranks import EndRound, OpenStore, Rank, RunRanks
from preflight.analysis.routes import Routes, routes_of
from preflight.analysis.speed import profile_floor
from preflight.coordinator.fleet import Fleet
from preflight.coordinator.patience import STARTUP_SECONDS, Precedents, patience
from preflight.coordinator.session import NoAnswer
from preflight.facts import Purpose, Round
from preflight.job.spec import Backend

_GRACE_SECONDS = 0.5  # after one node has failed, for the others to say how far they got

_SIZES: dict[Backend, list[int]] = {"nccl": [4 << 20, 64 << 20, 1 << 30], "gloo": [256 << 10, 2 << 20]}
_LARGEST_POWER_OF_SWEEP: dict[Backend, int] = {"nccl": 33, "gloo": 28}


class RoundRunner:
    def __init__(self, fleet: Fleet, backend: Backend) -> None:
        self._fleet, self._backend = fleet, backend
        self._routes = routes_of(fleet.view())
        self._numbers = itertools.count()
        self.earlier = Precedents()

    def local_ranks(self, host: str) -> list[int]:
        return list(range(self._routes.cluster.all_nodes[host].ranks))

    async def run(self, group: Mapping[str, list[int]], purpose: Purpose, switch: str | None = None) -> Round:
        """`group` has each host's local ranks."""
        number, started = next(self._numbers), time.monotonic()
        result = Round(purpose, self._backend, {host: [] for host in group}, switch=switch)
        sessions, master = self._fleet.sessions, next(iter(group))
        try:
            port = await sessions[master].ask(OpenStore(number, STARTUP_SECONDS), int)
        except NoAnswer as error:
            result.errors[master] = str(error)
            plans = {}
        else:
            plans = self._plans(group, number, master, port, purpose, switch)

        async def take_part(host: str) -> bool:
            try:
                result.ranks[host] = await sessions[host].ask(plans[host], list[Rank])
                _share_repeats(result.ranks[host])
            except NoAnswer as error:
                result.errors[host] = str(error)
            return bool(result.ranks[host]) and all(rank.stage == "done" for rank in result.ranks[host])

        parts = [asyncio.ensure_future(take_part(host)) for host in plans]
        try:
            for part in asyncio.as_completed(parts):
                if not await part:
                    await asyncio.wait(parts, timeout=_GRACE_SECONDS)
                    break
            await asyncio.gather(*(sessions[host].try_ask(EndRound(number), type(None)) for host in group), *parts)
        finally:
            for part in parts:
                part.cancel()
        result.seconds = round(time.monotonic() - started, 3)
        self._fleet.measurements.rounds.append(result)
        self.earlier.add(result)
        return result

    def _plans(
        self, group: Mapping[str, list[int]], number: int, master: str, port: int, purpose: Purpose, switch: str | None
    ) -> dict[str, RunRanks]:
        job = self._fleet.job
        world_size = sum(map(len, group.values()))
        seconds = patience(self._backend, group, self.earlier)
        sizes = _SIZES[self._backend] if "timings" in self._fleet.wanted else []
        if sizes and job.sweep and purpose == "whole":
            sizes = [1 << power for power in range(10, _LARGEST_POWER_OF_SWEEP[self._backend] + 1)]
        if sizes and purpose == "whole" and (floor := profile_floor(self._routes.cluster, self._backend, group)):
            sizes = sorted({*sizes, int(floor.size_gib * 2**30)})
        first_ranks = itertools.accumulate(map(len, group.values()), initial=0)
        return {
            host: RunRanks(
                round=number,
                backend=self._backend,
                store_ip=store_ip(self._routes, master, host),
                store_port=port,
                world_size=world_size,
                first_rank=first_rank,
                local_ranks=local_ranks,
                patience=seconds,
                sizes=sizes,
                collectives="collectives" in self._fleet.wanted,
                gloo_interface=gloo_interface(self._routes, self._backend, host),
                switch=switch,
            )
            for (host, local_ranks), first_rank in zip(group.items(), first_ranks, strict=False)
        }


def _share_repeats(ranks: list[Rank]) -> None:
    """Ranks agree on their timings, which would otherwise be half of what a round holds."""
    for earlier, rank in itertools.pairwise(ranks):
        if (rank.timings, rank.collectives) == (earlier.timings, earlier.collectives):
            rank.timings, rank.collectives = earlier.timings, earlier.collectives


def store_ip(routes: Routes, master: str, host: str) -> str:
    """A link-local address means nothing without the interface that leads to it."""
    store, own = routes.master_address(master), routes.addresses.get(host)
    if host == master or not store:
        return "localhost"
    return f"{store.ip}%{own.interface}" if store.scope and own else store.ip


def gloo_interface(routes: Routes, backend: Backend, host: str) -> str | None:
    """Where Gloo stands in for NCCL, it takes NCCL's interface."""
    return routes.addresses[host].interface if backend != "nccl" and routes.nccl and host in routes.addresses else None
