"""Reports of the two checks of one job, from outside and from inside, each in the light of the other."""

import re
from collections.abc import Callable

from msgspec import structs

from preflight.analysis.findings import JOB, Finding, Status, unknown
from preflight.job.environment import COMMAND
from preflight.report.build import with_findings
from preflight.report.model import Report
from preflight.rules.catalogue import checks_for

_VARIABLE = re.compile(r"\b[A-Z]+(?:_[A-Z0-9]+)+\b")


def may_yet_pass(report: Report, is_spelled: Callable[[str], bool]) -> bool:
    """Whether each failure hangs on a variable that the unread part of the command may set.

    It may if it spells that variable. It also may if nobody has set it, provided that we can look again from inside.
    """
    launch, given = report.job.launch, report.job.env
    if launch is None or launch.read == "fully":
        return False
    have = set(given).union(*(node.facts.env for node in report.nodes.values()))
    repeated = {check.id for check in checks_for(report.job.profile) if not check.needs_idle_nodes}

    def is_open(name: str, check: str) -> bool:
        if name in given and given[name].source == COMMAND:
            return False
        return is_spelled(name) or (name not in have and check in repeated)

    failures = [finding for finding in report.findings if finding.status is Status.FAIL]
    return bool(failures) and all(
        failure.blame is JOB and any(is_open(name, failure.check) for name in _VARIABLE.findall(failure.fix or ""))
        for failure in failures
    )


def with_failures_open(report: Report) -> Report:
    def opened(finding: Finding) -> Finding:
        summary = f"left to the check from inside, as the job may set this itself: {finding.summary}"
        return unknown(summary, check=finding.check, hosts=finding.hosts)

    return with_findings(report, [opened(one) if one.status is Status.FAIL else one for one in report.findings])


def with_earlier_findings(report: Report, earlier: Report) -> Report:
    """What can't be checked beside the ranks stands as it was found before they started, on these very nodes."""
    if set(report.nodes) != set(earlier.nodes) or earlier.verdict is Status.FAIL:
        return report
    kept = {check.id for check in checks_for(report.job.profile) if check.needs_idle_nodes}
    order = list(dict.fromkeys(finding.check for finding in (*report.findings, *earlier.findings)))
    findings = [finding for finding in report.findings if finding.check not in kept]
    findings += [finding for finding in earlier.findings if finding.check in kept]
    findings.sort(key=lambda finding: order.index(finding.check))
    return structs.replace(with_findings(report, findings), smoke=earlier.smoke, bad_switches=earlier.bad_switches)
