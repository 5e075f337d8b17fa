"""Is the job's script or module there? The real interpreter is the judge."""

import asyncio
import os
import subprocess
import sys

import pytest

from preflight.agent import program
from preflight.agent.records.node import FindProgram, ProgramState
from preflight.job.describe import describe
from preflight.job.options import Options
from preflight.job.understood import Program, Understood
from tests.facts import Scene
from tests.lab.cluster import PREFLIGHT
from tests.printed import problems

LEAVES_A_TRACE = "open('ran', 'w')\n"
FILES = {
    **dict.fromkeys(("top.py", "a/__init__.py", "a/b.py", "app/__init__.py", "app/__main__.py"), LEAVES_A_TRACE),
    **dict.fromkeys(("space/inner/c.py", "lib/extra.py", "more/d.py", "json.py"), LEAVES_A_TRACE),
    "wide/__init__.py": "__path__.append('more')",
}


@pytest.mark.parametrize(
    ("typed", "outcome"),
    [
        *((typed, "found") for typed in ("top.py", "app", "-m top", "-m a.b", "-m app", "-m space.inner.c")),
        *((typed, "found") for typed in ("-m extra", "-m pygments.token")),
        *((typed, "missing") for typed in ("tpo.py", "-m tpo", "-m a.c", "-m top.py", "-m space.outer.c", "-m tcp")),
        *((typed, "no main") for typed in ("a", "-m a", "-m space")),
        ("-m wide.d", "hidden"),
    ],
)
def test_it_is_found_where_python_finds_it_and_nothing_is_run(typed, outcome, tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", "lib")
    state = asyncio.run(program.find(FindProgram(typed.split()[-1], "-m" in typed, str(tmp_path))))
    assert (state.outcome, (tmp_path / "ran").exists()) == (outcome, False)
    done = subprocess.run([sys.executable, *typed.split()], cwd=tmp_path, capture_output=True)
    assert (done.returncode == 0) == (outcome in ("found", "hidden"))


def test_a_missing_folder_matters_only_to_what_is_looked_for_in_it(tmp_path):
    def outcome(name, is_module=False):
        return asyncio.run(program.find(FindProgram(name, is_module, str(tmp_path / "gone")))).outcome

    assert (outcome("train.py"), outcome(__file__), outcome("json.tool", True)) == ("no folder", "found", "found")


def test_the_job_is_blamed_wherever_it_is_missing():
    scene = Scene(3, launch=Understood(program=Program("train.py", folder="/code")))
    for facts in scene.nodes.values():
        facts.program = ProgramState("missing", "No such file or directory")
    assert scene.problems() == ["launch.program fail job n1,n2,n3"]
    assert scene.said("launch.program").summary == "cannot open train.py, from /code: No such file or directory"
    scene.last.program = ProgramState("found")
    assert scene.problems() == ["launch.program fail job n1,n2"]
    assert "other nodes have it" in scene.said("launch.program").fix
    scene.last.program = None
    assert "launch.program unknown n3" in scene.problems()


@pytest.mark.parametrize(
    "launch",
    [
        None,
        Understood(),
        Understood(program=Program("train.py")),
        Understood(program=Program("train", True, "/code"), python_guessed=True),
        Understood(program=Program("/code/train.py", folder="/code"), in_container=True),
    ],
)
def test_what_is_not_known_is_not_guessed(launch):
    scene = Scene(launch=launch)
    scene.last.program = ProgramState("missing", "No such file or directory")
    assert scene.said("launch.program").status == "skip"


def test_a_login_gets_the_paths_that_the_launcher_passes_on(tmp_path):
    (tmp_path / "hosts").write_text("a slots=1\nb slots=1")
    env = {"PATH": os.defpath, "PYTHONPATH": "/code", "TMPDIR": "/here/only"}
    plan = describe(Options(), ["deepspeed", "--hostfile", str(tmp_path / "hosts"), "train.py"], env)
    assert (plan.access.env.get("PYTHONPATH"), plan.access.env.get("TMPDIR")) == ("/code", None)
    assert describe(Options(hosts=["a"]), [], env).access.env == {}


def test_a_module_that_one_real_node_lacks_stops_the_job(lab):
    cluster = lab(2)
    assert cluster.run_on("n1", "touch", "/dev/shm/mine.py").returncode == 0
    (cluster.folder / "preflight.toml").write_text('only = "launch"\nenv.PYTHONPATH = "/dev/shm"')
    done = cluster.run(PREFLIGHT, "run", "n[1-2]", "--", "python", "-m", "mine")
    assert (done.returncode, ("n2", "job", "launch.program") in problems(done.stderr)) == (125, True), done
    assert "bin/python finds no module mine" in done.stderr
