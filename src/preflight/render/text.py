"""The report for a terminal: the verdict, each problem once, and a line for each family's passes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from preflight.analysis.findings import Finding, Status
from preflight.escaping import printable
from preflight.job.environment import assignment
from preflight.job.hosts import fold
from preflight.render import ranking
from preflight.render.launch import job_in_words, what_is_assumed, what_is_unchecked
from preflight.render.terminal import INDENT, LOOKS, aligned, ending, heading, paragraphs, spelled_checks, verdict_line
from preflight.report.model import Report
from preflight.rules.catalogue import CHECKS
from preflight.units import count


def render(report: Report, verbose: bool = False) -> Text:
    problems = distinct_problems(report.findings)
    blocks = [[headline(report, len(problems))]]
    about = {"job": job_in_words(report), "assumed": what_is_assumed(report)}
    about["version"] = f"preflight {report.version}" if verbose else ""
    blocks[0] += [Text(printable(f"{label}: {said}")) for label, said in about.items() if said]
    blocks += [list(problem_lines(*problem)) for problem in problems]
    blocks.append(list(ranking.lines(report, verbose)))
    blocks.append(list(_every_check(report) if verbose else _families(report)))
    blocks.append(list(_advice(report)))
    return paragraphs(blocks)


def headline(report: Report, problems: int) -> Text:
    nodes = count(len(report.nodes), "node")
    unchecked = what_is_unchecked(report)
    fit = "healthy" if unchecked else "fit to run"
    if problems:
        said = f"{count(problems, 'problem')} on {nodes}, {len(report.good_hosts)} {fit}"
    elif report.verdict is Status.UNKNOWN:
        said = f"nothing was checked on {nodes}: every chosen check was skipped"
    elif not report.good_hosts:  # as when the all-reduce was skipped, which alone could prove them
        said = f"no problem found on {nodes}"
    else:
        said = f"{count(len(report.good_hosts), 'node')} {fit}"
    if report.job.need:
        said += f", {report.job.need} needed"
    if unchecked and report.verdict is not Status.FAIL:
        said += f"; {unchecked}"
    if report.measurements.timed_out:
        said += "; --timeout ended the run"
    return verdict_line(report.verdict.value, report.verdict, f"{said} ({report.seconds:.1f} s)")


def distinct_problems(findings: list[Finding]) -> list[tuple[Finding, list[str]]]:
    """Each with the other checks that say the very same, as all do that lack one fact."""
    same: dict[object, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: finding.status.urgency):
        if finding.is_problem:
            same[finding.status, finding.summary, tuple(finding.hosts)].append(finding)
    return [(max(alike, key=lambda one: bool(one.fix)), [one.check for one in alike]) for alike in same.values()]


def problem_lines(finding: Finding, checks: list[str]) -> Iterator[Text]:
    yield heading(finding.status, fold(finding.hosts), finding.summary)
    for name, value in finding.evidence.items():
        for line in evidence_lines(name, value):
            yield Text(INDENT + line, "dim")
    blame = finding.blame.value if finding.blame else None
    yield from ending(blame, f"check: {spelled_checks([finding.check, *checks])}", finding.fix)


def evidence_lines(name: str, value: Any) -> Iterator[str]:
    if not isinstance(value, list):
        yield printable(f"{name}: {value}")
    elif value and all(isinstance(row, dict) for row in value):
        yield from aligned([value[0], *(row.values() for row in value)])
    else:
        yield from (f"| {printable(line)}" for line in value)


def _families(report: Report) -> Iterator[Text]:
    by_family: dict[str, list[Finding]] = defaultdict(list)
    for finding in report.findings:
        by_family[finding.check.partition(".")[0]].append(finding)
    for family, findings in by_family.items():
        passes = {finding.check: finding for finding in findings if finding.status is Status.PASS}
        troubled = {host for finding in findings if finding.is_problem for host in finding.hosts}
        clean = {host for finding in passes.values() for host in finding.hosts} - troubled
        if clean:
            told = sorted((CHECKS[id_].headline, id_) for id_ in passes if id_ in CHECKS and CHECKS[id_].headline)
            said = [passes[id_].summary for _, id_ in told]
            said = said or [finding.summary for finding in passes.values()][:2]
            if family == "smoke" and report.smoke and report.smoke.busbw:
                said.append(f"busbw {report.smoke.busbw:.3g} GB/s")
            where = f"{fold(clean)}: " if len(clean) < len(report.nodes) else ""
            yield _line(Status.PASS, f"{family:<7}", where + ", ".join(said))
        elif not troubled:
            usual = max(findings, key=lambda finding: len(finding.hosts))
            yield _line(Status.SKIP, f"{family:<7}", f"not checked: {usual.summary}")


def _every_check(report: Report) -> Iterator[Text]:
    width = max((len(finding.check) for finding in report.findings), default=0)
    for finding in report.findings:
        if not finding.is_problem:
            where = f"{fold(finding.hosts)}: " if len(finding.hosts) < len(report.nodes) else ""
            yield _line(finding.status, finding.check.ljust(width), where + finding.summary)
            if "sizes" in finding.evidence:
                yield from (Text(INDENT + line, "dim") for line in evidence_lines("sizes", finding.evidence["sizes"]))


def _line(status: Status, title: str, said: str) -> Text:
    mark, colour = LOOKS[status]
    return Text.assemble(
        (f"{mark} {printable(title)}", colour), "  ", (printable(said), "dim" * (status is Status.SKIP))
    )


def _advice(report: Report) -> Iterator[Text]:
    for name, value in report.suggested_env.items():
        yield Text(printable(f"tried, and works: export {assignment(name, value)}"))
    if report.good_hosts and len(report.good_hosts) < len(report.nodes):
        yield Text(printable(f"good hosts: {fold(report.good_hosts)}"))
