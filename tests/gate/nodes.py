"""Lab nodes with preflight installed where the manual puts it, and the files of launcher/ as they are."""

import shlex
from pathlib import Path

from tests.lab import hardware
from tests.lab.cluster import PREFLIGHT, NodeSpec

LAUNCHER = Path(__file__).parents[2] / "launcher"
INSTALLED = "/opt/preflight/bin/preflight"

HEALTHY = hardware.gpus(2)
REMAP_PENDING = hardware.gpus(2, **{"1.RemappedRows": "2 1 1 0"})
REMAP_REASON = "gpu.remap GPU 1 (0000:2B:00.0) has a row remapping pending"


def gpu_node(nvml=HEALTHY, **more):
    return NodeSpec(nvml=nvml, **more)


def install(lab):
    """Each node gets its own /opt, /var/lib and /etc, with an /etc/preflight that all share."""
    shared = lab.folder / "etc-preflight"
    shared.mkdir()
    for hook in ("slurm/health-check", "slurm/prolog", "kubernetes/npd-plugin"):
        (shared / Path(hook).name).symlink_to(LAUNCHER / hook)
    configure(lab, (LAUNCHER / "slurm/gate.toml").read_text())
    for node, env in lab.environments.items():
        own = lab.folder / node
        # A hook gets no variables, and the stand-in libraries are found through them.
        assignments = shlex.join(f"{name}={value}" for name, value in env.items())
        (own / "preflight").write_text(f'#!/bin/sh\nexec /usr/bin/env {assignments} {PREFLIGHT} "$@"\n')
        sh(
            lab,
            node,
            f"""
            mkdir {own}/layers && mount -t tmpfs layers {own}/layers && cd {own}/layers
            for top in etc opt; do
                mkdir $top $top.work
                mount -t overlay -o lowerdir=/$top,upperdir=$PWD/$top,workdir=$PWD/$top.work $top /$top
            done
            mount --bind {own}/hosts /etc/hosts
            mount --bind {own}/passwd /etc/passwd
            : >empty && mount --bind empty /etc/resolv.conf
            rm -rf /etc/preflight && ln -s {shared} /etc/preflight
            install -D {own}/preflight {INSTALLED}
            mount -t tmpfs -o size=1m state /var/lib
            """,
        )
    return lab


def configure(lab, text):
    (lab.folder / "etc-preflight/gate.toml").write_text(text)


def sh(lab, node, script):
    done = lab.run_on(node, "bash", "-e", stdin=script)
    assert done.returncode == 0, done.stderr
    return done.stdout


def gate(lab, *arguments, node="n1", env=None):
    done = lab.run_on(node, PREFLIGHT, "gate", *arguments, env=env)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, (done.stdout + done.stderr).strip()
