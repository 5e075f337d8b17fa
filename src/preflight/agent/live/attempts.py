"""The processes of a job that `run --watch` started. Nothing is ended without evidence that it is one of them."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Collection, Iterator

from ..probes import sysfs
from ..records.live import MARK, Attempts, Cleared, RankProcess
from .find import find_ranks
from .procfs import Process, in_time, process, processes
from .window import SECONDS_TO_DUMP, save_dump

_SECONDS_TO_READ = 2
_GRACE_SECONDS = 1
_DYING_SECONDS = 20  # giving back GPUs and hundreds of gigabytes takes a while
_STRANGERS_SECONDS = 5  # in which they may follow their launcher and their peers
_PAUSE_SECONDS = 0.02


def members(attempts: Attempts, known: Collection[int] = ()) -> list[Process]:
    """Those that carry the mark or came through one of the job's logins, the `known`, and all of their children."""
    if sysfs.link_name("/proc/self") != str(os.getpid()):
        return []  # the numbers in another namespace's /proc mean other processes
    born = time.clock_gettime(time.CLOCK_BOOTTIME) - attempts.age_seconds
    young = [each for each in processes() if each.started >= born and each.pid != os.getpid() and _lives(each)]
    signs = {f"{MARK}={attempts.mark}", *(f"SSH_CONNECTION={login}" for login in attempts.logins)}
    signs.discard(f"SSH_CONNECTION={os.environ.get('SSH_CONNECTION')}")  # we may have got a port that it once had

    def shows_a_sign(each: Process) -> bool:
        return not signs.isdisjoint((sysfs.text(f"/proc/{each.pid}/environ") or "").split("\0"))

    shown = in_time(shows_a_sign, young, _SECONDS_TO_READ)
    found = [each for each, sign in zip(young, shown) if sign or each.pid in known]
    for member in found:
        found += [each for each in young if each.parent == member.pid and each not in found]
    return found


def _lives(each: Process) -> bool:
    """The first thread may be dead while others still hold the sockets and the GPUs."""
    return each.state != "Z" or each.threads > 1


def ranks_of(attempts: Attempts) -> Iterator[list[RankProcess]]:
    """All ranks, each with what is known of whose it is."""
    ranks, ours = next(find_ranks()), {member.pid for member in members(attempts)}
    for rank in ranks:
        rank.is_watched = True if rank.pid in ours else None if _could_be_of(attempts, rank) else False
    yield ranks


def _could_be_of(attempts: Attempts, rank: RankProcess) -> bool:
    user = sysfs.fields(f"/proc/{rank.pid}/status").get("Uid", "").partition("\t")[0]
    fits = rank.age_seconds <= attempts.age_seconds and attempts.slurm_job in (None, rank.slurm_job)
    return attempts.may_be_unmarked and fits and user in ("0", str(os.getuid()))  # root, as under Docker


def save_dumps(attempts: Attempts, folder: str) -> Iterator[int]:
    pids = [rank.pid for rank in next(ranks_of(attempts)) if rank.is_watched]
    yield sum(map(bool, in_time(lambda pid: save_dump(pid, folder), pids, SECONDS_TO_DUMP)))


def end(attempts: Attempts, known: Collection[int] = ()) -> list[int]:
    """Returns those that are still there. It looks again until none is left, since a launcher may start new ones."""
    started, told = time.monotonic(), set()
    while (left := members(attempts, known)) and time.monotonic() < started + _DYING_SECONDS:
        known = {member.pid for member in left}
        for pid in known:
            with contextlib.suppress(OSError):  # gone, or another user's
                if time.monotonic() > started + _GRACE_SECONDS:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in told:
                    os.kill(pid, signal.SIGTERM)
                    os.kill(pid, signal.SIGCONT)
        told |= known
        time.sleep(_PAUSE_SECONDS)
    return [member.pid for member in left]


def clear(attempts: Attempts) -> Iterator[Cleared]:
    """Only a rank that is known to be the job's clears the others of doubt: a container outlives its client."""
    ranks = next(ranks_of(attempts)) if attempts.may_be_unmarked else []
    doubtful = [rank.pid for rank in ranks if rank.is_watched is None and not any(each.is_watched for each in ranks)]
    survivors = end(attempts)
    deadline = time.monotonic() + _STRANGERS_SECONDS
    while doubtful := [pid for pid in doubtful if (each := process(pid)) and _lives(each)]:
        if time.monotonic() > deadline:
            break
        time.sleep(_PAUSE_SECONDS)
    yield Cleared(survivors, doubtful)
