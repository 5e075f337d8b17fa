"""What `run --watch` costs a job, and how soon a failed one is started again."""

import json
import re
import statistics
import sys
import time

from tests.lab.cluster import PREFLIGHT, Lab, missing
from tests.watch.night import Night, cut_off, kill

CHECK = (PREFLIGHT, "check", "--need", 2)
# A loop that keeps its core busy, and prints at every step.
STEPS = """
import json, time, torch, torch.distributed as dist
torch.set_num_threads(1)
dist.init_process_group("gloo")
matrix, times = torch.randn(600, 600), []
for step in range(1000):
    started = time.perf_counter()
    dist.all_reduce((matrix @ matrix)[0])
    print(f"step {step}: loss 0.1", flush=True)
    times.append(time.perf_counter() - started)
json.dump(times[100:], open("times.json", "w"))
dist.destroy_process_group()
"""


def step_time():
    """Many short turns, since this machine's own speed wanders by more than the limit."""
    with Lab(0) as lab:
        (lab.folder / "job.py").write_text(STEPS)
        job = ("env", "RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=localhost", "MASTER_PORT=29500", "python", "job.py")

        def mean_step(*before):
            done = lab.run("sh", "-c", '"$@" >log', "sh", *before, *job)
            assert done.returncode == 0, done
            return statistics.mean(json.loads((lab.folder / "times.json").read_text()))

        watch = (PREFLIGHT, "run", "--only", "node", "--watch", "--")
        turns = [(mean_step(*watch), mean_step()) for _ in range(10)]
    watched, bare = (statistics.median(times) for times in zip(*turns, strict=True))
    ratios = sorted(ours / theirs for ours, theirs in turns)
    title = f"A step, watched; bare (turns from {ratios[0]:.3f} to {ratios[-1]:.3f})"
    row(title, f"{watched * 1e3:.2f} ms", f"{bare * 1e3:.2f} ms", statistics.median(ratios), 1.01)


def kill_the_rank(lab, node):
    lab.sh(
        f"for pid in $(ip netns pids {node}); do ! grep -qs ^LOCAL_RANK= -z /proc/$pid/environ || kill -9 $pid; done"
    )


def restart(way, misfortune):
    """From the launcher's exit, or from the confirmed stall, to the next launch."""
    with Lab(3, own_pids=True) as lab:
        night = Night(lab, way)
        check = (lambda: night.slurm.run("salloc", "-N3", *CHECK)) if night.slurm else lambda: lab.run(*CHECK, "n[1-3]")
        check()  # fills the caches
        started = time.perf_counter()
        healthy = check()
        healthy_seconds = time.perf_counter() - started
        assert healthy.returncode == 0, healthy
        night.start("examples/resume.py", "--steps", 1000)
        night.wait_for("step 10:")
        of_the_job = lab.sh("grep -lsz ^PREFLIGHT_ATTEMPT= /proc/[0-9]*/environ || true").split()
        launcher = min(int(path.split("/")[2]) for path in of_the_job)
        misfortune(lab, "n2")
        ended = f"until [ ! -e /proc/{launcher} ] || grep -q 'no progress' log; do sleep 0.02; done; date +%s.%N"
        times = lab.sh(f"{ended}; until grep -qE 'starting attempt|giving up' log; do sleep 0.02; done; date +%s.%N")
        assert re.search("starting attempt 2", night.log), night.log
    seen, launched = map(float, times.split())
    assert launched - seen > healthy_seconds / 2, "a restart holds a whole check, so this timed something else"
    return launched - seen, healthy_seconds


def restarts(way):
    for misfortune, title in {kill_the_rank: "a rank is killed", kill: "a node dies", cut_off: "it is cut off"}.items():
        ours, healthy = restart(way, misfortune)
        row(f"Restart, {way}, {title}; a healthy check", f"{ours:.1f} s", f"{healthy:.1f} s", ours / healthy, 3)


def row(title, ours, baseline, ratio, limit):
    print(
        f"| {title} | {ours} | {baseline} | {ratio:.3f} | {limit}, {'met' if ratio <= limit else 'MISSED'} |",
        flush=True,
    )


BENCHMARKS = {"step": step_time, "ssh": lambda: restarts("ssh"), "slurm": lambda: restarts("slurm")}

if __name__ == "__main__":
    if reason := missing():
        sys.exit(reason)
    print("| Work; baseline | preflight | Baseline | Ratio | At most |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
