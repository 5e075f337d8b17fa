"""The readers against the launchers themselves."""

import json
import shlex
import subprocess
import sys

import pytest

from preflight.job.environment import CALLER, sourced
from preflight.job.launchers.command import read_launch
from preflight.job.launchers.forward import forwarding
from tests.lab.cluster import PATH, PREFLIGHT
from tests.lab.slurm import Slurm

HOOK = {"PYTHONPATH": "/hook", "PYTHON_TICKET": "a"}
SHOW = "/usr/bin/printenv PYTHONPATH PYTHON_TICKET"
# What accelerate would hand to torchrun.
ACCELERATE = """
import json, sys
import torch.distributed.run as torchrun
from accelerate.commands import launch
launch.is_port_in_use = sys.modules["accelerate.utils.launch"].is_port_in_use = lambda port: False
def show(args):
    endpoint = torchrun.get_rdzv_endpoint(args) if int(args.nnodes.split(":")[0]) > 1 else None
    static = args.rdzv_backend == "static"
    rank = args.node_rank if static and endpoint else None
    print(json.dumps([int(args.nproc_per_node), endpoint, rank, args.training_script]))
torchrun.run = show
for words in json.loads(sys.argv[1]):
    launch.launch_command(launch.launch_command_parser().parse_args(words))
"""


def forwarded(run, command, env):
    words, env = forwarding(shlex.split(f"{command} {SHOW}"), {"PATH": PATH} | HOOK | env, list(HOOK))
    done = run(*words, env=env)
    return sorted(done.stdout.split()) == ["/hook", "/hook", "a", "a"] or done


def test_srun(lab):
    cluster = lab(2, sshd=False)
    slurm = Slurm(cluster)
    (cluster.folder / "train.sh").write_text(f"#!/bin/sh\ntouch {cluster.folder}/started")
    (cluster.folder / "train.sh").chmod(0o755)

    def allocated(*words, env=None):
        return slurm.run("salloc", "--quiet", "-N2", *words, env=env)

    def dry_run(command):
        done = allocated(
            PREFLIGHT, "run", "--dry-run", "--only", "launch.ranks", "-o", "r.json", "--", *command.split()
        )
        return done.returncode, json.loads((cluster.folder / "r.json").read_text())["job"]["hosts"]

    assert dry_run("srun -lN1 --task-prolog ./train.sh --kill-on-bad --unbuffer ./train.sh") == (0, ["n1"])
    assert dry_run("srun -N1 --a-plugins-flag ./train.sh") == (0, ["n1", "n2"])
    assert not (cluster.folder / "started").exists()
    assert dry_run("srun torchrun --nnodes 4 --rdzv-backend c10d --rdzv-endpoint n1 x.py") == (125, ["n1", "n2"])

    for command, env in (
        ("srun --export NONE --", {}),
        ("srun --export=A=1", {}),
        ("srun", {"SLURM_EXPORT_ENV": "NONE"}),
    ):
        assert forwarded(allocated, command, env) is True


def test_mpirun_forwards(lab):
    cluster = lab(2)
    (cluster.folder / "params").write_text("mca_base_env_list = A=1\n")
    for options, env in (
        ("-H n1,n2", {}),
        (f"-H n1 -n 1 {SHOW} : -H n2 -n 1", {}),
        ("-H n1,n2 -mca mca_base_env_list A=1", {}),
        ("-H n1,n2", {"OMPI_MCA_mca_base_env_list": "A=1"}),
        ("-H n1,n2", {"OMPI_MCA_mca_base_param_files": f"{cluster.folder}/params"}),
    ):
        assert forwarded(cluster.run, f"mpirun --allow-run-as-root {options}", env) is True


@pytest.mark.slow
def test_accelerate(tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text(
        "distributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 8\nmachine_rank: 1\nmain_process_ip: a\n"
        "rdzv_backend: c10d\nsame_network: true\n"
    )
    commands = [
        f"--config_file {config} x.py".split(),
        f"--config_file {config} --num-processes 7 --machine_rank 0 --main_process_port 7 --debug x.py".split(),
        f"--config_file {config} --rdzv_backend c10d -m x".split(),
        f"--config_file {config} --num_machines 1 --quiet x.py --num_processes 2".split(),
        shlex.split(
            "--multi_gpu --num_processes 6 --num_machines 3 --machine_rank 2 --main_process_ip b --same_network x"
        ),
    ]
    env = {"HF_HOME": str(tmp_path), "PATH": PATH}
    said = subprocess.run(
        [sys.executable, "-c", ACCELERATE, json.dumps(commands)], env=env, capture_output=True, text=True
    )
    ours = []
    for words in commands:
        launch = read_launch(["accelerate", "launch", *words], sourced(env, CALLER))
        peers = launch.peers
        rank = peers.rank if peers and peers.hosted_by_rank_0 else None
        ours.append([launch.ranks, peers and f"{peers.address}:{peers.port}", rank, launch.program.name])
    assert ours == list(map(json.loads, said.stdout.splitlines())), said.stderr
