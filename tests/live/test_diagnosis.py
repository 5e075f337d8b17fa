"""What is made of sightings that the lab can't stage."""

import asyncio
import itertools
import json
import socket
import threading

import pytest

from preflight.agent.live import find, procfs, ras
from preflight.agent.records.live import AskRas, Frame, Launches
from preflight.explain.live.diagnose import diagnose
from preflight.explain.live.jobs import jobs_among
from preflight.render.inspection import render
from preflight.report.inspection import add_job, inspection_of
from tests.live.seen import TORCH, change, fall_asleep, process, recorder, stack, waiting_job


def said(job, *empty_hosts):
    found = diagnose(job, empty_hosts)
    return found.state, found.ranks


def numbers(**processes):
    jobs = jobs_among(processes)
    return [([(rank.number, rank.host, rank.process.pid) for rank in job.ranks], job.world_size) for job in jobs]


def test_jobs_on_one_port_are_told_apart_by_their_master_or_their_numbers():
    def rank(pid, number, master):
        return process(pid, parent=pid - 1, RANK=number, WORLD_SIZE=2, MASTER_ADDR=master, MASTER_PORT=29500)

    assert numbers(a=[rank(10, 0, "a")], b=[rank(20, 1, "c")]) == [([(0, "a", 10)], 2), ([(1, "b", 20)], 2)]
    assert numbers(a=[rank(10, 0, "localhost")], b=[rank(20, 1, "a")]) == [([(0, "a", 10), (1, "b", 20)], 2)]
    assert len(numbers(a=[rank(10, 0, "localhost")], b=[rank(20, 0, "localhost")])) == 2


def test_ranks_without_numbers_of_their_own():
    def spawned(node):
        return [process(pid, parent=5, SLURM_PROCID=node, SLURM_STEP_NUM_TASKS=3) for pid in (11, 10)]

    assert numbers(b=spawned(2), a=spawned(0)) == [([(0, "a", 10), (1, "a", 11), (4, "b", 10), (5, "b", 11)], 6)]
    lightning = [process(10), process(11, parent=10, LOCAL_RANK=1, NODE_RANK=1, WORLD_SIZE=4, MASTER_PORT=1)]
    assert numbers(b=lightning) == [([(2, "b", 10), (3, "b", 11)], 4)]


def test_ranks_are_counted_in_the_order_of_their_starts_however_slowly_they_are_read(monkeypatch):
    none = 1 << 22  # no process has a higher number
    starts = {none + 1: 10.01, none + 2: 10.0, none + 3: 10.0, none + 4: 10.01}
    ranks = [procfs.Process(pid, "python", "S", none + 9, False, 0, 0, 2, start, 0) for pid, start in starts.items()]
    clock = itertools.count(100, 0.03)
    monkeypatch.setattr(find, "processes", lambda: ranks)
    monkeypatch.setattr(procfs, "backends", lambda _: ["gloo"])
    monkeypatch.setattr(find.time, "clock_gettime", lambda _: next(clock))
    (job,) = jobs_among({"a": next(find.find_ranks())})
    assert [rank.process.pid - none for rank in job.ranks] == [2, 3, 1, 4]


@pytest.mark.parametrize("counters", [True, False])
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_the_idle_rank_is_named_whether_the_others_block_or_spin(backend, counters):
    job = waiting_job(backend=backend, counters=counters)
    fall_asleep(job.ranks[2])
    found = diagnose(job)
    assert (found.state, found.ranks, found.hosts, found.where.line) == ("stuck", [2], ["n2"], 31)


def test_a_pause_that_the_job_has_made_before_accuses_nobody():
    job = waiting_job()
    fall_asleep(job.ranks[2], recorder=recorder(20, gap=120))
    assert said(job) == ("unknown", [])


@pytest.mark.parametrize(("idle", "state", "ranks"), [(20, "unknown", []), (90, "stuck", [1])])
def test_a_gpu_gets_a_minute_to_work_off_its_queue(idle, state, ranks):
    job = waiting_job(backend="nccl", idle=idle)
    assert said(job) == (state, [])
    change(job.ranks[1], recorder=recorder(19, "all_reduce", idle))
    assert said(job) == (state, ranks)
    change(job.ranks[1], recorder=recorder(20, idle=idle))
    assert said(job) == (state, ranks)


