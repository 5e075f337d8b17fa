"""The manual's commands, run as they are written, and its links."""

import asyncio
import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import preflight
from tests.corpus import cases
from tests.gate.nodes import HEALTHY, REMAP_PENDING, gpu_node, install, sh
from tests.lab import hardware
from tests.lab.cluster import NodeSpec
from tests.lab.slurm import Slurm
from tests.live.jobs import Job
from tests.watch.night import APART, kill

ROOT = Path(__file__).parents[1]
PAGES = sorted(page for pattern in ("*.md", "checks/*.md", "examples/*.md", "docs/*.md") for page in ROOT.glob(pattern))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    ("page", "node", "prints"),
    [
        ("README.md", NodeSpec(), "trained on 2 ranks"),
        ("docs/before-a-job.md", NodeSpec(), "pass ['n1', 'n2']"),
        ("docs/new-nodes.md", NodeSpec(), "burn.correct pass ['n1', 'n2', 'n3']"),
        ("docs/run.md", NodeSpec(), "1 node fit to run"),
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
    cluster = lab(0)
    shutil.copytree(ROOT / "launcher", cluster.folder / "launcher")
    home = cluster.folder / "head"
    (schedule,) = blocks("docs/monitoring.md", "sh")
    cluster.sh("mount -t tmpfs crontabs /var/spool/cron/crontabs")
    cluster.sh(schedule.partition("loginctl")[0])
    assert cluster.sh("crontab -l") == (ROOT / "launcher/cron/crontab").read_text()
    assert (home / ".config/systemd/user/preflight.timer").exists()


def test_commands_that_read_logs(lab):
    cluster = lab(0)
    (cluster.folder / "logs").mkdir()
    for name in ("slurm-4242.out", "dmesg.txt", "logs/rank3.log"):
        (cluster.folder / name).write_text("torch.OutOfMemoryError: CUDA out of memory.\n")
    done = cluster.run("bash", "-ec", f"kubectl() {{ cat dmesg.txt; }}\n{blocks('docs/explain.md', 'sh')[0]}")
    assert (done.returncode, done.stdout.count("gpu-oom")) == (0, 3), done


# Each guide opens with commands and their output. These stage what it describes, and return what each command printed.


def printed(done):
    return done.stderr + done.stdout


def before_a_job(lab, check):
    cluster = lab(4, gpu_node(), n2=gpu_node(hardware.gpus(2, **{"1.MemoryInfo": "!15"})))
    return [printed(cluster.run("bash", "-c", check))]


def a_job_that_hangs(lab, inspect):
    cluster = lab(2, own_pids=True)
    job = Job(cluster, "ddp", "loader", 2)
    job.arguments[0] = shutil.copy(job.script, cluster.folder / "head")  # the home, so that paths are short
    job.start_ranks(["n1", "n1", "n2", "n2"])
    return [printed(cluster.run("bash", "-c", inspect))]


def a_job_that_died(lab, explain):
    cluster = lab(0)
    (case,) = (case for case in cases.load("held-out") if case.plan.name == "disk-full.srun-label")
    (cluster.folder / "slurm-4242.out").write_text("".join(case.logs.values()))
    return [printed(cluster.run("bash", "-c", explain))]


def keeping_a_job_alive(lab, run):
    cluster = lab(3, own_pids=True)
    shutil.copytree(ROOT / "examples", cluster.folder / "examples")
    log = cluster.folder / "log"
    with log.open("w") as file:
        job = subprocess.Popen(
            cluster.command(*APART, "bash", "-c", run), stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    cluster.wait_until(lambda: "step 10:" in log.read_text() or job.poll() is not None, seconds=300)
    kill(cluster, "n2")
    assert job.wait(400) == 0, log.read_text()
    return [log.read_text()]


def new_nodes(lab, burn_in):
    return [printed(lab(3, n2=NodeSpec(torch={"defect": "stuck-bit"})).run("bash", "-c", burn_in))]


def gates(lab, broken, repaired):
    cluster = install(lab(1, gpu_node(REMAP_PENDING), sshd=False))
    Slurm(cluster)
    first = cluster.run_on("n1", "bash", "-c", broken)
    cluster.set_nvml("n1", HEALTHY)
    return [printed(first), printed(cluster.run_on("n1", "bash", "-c", repaired))]


def monitoring(lab, check, history):
    cluster = lab(2, gpu_node())
    cluster.sh(check)
    cluster.set_nvml("n2", REMAP_PENDING)
    return [printed(cluster.run("bash", "-c", command)) for command in (check, history)]


GUIDES = {
    "docs/before-a-job.md": before_a_job,
    "docs/inspect.md": a_job_that_hangs,
    "docs/explain.md": a_job_that_died,
    "docs/watch.md": keeping_a_job_alive,
    "docs/new-nodes.md": new_nodes,
    "docs/gates.md": gates,
    "docs/monitoring.md": monitoring,
}
# Verdicts, blames, fixes and restarts. The other lines depend on the machine and its load.
TELLING = re.compile(
    r"^(?:[A-Z]{4,}(?=  )| *(?:blame|culprit|fix|good hosts): .*|preflight: starting .*)", re.MULTILINE
)


def opening(page):
    """Pairs of a command and the output that is shown for it."""
    return [part.partition("\n")[::2] for part in re.split(r"^\$ ", blocks(page, "console")[0], flags=re.MULTILINE)[1:]]


def gist(output):
    return set(TELLING.findall(output))


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_opens_with_real_output(lab, page):
    commands, shown = zip(*opening(page), strict=True)
    for in_the_guide, real in zip(shown, GUIDES[page](lab, *commands), strict=True):
        assert set() < gist(in_the_guide) <= gist(real), real


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """To files, headings and images, as pairs of a path and an anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert [(path, at) for path, at in links(page) if not path.exists() or (at and at not in anchors(path))] == []


def test_the_readme_leads_to_every_page_and_picture():
    linked = {path for path, _ in links(ROOT / "README.md")}
    assert {path.resolve() for path in (*PAGES, *ROOT.glob("docs/*.png"))} - linked == {ROOT.resolve() / "README.md"}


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


@pytest.mark.parametrize("name", re.findall(r"-m (benchmarks\.\w+)", (ROOT / "Makefile").read_text()))
def test_each_benchmark_can_be_imported(name):
    """They take too long to be run here."""
    assert importlib.import_module(name).__doc__
