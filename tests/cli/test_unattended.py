"""--quiet, --history, `history` and `diff`, and the files in launcher/cron/."""

import configparser
import json
import shlex
from pathlib import Path

import pytest

from preflight.cli.output import OutputOptions
from preflight.history import store as history
from tests.cli.test_usage import preflight
from tests.lab import hardware
from tests.lab.cluster import PREFLIGHT, NodeSpec
from tests.printed import problems
from tests.report.scenes import large, need, remap, report_at

CRON = Path(__file__).parents[2] / "launcher/cron"
REMAP_PENDING = {"0.RemappedRows": "2 1 1 0"}


def prepare_home(cluster):
    """As docs/monitoring.md says."""
    home = cluster.folder / "head"
    (home / "preflight").mkdir()
    (home / "preflight/hosts").write_text("\n".join(cluster.specs))
    (home / ".local/bin").mkdir(parents=True)
    (home / ".local/bin/preflight").symlink_to(PREFLIGHT)
    return home


def test_the_crontab_line_speaks_only_of_changes_and_the_node_exporter_serves_its_metrics(lab):
    need("crontab", "prometheus-node-exporter", "curl")
    cluster = lab(2, NodeSpec(nvml=hardware.gpus(2)))
    folder = prepare_home(cluster) / "preflight"
    assert cluster.run("crontab", "-n", CRON / "crontab").returncode == 0
    (line,) = (each for each in (CRON / "crontab").read_text().splitlines() if not each.startswith("#"))

    def mail(**answers):
        cluster.set_nvml("n2", hardware.gpus(2, **answers))
        done = cluster.run("/bin/sh", "-c", line.split(maxsplit=5)[5], env={"PATH": "/usr/bin:/bin", "LANG": "C"})
        return done.stdout + done.stderr

    assert mail() == ""
    assert mail(**{"0.MemoryInfo": f"{80 << 30} 0 {80 << 30}"}) == ""  # a job has started
    assert problems(mail(**REMAP_PENDING)) == [("new on n2", "node", "gpu.remap")]
    assert mail(**REMAP_PENDING) == ""

    served = cluster.sh(f"""
        prometheus-node-exporter --web.listen-address 127.0.0.1:9100 --collector.disable-defaults \\
            --collector.textfile --collector.textfile.directory {folder} </dev/null >exporter.log 2>&1 &
        curl --silent --max-time 20 --retry 30 --retry-delay 1 --retry-connrefused http://127.0.0.1:9100/metrics
        kill $!
    """).splitlines()
    assert "node_textfile_scrape_error 0" in served
    assert 'preflight_problem{blame="node",check="gpu.remap",host="n2",status="fail"} 1' in served

    assert mail().startswith("✓ recovered on n2, was: GPU")
    past = json.loads(preflight("history", "n2", "--history", "history.db", "--format", "json", cwd=folder).stdout)
    assert [(each["verdict"], each["runs"]) for each in past["verdicts"]] == [("pass", 2), ("fail", 2), ("pass", 1)]


def test_the_systemd_units_are_valid_and_their_command_works(lab):
    need("systemd-analyze")
    cluster = lab(1, NodeSpec(nvml=hardware.gpus(1, **REMAP_PENDING)))
    home = prepare_home(cluster)
    units = CRON / "preflight.service", CRON / "preflight.timer"
    verified = cluster.run("systemd-analyze", "--user", "verify", *units, env={"XDG_RUNTIME_DIR": home})
    assert (verified.returncode, "preflight." in verified.stderr) == (0, False), verified.stderr
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(units[0].read_text().replace("%h", str(home)))
    service = unit["Service"]
    command = "env", "-C", service["WorkingDirectory"], service["Environment"], *shlex.split(service["ExecStart"])
    done = cluster.run(*command)
    assert (done.returncode, done.stderr) == (int(service["SuccessExitStatus"]), "")
    assert done.stdout.startswith("✗ new on n1: GPU")


