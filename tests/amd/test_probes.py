"""The probes on trees that the gallery doesn't have."""

import os
import re
import subprocess

import pytest

from preflight.job.launchers import srun
from preflight.job.spec import Task
from tests.amd.machines import ask, built, changed, run_in
from tests.gallery.machine import load

pytestmark = pytest.mark.lab

BRIDGE = "060400"


@pytest.mark.parametrize(
    ("machine", "devices", "vendor", "gpus", "unchecked"),
    [
        (None, ["1da3:1020 120000"] * 2, "nvidia", 0, ["Intel Gaudi"] * 2),
        (
            None,
            ["1d0f:7164 088000", "1d0f:efa1 020000", "1d0f:8061 010802"],
            "nvidia",
            0,
            ["AWS Trainium or Inferentia"],
        ),
        (None, ["1ae0:0063 ff0000", "1ae0:0042 020000"], "nvidia", 0, ["Google TPU"]),
        (None, ["8086:0bd5 038000", f"8086:0bdd {BRIDGE}"], "nvidia", 0, ["Intel Data Center GPU"]),
        (None, ["8086:7d55 030000", "8086:7d1d 120000", "1002:15bf 038000"], "nvidia", 0, []),  # laptops' own
        ("dgx-h100", ["1002:740f 038000", "1002:164e 030000"], "nvidia", 8, ["AMD Instinct MI210"]),
        ("mi250", ["10de:1fb2 030000"], "amd", 8, []),  # a display card with no driver
    ],
)
def test_what_is_on_the_bus(tmp_path, machine, devices, vendor, gpus, unchecked):
    base = load(machine) if machine else changed("mi250", driver={"module": "none"})
    if not machine:
        base.gpus.clear()
    files = built(tmp_path, base)
    for number, device in enumerate(devices):
        files.function(["pci0001:00", f"0001:00:0{number}.0"], *device.split(), "")
    ((bus, *_),) = ask(tmp_path, ("probes",))
    assert (bus.vendor, len(bus.gpus), bus.unchecked) == (vendor, gpus, unchecked)


def test_files_that_are_empty_garbled_or_of_a_later_version_give_no_reading(tmp_path):
    odd = {
        "ras/aca_gfx": "",
        "ras/gpu_vram_bad_pages": "?",
        "hwmon/hwmon3/temp2_input": "N/A",
        "mem_info_vram_used": "",
    }
    files = built(
        tmp_path, changed("mi300x", gpus={"0": {"sysfs": odd}, "1": {"sysfs": {"ras/gpu_vram_bad_pages": ""}}})
    )
    files.write("/sys/bus/pci/devices/0000:05:00.0/gpu_metrics", b"\0\x10\x01\x09".ljust(4096, b"\0"))
    ((_, driver, _, _),) = ask(tmp_path, ("probes",))
    spoilt, clean = driver.gpus[:2]
    assert {spoilt.ecc_uncorrected, spoilt.bad_pages, spoilt.celsius, spoilt.memory_used_bytes, spoilt.nvlinks} == {
        None
    }
    assert (spoilt.unread.keys(), clean.unread, clean.bad_pages.retired) == ({"ecc", "repairs", "temperature"}, {}, 0)


def test_rccls_files_library_and_plugin_are_found(tmp_path):
    """No RCCL runs without a GPU, so its library is two functions here."""
    files = built(tmp_path, load("mi250"))
    files.write("/.rccl.conf", "RCCL_MSCCL_ENABLE=0\nTOKEN=secret")
    files.write("/.nccl.conf", "NCCL_DEBUG=INFO")
    sources = {
        "librccl.so.1": "int ncclGetVersion(int *v) { *v = 22203; return 0; } int ncclGetUniqueId() { return 3; }",
        "librccl-net.so": 'const char *ncclNetPlugin_v8 = "Libfabric";',
    }
    (tmp_path / "lib").mkdir()
    for name, source in sources.items():
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-xc", "-o", tmp_path / "lib" / name, "-"], input=source.encode(), check=True
        )
    ((conf, answers, plugins),) = ask(tmp_path, ("rccl",))
    assert (conf.env_home.lines, plugins) == (["RCCL_MSCCL_ENABLE=0", "", ""], ["Libfabric"])
    assert (os.path.basename(answers[-1].path), answers[-1].version, answers[-1].result) == (
        "librccl.so.1",
        22203,
        None,
    )


def test_a_rank_and_sruns_trial_agree_on_a_tasks_gpus(tmp_path):
    files = built(tmp_path, load("mi300x-slurm"))
    files.write("/dev/dri/renderD129", "", 0o666)  # of a partition that isn't in use, which no cgroup denies
    env = {"ROCR_VISIBLE_DEVICES": "1,0", "CUDA_VISIBLE_DEVICES": "0", "SLURMD_NODENAME": "n1", "SLURM_LOCALID": "0"}
    (reach,) = ask(tmp_path, ("reach", env))
    said = run_in(tmp_path, *(f"{name}={value}" for name, value in env.items()), "sh", "-c", srun._REPORT).decode()
    assert re.fullmatch(r"\S+ n1 0 ,144,152 0\|1,0\n", said)
    assert Task.seeing(0, *reach).gpus == ["152"]
