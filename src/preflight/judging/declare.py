"""Declaring a check: one function, under a decorator that says all that the rest of the program knows of it.

What a check finds is a pure function of a view, worked out when first asked for. So one check may ask another what
it found, and the coordinator may ask only those that it needs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from preflight.analysis.findings import Blame, Finding, Skip, Status, Unknown, skip, unknown
from preflight.analysis.view import Cluster, Node
from preflight.explain.model import Cause
from preflight.facts import BETWEEN_NODES, MASTER_PORT, Disturbs
from preflight.job.spec import Job
from preflight.judging.folding import at_the_sites_severity, folded

Findings = Iterable[Finding]


@dataclass(frozen=True)
class Judgement:
    findings: list[Finding]
    problems: dict[str, list[Finding]]  # failures and warnings, by host


@dataclass(eq=False)
class Check:
    id: str
    question: str
    _: KW_ONLY
    blames: Sequence[Blame]
    needs: Sequence[str]  # facts, as the coordinator's steps name them
    disturbs: Disturbs
    after: Sequence["Check"] = ()  # it is moot on a node where one of these has failed
    consults: Sequence["Check"] = ()  # the rule asks what these found
    foresees: Sequence[Cause] = ()  # `explain` names it when a job has failed for one of these
    headline: int = 0  # from 1: the place of its pass in the terminal's line for its family
    idle_only: bool = False  # it would take a running job for a problem
    always: bool = False  # it can't be left out, and it also judges nodes that have no agent
    rule: Callable[..., Any] = field(init=False)  # its docstring is its entry in the catalogue

    @property
    def family(self) -> str:
        return self.id.partition(".")[0]

    @property
    def needs_idle_nodes(self) -> bool:
        return self.idle_only or self.disturbs not in MASTER_PORT

    @property
    def advice(self) -> str:
        return " ".join((self.rule.__doc__ or "").split())

    @property
    def is_between_nodes(self) -> bool:
        return not BETWEEN_NODES.isdisjoint(self.needs)

    def is_foreign_to(self, job: Job) -> bool:
        return "burn" in self.needs and job.burn_seconds is None

    def left_out(self, job: Job) -> str | None:
        """Why it doesn't run for this job, if it doesn't."""
        names = {self.id, self.family}
        if self.always:
            return None
        if self.is_foreign_to(job):
            return "runs only in preflight burn-in"
        if not names.isdisjoint(job.skip) or (job.only and names.isdisjoint(job.only)):
            return "left out by --only or --skip"
        if job.passive and (self.disturbs or self.idle_only):
            return "left out by --passive"
        if job.seating and self.needs_idle_nodes:
            return "left out from inside the job"
        if job.node_only and self.is_between_nodes:
            return "a gate checks only its own node"
        return "turned off by --smoke off" if job.smoke == "off" and "torch" in self.needs else None

    def judge(self, cluster: Cluster) -> Judgement:
        if self not in cluster.derived:
            findings = folded(self._findings(cluster), self.id, cluster)
            problems = defaultdict(list)
            for finding in findings:
                for host in finding.hosts if finding.status in (Status.FAIL, Status.WARN) else ():
                    problems[host].append(finding)
            cluster.derived[self] = Judgement(findings, dict(problems))
        judgement: Judgement = cluster.derived[self]
        return judgement

    def problems(self, node: Node) -> list[Finding]:
        """What it found wrong with the node. A check that was left out has found nothing."""
        return self.judge(node.cluster).problems.get(node.name, [])

    def _findings(self, cluster: Cluster) -> Iterator[Finding]:
        if self.is_foreign_to(cluster.job) and {self.id, self.family}.isdisjoint(cluster.job.only):
            return  # nobody expects it, so it isn't even listed as skipped
        if reason := self.left_out(cluster.job):
            yield skip(reason, hosts=cluster.job.hosts)
            return
        own_error = next(filter(None, map(cluster.measurements.own_errors.get, self.needs)), None)
        nodes = []
        for node in cluster.all_nodes.values():
            if not (node.alive or self.always or self._has_last_words(node)):
                moot = node.facts.failure and skip("moot: the node has no agent", hosts=[node.name])
                yield moot or unknown(cluster.missing("the node"), hosts=[node.name])
            elif cause := first_failed(node, self.after):
                yield skip(f"moot after {cause}", hosts=[node.name])
            elif own_error:
                yield unknown(_own_error(own_error), hosts=[node.name])
            else:
                nodes.append(node)
        yield from at_the_sites_severity(self._apply(cluster, nodes), self.id, cluster)

    def _has_last_words(self, node: Node) -> bool:
        """What a node got wrong under load stands, although it was lost afterwards."""
        return "burn" in self.needs and bool(node.facts.burn and node.facts.burn.devices)

    def _apply(self, cluster: Cluster, nodes: list[Node]) -> Findings:
        return for_each(nodes, self.rule)


class node_check(Check):
    """The rule is called for each node. Equal findings are folded, so they shouldn't spell the host's name."""

    def __call__(self, rule: Callable[[Node], Findings]) -> Check:
        self.rule = rule
        return self


class cluster_check(Check):
    """The rule gets all the nodes on which the check isn't moot, and names the hosts of each problem."""

    def __call__(self, rule: Callable[[Cluster, list[Node]], Findings]) -> Check:
        self.rule = rule
        return self

    def _apply(self, cluster: Cluster, nodes: list[Node]) -> Findings:
        return _said_of([node.name for node in nodes], self.rule, cluster, nodes) if nodes else ()


def findings_of(checks: Iterable[Check], cluster: Cluster) -> list[Finding]:
    return [finding for check in checks for finding in check.judge(cluster).findings]


def first_failed(node: Node, checks: Iterable[Check], on: Callable[[Finding], bool] = bool) -> str | None:
    """The id of the first of these that failed on the node; with `on`, in such a finding."""
    for check in checks:
        for problem in check.problems(node):
            if problem.status is Status.FAIL and on(problem):
                return check.id
    return None


def for_each(nodes: Iterable[Node], rule: Callable[[Node], Findings]) -> Iterator[Finding]:
    for node in nodes:
        yield from _said_of([node.name], rule, node)


def _said_of(hosts: list[str], rule: Callable[..., Findings], *subject: object) -> Iterator[Finding]:
    """A problem that names no host is about all of `hosts`. A pass or skip is about those not yet named."""
    unnamed = dict.fromkeys(hosts)
    ending = unknown("not judged")
    try:
        for finding in rule(*subject):
            if not finding.hosts:
                finding.hosts = list(hosts if finding.status in (Status.FAIL, Status.WARN) else unnamed)
            for host in finding.hosts:
                unnamed.pop(host, None)
            if finding.hosts:
                yield finding
    except (Skip, Unknown) as reason:
        ending = (skip if isinstance(reason, Skip) else unknown)(str(reason))
    except Exception as error:  # a fault in one rule must not cost the report
        ending, unnamed = unknown(_own_error(repr(error))), dict.fromkeys(hosts)
    if unnamed:
        ending.hosts = list(unnamed)
        yield ending


def _own_error(error: str) -> str:
    return f"an error in preflight itself, which says nothing about the node: {error}"
