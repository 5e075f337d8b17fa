"""Large clusters: 200 lab nodes over real SSH, and up to 16,384 with simulated agents."""

import gc
import json
import resource
import subprocess
import sys
import time

from preflight.cli.app import _COLLECTOR_THRESHOLDS
from preflight.render import text
from tests.coordinator.large_cluster import PLANTED, LargeCluster, problems
from tests.lab.cluster import PREFLIGHT, Lab, missing

# The peak memory of one command, which getrusage gives only to its parent.
PEAK = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"


def over_ssh(nodes, *flags):
    with Lab(nodes) as lab:
        lab.close_ephemeral_ports("n7")
        check = ["prlimit", "--nofile=1024", PREFLIGHT, "check", f"n[1-{nodes}]", "--smoke", "off", "-o", "r.json"]
        lab.run(*check, "--only", "node", timeout=900)  # fills the nodes' caches
        for more in ([], *flags):
            started = time.perf_counter()
            peak = int(lab.run(sys.executable, "-c", PEAK, *check, *more, timeout=900).stdout.split()[-1])
            seconds = time.perf_counter() - started
            report = json.loads((lab.folder / "r.json").read_text())
            assert (report["bad_hosts"], len(report["good_hosts"])) == (["n7"], nodes - 1), report["bad_hosts"]
            yield seconds, peak / 1000


def real():
    ((small, memory),) = over_ssh(20)
    print(f"| 20 nodes over SSH | {small:.1f} s | 1 | {memory:.0f} MB |", flush=True)
    for how, (seconds, memory) in zip(("", " through one jump host"), over_ssh(200, ["--jump", "n1"]), strict=True):
        print(f"| 200 nodes{how} | {seconds:.1f} s | {seconds / small:.1f} | {memory:.0f} MB |", flush=True)


def check_simulated(count):
    """CPU time, since the waits are jumped over. The simulated agents' own work is in it, and so is their memory."""
    gc.set_threshold(*_COLLECTOR_THRESHOLDS)  # as the command does
    cluster, started = LargeCluster(count), time.process_time()
    report = cluster.check()
    printed, saved = text.render(report).plain, report.to_json()
    seconds, memory = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    assert problems(report) == PLANTED, printed
    print(seconds, memory, len(saved) / 1e6)


def simulated():
    first = None
    for count in (4096, 16384):
        command = [sys.executable, "-c", f"from benchmarks.scale import check_simulated; check_simulated({count})"]
        seconds, memory, saved = map(float, subprocess.check_output(command).split())
        first, work = first or seconds, f"{count:,} simulated nodes, and {saved:.0f} MB of JSON"
        print(f"| {work} | {seconds:.1f} s | {seconds / first:.1f} | {memory:.0f} MB |", flush=True)


if __name__ == "__main__":
    if reason := missing():
        sys.exit(reason)
    print("| Work | Time | Against the smaller | The coordinator's peak memory |\n|---|---|---|---|")
    for name in sys.argv[1:] or ("real", "simulated"):
        {"real": real, "simulated": simulated}[name]()
