"""A profile of the nodes in a report."""

import statistics
from collections import defaultdict
from typing import Any

import msgspec

from preflight.analysis import rounds
from preflight.analysis.burn import FLOOR_FIELDS, grouped, units_of
from preflight.analysis.findings import Blame, Status
from preflight.analysis.ports import compute_ports, own_ports, physical
from preflight.analysis.view import Cluster, Node
from preflight.job.hosts import fold, parse_hosts
from preflight.job.profile import BurnFloor, Expect, Floor
from preflight.report.model import Report

_MEMORY_MARGIN = 0.97  # kernels reserve different amounts
_BANDWIDTH_MARGIN = 0.85


def sound_hosts(report: Report) -> list[str]:
    """Those that passed, unless they stand out by a warning of their own."""
    warnings = (each for each in report.findings if each.status is Status.WARN and each.blame is Blame.NODE)
    odd = {host for each in warnings if 2 * len(each.hosts) <= len(report.nodes) for host in each.hosts}
    fit = (host for host, node in report.nodes.items() if node.verdict in (Status.PASS, Status.WARN))
    return [host for host in fit if host not in odd]


def learnt_profile(report: Report, hosts: list[str] | None = None) -> str:
    """Nodes of different kinds each get a range, and what they share goes on top."""
    cluster = Cluster(report.job, report.facts)
    teachers = [cluster.all_nodes[host] for host in hosts] if hosts else list(cluster.nodes)
    kinds: dict[bytes, list[Node]] = defaultdict(list)
    for node in teachers:
        kinds[msgspec.json.encode(_hardware(node))].append(node)
    expected = {
        fold(parse_hosts([node.name])[0].name for node in nodes): msgspec.json.decode(kind) | _memory(nodes)
        for kind, nodes in kinds.items()
    }
    first = next(iter(expected.values()))
    shared = {key: value for key, value in first.items() if all(kind.get(key) == value for kind in expected.values())}
    table: dict[str, Any] = {"expect": shared}
    if floors := _floors(report) | _burn_floors(teachers):
        table["floors"] = floors
    if len(expected) > 1:
        own = {hosts: {key: expect[key] for key in expect if key not in shared} for hosts, expect in expected.items()}
        table["hosts"] = {hosts: {"expect": expect} for hosts, expect in own.items() if expect}
    heading = f"# Learnt from {fold(hosts or report.job.hosts)} on {report.started:%Y-%m-%d}."
    return f"{heading}\n\n{msgspec.toml.encode(table).decode()}"


def _hardware(node: Node) -> Expect:
    expect = Expect()
    if gpus := node.own_gpus:
        expect.gpus = len(gpus)
        expect.gpu_model = gpus[0].name if len({gpu.name for gpu in gpus}) == 1 else None
        expect.ecc = all(gpu.ecc_enabled for gpu in gpus)
        expect.pcie_width = min(gpu.pcie_width or 0 for gpu in gpus) or None
        expect.nvlinks = min(sum(gpu.nvlinks or ()) for gpu in gpus) or None
    active = [nic for nic in physical(own_ports(node)) if nic.active]
    if fastest := max((nic.gigabits for nic in active), default=None):
        good = [nic for nic in active if nic.gigabits == fastest]
        expect.rdma_ports, expect.rdma_gigabits = sum(nic in good for nic in compute_ports(node, good)), fastest
    return expect


def _memory(nodes: list[Node]) -> dict[str, int]:
    least = min((node.facts.host.memory_bytes or 0) if node.facts.host else 0 for node in nodes)
    return {"memory_gib": int(least / 2**30 * _MEMORY_MARGIN)} if least > 2 << 30 else {}


def _floors(report: Report) -> dict[str, Any]:
    proofs = rounds.proofs(report.measurements.rounds)
    rates = rounds.bandwidths(proofs[0]) if proofs and proofs[0].backend == "nccl" else []
    size, _, busbw = max(rates, key=lambda rate: rate[2], default=(0, 0.0, 0.0))
    if not busbw:
        return {}
    source = f"{_BANDWIDTH_MARGIN:.0%} of the {busbw:.3g} GB/s measured"
    floor = Floor(float(f"{busbw * _BANDWIDTH_MARGIN:.3g}"), size / 2**30, source)
    return {"one_node" if len(proofs[0].hosts) == 1 else "many_nodes": floor}


def _burn_floors(nodes: list[Node]) -> dict[str, Any]:
    floors = {}
    for model, units in grouped(
        (unit for node in nodes for unit in units_of(node)), lambda u: u.first.state.model
    ).items():
        floor = BurnFloor(source=f"a margin below the median of {len(units)} in a burn-in")
        for measure, field in FLOOR_FIELDS.items():
            limits = units[0].first.node.rules.thresholds
            margin = 1 - (limits.burn_slower_by if measure == "arithmetic" else limits.burn_copy_slower_by)
            if margin and (levels := list(filter(None, (unit.level(measure) for unit in units)))):
                setattr(floor, field, float(f"{statistics.median(levels) * margin:.3g}"))
        floors[model] = floor
    return {"burn": floors} if floors else {}
