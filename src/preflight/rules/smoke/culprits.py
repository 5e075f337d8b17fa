"""Who is to blame for an all-reduce that failed, and the evidence."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from preflight.analysis import rounds, switches
from preflight.analysis.attribution import Attribution
from preflight.analysis.findings import JOB, NODE, Finding, Status, fail, warn
from preflight.analysis.trials import Diagnosis
from preflight.analysis.view import Cluster, Node
from preflight.explain.model import Explanation
from preflight.facts import Round
from preflight.job.hosts import fold
from preflight.judging.causes import stated_cause
from preflight.judging.culprits import Telling, tell
from preflight.judging.gpus import named
from preflight.models.vendors.vendor import Vendor
from preflight.rules.smoke.cures import cure_for_all, with_cure

_ROWS = 8
_CHECK_THE_JOB = "check the job's torch, variables and limits, and who else uses the node"


class _FirstFailure(NamedTuple):
    story: str
    hosts: str
    output: list[str]


def culprits_of(cluster: Cluster, counted: list[Round], failed: list[Round]) -> Iterator[Finding]:
    hosts = [host for host in failed[0].hosts if cluster.all_nodes[host].alive]
    diagnosis = Diagnosis(hosts, rounds.node_trials(counted))
    smallest: dict[str, Round] = {}
    for round_ in sorted(failed, key=lambda round_: len(round_.ranks)):
        for host in round_.ranks if round_.purpose != "gpu" else ():
            smallest.setdefault(host, round_)

    def of_host(host: str) -> Finding:
        summary = f"passes alone, but not with others: {rounds.story(smallest[host], host)}"
        fix = "drain the node, and check its adapters, firewall and kernel log"
        return _blamed([smallest[host], failed[0]], cluster.all_nodes[host], summary, fix)

    by_host, for_all, first = rounds.by_host(counted), cure_for_all(counted), _first_failure(failed[0])
    cured = {tried.hosts: tried.passed for tried in switches.tried_on(hosts, counted)}
    beyond_cure = {group for group, passed in cured.items() if not passed} if any(cured.values()) else set()
    findings = [
        _fails_alone(cluster.all_nodes[host], [smallest[host], failed[0]], by_host[host], diagnosis, beyond_cure)
        for host in diagnosis.fail_alone
    ]
    found = Attribution(diagnosis.fail_in_company, diagnosis.bad_links, undecided=diagnosis.undecided)
    fix = "check the fabric and the firewalls between them, and the job's network settings"
    findings += tell(found, Telling("collective", of_host, lambda _: failed[0].backend, fix))
    proof = rounds.proof(counted)
    accused = {host for finding in findings for host in finding.hosts}
    if left_out := [host for host in hosts if host not in accused and not (proof and host in proof.ranks)]:
        if not (proof and cluster.job.need and len(proof.ranks) >= cluster.job.need):
            summary = f"the group fails, and no node or link stands out: {rounds.story(failed[0])}"
            findings.append(fail(JOB, summary, "run the job with NCCL_DEBUG=INFO; look for a limit", hosts=left_out))
    elif not findings:
        summary = f"failed once, then passed on the same nodes: {rounds.story(failed[0])}"
        findings.append(warn(JOB, summary, "check again; a fault that comes and goes may end a long job", hosts=hosts))
    for finding in findings:
        shown = max((smallest[host] for host in finding.hosts), key=lambda round_: len(round_.ranks))
        finding.evidence |= _evidence(shown, first)
        if finding.status is Status.FAIL:
            vendor = cluster.all_nodes[finding.hosts[0]].vendor
            cause = _cause([shown, failed[0]], finding.hosts, vendor)
            if cause and "cause" not in finding.evidence:  # no node stood out, but the ranks say what is wrong
                finding.fix, finding.evidence["cause"] = cause.fix, cause.cause
                if cause.blame == "job" and not (finding.links or finding.sides):
                    finding.blame = JOB
            theirs = counted if finding.hosts[1:] else by_host[finding.hosts[0]]
            finding = with_cure(finding, cause, theirs, not proof, for_all, vendor)
        yield finding


def _fails_alone(
    node: Node, failures: list[Round], counted: list[Round], diagnosis: Diagnosis, beyond_cure: set[tuple[str, ...]]
) -> Finding:
    """`beyond_cure` are the groups that no switch helped, where one helped others."""
    alone = failures[0]
    story = rounds.story(alone, node.name)
    trials = rounds.gpu_trials(counted, node.name)
    within = Diagnosis([str(index) for index in range(node.ranks)], trials)
    unit = "GPU" if alone.backend == "nccl" else "local rank"

    def spelled(index: str) -> str:
        gpu = node.gpu_of(int(index)) if alone.backend == "nccl" else None
        return named(gpu) if gpu else f"{unit} {index}"

    guilty = [spelled(index) for index in ([] if within.nobody_passes else within.fail_alone) + within.fail_in_company]
    guilty += [f"the path between {spelled(a)} and {spelled(b)}" for a, b in within.bad_links]
    summary = f"fails even alone{', narrowed to ' + ', '.join(guilty) if guilty else ''}: {story}"
    if not diagnosis.nobody_passes:
        hardware = True
    elif len(diagnosis.members) == 1:
        hardware = alone.backend == "nccl" and (bool(guilty) or _peer_to_peer_hangs(node, alone, counted))
    else:  # where every node fails the same way, the job is what they have in common
        hardware = alone.hosts in beyond_cure
    return _blamed(failures, node, summary, "drain the node, and read its kernel log" if hardware else None)


def _peer_to_peer_hangs(node: Node, alone: Round, counted: list[Round]) -> bool:
    """The driver offered the path, and data that was sent down it never arrived. No limit of a job's does that."""
    cures = [tried.switch for tried in switches.tried_on([node.name], counted) if tried.passed]
    troubles = {rank.trouble.kind for rank in alone.all_ranks if rank.trouble and rank.stage == "first result"}
    return troubles == {"hung"} and cures == [switches.PEER_TO_PEER] and "NCCL_P2P_LEVEL" not in node.env


