"""How long a gate takes on a healthy node of eight GPUs, beside a script that only reads the same node's NVML."""

import os
import statistics
import sys

from benchmarks.speed import timed
from tests.gate.nodes import gpu_node, install
from tests.lab import hardware
from tests.lab.cluster import Lab, missing
from tests.lab.slurm import Slurm

REPEATS = 11
MAX_RATIO = 5

READ_NVML = """
import pynvml
pynvml.nvmlInit()
for index in range(pynvml.nvmlDeviceGetCount()):
    pynvml.nvmlDeviceGetRemappedRows(pynvml.nvmlDeviceGetHandleByIndex(index))
"""


def gate():
    with Lab(1, gpu_node(hardware.gpus(8), sys=hardware.pci_gpus(8)), sshd=False) as lab:
        Slurm(install(lab))
        on_the_node = [*lab.inside("n1"), "env", *(f"{name}={value}" for name, value in lab.environments["n1"].items())]
        baseline = timed(lab, *on_the_node, "python", "-c", READ_NVML)
        for title, command in {
            "slurm-health": ["/etc/preflight/health-check"],
            "slurm-prolog": ["/etc/preflight/prolog"],
            "npd": ["preflight", "gate", "npd"],
        }.items():
            ours = timed(lab, *on_the_node, *command)
            turns = [(ours(), baseline()) for _ in range(REPEATS + 1)][1:]  # the first fills the caches
            mine, theirs = (statistics.median(times) for times in zip(*turns, strict=True))
            verdict = "met" if mine / theirs <= MAX_RATIO else "MISSED"
            print(
                f"| `gate {title}`, load {os.getloadavg()[0]:.1f}; reading NVML | {mine:.2f} s | {theirs:.2f} s "
                f"| {mine / theirs:.2f} | {MAX_RATIO}, {verdict} |",
                flush=True,
            )


if __name__ == "__main__":
    if reason := missing():
        sys.exit(reason)
    print("| Work; baseline | preflight | Baseline | Ratio | At most |\n|---|---|---|---|---|")
    gate()
