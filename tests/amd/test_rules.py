"""What the gallery can't show: settings, libraries, logs, mixed clusters and other makers."""

import dataclasses
import re
from pathlib import Path

import msgspec
import pytest

import preflight
from preflight.agent.probes import amd_sensors, kernel_log
from preflight.agent.records.amd import Amdgpu, KfdNode
from preflight.agent.records.gpu import BadPages, Gpu, GpuBus, KernelLog, Nvml, NvmlError, PciGpu
from preflight.agent.records.node import ConfFile, NcclFiles, NcclLibrary
from preflight.agent.records.ranks import Rank, Torch
from preflight.agent.records.wire import Trouble
from preflight.explain.causes import ADVICE, advice_for
from preflight.explain.causes_amd import WORDS
from preflight.explain.diagnose import explain_lines
from preflight.facts import Round
from preflight.job.spec import Task
from preflight.report.anonymous import anonymised
from preflight.report.model import Report
from tests.fabric.simulation import SimulatedFabric
from tests.facts import Scene
from tests.lab.hardware import bus_id

NO_NVML = Nvml(NvmlError(12, "NVML Shared Library Not Found"))
NVIDIAS_WORDS = re.compile(r"nvidia|nvml|dcgm|nvlink|nvswitch|\bxid\b", re.IGNORECASE)


def with_instincts(facts, partitions=1):
    healthy = {"ecc_uncorrected": 0, "bad_pages": BadPages(70, 0, 0), "nvlinks": [True] * 3, "hive": 1, "processes": []}
    gpus = [
        Gpu(
            n, f"GPU-{n}ab45c6d7e8f9012", bus_id(n), "AMD Instinct MI300X", 192 << 30, "gfx942", vendor="amd", **healthy
        )
        for n in range(4)
    ]
    nodes = [KfdNode(bus_id(n), part, 128 + 8 * n + part, "open") for n in range(4) for part in range(partitions)]
    for gpu in gpus:
        gpu.partitions = partitions
    facts.nvml, facts.amdgpu = NO_NVML, Amdgpu("6.12.12", gpus, nodes, kfd="open")
    on_the_bus = [PciGpu(gpu.bus_id, "amdgpu") for gpu in gpus]
    facts.gpu_bus = GpuBus(on_the_bus, True, [], peer_memory=["amdkfd"], hosts_dev=True, vendor="amd")


def scene(count=1, partitions=1, **job):
    made = Scene(count, **job)
    for facts in made.nodes.values():
        with_instincts(facts, partitions)
    return made


def without_gpus(facts, unchecked=()):
    facts.nvml, facts.amdgpu, facts.gpu_bus = NO_NVML, None, GpuBus([], False, [], unchecked=list(unchecked))


def test_a_healthy_cluster_is_an_nccl_job_in_amds_words():
    report = scene(3, partitions=2).report()
    assert (report.backend, report.verdict) == ("nccl", "pass")
    assert [each.summary for each in report.findings if NVIDIAS_WORDS.search(each.summary)] == []
    assert "4 × AMD Instinct MI300X in 8 partitions" in [each.summary for each in report.findings]
    assert msgspec.json.decode(report.to_json(), type=Report).facts == report.facts


def test_nvidias_library_in_the_image_changes_nothing():
    made = scene()
    made.last.nvml = Nvml(NvmlError(9, "Driver Not Loaded"))
    assert made.problems() == []


def test_an_anonymous_report_keeps_the_model_and_loses_the_ids():
    made = scene(2).env(ROCR_VISIBLE_DEVICES="GPU-2ab45c,GPU-1ab45c6d7e8f9012", HIP_VISIBLE_DEVICES="1")
    shared = anonymised(made.report())
    assert shared.judged_alike and "AMD Instinct MI300X" in shared.report.to_json()
    assert "ab45c" not in shared.report.to_json()


