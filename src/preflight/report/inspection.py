"""What `inspect` answers. Its JSON is `explain`'s and more, and a public contract."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec import Struct

from preflight.agent.records.live import Frame
from preflight.analysis.findings import NODE, Finding, Status
from preflight.explain.causes import ADVICE, cause_of
from preflight.explain.collectives.standstill import table
from preflight.explain.live.behaviour import behaviour, usual_stack
from preflight.explain.live.diagnose import JobCondition, State
from preflight.explain.live.jobs import LiveJob
from preflight.explain.live.waiting import lasting_trails, ras_answers
from preflight.explain.model import Explanation
from preflight.job.hosts import fold
from preflight.job.seating import ranks_named
from preflight.report.model import ExitCode
from preflight.rules.catalogue import CHECKS

_EXIT_CODES = {"running": ExitCode.OK, "busy": ExitCode.OK, "slow": ExitCode.FAILED, "stuck": ExitCode.FAILED}
_ALLOW_PTRACE = {
    1: "run as root (root@HOST), or allow it: sysctl kernel.yama.ptrace_scope=0",
    2: "run as root (root@HOST), or allow it: sysctl kernel.yama.ptrace_scope=0",
    3: "kernel.yama.ptrace_scope=3 forbids it even to root, until a reboot",
}
_ALLOW_OTHERWISE = "log in as the job's user or as root; a container needs --cap-add SYS_PTRACE"


class Group(Struct):
    ranks: list[int]
    hosts: list[str]
    stack: list[Frame]  # innermost first; empty where it could not be read
    doing: str


class OtherJob(Struct):
    user: str
    program: str
    hosts: list[str]
    world_size: int
    state: State
    summary: str


class Inspection(Explanation, Struct, kw_only=True):
    state: State
    where: Frame | None
    groups: list[Group] = []
    world_size: int = 0
    seen: int = 0
    user: str = ""
    program: str = ""
    waited_seconds: float | None = None  # where a counter says so
    timeout_seconds: float | None = None  # after which torch gives up
    findings: list[Finding] = []  # the problems of the culprit's node, and the nodes that could not be reached
    checked_hosts: list[str] = []  # on which the passive checks ran
    notes: list[str] = []  # what could not be seen, and what was assumed
    other_jobs: list[OtherJob] = []

    @property
    def exit_code(self) -> ExitCode:
        return _EXIT_CODES.get(self.state, ExitCode.UNKNOWN)


def inspection_of(diagnosis: JobCondition) -> Inspection:
    advice = ADVICE[diagnosis.advice]
    return Inspection(
        cause=cause_of(diagnosis.advice),
        blame=advice.blame,
        confidence="certain" if diagnosis.certain else "likely",
        summary=diagnosis.summary,
        ranks=diagnosis.ranks,
        hosts=diagnosis.hosts,
        evidence=[],
        fix="" if diagnosis.advice == "none" else advice.fix,
        checks=[],
        also=[],
        collectives=[],
        state=diagnosis.state,
        where=diagnosis.where,
        waited_seconds=diagnosis.seconds and round(diagnosis.seconds, 1),
    )


def add_job(inspection: Inspection, job: LiveJob, ptrace_scopes: Mapping[str, int | None]) -> None:
    ranks = {rank.number: rank for rank in job.ranks if not rank.activity.gone}
    recorders = [rank.activity.recorder for rank in ranks.values() if rank.activity.recorder]
    inspection.groups, inspection.collectives = _groups(job), table(lasting_trails(ranks))
    inspection.world_size, inspection.seen = job.world_size, len(ranks)
    inspection.user, inspection.program = job.ranks[0].process.user, job.ranks[0].process.program
    inspection.timeout_seconds = min((each.timeout_seconds for each in recorders if each.trail.waiting), default=None)
    inspection.notes += _notes(job, ptrace_scopes)


def other_job(job: LiveJob, diagnosis: JobCondition) -> OtherJob:
    first = job.ranks[0].process
    return OtherJob(first.user, first.program, job.hosts, job.world_size, diagnosis.state, diagnosis.summary)


def add_findings(inspection: Inspection, findings: list[Finding]) -> None:
    """A node that fails its own checks is the likelier reason for a hang, unless the ranks are seen to disagree.

    The checks between nodes are only shown, because they tried our login's interfaces and the job may use others.
    """
    inspection.findings = findings
    if inspection.state != "stuck" or (inspection.cause, inspection.confidence) == ("desync", "certain"):
        return
    for failure in findings:
        check = CHECKS.get(failure.check)
        is_own = failure.status is Status.FAIL and failure.blame is NODE and not (check and check.is_between_nodes)
        if is_own and (not inspection.hosts or set(failure.hosts) & set(inspection.hosts)):
            put_down_to(inspection, failure)
            return


def put_down_to(explanation: Explanation, failure: Finding) -> None:
    """A node's or a link's failure in a check."""
    check = CHECKS.get(failure.check)
    causes = (cause for cause in (check.foresees if check else ()) if cause != "ssh")
    explanation.cause = next(causes, explanation.cause)
    explanation.blame = "node" if failure.blame is NODE else "link"
    explanation.hosts, explanation.checks = failure.hosts, [failure.check] * bool(failure.check)
    explanation.summary += f"; {fold(failure.hosts)}: {failure.summary}"
    explanation.fix = failure.fix or explanation.fix


def _groups(job: LiveJob) -> list[Group]:
    alike = defaultdict(list)
    for rank in job.ranks:
        stack = tuple((frame.file, frame.line, frame.function) for frame in usual_stack(rank.activity))
        if rank.activity.state:
            alike[stack, behaviour(rank.activity, job.on_gpus)].append(rank)
    groups = [
        Group(
            [rank.number for rank in ranks], sorted({rank.host for rank in ranks}), usual_stack(ranks[0].activity), does
        )
        for (_, does), ranks in alike.items()
    ]
    return sorted(groups, key=lambda group: -len(group.ranks))


def _notes(job: LiveJob, ptrace_scopes: Mapping[str, int | None]) -> Iterator[str]:
    watched = [rank for rank in job.ranks if rank.activity.state]
    if denied := [rank for rank in watched if not (rank.activity.may_read_memory or rank.activity.stacks)]:
        cure = _ALLOW_PTRACE.get(ptrace_scopes.get(denied[0].host) or 0, _ALLOW_OTHERWISE)
        yield (
            f"ptrace is forbidden on {fold({rank.host for rank in denied})}, so there are no stacks, lines or counts "
            f"of collectives, and a deadlock, a loop or a slow rank may go unnamed; {cure}"
        )
    reasons = defaultdict(list)
    for rank in job.ranks:
        if rank.activity.no_stacks_because and (rank.activity.may_read_memory or not rank.activity.state):
            reasons[rank.activity.no_stacks_because].append(rank.number)
    yield from (f"no stack of {ranks_named(ranks)}: {why}" for why, ranks in list(reasons.items())[:3])
    has_counts = any(rank.activity.recorder for rank in watched) or any(ras_answers(job))
    if not (denied or has_counts) and any(rank.process.backends for rank in watched):
        yield "no count of collectives: the flight recorder is empty, off, or of a torch whose memory can't be read"
    if job.numbers_assumed:
        yield "no variable gives the ranks' numbers, so they are counted in the order of the hosts and of their starts"
