"""Did each device compute rightly, and keep what was written to its memory?"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from preflight.analysis.burn import Burnt, devices_by_kind, devices_of
from preflight.analysis.findings import JOB, NODE, Finding, Status, Unknown, fail, unknown
from preflight.analysis.rounds import VERBS
from preflight.analysis.view import MIN_TO_COMPARE, Cluster, Node, remembered
from preflight.facts import EVERYTHING
from preflight.judging.declare import node_check
from preflight.rules.burn.common import AFTER, NEEDS, each_device, gave_out, replace_it, wrong_results
from preflight.rules.burn.errors import errors
from preflight.units import duration, size

# No library promises to sum these exactly, although those that we know do.
_NARROW_TYPES = ("bf16", "fp16", "tf32")


@node_check("burn.memory", "Do patterns read back from most of the device's memory?",
    blames=[NODE, JOB], needs=[*NEEDS, "burn_memory"], after=AFTER, consults=[errors], disturbs=EVERYTHING,
    headline=2)  # fmt: skip
def memory(node: Node) -> Iterator[Finding]:
    """Scrambled addresses, plain addresses, zeros and alternate bits, each followed by its complement. The patterns
    grow until they fill all but a twentieth of a GPU's memory, or all but a quarter of the host's. A short run covers
    less, and the pass says how much. ECC hides single flips, which are counted as errors instead."""

    def judge(device: Burnt) -> Finding | None:
        return wrong_results(device, lambda each: each.state.memory, "readings of patterned memory")

    def fine() -> str:
        if not _patterned(node)[0]:
            raise Unknown("no pattern was read back")
        least, whole = _least_patterned(node.cluster)
        return f"patterns read back from at least {size(least)} of {size(whole)}"

    yield from each_device(node, judge, fine, [errors])


def _patterned(node: Node) -> tuple[int, int]:
    """Bytes, and of how many: on its worst GPU, or in all of the host's memory."""
    states = [device.state for device in devices_of(node)]
    if node.cluster.smoke_backend == "nccl":
        return min((state.patterned_bytes, state.memory_bytes) for state in states)
    return sum(state.patterned_bytes for state in states), states[0].memory_bytes


@remembered
def _least_patterned(cluster: Cluster) -> tuple[int, int]:
    return min(_patterned(node) for node in _finished(cluster))


def _finished(cluster: Cluster) -> list[Node]:
    return [node for node in cluster.nodes if {device.state.stage for device in devices_of(node)} == {"done"}]


@node_check("burn.correct", "Known answers, repeatable bits, and agreement between devices, in every number type?",
    blames=[NODE, JOB], needs=NEEDS, after=AFTER, consults=[errors, memory], disturbs=EVERYTHING,
    headline=1)  # fmt: skip
def correct(node: Node) -> Iterator[Finding]:
    """Every product is compared bit for bit: with an exact answer, or with the first product of the same random
    numbers. That first one must be the same on all devices of one model and software; it takes three that agree to
    name another. A device that crashes or hangs fails too. What no device gets right is blamed on the software. A pass
    says what ran, and is no proof that a device never errs."""

    def judge(device: Burnt) -> Finding | None:
        return _own_evidence(device) or _stopped(device) or _odd_one_out(device)

    def fine() -> str:
        types = ", ".join(devices_of(node)[0].state.known)
        return f"no wrong bit in {duration(_shortest_load(node.cluster))} of {types} and softmax"

    yield from each_device(node, judge, fine, [errors, memory])


@remembered
def _shortest_load(cluster: Cluster) -> float:
    return min(device.state.seconds for node in _finished(cluster) for device in devices_of(node))


def _own_evidence(device: Burnt) -> Finding | None:
    found = []
    for name in device.state.known:
        what = f"{name} products with a known answer"
        if finding := wrong_results(device, lambda each: each.state.known.get(name), what):  # noqa: B023
            if finding.blame is JOB and name in _NARROW_TYPES:
                finding.status = Status.WARN
            found.append((name, finding))
    for name in device.state.repeated:
        what = f"repetitions of one {name} {'product' if name in device.state.known else 'call'}"
        if finding := wrong_results(device, lambda each: each.state.repeated.get(name), what):  # noqa: B023
            found.append((name, finding))
    if not found:
        return None
    first, gravest = min(found, key=lambda each: (each[1].blame is not NODE, each[1].status.urgency))
    if others := dict.fromkeys(name for name, _ in found if name != first):
        gravest.evidence["also wrong in"] = ", ".join(others)
    # A warning about the library must not hide what is wrong with this device.
    return gravest if gravest.status is Status.FAIL else _stopped(device) or _odd_one_out(device) or gravest


def _stopped(device: Burnt) -> Finding | None:
    state = device.state
    if not (state.trouble and gave_out(device)):
        return None
    verb = VERBS[state.trouble.kind]
    said = state.trouble.detail.partition("\n")[0][:300]
    peers = devices_by_kind(device.node.cluster)[device.kind]
    if any(peer.state.seconds > state.seconds and not peer.state.failed_alone for peer in peers):
        return fail(NODE, f"{verb} after {duration(state.seconds)} of load: {said}", replace_it(device))
    fix = "run it again beside a node that is known to be good, or with another release of torch"
    return fail(JOB, f"the load {verb}, and no like device got further: {said}", fix, hosts=[device.node.name])


def _ballot(device: Burnt, name: str) -> Hashable:
    return device.kind, device.driver, name, device.state.digests[name].inputs


@remembered
def _votes(cluster: Cluster) -> dict[Hashable, Counter[str]]:
    """A device that is known to err has no vote, unless all do."""
    votes: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for devices in devices_by_kind(cluster).values():
        for device in [device for device in devices if not device.state.has_erred] or devices:
            for name, digests in device.state.digests.items():
                votes[_ballot(device, name)][digests.result] += 1
    return votes


def _odd_one_out(device: Burnt) -> Finding | None:
    node = device.node
    for name, digests in device.state.digests.items():
        votes = _votes(node.cluster).get(_ballot(device, name), Counter())
        if len(votes) < 2:
            continue
        usual, agreeing = votes.most_common(1)[0]
        if agreeing < MIN_TO_COMPARE or 2 * agreeing <= votes.total():
            summary = f"like devices get different bits from the same {name} work, and too few agree to tell which errs"
            return unknown(summary, fix="run it again beside more nodes of this kind", hosts=[node.name])
        if digests.result == usual:
            continue
        beside = [other.state.digests.get(name) for other in devices_of(node)]
        if device.gpu and len(beside) > 1 and all(other == digests for other in beside):
            summary = f"its GPUs all get the same {name} bits, but not those of other nodes, so its software may differ"
            return fail(JOB, summary, "compare its torch and its GPU libraries with theirs", hosts=[node.name])
        summary = f"gets other bits from the same {name} work than {agreeing} like devices, which agree"
        return fail(NODE, summary, replace_it(device))
    return None
