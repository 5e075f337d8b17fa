"""Facts of a healthy burn-in on GPUs, for tests to spoil one thing at a time."""

import random

from preflight.agent.records.burn import BurnDevice, Digests, Gauges, Series, Tally
from preflight.agent.records.gpu import KernelLog
from preflight.agent.records.ranks import Rank, Timing, Torch
from preflight.facts import BurnRun, NodeBurn, Round
from tests.facts import Scene, node
from tests.lab.hardware import bus_id

TYPES = ("bf16", "fp16", "fp32", "fp64", "tf32")
LEVELS = {"arithmetic": 700, "memory": 2800, "to device": 55, "to host": 53, "all-reduce": 0.001}
GAUGES = {"celsius": 70, "watts": 690, "megahertz": 1700}


def burnt(count=3, gpus=2, seconds=600, points=30):
    scene, chance = Scene(count, smoke="nccl", burn_seconds=seconds), random.Random(0)

    def series(levels):
        """Healthy GPUs differ by a few percent, and so do their samples."""
        own = chance.uniform(0.97, 1.03)
        return {
            name: Series([float(f"{level * own * chance.uniform(0.98, 1.02):.4g}") for _ in range(points)])
            for name, level in levels.items()
        }

    def device(index):
        state = BurnDevice(index, "done", model="NVIDIA H100", build="b", seconds=seconds, timed_type="bf16")
        state.known, state.repeated = ({name: Tally(runs) for name in TYPES} for runs in (360, 9000))
        state.digests = {name: Digests("0" * 12, "1" * 12) for name in (*TYPES, "softmax")}
        state.memory, state.copies, state.collectives = Tally(900), Tally(240), Tally(240)
        state.memory_bytes, state.patterned_bytes, state.world_size = 80 << 30, 72 << 30, count * gpus
        state.series = series(LEVELS)
        return state

    def gauges(index):
        rises = {"uncorrectable memory errors": 0, "PCIe replays": 0}
        return Gauges(bus_id(index), f"165{chance.getrandbits(32)}", seconds, series(GAUGES), 72, seconds, {}, rises)

    for number, host in enumerate(scene.nodes, 1):
        facts = scene.nodes[host] = node(number, gpus)
        facts.torch = Torch(None, "2.9.0", "12.4", ["nccl"])
        ports = [{"mlx5_0:1": {"symbol_error": 7}} for _ in range(2)]
        facts.burn = NodeBurn([*map(device, range(gpus))], [*map(gauges, range(gpus))], *ports, KernelLog(True))
    done = {"timings": [Timing(8, 1)], "work_seconds": 1, "work_correct": True, "network": "IB"}
    ranks = {host: [Rank(index, index, "done", **done) for index in range(gpus)] for host in scene.nodes}
    scene.measurements.rounds, scene.measurements.burn = (
        [Round("whole", "nccl", ranks)],
        BurnRun(seconds, seconds, True),
    )
    scene.last = scene.nodes[f"n{count}"]
    return scene
