"""Whole commands on lab nodes with AMD's files."""

import os

from tests.amd.machines import built, changed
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
