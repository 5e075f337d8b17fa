"""Weighing the story's clues to one cause. Nothing here does I/O."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from preflight.agent.records.gpu import VendorName
from preflight.explain.causes import ADVICE, Advice, advice_for
from preflight.explain.collectives.dumps import Dumps
from preflight.explain.collectives.from_dumps import with_dumps
from preflight.explain.model import Cause, Evidence, Explanation, Unread
from preflight.explain.notes import Notes
from preflight.explain.patterns import Clue, Weight
from preflight.explain.story import EXITED, Story
from preflight.explain.watchdog import Conclusion
from preflight.job.hosts import fold
from preflight.job.inputs import UsageError
from preflight.job.seating import ranks_named

_MAX_EVIDENCE = 5
_MAX_NAMES = 60  # characters of ranks and hosts in a headline
_OF_ONE_PROCESS = ("killed", "storage", "shm", "open-files", "process-limit")


@dataclass
class _Answer:
    conclusion: Conclusion
    deciding: list[Clue]
    clues: list[Clue]  # all that were weighed


def explain_lines(lines: Iterable[str], vendor: VendorName | None = None) -> Explanation:
    """Of one log, whose lines may keep their ends."""
    return explain_logs(
        [("-", (line.removesuffix("\n").encode(errors="replace") + b"\n" for line in lines))], vendor=vendor
    )


def explain_logs(
    logs: Iterable[tuple[str, Iterable[bytes]]], dumps: Dumps | None = None, vendor: VendorName | None = None
) -> Explanation:
    """Of one job's logs, each a name and its bytes in chunks of any size."""
    notes = Notes()
    for name, chunks in logs:
        notes.read(name, chunks)
    notes.unread += dumps.unread if dumps else []
    if notes.unread and not (notes.has_text or (dumps and dumps.by_rank)):
        raise UsageError(f"cannot read {notes.unread[0].file}: {notes.unread[0].reason}")
    story = Story(notes)
    answer = _answer(story, notes)
    conclusion, deciding = answer.conclusion, answer.deciding
    cause, advice = _advice(answer, notes.unread, vendor or notes.setting.vendor(deciding))
    ranks, hosts = conclusion.ranks, _culprit_hosts(answer, story)
    if cause == "no-interface":
        ranks = []  # all of a node's ranks have its interfaces, whichever spoke first
    stated = bool(deciding) and not all(clue.signature.likely for clue in deciding)
    others: list[Cause] = [clue.signature.cause for clue in answer.clues if clue.signature.weight >= Weight.NETWORK]
    explanation = Explanation(
        cause=cause,
        blame=advice.blame,
        confidence="certain" if conclusion.certain or stated else "likely",
        summary=conclusion.summary or _headline(advice, ranks, hosts, deciding),
        ranks=ranks,
        hosts=hosts,
        evidence=_few(conclusion.evidence),
        fix=(notes.setting.uses_only_gloo and advice.gloo_fix) or advice.fix,
        checks=[],
        also=[other for other in dict.fromkeys(others) if other != cause],
        collectives=notes.watchdogs.table(),
        survived=_few(clue.evidence for clue in story.survived if clue.error),
        unread=notes.unread,
    )
    return with_dumps(explanation, dumps, story.cast.host_of) if dumps and dumps.by_rank else explanation


def _answer(story: Story, notes: Notes) -> _Answer:
    """An error that may have been survived counts unless the rest of the log has a culprit that it can't explain."""
    doubtful = [clue for clue in story.clues if clue.caught or clue.went_on]
    if doubtful:
        answer = _weigh([clue for clue in story.clues if not (clue.caught or clue.went_on)], story, notes)
        ranks, deciding = answer.conclusion.ranks, answer.deciding
        if any(clue.stamped and clue.signature.weight >= Weight.CRASH for clue in deciding):
            return answer
        if answer.conclusion.cause == "killed":
            explained = any(clue.speaker.rank in ranks for clue in doubtful)
        else:
            explained = any(story.could_be_from(clue, rank) for clue in doubtful for rank in ranks[:_MAX_EVIDENCE])
        if ranks and not explained:
            return answer
    return _weigh(story.clues, story, notes)


def _weigh(told: list[Clue], story: Story, notes: Notes) -> _Answer:
    clues = [*story.told_by(told), *notes.roll_calls.clues(), *notes.setting.clues()]
    clues = [clue for clue in clues if not notes.setting.refutes(clue)]
    deciding = _deciding(clues)
    conclusion = _conclusion(deciding, notes)
    if conclusion.cause in ("unreachable", "rdma-link"):
        # The watchdog ends the ranks of a program that disagrees with itself, and their peers then lose them.
        collectives = notes.watchdogs.conclusion(notes.world_size)
        if collectives.cause == "desync" and collectives.certain:
            deciding, conclusion = [], collectives
    ruled_out: set[Cause] = set()
    while reasons := _reasons_for(
        conclusion, deciding, [clue for clue in clues if clue.signature.cause not in ruled_out]
    ):
        ruled_out |= {conclusion.cause, reasons[0].signature.cause}
        symptom = conclusion.evidence[:1]
        deciding, conclusion = reasons, _conclusion(reasons, notes)
        conclusion.evidence = conclusion.evidence[: _MAX_EVIDENCE - 1] + symptom
    answer = _Answer(conclusion, deciding, clues)
    return answer if conclusion.ranks or notes.watchdogs.table() else _with_culprits(answer, told, story, notes)


