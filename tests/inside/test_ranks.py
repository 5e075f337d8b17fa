"""The check from inside real Gloo jobs, started by scripts that no parser could read."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.facts import hold_to_declarations
from tests.lab.cluster import PREFLIGHT, Result, ip
from tests.printed import problems

JOB = Path(__file__).with_name("job.py")
PAIR = "WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=29500"


@pytest.fixture
def pair(lab):
    return lab(2, sshd=False)


def rank(cluster, node, variables, program=f"{sys.executable} job.py"):
    """A line of a script. It says how the rank ended."""
    return f'{{ {shlex.join(cluster.inside(node))} env {variables} {program}; echo "exit $?"; }} &'


def launch(cluster, *lines, options=(), env=None, guarded=False):
    shutil.copy(JOB, cluster.folder)
    script, saved = cluster.folder / "launch.sh", cluster.folder / "report.json"
    script.write_text("\n".join(["#!/bin/bash", *lines, "wait"]) + "\n")
    script.chmod(0o755)
    saved.unlink(missing_ok=True)
    front = [] if guarded else [PREFLIGHT, "run", "--smoke", "off", "--output", saved, *options, "--"]
    done = cluster.run(*front, script, env=env)
    report = json.loads(saved.read_text()) if saved.exists() else None
    hold_to_declarations(report["findings"] if report else [])
    assert "Traceback" not in done.stderr or "CRASH_ONCE" in "".join(lines) or "SPAWN" in "".join(lines), done.stderr
    cluster.wait_until(lambda: not cluster.processes(), seconds=10)
    return Result(done, report)


def both(cluster, first="RANK=0", second="RANK=1", common=PAIR):
    return rank(cluster, "n1", f"{common} {first}"), rank(cluster, "n2", f"{common} {second}")


def trained(result):
    return sorted(map(int, re.findall(r"^trained (\d+)", result.out, re.M)))


def assert_stopped(result, check, ranks=2):
    assert (trained(result), re.findall(r"^exit (\d+)", result.out, re.M)) == ([], ["125"] * ranks), result
    assert [failed for _, _, failed in problems(result.err)] == [check], result
    assert result.err.count("FAIL  ") == 1, result


def test_a_healthy_job_runs_with_its_own_sitecustomize_and_is_seen_as_it_is(pair):
    own = pair.folder / "own"
    own.mkdir()
    (own / "sitecustomize.py").write_text("import os\nos.environ.get('RANK') and os.write(1, b'customized\\n')\n")
    result = launch(pair, *both(pair), env={"PYTHONPATH": own})
    assert (trained(result), result.out.count("customized")) == ([0, 1], 2), result
    assert "the job's settings are still to come" in result.err
    assert f"fit to run, seen from inside: 2 nodes, 2 ranks with gloo, master n1:29500, {sys.executable}" in result.err
    assert result["launch"] == {"launcher": "", "read": "no", "inside": True}
    for check in ("launch.ranks", "net.gloo", "net.route", "net.rendezvous"):
        assert result.one(check, "pass")["hosts"] == ["n1", "n2"]


def test_a_bad_interface_on_one_node_stops_every_rank(pair):
    result = launch(pair, *both(pair, second="RANK=1 GLOO_SOCKET_IFNAME=ib7"))
    assert_stopped(result, "net.gloo")
    assert result.failures == [("net.gloo", "job", ["n2"])]


def test_a_bad_interface_in_a_nodes_second_rank_is_found_too(pair):
    ranks = (
        rank(pair, "n1", f"{PAIR} {own}")
        for own in (
            "RANK=0",
            "RANK=1 GLOO_SOCKET_IFNAME=ib7",
        )
    )
    result = launch(pair, *ranks)
    assert_stopped(result, "net.gloo")
    assert "(from the rank's environment)" in result.err


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        ("RANK=0", "RANK=0", "more than one process is rank 0 of 2"),
        ("RANK=0", "RANK=1 WORLD_SIZE=4", "differ on the world size"),
        ("RANK=0 MASTER_ADDR=127.0.0.1", "RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT=29501", "different masters"),
        ("RANK=1", "RANK=0", "rank 0 would listen on n2, but the master n1 is n1"),
    ],
)
def test_ranks_that_do_not_fit_are_named(pair, first, second, said):
    result = launch(pair, *both(pair, first, second))
    assert (trained(result), result.out.count("exit 125")) == ([], 2), result
    assert {check for check, _, _ in result.failures} == {"launch.ranks"}
    assert said in result.err


@pytest.mark.parametrize("late", ["", "LATE=0 BY=12"])
def test_a_master_that_only_some_can_reach_is_named(pair, late):
    pair.firewall("n1", f"ip saddr {ip('n2')} tcp dport 29500 drop")
    assert_stopped(launch(pair, *both(pair, common=f"{PAIR} {late}")), "net.rendezvous")


def test_a_rank_that_never_comes_is_named_at_the_deadline(pair):
    result = launch(pair, both(pair)[0], options=["--peer-timeout", "8"])
    assert_stopped(result, "launch.ranks", ranks=1)
    assert "rank 1 of 2 did not reach init_process_group" in result.err


def test_a_rank_that_is_merely_late_is_checked_when_it_comes(pair):
    result = launch(pair, *both(pair, common=f"{PAIR} LATE=1 BY=12"))
    assert (trained(result), result["verdict"]) == ([0, 1], "pass"), result
    assert "rank 1 of 2 did not report" in result.err
    assert result.one("launch.ranks", "pass")["hosts"] == ["n1", "n2"]


def test_a_rank_without_the_hook_is_not_taken_for_missing(pair):
    result = launch(pair, *both(pair, second="RANK=1 PYTHONPATH="))
    assert (trained(result), result["launch"]["inside"]) == ([0, 1], False), result
    assert "not checked so far, and the others go on: rank 1 of 2 did not report" in result.err


def test_a_job_that_cannot_reach_the_coordinator_goes_on(pair):
    pair.sh("nft 'add table inet t; add chain inet t in { type filter hook input priority 0; }'")
    pair.sh("nft 'add rule inet t in iifname br-eth0 meta l4proto tcp reject with tcp reset'")
    result = launch(pair, *both(pair))
    assert trained(result) == [0, 1], result
    assert result.err.count("the job's settings were not checked, and it goes on") == 1
    assert "a container must mount" in result.err


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_a_coordinator_that_dies_or_freezes_does_not_stop_the_job(pair, signal):
    # This is the lab's own process namespace.
    harm = f"coordinator=$(pgrep -f preflight.cli.inside); kill -{signal} $coordinator"
    result = launch(pair, harm, *both(pair), "wait", "kill -KILL $coordinator 2>/dev/null")
    assert (trained(result), result.err.count("were not checked, and it goes on")) == ([0, 1], 1), result


def test_a_stranger_cannot_pose_as_a_rank(pair):
    forged = "PYTHON_PREFLIGHT=$(sed 's/+[0-9a-f]*+/+0000+/' <<<$PYTHON_PREFLIGHT)"
    stranger = rank(pair, "n2", f"{PAIR} {forged} RANK=0 WORLD_SIZE=1 MASTER_ADDR=n2")
    result = launch(pair, stranger)
    assert "no rank reported" in result.err, result
    assert result["launch"]["inside"] is False


@pytest.mark.parametrize("meeting", ["URL=tcp://127.0.0.1:29600", "URL=file://$PWD/meet", "STORE=$PWD/store"])
def test_spawned_ranks_with_any_way_of_meeting(pair, meeting):
    result = launch(pair, rank(pair, "n1", f"SPAWN=2 {meeting}"))
    assert (trained(result), result["launch"]["inside"]) == ([0, 1], True), result
    assert result.one("launch.ranks", "pass")["summary"].startswith("2 ranks")


def test_separate_jobs_on_one_port_are_not_taken_for_one(pair):
    jobs = [rank(pair, node, "SPAWN=2 URL=tcp://127.0.0.1:29500 LATE=1 BY=7") for node in ("n1", "n2")]
    result = launch(pair, *jobs)
    assert (trained(result), result["verdict"]) == ([0, 0, 1, 1], "pass"), result


def test_a_restarted_elastic_job_is_checked_again_and_told_once(pair):
    torchrun = "torchrun --standalone --local-addr n1 --max-restarts 1 --nproc-per-node 1 job.py"
    result = launch(pair, rank(pair, "n1", "CRASH_ONCE=1", torchrun), options=["--history", "runs.db"])
    assert (trained(result), result.err.count("seen from inside")) in [([0, 0], 1), ([0, 0], 2)], result
    broken = launch(pair, rank(pair, "n1", "CRASH_ONCE=1 GLOO_SOCKET_IFNAME=ib7", torchrun))
    assert (trained(broken), [check for _, _, check in problems(broken.err)].count("net.gloo")) == ([], 1), broken


def test_a_failure_from_outside_waits_for_a_script_that_sets_the_variable(pair):
    wrong = {"GLOO_SOCKET_IFNAME": "ib7"}
    result = launch(pair, "export GLOO_SOCKET_IFNAME=eth0", *both(pair), env=wrong)
    assert (trained(result), result["verdict"]) == ([0, 1], "pass"), result
    assert "left to the check from inside" in result.err
    refused = launch(pair, *both(pair), env=wrong)
    assert (refused.code, refused.out) == (125, ""), refused


def test_turned_off_it_says_what_was_not_checked(pair):
    result = launch(pair, 'echo "[$PYTHONPATH$PYTHON_PREFLIGHT]"', options=["--inside", "off"])
    assert result.out == "[]\n"
    assert "the job's settings are not checked" in result.err
    assert "fit to run" not in result.err


def test_guard_needs_no_command_in_front(pair):
    healthy = launch(pair, *both(pair, common=f"{PAIR} GUARD=60"), guarded=True)
    assert trained(healthy) == [0, 1], healthy
    assert healthy.err.count("fit to run, seen from inside: 2 nodes, 2 ranks") == 1
    broken = launch(pair, *both(pair, second="RANK=1 GLOO_SOCKET_IFNAME=ib7", common=f"{PAIR} GUARD=60"), guarded=True)
    assert_stopped(broken, "net.gloo")


@pytest.mark.parametrize(
    ("variables", "program"),
    [
        ("SPAWN=2 URL=file://$PWD/meet", "python job.py"),
        ("", "torchrun --standalone --local-addr n1 --nproc-per-node 2 job.py"),
    ],
)
def test_guard_under_other_launchers(pair, variables, program):
    result = launch(pair, rank(pair, "n1", f"GUARD=60 {variables}", program), guarded=True)
    assert (trained(result), result.err.count("seen from inside: 1 node, 2 ranks")) == ([0, 1], 1), result
    assert not list(pair.folder.glob("meet?*"))  # torch sometimes leaves the job's own file


def test_guard_leaves_no_file_when_it_stops_a_job_that_meets_in_one(pair):
    variables = "GUARD=60 SPAWN=2 URL=file://$PWD/meet GLOO_SOCKET_IFNAME=ib7"
    result = launch(pair, rank(pair, "n1", variables), guarded=True)
    assert (trained(result), "the job was stopped: " in result.err) == ([], True), result
    assert not list(pair.folder.glob("meet*"))


def test_guard_names_a_master_that_is_not_there(pair):
    result = launch(pair, both(pair, common=f"{PAIR} GUARD=2")[1], guarded=True)
    assert "exit 125" in result.out
    assert "rank 1 on n2 could not reach the master at n1:29500" in result.err
