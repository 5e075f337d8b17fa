import contextlib
import random
import re
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

from preflight.history import store as history
from preflight.job.inputs import UsageError
from preflight.render import history_text
from tests.report.scenes import MARKUP, MIDNIGHT, down, lost, markup, remap, report_at


def hour(time):
    return time and (time - MIDNIGHT) // timedelta(hours=1)


def faults(past):
    return [(each.place.check, each.place.hosts, hour(each.since), hour(each.ended)) for each in past.faults]


def recorded(path, *runs, **options):
    for number, planted in enumerate(runs):
        history.record(path, report_at(number, *planted), **options)
    return history.read(path)


def test_it_says_when_a_node_went_bad_and_who_keeps_failing(tmp_path):
    past = recorded(tmp_path / "h", [], [remap], [], [remap], [remap, lost], [down])
    shown = history_text.render_cluster(past, 20).plain
    assert "\n    since 2025-03-01 03:00 UTC, last seen 2025-03-01 03:00 UTC; check: gpu.remap" in shown
    assert re.search(r"✗ n4: GPU .*\n    2025-03-01 01:00 UTC to 2025-03-01 02:00 UTC; check: gpu.remap", shown)
    assert "n4  went bad 2 times" in shown
    assert "and 2 more" in history_text.render_cluster(past, 1).plain


def test_old_runs_go_and_a_standing_fault_keeps_its_start(tmp_path):
    past = recorded(tmp_path / "h", [down], *[[remap]] * 5, runs_kept=3)
    assert [hour(run.started) for run in past.runs] == [3, 4, 5]
    assert faults(past) == [("gpu.remap", ["n4"], 1, None)]


def test_a_slow_run_does_not_undo_a_later_one(tmp_path):
    reports = [report_at(2, remap), report_at(1), report_at(4), report_at(3, remap)]
    news = [[each.kind for each in history.record(tmp_path / "h", report)] for report in reports]
    assert news == [["new"], [], ["recovered"], []]


def test_a_clock_that_was_far_ahead_silences_nothing(tmp_path):
    history.record(tmp_path / "h", report_at(24 * 365 * 500, remap))
    assert [each.kind for each in history.record(tmp_path / "h", report_at(0))] == ["recovered"]


def test_runs_at_once_are_all_kept_and_one_has_the_news(tmp_path):
    report = report_at(0, remap)
    with ThreadPoolExecutor(12) as pool:
        news = list(pool.map(lambda _: history.record(tmp_path / "h", report), range(12)))
    assert (sum(map(len, news)), len(history.read(tmp_path / "h").runs)) == (1, 12)


# The kernel kills it as the file passes its old size: in mid-commit, with some pages already overwritten.
KILLED_WRITER = """
import pathlib, resource, signal, sys
from preflight.history import store as history
from tests.report.scenes import large
path, report = pathlib.Path(sys.argv[1]), large(300).report()
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 4096,) * 2)
history.record(path, report)
"""


def test_a_kill_in_mid_write_loses_nothing(tmp_path):
    path = tmp_path / "h"
    before, content = recorded(path, [], [remap]), path.read_bytes()
    writer = subprocess.run([sys.executable, "-Bc", KILLED_WRITER, path], cwd=Path(__file__).parents[2], timeout=120)
    assert writer.returncode == -signal.SIGXFSZ
    assert path.read_bytes()[: len(content)] != content
    assert history.read(path) == before
    assert [each.kind for each in history.record(path, report_at(2))] == ["recovered"]


def test_a_nodes_text_is_kept_as_text(tmp_path):
    past = recorded(tmp_path / "odd?name#.db", [markup])
    assert past.faults[0].fault.summaries == [f"the agent died: {MARKUP}"]
    assert "\x1b" not in history_text.render_hosts(past, 20).plain


@pytest.mark.parametrize(
    ("statement", "said"), [("PRAGMA user_version = 2", "upgrade"), ("PRAGMA application_id = 0", "another program")]
)
def test_other_databases_are_refused_and_left_alone(statement, said, tmp_path):
    path = tmp_path / "h"
    recorded(path, [])
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute(statement)
    content = path.read_bytes()
    with pytest.raises(UsageError, match=said):
        history.record(path, report_at(0))
    assert path.read_bytes() == content


def test_damage_anywhere_is_named_and_a_failed_write_changes_nothing(tmp_path):
    path, chance, report = tmp_path / "h", random.Random(1), report_at(9, lost)
    recorded(path, [], [remap], [down])
    whole, refused = path.read_bytes(), 0
    in_use = [at for at, byte in enumerate(whole) if byte]
    for _ in range(150):
        at = chance.choice(in_use)
        damaged = chance.choice([whole[:at], whole[:at] + chance.randbytes(4) + whole[at + 4 :]])
        path.write_bytes(damaged)
        with contextlib.suppress(UsageError, history.HistoryUnavailable):
            history.read(path)
        try:
            history.record(path, report)
        except (UsageError, history.HistoryUnavailable):
            refused += 1
            assert path.read_bytes() == damaged
    assert refused > 50
