"""Findings that take their blame and fix from the table of causes, so that `explain` would say the same."""

from collections.abc import Callable, Iterable
from typing import Any

from preflight.analysis.findings import JOB, LINK, NODE, Finding, fail
from preflight.explain.causes import advice_for
from preflight.explain.model import Explanation
from preflight.models.defect import Defect
from preflight.models.vendors.vendor import Vendor

# A node that is cut off or stuck leaves the same lines as these, so they are no reason to blame the job.
_SYMPTOMS = ("rendezvous", "stalled-rank", "timeout", "unreachable", "killed", "stopped", "application")


def caused(
    cause: str | Explanation,
    summary: str,
    problem: Callable[..., Finding] = fail,
    vendor: Vendor | None = None,
    **more: Any,
) -> Finding:
    """What isn't known to be a node's or a link's fault is left to the job, because that drains nothing."""
    advice = advice_for(cause, vendor.key if vendor else None) if isinstance(cause, str) else cause
    return problem({"node": NODE, "link": LINK}.get(advice.blame, JOB), summary, advice.fix, **more)


def reported(defect: Defect, vendor: Vendor, problem: Callable[..., Finding] = fail) -> Finding:
    if defect.cause:
        return caused(defect.cause, defect.summary, problem, vendor)
    return problem(NODE if defect.of_the_node else JOB, defect.summary, defect.fix)


def stated_cause(errors: Iterable[str], vendor: Vendor | None = None) -> Explanation | None:
    """What `preflight explain` makes of a rank's errors, if they name a cause."""
    from preflight.explain.diagnose import explain_lines  # it compiles hundreds of patterns

    explanation = explain_lines("\n".join(errors).splitlines(), vendor.key if vendor else None)
    return explanation if explanation.found_cause and explanation.cause not in _SYMPTOMS else None
