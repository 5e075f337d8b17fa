"""One look for every command's text: words first, then the blame and the id, then the fix."""

import pytest
from msgspec import structs

from preflight.explain.causes import ADVICE
from preflight.explain.diagnose import explain_lines
from preflight.explain.live.diagnose import JobCondition
from preflight.explain.model import Cause
from preflight.job.launchers.model import Launch
from preflight.job.placeholders import untie
from preflight.job.understood import Understood
from preflight.render import explanation, html, inspection, paths, text
from preflight.report.inspection import inspection_of
from preflight.version import VERSION
from tests.facts import Scene
from tests.report.scenes import remap, report_at


def test_check_explain_and_inspect_look_alike():
    stuck = JobCondition("stuck", "rank 1 on n2 is asleep", "stalled-rank", ranks=[1], hosts=["n2"])
    for shown, verdict, title, blame in (
        (text.render(report_at(0, remap)), "FAIL", "n4: GPU", "node; check: gpu.remap"),
        (
            explanation.render(explain_lines(["[rank3]: torch.OutOfMemoryError: CUDA out of memory."])),
            "FAIL",
            "",
            "application; cause: gpu-oom",
        ),
        (inspection.render(inspection_of(stuck)), "STUCK", "the trouble is with rank 1 on n2", "cause: stalled-rank"),
    ):
        first, problem = shown.plain.split("\n\n")[:2]
        top, *rest = problem.splitlines()
        assert first.startswith(f"{verdict}  ") and top.startswith(f"✗ {title}")
        assert all(line.startswith("    ") for line in rest)
        assert rest[-2].startswith("    blame: ") and rest[-2].endswith(blame) and rest[-1].startswith("    fix: ")


def test_every_cause_can_be_said_in_words():
    assert [cause for cause in Cause.__args__ if not ADVICE[cause].summary] == []


@pytest.mark.parametrize(
    ("path", "here", "on_a_node"),
    [
        ("{home}/work/logs/a", "logs/a", "~/work/logs/a"),
        ("{home}/work/~a", "./~a", "~/work/~a"),
        ("{home}/workshop/a", "~/workshop/a", "~/workshop/a"),
        ("{home}2/a", "{home}2/a", "{home}2/a"),
        ("/srv{home}/a", "/srv{home}/a", "/srv{home}/a"),
    ],
)
def test_paths_are_shortened_by_whole_folders(path, here, on_a_node, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path))
    path, here, on_a_node = (each.format(home=tmp_path) for each in (path, here, on_a_node))
    assert (paths.from_here(path), paths.from_home(path)) == (here, on_a_node)


def test_the_root_is_no_home_and_no_working_folder(monkeypatch):
    monkeypatch.chdir("/")
    monkeypatch.setenv("HOME", "/")
    assert paths.from_here("/var/log/job") == "/var/log/job"


def test_spares_are_not_counted_as_the_jobs_nodes():
    launch = Launch()
    untie(launch, ["n1"], [])
    fixed, movable = (
        text.render(Scene(3, need=2, nproc_per_node=4, launch=understood).report()).plain
        for understood in (Understood(), Understood(assumed=launch.assumed))
    )
    assert " 3 nodes, 12 ranks " in fixed and " 2 of the 3 nodes, 8 ranks " in movable


def test_a_guessed_python_is_named_once():
    scene = Scene()
    python = scene.last.context.python
    guessed = Understood(python_guessed=True, assumed=[f"the job's Python is {python}"])
    assert text.render(Scene(launch=guessed).report()).plain.count(python) == 1


def test_the_version_that_judged_is_in_the_page_and_the_verbose_text():
    report = structs.replace(Scene().report(), version="0.1.7")
    for shown in (html.render(report), text.render(report, verbose=True).plain):
        assert "preflight 0.1.7" in shown and f"preflight {VERSION}" not in shown


def test_a_pass_without_proof_does_not_say_that_no_node_is_fit():
    report = structs.replace(Scene(2).report(), good_hosts=[])
    assert text.render(report).plain.startswith("PASS  no problem found on 2 nodes")
