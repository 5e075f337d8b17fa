"""The probe and the model of HIP, held against AMD's own libraries and against captures of real machines."""

import random
import struct
import subprocess
import tarfile
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from preflight.models import hip
from tests.amd.machines import ask, built, changed
from tests.facts import Scene
from tests.gallery import amd_tree
from tests.gallery.machine import load
from tests.gallery.tree import Tree
from tests.lab import hardware

pytestmark = pytest.mark.lab

CAPTURES = Path(__file__).with_name("data") / "kfd-topologies.tar.xz"


def small_machine(**changes):
    """Five devices: three whole GPUs and one in two partitions, of which the driver's order is not the bus's."""
    machine = changed("mi300x", **changes)
    gpus = {key: machine.gpus[key] for key in ("3", "0", "5", "1")}
    gpus["0"].sysfs["current_compute_partition"] = "DPX"
    return replace(machine, gpus=gpus)


def random_setting(chance, uuids):
    def entry():
        uuid = chance.choice(uuids)
        odd = ["", " 1", "2 ", "01", "0x1", "+1", "-1", "1x", "9", "all", "GPU-", "GPU-zz", uuid.upper(), uuid.lower()]
        usual = [
            str(chance.randrange(5)),
            str(chance.randrange(3)),
            uuid,
            uuid[: chance.randint(5, 12)],
            chance.choice(odd),
        ]
        return chance.choices(usual, [8, 8, 2, 1, 2])[0]

    names = chance.sample([hip.ROCR, hip.HIP, hip.CUDA, "GPU_DEVICE_ORDINAL"], chance.randint(1, 3))
    return {name: ",".join(entry() for _ in range(chance.choice([0, *range(1, 6), *range(2, 5)]))) for name in names}


def disagreements(root, settings):
    library = str(hardware.tool("hip/lib/libamdhip64.so"))
    (_, driver, _, _), real = ask(root, ("probes",), ("hip", library, settings))
    modelled = [[device.bus_id for device in hip.visible(env, driver).devices] for env in settings]
    return [each for each in zip(settings, modelled, real, strict=True) if each[1] != each[2]], real


def test_the_model_agrees_with_hip_on_200_random_settings(tmp_path):
    built(tmp_path, small_machine())
    ((_, driver, _, _),) = ask(tmp_path, ("probes",))
    chance = random.Random(1)
    wrong, real = disagreements(
        tmp_path, [random_setting(chance, [gpu.uuid for gpu in driver.gpus]) for _ in range(200)]
    )
    assert wrong == []
    assert set(map(len, real)) == set(range(6))  # the settings leave anything from no device to all


@pytest.mark.parametrize(
    ("changes", "devices"),
    [
        ({"gpus": {"5": {"render_mode": amd_tree.HIDDEN}}}, 4),
        ({"gpus": {"5": {"render_mode": amd_tree.FORBIDDEN}}}, 0),
        ({"job": {"within": "pod", "gpus": ["0", "1"]}}, 3),
        ({"job": {"render_group": False}}, 0),
    ],
    ids=["hidden", "forbidden", "absent", "kfd-forbidden"],
)
def test_the_model_agrees_with_hip_where_a_device_file_does_not_open(tmp_path, changes, devices):
    built(tmp_path, small_machine(**changes))
    wrong, real = disagreements(tmp_path, [{}, {hip.ROCR: "2,0"}, {hip.CUDA: "3,1"}])
    assert (wrong, len(real[0])) == ([], devices)


@pytest.mark.parametrize("name", ["mi250", "mi300x", "mi300x-cpx-pod"])
def test_rocm_smi_reads_the_trees_as_the_probe_does(tmp_path, name):
    counters = "ras/{}_err_count" if name == "mi250" else "ras/aca_{}"
    spoilt = {
        counters.format("umc"): "ue: 2\nce: 41",
        counters.format("gfx"): "ue: 1\nce: 5",
        "ras/gpu_vram_bad_pages": "\n".join(f"0x0000000{n} : 0x00001000 : {state}" for n, state in enumerate("RRRPPF")),
        "hwmon/hwmon3/temp2_input": "97000",
        "pcie_replay_count": "17",
    }
    links = {} if name == "mi250" else {"xgmi": "-1101111"}
    built(tmp_path, changed(name, gpus={"7": {"sysfs": spoilt, "processes": {"python": 900}, **links}}).host)
    library = hardware.tool("rocm-smi/lib/librocm_smi64.so")
    (_, driver, samples, opened), theirs = ask(tmp_path, ("probes",), ("rocm_smi", str(library)))
    by_bus = {f"0000:{each['place'] >> 8 & 255:02X}:00.0": each for each in reversed(theirs) if each["memory"][0]}
    assert len(driver.gpus) == 8 and by_bus.keys() == {gpu.bus_id for gpu in driver.gpus}
    for gpu, sample in zip(driver.gpus, samples, strict=True):
        said, degrees = (
            by_bus[gpu.bus_id],
            (gpu.celsius, gpu.slowdown_celsius, gpu.memory_celsius, gpu.memory_slowdown_celsius),
        )
        assert (gpu.uuid, gpu.partitioning) == (f"GPU-{said['id']:016x}", said["partitioning"])
        assert (gpu.memory_bytes, gpu.memory_used_bytes) == said["memory"]
        assert [gpu.ecc_corrected, gpu.ecc_uncorrected] == [*map(sum, zip(*said["errors"].values(), strict=True))]
        assert set(gpu.ecc_blocks) == {block for block, (_, uncorrected) in said["errors"].items() if uncorrected}
        assert list(vars(gpu.bad_pages).values()) == [said["pages"].count(state) for state in range(3)]
        assert [each * 1000 for each in degrees] == said["degrees"]
        assert (sample.watts * 1e6, sample.pcie_replays) == (said["power"], said["replays"])
        if links:
            ticks, states = decoded(tmp_path, said["metrics"])
            assert (sample.metrics.ticks, gpu.nvlinks) == (ticks, [bool(state) for state in states if state < 2])
    assert (driver.gpus[7].ecc_uncorrected, vars(driver.gpus[7].bad_pages)) == (
        3,
        {"retired": 3, "pending": 2, "failed": 1},
    )
    assert not [path for path in opened if path.endswith("xgmi_error") or path.startswith("/dev/")]


