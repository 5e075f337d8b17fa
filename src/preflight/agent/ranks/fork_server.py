"""The process that imports torch once, and then only forks.

It must never touch torch.cuda, a tensor, NCCL or verbs, nor start a thread. One `torch.cuda.is_available()` here
breaks CUDA in every child, and one CPU tensor operation can hang them. All such work belongs in rank.py, which
runs after the fork.
"""

from __future__ import annotations

import asyncio
import functools
import gc
import os
import re
from collections import defaultdict
from typing import Any

from ..burn.burners import Burners
from ..children import RECORDS_FD, Child, describe
from ..probes import sysfs
from ..processes import is_dead, is_stopped
from ..records.burn import EndBurn, ReadBurn, StartBurn
from ..records.ranks import EndRound, ImportTorch, OpenStore, Rank, RunRanks, Torch
from ..serving import serve_parent
from . import rank

_GRACE_SECONDS = 0.5  # after one rank fails, for the others to say how far they got
_EXIT_SECONDS = 20  # until a killed rank is gone, a GPU in exclusive mode is busy for the next
_KEPT_LINES = 5


def main() -> None:
    os.set_inheritable(RECORDS_FD, False)
    gc.disable()  # importing torch makes millions of objects and no garbage
    server = ForkServer(_import_torch())
    burners = Burners(_EXIT_SECONDS)
    gc.freeze()
    gc.enable()
    serve_parent(
        {
            ImportTorch: server.describe_torch,
            OpenStore: server.open_store,
            RunRanks: server.run_ranks,
            EndRound: server.end_round,
            StartBurn: burners.start,
            ReadBurn: burners.read,
            EndBurn: burners.end,
        }
    )


def _import_torch() -> Torch:
    try:
        import torch
        import torch.distributed as dist
    except Exception as error:
        loaded = re.findall(r"/.*/lib[nr]ccl\.so[.\d]*$", sysfs.text("/proc/self/maps") or "", re.MULTILINE)
        return Torch(error=describe(error), libnccl=sorted(set(loaded)))
    # These only say what was compiled in.
    built = {"gloo": dist.is_gloo_available(), "nccl": dist.is_nccl_available()} if dist.is_available() else {}
    backends, hip = [name for name in built if built[name]], torch.version.hip
    return Torch(None, str(torch.__version__), torch.version.cuda or hip, backends, vendor="amd" if hip else "nvidia")


class ForkServer:
    def __init__(self, torch: Torch) -> None:
        self._torch = torch
        self._children: dict[int, list[Child[Any]]] = defaultdict(list)
        self._stores: dict[int, int] = {}  # process ids
        self._ended: dict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def describe_torch(self, _: ImportTorch) -> Torch:
        return self._torch

    async def open_store(self, request: OpenStore) -> int | None:
        store = Child(rank.host_store)
        self._children[request.round].append(store)
        self._stores[request.round] = store.pid
        await store.advance(request.seconds)
        if store.trouble:
            raise RuntimeError(f"torch's store did not start: {store.trouble.detail}")
        return store.latest

    async def run_ranks(self, plan: RunRanks) -> list[Rank]:
        """Answer when every rank is done, one has failed, or the round is ended from outside.

        Ranks stay alive until the round ends, so that none fails because another left early.
        """
        ranks = []
        for offset, local_rank in enumerate(plan.local_ranks):
            state = Rank(plan.first_rank + offset, local_rank)
            child = Child(functools.partial(rank.run, plan, state))
            child.latest = state
            ranks.append(child)
        self._children[plan.round] += ranks
        following = {asyncio.ensure_future(_follow(child, plan)) for child in ranks}
        ended = asyncio.ensure_future(self._ended[plan.round].wait())
        while following and not ended.done():
            done, _ = await asyncio.wait([*following, ended], return_when=asyncio.FIRST_COMPLETED)
            following -= done
            if following and not all(task.result() for task in done):
                await asyncio.wait(following, timeout=_GRACE_SECONDS)
                while _trying_gpus(ranks) and not ended.done():
                    await asyncio.wait([ended], timeout=_GRACE_SECONDS)
                break
        for task in (*following, ended):
            task.cancel()
        states, store = [_final_state(child) for child in ranks], self._stores.pop(plan.round, None)
        if store and (is_stopped(store) or is_dead(store)) and any(state.stage != "done" for state in states):
            raise RuntimeError(f"the process of torch's store {'died' if is_dead(store) else 'was stopped'}")
        return states

    async def end_round(self, request: EndRound) -> None:
        self._ended[request.round].set()
        await asyncio.sleep(0.01)  # let run_ranks answer first, or it would report our killing as a crash
        await asyncio.gather(*(child.end(_EXIT_SECONDS) for child in self._children.pop(request.round, [])))


def _trying_gpus(ranks: list[Child[Rank]]) -> bool:
    """Whether CUDA failed on one GPU and is still starting on another, which will tell a bad card from a bad job."""
    states = {(child.latest.stage, bool(child.trouble or child.latest.trouble)) for child in ranks if child.latest}
    return ("cuda", True) in states and not states.isdisjoint({("import", False), ("cuda", False)})


async def _follow(child: Child[Rank], plan: RunRanks) -> bool:
    """Whether the rank got to the end."""
    while (state := child.latest) and state.stage != "done" and not (state.wrong or state.trouble):
        if not await child.advance(plan.patience[state.stage]):
            return False
    return bool(state and state.stage == "done")


def _final_state(child: Child[Rank]) -> Rank:
    state, lines = child.latest, child.output
    assert state
    state.trouble = state.trouble or child.trouble
    state.warnings = [line[:500] for line in lines if "NCCL WARN" in line][:_KEPT_LINES]
    if network := re.search(r"NCCL INFO Using network (.+)", "\n".join(lines)):
        state.network = network[1].strip()
    if state.trouble and state.trouble.kind == "crashed":
        state.output = [line[:500] for line in lines if "NCCL INFO" not in line][-_KEPT_LINES:]
    return state
