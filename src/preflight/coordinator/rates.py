"""Timing flows between the nodes: all at once, and then the suspects alone. Here over TCP."""

import asyncio
from collections.abc import Awaitable, Callable

from preflight.agent.records.network import MeasureRate
from preflight.analysis import attribution, pairing
from preflight.analysis.rates import Flow, Rates, tcp_rates
from preflight.analysis.retests import Usable, next_batches
from preflight.analysis.routes import routes_of
from preflight.analysis.view import MIN_TO_COMPARE, Cluster
from preflight.analysis.wiring import wiring_of
from preflight.coordinator.connect import endpoint_of
from preflight.coordinator.fleet import Fleet, step
from preflight.facts import NETWORK, Transfer

Measure = Callable[[list[Flow], bool], Awaitable[None]]  # these flows together; and whether they are "alone"

_ALL_RATES_UP_TO = 8
_REPEATS = 8  # a block takes less time than a busy node keeps a process waiting
_PASSES = 6  # what one clears changes whom the next suspects


async def measure_suspects(fleet: Fleet, rates: Callable[[Cluster], Rates], usable: Usable, measure: Measure) -> None:
    for _ in range(_PASSES):
        if not (batches := next_batches(rates(fleet.view()), usable)):
            return
        fleet.progress("measuring slow flows again, alone")
        for batch in batches:
            await measure(batch, True)


@step(adds=["transfers"], disturbs=NETWORK)
async def measure_rates(fleet: Fleet) -> None:
    cluster = fleet.view()
    routes = routes_of(cluster)
    working = routes.results(routes.addresses) | routes.full_size_results(routes.addresses)
    reach = attribution.Reach(list(routes.addresses), working)
    if len(reach.talking) < MIN_TO_COMPARE:
        return
    answered = {(tried.target, tried.ip) for tried in fleet.measurements.connections if tried.outcome == "ok"}
    rails: list[list[str]] = [[] for _ in range(max(len(routes.rails(host)) for host in reach.talking))]
    for host in reach.talking:
        for hosts, address in zip(rails, routes.rails(host), strict=False):
            hosts += [host] * ((host, address.ip) in answered)

    def usable(flow: Flow) -> bool:
        return reach.joins(flow.source, flow.target)

    async def transfer(flow: Flow, alone: bool) -> None:
        if usable(flow) and fleet.alive(flow.target):
            endpoint = endpoint_of(fleet, flow.target, routes.rails(flow.target)[flow.rail])
            request = MeasureRate(endpoint, _REPEATS * alone)
            if rate := await fleet.sessions[flow.source].try_ask(request, float):
                fleet.measurements.transfers.append(Transfer(flow.source, flow.target, round(rate), alone, flow.rail))

    async def measure(flows: list[Flow], alone: bool) -> None:
        await asyncio.gather(*(transfer(flow, alone) for flow in flows))

    fleet.progress("measuring bandwidth")
    for rail, hosts in enumerate(rails):
        if len(hosts) <= _ALL_RATES_UP_TO and not rail:
            rounds = [pairing.shifted(hosts, stride) for stride in range(1, len(hosts))]
        else:
            rounds = pairing.rounds_for(hosts, wiring_of(cluster).chains(dict.fromkeys(hosts, "")))
        for ways in rounds if len(hosts) >= MIN_TO_COMPARE else ():
            await measure([Flow(rail, *way) for way in ways], False)
    await measure_suspects(fleet, tcp_rates, usable, measure)