def _blamed(failures: list[Round], node: Node, summary: str, node_fix: str | None) -> Finding:
    """On the node, given a fix for that, unless another user or other settings would not meet its errors."""
    host = node.name
    cause = _cause(failures, [host], node.vendor)
    evidence = {"cause": cause.cause} if cause else {}
    # A cgroup that is out of memory kills without a word.
    killed = any(rank.trouble and "signal 9 " in rank.trouble.detail for rank in failures[0].ranks[host])
    if node_fix and not killed and not (cause and cause.blame not in ("node", "link")):
        return fail(NODE, summary, cause.fix if cause else node_fix, hosts=[host], evidence=evidence)
    return fail(JOB, summary, cause.fix if cause else _CHECK_THE_JOB, hosts=[host], evidence=evidence)


def _cause(failures: list[Round], hosts: list[str], vendor: Vendor) -> Explanation | None:
    """From the first of these rounds in which the hosts said anything. A repeat may be ended before they do."""
    for round_ in failures:
        ranks = [rank for host in hosts[:_ROWS] for rank in round_.ranks.get(host, ())]
        said = [round_.errors[host] for host in hosts if host in round_.errors]
        for rank in ranks:
            said += rank.warnings + rank.output
            said += [rank.trouble.detail] if rank.trouble and rank.trouble.kind != "hung" else []
        if said:
            return stated_cause(said, vendor)
    return None


def _first_failure(round_: Round) -> _FirstFailure:
    return _FirstFailure(rounds.story(round_), fold(round_.hosts), _output(round_))


def _evidence(round_: Round, first: _FirstFailure) -> dict[str, Any]:
    by_fate = defaultdict(list)
    for host, ranks in round_.ranks.items():
        for rank in ranks:
            by_fate["finished" if rank.stage == "done" else rounds.fate(rank)].append((host, rank))
    evidence: dict[str, Any] = {
        "ranks": [
            {
                "hosts": fold({host for host, _ in ranks}),
                "ranks": fold(str(rank.rank) for _, rank in ranks),
                "fate": fate,
            }
            for fate, ranks in list(by_fate.items())[:_ROWS]
        ]
    }
    if len({re.sub(r"\d+", "", story) for story in (first.story, rounds.story(round_))}) > 1:
        evidence["first failure"] = f"{first.story}, on {first.hosts}"
    if warnings := _output(round_) or first.output:
        evidence["output"] = warnings[:_ROWS]
    return evidence


def _output(round_: Round) -> list[str]:
    return [line for rank in round_.all_ranks for line in rank.warnings + rank.output]
