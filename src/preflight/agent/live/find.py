"""Which processes are ranks. Their threads' names say so, and the launcher's variables say which."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import time
from typing import Iterator

from ..probes import sysfs
from ..records.live import RankProcess
from . import procfs
from .procfs import Process, in_time, processes

# The rest of an environment may hold secrets.
_VARIABLES = re.compile(
    r"(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|TORCHELASTIC_RUN_ID|NCCL_RAS_ADDR|PREFLIGHT_START"
    r"|SLURM_(JOB_ID|STEP_ID|PROCID|STEP_NUM_TASKS)|OMPI_COMM_WORLD_(RANK|SIZE)|PMIX_NAMESPACE|PMI_(RANK|SIZE)"
)
_NUMBERS = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_OWN_ADDRESS = re.compile(r"([\d.]+)\n +/32 host LOCAL")
_LAUNCHER = "pt_elastic"
_SECONDS_TO_READ = 2


def find_ranks() -> Iterator[list[RankProcess]]:
    everyone = {process.pid: process for process in processes() if process.state != "Z"}
    backends = {pid: procfs.backends(process) for pid, process in everyone.items()}
    # Until it has a process group, a rank is a Python of its own with a number.
    likely = [
        process
        for pid, process in everyone.items()
        if backends[pid] or (_is_python(pid) and not process.only_forked and process.name != _LAUNCHER)
    ]
    details = dict(zip((process.pid for process in likely), in_time(_details, likely, _SECONDS_TO_READ)))
    found = {}
    now = time.clock_gettime(time.CLOCK_BOOTTIME)  # once: ages give the order of starts, which may be one tick apart
    for process in likely:
        env, program, has_torch = details[process.pid] or (None, "", False)
        numbered = env and any(name in env for name in _NUMBERS) and ("RANK" in env or has_torch)
        if (backends[process.pid] or numbered) and "PREFLIGHT_START" not in (env or ()):  # that marks our own
            found[process.pid] = _described(process, backends[process.pid], env, program, now)
    yield _without_helpers(found, everyone)


def _is_python(pid: int) -> bool:
    return (sysfs.link_name(f"/proc/{pid}/exe") or "").startswith("python")


def _details(process: Process) -> tuple[dict[str, str] | None, str, bool]:
    """These files wait for a lock that a stuck process may hold."""
    folder = f"/proc/{process.pid}"
    environ = sysfs.text(folder, "environ")
    pairs = (entry.partition("=")[::2] for entry in (environ or "").split("\0"))
    env = None if environ is None else {name: value for name, value in pairs if _VARIABLES.fullmatch(name)}
    commands = (sysfs.text(f"/proc/{pid}/cmdline") or "" for pid in (process.pid, process.parent))
    scripts = (word for command in commands for word in command.split("\0") if word.endswith(".py"))
    return env, os.path.basename(next(scripts, "")), "libtorch" in (sysfs.text(folder, "maps") or "")


def _described(
    process: Process, backends: list[str], env: dict[str, str] | None, program: str, now: float
) -> RankProcess:
    status = sysfs.fields(f"/proc/{process.pid}/status")
    user = status.get("Uid", "?").split()[0]
    with contextlib.suppress(KeyError, ValueError):
        user = pwd.getpwuid(int(user)).pw_name
    in_cgroup = re.search(r"/job_(\d+)/", sysfs.text(f"/proc/{process.pid}/cgroup") or "")
    routes = sysfs.text(f"/proc/{process.pid}/net/fib_trie") if "nccl" in backends else None
    return RankProcess(
        process.pid,
        process.parent,
        user,
        round(now - process.started, 2),
        backends,
        env,
        program,
        in_cgroup[1] if in_cgroup else (env or {}).get("SLURM_JOB_ID"),
        int(status.get("NSpid", str(process.pid)).split()[-1]),
        sorted(set(_OWN_ADDRESS.findall(routes or ""))),
    )


def _without_helpers(found: dict[int, RankProcess], everyone: dict[int, Process]) -> list[RankProcess]:
    """Launchers above a rank and workers below it have its variables too."""

    def above(pid: int) -> Iterator[RankProcess]:
        for _ in range(len(everyone)):
            if (pid := everyone[pid].parent) not in everyone:
                return
            if pid in found:
                yield found[pid]

    def numbers(rank: RankProcess) -> list[str | None]:
        return [(rank.env or {}).get(name) for name in _NUMBERS]

    helpers = set()
    for rank in found.values():
        for ancestor in above(rank.pid):
            if not ancestor.backends and (rank.backends or numbers(rank) != numbers(ancestor)):
                helpers.add(ancestor.pid)
            elif not rank.backends and numbers(rank) == numbers(ancestor):
                helpers.add(rank.pid)
    return [rank for pid, rank in found.items() if pid not in helpers]
