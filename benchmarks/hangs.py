"""How long it takes to name a hung rank: from dumps beside torchfrtrace, in the lab, and among thousands of ranks."""

import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console

from preflight.explain.live.diagnose import diagnose
from preflight.explain.live.jobs import jobs_among
from preflight.render.inspection import render
from preflight.report.inspection import add_job, inspection_of
from preflight.report.model import json_text
from tests.explain.dumps import Recorded
from tests.lab.cluster import PREFLIGHT, Lab
from tests.live import jobs, seen

REPEATS = 3
_WRITE_DUMPS = "import sys; from benchmarks.hangs import write_dumps; write_dumps(sys.argv[1])"


def write_dumps(folder):
    job = Recorded(256).steps(1999).waits("all_reduce", ranks=set(range(256)) - {77})
    for entries in job.entries.values():
        for entry in entries:  # as in a real dump, no entry shares its list with another
            entry["frames"] = list(entry["frames"])
    job.save(Path(folder))


def _measured(*command, says):
    """Seconds, and the peak megabytes of the largest process."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    output = process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    assert says in output, output[-2000:]
    return time.perf_counter() - started, usage.ru_maxrss / 1000


def dumps():
    theirs = [Path(sys.executable).with_name("torchfrtrace"), "--prefix", "trace_"]
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, because a child's peak memory starts at its parent's.
        subprocess.run([sys.executable, "-c", _WRITE_DUMPS, folder], check=True)
        turns = [
            (*_measured(PREFLIGHT, "explain", folder, says="rank 77"), *_measured(*theirs, folder, says="77"))
            for _ in range(REPEATS)
        ]
    seconds, memory, their_seconds, their_memory = map(statistics.median, zip(*turns, strict=True))
    print(f"256 dumps of 2,000 entries: {seconds:.1f} s in {memory:.0f} MB for each of its processes", end="; ")
    print(f"torchfrtrace {their_seconds:.1f} s in {their_memory:.0f} MB; {their_seconds / seconds:.1f} times as fast")


def lab():
    with Lab(4, own_pids=True) as nodes:
        jobs.Job(nodes, "plain", "asleep", 5).start_ranks(sorted([*nodes.specs] * 2))
        times = []
        for _ in range(REPEATS + 1):
            started = time.perf_counter()
            assert jobs.inspect(nodes, "n[1-4]", seconds=5)["ranks"] == [5]
            times.append(time.perf_counter() - started - 5)
    print(f"inspect, 4 nodes × 2 ranks: {statistics.median(times[1:]):.1f} s more than the sampling", end="; ")
    print(f"{times[0]:.1f} s the first time, when the agent is sent")


def simulated():
    job = seen.waiting_job(16_384, per_node=8)
    seen.fall_asleep(job.ranks[7777])
    processes = {host: [] for host in job.hosts}
    for rank in job.ranks:
        processes[rank.host].append(rank.process)
    started = time.perf_counter()
    assert len(jobs_among(processes)) == 1
    inspection = inspection_of(diagnose(job))
    add_job(inspection, job, {})
    Console(file=io.StringIO()).print(render(inspection), soft_wrap=True)
    json_text(inspection)
    assert inspection.ranks == [7777]
    print(f"16,384 simulated ranks, grouped, judged and printed: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("dumps", "lab", "simulated"):
        {"dumps": dumps, "lab": lab, "simulated": simulated}[name]()
