"""Facts of healthy nodes, for tests to spoil one thing at a time."""

import itertools
from datetime import datetime, timezone

import msgspec

from preflight.agent.records.gpu import Gpu, GpuBus, KernelLog, Nvml, PciGpu
from preflight.agent.records.network import Address, Interface, Listening, Network, OwnName
from preflight.agent.records.node import Context, HostResources, Limit, NcclFiles, Space, TempFolder
from preflight.agent.records.rdma import Adapter, Port, Registration, Verbs
from preflight.analysis.attribution import first_pairs
from preflight.analysis.view import Cluster
from preflight.facts import Clock, Connection, Facts, Measurements, NodeFacts, RdmaTrial, Rendezvous
from preflight.job.environment import Variable
from preflight.job.profile import NodeRules, Profile
from preflight.job.spec import Job
from preflight.report.build import build_report
from preflight.rules.catalogue import CHECKS
from tests.lab.hardware import bus_id


def gpu(index):
    return Gpu(
        index,
        f"GPU-{index:02x}ab-cdef",
        bus_id(index),
        "NVIDIA H100",
        80 << 30,
        "9.0",
        mig_enabled=False,
        memory_used_bytes=480 << 20,
        processes=[],
        compute_mode=0,
        ecc_enabled=True,
        ecc_corrected=0,
        ecc_uncorrected=0,
        remap_pending=False,
        remap_failed=False,
        clock_reasons=1,
        celsius=33,
        power_state=0,
        pcie_width=16,
        nvlinks=[True] * 18,
        fabric_state=3,
        fabric_status=0,
        recovery_action=0,
    )


def adapter(name, state="ACTIVE", gigabits=400.0, layer="InfiniBand"):
    return Adapter(
        name, [Port(1, state, "LinkUp" if state == "ACTIVE" else "Polling", gigabits, layer)], "mlx5_core", "28.39"
    )


def with_adapters(facts, *adapters):
    facts.adapters = list(adapters)
    facts.verbs = Verbs(devices=dict.fromkeys(each.name for each in adapters))
    facts.registrations = [Registration(each.name, 256 << 20) for each in adapters]


def address(number):
    return f"10.0.{number // 250}.{number % 250 + 1}"


def node(number, gpus=4):
    name, ip = f"n{number}", address(number)
    facts = NodeFacts(
        transport="ssh",
        reached=True,
        started=True,
        context=Context(name, name, "trainer", 1000, "/usr/bin/python3", "3.11.7"),
        nccl_files=NcclFiles(),
        network=Network(
            [Address("lo", "127.0.0.1", 8), Address("eth0", ip, 16)],
            {"lo": Interface(65536), "eth0": Interface(9000, 100_000, True)},
            "32768-60999",
        ),
        own_name=OwnName([ip], ip),
        host=HostResources(
            Limit(None, None),
            False,
            Space(64 << 30, 64 << 30),
            Limit(1024, 1 << 20),
            Limit(None, None),
            Limit(8 << 20, None),
            2000 << 30,
            1900 << 30,
            cpus=224,
            usable_cpus=224,
        ),
        disks={"tmp": Space(1 << 40, 1 << 39)},
        tmp=TempFolder("/tmp", used="/tmp"),
        old_locks=[],
        kernel_log=KernelLog(True),
        counters={},
        clock=Clock(0.0, 0.01),
        gpu_bus=GpuBus([PciGpu(bus_id(index), "nvidia") for index in range(gpus)], True, [], peer_memory=["nv_mem"]),
        nvml=Nvml(None, "550.163.01", 12040, [gpu(index) for index in range(gpus)]),
    )
    with_adapters(facts, adapter("mlx5_0"), adapter("mlx5_1"))
    return facts


def hold_to_declarations(findings):
    """Every report that a test makes goes through this."""
    for finding in findings:
        assert "an error in preflight itself" not in finding["summary"], finding
        if finding["blame"] and finding["check"] in CHECKS:
            assert finding["blame"] in CHECKS[finding["check"]].blames, finding


class Scene:
    """A healthy cluster whose all-reduce is off."""

    def __init__(self, count=1, **job):
        self.nodes = {f"n{number}": node(number) for number in range(1, count + 1)}
        self.job = Job(hosts=list(self.nodes), **{"smoke": "off"} | job)
        self.last = self.nodes[f"n{count}"]
        self.measurements = Measurements(
            connections=[
                Connection(a, b, self.nodes[b].own_name.bindable_ip, "ok", 0.1, 8948, True)
                for a, b in itertools.permutations(self.nodes, 2)
            ],
            rendezvous=[Rendezvous("n1", "10.0.0.2", Listening(29500), dict.fromkeys(self.nodes, "ok"))],
        )

    def env(self, **variables):
        self.job.env = {name: Variable(value, "--env") for name, value in variables.items()}
        return self

    def profile(self, **table):
        self.job.profile = Profile("test", msgspec.convert(table, NodeRules))
        return self

    def rdma_error(self, a, port_a, b, port_b):
        """Replace this to plant faults in the fabric."""

    def report(self):
        nodes = Cluster(self.job, Facts(self.nodes, self.measurements)).nodes
        ports = {node.name: [each.name for each in node.open_rdma_ports] for node in nodes}
        self.measurements.rdma = [
            RdmaTrial(a, b, ports[a], ports[b], [[self.rdma_error(a, x, b, y) for y in ports[b]] for x in ports[a]])
            for a, b in first_pairs([host for host in ports if ports[host]]) or [(host, host) for host in ports]
        ]
        report = build_report(self.job, Facts(self.nodes, self.measurements), datetime.now(timezone.utc), 1.0)
        hold_to_declarations(msgspec.to_builtins(report.findings))
        return report

    def problems(self):
        """Each as `check status blame hosts`."""
        return [
            " ".join(
                filter(None, [each.check, each.status.value, each.blame and each.blame.value, ",".join(each.hosts)])
            )
            for each in self.report().findings
            if each.is_problem
        ]

    def said(self, check):
        """The check's worst finding."""
        findings = [each for each in self.report().findings if each.check == check]
        return min(findings, key=lambda each: list(type(each.status)).index(each.status))
