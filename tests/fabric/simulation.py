"""The real network steps and rules on a simulated fabric, whose flows share its cables and switches."""

import asyncio
import random
from collections import Counter
from datetime import datetime, timezone
from functools import cache, cached_property

import msgspec

from preflight.agent.records import network, rdma
from preflight.coordinator import connect, rates, rdma_rates, topology
from preflight.coordinator.rdma import try_rdma
from preflight.facts import Facts, Measurements
from preflight.job.spec import Job
from preflight.job.topology.model import Plug, as_tree
from preflight.report.build import build_report
from tests import facts
from tests.simulation import fleet_of, run_jumping

TCP = "eth0"  # in place of a rail's number
LINE = 392  # Gb/s that a port of 400 carries
_ARRIVED = network.DialResult("ok", 0.1, 8948, True)
_STEPS = (topology.place_nodes, connect.connect, rates.measure_rates, try_rdma, rdma_rates.measure_rdma_rates)


class SimulatedFabric:
    """Nodes n1 and up, in groups of `leaf` that have a leaf for each rail and one for TCP. Groups make pods of `pod`.

    `limits` holds Gb/s, 0 for a cut, by: ("adapter" | "out" | "in", host, rail), ("leaf" | "up" | "down", group, rail),
    ("pod", pod, rail), ("spine", rail) and ("pair", host, host, rail).
    """

    def __init__(self, nodes, leaf, rails=8, pod=10**6, known="ports", oversubscribed=1, noise=0.02, seed=0, **job):
        self.hosts = [f"n{number}" for number in range(1, nodes + 1)]
        sizes = leaf if isinstance(leaf, tuple) else (leaf,) * nodes
        groups = (group for group, size in enumerate(sizes) for _ in range(size))
        self.group = dict(zip(self.hosts, groups, strict=False))
        self.limits, self.python_limited = {}, set()
        self.rounds = Counter()  # of RDMA writes, by host
        self._pod, self._uplink = pod, LINE * max(sizes) / oversubscribed
        self._noise, self._chance, self._load = noise, random.Random(seed), Counter()
        self._rails, self._queues = rails, {}  # by host: what it has opened and joined
        self._by_ip = {facts.address(number): host for number, host in enumerate(self.hosts, 1)}
        job = {"only": ["net.route", "net.bandwidth", "net.switch", "rdma.link", "rdma.bandwidth"]} | job
        self.job = Job(hosts=self.hosts, backend="nccl", **{"smoke": "off", "nproc_per_node": 1} | job)
        self.job.topology = known and self._topology(range(rails) if known == "ports" else [None])

    @cached_property
    def nodes(self):
        nodes = {host: facts.node(number, gpus=0) for number, host in enumerate(self.hosts, 1)}
        for node in nodes.values():
            facts.with_adapters(node, *(facts.adapter(f"mlx5_{rail}") for rail in range(self._rails)))
        return nodes

    def _topology(self, rails):
        plugs, above = [], {}
        for host, group in self.group.items():
            for rail in rails:
                name = f"leaf{group}" + f"r{rail}" * (rail is not None)
                plugs.append(Plug(name, host) if rail is None else Plug(name, host, f"mlx5_{rail}", 1))
                above |= {name: [f"pod{group // self._pod}"], f"pod{group // self._pod}": ["core"]}
        return as_tree(plugs, above)

    def under(self, group):
        return [host for host in self.hosts if self.group[host] == group]

    def path(self, a, b, rail):
        near, far = self.group[a], self.group[b]
        path = [("adapter", a, rail), ("adapter", b, rail)]
        if a != b:
            path += [("out", a, rail), ("in", b, rail), ("pair", a, b, rail), ("leaf", near, rail), ("leaf", far, rail)]
        if near != far:
            path += [("up", near, rail), ("down", far, rail), ("spine", rail)]
        if near // self._pod != far // self._pod:
            path += [("pod", near // self._pod, rail), ("pod", far // self._pod, rail)]
        return path

    def connects(self, a, b, rail):
        return self._far_from_cuts(a, b) or 0 not in map(self.limits.get, self.path(a, b, rail) + self.path(b, a, rail))

    def _far_from_cuts(self, a, b):
        return not (a in self._near_cuts or b in self._near_cuts)

    @cached_property
    def _near_cuts(self):
        """Hosts, so that the paths between all others need not be walked."""
        cuts = [part for part, limit in self.limits.items() if limit == 0]
        return {part[1] for part in cuts} if all(part[1] in self.group for part in cuts) else set(self.hosts)

    async def send(self, ways):
        """Bytes per second for each, while all that other nodes send at the same time are under way."""
        paths = [self.path(*way) for way in ways]
        shared = [part for path in paths for part in path if part[0] in ("up", "down")]
        self._load.update(shared)
        await asyncio.sleep(0)
        rates = [min(LINE, *map(self._carries, path)) * (1 - self._noise * self._chance.random()) for path in paths]
        await asyncio.sleep(0)
        self._load.subtract(shared)
        return [rate * 1e9 / 8 for rate in rates]

    def _carries(self, part):
        if part[0] in ("up", "down"):
            return self.limits.get(part, self._uplink) / self._load[part]
        return self.limits.get(part, LINE)

    def run(self):
        fleet = fleet_of(self.job, self.answer, Facts(self.nodes, Measurements()))

        async def take_steps():
            for step in _STEPS:
                await fleet.take(step)

        run_jumping(take_steps())
        self.report = build_report(self.job, fleet.facts, datetime.now(timezone.utc), 1)
        self.findings = [finding for finding in self.report.findings if finding.is_problem]
        facts.hold_to_declarations(msgspec.to_builtins(self.findings))
        return [(each.check, each.status, each.blame, each.switches or each.hosts) for each in self.findings]

    def said(self, check, status="pass"):
        (finding,) = (each for each in self.report.findings if (each.check, each.status) == (check, status))
        return finding

    async def answer(self, host, request):
        match request:
            case network.Listen():
                return network.Listening(request.port or 1)
            case network.Dial():
                reached = (self.connects(host, self._by_ip[end.ip], TCP) for end in request.endpoints)
                return [_ARRIVED if each else network.DialResult("timeout") for each in reached]
            case network.MeasureRate():
                return (await self.send([(host, self._by_ip[request.endpoint.ip], TCP)]))[0]
            case rdma.OpenQueues():
                rails = self._queues[host] = [_rail(spec.device) for spec in request.queues]
                addresses = {rail: rdma.QueueAddress(gid=host, lid=rail) for rail in set(rails)}
                return [addresses[rail] for rail in rails]
            case rdma.ConnectQueues():
                ends = zip(self._queues[host], request.peers, strict=True)
                self._queues[host] = [peer and self._error(host, rail, peer) for rail, peer in ends]
                return [None] * len(request.peers)
            case rdma.ExerciseQueues():
                errors = self._queues.pop(host)
                return [errors[queue] for queue in request.queues]
            case rdma.OpenStreams():
                return {
                    name: rdma.OpenedStreams(
                        [rdma.QueueAddress(gid=host, lid=_rail(name))] * port.queues, bool(port.gpu)
                    )
                    for name, port in request.ports.items()
                }
            case rdma.ConnectStreams():
                self._queues[host] = request.ports
                return {}
            case rdma.SendStreams():
                return await self._write(host, request.ports)
        raise NotImplementedError(request)

    def _error(self, host, rail, peer):
        if self._far_from_cuts(host, peer.gid):
            return None
        works = self.connects(host, peer.gid, rail) and self.connects(host, peer.gid, peer.lid)
        if rail != peer.lid:  # from one rail to another it is always by the spine
            ends = ((self.group[host], rail), (self.group[peer.gid], peer.lid))
            works = works and all(self.limits.get(("up", *end)) != 0 for end in ends)
        return None if works else "retries exceeded"

    async def _write(self, host, streams):
        self.rounds[host] += 1
        peers = {name: self._queues[host][name].peers[stream.queues[0]] for name, stream in streams.items()}
        assert all(peer.lid == _rail(name) for name, peer in peers.items())
        rates = await self.send([(host, peer.gid, peer.lid) for peer in peers.values()])
        limited = host in self.python_limited
        return {
            name: rdma.StreamRate(rate / (1 + 3 * limited), limited, None if rate else "retries exceeded")
            for name, rate in zip(peers, rates, strict=True)
        }


@cache
def _rail(name):
    return int(name.partition(":")[0].removeprefix("mlx5_"))
