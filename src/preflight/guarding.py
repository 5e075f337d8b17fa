"""`preflight.guard()`: the check from inside, where no `preflight run` stands in front of the job.

Every rank imports this, so it leaves out the checks, which only the coordinator needs.
"""

import contextlib
import itertools
import json
import os
import socket
import sys
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from preflight.agent import tcp
from preflight.hook.seat import Seat
from preflight.hook.ticket import CONNECT_SECONDS, VARIABLE, Ticket, connect, hooked
from preflight.hook.watch import refuse
from preflight.hook.wrapping import GUARDED, wrap
from preflight.job.seating import patience
from preflight.transport.bundle import Bundle
from preflight.transport.summon import summon, ticket_for


def guard(*, peer_timeout: float | None = None, skip: str | Iterable[str] = (), strict: bool = False) -> None:
    """Check the job just before its `init_process_group`. On a failure every rank exits with status 125.

    The options are those of `preflight run`. Under a `run` that checks from inside, its own hold.
    """
    from torch.distributed import distributed_c10d as c10d

    if VARIABLE not in os.environ:  # through the variables it also reaches ranks that this process spawns
        options = {"skip": [skip] if isinstance(skip, str) else list(skip), "strict": strict}
        options |= {} if peer_timeout is None else {"peer_timeout": peer_timeout}
        os.environ.update(hooked(os.environ, GUARDED + json.dumps(options)))
    original = c10d.init_process_group
    wrap(c10d)
    for module in list(sys.modules.values()):  # also those that have imported it by name
        names = getattr(module, "__dict__", {})
        if names.get("init_process_group") is original:
            names["init_process_group"] = c10d.init_process_group


def agree_on_a_coordinator(seat: Seat, given_store: Any) -> tuple[Ticket, object]:
    """The first rank to reach the job's store starts one. That store must be kept until the job has it too."""
    options = json.loads(os.environ[VARIABLE].removeprefix(GUARDED))
    # torch may leave a store's file behind when ranks close it together, and does when they are stopped.
    own_file = f"{seat.file}.preflight" if seat.file else None
    store = given_store or _open_store(seat, own_file, patience(seat, options.get("peer_timeout")))
    seat.store_is_up = bool(seat.master)
    agent, deadline = Bundle({}), time.monotonic() + CONNECT_SECONDS
    for key in map("preflight/{}".format, itertools.count()):  # a restarted job's store still has the old ones
        if is_first := store.add(f"{key}/asked", 1) == 1:
            store.set(key, summon(tcp.bind(0), options, own_file=own_file).invitation)
        store.wait([key], timedelta(seconds=CONNECT_SECONDS))
        ticket = ticket_for(store.get(key).decode(), agent)
        with contextlib.suppress(ConnectionError), connect(ticket):
            return ticket, store
        if is_first or time.monotonic() > deadline:
            break
    raise ConnectionError("it cannot reach the rank that coordinates")


def _open_store(seat: Seat, file: str | None, seconds: float) -> Any:
    from torch.distributed import FileStore, TCPStore

    if file:
        return FileStore(file, seat.world_size)
    listens = seat.rank == 0 and not seat.store_is_up
    if not listens:
        _wait_for_the_master(seat, seconds)
    timeout = timedelta(seconds=CONNECT_SECONDS)
    return TCPStore(
        seat.master, seat.port, is_master=listens, timeout=timeout, wait_for_workers=False, multi_tenant=True
    )


def _wait_for_the_master(seat: Seat, seconds: float) -> None:
    """As the job itself would. Without the master there is no coordinator to ask, so this rank speaks for itself."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            socket.create_connection((seat.master, seat.port or 0), timeout=min(seconds, CONNECT_SECONDS)).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                refuse(
                    f"rank {seat.rank} on {seat.host} could not reach the master at {seat.master}:{seat.port} in "
                    f"{seconds:.0f} s ({error}); check that rank 0 runs there, and that the port is open"
                )
        time.sleep(0.1)
