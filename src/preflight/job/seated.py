"""The job as its own ranks describe it."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping

from msgspec import structs

from preflight.hook.seat import Seat
from preflight.job.launchers.model import ANY_PORT
from preflight.job.seating import Seating
from preflight.job.spec import BackendChoice, Job, MasterStore, Task
from preflight.job.understood import Understood


def labelled(seats: list[Seat], known: Mapping[str, str]) -> list[Seat]:
    """With one name for each machine. `known` has the names that the user gave, by host name."""
    labels: dict[str, str] = {}
    taken = set()
    for seat in seats:
        if seat.machine not in labels:
            plain = seat.host if re.fullmatch(r"\w[\w.-]{0,200}", seat.host, re.ASCII) else f"rank{seat.rank}"
            label = known.get(seat.host, plain)
            labels[seat.machine] = f"{label}.{len(labels)}" if label in taken else label
            taken.add(label)
    return [dataclasses.replace(seat, host=labels[seat.machine]) for seat in seats]


def agents_in_turn(seating: Seating) -> list[dict[str, Seat]]:
    """A rank of each node, as many times as it takes to try every rank's variables. That is nearly always once."""
    unlike = {
        host: list({seat.settings: seat for seat in reversed(local)}.values())
        for host, local in seating.by_host.items()
    }
    turns = range(max(map(len, unlike.values())))
    return [{host: seats[turn % len(seats)] for host, seats in unlike.items()} for turn in turns]


def seated_job(job: Job, seating: Seating, master_store: MasterStore, agents: Mapping[str, Seat]) -> Job:
    """Of the job as it was described from outside, only the user's expectations stay. `agents` start one each."""
    seats, launch = seating.seats, job.launch or Understood()
    tasks = {
        host: [Task.seeing(number, seat.devices, seat.visible, seat.visible_first) for number, seat in enumerate(local)]
        for host, local in seating.by_host.items()
    }
    # An agent has the GPUs of the rank that started it, so it stands for the ranks that share those.
    gpus = {host: Task.seeing(0, seat.devices, seat.visible, seat.visible_first).gpus for host, seat in agents.items()}
    sharing = {host: sum(task.gpus == gpus[host] for task in local) for host, local in tasks.items()}
    backends: list[BackendChoice] = ["nccl", "auto", "gloo"]
    afar = [seat for seat in seats if seat.master_is == "elsewhere"]
    (master, port), _ = Counter((seat.master, seat.port) for seat in afar or seats).most_common(1)[0]
    return structs.replace(
        job,
        hosts=list(tasks),
        env={},  # each agent has its rank's, so they count as the node's
        nproc_per_node=None,
        ranks_by_host=sharing,
        tasks={host: local for host, local in tasks.items() if sharing[host] < len(local)},
        launch=Understood(launcher=launch.launcher, read=launch.read),
        meeting=None,
        seating=seating,
        inside_follows=False,
        mpi_version=None,
        master_addr=master,
        master_port=port or ANY_PORT,
        master_store=master_store if seating.has_one_master else "any moment",
        backend=min((seat.backend for seat in seats), key=backends.index),
        smoke="off",
        need=None,
    )
