"""The job as it was understood."""

from preflight.analysis.view import Cluster
from preflight.job.understood import ANY_HOSTS_WILL_DO, THE_PYTHON_IS
from preflight.render.paths import from_home
from preflight.report.model import Report
from preflight.units import count


def job_in_words(report: Report) -> str:
    job = report.job
    if job.launch is None:
        return ""
    nodes = Cluster(job, report.facts).all_nodes
    is_movable = not job.seating and ANY_HOSTS_WILL_DO in job.launch.assumed
    used = [*dict.fromkeys([*report.good_hosts, *nodes])][: job.need if is_movable else None]
    ranks = sum(max(nodes[host].ranks, len(job.tasks.get(host, ()))) for host in used)
    if job.seating:
        how, ranks = "seen from inside:", len(job.seating.seats)
    elif job.launch.read == "no":
        how = "its command was not read, so it is checked as"
    else:
        how = (job.launch.launcher or "among peers") + (", read in part:" if job.launch.read == "partly" else ":")
    size = count(len(used), "node") if len(used) == len(nodes) else f"{len(used)} of the {len(nodes)} nodes"
    parts = [size, f"{count(ranks, 'rank')} with {report.backend}"]
    if job.master_addr:
        parts.append(f"master {job.master_addr}{f':{job.master_port}' if job.master_port else ''}")
    if job.seating or not job.launch.python_guessed:  # a guess is among what is assumed
        parts += map(
            from_home, sorted({node.facts.context.python for node in nodes.values() if node.facts.context})[:2]
        )
    return f"{how} {', '.join(parts)}"


def what_is_assumed(report: Report) -> str:
    parts = (each.partition(THE_PYTHON_IS) for each in (report.job.launch.assumed if report.job.launch else []))
    return "; ".join(before + guess + from_home(python) for before, guess, python in parts)


def what_is_unchecked(report: Report) -> str:
    """Empty if the job's own settings were checked."""
    job = report.job
    if job.launch is None or job.launch.read == "fully" or job.seating:
        return ""
    return f"the job's settings are {'still to come' if job.inside_follows else 'not checked'}"
