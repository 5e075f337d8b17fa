"""A whole check of simulated nodes with eight GPUs and eight adapters, one shared fault and ten single ones."""

import time
from datetime import datetime, timezone

from preflight.agent.records import network, node, ranks, rdma
from preflight.coordinator.run import take_steps
from preflight.facts import Failure
from preflight.report.build import build_report
from tests import facts
from tests.coordinator.simulation import FOR_EVER, Outcome, SimulatedRanks
from tests.fabric.simulation import TCP, SimulatedFabric
from tests.lab.hardware import bus_id
from tests.simulation import fleet_of, run_jumping

_NODES_ON_A_LEAF, _LEAVES_IN_A_POD = 32, 16
PLANTED = {
    ("host.limits", "warn", "all"),
    ("node.reachable", "fail", "n5"),
    ("gpu.ecc", "fail", "n11"),
    ("host.clock", "warn", "n17"),
    ("net.route", "fail", "n23"),
    ("net.bandwidth", "warn", "n29"),
    ("rdma.link", "fail", "n35"),
    ("rdma.bandwidth", "warn", "n41"),
    ("gpu.compute", "warn", "n47"),
    ("smoke.allreduce", "fail", "n53"),
    ("rdma.ports", "warn", "n59"),
}


def problems(report):
    return {
        (each.check, each.status.value, "all" if len(each.hosts) >= len(report.nodes) - 1 else " ".join(each.hosts))
        for each in report.findings
        if each.is_problem
    }


class LargeCluster:
    def __init__(self, count):
        """Of 64 nodes or more."""
        self._fabric = SimulatedFabric(
            count, _NODES_ON_A_LEAF, pod=_LEAVES_IN_A_POD, only=[], smoke="auto", nproc_per_node=None
        )
        self._fabric.limits = {
            ("in", "n23", TCP): 0,
            ("out", "n29", TCP): 10,
            ("out", "n35", 2): 0,
            ("adapter", "n41", 5): 100,
        }
        self._ranks = SimulatedRanks(_hangs_in_company)
        self._ranks.work_seconds["n47", 6] = 0.02

    def check(self):
        fleet = fleet_of(self._fabric.job, self._answer)
        del fleet.sessions["n5"]
        fleet.facts.nodes["n5"].failure = Failure("timeout", "timed out")
        for session in fleet.sessions.values():
            session.facts.reached = session.facts.started = True
        seconds = run_jumping(take_steps(fleet))
        run_jumping(fleet.aclose())
        return build_report(fleet.job, fleet.facts, datetime.now(timezone.utc), seconds)

    async def _answer(self, host, request):
        match request:
            case rdma.OpenStreams() | rdma.ConnectStreams() | rdma.SendStreams():  # the commonest first
                pass
            case ranks.OpenStore() | ranks.RunRanks() | ranks.EndRound():
                return await self._ranks.answer(host, request)
            case node.TakeSurvey():
                survey = vars(_survey(host)) if "context" in request.probes else _USUAL
                return {probe: survey[probe] for probe in request.probes}
            case node.ReadClock():
                return time.time() + 3600 * (host == "n17")
            case node.TryTempFolder():
                return node.TempFolder("/tmp", used="/tmp")
            case node.AskNccl():
                return node.NcclLibrary("/usr/lib/libnccl.so.2", 22707, 0, "eth0", facts.address(int(host[1:])))
            case rdma.Register():
                return [rdma.Registration(device, request.size) for device in request.devices]
            case ranks.ImportTorch():
                return ranks.Torch(None, "2.9.0", "12.4", ["nccl"])
            case network.StopListening():
                return None
        return await self._fabric.answer(host, request)


def _hangs_in_company(attempt):
    """It takes isolation to find this one."""
    return Outcome({"first result": FOR_EVER}) if "n53" in attempt.gpus and len(attempt.gpus) > 1 else None


def _survey(host):
    survey = facts.node(int(host[1:]), gpus=8)
    facts.with_adapters(survey, *(facts.adapter(f"mlx5_{rail}") for rail in range(8)))
    for at, (gpu, adapter) in enumerate(zip(survey.gpu_bus.gpus, survey.adapters, strict=True)):
        switch = [f"pci0000:{at}0", f"0000:{at}0:01.0", f"0000:{at}1:00.0"]
        gpu.path, adapter.pci_path = [*switch, bus_id(at)], [*switch, f"0000:{at}5:00.0"]
    survey.counters = {f"{adapter.name}:1": {"symbol_error": 0, "link_downed": 0} for adapter in survey.adapters}
    survey.gpudirect, survey.net_plugin = rdma.GpuDirect(True, True), False
    survey.host.open_files = node.Limit(1024, 1024)
    if host == "n11":
        survey.nvml.gpus[3].ecc_uncorrected = 2
    if host == "n59":
        survey.adapters[4].ports[0].state = "DOWN"
    return survey


_USUAL = vars(_survey("n1"))  # for what is asked later, in which no node differs
