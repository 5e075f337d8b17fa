import re
import subprocess

import pytest
from typer.testing import CliRunner

from preflight.cli.commands import app_with
from tests.facts import Scene
from tests.lab.cluster import PREFLIGHT


def preflight(*arguments, cwd=None):
    return subprocess.run([PREFLIGHT, *arguments], capture_output=True, text=True, timeout=30, cwd=cwd)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["n[1-999999999]"], "more than 65536 hosts"),
        ([""], "empty"),
        (["--only", "gpu.rank"], "did you mean gpu.ranks?"),
        (["--env", "NCCL_DEBUG"], "NAME=VALUE"),
        (["--hostfile", "missing"], "cannot read missing"),
        (["--output", "report.xml"], "should end in .json"),
        (["--good-hosts", "no/such/folder"], "cannot write"),
        (["--need", "2"], "more than the 1 hosts"),
        (["--timeout", "nan"], "above 0"),
        (["--via", "'open"], "closing quotation"),
        (["--backend", "mpi"], "--backend"),
        (["--nproc-per-node", "0"], "--nproc-per-node"),
        (["--no-such-flag"], "--no-such-flag"),
    ],
)
@pytest.mark.slow
def test_wrong_usage_is_one_line_and_exit_2(arguments, said, tmp_path):
    # Should a guard fail, this reaches no host.
    done = preflight("check", "--via", "false", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done
    assert said in done.stderr


def test_checks_lists_and_explains():
    assert "net.ifname" in preflight("checks").stdout
    assert "Blames: job." in preflight("checks", "net.ifname").stdout


def test_show_exits_as_the_check_did_and_writes_lists(tmp_path):
    (tmp_path / "r.json").write_text(Scene(2, gpus=8).report().to_json())
    done = preflight("show", "r.json", "--bad-hosts", "bad", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "bad").read_text()) == (1, "n1\nn2\n")
    assert "cannot write /dev/full" in preflight("show", "r.json", "--bad-hosts", "/dev/full", cwd=tmp_path).stderr


def test_every_help_has_an_example():
    commands = re.findall(r"^  (\w+)  ", preflight("--help").stdout.partition("Commands:")[2], re.MULTILINE)
    assert {"check", "run", "show", "learn", "checks", "history", "diff"} <= set(commands)
    for words in ([], *([command] for command in commands)):
        assert "Example: preflight" in CliRunner().invoke(app_with(), [*words, "--help"]).output, words


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("lea", "learn"),
        ("check --nproc-", "--nproc-per-node"),
        ("check --profile h100-8x-i", "h100-8x-ib"),
        ("run --dry", "--dry-run"),
        ("checks gpu.rem", "gpu.remap"),
        ("check --skip smoke,gpu.rem", "smoke,gpu.remap"),
    ],
)
@pytest.mark.slow
def test_shell_completion(typed, offered):
    env = {
        "_PREFLIGHT_COMPLETE": "complete_bash",
        "COMP_WORDS": f"preflight {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert subprocess.run([PREFLIGHT], env=env, capture_output=True, text=True, timeout=30).stdout.split() == [offered]


def test_explain_refuses_a_format_that_it_cannot_write():
    done = preflight("explain", "/dev/null", "--format", "html")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done


def test_help_is_also_a_word():
    assert preflight("help", "diff").stdout.startswith("Usage: preflight diff ")
