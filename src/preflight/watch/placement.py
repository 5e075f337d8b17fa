"""On which hosts an attempt runs."""

import dataclasses
import itertools

from msgspec import structs

from preflight.analysis.findings import Status
from preflight.job import slurm
from preflight.job.describe import Plan
from preflight.job.hosts import parse_hosts
from preflight.job.inputs import UsageError
from preflight.job.route import this_machine
from preflight.report.model import Report


def fixed_hosts(plan: Plan) -> list[str]:
    """Those that the command uses whatever we choose."""
    launch = plan.launch
    if launch.is_movable:
        return []
    return [host.label for host in launch.hosts] or [this_machine().label] * launch.starts_own_ranks


def choose_hosts(plan: Plan, report: Report | None, wanted: int | None) -> list[str]:
    """The good ones, and then those of which too little is known, since that doesn't keep `run` from starting."""
    if plan.nodes_to_come:
        return []
    if plan.peers and report:
        return report.job.hosts
    if not report:
        return plan.job.hosts[:wanted]
    failed = failed_hosts(report)
    doubtful = [host for host, node in report.nodes.items() if node.verdict is Status.UNKNOWN and host not in failed]
    fixed = fixed_hosts(plan)
    if fixed and set(fixed) <= set(report.nodes):
        return [host for host in fixed if host not in failed]
    best = set(list(dict.fromkeys([*report.good_hosts, *(doubtful if failed else report.nodes)]))[:wanted])
    return [host for host in plan.job.hosts if host in best]  # srun has its own order, and {master} must be its first


def without(hosts: list[str], others: list[str]) -> list[str]:
    return list(itertools.filterfalse(set(others).__contains__, hosts))


def failed_hosts(report: Report) -> set[str]:
    return {host for finding in report.findings if finding.status is Status.FAIL for host in finding.hosts}


def own_node(plan: Plan) -> Plan:
    """Among peers an instance reaches no other node. Its neighbours' ranks may be running, so it disturbs nothing."""
    here = this_machine()
    job = structs.replace(plan.job, hosts=[here.label], launch=None, need=None, passive=True, inside_follows=False)
    return dataclasses.replace(plan, job=job, access=dataclasses.replace(plan.access, hosts=[here], transport="local"))


def still_allocated(hosts: list[str], slurm_job: str | None) -> list[str] | None:
    """Slurm takes a node that is down out of the job, and then refuses any step that names it. None if it is over."""
    if slurm_job:
        try:
            rows = slurm.ask("squeue", "--noheader", f"--jobs={slurm_job}", "--format=%A|%T|%N").splitlines()
        except UsageError as error:
            return None if slurm.FORGOTTEN in str(error) else hosts  # a controller that is down ends no job
        # One task of an array has the array's own id, for which squeue lists them all.
        state, nodes = next((row.split("|")[1:] for row in rows if row.startswith(f"{slurm_job}|")), ("", ""))
        if state not in ("RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING"):
            return None
        left = {host.label for host in parse_hosts([nodes])}
        return [host for host in hosts if host in left]
    return hosts


def labels_of(names: list[str], hosts: list[str], report: Report | None) -> list[str]:
    """A log has a node's own name, with or without its domain, or an address."""
    known: dict[str, str] = {}
    for host, parsed in zip(hosts, parse_hosts(hosts), strict=True):
        context = report.nodes[host].facts.context if report and host in report.nodes else None
        known |= dict.fromkeys([host, parsed.name, *([context.hostname] if context else [])], host)
    short = {name.partition(".")[0]: host for name, host in known.items() if not name[0].isdigit()}
    found = (known.get(name) or short.get(name.partition(".")[0]) for name in names)
    return list(dict.fromkeys(filter(None, found)))
