"""Trying the master's port, as torchrun is about to."""

import asyncio
import contextlib
import time

from preflight.agent.records.network import (
    AskFullName,
    Dial,
    DialResult,
    Endpoint,
    Listen,
    Listening,
    Resolve,
    StopListening,
)
from preflight.analysis.attribution import Pair
from preflight.analysis.fitness import best_first, fit_hosts
from preflight.analysis.routes import Routes, routes_of
from preflight.analysis.view import Cluster
from preflight.coordinator.connect import DIAL_SECONDS, connect
from preflight.coordinator.fleet import Fleet, step
from preflight.coordinator.session import NoAnswer
from preflight.facts import MASTER_PORT, Rendezvous
from preflight.judging.declare import findings_of
from preflight.models.interfaces import is_loopback

_MASTERS_TRIED = 3
_POD_NAME_SECONDS = 35  # a new pod's name takes a moment to appear, and CoreDNS remembers its absence for 30 s


@step(adds=["rendezvous"], disturbs=MASTER_PORT)
async def try_rendezvous(fleet: Fleet) -> None:
    if fleet.job.master_store == "any moment":
        return
    await _try_masters(fleet)
    attempts, earlier = fleet.measurements.rendezvous, fleet.measurements.handed_out
    if attempts and fleet.view().hands_out_name and not (earlier and fleet.alive(earlier.master)):
        await _try_rank_0(fleet, [host for host, outcome in attempts[-1].outcomes.items() if outcome == "ok"])


async def _try_masters(fleet: Fleet) -> None:
    """A master that fails is no longer the first good host, so by default the next one is tried."""
    attempts, given = fleet.measurements.rendezvous, fleet.job.master_addr
    looked_again = False
    while len(attempts) < (1 if given else _MASTERS_TRIED):
        cluster, checks = fleet.view(), fleet.ready("rendezvous")
        routes = routes_of(cluster)
        # A GPU's failure must not hide the network's, so nodes that are unfit for other reasons take part.
        on_network = findings_of((check for check in checks if "connections" in check.needs), cluster)
        connected = [host for host in fit_hosts(cluster, on_network) if host in routes.addresses]
        fit = set(fit_hosts(cluster, findings_of(checks, cluster)))
        tried = {attempt.master for attempt in attempts}
        candidates = [host for host in connected if host in fit] or [host for host in connected if host not in tried]
        candidates = best_first(candidates, on_network, fleet.job.need)
        if not candidates or candidates[0] in tried or (attempts and candidates[0] not in fit):
            return
        fleet.progress("trying the master's port")
        if given:
            answers = await _resolve(fleet, given, connected)
            resolved = {host: answers.get(host, []) for host in connected}
            owner = _owner(given, resolved, cluster)
            if not owner and fleet.job.master_store == "to come" and _is_beyond_the_check(resolved, cluster):
                fleet.measurements.master_elsewhere = True
                return
            master = owner or connected[0]
            attempt = Rendezvous(master, given, Listening(fleet.job.master_port), resolved=resolved)
        else:
            master = candidates[0]
            address = routes.master_address(master) or routes.addresses[master]
            attempt = Rendezvous(master, address.ip, Listening(fleet.job.master_port))
        peers = [host for host in connected if host not in tried]
        try:
            await _attempt(fleet, attempt, peers, routes)
        except NoAnswer:
            if given or fleet.alive(master):
                return
        else:
            if looked_again or not (set(attempt.outcomes.values()) - {"ok", "unresolved"}):
                attempts.append(attempt)
                continue
            looked_again = True
            await fleet.take(connect)  # the port is to blame only if the link still works
            if _broken_links(routes_of(fleet.view())) == _broken_links(routes):
                attempts.append(attempt)


async def _try_rank_0(fleet: Fleet, hosts: list[str]) -> None:
    """The c10d rendezvous ranks the nodes by their full names, and has the first open a store on any free port."""
    answers = await asyncio.gather(*(fleet.sessions[host].try_ask(AskFullName(), str) for host in hosts))
    names = {host: name for host, name in zip(hosts, answers, strict=True) if name}
    if not names or any(fleet.alive(host) and host not in names for host in hosts):
        return
    first = min(names, key=names.__getitem__)
    deadline = time.monotonic() + _POD_NAME_SECONDS * (".svc." in names[first])
    while not all((resolved := await _resolve(fleet, names[first], list(names))).values()):
        if time.monotonic() >= deadline:
            break
        await asyncio.sleep(1)
    attempt = Rendezvous(first, names[first], Listening(0), resolved=resolved)
    with contextlib.suppress(NoAnswer):
        await _attempt(fleet, attempt, list(resolved), routes_of(fleet.view()))
        fleet.measurements.handed_out = attempt


async def _resolve(fleet: Fleet, name: str, hosts: list[str]) -> dict[str, list[str]]:
    """On each host that answers."""
    answers = await asyncio.gather(*(fleet.sessions[host].try_ask(Resolve(name), list[str]) for host in hosts))
    return {host: ips for host, ips in zip(hosts, answers, strict=True) if ips is not None}


def _broken_links(routes: Routes) -> set[Pair]:
    return {ends for ends, worked in routes.results(routes.addresses).items() if not worked}


def _owner(name: str, resolved: dict[str, list[str]], cluster: Cluster) -> str | None:
    ips = {ip for answers in resolved.values() for ip in answers if not is_loopback(ip)}
    for node in cluster.all_nodes.values():
        addresses = node.facts.network.addresses if node.facts.network else []
        hostname = node.facts.context.hostname if node.facts.context else None
        if name in (node.name, hostname) or any(address.ip in ips for address in addresses):
            return node.name
    return None


def _is_beyond_the_check(resolved: dict[str, list[str]], cluster: Cluster) -> bool:
    """A lone node whose master is another machine is part of a larger job, unless its launch command says not."""
    launch = cluster.job.launch
    is_whole_job = cluster.multi_node or (launch is not None and launch.read == "fully")
    return not is_whole_job and any(not is_loopback(ip) for ips in resolved.values() for ip in ips)


async def _attempt(fleet: Fleet, attempt: Rendezvous, peers: list[str], routes: Routes) -> None:
    context = fleet.facts.nodes[attempt.master].context
    if context is None or not fleet.alive(attempt.master):
        return
    master = fleet.sessions[attempt.master]
    we_listen = fleet.job.master_store == "to come"
    if we_listen:
        attempt.listening = await master.ask(Listen(attempt.listening.port), Listening)
    port = attempt.listening.port
    if attempt.listening.error:
        return
    scope = routes.addresses[attempt.master].scope if attempt.master in routes.addresses else 0

    async def dial(host: str) -> None:
        ips = attempt.resolved.get(host, [attempt.address])
        endpoints = [Endpoint(ip, port, context.identity if we_listen else None, scope) for ip in ips]
        with contextlib.suppress(NoAnswer):
            for seconds in DIAL_SECONDS:
                results = await fleet.sessions[host].ask(Dial(endpoints, seconds), list[DialResult])
                outcomes = [result.outcome for result in results]
                attempt.outcomes[host] = "ok" if "ok" in outcomes else outcomes[0] if outcomes else "unresolved"
                if "ok" in outcomes:
                    return

    await asyncio.gather(*map(dial, peers))
    if we_listen:
        await master.ask(StopListening(port), type(None))
