"""Outputs spare other files, and no state of standard output or odd byte gives a traceback."""

import json
import os
import subprocess

import pytest

from preflight.cli.output import OutputOptions
from preflight.history import store as history
from preflight.job.inputs import UsageError
from tests.cli.test_usage import preflight
from tests.lab.cluster import PREFLIGHT
from tests.report.scenes import remap, report_at

LATIN_1 = os.fsdecode(b"caf\xe9")
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory.\n"


def furnished(folder):
    (folder / "r.json").write_text(report_at(0).to_json())
    (folder / "site.toml").write_text("[expect]\necc = true\n")
    (folder / "job.log").write_text(OUT_OF_MEMORY)
    history.record(folder / "h", report_at(0))
    return folder


@pytest.mark.parametrize(
    "options",
    [
        "--output r.json",
        "--bad-hosts soft",
        "--bad-hosts hard",
        "--profile site.toml --good-hosts site.toml",
        "--bad-hosts h",
        "--output history.json",
        "--good-hosts new --bad-hosts here/new",
        "--output new.json --bad-hosts dangling",
        "--history new --bad-hosts new",
    ],
)
@pytest.mark.slow
def test_no_output_replaces_an_input_a_history_or_another_output(options, tmp_path):
    furnished(tmp_path)
    for link, target in {"soft": "r.json", "history.json": "h", "here": ".", "dangling": "new.json"}.items():
        (tmp_path / link).symlink_to(target)
    os.link(tmp_path / "r.json", tmp_path / "hard")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
    done = preflight("show", "r.json", *options.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done
    assert "would replace it" in done.stderr
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("command", ["check {}", "run {} -- true"])
@pytest.mark.parametrize("option", ["--profile", "--env-file", "--ssh-config", "--identity"])
@pytest.mark.slow
def test_a_check_spares_the_files_that_its_options_name(command, option, tmp_path):
    (tmp_path / "input").write_text('extends="pcie-ethernet"')
    done = preflight(*command.format(f"--via false {option} input --bad-hosts input").split(), cwd=tmp_path)
    assert (done.returncode, "would replace it" in done.stderr) == (2, True), done
    assert (tmp_path / "input").read_text() == 'extends="pcie-ethernet"'


@pytest.mark.parametrize("words", ["check --hostfile hosts {}", "run {} -- deepspeed --hostfile hosts x.py"])
def test_a_check_that_finds_no_good_host_leaves_the_host_file(words, tmp_path, monkeypatch):
    (tmp_path / "hosts").write_text("n1 slots=1")
    (tmp_path / "deepspeed").symlink_to("/bin/true")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    done = preflight(*words.format("--via false --good-hosts hosts").split(), cwd=tmp_path)
    assert ("is left as it was" in done.stderr, (tmp_path / "hosts").read_text()) == (True, "n1 slots=1"), done


def test_outputs_may_share_a_stream_and_be_written_again(tmp_path):
    options = "-q --good-hosts /dev/stdout --bad-hosts /dev/stdout -o job.json -o job.json"
    (furnished(tmp_path) / "job.json").write_text("old")
    done = preflight("show", "r.json", *options.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout.split()) == (0, ["n1", "n2", "n3", "n4"]), done


def test_only_a_list_that_is_not_empty_replaces_the_host_file(tmp_path, capsys):
    hosts = tmp_path / "hosts.json"
    hosts.write_text("n[1-4]")
    for options in (OutputOptions(output=[hosts]), OutputOptions(history_file=hosts)):
        with pytest.raises(UsageError, match="is an input"):
            options.protect([], hosts)

    options = OutputOptions(bad_hosts=hosts)
    options.protect([None, "a-shipped-profile"], hosts)
    assert (options.deliver(report_at(0)), hosts.read_text()) == (3, "n[1-4]")
    assert "is left as it was" in capsys.readouterr().err
    assert (options.deliver(report_at(0, remap)), hosts.read_text()) == (1, "n4\n")


def test_drafts_that_killed_runs_left_are_cleared(tmp_path):
    abandoned, being_written, anothers = ".r[1].json.0123abcd.tmp", ".r[1].json.4567abcd.tmp", ".r[1].json.mine.tmp"
    for name in (abandoned, being_written, anothers):
        (tmp_path / name).touch()
    for name in (abandoned, anothers):
        os.utime(tmp_path / name, (0, 0))
    OutputOptions(output=[tmp_path / "r[1].json"]).deliver(report_at(0))
    assert {path.name for path in tmp_path.iterdir()} == {"r[1].json", being_written, anothers}


@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "checks",
        "show r.json",
        "history --history h --format json",
        "diff r.json r.json",
        "explain job.log",
        "learn --only host.disk",
    ],
)
def test_standard_output_on_a_full_disk_or_a_closed_pipe(lab, command):
    cluster = lab(0)
    furnished(cluster.folder)
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open("/dev/full", "w") as full, open(write_end, "w") as pipe:
        words = cluster.command(PREFLIGHT, *command.split())
        ends = [
            subprocess.run(words, stdout=out, stderr=subprocess.PIPE, text=True, timeout=60) for out in (full, pipe)
        ]
    assert [(done.returncode, done.stderr) for done in ends] == [
        (3, "preflight: cannot write standard output: No space left on device\n"),
        (0, ""),
    ]


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("show r.json >&- 2>&-", 0),
        ("show missing.json 2>/dev/full", 2),
        ("gate nagios --no-such-flag >/dev/full", 3),
        ("gate slurm-prolog --dry-run --only host.disk --config gate.toml >/dev/full", 0),
        ("run --only host.disk -- sh -c 'exit 7' 2>/dev/full", 7),
    ],
)
def test_streams_that_fail_change_no_verdict_and_cost_no_job(lab, command, code):
    cluster = lab(0)
    (furnished(cluster.folder) / "gate.toml").write_text(f'state = "{cluster.folder}"')
    done = cluster.run("sh", "-c", f"{PREFLIGHT} {command}")
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done


def test_names_and_arguments_that_are_not_utf_8(lab):
    cluster = lab(0)
    folder = furnished(cluster.folder)
    (folder / LATIN_1).write_text(OUT_OF_MEMORY)
    (folder / "site.toml").rename(folder / f"{LATIN_1}.toml")
    explained = cluster.run(PREFLIGHT, "explain", LATIN_1, "--format", "json")
    assert json.loads(explained.stdout)["evidence"][0]["file"] == "caf?"

    outputs = [f"--output={LATIN_1}.{extension}" for extension in ("json", "html", "prom")]
    odd = "--profile", f"{LATIN_1}.toml", "--path", LATIN_1, "--env", f"NCCL_DEBUG_FILE={LATIN_1}"
    done = cluster.check("--smoke", "off", *odd, *outputs, "--history", f"{LATIN_1}.db")
    assert (done.err, done["job"]["paths"], done["job"]["profile"]["name"]) == ("", ["caf?"], "caf?.toml"), done


@pytest.mark.parametrize("option", ["--output", "--history"])
def test_a_name_that_is_too_long(option, tmp_path):
    done = preflight("show", "r.json", option, "x" * 300 + ".json", cwd=furnished(tmp_path))
    assert (done.returncode, len(done.stderr.splitlines())) == (3, 1), done
