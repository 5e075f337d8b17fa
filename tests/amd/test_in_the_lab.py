"""Whole commands on lab nodes with AMD's files."""

import os

from tests.amd.machines import built, changed
from tests.burn.test_lab import finish, start
from tests.lab.cluster import NodeSpec


def amd_node(root, env=None, torch=None, **changes):
    """With two MI300X, in place of the lab's own /sys/class and /sys/bus."""
    machine = changed("mi300x", **changes)
    for key in [*machine.gpus][2:]:
        del machine.gpus[key]
    built(root, machine).write("/standins/numa_balancing", 0)
    mounts = f"""
        mkdir -p {root}/sys/devices/system {root}/sys/fs {root}/dev/shm {root}/dev/pts
        for name in null zero random urandom tty; do : > {root}/dev/$name; done
        for path in sys/devices/system sys/fs dev/shm dev/pts dev/null dev/zero dev/random dev/urandom dev/tty; do
            mount --rbind /$path {root}/$path
        done
        ln -s /proc/self/fd {root}/dev/fd
        mount --rbind {root}/sys /sys
        mount --rbind {root}/dev /dev
        balancing=/proc/sys/kernel/numa_balancing
        [ ! -e $balancing ] || mount --bind {root}/standins/numa_balancing $balancing
    """
    return NodeSpec(env=env or {}, torch=torch, before_sshd=mounts)


def test_a_read_that_blocks_is_abandoned_and_names_its_gpu(lab, tmp_path):
    spec = amd_node(tmp_path / "n1")
    counter = tmp_path / "n1/sys/bus/pci/devices/0000:27:00.0/ras/aca_gfx"
    counter.unlink()
    os.mkfifo(counter)
    result = lab(1, spec).check("n1", "--smoke", "off")
    assert result.failures == [("gpu.driver", "node", ["n1"])], result
    assert result.one("gpu.driver", "fail")["summary"].startswith("amdgpu hung at GPU 1 (0000:27:00.0)")


ROCM = {"cuda": "IB", "rocm": True, "memory": 12 << 20}


def test_an_all_reduce_runs_and_a_cuda_build_of_torch_is_named(lab, tmp_path):
    cluster = lab(2, amd_node(tmp_path / "n1", torch=ROCM), n2=amd_node(tmp_path / "n2", torch={"cuda": "IB"}))
    result = cluster.check("n[1-2]")
    assert result.failures == [("gpu.cuda", "job", ["n2"])], result
    assert result.one("gpu.cuda", "fail")["fix"] == "install a ROCm build of torch"
    assert result.one("gpu.cuda", "pass")["summary"].endswith("starts ROCm 6.4.43482")
    assert result.one("smoke.allreduce", "pass")["summary"] == "2 ranks got the right sum with nccl"


def test_a_burn_in_reads_amds_sensors_and_counters(lab, tmp_path):
    cluster = lab(1, amd_node(tmp_path / "n1", torch=ROCM))
    run = start(cluster, "n1", "--duration", "15s", "--skip", "burn.speed,burn.copy")
    (tmp_path / "n1/sys/bus/pci/devices/0000:27:00.0/ras/aca_umc").write_text("ue: 1\nce: 12\nde: 0\n")
    result = finish(cluster, run)
    assert result.failures == [("burn.errors", "node", ["n1"])], result
    assert result.one("burn.errors", "fail")["fix"].endswith("amd-smi metric --gpu 0000:27:00.0")
    assert [gauges["hottest_celsius"] for gauges in result["nodes"]["n1"]["facts"]["burn"]["gauges"]] == [41, 41]
