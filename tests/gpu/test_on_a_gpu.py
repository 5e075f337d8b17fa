"""Against the real driver: `make test-gpu`. The most telling tests come first, since time may run out."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from preflight.agent.probes import nvml
from preflight.explain.diagnose import explain_lines
from preflight.models import cuda
from tests.lab import hardware
from tests.lab.cluster import PREFLIGHT, Result

pytestmark = pytest.mark.gpu

JOBS_PYTHON = os.environ.get("GPU_PYTHON", sys.executable)
CHECK_SECONDS = 150  # so that one hang leaves time for the other tests


@pytest.fixture(scope="module")
def gpus():
    return list(nvml.read())[-1].gpus


@pytest.fixture
def check(gpus, tmp_path):
    """In a network namespace of its own where we may have one; a lone node talks only to itself either way."""
    private = ["unshare", "--net", Path(__file__).with_name("private")]
    prefix = private if subprocess.run([*private, "true"], capture_output=True).returncode == 0 else []

    def run(*arguments, save_as=None, env=None, verb="check"):
        path = tmp_path / "report.json"
        path.unlink(missing_ok=True)
        job = ["--python", JOBS_PYTHON, "--env", "NCCL_SOCKET_IFNAME=lo", "--timeout", str(CHECK_SECONDS)]
        command = [*prefix, PREFLIGHT, verb, "--output", path, *job, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
        assert path.exists(), done.stderr
        if save_as and (folder := os.environ.get("GPU_RECORDINGS")):  # before any assertion: a surprise is worth most
            Path(folder).mkdir(parents=True, exist_ok=True)
            model = re.sub(r"\W+", "-", gpus[0].name.lower())
            with Path(folder, f"{len(gpus)}x-{model}-{save_as}.json").open("w") as recording:
                subprocess.run([PREFLIGHT, "show", "--anonymise", path], stdout=recording)
        return Result(done, json.loads(path.read_text()))

    return run


def ranks_of(result):
    return [rank for ranks in result["measurements"]["rounds"][0]["ranks"].values() for rank in ranks]


def test_this_machine_passes_with_nccl_in_forked_ranks(check, gpus):
    result = check(save_as="alone")
    assert result.code == 0, result
    assert all(result.findings(name, "pass") for name in ("gpu.driver", "gpu.cuda", "gpu.compute")), result
    assert (result["smoke"]["backend"], result["smoke"]["world_size"]) == ("nccl", len(gpus))
    assert {f"GPU-{rank['gpu_uuid']}" for rank in ranks_of(result)} == {gpu.uuid for gpu in gpus}


def test_a_burn_in_finds_nothing_wrong_and_fills_the_memory(check, gpus):
    result = check("--duration", "60s", verb="burn-in", save_as="burn-in")
    assert result.code == 0, result
    assert all(result.findings(f"burn.{name}", "pass") for name in ("correct", "memory", "errors", "throttle")), result
    (burn,) = (node["facts"]["burn"] for node in result["nodes"].values())
    assert all(device["patterned_bytes"] > 0.7 * device["memory_bytes"] for device in burn["devices"])
    assert {gauges["bus_id"] for gauges in burn["gauges"] if "watts" in gauges["series"]} == {
        gpu.bus_id for gpu in gpus
    }


def test_several_ranks_share_one_gpu_as_if_on_several_nodes(check):
    """NCCL refuses two ranks on a GPU only if their hosts' ids are equal too. These talk over TCP on loopback."""
    nodes = ("n[1-3]", "--via", "env NCCL_HOSTID={host}", "--nproc-per-node", "1", "--env", "NCCL_NET=Socket")
    result = check(*nodes, "--only", "gpu.cuda,smoke", save_as="three-host-ids")
    assert (result.code, result["smoke"]["world_size"]) == (0, 3), result
    assert "all-to-all" in result.one("smoke.collectives", "pass")["summary"]
    assert [(rank["network"], bool(rank["timings"])) for rank in ranks_of(result)] == [("Socket", True)] * 3


def test_a_kernel_that_hangs_is_ended_early_and_the_gpu_works_again(check, tmp_path):
    shutil.copy(hardware.STANDINS / "sitecustomize.py", tmp_path)
    plan = json.loads(os.environ.get("STANDIN_TORCH", "{}")) | {"fault": "hang", "once": str(tmp_path / "hung")}
    env = {"PYTHONPATH": str(tmp_path), "STANDIN_TORCH": json.dumps(plan)}
    result = check("--nproc-per-node", "1", "--only", "gpu.cuda,smoke", save_as="hung-once", env=env)
    assert [(rank["stage"], rank["trouble"]["kind"]) for rank in ranks_of(result)] == [("first result", "hung")], result
    assert (result.code, result["smoke"]["passed"]) == (0, True), result


def test_what_nccl_says_of_two_ranks_on_one_gpu_is_kept_and_understood(check):
    nodes = ("n[1-2]", "--via", "env NCCL_HOSTID=same HOST={host}", "--nproc-per-node", "1", "--env", "NCCL_NET=Socket")
    result = check(*nodes, "--only", "gpu.cuda,smoke", save_as="one-host-id")
    assert (result.code, result["bad_hosts"]) == (1, []), result
    warnings = [line for rank in ranks_of(result) for line in rank["warnings"]]
    assert explain_lines(warnings).cause == "duplicate-gpu", result


def test_cuda_refuses_what_gpu_ranks_refuses(check, gpus):
    one_too_many = ("--nproc-per-node", str(len(gpus) + 1))
    assert check(*one_too_many, "--smoke", "off").findings("gpu.ranks", "fail")
    result = check(*one_too_many, "--skip", "gpu.ranks", save_as="one-rank-too-many")
    assert [failure[:2] for failure in result.failures] == [("gpu.cuda", "job")], result


@pytest.mark.parametrize(
    "value", ["0", "", "-1", "0,0", "0,99", "99,0", " 0", "0,", "0x1", "all", "{uuid}", "{uuid:.12}"]
)
def test_the_model_of_visible_devices_agrees_with_the_driver(gpus, value):
    value = value.format(uuid=gpus[0].uuid)
    count = "import ctypes as c; d = c.CDLL('libcuda.so.1'); n = c.c_int(); d.cuInit(0); d.cuDeviceGetCount(c.byref(n))"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": value}
    seen = subprocess.check_output([sys.executable, "-c", f"{count}; print(n.value)"], env=env, timeout=60)
    assert int(seen) == len(cuda.visible(value, gpus).devices)
