"""Real connections between the nodes, on the addresses that the job would use."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Iterable

from preflight.agent.records.network import Address, Dial, DialResult, Endpoint, Listen, Listening
from preflight.analysis import attribution, pairing
from preflight.analysis.attribution import Pair
from preflight.analysis.routes import Addresses, Routes, routes_of
from preflight.analysis.wiring import wiring_of
from preflight.coordinator import sweep
from preflight.coordinator.fleet import Fleet, step
from preflight.facts import NOTHING, Connection
from preflight.units import count

Call = tuple[str, str, Address]  # source, target, and the target's address

# A failure counts only if it repeats. TCP resends after one second and after three, so both outlast a lost packet.
DIAL_SECONDS = (1.5, 3.5)
_FOLLOW_UPS = 3
_PEERS_IN_A_SWEEP = 64


@step(adds=["connections", "full_size", "mpi_connections"], disturbs=NOTHING)
async def connect(fleet: Fleet) -> None:
    await _Connector(fleet).connect()


class _Connector:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._dialled: set[tuple[str, str, str]] = set()
        self._with_twins: dict[str, str] = {}  # by host, its address

    async def connect(self) -> None:
        fleet = self._fleet
        routes = self._routes()
        chosen = routes.addresses
        own = [(host, host, address) for host in chosen for address in routes.own_addresses(host)]
        if len(routes.choices) < 2 and not own:
            return
        fleet.progress(f"connecting {count(len(routes.choices), 'node')}")
        await asyncio.gather(*map(self._listen, routes.choices))
        self._with_twins = {host: address.ip for host, address in chosen.items() if routes.twins(host)}
        others = [(host, address) for host in chosen for address in routes.extras(host)]
        if "mpi_connections" in fleet.wanted:
            others += [(host, address) for host in routes.choices for address in routes.mpi_addresses(host)]
        extras = [(peer, host, address) for host, address in others for peer in routes.neighbours[host]]
        chains = wiring_of(routes.cluster).chains(dict.fromkeys(chosen, ""))
        pairs = [*attribution.first_pairs(list(chosen)), *pairing.within_leaves(list(chosen), chains, 1)]
        await self._dial([*_both_ways(pairs, chosen), *extras, *own])
        for _ in range(_FOLLOW_UPS):
            routes = self._routes()
            hosts = list(routes.addresses)
            further = attribution.further_pairs(hosts, routes.results(routes.addresses))
            further += attribution.further_pairs(hosts, routes.full_size_results(routes.addresses))
            if not await self._dial(_both_ways(further, chosen)):
                break
        if fleet.job.burn_seconds:
            await self._sweep(self._routes())
        troubled = any(tried.outcome != "ok" for tried in fleet.measurements.connections)
        if len(routes.choices) > 1 and (troubled or routes.of_another_family or len(chosen) < len(routes.choices)):
            await self._try_alternatives()

    async def _sweep(self, routes: Routes) -> None:
        """Pairs that work are only counted, or the report would grow with the square of the nodes."""
        measured, chosen = self._fleet.measurements, routes.addresses
        results = routes.results(chosen)
        hosts = attribution.Reach(list(chosen), results | routes.full_size_results(chosen)).main
        for pairs in sweep.untried(self._fleet, hosts, results, _PEERS_IN_A_SWEEP):
            start, calls = len(measured.connections), _both_ways(pairs, chosen)
            await self._dial(calls)
            new = measured.connections[start:]
            arrived = {
                (each.source, each.target)
                for each in new
                if each.outcome == "ok" and each.full_size_arrived is not False
            }
            fine = {way for way in arrived if way[::-1] in arrived}
            measured.connections[start:] = [each for each in new if (each.source, each.target) not in fine]
            measured.more_pairs["connections"] = measured.more_pairs.get("connections", 0) + len(fine) // 2
            self._dialled.difference_update((a, b, chosen[b].ip) for a, b in fine)

    def _routes(self) -> Routes:
        return routes_of(self._fleet.view())

    async def _listen(self, host: str) -> None:
        listening = await self._fleet.sessions[host].try_ask(Listen(), Listening)
        if listening and not listening.error:
            self._fleet.listening[host] = listening.port

    async def _dial(self, calls: Iterable[Call]) -> bool:
        """Whether any call was new."""
        by_source: dict[str, list[Call]] = defaultdict(list)
        for source, target, address in calls:
            if target in self._fleet.listening and (source, target, address.ip) not in self._dialled:
                self._dialled.add((source, target, address.ip))
                by_source[source].append((source, target, address))
        await asyncio.gather(*(self._dial_from(source, its) for source, its in by_source.items()))
        return bool(by_source)

    async def _dial_from(self, source: str, calls: list[Call]) -> None:
        fleet = self._fleet
        for seconds in DIAL_SECONDS:
            endpoints = [endpoint_of(fleet, *call[1:]) for call in calls]
            request = Dial(endpoints, seconds, "full_size" in fleet.wanted, self._with_twins.get(source))
            results = await fleet.sessions[source].try_ask(request, list[DialResult]) or []
            again = []
            for call, result in zip(calls, results, strict=False):
                if seconds == DIAL_SECONDS[-1] or (result.outcome == "ok" and result.full_size_arrived is not False):
                    kept = fleet.measurements.own_connections if source == call[1] else fleet.measurements.connections
                    kept.append(Connection(source, call[1], call[2].ip, **vars(result)))
                elif fleet.alive(call[1]):
                    again.append(call)
            if not (calls := again):
                return

    async def _try_alternatives(self) -> None:
        """All of them between a few nodes first, and then the best that is left between all."""
        routes = self._routes()
        self._fleet.progress("trying the other interfaces")
        hosts = list(routes.choices)
        failed = [ends for ends, worked in routes.results(routes.addresses).items() if not worked]
        sample = [*itertools.pairwise(hosts), *failed[: len(hosts)]]
        await self._dial(call for other in routes.alternatives for call in _both_ways(sample, other.addresses))
        for alternative in routes.alternatives:
            if all(self._routes().results(alternative.addresses).values()):
                await self._dial(_both_ways(attribution.first_pairs(hosts), alternative.addresses))
                if self._routes().suggestion:
                    return


def endpoint_of(fleet: Fleet, target: str, address: Address) -> Endpoint:
    context = fleet.facts.nodes[target].context
    assert context
    # NCCL and Gloo hand their peers the address as it is, with their own interface's number as its scope.
    return Endpoint(address.ip, fleet.listening[target], context.identity, address.scope)


def _both_ways(pairs: Iterable[Pair], addresses: Addresses) -> list[Call]:
    return [call for a, b in pairs for call in ((a, b, addresses[b]), (b, a, addresses[a]))]
