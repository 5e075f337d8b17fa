"""`preflight explain` on logs of 500 MB, beside a bare Python loop over their lines. Name logs to run only those."""

import itertools
import json
import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOG_BYTES = 500_000_000
REPEATS = 3
MAX_RATIO = 4
MAX_MEGABYTES = 100

BARE_LOOP = "import sys\nfor line in open(sys.argv[1], errors='replace'): pass"
LAST_LINE = "\n[rank5]: RuntimeError: CUDA error: uncorrectable ECC error encountered\n"


def training(chance):
    """Progress, NCCL's trace of each collective, and a warning that repeats."""
    for step in itertools.count():
        process = f"gpu{step % 64:02}:{4000 + step % 8}:{5000 + step % 8} [{step % 8}]"
        yield f"[rank{step % 512}]: step {step} | loss {chance.random():.4f} | val_error {chance.random():.3f}\n"
        buffers = f"sendbuff {chance.getrandbits(47):#x} recvbuff {chance.getrandbits(47):#x}"
        yield f"{process} NCCL INFO AllReduce: opCount {step:x} {buffers} count {step % 9999} [nranks=512]\n"
        yield f"{process} transport/net_ib.cc:100 NCCL WARN NET/IB : Got async event : port error\n"


def progress_bar(chance):
    """One line."""
    for step in itertools.count():
        yield f"\rEpoch 0: {step % 100:3}%|#####     | {step}/9999999 [1:02<3:04, error={chance.random():.3f}]"


def prose(chance):
    """No two lines alike, as when a job prints its samples."""
    words = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 9))) for _ in range(5000)]
    frequencies = list(itertools.accumulate(1 / place for place in range(1, len(words) + 1)))
    while True:
        yield " ".join(chance.choices(words, cum_weights=frequencies, k=20)) + "\n"


def write(path, pieces):
    """Repeats 50 MB, which is more than explain remembers."""
    with path.open("w+") as file:
        while file.tell() < LOG_BYTES // 10:
            file.writelines(itertools.islice(pieces, 1000))
        size = file.tell()
        for _ in range(9):
            os.sendfile(file.fileno(), file.fileno(), 0, size)
        file.write(LAST_LINE)


def measure(*arguments):
    """Seconds, peak megabytes and output of a fresh interpreter."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, output


def compare(name, path):
    ours, bare, peak = [], [], 0
    for _ in range(REPEATS):
        seconds, megabytes, output = measure("-m", "preflight", "explain", "--format", "json", path)
        assert json.loads(output)["cause"] == "gpu-ecc", output
        ours.append(seconds)
        peak = max(peak, megabytes)
        bare.append(measure("-c", BARE_LOOP, path)[0])
    mine, theirs = statistics.median(ours), statistics.median(bare)
    verdict = "met" if mine / theirs <= MAX_RATIO and peak <= MAX_MEGABYTES else "MISSED"
    print(f"| {name} | {mine:.2f} s | {theirs:.2f} s | {mine / theirs:.1f} | {peak:.0f} MB | {verdict} |", flush=True)


LOGS = {each.__name__: each for each in (training, progress_bar, prose)}

if __name__ == "__main__":
    print(f"| Log | explain | Bare loop | Ratio | Memory | At most {MAX_RATIO} and {MAX_MEGABYTES} MB |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or LOGS:
            write(Path(folder, "job.log"), LOGS[name](random.Random(0)))
            compare(name, Path(folder, "job.log"))
