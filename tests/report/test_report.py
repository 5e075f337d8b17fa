import json
from pathlib import Path

import pytest

from docs import generate
from preflight.agent.records.gpu import NvmlError
from preflight.agent.records.wire import Trouble
from preflight.facts import Failure
from preflight.job.inputs import UsageError
from preflight.render import text
from preflight.report.model import load_report
from tests.facts import Scene
from tests.printed import problems


def test_the_generated_documents_are_current():
    root = Path(__file__).parents[2]
    assert (root / "checks/README.md").read_text() == generate.catalogue(), "run make catalogue"
    assert (root / "docs/report.schema.json").read_text() == generate.schema(), "run make schema"


def test_a_saved_report_opens_whole(tmp_path):
    report = Scene(3, nproc_per_node=8).report()
    (tmp_path / "r.json").write_text(report.to_json())
    assert load_report(tmp_path / "r.json") == report


def test_only_a_huge_report_is_on_one_line():
    report = Scene(3).report()
    assert report.to_json().startswith('{\n "schema": 1,\n')
    report.findings[0].summary = "é" * (16 << 20)
    (line,) = report.to_json().splitlines(keepends=True)
    assert (json.loads(line)["findings"][0]["summary"], line[-1]) == (report.findings[0].summary, "\n")


@pytest.mark.parametrize(("content", "said"), [("[]", "not a preflight report"), ('{"schema": 99}', "upgrade")])
def test_what_is_no_report(tmp_path, content, said):
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(UsageError, match=said):
        load_report(tmp_path / "r.json")


def test_the_contract():
    scene = Scene(3)
    scene.last.nvml.gpus[0].errors = {"nvmlDeviceGetName": NvmlError(15, "GPU is lost")}
    report = json.loads(scene.report().to_json())
    assert (report["schema"], report["verdict"], report["smoke"]) == (1, "fail", None)
    assert (report["good_hosts"], report["bad_hosts"], report["bad_links"]) == (["n1", "n2"], ["n3"], [])
    assert [node["verdict"] for node in report["nodes"].values()] == ["pass", "pass", "fail"]
    assert [
        (each["status"], each["blame"], each["hosts"]) for each in report["findings"] if each["check"] == "gpu.lost"
    ] == [
        ("pass", None, ["n1", "n2"]),
        ("fail", "node", ["n3"]),
    ]


def test_exit_codes():
    unanswered = Scene(2)
    unanswered.last.host, unanswered.last.troubles = None, {"host": Trouble("hung", "no answer")}
    assert (unanswered.report().exit_code, unanswered.report().good_hosts) == (3, ["n1"])
    assert Scene(only=["smoke"]).report().exit_code == 3
    assert Scene().env(NCCL_TYPO="1").report().exit_code == 0
    assert Scene(strict=True).env(NCCL_TYPO="1").report().exit_code == 1


def test_a_shared_fault_is_told_once():
    shown = text.render(Scene(12, nproc_per_node=5).report()).plain
    assert shown.count("✗") == 1
    assert problems(shown) == [("n[1-12]", "job", "gpu.ranks")]


def test_a_nodes_text_cannot_drive_the_terminal():
    scene = Scene()
    scene.last.failure = Failure("died", "\x1b[2J[bold]x\x9b\r")
    assert "\\x1b[2J[bold]x\\x9b\\r" in text.render(scene.report()).plain
    assert "\\x1b[2J[bold]x\\x9b\\r" in scene.report().because


def test_a_refusal_tells_its_first_failure_in_words_and_the_others_by_id():
    scene = Scene(2, nproc_per_node=5)
    assert scene.report().because == ": 5 ranks, 4 GPUs: NCCL needs a GPU for each rank (gpu.ranks on n[1-2])"
    scene.last.nvml.gpus[0].remap_failed = True
    assert scene.report().because.endswith(" (gpu.remap on n2); gpu.ranks failed too")
    assert Scene().report().because == ""
