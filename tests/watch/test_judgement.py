"""When a pause is a stall, and what follows a failure."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from preflight.agent.live import window as agents_end
from preflight.agent.records.live import Frame
from preflight.analysis.findings import LINK, NODE, Link, fail
from preflight.coordinator.inspect import Sighting
from preflight.explain.diagnose import explain_lines
from preflight.explain.live.diagnose import JobCondition
from preflight.hook import window as ranks_end
from preflight.job.describe import describe
from preflight.job.options import Options
from preflight.report.inspection import OtherJob, inspection_of
from preflight.watch.footprint import Footprint
from preflight.watch.lookout import Lookout
from preflight.watch.placement import choose_hosts, labels_of
from preflight.watch.policy import Mishap, Policy
from preflight.watch.roster import Roster

STALL = 300
USED = ["n1", "n2"]


def seen(state, waited=None, line=1, down=False, refuses=False, advice="none", ranks=(), beside=()):
    inspection = inspection_of(JobCondition(state, "", advice, [*ranks], [], Frame("train.py", line, "main"), waited))
    lost = ["n2"] * (down or refuses)
    inspection.findings = [fail(NODE, "no login", "", hosts=[host]) for host in lost]
    inspection.other_jobs = [OtherJob("", "", USED, 2, other, "") for other in beside]
    return Sighting(inspection, lost, lost * down, is_doubtful=False)


def confirmed_at(sight, prints=False):
    """`sight` gives what a look at that time sees."""
    lookout, now = Lookout(STALL, 0), 0
    while now < 20 * STALL:
        if left := lookout.due_in(now, 0 if prints else now):
            now += left
        elif lookout.confirms(sight(now), now, 0 if prints else now):
            return now
    return None


def test_a_counter_says_when_a_hang_has_lasted():
    assert confirmed_at(lambda now: seen("stuck", now)) == STALL
    assert confirmed_at(lambda now: seen("stuck", now - 290)) == 290 + STALL


def test_a_hang_is_found_although_the_job_prints():
    assert confirmed_at(lambda now: seen("stuck", now), prints=True) == 3 * STALL


@pytest.mark.parametrize("sight", [seen("stuck"), seen("unknown", down=True), seen("none", down=True)])
def test_without_a_counter_the_looks_must_agree_for_as_long(sight):
    assert confirmed_at(lambda now: sight) == 2 * STALL


@pytest.mark.parametrize(
    "sight",
    [
        *(lambda now, state=state: seen(state, now) for state in ("running", "busy", "slow", "unknown", "none")),
        lambda now: seen("running", down=True),
        lambda now: seen("unknown", refuses=True),
        lambda now: seen("stuck", now, advice="timeout/all-idle", beside=["running"]),
        lambda now: seen("stuck", advice="stalled-rank/stopped"),
        lambda now: seen("stuck", 8),
        lambda now: seen("stuck", line=now),
        lambda now: seen("running" if now % STALL else "stuck"),
    ],
)
def test_no_stall(sight):
    assert confirmed_at(sight) is None


@pytest.mark.parametrize("sight", [seen("unknown", down=True), seen("stuck", STALL, advice="timeout/all-idle")])
def test_where_no_rank_waits_for_another_only_a_silent_job_has_stalled(sight):
    assert confirmed_at(lambda now: sight) and not confirmed_at(lambda now: sight, prints=True)


def test_one_stopped_rank_is_a_stall():
    assert confirmed_at(lambda now: seen("stuck", now, advice="stalled-rank/stopped", ranks=[1])) == STALL


def plan_for(*command):
    return describe(Options(hosts=["n[1-3]"], need=2), [*command], {"PATH": "/nowhere"})


def mishap(*lines, code=1, worked=3600):
    return Mishap(explain_lines(lines), code, worked)


def decide(mishap, chosen=USED, strangers=(), policy=None):
    return (policy or Policy(plan_for("./job"), 5)).decide(mishap, USED, chosen, None, strangers)


@pytest.mark.parametrize(
    ("line", "action"),
    [
        ("[rank1]: ValueError: no such layer", "reported"),
        ("torch.OutOfMemoryError: CUDA out of memory.", "reported"),
        ("NCCL WARN Bootstrap : no socket interface found", "reported"),
        ("srun: error: n2: task 1: Exited with exit code 125", "reported"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0", "reported"),
        ("srun: error: n2: task 1: Killed", "restarted"),
        ("CUDA error: uncorrectable ECC error encountered", "restarted"),
        ("Connection closed by peer [10.0.0.2]:1", "restarted"),
    ],
)
def test_what_is_tried_again(line, action):
    assert decide(mishap(line)).action == action


@pytest.mark.parametrize(
    ("line", "code", "stopped"),
    [
        ("slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", 143, True),
        ("slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***", 143, True),
        ("", -15, True),
        ("", 138, True),
        ("[rank1]: ValueError: no such layer", 143, False),  # srun gives the highest status of its tasks
        ("", -9, False),
    ],
)
def test_a_stop_is_told_from_a_failure(line, code, stopped):
    assert mishap(line, code=code).was_stopped is stopped


def test_the_same_failure_ends_it_only_at_once_and_on_the_same_nodes():
    policy = Policy(plan_for("./job"), 5)
    turns = [(5, USED), (3600, USED), (5, ["n1", "n3"]), (5, USED)]
    actions = [decide(mishap(worked=worked), chosen, policy=policy).action for worked, chosen in turns]
    assert actions == ["restarted"] * 3 + ["gave-up"]


def test_restarts_are_counted():
    policy = Policy(plan_for("./job"), 1)
    assert [decide(mishap(), policy=policy).action for _ in range(2)] == ["restarted", "gave-up"]


def test_two_attempts_never_run_at_once():
    assert "may be this job's still run on n2" in decide(mishap(), strangers=["n2"]).reason


def test_a_command_that_names_its_hosts_cannot_move():
    plan = plan_for("./job")
    plan.launch.hosts = plan.access.hosts[:2]
    assert "tied to n2" in decide(mishap(), ["n1"], policy=Policy(plan, 5)).reason


@pytest.mark.parametrize(
    ("failure", "blame", "broken"),
    [
        (fail(NODE, "no answer", "", hosts=["n2", "n3"]), "node", ["n2"]),
        (fail(NODE, "no answer", "", hosts=["n3"]), "application", []),
        (fail(LINK, "cut", "", hosts=USED, links=[Link(USED, [])]), "link", []),
        (fail(LINK, "cut", "", hosts=["n2", "n3"], links=[Link(["n2", "n3"], [])]), "application", []),
    ],
)
def test_only_the_attempts_own_nodes_and_links_take_the_blame(failure, blame, broken):
    failed = mishap("[rank1]: ValueError: no such layer")
    assert (failed.weigh([failure], USED), failed.explanation.blame) == (broken, blame)


def test_a_bug_counts_against_no_node():
    plan = plan_for("./job")
    roster = Roster(plan, Footprint({}, plan, {}), None)
    for _ in range(3):
        failed = mishap("[rank1]: ValueError: no such layer")
        failed.culprits = ["n2"]
        roster.note(failed)
    assert failed.set_aside == []


def test_a_node_that_comes_back_takes_its_place_in_the_order():
    report = SimpleNamespace(good_hosts=["n2", "n1"], nodes={}, findings=[])
    assert choose_hosts(plan_for("./job"), report, 2) == ["n1", "n2"]


def test_a_logs_names_are_matched_with_the_users():
    hosts = ["me@gpu1:2222", "gpu2.example.org", "10.0.0.3"]
    assert labels_of(["gpu1.example.org", "gpu2", "10.0.0.4", "other"], hosts, None) == hosts[:2]


@pytest.mark.slow
def test_a_dump_may_take_longer_than_a_stack(tmp_path):
    rank = "import time; from preflight.hook import window as w; w._dump = lambda: time.sleep(2.2) or b'3\\ndump'"
    rank += "; w.open_window(); print(flush=True); open(0).read()"
    with subprocess.Popen([sys.executable, "-c", rank], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert agents_end.save_dump(child.pid, str(tmp_path))
    assert (tmp_path / "trace_3").read_bytes() == b"dump"


def test_both_ends_of_the_window_have_one_address():
    assert ranks_end.ADDRESS == agents_end.ADDRESS
