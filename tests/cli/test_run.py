"""`preflight run` in front of the real launchers."""

import json
import random
import subprocess
import sys

import pytest

from tests.lab import hardware
from tests.lab.cluster import PREFLIGHT, NodeSpec, ip
from tests.lab.slurm import Slurm
from tests.printed import problems

TRAIN = """
import os, torch, torch.distributed as dist
for prefix, rank, size in (("OMPI_COMM_WORLD_", "RANK", "SIZE"), ("SLURM_", "PROCID", "NTASKS")):
    if prefix + rank in os.environ and "RANK" not in os.environ:
        os.environ.update(RANK=os.environ[prefix + rank], WORLD_SIZE=os.environ[prefix + size])
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
os.write(1, f"trained {int(total)}\\n".encode())
dist.destroy_process_group()
"""
RUN = (PREFLIGHT, "run")
ONE_GPU = NodeSpec(nvml=hardware.gpus(1))


@pytest.fixture
def training_lab(lab):
    def build(*arguments, **options):
        cluster = lab(*arguments, **options)
        (cluster.folder / "train.py").write_text(TRAIN)
        return cluster

    return build


def start(cluster, node, *words, **env):
    command = cluster.command(*cluster.inside(node), *words, env=cluster.environments[node] | env)
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(*processes):
    outputs = [each.communicate(timeout=240) for each in processes]
    return [
        subprocess.CompletedProcess(each.args[-8:], each.returncode, *said)
        for each, said in zip(processes, outputs, strict=True)
    ]


def torchrun(rank, *more, nodes=2):
    return ("--", "torchrun", "--nnodes", nodes, "--node-rank", rank, "--master-addr", "n1", *more, "train.py")


def test_it_becomes_the_command(lab):
    cluster = lab(0)
    job = "echo $$ $NCCL_DEBUG $A; cat; grep SigIgn /proc/$$/status; exit 7"
    done = cluster.run(
        "sh",
        "-c",
        'echo $$; exec "$@"',
        "-",
        *RUN,
        "--smoke",
        "off",
        "--env",
        "NCCL_DEBUG=WARN",
        "--",
        "A=b",
        "sh",
        "-c",
        job,
        stdin="input\n",
    )
    pid, *rest, ignored = done.stdout.splitlines()
    assert (done.returncode, rest) == (7, [f"{pid} WARN b", "input"]), done
    assert not int(ignored.split()[1], 16) & 1 << 12, "SIGPIPE is still ignored"
    assert "PASS" in done.stderr


def test_unknown_starts_unless_strict_and_a_dry_run_never_does(lab):
    cluster, no_torch = lab(0), ("--python", "/usr/bin/python3")
    outcomes = [
        cluster.run(*RUN, *no_torch, *flags, "--", "echo", "started") for flags in ([], ["--strict"], ["--dry-run"])
    ]
    assert [(each.returncode, each.stdout) for each in outcomes] == [(0, "started\n"), (125, ""), (0, "")]
    assert [cluster.run(*RUN, *words).returncode for words in (["--", "no-such-program"], [])] == [2, 2]


def test_two_ranks_on_one_gpu_are_refused(training_lab):
    cluster = training_lab(1, ONE_GPU)
    done = cluster.run_on("n1", *RUN, "--", "torchrun", "--standalone", "--nproc_per_node=2", "train.py")
    assert (done.returncode, done.stdout) == (125, ""), done
    assert "the job was not started: 2 ranks, 1 GPU" in done.stderr.splitlines()[-1]


