"""How long a round's ranks may take over each stage.

A start-up that hangs looks just like one that is slow, so only a start-up that was seen shortens the wait for the next.
A transfer that hangs is told at once: every rank has launched its kernel, and 256 KiB take milliseconds.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import get_args

from preflight.agent.records.ranks import Stage
from preflight.facts import Round
from preflight.job.spec import Backend

STARTUP_SECONDS = 120  # healthy nodes have taken 55 s to load NCCL's kernels
_STARTUP_SECONDS_PER_RANK = 0.05  # and a few thousand ranks 150 s to connect
_BANDWIDTH_SECONDS = 60
_SHORTEST_SECONDS = 30
_TIMES_AS_LONG = 3  # as a stage was seen to take

_RESULT_SECONDS = 20
_RESULT_SECONDS_BETWEEN_NODES = 40  # InfiniBand reports its errors only after 30 s
_RESULT_SECONDS_AGAIN = 10
_RESULT_SECONDS_PER_RANK = 0.01

_GLOO_SECONDS = 10
_GLOO_SECONDS_PER_RANK = 0.25  # it connects every pair of ranks

_LEARNT: tuple[Stage, ...] = ("first collective", "collectives", "bandwidth")


class Precedents:
    """The rounds so far, filed so that a small group needn't go through those of all others."""

    def __init__(self) -> None:
        self.by_host: dict[str, list[Round]] = defaultdict(list)
        self._order: dict[int, int] = {}  # by each round's id
        self._ever_larger: dict[Stage, list[Round]] = defaultdict(list)  # the first of each size to get through it

    def add(self, round_: Round) -> None:
        self._order[id(round_)] = len(self._order)
        for host in round_.ranks:
            self.by_host[host].append(round_)
        for stage in _LEARNT if round_.purpose != "gpu" and not round_.switch else ():
            known = self._ever_larger[stage]
            if (not known or len(round_.ranks) > len(known[-1].ranks)) and _took_its_master(round_, stage):
                known.append(round_)

    def longest_seen(self, stage: Stage, hosts: Collection[str]) -> float | None:
        """What the stage took at most, if each of these hosts has got through it, and so has a group as large."""
        group = tuple(hosts)
        # With a path turned off it may be quicker. That counts only for the group that has failed with the path on.
        switched = {id(each): each for each in self.by_host[group[0]] if each.switch and each.hosts == group}
        as_large = [
            each
            for each in (*self._ever_larger[stage], *switched.values())
            if each.purpose != "gpu" and len(each.ranks) >= len(group) and _took_its_master(each, stage)
        ]
        if not as_large:
            return None
        longest = max(_took_its_master(min(as_large, key=lambda each: self._order[id(each)]), stage))
        for host in group:
            alike = (each for each in self.by_host[host] if each.purpose != "gpu")
            seen = [s for each in alike if not each.switch or id(each) in switched for s in _took(each, host, stage)]
            if not seen:
                return None
            longest = max(longest, *seen)
        return longest


def _took(round_: Round, host: str, stage: Stage) -> list[float]:
    """Each of the host's ranks, if all got through."""
    seconds = [rank.seconds[stage] for rank in round_.ranks[host] if stage in rank.seconds]
    return seconds if len(seconds) == len(round_.ranks[host]) else []


def _took_its_master(round_: Round, stage: Stage) -> list[float]:
    return _took(round_, next(iter(round_.ranks)), stage)


def patience(backend: Backend, group: Mapping[str, list[int]], earlier: Precedents) -> dict[Stage, float]:
    ranks = sum(map(len, group.values()))
    if backend == "nccl":
        seconds = _for_nccl(group, ranks, earlier)
    else:
        seconds = dict.fromkeys(get_args(Stage), _GLOO_SECONDS + _GLOO_SECONDS_PER_RANK * ranks)
    # The rank that is late must reach its own deadline first.
    return seconds | {"waiting": 3 * seconds["cuda"], "launched": 3 * seconds["first collective"]}


def _for_nccl(hosts: Collection[str], ranks: int, earlier: Precedents) -> dict[Stage, float]:
    seconds: dict[Stage, float] = dict.fromkeys(get_args(Stage), STARTUP_SECONDS)
    seconds["bandwidth"] = _BANDWIDTH_SECONDS
    result = _RESULT_SECONDS_BETWEEN_NODES if len(hosts) > 1 else _RESULT_SECONDS
    reached = {rank.stage for host in hosts for round_ in earlier.by_host[host] for rank in round_.ranks[host]}
    if reached - {"done"}:
        for stage in _LEARNT:
            if (seen := earlier.longest_seen(stage, hosts)) is not None:
                seconds[stage] = min(seconds[stage], max(_SHORTEST_SECONDS, _TIMES_AS_LONG * seen))
    if "first result" in reached:
        result = _RESULT_SECONDS_AGAIN  # the first to stop there had the time to say why
    seconds = {stage: limit + _STARTUP_SECONDS_PER_RANK * ranks for stage, limit in seconds.items()}
    return seconds | {"first result": result + _RESULT_SECONDS_PER_RANK * ranks}