def test_an_evaluation_on_a_gpu_is_work():
    job = waiting_job(backend="nccl")
    forward = Frame(f"{TORCH}/nn/modules/linear.py", 134, "forward")
    change(job.ranks[0], recorder=recorder(20), stacks=[stack(70, share=0.8), stack(69, forward, share=0.2)])
    assert said(job) == ("busy", [])


def test_without_stacks_a_loop_is_not_told_from_work():
    job = waiting_job(counters=False)
    for rank in job.ranks:
        change(rank, stacks=[], may_read_memory=False)
    assert said(job) == ("unknown", [])
    change(job.ranks[1], state="R", cpu=1, waits_in=None)
    inspection = inspection_of(diagnose(job))
    add_job(inspection, job, {"n1": 1})
    assert (inspection.state, inspection.ranks) == ("unknown", [])
    assert "rank 1 on n1" in inspection.summary and "sysctl kernel.yama.ptrace_scope=0" in inspection.notes[0]


def test_ranks_that_were_not_looked_for_are_not_called_dead():
    job = waiting_job()
    del job.ranks[2:]
    assert said(job) == ("unknown", [])
    assert said(job, "n2") == ("stuck", [2, 3])


def test_a_mount_is_a_nodes_fault_only_where_its_peers_answer():
    job = waiting_job(idle=10)
    fall_asleep(job.ranks[3], state="D", waits_in="rpc_wait_bit_killable")
    assert said(job) == ("busy", [])
    for answers, advice in ((True, "storage/frozen-here"), (False, "storage/frozen")):
        job.mounts = {"n1": {"/data": answers}, "n2": {"/data": False}}
        assert (diagnose(job).advice, *said(job)) == (advice, "stuck", [3])


def test_on_gpus_only_a_rank_that_is_slow_on_the_host_is_a_straggler():
    job = waiting_job(backend="nccl")
    for rank in job.ranks:
        change(rank, recorder=recorder(20, idle=0, calls=9))
    change(job.ranks[1], stacks=[stack(31, share=0.7), stack(52, share=0.3)])
    assert said(job) == ("running", [])
    change(job.ranks[1], state="S")
    assert (*said(job), diagnose(job).where.line) == ("slow", [1], 31)


def test_a_start_up_is_stuck_only_after_minutes():
    job = waiting_job(counters=False)
    for rank in job.ranks:
        rank.process.backends = []
        change(rank, stacks=[stack(12, Frame(f"{TORCH}/distributed/distributed_c10d.py", 1, "init_process_group"))])
    fall_asleep(job.ranks[3])
    assert said(job) == ("stuck", [3])
    job.ranks[0].process.age_seconds = 40
    assert said(job) == ("unknown", [])


def test_a_programs_names_do_not_drive_the_terminal():
    job = waiting_job()
    fall_asleep(job.ranks[2], stacks=[stack(31, Frame("/home/\x1b[2J.py", 1, "\x1b[31m"))])
    inspection = inspection_of(diagnose(job))
    add_job(inspection, job, {})
    assert "\x1b" not in render(inspection).plain and "\\x1b[2J" in render(inspection).plain


TEXT = """OK
ERROR: Unknown command SET FORMAT json
Errors
======

INCOMPLETE
  Missing communicator data from 1 job process
  Process 103 on node 10.0.0.2 managing GPU 1

Warnings
========

#0-0 (5be0a3c1) MISMATCH
  Communicator ranks have different AllReduce operation counts
  5 ranks have launched up to operation 70
  2 ranks have launched up to operation 69
  Rank 1 -- GPU 1 managed by process 101 on node 10.0.0.1
  Rank 2 -- GPU 0 managed by process 102 on node 10.0.0.2
  Rank 0 has not launched any operations -- GPU 0 managed by process 100 on node 10.0.0.1
"""


