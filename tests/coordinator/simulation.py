"""The real all-reduce step and rules, with ranks that are simulated on a clock that jumps over every wait."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from typing import get_args

from preflight.agent.records.ranks import EndRound, OpenStore, Rank, Stage, Timing, Torch
from preflight.agent.records.wire import Trouble
from preflight.coordinator import smoke
from preflight.facts import Facts
from tests.facts import Scene, node
from tests.simulation import fleet_of, run_jumping

FOR_EVER = float("inf")
HEALTHY = {"cuda": 5, "first collective": 10}  # seconds


@dataclass
class Attempt:
    """A round, as a fault sees it."""

    number: int
    gpus: dict  # by host, the local ranks
    switch: str | None


@dataclass
class Outcome:
    """What becomes of a round's ranks."""

    seconds: dict = field(default_factory=dict)  # by stage, where it differs from a healthy one
    error: tuple = (None, "")  # the stage that ends in one, and its text
    warning: str | None = None


class SimulatedRanks:
    """`fault` is given each Attempt, and returns an Outcome unless that goes well."""

    def __init__(self, fault, network="IB"):
        self.work_seconds = {}  # by host and local rank, where it differs from a healthy GPU's
        self._fault, self._network = fault, network
        self._gpus = defaultdict(dict)

    async def answer(self, host, request):
        if isinstance(request, OpenStore):
            return 1
        if isinstance(request, EndRound):
            return None
        self._gpus[request.round][host] = request.local_ranks
        await asyncio.sleep(0.001)  # for the round's other hosts to be known
        outcome = self._fault(Attempt(request.round, self._gpus[request.round], request.switch)) or Outcome()
        passed, trouble, planned, waited = {}, None, HEALTHY | outcome.seconds, 0
        for stage in get_args(Stage)[:-1]:
            seconds, limit = planned.get(stage, 0), request.patience[stage]
            waited += min(seconds, limit)
            if seconds > limit:
                trouble = Trouble("hung", f"no answer in {limit:.0f} s")
            elif stage == outcome.error[0]:
                trouble = Trouble("error", outcome.error[1])
            if trouble:
                break
            passed[stage] = seconds
        await asyncio.sleep(waited)
        said = {"network": self._network, "warnings": [outcome.warning] if outcome.warning else [], "seconds": passed}
        if not trouble:
            stage, said["timings"] = "done", [Timing(size, size / 1e11) for size in request.sizes]
            said["collectives"] = ["broadcast", "all-gather", "reduce-scatter"] * request.collectives
        ranks = [
            Rank(request.first_rank + offset, local, stage, "all-reduce", trouble, **said)
            for offset, local in enumerate(request.local_ranks)
        ]
        for rank in ranks if "cuda" in passed else ():
            rank.work_seconds, rank.work_correct = self.work_seconds.get((host, rank.local_rank), 0.01), True
        return ranks


class Simulation:
    def __init__(self, nodes, gpus, fault, network="IB", **job):
        self.scene = Scene(nodes, smoke="nccl", **job)
        self.scene.nodes.update({f"n{number}": node(number, gpus) for number in range(1, nodes + 1)})
        for facts in self.scene.nodes.values():
            facts.torch = Torch(None, "2.9.0", "12.4", ["nccl"])
        self._ranks = SimulatedRanks(fault, network)

    def run(self):
        scene = self.scene
        scene.report()  # fills in the trials of RDMA
        fleet = fleet_of(scene.job, self._ranks.answer, Facts(scene.nodes, scene.measurements))
        fleet.gathered = dict.fromkeys(fleet.wanted.difference(smoke.all_reduce.adds), 0)
        self.seconds, self.report = run_jumping(smoke.all_reduce.run(fleet)), scene.report()
        self.switches = list(dict.fromkeys(each.switch for each in scene.measurements.rounds if each.switch))
        return self
