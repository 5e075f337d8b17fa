"""The nodes of a watched job: which are in use, which are set aside, and checking them between two attempts."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from preflight.coordinator.aftermath import Aftermath, Clearing, clear_and_check
from preflight.job.describe import Plan
from preflight.report.model import Report
from preflight.watch import placement
from preflight.watch.footprint import Footprint
from preflight.watch.policy import Mishap

_REPEAT_OFFENDER = 2


class Roster:
    def __init__(self, plan: Plan, footprint: Footprint, report: Report | None) -> None:
        self._plan, self._footprint = plan, footprint
        self._strikes: Counter[str] = Counter()
        self._set_aside: list[str] = []  # the longest ago first
        self._silent: set[str] = set()  # they didn't answer when they were last tried
        self._uncleared: set[str] = set()  # some attempt may still have a process there
        self.use(placement.choose_hosts(plan, report, plan.job.need), report)

    def use(self, hosts: list[str], report: Report | None) -> None:
        self.hosts, self._report = hosts, report
        self._uncleared |= set(hosts)

    def labels_of(self, names: list[str]) -> list[str]:
        return placement.labels_of(names, self.hosts, self._report)

    def note(self, mishap: Mishap) -> None:
        culprits = [] if mishap.why_not_again else mishap.culprits  # where the program failed says nothing of a node
        self._strikes.update(culprits)
        self._silent |= set(mishap.lost)
        offenders = [host for host in culprits if self._strikes[host] >= _REPEAT_OFFENDER]
        self.set_aside(mishap, [*mishap.broken_hosts, *offenders])

    def set_aside(self, mishap: Mishap, hosts: list[str]) -> None:
        mishap.set_aside = list(dict.fromkeys([*mishap.set_aside, *hosts]))
        self._set_aside = placement.without(self._set_aside, mishap.set_aside) + mishap.set_aside

    def check(self, pool: list[str]) -> Aftermath:
        """Only the hosts in use, on which nothing is ended."""
        answering = set(pool) - self._silent
        hosts = [host for host in self.hosts if host in answering]
        return clear_and_check(self._plan.on(hosts, need=None), None) if hosts else Aftermath()

    def clear_and_check(self, pool: list[str], end_here: Callable[[], object], dumps: Path | None) -> Aftermath:
        """Those in use come first, and those set aside last. The silent are waited for only if they are needed."""
        aside, allowed, wanted = set(self._set_aside), set(pool), len(self.hosts)
        preferred = (host for host in dict.fromkeys([*self.hosts, *pool]) if host not in aside)
        hosts = [host for host in (*preferred, *self._set_aside) if host in allowed]
        if not (wanted and hosts):
            end_here()
            return Aftermath()
        answering = [host for host in hosts if host not in self._silent]
        for tried in [answering, hosts] if wanted <= len(answering) < len(hosts) else [hosts]:
            plan = self._plan.on(tried, need=self._plan.job.need and min(wanted, len(tried)))
            aftermath = clear_and_check(plan, Clearing(self._uncleared, self._footprint.now, end_here, dumps))
            self._uncleared -= set(aftermath.cleared)
            report, dumps = aftermath.report, None
            nodes = report.nodes if report else {}
            self._silent = self._silent - nodes.keys() | {host for host in nodes if nodes[host].facts.failure}
            if len(placement.choose_hosts(plan, report, wanted)) >= wanted:
                break
        return aftermath

    def clear(self, end_here: Callable[[], object] | None) -> None:
        """As we leave. Without `end_here` the last attempt has ended well, and what it left running is its own."""
        left = sorted(self._uncleared - set(() if end_here else self.hosts))
        if left and not self._footprint.slurm_job:  # Slurm ends what a job leaves
            clearing = Clearing(set(left), self._footprint.now, end_here or (lambda: None))
            clear_and_check(self._plan.on(left, need=None), clearing, check=False)
        elif end_here:
            end_here()
