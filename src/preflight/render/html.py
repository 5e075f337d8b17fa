"""The report as one page, with no script and nothing to fetch."""

from collections import defaultdict
from dataclasses import dataclass

import jinja2
from markupsafe import Markup

from preflight.analysis.findings import Finding, Status
from preflight.escaping import printable
from preflight.job.environment import assignment
from preflight.job.hosts import fold
from preflight.render import burn_plots, heat_maps, text, tree
from preflight.render.terminal import LOOKS, moment
from preflight.report.model import Report


@dataclass(frozen=True)
class Row:
    """Nodes of which every check says the same, so that hundreds of healthy ones take one line."""

    hosts: list[str]
    verdict: Status
    cells: list[Finding | None]  # the first host's worst finding in each check


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("preflight.render", "."),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["fold"] = fold
    problems = text.distinct_problems(report.findings)
    checks = list(dict.fromkeys(finding.check for finding in report.findings))
    return environment.get_template("page.html.jinja").render(
        report=report,
        assignment=assignment,
        headline=text.headline(report, len(problems)).plain.partition("  ")[2],
        started=moment(report.started),
        problems=problems,
        evidence_lines=text.evidence_lines,
        marks={status: mark for status, (mark, _) in LOOKS.items()},
        checks=checks,
        rows=_rows(report, checks),
        burn=burn_plots.burn_page(report),
        heat_maps=heat_maps.heat_maps(report),
        tree=tree.tree_of(report),
        shades=heat_maps.SHADES,
    )


def _rows(report: Report, checks: list[str]) -> list[Row]:
    worst: dict[str, dict[str, Finding]] = defaultdict(dict)
    for finding in sorted(report.findings, key=lambda finding: finding.status.urgency, reverse=True):
        for host in finding.hosts:
            worst[host][finding.check] = finding
    rows: dict[tuple[Status | None, ...], Row] = {}
    for host, node in report.nodes.items():
        cells = [worst[host].get(check) for check in checks]
        statuses = tuple(cell.status if cell else None for cell in cells)
        rows.setdefault(statuses, Row([], node.verdict, cells)).hosts.append(host)
    return sorted(rows.values(), key=lambda row: row.verdict.urgency)
