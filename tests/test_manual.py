"""The manual's commands, run as they are written."""

import asyncio
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import preflight
from tests.gate.nodes import gpu_node, install, sh
from tests.lab import hardware
from tests.lab.cluster import NodeSpec
from tests.lab.slurm import Slurm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "checks/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    ("page", "node", "prints"),
    [
        ("README.md", NodeSpec(), "trained on 2 ranks"),
        ("docs/before-a-job.md", NodeSpec(), "pass ['n1', 'n2']"),
        ("docs/new-nodes.md", NodeSpec(), "burn.correct pass ['n1', 'n2', 'n3']"),
        ("docs/run.md", NodeSpec(), "1 node fit to run"),
        ("docs/watch.md", NodeSpec(), "trained on 2 ranks; weights"),
        ("docs/profiles.md", NodeSpec(nvml=hardware.gpus(2)), "2 × NVIDIA H100"),
    ],
)
def test_commands(lab, page, node, prints):
    cluster = lab(4, node)
    shutil.copytree(ROOT / "examples", cluster.folder / "examples")
    runs = [cluster.run("bash", "-ec", script, timeout=600) for script in blocks(page, "sh")]
    runs += [cluster.run(sys.executable, "-c", program) for program in blocks(page, "python")]
    assert [each for each in runs if each.returncode] == []
    assert prints in "".join(each.stdout + each.stderr for each in runs)


def test_the_first_example(lab):
    cluster = lab(2, sshd=False)
    shutil.copytree(ROOT / "examples", cluster.folder / "examples")
    done = Slurm(cluster).run("sbatch", "--wait", "--output", "log", stdin=blocks("README.md", "bash")[0], timeout=600)
    log = (cluster.folder / "log").read_text()
    assert (done.returncode, "2 nodes fit to run" in log, "trained on 4 ranks" in log) == (0, True, True), log


def test_commands_in_an_allocation(lab):
    cluster = lab(3, sshd=False)
    shutil.copytree(ROOT / "examples", cluster.folder / "examples")
    done = Slurm(cluster).run("bash", "-ec", blocks("docs/slurm.md", "sh")[0], timeout=600)
    assert (done.returncode, done.stdout.count("trained on 2 ranks")) == (0, 2), done


def test_commands_that_install_slurms_hooks(lab):
    """Less the first, since pip can reach no index from a lab."""
    cluster = install(lab(1, gpu_node(), sshd=False))
    Slurm(cluster)
    shutil.copytree(ROOT / "launcher", cluster.folder / "launcher")
    commands = blocks("docs/slurm.md", "sh")[1].partition("\n")[2]
    said = sh(cluster, "n1", f"rm /etc/preflight\n{commands}/etc/preflight/health-check; /etc/preflight/prolog")
    assert [line.split()[0] for line in said.splitlines()] == ["PASS"] * 3


def test_commands_that_train_with_spares(lab):
    cluster = lab(3, gpu_node(torch={"cuda": "Socket"}), sshd=False)
    for folder in ("examples", "launcher"):
        shutil.copytree(ROOT / folder, cluster.folder / folder)
    slurm = Slurm(cluster, gpus=2)
    assert slurm.run("bash", "-ec", blocks("docs/slurm.md", "sh")[2]).returncode == 0
    cluster.wait_until(lambda: not slurm.run("squeue", "-h").stdout, seconds=400)
    logs = [path.read_text() for path in sorted(cluster.folder.glob("slurm-*.out"))]
    assert [re.findall(r"trained on (\d) ranks", log) for log in logs] == [["4"], ["2"]], logs


def test_commands_that_monitor(lab):
    """Less the last, since no systemd runs in a lab."""
    cluster = lab(2)
    shutil.copytree(ROOT / "launcher", cluster.folder / "launcher")
    home = cluster.folder / "head"
    (home / "hosts").write_text("n[1-2]")
    check, schedule = blocks("docs/monitoring.md", "sh")
    cluster.sh("mount -t tmpfs crontabs /var/spool/cron/crontabs")
    cluster.sh(f"(cd ~ && {check})\n{schedule.partition('loginctl')[0]}")
    assert 'preflight_node_good{host="n2"} 1' in (home / "preflight.prom").read_text()
    assert cluster.sh("crontab -l") == (ROOT / "launcher/cron/crontab").read_text()
    assert (home / ".config/systemd/user/preflight.timer").exists()


def test_commands_that_read_logs(lab):
    cluster = lab(0)
    (cluster.folder / "logs").mkdir()
    for name in ("slurm-4242.out", "dmesg.txt", "logs/rank3.log"):
        (cluster.folder / name).write_text("torch.OutOfMemoryError: CUDA out of memory.\n")
    done = cluster.run("bash", "-ec", f"kubectl() {{ cat dmesg.txt; }}\n{blocks('docs/explain.md', 'sh')[0]}")
    assert (done.returncode, done.stdout.count("gpu-oom")) == (0, 3), done


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_a_report_of_format_1_opens_whole():
    """Never regenerate this file: it stands for what users have stored."""
    path = ROOT / "examples/report.json"
    assert is_within(json.loads(path.read_text()), json.loads(preflight.load_report(path).to_json()))


def is_within(stored, loaded):
    if isinstance(stored, dict):
        return all(key in loaded and is_within(value, loaded[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(loaded) and all(map(is_within, stored, loaded))
    return stored == loaded


def test_the_api_works_inside_an_event_loop():
    async def notebook():
        return preflight.check(via="false")

    assert asyncio.run(notebook()).findings[0].summary.startswith("cannot log in")
