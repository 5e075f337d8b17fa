"""`make bench`: each piece of work beside its baseline, in one run on the lab. Name benchmarks to run only those."""

import json
import statistics
import sys
import time

from tests.lab.cluster import PREFLIGHT, Lab, ip, missing
from tests.lab.slurm import Slurm

REPEATS = 3

ONE_ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""


def timed(lab, *command, exits=0):
    def run():
        started = time.perf_counter()
        done = lab.run(*command, timeout=900)
        assert done.returncode == exits, done
        return time.perf_counter() - started

    return run


def compare(title, ours, baseline, limit):
    """Turn about, so that a busy spell falls on both. The first turn fills the caches and isn't counted."""
    turns = [(ours(), baseline()) for _ in range(REPEATS + 1)][1:]
    mine, theirs = (statistics.median(times) for times in zip(*turns, strict=True))
    verdict = "met" if mine / theirs <= limit else "MISSED"
    print(f"| {title} | {mine:.2f} s | {theirs:.2f} s | {mine / theirs:.2f} | {limit:g}, {verdict} |", flush=True)


def over_ssh(nodes):
    """Both sides get one key exchange. OpenSSH would choose a slow post-quantum one that paramiko doesn't have."""
    lab = Lab(nodes)
    with lab.ssh_config.open("a") as config:
        config.write("KexAlgorithms curve25519-sha256\n")
    return lab


def whole_check(lab, exits=0):
    return timed(lab, PREFLIGHT, "check", "n[1-4]", "--nproc-per-node", 2, exits=exits)


def torchrun():
    with over_ssh(4) as lab:
        (lab.folder / "job.py").write_text(ONE_ALL_REDUCE)
        launch = f"{sys.executable} -m torch.distributed.run --nnodes 4 --nproc-per-node 2 --master-addr {ip('n1')}"
        on_each = f"{launch} --node-rank $((${{HOSTNAME#n}} - 1)) {lab.folder}/job.py"
        baseline = timed(lab, "clush", "-S", "-w", "n[1-4]", on_each)
        compare("The whole check, 4 nodes × 2 ranks; torchrun", whole_check(lab), baseline, 0.33)


def probes():
    with over_ssh(64) as lab:
        ours = timed(lab, PREFLIGHT, "check", "n[1-64]", "--smoke", "off")
        baseline = timed(lab, "clush", "-S", "-w", "n[1-64]", f"{sys.executable} -c 'import psutil, ifaddr, pynvml'")
        compare("`--smoke off`, 64 nodes; clush", ours, baseline, 1.5)


def cut_link():
    with over_ssh(4) as cut, over_ssh(4) as healthy:
        cut.cut("n2", "n4")
        compare("4 nodes with a cut link; the same when healthy", whole_check(cut, exits=1), whole_check(healthy), 1.5)


def inside():
    """From a login node, where all that `run` adds is the check from inside."""
    with Lab(2, sshd=False) as lab:
        slurm = Slurm(lab)
        (lab.folder / "job.py").write_text(ONE_ALL_REDUCE)
        launch = "torchrun --nnodes 2 --nproc-per-node 2 --master-addr n1 --node-rank $SLURM_NODEID job.py"
        (lab.folder / "job.sh").write_text(f"#!/bin/sh\n{launch}\n")
        job = ("srun", "--nodes", 2, "sh", "job.sh")
        bare = timed(slurm, *job)
        checked = timed(slurm, PREFLIGHT, "run", "--output", "report.json", "--", *job)
        turns = [(checked(), bare()) for _ in range(2 * REPEATS + 2)][1:]
        assert json.loads((lab.folder / "report.json").read_text())["launch"]["inside"]
        mine, theirs = (statistics.median(times) for times in zip(*turns, strict=True))
        verdict = "met" if mine - theirs <= 3 else "MISSED"
        title = "A 2 × 2 job checked from inside; the bare job"
        print(f"| {title} | {mine:.2f} s | {theirs:.2f} s | {mine - theirs:+.2f} s | +3 s, {verdict} |", flush=True)


BENCHMARKS = {each.__name__: each for each in (torchrun, probes, cut_link, inside)}

if __name__ == "__main__":
    if reason := missing():
        sys.exit(reason)
    print("| Work; baseline | preflight | Baseline | Ratio | At most |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
