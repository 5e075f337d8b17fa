"""The command, and logs as they come."""

import bz2
import gzip
import json
import lzma
import random
import subprocess
import sys

import pytest
import zstandard

from preflight.explain.diagnose import explain_logs
from preflight.explain.files import read_logs
from preflight.explain.line_filter import BLOCK_BYTES
from preflight.job.inputs import UsageError
from preflight.report.model import json_text
from tests.explain.test_causes import CASES
from tests.explain.test_watchdog import wait

FAILED = b"step 1\n\xff\xfe\n[rank3]: torch.OutOfMemoryError: CUDA out of memory.\r\n"


def explain(*arguments, cwd, stdin=b""):
    command = [sys.executable, "-m", "preflight", "explain", *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=60, cwd=cwd)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.mark.parametrize(
    "content", [FAILED, gzip.compress(FAILED), gzip.compress(FAILED)[:-6]], ids=["plain", "gzip", "cut"]
)
def test_json_from_standard_input(content, tmp_path):
    code, out, _ = explain("-", "--format", "json", cwd=tmp_path, stdin=content)
    answer = json.loads(out)
    expected = {"schema": 1, "cause": "gpu-oom", "blame": "application", "confidence": "certain", "ranks": [3]}
    expected |= {"hosts": [], "checks": ["gpu.busy"], "also": []}
    assert (code, {name: answer[name] for name in expected}) == (0, expected)
    assert answer["evidence"] == [{"file": "-", "line": 3, "text": FAILED.splitlines()[2].decode()}]


def test_a_folder_of_ranks_gives_the_table(tmp_path):
    (tmp_path / "logs").mkdir()
    for rank in range(4):
        (tmp_path / f"logs/rank{rank}.log").write_text(wait(rank, 50 + rank // 3) + "\x1b]0;title\x07")
    (tmp_path / "logs/train.py").write_text("retry_on = 'CUDA out of memory'")
    code, out, _ = explain("logs", cwd=tmp_path)
    assert code == 0
    assert ["0-2", "50", "ALLREDUCE"] in [line.split() for line in out.splitlines()]
    assert "culprit: rank 3\n" in out and "logs/rank3.log:1:" in out
    assert "\x1b" not in out


def test_no_cause_exits_3_and_says_what_to_turn_on(tmp_path):
    code, out, _ = explain("-", cwd=tmp_path, stdin=b"RuntimeError: NCCL error: unhandled system error")
    assert (code, out.split()[0]) == (3, "UNKNOWN")
    assert "NCCL_DEBUG=INFO" in out


COMPRESSORS = [gzip.compress, lzma.compress, bz2.compress, zstandard.compress]


def of_file(path, content):
    path.write_bytes(content)
    return explain_logs(read_logs([path]))


@pytest.mark.parametrize("compress", COMPRESSORS, ids=["gz", "xz", "bz2", "zst"])
def test_compressed_logs_whole_appended_cut_and_damaged(compress, tmp_path):
    path, healthy = tmp_path / "log", compress(b"".join(b"step %d\n" % step for step in range(50_000)))
    assert of_file(path, healthy).cause == "none"
    appended = of_file(path, healthy + compress(FAILED))
    assert (appended.cause, appended.evidence[0].line, appended.unread) == ("gpu-oom", 50_003, [])
    cut = of_file(path, healthy + compress(FAILED)[:20])
    assert (cut.cause, [each.reason for each in cut.unread]) == ("unknown", ["it is cut short"])
    with pytest.raises(UsageError, match="damaged"):
        of_file(path, healthy[:6] + b"\xff" * 200)


def test_a_file_that_is_not_text_is_never_no_failure(tmp_path):
    (tmp_path / "job.log").write_text("step 1\n")
    (tmp_path / "job.log.lz4").write_bytes(random.Random(1).randbytes(5000))
    code, out, _ = explain(".", cwd=tmp_path)
    assert (code, out.split()[0]) == (3, "UNKNOWN")
    assert "not read: job.log.lz4: it is not text" in out


@pytest.mark.parametrize(
    ("name", "said"),
    [("gone", "No such file"), ("empty", "no logs"), ("bad.gz", "damaged"), ("core", "not text"), ("--", "--job")],
)
def test_bad_input_is_one_line_and_exit_2(name, said, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.gz").write_bytes(b"\x1f\x8b" + b"x" * 50)
    (tmp_path / "core").write_bytes(bytes(range(256)))
    code, out, err = explain(name, cwd=tmp_path)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert said in err


@pytest.mark.parametrize("filler", [b"step 12 loss 0.5\n", b"\r 5%|#  | 5/99 "], ids=["lines", "one huge line"])
def test_a_failure_is_found_across_any_block_boundary(filler):
    chance = random.Random(2)
    for _ in range(20):
        before = filler * ((2 * BLOCK_BYTES - chance.randrange(120)) // len(filler))
        log = before + b"[rank3]: CUDA out of memory " + filler * 9000
        chunks = [log[at : at + BLOCK_BYTES] for at in range(0, len(log), BLOCK_BYTES)]
        explanation = explain_logs([("log", chunks)])
        assert (explanation.ranks, explanation.evidence[0].line) == ([3], before.count(b"\n") + 1)


def test_a_failure_is_found_among_lines_that_never_repeat():
    chance = random.Random(4)
    lines = ["".join(chance.choices("ghijklm ", k=60)) + chance.choice(["", " error"]) for _ in range(9000)]
    lines[7000] = "[rank3]: CUDA out of memory"
    explanation = explain_logs([("log", (f"{line}\n".encode() for line in lines))])
    assert (explanation.ranks, explanation.evidence[0].line) == ([3], 7001)


def test_spliced_and_damaged_logs_never_crash_it():
    chance = random.Random(3)
    pieces = [log[:300].encode() for _, log in CASES] + [wait(1, size=5).encode(), b"9" * 5000, chance.randbytes(99)]
    for _ in range(100):
        log = b"".join(piece[chance.randrange(20) : chance.randrange(400)] for piece in chance.sample(pieces, 8))
        explanation = explain_logs([("log", [log])])
        assert all(1 <= each.line <= log.count(b"\n") + 1 for each in explanation.evidence)
        assert json.loads(json_text(explanation))["cause"] == explanation.cause
