"""An attribution, told as findings. Every check that tests pairs of nodes words its result here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from preflight.analysis.attribution import Attribution
from preflight.analysis.findings import LINK, Finding, Link, fail
from preflight.job.hosts import fold
from preflight.units import count

_LINKS_SPELLED = 8


@dataclass(frozen=True)
class Telling:
    what: str  # that gets through between healthy nodes: "no {what} gets through"
    of_host: Callable[[str], Finding]
    device: Callable[[str], str]
    fix: str  # when it is no one node's fault


def share_tried(hosts: int, tried: int) -> str | None:
    """Unless all pairs were."""
    possible = hosts * (hosts - 1) // 2
    if tried >= possible:
        return None
    return f"{min(100 * tried / possible, 99):.2g}% of all {possible}"


def tell(found: Attribution, telling: Telling) -> Iterator[Finding]:
    def problem(summary: str, hosts: list[str]) -> Finding:
        return fail(LINK, f"no {telling.what} gets through {summary}", telling.fix, hosts=hosts)

    for host in found.bad_hosts:
        finding = telling.of_host(host)
        finding.hosts = [host]
        yield finding
    if found.bad_links:
        spelled = ", ".join(f"{a} and {b}" for a, b in found.bad_links[:_LINKS_SPELLED])
        if len(found.bad_links) > _LINKS_SPELLED:
            spelled += f" and {count(len(found.bad_links) - _LINKS_SPELLED, 'more pair')}"
        ends = list(dict.fromkeys(host for link in found.bad_links for host in link))
        finding = problem(f"between {spelled}, although each talks to others", ends)
        finding.links = [Link(list(link), [telling.device(host) for host in link]) for link in found.bad_links]
        yield finding
    if found.sides:
        hosts = [host for side in found.sides for host in side]
        finding = problem(f"between the sides of a split: {' | '.join(map(fold, found.sides))}", hosts)
        finding.sides = found.sides
        yield finding
    if len(found.undecided) == 2:
        yield problem("between these two; without a third node it can't be told which is at fault", found.undecided)
    elif found.undecided:
        yield problem("between any of these that were tried, so it is no one node's fault", found.undecided)
