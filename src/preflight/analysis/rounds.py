"""Reading the rounds of the all-reduce: which count, and who stood out in each."""

from collections import defaultdict
from collections.abc import Collection
from typing import get_args

from preflight.agent.records.ranks import Rank, Stage
from preflight.analysis.findings import Skip
from preflight.analysis.trials import Trial
from preflight.analysis.view import Node
from preflight.facts import Round

_STAGES = get_args(Stage)
VERBS = {"hung": "hung", "crashed": "crashed", "error": "failed"}  # by the kind of a trouble


def cannot_start(node: Node) -> str | None:
    torch, backend = node.facts.torch, node.cluster.smoke_backend
    if torch is None:
        return node.cluster.missing("torch")
    if torch.error:
        return f"torch cannot be imported by {python_of(node)}: {torch.error}"
    if backend not in torch.backends:
        return f"torch {torch.version} of {python_of(node)} was built without {backend}"
    return None


def python_of(node: Node) -> str:
    return node.facts.context.python if node.facts.context else "the interpreter"


def python_is_guessed(node: Node) -> bool:
    return bool(node.job.launch and node.job.launch.python_guessed)


def skip_if_python_is_guessed(node: Node) -> None:
    """What an interpreter lacks says nothing about a job that may use another."""
    if python_is_guessed(node) and node.facts.torch and (reason := cannot_start(node)):
        raise Skip(f"{reason}; the job may use another Python, which --python can name")


def counted(rounds: list[Round], hosts: Collection[str]) -> list[Round]:
    """Without those that failed with another host in them: one that was lost, or whose CUDA is broken."""
    among = set(hosts)
    return [round_ for round_ in unspoilt(rounds) if round_.passed or among.issuperset(round_.ranks)]


def unspoilt(rounds: list[Round]) -> list[Round]:
    """Without those that found a GPU busy on which a failed round had run: its killed rank may still be there."""
    kept: list[Round] = []
    held: set[tuple[str, int]] = set()
    for round_ in rounds:
        ranks = [(host, rank) for host in round_.ranks for rank in round_.ranks[host]] if not round_.passed else []
        if held.isdisjoint((host, rank.local_rank) for host, rank in ranks if _found_busy(rank)):
            kept.append(round_)
        held.update((host, rank.local_rank) for host, rank in ranks if rank.work_seconds)
    return kept


def by_host(rounds: list[Round]) -> dict[str, list[Round]]:
    found = defaultdict(list)
    for round_ in rounds:
        for host in round_.ranks:
            found[host].append(round_)
    return dict(found)


def _found_busy(rank: Rank) -> bool:
    return bool(rank.stage == "cuda" and rank.trouble and "busy or unavailable" in rank.trouble.detail)


def node_trials(rounds: list[Round]) -> list[Trial]:
    of_nodes = (round_ for round_ in rounds if round_.purpose not in ("gpu", "switch"))
    return [Trial(round_.hosts, round_.passed, culprit(round_)) for round_ in of_nodes]


def gpu_trials(rounds: list[Round], host: str) -> list[Trial]:
    """The node's own failures count too: with two GPUs, they are the pair's."""
    return [
        Trial(tuple(str(rank.local_rank) for rank in round_.ranks[host]), round_.passed)
        for round_ in unspoilt([round_ for round_ in rounds if host in round_.ranks])
        if len(round_.ranks) == 1 and round_.ranks[host] and not round_.switch
        if round_.purpose == "gpu" or not round_.passed
    ]


def culprit(round_: Round) -> str | None:
    """The one host that went wrong by itself. Errors and time-outs in a collective are only echoes."""
    hosts = [host for host, ranks in round_.ranks.items() if not ranks or any(map(_own_fault, ranks))]
    return hosts[0] if len(hosts) == 1 else None


def _own_fault(rank: Rank) -> bool:
    if rank.trouble and rank.stage in ("import", "cuda"):
        return True
    if rank.trouble and rank.trouble.kind == "crashed":
        return "signal 6 " not in rank.trouble.detail  # torch aborts whichever rank sees a network error
    return rank.wrong is not None


def first_to_fail(ranks: list[Rank]) -> Rank | None:
    """The rank most likely to be the cause: at fault by itself, else the one that got least far."""
    unfinished = [rank for rank in ranks if rank.stage != "done"]
    return min(
        unfinished,
        key=lambda rank: (not _own_fault(rank), _STAGES.index(rank.stage), rank.trouble is None),
        default=None,
    )


def fate(rank: Rank) -> str:
    where = {
        "import": "before it reached the others",
        "cuda": "while starting CUDA",
        "rendezvous": "on its way to the rendezvous",
        "waiting": "while waiting for the others",
        "init": "while connecting to the others",
    }.get(rank.stage, f"in the {rank.operation}")
    if rank.wrong:
        return f"got a wrong result {where}: {rank.wrong}"
    if rank.trouble is None:
        return f"was stopped {where}"
    return f"{VERBS[rank.trouble.kind]} {where}: {_gist(rank.trouble.detail)[:300]}"


def _gist(error: str) -> str:
    """torch's first line for an error of NCCL's is the same whatever went wrong."""
    return (error.partition("Last error:")[2].strip() or error).partition("\n")[0]


def story(round_: Round, host: str | None = None) -> str:
    """How a round failed, as this host saw it."""
    if host in round_.errors or (round_.errors and not host):
        return round_.errors[host or next(iter(round_.errors))]
    rank = first_to_fail(round_.ranks[host] if host else round_.all_ranks) or first_to_fail(round_.all_ranks)
    return f"a rank {fate(rank)}" if rank else "the round did not finish"


def bandwidths(round_: Round) -> list[tuple[int, float, float]]:
    """Size, algbw and busbw in GB/s, as nccl-tests defines them for an all-reduce."""
    ranks = round_.all_ranks
    factor = 2 * (len(ranks) - 1) / len(ranks) if ranks else 0
    rates = [(timing.size, timing.size / timing.seconds / 1e9) for timing in ranks[0].timings] if ranks else []
    return [(size, algbw, algbw * factor) for size, algbw in rates]


def last_whole(rounds: list[Round]) -> Round | None:
    """The last round over everything that was then fit."""
    return next((round_ for round_ in reversed(rounds) if round_.purpose == "whole"), None)


def proof(rounds: list[Round]) -> Round | None:
    """That round, if it passed. A later failure undoes an earlier pass."""
    last = last_whole(rounds)
    return last if last and last.passed else None


def proofs(rounds: list[Round]) -> list[Round]:
    """Every round over all that was then fit which passed."""
    return [round_ for round_ in rounds if round_.purpose == "whole" and round_.passed]