@pytest.mark.parametrize(
    ("rocr", "others", "ranks", "problems", "fix"),
    [
        ("2,3", {"CUDA": "2,3"}, 2, ["gpu.visible fail"], "amd_gpu_env"),
        ("1,2", {"CUDA": "1,2"}, 2, ["gpu.visible warn", "gpu.ranks fail"], "amd_gpu_env"),
        ("0,1", {"CUDA": "0,1"}, 2, [], ""),
        ("2,3", {"HIP": "2,3"}, 2, ["gpu.visible fail"], "number its GPUs from 0"),
        ("2,3", {"HIP": "1,0", "CUDA": "2,3"}, 2, [], ""),
        ("2,3", {"HIP": "0,1,1"}, 2, ["gpu.visible fail"], "unset HIP_VISIBLE_DEVICES"),
        ("2,2,3", {}, 1, ["gpu.visible warn"], "unset ROCR_VISIBLE_DEVICES"),
        ("", {"HIP": "0"}, 1, ["gpu.visible fail"], "unset ROCR_VISIBLE_DEVICES"),
        ("3", {}, 2, ["gpu.ranks fail"], "widen ROCR_VISIBLE_DEVICES=3"),
    ],
)
def test_the_variables_together(rocr, others, ranks, problems, fix):
    made = scene(nproc_per_node=ranks)
    made.env(**{f"{name}_VISIBLE_DEVICES": value for name, value in {"ROCR": rocr, **others}.items()})
    assert made.problems() == [f"{problem} job n1" for problem in problems]
    assert all(fix in made.said(problem.split()[0]).fix for problem in problems)


def test_rocms_variables_mean_nothing_to_cuda():
    assert Scene().env(ROCR_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="9").problems() == []


def test_each_partition_takes_a_rank():
    made = scene(partitions=4, nproc_per_node=16)
    made.last.nccl = NcclLibrary("/opt/rocm/lib/librccl.so.1", 22203)
    assert made.problems() == []
    made.job.nproc_per_node = 17
    assert made.said("gpu.ranks").summary == "17 ranks, 16 GPUs: RCCL needs a GPU for each rank"


def test_tasks_are_told_apart_by_their_render_nodes():
    assert [Task.seeing(0, [minor], "0", "0").gpus for minor in ("128", "136")] == [["128"], ["136"]]
    assert Task.seeing(0, ["136", "128", "144"], "1", "2,0").gpus == ["128"]


def test_rccls_own_settings_are_not_called_misspelt():
    own = {"RCCL_MSCCLPP_ENABLE": "1", "NCCL_RINGS": "0 1", "NCCL_NCHANNELS_PER_PEER": "4", "NCCL_DEBUG": "error"}
    assert scene().env(**own).problems() == []
    assert "NCCL_SOCKET_IFNAME?" in scene().env(NCCL_SOCKET_IFNAM="eth0").said("env.nccl").fix
    assert len(Scene().env(**own).problems()) == 3  # NCCL reads none of them


def test_rccl_conf_is_judged_and_compared():
    made = scene(3)
    made.last.nccl_files = NcclFiles(system=ConfFile("/etc/rccl.conf", ["export RCCL_A=1", "RCCL_MSCCL_ENABLE=0"]))
    assert made.problems() == ["env.nccl warn job n3", "cluster.consistency warn job n3"]


@pytest.mark.parametrize(
    ("version", "env", "warns"),
    [(22105, {}, True), (22105, {"HSA_NO_SCRATCH_RECLAIM": "1"}, False), (22203, {}, False)],
)
def test_an_old_rccl_wants_its_scratch_memory_kept(version, env, warns):
    made = scene().env(**env)
    made.last.nccl = NcclLibrary("librccl.so.1", version)
    assert made.problems() == ["env.nccl warn job n1"] * warns


@pytest.mark.parametrize(
    ("symbol", "dma_buf", "env", "status", "blame"),
    [
        (True, False, {}, "pass", None),
        (False, True, {"NCCL_DMABUF_ENABLE": "1"}, "pass", None),
        (False, True, {}, "warn", "job"),
        (False, False, {}, "warn", "node"),
        (None, False, {}, "skip", None),
    ],
)
def test_gpudirect_without_a_mark_in_sys(symbol, dma_buf, env, status, blame):
    made = scene(2).env(**env)
    for facts in made.nodes.values():
        facts.gpu_bus.peer_memory, facts.peer_memory_symbol = [], symbol
        facts.verbs.dma_buf = ["mlx5_0", "mlx5_1"] * dma_buf
    said = made.said("rdma.gpudirect")
    assert (said.status, said.blame) == (status, blame) and not NVIDIAS_WORDS.search(f"{said.summary} {said.fix}")