def test_ras_in_text_and_in_json_that_lacks_a_comma():
    assert [(each.pid, each.count, each.highest) for each in ras.launches(TEXT)] == [
        *((101, 69, 70), (102, 69, 70), (100, 0, 70), (103, None, 0))
    ]
    answering = {"host": "10.0.0.1", "pid": 100, "nvml_dev": 0, "status": {}, "collective_counts": {"A": 3, "B": 4}}
    silent = {"host": "10.0.0.1", "pid": 101, "nvml_dev": 1, "status": {"unresponsive": True}}
    document = json.dumps(
        {"communicators": [{"hash": "0x1", "ranks": [answering], "missing_ranks": [silent]}]}, indent=2
    )
    for text in (document, document.replace('"nvml_dev": 1,', '"nvml_dev": 1')):
        assert [(each.pid, each.count) for each in ras.launches(f"OK\nOK\n{text}")] == [(100, 7), (101, None)]


def test_ras_is_asked_twice_and_read_to_its_end():
    asked = []

    def serve():
        for _ in range(2):
            with server.accept()[0] as client:
                asked.append(client.recv(1000))
                client.sendall(TEXT.encode())

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        answers = asyncio.run(ras.ask_twice(AskRas(f"127.0.0.1:{server.getsockname()[1]}", 0.1)))
    assert answers == [ras.launches(TEXT)] * 2 and all(query.endswith(b"VERBOSE STATUS\n") for query in asked)


def test_ras_names_a_rank_without_ptrace_but_only_from_counts_that_stand_still():
    job = waiting_job(backend="nccl", counters=False)
    for rank in job.ranks:
        change(rank, stacks=[], holds_gil=None)
    fall_asleep(job.ranks[2], stacks=[])

    def answer(highest, first_pid=100):
        return [Launches("a", "10.0.0.1", first_pid + rank, highest - (rank == 2), highest) for rank in range(4)]

    job.ras = [answer(70), answer(70)]
    assert said(job) == ("stuck", [2])
    job.ras = [answer(70), answer(75)]
    assert said(job) == ("running", [])
    job.ras = [answer(70, first_pid=900), answer(75, first_pid=900)]  # another job's
    assert said(job) == ("unknown", [])


def test_threads_that_spin_for_a_gpu_are_no_sign_of_work():
    job = waiting_job(backend="nccl", counters=False)
    for rank in job.ranks:
        change(rank, state="S", waits_in="futex_do_wait", stacks=[])
    assert said(job) == ("unknown", [])
    for rank in job.ranks:
        rank.process.backends = []  # an old torch names no thread
        change(rank, state="R")
    assert said(job) == ("unknown", [])


def test_on_gpus_a_compilation_is_work_and_a_short_pause_no_hang():
    job = waiting_job(backend="nccl", idle=20)
    fall_asleep(job.ranks[1], waits_in="futex_do_wait")
    assert said(job) == ("unknown", [])
    change(job.ranks[1], childrens_cpu=16)
    assert said(job) == ("busy", [])


def test_work_in_the_background_does_not_excuse_a_rank_for_ever():
    for idle, state in ((90, "busy"), (400, "unknown")):
        job = waiting_job(idle=idle)
        fall_asleep(job.ranks[1], io_bytes=10**7)
        assert said(job) == (state, [])
    job = waiting_job(counters=False)
    for rank in job.ranks:
        change(rank, io_bytes=80)
    fall_asleep(job.ranks[1])
    assert said(job) == ("stuck", [1])


def test_a_member_that_has_left_no_entry_in_its_group():
    job = waiting_job()
    for rank in job.ranks[1:]:
        trail = rank.activity.recorder.trail
        trail.waiting.group, trail.finished = "7", {"0": 20, "7": 20}
    fall_asleep(job.ranks[0], io_bytes=10**9)
    assert said(job) == ("busy", [])
    del job.ranks[0]
    assert said(job) == ("stuck", [0])


def test_a_rank_that_could_not_be_watched_is_not_called_dead():
    job = waiting_job()
    change(job.ranks[3], state="", recorder=None)
    assert said(job) == ("unknown", [])


def test_a_job_that_goes_on_is_not_stuck_whatever_else_is_seen():
    job = waiting_job(backend="nccl")
    for rank in job.ranks:  # each has an entry that is never marked
        change(rank, recorder=recorder(20, "all_reduce", calls=40), stacks=[stack(52, share=0.6)])
    change(job.ranks[0], state="D", waits_in="rpc_wait_bit_killable")
    job.mounts = {"n1": {"/old": False}, "n2": {"/old": True}}
    assert said(job) == ("running", [])
