"""Starting the agent on nodes as they come."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from preflight.agent.bootstrap import MARK
from preflight.transport.slurm.step import SrunStep
from tests.lab import hardware
from tests.lab.cluster import PREFLIGHT, NodeSpec, ip

REPOSITORY = Path(__file__).parents[2]


def facts(result, host="n1"):
    assert result.code == 0, result
    return result["nodes"][host]["facts"]


@pytest.mark.parametrize("which", ["oldest", "newest"])
def test_a_bare_python_is_enough(lab, which):
    python = hardware.tool(f"python-{which}/bin/python")
    node = NodeSpec(nvml=hardware.gpus(2), sys=hardware.adapter("mlx5_0"), verbs="mlx5_0")
    no_traffic = "--skip", "rdma.link", "--skip", "rdma.bandwidth"  # the stand-in adapter has no queue pairs
    result = lab(3, node).check("n[1-3]", "--python", python, "--smoke", "off", *no_traffic)
    assert facts(result)["troubles"] == {}
    assert facts(result)["context"]["python_version"].startswith("3.8.") == (which == "oldest")
    assert result.findings("net.route", "pass")
    assert result.findings("rdma.register", "pass")


def test_banners_and_other_login_shells_do_no_harm(lab):
    cluster = lab(3, n2=NodeSpec(shell="/bin/tcsh"), n3=NodeSpec(shell="/bin/zsh"))
    for node, start_up in (("n1", ".bashrc"), ("n2", ".tcshrc"), ("n3", ".zshenv")):
        (cluster.home(node) / start_up).write_text("echo '{\"id\": 0}'; printf 'Welcome \\377'\n")
        (cluster.home(node) / "json.py").write_text("raise SystemExit(1)")
    for setup in ([], ["--setup", "echo loading"]):
        assert cluster.check("n[1-3]", "--smoke", "off", *setup)["good_hosts"] == ["n1", "n2", "n3"]


def test_setup_and_variables_reach_the_agent_as_text(lab):
    cluster = lab(1)
    (cluster.home("n1") / ".bash_profile").write_text("module() { export NCCL_ALGO=$2 NCCL_PROTO=LL; }")
    (cluster.home("n1") / ".bashrc").write_text(
        'return\n# >>> conda initialize >>>\nconda() { export UCX_TLS="$2"; }\n# <<< conda initialize <<<\n'
    )
    (cluster.folder / "job.env").write_text("export NCCL_PROTO='Simple'\n")
    awkward = "a b $(touch pwned) 'c' \"d\""
    setup = "module load Ring && conda activate rc; cat"
    result = cluster.check(
        "n1", "--only", "node", "--setup", setup, "--env-file", "job.env", "--env", f"FI_X={awkward}"
    )
    assert facts(result)["env"] == {"NCCL_ALGO": "Ring", "NCCL_PROTO": "Simple", "UCX_TLS": "rc", "FI_X": awkward}
    assert not (cluster.home("n1") / "pwned").exists()
    failed = cluster.check("n1", "--only", "node", "--setup", "no-such-module load")
    assert "no-such-module: command not found" in failed.one("node.agent", "fail")["summary"]


def test_a_setup_that_hangs_is_not_left_running(lab):
    cluster = lab(1)
    assert cluster.check("n1", "--setup", "sleep 600", "--timeout", 2).code == 3
    cluster.wait_until(lambda: not cluster.processes(), seconds=10)


def test_the_cache_is_private_reused_and_repaired(lab):
    cluster = lab(1)
    facts(cluster.check("n1", "--only", "node"))
    (cached,) = (cluster.home("n1") / ".cache/preflight").iterdir()
    inode = cached.stat().st_ino
    assert cached.stat().st_mode & 0o077 == 0
    facts(cluster.check("n1", "--only", "node"))
    assert cached.stat().st_ino == inode
    next(cached.rglob("main.*.pyc")).write_bytes(b"damaged")
    facts(cluster.check("n1", "--only", "node"))
    assert [each.stat().st_ino != inode for each in cached.parent.iterdir()] == [True]


def test_a_new_agent_removes_only_those_that_are_long_unused(lab):
    cluster = lab(1)
    cache = cluster.home("n1") / ".cache/preflight"
    cache.mkdir(mode=0o700, parents=True)
    old, recent, foreign = (cache / name for name in ("a" * 24 + "-cpython-38", "b" * 24 + "-cpython-38", "notes"))

    def age(folder, days):
        folder.mkdir(exist_ok=True)
        os.utime(folder, (time.time() - days * 86400,) * 2)

    for folder, days in ((old, 31), (recent, 29), (foreign, 99)):
        age(folder, days)
    facts(cluster.check("n1", "--only", "node"))
    (ours,) = set(cache.iterdir()) - {recent, foreign}
    assert (ours != old, recent.exists(), foreign.exists()) == (True, True, True)
    age(ours, 29)
    facts(cluster.check("n1", "--only", "node"))
    assert time.time() - ours.stat().st_mtime < 86400


@pytest.mark.parametrize("options", ["ro", "size=8k"])
def test_a_read_only_or_full_home(lab, tmp_path, options):
    home, temporary = tmp_path / "home", tmp_path / "tmp"
    home.mkdir()
    temporary.mkdir()
    node = NodeSpec(env={"HOME": home, "TMPDIR": temporary}, before_sshd=f"mount -t tmpfs -o {options} home {home}")
    facts(lab(1, node).check("n1", "--only", "node"))
    assert list(temporary.iterdir()) == []


def test_nodes_that_share_a_home_unpack_at_once(lab, tmp_path):
    result = lab(6, NodeSpec(env={"HOME": tmp_path})).check("n[1-6]", "--smoke", "off")
    assert result["verdict"] == "pass", result
    assert len(list((tmp_path / ".cache/preflight").iterdir())) == 1


@pytest.mark.parametrize("afterwards", ["echo nonsense; cat >/dev/null", "yes {}", "cat /dev/zero"])
def test_an_agent_that_answers_garbage_or_without_end(lab, afterwards):
    cluster = lab(1)
    impostor = cluster.folder / "impostor"
    impostor.write_text(f"echo {MARK}python 3.11; echo {MARK}ready; {afterwards}")
    result = cluster.check("n1", "--python", f"sh {impostor}", "--smoke", "off")
    assert "make no sense" in result.one("node.agent", "fail")["summary"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(lab, tmp_path, source):
    def run(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, REPOSITORY)
        package = next(tmp_path.glob("*.whl"))
    else:
        package = f"git+{REPOSITORY.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", "--no-compile", package)
    cluster = lab(2)
    installed = cluster.check("n[1-2]", "--python", sys.executable, program=tmp_path / "venv/bin/preflight")
    assert (installed["verdict"], installed["smoke"]["world_size"]) == ("pass", 2), installed
    assert installed["findings"][0] == cluster.check("n[1-2]", "--only", "node", program=PREFLIGHT)["findings"][0]


def test_another_locale_and_text_that_is_not_ascii(lab):
    node = NodeSpec(env={"LC_ALL": "tr_TR.ISO-8859-9", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"})
    cluster = lab(1, node)
    (cluster.folder / "données").mkdir()
    result = cluster.check("n1", "--env", "FI_NOTE=café", "--path", cluster.folder / "données")
    assert (result["verdict"], facts(result)["env"]) == ("pass", {"FI_NOTE": "café"}), result


def test_nodes_with_ipv6_only(lab):
    cluster = lab(3)
    cluster.sh("ip address add fd00::fe/64 dev br-eth0 nodad")
    for number in (1, 2, 3):
        cluster.sh(f"ip -4 address flush dev eth0; ip address add fd00::{number}/64 dev eth0 nodad", on=f"n{number}")
    result = cluster.check(
        "fd00::1", "[fd00::2]:22", "root@fd00::3", "--host-keys", "off", "--env", "GLOO_SOCKET_IFNAME=eth0"
    )
    assert (result["verdict"], result["good_hosts"]) == ("pass", ["fd00::1", "[fd00::2]:22", "root@fd00::3"]), result


def test_two_names_for_one_machine(lab):
    cluster = lab(2, NodeSpec(nvml=hardware.gpus(1)))
    result = cluster.check("n1", "n2", ip("n1"), "--smoke", "off")
    assert result.one("node.agent", "warn")["summary"] == "is the same machine as n1"
    assert (result.failures, result["good_hosts"]) == ([("gpu.ranks", "job", [ip("n1")])], ["n1", "n2"]), result


def test_checks_at_the_same_time_do_not_disturb_each_other(lab):
    cluster = lab(2)
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: cluster.run(PREFLIGHT, "check", "n[1-2]"), range(3)))
    assert [each.stdout.split()[0] for each in runs] == ["PASS"] * 3, runs


def test_a_task_that_srun_killed_is_not_blamed_for_never_starting():
    step = SrunStep(["n1", "n2", "n3"], lambda: None)
    for line in ("srun: error: n3: task 2: Exited with exit code 1", "srun: error: n[1-2]: tasks 0-1: Killed"):
        step._note(line)
    assert step.never_started == ["n3"]