def test_crays_kernel_may_translate():
    made = scene()
    made.last.gpu_bus.gpus[0].iommu = "DMA-FQ"
    assert made.problems() == ["host.iommu warn node n1"]
    made.last.amdgpu.kernel = "5.14.21-150500.55.49_13.0.57-cray_shasta_c"
    assert made.problems() == []


def test_a_driver_that_hangs_fails_the_node():
    made = scene()
    made.last.amdgpu.unfinished = f"GPU 2 ({bus_id(2)})"
    made.last.troubles["amdgpu"] = Trouble("hung", "no answer in 30 s")
    assert made.problems() == ["gpu.driver fail node n1"]


def test_a_node_that_has_lost_every_gpu_is_judged_for_those_that_it_should_have():
    made = scene(3)
    without_gpus(made.last)
    assert (made.problems(), made.said("gpu.driver").summary) == (
        ["gpu.driver fail job n3"],
        "there is no AMD GPU on the PCI bus",
    )
    alone = Scene().profile(expect={"gpus": 8, "gpu_model": "MI300X"})
    without_gpus(alone.last)
    assert alone.problems() == ["gpu.driver fail node n1"]


def test_one_job_cannot_have_both_makers():
    made = Scene(3)
    with_instincts(made.last)
    failures = [each for each in made.report().findings if each.status == "fail"]
    assert [(each.blame, each.hosts, each.summary) for each in failures] == [
        ("job", ["n3"], "the GPUs' maker is AMD, and NVIDIA on most nodes")
    ]


@pytest.mark.parametrize(
    ("backend", "problems"), [("auto", ["gpu.driver unknown n1"]), ("nccl", ["gpu.driver unknown n1"]), ("gloo", [])]
)
def test_other_makers_accelerators_are_no_pass(backend, problems):
    made = Scene(backend=backend)
    without_gpus(made.last, ["Intel Gaudi"] * 8)
    assert made.problems() == problems and "8 × Intel Gaudi" in made.said("gpu.driver").summary
    assert not [each for each in made.report().findings if each.check.startswith("gpu.") and each.status == "pass"]


def test_those_beside_known_gpus_are_named():
    made = Scene()
    made.last.gpu_bus.unchecked = ["AMD Instinct MI210"]
    assert (made.problems(), made.said("gpu.driver").summary) == (
        [],
        "driver 550.163.01; 1 × AMD Instinct MI210 not checked",
    )


def test_a_profile_can_class_an_error_by_its_name():
    line = f"3,1,5000000,-;amdgpu {bus_id(1).lower()}: amdgpu: ring sdma0 timeout, signaled seq=1, emitted seq=3"
    made, other = scene(), Scene()
    made.last.kernel_log = other.last.kernel_log = KernelLog(True, [], kernel_log.amdgpu_events([line], 60))
    assert (made.problems(), other.problems()) == (["gpu.xid warn node n1"], [])
    assert made.profile(xid={"ring-timeout": "reset"}).problems() == ["gpu.xid fail node n1"]
    with pytest.raises(msgspec.ValidationError):
        made.profile(xid={"ring-time-out": "reset"})


def test_only_counters_that_rose_are_a_slowdown():
    idle = amd_sensors.Metrics(10, (5, 900, 7, 0, 0), None)
    later = (
        idle._replace(ticks=20),
        amd_sensors.Metrics(20, (5, 910, 7, 0, 0), None),
        amd_sensors.Metrics(20, (5, 900, 9, 0, 3), None),
    )
    made = scene()
    for after, status in zip((idle, *later), ("skip", "pass", "pass", "warn"), strict=True):
        made.last.amdgpu.gpus[0].clock_reasons = amd_sensors.slowdowns(idle, after)
        assert made.said("gpu.throttle").status == status


