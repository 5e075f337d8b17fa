"""A watched job on three lab nodes of which it needs two, over SSH or under Slurm, and what can befall a node."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from tests.lab.cluster import PREFLIGHT
from tests.lab.slurm import Slurm

ROOT = Path(__file__).parents[2]
TRAIN = Path(__file__).with_name("train.py")
# The lab's head sees the nodes' processes. From in here preflight can end them only through its agents, as in life.
APART = ("unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", '"$@"; exit', "sh")
_OF_THE_NODE = "$(ip netns pids {node})"


def cut_off(lab, node):
    lab.sh(f"ip link set {node}-eth0 nomaster")


def kill(lab, node):
    lab.sh(f"kill -KILL {_OF_THE_NODE.format(node=node)} || true")


def freeze(lab, node):
    lab.sh(f"kill -STOP {_OF_THE_NODE.format(node=node)} || true")


MISFORTUNES = (cut_off, kill, freeze)


def line_of(fault):
    return next(number for number, line in enumerate(TRAIN.read_text().splitlines(), 1) if line.endswith(f"# {fault}"))


class Night:
    def __init__(self, lab, way):
        self.lab, self.folder = lab, lab.folder
        self.slurm = Slurm(lab) if way == "slurm" else None
        shutil.copytree(ROOT / "examples", lab.folder / "examples")
        shutil.copy(TRAIN, lab.folder)

    def start(self, *program, stall=4, more=(), launcher="examples/launch-over-ssh.sh"):
        """Under Slurm with the sbatch script as it is shipped."""
        if self.slurm:
            sbatch = ["sbatch", "--wait", "--gpus-per-node=0", "--output=log", ROOT / "launcher/slurm/train.sbatch"]
            command = self.lab.command(*sbatch, *program, env=self.slurm.env | {"STALL": stall})
        else:
            options = ["n[1-3]", "--need", 2, "--restarts", 3, "--stall", stall, "--incidents", "preflight.jsonl"]
            command = self.lab.command(*APART, PREFLIGHT, "run", *options, *more, "--", launcher, *program)
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        return self

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def wait_for(self, words):
        self.lab.wait_until(lambda: words in self.log or self.process.poll() is not None, seconds=300)
        assert words in self.log, self.log

    def wait(self):
        try:
            return self.process.wait(400)
        except subprocess.TimeoutExpired:
            raise AssertionError(self.log) from None

    @property
    def incidents(self):
        return [json.loads(line) for path in self.folder.glob("*.jsonl") for line in path.read_text().splitlines()]

    @property
    def story(self):
        return [(each["attempt"], each["hosts"], each["bad_hosts"], each["action"]) for each in self.incidents]

    @property
    def weights(self):
        return re.findall(r"weights (\w+)", self.log)

    def ranks_left(self):
        return [line for line in self.lab.processes() if re.search(r"(train|resume)\.py", line)]
