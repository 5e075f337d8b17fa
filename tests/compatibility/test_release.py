"""What commit f138abf wrote still opens, and what it offered is still there.

record.py wrote the folder of that name; only every-key.toml and its site check are written by hand. These tests use
the command and the Python API alone. If one fails, a promise is broken: don't record the files again.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

import preflight as api
from tests.cli.test_usage import preflight
from tests.gate.nodes import HEALTHY, gate, gpu_node
from tests.printed import problems
from tests.test_manual import ROOT, is_within

RELEASE = Path(__file__).parent / "f138abf"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(RELEASE, tmp_path / "stored")


def saved(name):
    return json.loads((RELEASE / name).read_text())


def as_json(folder, *arguments):
    done = preflight(*arguments, "--format", "json", cwd=folder)
    assert done.stderr == ""
    return json.loads(done.stdout)


def failures(report):
    failed = (finding for finding in report["findings"] if finding["status"] == "fail")
    return {(finding["check"], *finding["hosts"]) for finding in failed}


def test_every_flag_check_cause_field_metric_exit_code_and_python_name_is_still_there(lab, stored):
    program = "import pathlib, sys; from tests.compatibility.surface import observe; "
    program += "print(*observe(*map(pathlib.Path, sys.argv[1:])), sep='\\n')"
    done = lab(0).run("python", "-c", program, stored, ROOT, env={"PYTHONPATH": ROOT})
    assert done.returncode == 0, done.stderr
    assert sorted(set((RELEASE / "surface.txt").read_text().splitlines()) - set(done.stdout.splitlines())) == []


@pytest.mark.parametrize("name", ["report.json", "cut-link.json"])
def test_a_report_opens_whole_in_every_format(name, stored):
    assert is_within(saved(name), json.loads(api.load_report(stored / name).to_json()))
    done = preflight("show", name, "-o", "r.json", "-o", "r.html", "-o", "r.prom", "--bad-hosts", "bad", cwd=stored)
    assert (done.returncode, done.stderr) == (1, "")
    assert is_within(saved(name), json.loads((stored / "r.json").read_text()))
    assert (stored / "bad").read_text().split() == saved(name)["bad_hosts"]
    for text in (done.stdout, (stored / "r.html").read_text(), (stored / "r.prom").read_text()):
        assert all(check in text for check, *_ in failures(saved(name)))


def test_a_profile_with_every_key_opens_whole_and_the_facts_are_judged_as_they_were(stored):
    judged = as_json(stored, "show", "report.json", "--profile", "every-key.toml")
    assert is_within(saved("report.json")["job"]["profile"], judged["job"]["profile"])
    assert failures(judged) == failures(saved("report.json"))


def test_a_learnt_profile_opens_whole(stored):
    judged = as_json(stored, "show", "cut-link.json", "--profile", "learnt.toml")
    expected = judged["job"]["profile"]["rules"]["expect"]
    assert expected == msgspec.toml.decode((stored / "learnt.toml").read_text())["expect"] != {}
    assert failures(judged) == {("gpu.remap", "n4"), ("net.route", "n1", "n2")}


def test_two_reports_are_compared(stored):
    found = as_json(stored, "diff", "report.json", "cut-link.json")
    assert found["removed_hosts"] == ["n5"]
    assert [change["place"]["check"] for change in found["changes"] if change["kind"] == "new"] == ["net.route"]
    assert [(fact["old"], fact["new"]) for fact in found["facts"] if "550" in fact["old"]] == [
        ("550.54.15", "550.163.01")
    ]


def test_a_history_opens_whole_and_goes_on(stored):
    before = as_json(stored, "history", "--history", "history.db")
    assert is_within(saved("history.json"), before)
    assert "n4  went bad 2 times: gpu.remap" in preflight("history", "--history", "history.db", cwd=stored).stdout

    again = preflight("show", "cut-link.json", "--quiet", "--history", "history.db", cwd=stored)
    assert (again.returncode, again.stdout, again.stderr) == (1, "", "")  # its faults are known, so they are no news
    after = as_json(stored, "history", "--history", "history.db")
    assert (after["runs"][:-1], len(after["faults"])) == (before["runs"], len(before["faults"]))


def test_a_history_from_before_that_commit_opens_whole_and_goes_on(stored):
    shutil.copy(RELEASE.parent / "history-1.db", stored)
    past = as_json(stored, "history", "--history", "history-1.db")
    assert is_within(saved("history-1.json"), past)
    news = preflight("show", "cut-link.json", "--quiet", "--history", "history-1.db", cwd=stored).stdout
    assert ("new on n1 <-> n2", "link", "net.route") in problems(news)
    assert as_json(stored, "history", "--history", "history-1.db")["runs"][:-1] == past["runs"]


def test_a_gate_carries_on_from_a_ledger(lab):
    cluster, ledger = lab(1, gpu_node(HEALTHY), sshd=False), saved("ledger.json")
    path = Path(shutil.copy(RELEASE / "ledger.json", cluster.folder / "nagios.json"))
    (cluster.folder / "gate.toml").write_text(f'state = "{cluster.folder}"\ntimeout = 60')
    (cluster.folder / "boot").write_text(ledger["last_reset"]["boot"])
    assert cluster.run_on("n1", "mount", "--bind", "boot", "/proc/sys/kernel/random/boot_id").returncode == 0

    code, said = gate(cluster, "nagios", "--config", "gate.toml")
    assert (code, "logged Xid 119" in said) == (2, True), said
    ledger["faults"]["gpu.remap"]["passes"] += 1
    assert is_within(ledger, json.loads(path.read_text()))

    (cluster.folder / "boot").write_text("after-a-reboot")
    assert [gate(cluster, "nagios", "--config", "gate.toml")[0] for _ in range(3)] == [1, 1, 0]
