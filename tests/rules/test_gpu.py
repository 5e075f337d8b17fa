import pytest

from preflight.agent.records.gpu import Gpu, GpuBus, Nvml, NvmlError
from preflight.agent.records.ranks import Rank, Torch
from preflight.agent.records.wire import Trouble
from preflight.facts import Round
from tests.facts import Scene


def error(code):
    return NvmlError(code, "text")


def test_healthy_nodes_have_no_problem():
    report = Scene(4).report()
    assert (report.verdict, report.good_hosts) == ("pass", ["n1", "n2", "n3", "n4"])


@pytest.mark.parametrize(
    ("code", "loaded", "container", "blame"),
    [
        (9, False, False, "node"),
        (18, True, False, "node"),
        (12, False, False, "node"),
        (12, True, True, "job"),
        (17, True, False, "job"),
    ],
)
def test_a_driver_that_does_not_start_is_one_failure(code, loaded, container, blame):
    scene = Scene()
    scene.last.nvml = Nvml(error(code))
    scene.last.gpu_bus.module_loaded, scene.last.context.container = loaded, container
    for each in scene.last.gpu_bus.gpus:
        each.driver = "nvidia" if loaded else None
    assert scene.problems() == [f"gpu.driver fail {blame} n1"]


def test_a_machine_without_gpus_is_fine_unless_the_job_wants_them():
    for job, problems in (({}, []), ({"gpus": 8}, ["gpu.driver fail job n1"])):
        scene = Scene(**job)
        scene.last.nvml, scene.last.gpu_bus = Nvml(error(12)), GpuBus([], False, [])
        assert scene.problems() == problems


def test_count_against_the_flag_the_bus_and_the_peers():
    assert Scene(gpus=8).problems() == ["gpu.count fail node n1"]
    scene = Scene()
    scene.last.nvml.gpus.pop()
    assert "0000:4B:00.0 is missing" in scene.said("gpu.count").summary
    scene.last.gpu_bus.gpus[3].driver = "vfio-pci"
    assert scene.problems() == []
    for count, problems in ((3, ["gpu.count fail node n3"]), (2, [])):
        scene = Scene(count)
        del scene.last.nvml.gpus[3], scene.last.gpu_bus.gpus[3]
        assert scene.problems() == problems


@pytest.mark.parametrize("by", ["container", "cgroup", "handle"])
def test_hidden_gpus_are_no_fault_of_the_node(by):
    scene = Scene(3)
    scene.last.nvml.gpus[1:] = [Gpu(1, errors={"nvmlDeviceGetHandleByIndex": error(4)})] * (by == "handle")
    scene.last.context.container = by == "container"
    scene.last.gpu_bus.denied_devices = ["/dev/nvidia1"] * (by == "cgroup")
    assert scene.problems() == []
    scene.job.gpus = 4
    assert scene.problems() == ["gpu.count fail job n3"]


def test_a_gpu_is_lost_if_any_call_says_so():
    scene = Scene()
    scene.last.nvml.gpus[2].errors = {"nvmlDeviceGetMigMode": error(3)}
    assert scene.problems() == []
    scene.last.nvml.gpus[2].errors["nvmlDeviceGetMemoryInfo"] = error(15)
    assert scene.problems() == ["gpu.lost fail node n1"]


@pytest.mark.parametrize(
    ("value", "ranks", "problems"),
    [
        ("0,1", 2, []),
        ("0,1", 3, ["gpu.ranks fail job n1"]),
        ("0,0", 2, ["gpu.visible fail job n1"]),
        ("", None, ["gpu.visible fail job n1"]),
        ("0,9,1", None, ["gpu.visible warn job n1"]),
    ],
)
def test_visible_devices_and_ranks(value, ranks, problems):
    assert Scene(nproc_per_node=ranks).env(CUDA_VISIBLE_DEVICES=value).problems() == problems


def test_a_check_that_is_left_out_makes_nothing_moot():
    assert Scene(skip=["gpu.visible"]).env(CUDA_VISIBLE_DEVICES="").problems() == ["gpu.ranks fail job n1"]


@pytest.mark.parametrize(
    ("said", "built_for", "blame", "fix"),
    [
        ("The NVIDIA driver on your system is too old", "13.0", "job", "needs driver 580"),
        ("Error 802: system not yet initialized", "12.4", "node", "fabricmanager"),
        ("something new", "12.8", "job", "to see more"),
    ],
)
def test_cuda_that_does_not_start(said, built_for, blame, fix):
    scene = Scene(smoke="nccl")
    scene.last.torch = Torch(None, "2.9.0", built_for, ["gloo", "nccl"])
    scene.measurements.rounds = [Round("whole", "nccl", {"n1": [Rank(0, 0, "cuda", trouble=Trouble("error", said))]})]
    assert scene.problems() == [f"gpu.cuda fail {blame} n1"]
    assert fix in scene.said("gpu.cuda").fix