def decoded(folder, table):
    """rocm-smi's own record of gpu_metrics, whose layout only its header knows."""
    if not (folder / "offsets").exists():
        fields = ", ".join(
            f"offsetof(rsmi_gpu_metrics_t, {name})" for name in ("accumulation_counter", "xgmi_link_status")
        )
        source = f'#include <stdio.h>\n#include <rocm_smi/rocm_smi.h>\nint main() {{ printf("%zu %zu", {fields}); }}'
        command = [
            "gcc",
            "-xc",
            "-include",
            "stddef.h",
            "-I",
            hardware.tool("rocm-smi/include"),
            "-o",
            folder / "offsets",
            "-",
        ]
        subprocess.run(command, input=source, text=True, check=True)
    ticks_at, links_at = map(int, subprocess.check_output(folder / "offsets").split())
    return struct.unpack_from("<Q", table, ticks_at)[0], struct.unpack_from("<8H", table, links_at)


@pytest.mark.parametrize(
    ("capture", "model", "partitions", "hives"),
    [
        ("topology-parsing-mi308/topology", "MI308X", [4] * 8, [8]),
        ("topo-mi300-cpx/topology", "MI300X", [8] * 7 + [7], [8]),
        ("topo-mi210-xgmi-pcie", "MI210", [1] * 8, [4, 4]),
    ],
)
def test_a_real_capture_gives_its_gpus_and_no_alarm(tmp_path, capture, model, partitions, hives):
    """A capture has only the topology. The bus and the device files are made to fit it, with no file of health."""
    files = Tree(tmp_path, load("mi300x"), "n1")
    with tarfile.open(CAPTURES) as archive:
        for member in archive:
            if (
                member.isfile()
                and member.name.startswith(f"{capture}/")
                and member.name.count("/") < capture.count("/") + 4
            ):
                content = archive.extractfile(member).read()
                files.write(f"/sys/class/kfd/kfd/topology{member.name.removeprefix(capture)}", content)
                said = dict(line.split() for line in content.decode().splitlines() if line.count(" ") == 1)
                if int(said.get("simd_count", 0)):
                    files.write(f"/dev/dri/renderD{said['drm_render_minor']}", "", 0o666)
                    if int(said["location_id"]) % 8 == 0:
                        path = ["pci0000:00", f"0000:{int(said['location_id']) >> 8:02x}:00.0"]
                        files.function(path, f"1002:{int(said['device_id']):04x}", "038000", "amdgpu")
    files.write("/dev/kfd", "", 0o666)
    files.write("/sys/module/amdgpu/version", "6.8.5")
    ((bus, driver, _, _),) = ask(tmp_path, ("probes",))
    assert [(gpu.name, gpu.partitions) for gpu in driver.gpus] == [(f"AMD Instinct {model}", n) for n in partitions]
    assert list(Counter(gpu.hive for gpu in driver.gpus).values()) == hives

    scene = Scene(3)
    driver.numa_balancing, bus.peer_memory = False, ["amdkfd"]  # those are this machine's
    for facts in scene.nodes.values():
        facts.gpu_bus, facts.amdgpu, facts.nvml = bus, driver, None
    assert scene.problems() == []
    assert scene.said("gpu.ranks").summary == f"{sum(partitions)} ranks per node"
    unread = ("gpu.ecc", "gpu.remap", "gpu.nvlink", "gpu.pcie", "gpu.throttle", "gpu.temperature", "gpu.busy")
    assert {scene.said(check).status for check in unread} == {"skip"}