def test_a_failed_all_reduce_gets_amds_advice():
    made = scene(smoke="nccl", nproc_per_node=1)
    made.last.torch = Torch(None, "2.9.0+rocm6.4", "6.4", ["nccl"], vendor="amd")
    rank = Rank(0, 0, "init", trouble=Trouble("error", "Call to ibv_reg_mr failed with error Cannot allocate memory"))
    made.measurements.rounds = [Round(why, "nccl", {"n1": [dataclasses.replace(rank)]}) for why in ("whole", "alone")]
    assert made.said("smoke.allreduce").fix == advice_for("rdma-memory", "amd").fix != ADVICE["rdma-memory"].fix


def test_amds_advice_has_none_of_nvidias_commands():
    assert WORDS.keys() <= ADVICE.keys()
    only_nvidias = r"mig|imex|fabric-manager|driver/(upgraded|other-libcuda|revoked)|rdma-memory/peermem"
    told = {key: advice_for(key, "amd") for key in ADVICE if not re.match(only_nvidias, key)}
    assert [key for key, advice in told.items() if NVIDIAS_WORDS.search(advice.summary + advice.fix)] == []


HEALTHY_RCCL = [
    "RCCL version : 2.21.5-HEAD:9a0e6a1",
    'n1:7:7 [0] init.cc:142 NCCL WARN NUMA auto balancing enabled which can lead to variability in the RCCL performance! Disable by "sudo sysctl kernel.numa_balancing=0"',  # noqa: E501
    'n1:7:7 [0] init.cc:163 NCCL WARN Missing "iommu=pt" from kernel command line which can lead to system instablity or hang!',  # noqa: E501
    'n1:7:7 [0] init.cc:168 NCCL WARN Missing "HSA_FORCE_FINE_GRAIN_PCIE=1" from environment which can lead to low RCCL performance, system instablity or hang!',  # noqa: E501
]


def test_rccls_usual_warnings_are_no_failure_and_no_cause():
    assert explain_lines(HEALTHY_RCCL).cause == "none"
    assert explain_lines([*HEALTHY_RCCL, "[rank1]: ValueError: bad batch"]).cause == "application"


def test_explain_takes_the_maker_from_the_log():
    error = "[rank3]: AssertionError: Invalid device id"
    assert "ROCR_VISIBLE_DEVICES" in explain_lines([*HEALTHY_RCCL, error]).fix
    assert explain_lines(["NCCL version 2.21.5+cuda12.4", error]).fix == ADVICE["invalid-device"].fix
    assert (
        explain_lines(["amdgpu 0000:05:00.0: amdgpu: 0 uncorrectable hardware errors detected in umc block"]).cause
        == "none"
    )
    mixed = ["RCCL version : 2.21.5-a", "RCCL version : 2.22.3-b", "ncclInternalError: Internal check failed."]
    assert "librccl" in explain_lines(mixed).fix


def test_no_rule_asks_which_vendor_it_has():
    asking = re.compile(r"""vendor(\.key|\.name)? (==|!=|in|is) |["'](amd|nvidia)["']|\b(Amd|Nvidia)\b|facts\.amdgpu""")
    rules = Path(preflight.__file__).with_name("rules").rglob("*.py")
    assert [path.name for path in rules if asking.search(path.read_text())] == []


def test_rdma_is_timed_from_the_hosts_memory_and_cuda_is_not_tried():
    fabric = SimulatedFabric(3, 3, rails=1, smoke="auto")
    for facts in fabric.nodes.values():
        with_instincts(facts)
        switch = ["pci0000:00", "0000:00:01.0", "0000:01:00.0"]
        facts.gpu_bus.gpus[0].path, facts.adapters[0].pci_path = [*switch, bus_id(0)], [*switch, "0000:05:00.0"]
    assert fabric.run() == []
    assert {flow.gpu_ends for flow in fabric.report.measurements.rdma_flows} == {0}
    assert (
        "from host memory (preflight can't write from the memory of AMD's GPUs)"
        in fabric.said("rdma.bandwidth").summary
    )