def test_torchrun_on_two_nodes_without_ssh(training_lab):
    cluster = training_lab(2, sshd=False)
    token = {"PREFLIGHT_TOKEN": "shared"}
    first = start(cluster, "n1", *RUN, "--output", "0.json", *torchrun(0, "--nproc-per-node", 2), **token)
    cluster.wait_until(lambda: ":29500" in cluster.sh("ss -ltn", on="n1"), seconds=60)
    cluster.sh(
        f"head -c 300000 /dev/urandom >/dev/tcp/{ip('n1')}/29500 || true; echo '!{{}}' >/dev/tcp/{ip('n1')}/29500"
    )
    (stranger,) = finish(start(cluster, "n2", *RUN, *torchrun(1), PREFLIGHT_TOKEN="other"))
    assert (stranger.returncode, "turned this node away" in stranger.stderr) == (125, True), stranger
    both = finish(first, start(cluster, "n2", *RUN, "--output", "1.json", *torchrun(1), **token))
    assert [(each.returncode, each.stdout) for each in both] == [(0, "trained 3\n" * 2), (0, "trained 3\n")], both
    reports = [json.loads((cluster.folder / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert reports[0] == reports[1]
    assert (reports[0]["good_hosts"], reports[0]["smoke"]["world_size"]) == (["n1", "n2"], 3)
    assert cluster.processes() == []


def test_one_bad_peer_stops_all_and_an_absent_one_is_named(training_lab):
    cluster = training_lab(2, ONE_GPU, sshd=False, n2=NodeSpec(nvml=hardware.gpus(1, **{"0.RemappedRows": "0 1 1 0"})))
    quick = (*RUN, "--smoke", "off")
    for done in finish(*(start(cluster, f"n{rank + 1}", *quick, *torchrun(rank)) for rank in (0, 1))):
        assert (done.returncode, done.stdout, ("n2", "node", "gpu.remap") in problems(done.stderr)) == (
            125,
            "",
            True,
        ), done
    for rank, missing in ((0, "rank[1-2]"), (1, "rank0")):
        (done,) = finish(start(cluster, "n1", *quick, "--peer-timeout", 1, *torchrun(rank, nodes=3)))
        named = [hosts for hosts, _, check in problems(done.stderr) if check == "node.reachable"]
        assert (done.returncode, missing in named) == (125, True), done


def test_an_elastic_job_needs_only_its_minimum(training_lab):
    cluster = training_lab(2, sshd=False)
    launch = ("--", "torchrun", "--nnodes=2:3", "--rdzv-backend=c10d", "--rdzv-endpoint=n2", "train.py")
    for done in finish(*(start(cluster, node, *RUN, "--smoke", "off", "--dry-run", *launch) for node in ("n1", "n2"))):
        assert (done.returncode, "2 nodes fit to run" in done.stderr) == (0, True), done


def test_a_restarted_node_that_finds_the_job_running_checks_itself(training_lab):
    cluster = training_lab(2, sshd=False)
    store = "import torch.distributed as d; d.TCPStore('n1', 29500, world_size=2, is_master=True)"
    cluster.sh(f'{sys.executable} -c "{store}" >/dev/null 2>&1 </dev/null &', on="n1")
    cluster.wait_until(lambda: ":29500" in cluster.sh("ss -ltn", on="n1"), seconds=90)
    (done,) = finish(start(cluster, "n2", *RUN, "--smoke", "off", "--dry-run", *torchrun(1)))
    assert (done.returncode, "checking this node alone" in done.stderr, "1 node fit" in done.stderr) == (0, True, True)


def test_mpirun_on_hosts_with_unrouted_interfaces(training_lab):
    cluster = training_lab(
        2, NodeSpec(("docker0", "flannel.1", "eth0", "ib0"), nvml=hardware.gpus(1), sys=hardware.adapter("mlx5_0"))
    )

    def mpirun(*settings):
        launch = [
            "mpirun",
            "--allow-run-as-root",
            "-np",
            2,
            "-H",
            "n1,n2",
            "-x",
            "MASTER_ADDR=n1",
            "-x",
            "MASTER_PORT=29511",
        ]
        launch += ["--mca", "oob_tcp_if_include", "eth0", *settings, sys.executable, cluster.folder / "train.py"]
        done = cluster.run_on(
            "n1",
            *RUN,
            "--smoke",
            "gloo",
            "--skip",
            "rdma",
            "-o",
            "r.json",
            "--",
            *launch,
            env={"NCCL_SOCKET_IFNAME": "not-sent"},
        )
        findings = json.loads((cluster.folder / "r.json").read_text())["findings"]
        return done, {(each["check"], each["status"]): each["fix"] for each in findings if each["blame"]}

    stopped, fixes = mpirun(
        "-x", "NCCL_SOCKET_IFNAME=^docker0", "-mca", "btl_tcp_if_exclude", "docker0", "-mca", "btl", "^uct,ofi"
    )
    assert (stopped.returncode, stopped.stdout) == (125, ""), stopped
    assert fixes == {
        ("net.ifname", "fail"): "export NCCL_SOCKET_IFNAME='=eth0'",
        ("net.mpi", "fail"): "add --mca btl_tcp_if_include eth0, and drop any btl_tcp_if_exclude",
        ("net.mpi", "warn"): "add --mca btl ^openib",
    }
    assert "Open MPI would use lo, flannel.1, ib0" in stopped.stderr
    fixed, fixes = mpirun(
        "-x", "NCCL_SOCKET_IFNAME==eth0", "--mca", "btl_tcp_if_include", "eth0", "--mca", "btl", "^openib"
    )
    assert (fixed.returncode, fixed.stdout, fixes) == (0, "trained 2\n" * 2, {}), fixed


def in_allocation(slurm, *words, options=("-N3",)):
    done = slurm.run("salloc", "--quiet", *options, *words)
    path = slurm.lab.folder / "r.json"
    report = json.loads(path.read_text()) if path.exists() else None
    path.unlink(missing_ok=True)
    return done, report


def failures(report):
    return [(each["check"], each["blame"], each["hosts"]) for each in report["findings"] if each["status"] == "fail"]


def test_the_slurm_transport_needs_no_sshd(lab):
    cluster = lab(3, sshd=False)
    slurm, check = Slurm(cluster), (PREFLIGHT, "check", "-o", "r.json")
    done, report = in_allocation(slurm, "prlimit", "--memlock=65536", *check)
    assert (done.returncode, report["smoke"]["world_size"], report["good_hosts"]) == (0, 3, ["n1", "n2", "n3"]), done
    facts = report["nodes"]["n2"]["facts"]
    assert (facts["transport"], facts["host"]["memlock"]["soft"]) == ("slurm", 65536)
    assert [line for line in cluster.processes() if "python" in line] == []

    done, report = in_allocation(
        slurm, *check, "--smoke", "off", "--python", sys.executable, "--setup", "[ $SLURMD_NODENAME != n3 ] || nonsense"
    )
    assert (failures(report), report["good_hosts"]) == ([("node.agent", "job", ["n3"])], ["n1", "n2"]), done
    assert "nonsense: command not found" in done.stdout

    kill = f'kill -KILL $(cat {slurm.folder}/n2.pid); exec "$@"'
    done, report = in_allocation(slurm, "sh", "-c", kill, "-", *check, "--smoke", "off")
    assert (failures(report), report["good_hosts"]) == ([("node.reachable", "node", ["n2"])], ["n1", "n3"]), done


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--setup", "if [ $SLURMD_NODENAME = n3 ]; then nonsense; else sleep 2; fi"], "nonsense: command not found"),
        (["--srun-args=--task-prolog={folder}/prolog"], "its task did not start"),
    ],
    ids=["in its setup", "before its shell"],
)
def test_a_task_that_ends_while_srun_still_sends_its_input_costs_only_its_node(lab, options, said):
    """srun would then stall or abort the whole step. A large site check keeps it sending."""
    cluster = lab(3, sshd=False)
    (cluster.folder / "large").write_bytes(b"#!/bin/sh\nexit\n" + random.Random(1).randbytes(7 << 20))
    (cluster.folder / "site.toml").write_text('[site.large]\nrun = "large"')
    (cluster.folder / "prolog").write_text("#!/bin/sh\n[ $SLURMD_NODENAME != n3 ] && sleep 2")
    (cluster.folder / "prolog").chmod(0o755)
    check = (PREFLIGHT, "check", "-o", "r.json", "--only", "node", "--profile", "site.toml", "--python", sys.executable)
    done, report = in_allocation(Slurm(cluster), *check, *(each.format(folder=cluster.folder) for each in options))
    assert ([hosts for _, _, hosts in failures(report)], report["good_hosts"]) == ([["n3"]], ["n1", "n2"]), done.stdout
    assert (said in done.stdout, report["bad_hosts"]) == (True, []), done.stdout


def test_srun_behind_and_in_front(training_lab):
    cluster = training_lab(3, NodeSpec(nvml=hardware.gpus(2)), sshd=False)
    slurm, run = Slurm(cluster, gpus=2), (*RUN, "-o", "r.json")
    per_task = ("-N3", "--ntasks-per-node=2", "--gpus-per-task=1")
    train = (
        "env",
        "MASTER_ADDR=n1",
        "MASTER_PORT=29522",
        *run,
        "--smoke",
        "gloo",
        "--",
        "srun",
        "-N2",
        "-n4",
        "python",
        "train.py",
    )
    done, report = in_allocation(slurm, *train, options=per_task)
    assert (done.returncode, done.stdout, report["smoke"]["world_size"]) == (0, "trained 4\n" * 4, 4), done
    assert [task["gpus"] for task in report["job"]["tasks"]["n1"]] == [["0"], ["1"]]
    assert report["nodes"]["n1"]["facts"]["env"]["CUDA_VISIBLE_DEVICES"] == "0,1"

    starved = (
        "srun",
        "-n3",
        "--ntasks-per-node=1",
        "--gpus-per-node=1",
        "torchrun",
        "--nnodes=3",
        "--nproc-per-node=2",
    )
    done, report = in_allocation(
        slurm,
        *run,
        "--smoke",
        "off",
        "--",
        *starved,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=n1",
        "train.py",
        options=("-N3", "--gpus-per-node=2"),
    )
    assert (done.returncode, failures(report)) == (125, [("gpu.ranks", "job", ["n1", "n2", "n3"])]), done

    launch = ("torchrun", "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=n1", "train.py")
    done = slurm.run("srun", "-w", "n1,n2", "--gpus-per-node=1", *run, "--smoke", "gloo", "--", *launch)
    assert (done.returncode, done.stdout, done.stderr.count("2 nodes fit to run")) == (0, "trained 2\n" * 2, 2), done


def test_spares_do_not_excuse_a_bad_host_that_the_command_names(lab):
    launch = ("mpirun", "--allow-run-as-root", "-H", "n1,n99", "true")
    done = lab(1).run(*RUN, "--smoke", "off", "--need", 1, "--", *launch)
    assert (done.returncode, done.stderr.endswith("(node.reachable on n99)\n")) == (125, True), done


@pytest.mark.parametrize(
    ("flags", "code", "last_words"),
    [
        (["--strict", "--python", "/usr/bin/python3"], 125, "the job was not started"),
        (["--smoke", "off"], 126, "Exec format error"),
        (["--smoke", "off", "--watch"], 126, "Exec format error"),
    ],
)
def test_no_ranks_are_missed_of_a_job_that_was_never_started(lab, flags, code, last_words):
    cluster = lab(0)
    (cluster.folder / "garbled").write_bytes(b"\0")
    (cluster.folder / "garbled").chmod(0o755)
    done = cluster.run(*RUN, *flags, "--inside", "on", "--", "./garbled")
    assert (done.returncode, done.stderr.endswith(f"{last_words}\n")) == (code, True), done


def test_the_first_timeout_to_end_ends_the_check_and_blames_no_node(lab):
    cluster = lab(2, sshd=False)
    slow = (*RUN, "--dry-run", "--setup", "sleep 60", "--python", sys.executable)
    leader = start(cluster, "n1", *slow, "-o", "0.json", *torchrun(0))
    cluster.wait_until(lambda: ":29500" in cluster.sh("ss -ltn", on="n1"), seconds=60)
    both = finish(leader, start(cluster, "n2", *slow, "--timeout", 2, "-o", "1.json", *torchrun(1)))
    first, second = (json.loads((cluster.folder / f"{rank}.json").read_text()) for rank in (0, 1))
    assert (first["verdict"], first["measurements"]["timed_out"], first) == ("unknown", True, second), both


def test_time_spent_waiting_for_peers_is_not_spent_again(lab):
    cluster = lab(1, sshd=False)
    flags = ("--smoke", "off", "--timeout", 5, "--setup", "sleep 2", "--python", sys.executable, "-o", "r.json")
    (done,) = finish(start(cluster, "n1", *RUN, *flags, *torchrun(0)))
    report = json.loads((cluster.folder / "r.json").read_text())
    assert (report["measurements"]["timed_out"], failures(report)) == (True, [("node.reachable", "job", ["rank1"])]), (
        done
    )