def test_a_full_disk_is_told_and_costs_neither_the_old_files_nor_the_news(lab):
    cluster = lab(1)
    (cluster.folder / "old.json").write_text(report_at(0).to_json())
    (cluster.folder / "new.json").write_text(report_at(1, remap).to_json())
    cluster.sh("mkdir disk; mount -t tmpfs -o size=1m disk disk")
    names = ["disk/history.db", "disk/r.json", "disk/r.prom", "disk/r.html"]
    options = ["--quiet", "--history", names[0], *(f"--output={name}" for name in names[1:])]
    assert cluster.run(PREFLIGHT, "show", "old.json", *options).returncode == 0
    cluster.sh("head -c 2M /dev/zero > disk/filler || true")
    before = cluster.sh("ls -A disk; sha256sum disk/*")

    healthy, faulty = (cluster.run(PREFLIGHT, "show", report, *options) for report in ("old.json", "new.json"))
    assert (healthy.returncode, faulty.returncode) == (3, 1)
    assert faulty.stderr.splitlines() == [
        f"preflight: cannot write {names[0]}: database or disk is full",
        *(f"preflight: cannot write {name}: No space left on device" for name in names[1:]),
    ]
    assert "check: gpu.remap" in faulty.stdout
    assert cluster.sh("ls -A disk; sha256sum disk/*") == before
    cluster.sh("rm disk/filler")
    assert cluster.run(PREFLIGHT, "show", "new.json", *options).stdout.startswith("✗ new on n")


@pytest.mark.parametrize("harm", ["truncate -s 5000 h", "echo notes > h", "mount -o remount,ro ."])
def test_a_history_that_is_damaged_or_read_only_costs_neither_the_check_nor_itself(lab, harm):
    cluster = lab(0)
    history.record(cluster.folder / "h", report_at(0))
    before = cluster.sh(f"mkdir disk; mount -t tmpfs disk disk; cp h disk; cd disk; {harm}; sha256sum *")
    done = cluster.check("--only", "host.disk", "--quiet", "--history", "disk/h", "--output", "r.prom")
    assert (done.code, done["verdict"], len(done.err.splitlines())) == (3, "pass", 1), done
    assert "disk/h" in done.err
    assert "preflight_verdict" in (cluster.folder / "r.prom").read_text()
    assert cluster.sh("cd disk; sha256sum *") == before


def test_quiet_without_a_history_prints_only_trouble(capsys):
    OutputOptions(quiet=True).deliver(report_at(0))
    assert capsys.readouterr().out == ""
    OutputOptions(quiet=True).deliver(report_at(0, remap), stderr=True)
    printed = capsys.readouterr()
    assert (printed.out, "check: gpu.remap" in printed.err) == ("", True)


def test_a_run_that_checked_nothing_is_never_quiet(capsys, tmp_path):
    assert OutputOptions(quiet=True, history_file=tmp_path / "h").deliver(report_at(0, only=["smoke"])) == 3
    assert "nothing was checked" in capsys.readouterr().out


@pytest.mark.slow
def test_4096_nodes_in_every_format(capsys, tmp_path):
    scene = large(4096)
    remap(scene)
    paths = [tmp_path / f"r.{extension}" for extension in ("json", "prom", "html")]
    assert OutputOptions(output=paths, history_file=tmp_path / "h").deliver(scene.report()) == 1
    assert "good hosts: n[1-4095]" in capsys.readouterr().out
    assert all("n4096" in path.read_text() for path in paths)
    assert paths[2].stat().st_size < 2 << 20
    assert len(history.read(tmp_path / "h").verdicts) == 4096


def test_diff_exits_as_diff_does(tmp_path):
    (tmp_path / "old.json").write_text(report_at(0).to_json())
    (tmp_path / "new.json").write_text(report_at(1, remap).to_json())
    same = preflight("diff", "old.json", "old.json", cwd=tmp_path)
    assert (same.returncode, same.stdout.splitlines()[-1]) == (0, "nothing changed")
    changed = preflight("diff", "old.json", "new.json", "--format", "json", cwd=tmp_path)
    assert (changed.returncode, [each["kind"] for each in json.loads(changed.stdout)["changes"]]) == (1, ["new"])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("history --history missing", "there is no history at missing"),
        ("history --history r.json", "not a preflight history"),
        ("history n9 --history h", "no run of n9"),
        ("diff r.json h", "not UTF-8"),
        ("show r.json --history r.json", "is an input"),
        ("show r.json --history h --bad-hosts h", "would replace it"),
        ("show r.json --history no/h", "cannot write no/h"),
    ],
)
@pytest.mark.slow
def test_wrong_usage_is_one_line_and_changes_no_file(arguments, said, tmp_path):
    (tmp_path / "r.json").write_text(report_at(0).to_json())
    history.record(tmp_path / "h", report_at(0))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = preflight(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done
    assert said in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
