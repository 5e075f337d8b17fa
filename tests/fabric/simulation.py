"""The real network steps and rules on a simulated fabric, whose flows share its cables and switches."""

import asyncio
import random
from collections import Counter
from datetime import datetime, timezone

import msgspec

from preflight.agent.records import network, rdma
from preflight.coordinator import connect, rates, rdma_rates, topology
from preflight.coordinator.fleet import Fleet
from preflight.coordinator.rdma import try_rdma
from preflight.facts import Facts, Measurements
from preflight.job.hosts import Host
from preflight.job.spec import Job
from preflight.job.topology.model import Plug, as_tree
from preflight.report.build import build_report
from tests import facts

TCP = "eth0"  # in place of a rail's number
LINE = 392  # Gb/s that a port of 400 carries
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
        self.nodes = {host: facts.node(number, gpus=0) for number, host in enumerate(self.hosts, 1)}
        for node in self.nodes.values():
            facts.with_adapters(node, *(facts.adapter(f"mlx5_{rail}") for rail in range(rails)))
        self.by_ip = {node.own_name.bindable_ip: host for host, node in self.nodes.items()}
        job = {"only": ["net.route", "net.bandwidth", "net.switch", "rdma.link", "rdma.bandwidth"]} | job
        self.job = Job(hosts=self.hosts, backend="nccl", smoke="off", nproc_per_node=1, **job)
        self.job.topology = known and self._topology(range(rails) if known == "ports" else [None])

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
        return not self.limits or 0 not in map(self.limits.get, self.path(a, b, rail) + self.path(b, a, rail))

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
        fleet = Fleet(self.job, [Host(host, host) for host in self.hosts], None, "ssh", lambda _: None)
        fleet.measurements = Measurements()
        fleet.facts = Facts(self.nodes, fleet.measurements)
        fleet.sessions = {host: _Agent(self, host) for host in self.hosts}

        async def take_steps():
            for step in _STEPS:
                await fleet.take(step)

        asyncio.run(take_steps())
        self.report = build_report(self.job, fleet.facts, datetime.now(timezone.utc), 1)
        self.findings = [finding for finding in self.report.findings if finding.is_problem]
        facts.hold_to_declarations(msgspec.to_builtins(self.findings))
        return [(each.check, each.status, each.blame, each.switches or each.hosts) for each in self.findings]

    def said(self, check, status="pass"):
        (finding,) = (each for each in self.report.findings if (each.check, each.status) == (check, status))
        return finding


class _Agent:
    def __init__(self, fabric, host):
        self._fabric, self._host = fabric, host

    async def observe(self, _, request, answer):
        return await self.ask(request, answer)

    async def ask(self, request, _):
        fabric, host = self._fabric, self._host
        match request:
            case network.Listen():
                return network.Listening(1)
            case network.Dial():
                reached = (fabric.connects(host, fabric.by_ip[end.ip], TCP) for end in request.endpoints)
                return [network.DialResult("ok" if each else "timeout") for each in reached]
            case network.MeasureRate():
                return (await fabric.send([(host, fabric.by_ip[request.endpoint.ip], TCP)]))[0]
            case rdma.OpenQueues():
                self._rails = [_rail(spec.device) for spec in request.queues]
                addresses = {rail: rdma.QueueAddress(gid=host, lid=rail) for rail in set(self._rails)}
                return [addresses[rail] for rail in self._rails]
            case rdma.ConnectQueues():
                self._peers = request.peers
                return [None] * len(request.peers)
            case rdma.ExerciseQueues():
                return [self._error(self._rails[queue], self._peers[queue]) for queue in request.queues]
            case rdma.OpenStreams():
                return {
                    name: rdma.OpenedStreams([rdma.QueueAddress(gid=host, lid=_rail(name))] * port.queues)
                    for name, port in request.ports.items()
                }
            case rdma.ConnectStreams():
                self._streams = request.ports
                return {}
            case rdma.SendStreams():
                return await self._write(request.ports)

    try_ask = ask

    def _error(self, rail, peer):
        fabric = self._fabric
        works = fabric.connects(self._host, peer.gid, rail) and fabric.connects(self._host, peer.gid, peer.lid)
        if rail != peer.lid and fabric.limits:  # from one rail to another it is always by the spine
            ends = ((fabric.group[self._host], rail), (fabric.group[peer.gid], peer.lid))
            works = works and all(fabric.limits.get(("up", *end)) != 0 for end in ends)
        return None if works else "retries exceeded"

    async def _write(self, streams):
        self._fabric.rounds[self._host] += 1
        peers = {name: self._streams[name].peers[stream.queues[0]] for name, stream in streams.items()}
        assert all(peer.lid == _rail(name) for name, peer in peers.items())
        rates = await self._fabric.send([(self._host, peer.gid, peer.lid) for peer in peers.values()])
        limited = self._host in self._fabric.python_limited
        return {
            name: rdma.StreamRate(rate / (1 + 3 * limited), limited, None if rate else "retries exceeded")
            for name, rate in zip(peers, rates, strict=True)
        }


def _rail(name):
    return int(name.partition(":")[0].removeprefix("mlx5_"))
