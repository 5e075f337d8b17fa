"""A burn-in's arithmetic rate beside a bare loop of the same products, and its report for hundreds of nodes."""

import json
import statistics
import sys

from preflight.render import formats
from tests.burn.scenes import burnt
from tests.lab.cluster import Lab, missing

REPEATS = 3
AIM = 0.9

BARE_LOOP = """
import time, torch
from preflight.agent.burn.device import CpuCore
core = CpuCore(0, 1)
side, depth = core.timed_shape
left, right, products = torch.randn(side, depth), torch.randn(depth, side), 0
torch.mm(left, right)
started = time.perf_counter()
while time.perf_counter() - started < 8:
    torch.mm(left, right)
    products += 1
print(2 * side * side * depth * products / (time.perf_counter() - started))
"""


def rate():
    """All by the wall clock, on one core."""
    turns = []
    with Lab(1) as lab:
        for _ in range(REPEATS):
            result = lab.check("n1", "--duration", "12s", "--nproc-per-node", "1", command="burn-in")
            (core,) = result["nodes"]["n1"]["facts"]["burn"]["devices"]
            bare = json.loads(lab.run_on("n1", sys.executable, "-c", BARE_LOOP).stdout)
            turns.append([bare, *(core["timed_operations"] / core[span] for span in ("timed_seconds", "seconds"))])
    bare, timed, whole = (statistics.median(rates) / 1e9 for rates in zip(*turns, strict=True))
    print(f"| A bare `torch.mm` loop | {bare:.1f} GFLOP/s | |")
    verdict = "met" if timed / bare >= AIM else "MISSED"
    print(f"| The burn-in's products, each one compared | {timed:.1f} GFLOP/s | {timed / bare:.2f}; {AIM}, {verdict} |")
    print(f"| The same over the whole load, other tests included | {whole:.1f} GFLOP/s | {whole / bare:.2f} |")


def report_size():
    scene = burnt(512, gpus=8, seconds=4 * 3600, points=23)  # the most that so many devices keep
    scene.measurements.connections = []  # of every pair, which no real run has

    def megabytes():
        report = scene.report()
        return ", ".join(f"{len(formats.render(report, form)) / 1e6:.1f} MB of {form}" for form in ("json", "html"))

    print(f"Simulated, 512 nodes with 8 GPUs for 4 h: {megabytes()}")
    scene.job.burn_seconds = scene.measurements.burn = None
    for facts in scene.nodes.values():
        facts.burn = None
    print(f"A check of the same nodes: {megabytes()}")


if __name__ == "__main__":
    if reason := missing():
        sys.exit(reason)
    rate()
    report_size()
