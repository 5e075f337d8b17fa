"""RDMA writes beside perftest's on Soft-RoCE, and the blame for faults in a simulated fabric of 1,024 nodes."""

import random
import statistics
import subprocess
import sys
import time

from tests.fabric import faults
from tests.fabric.simulation import SimulatedFabric
from tests.lab import guests
from tests.lab.cluster import Lab, NodeSpec, ip, missing

RUNS = 5


def ib_write_bw(lab, source, target):
    """Mb/s with its defaults, which are 64 KiB and 128 under way, for as long as it allows at the least."""
    tool = "ib_write_bw -d rxe0 -x 1 -F -D 4 --report_gbits --output bandwidth"
    server = subprocess.Popen(lab.command("ssh", target, f"timeout 60 {tool}"), stdout=subprocess.DEVNULL)
    client = f"timeout 60 {tool} {ip(target.partition('@')[2])}"
    done = lab.run("ssh", source, f"for try in $(seq 20); do sleep 1; {client} && break; done")
    server.wait(70)
    return float(done.stdout.split()[-1]) * 1000


def ours(lab, hosts):
    only = ("--only", "rdma.bandwidth", "--env", "NCCL_IB_HCA==rxe0", "--backend", "nccl")
    flows = lab.check(*hosts, "--python", guests.PYTHON, *only)["measurements"]["rdma_flows"]
    return [flow["bytes_per_second"] * 8 / 1e6 for flow in flows if flow["source"] != flow["target"]]


def soft_roce():
    print("| Link | preflight | ib_write_bw | Ratio |\n|---|---|---|---|")
    with Lab(1, NodeSpec(guests.RAILS)) as lab:
        hosts = guests.boot(lab, "n2", "n3")
        mine, theirs = [], []
        for run in range(RUNS):
            mine += ours(lab, hosts)
            theirs.append(ib_write_bw(lab, *hosts[:: (-1) ** run]))
        cells = (f"{statistics.median(each):.1f} Mb/s ({min(each):.0f} to {max(each):.0f})" for each in (mine, theirs))
        ratio = statistics.median(mine) / statistics.median(theirs)
        print(f"| Soft-RoCE | {' | '.join(cells)} | {ratio:.2f} |", flush=True)


def simulated(*names):
    print("| Fault | Topology | Blamed rightly and once | Time |\n|---|---|---|---|")
    for seed, fault in enumerate(faults.FAULTS):
        known = ("ports", "nodes")[seed % 2]
        if fault in (names or faults.FAULTS):
            fabric = SimulatedFabric(1024, 32, pod=8, known=known, oversubscribed=2, seed=seed)
            expected, started = faults.plant(fabric, fault, random.Random(seed)), time.perf_counter()
            right = "yes" if fabric.run() == expected else f"NO: {[each.summary for each in fabric.findings]}"
            print(f"| {fault} | by {known} | {right} | {time.perf_counter() - started:.0f} s |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] != ["simulated"]:
        if reason := missing():
            sys.exit(reason)
        soft_roce()
    if sys.argv[1:2] != ["soft-roce"]:
        simulated(*sys.argv[2:])