def _with_culprits(answer: _Answer, told: list[Clue], story: Story, notes: Notes) -> _Answer:
    """Older torch prints no rank, nor does a rank that hangs or is killed. The launcher and the other ranks tell."""
    conclusion, deciding = answer.conclusion, answer.deciding
    cause = conclusion.cause
    own = bool(deciding) and deciding[0].signature.own_fault
    lost_the_store = cause == "rendezvous" and deciding[0].signature.weight is Weight.VAGUE
    if own and (cause in _OF_ONE_PROCESS or ADVICE[cause].blame == "application"):
        authors = story.authors(deciding, told) or {rank for clue in story.unheard(told) for rank in _culprits(clue)}
        conclusion.ranks = sorted(authors)
    elif (cause in ("timeout", "unknown") or lost_the_store) and (unheard := story.unheard(told)):
        return _Answer(_conclusion(unheard, notes), unheard, answer.clues)
    return answer


def _deciding(clues: list[Clue]) -> list[Clue]:
    """The heaviest clue, and the others of its cause and weight."""
    first = max(clues, key=lambda clue: clue.signature.weight, default=None)
    if first is None or first.signature.weight is Weight.HINT:
        return []
    kind = attrgetter("signature.cause", "signature.weight")
    return [clue for clue in clues if kind(clue) == kind(first)]


def _reasons_for(conclusion: Conclusion, deciding: list[Clue], clues: list[Clue]) -> list[Clue]:
    """The clues of a deeper cause, of which this conclusion is only the symptom."""
    ended = conclusion.cause in ("killed", "stopped")
    stated = ended and deciding[0].signature.weight >= Weight.CRASH and deciding[0].signature.advice != "killed/crash"
    if conclusion.certain or stated or (deciding and deciding[0].signature is EXITED):
        return []
    symptom = "killed" if ended else conclusion.cause  # whoever ends a job that hangs
    reasons = [clue for clue in clues if symptom in clue.signature.explains]
    best = max(reasons, key=lambda clue: clue.signature.weight, default=None)
    return [clue for clue in reasons if best and clue.signature.cause == best.signature.cause]


def _conclusion(deciding: list[Clue], notes: Notes) -> Conclusion:
    if not deciding:
        return Conclusion("none")
    cause = deciding[0].signature.cause
    evidence = [clue.evidence for clue in deciding]
    if cause == "timeout":
        conclusion = notes.watchdogs.conclusion(notes.world_size)
        conclusion.evidence = conclusion.evidence or evidence
        return conclusion
    ranks = {rank for clue in deciding for rank in _culprits(clue)}
    if len(pairs := {clue.ranks for clue in deciding if clue.signature.pairwise}) > 1:
        ranks |= set.intersection(*map(set, pairs))  # the one that all the others disagree with
    return Conclusion(cause, ranks=sorted(ranks), evidence=evidence)


def _culprits(clue: Clue) -> list[int]:
    own = [clue.speaker.rank] if clue.signature.own_fault and clue.speaker.rank is not None else []
    return own if clue.signature.pairwise else [*own, *clue.ranks]


def _culprit_hosts(answer: _Answer, story: Story) -> list[str]:
    hosts = {clue.host or (clue.speaker.host if clue.signature.own_fault else None) for clue in answer.deciding}
    return sorted(filter(None, hosts | set(map(story.cast.host_of, answer.conclusion.ranks))))


def _advice(answer: _Answer, unread: list[Unread], vendor: VendorName | None) -> tuple[Cause, Advice]:
    cause = answer.conclusion.cause
    if cause == "none" and unread:
        return "unknown", ADVICE["unknown/unread"]
    # Of several variants, one in which the node's own driver speaks outweighs what a job made of it.
    keys = [clue.signature.advice for clue in answer.deciding if clue.signature.cause == cause]
    chosen = max(keys, key=lambda key: (ADVICE[key].blame == "node", key != cause), default=cause)
    return cause, advice_for(chosen, vendor)


def _headline(advice: Advice, ranks: list[int], hosts: list[str], deciding: list[Clue]) -> str:
    who = ranks_named(ranks) if ranks else ""
    names = " on ".join(filter(None, [who, fold(hosts)]))
    error = next((clue.error for clue in deciding if clue.error), "")
    return advice.summary + (f" ({names})" if 0 < len(names) <= _MAX_NAMES else "") + (error and f": {error}")


def _few(quotes: Iterable[Evidence]) -> list[Evidence]:
    return list({(quote.file, quote.line): quote for quote in quotes}.values())[:_MAX_EVIDENCE]
