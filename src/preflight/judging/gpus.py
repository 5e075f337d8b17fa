"""Judging a node's GPUs one by one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from preflight.agent.records.gpu import Gpu, Reading
from preflight.analysis.findings import Finding, Skip, Status, passed, skip, unknown
from preflight.analysis.view import Cluster, Node, remembered
from preflight.judging.declare import Check, Findings, first_failed, for_each
from preflight.models.gpu_use import GpuUse, use_of
from preflight.models.vendors import VENDORS
from preflight.models.vendors.nvidia import command_for as command_for
from preflight.models.vendors.vendor import REBOOT as REBOOT


def named(gpu: Gpu) -> str:
    return f"GPU {gpu.index} ({gpu.bus_id})" if gpu.bus_id else f"GPU {gpu.index}"


def reset_advice(gpu: Gpu) -> str:
    return VENDORS[gpu.vendor].reset_advice(gpu)


def use(node: Node, gpu: Gpu) -> GpuUse:
    return use_of(gpu, node.rules.thresholds.busy_gpu_gib, bool(node.facts.gpu_bus and node.facts.gpu_bus.wsl))


@remembered
def _spare(node: Node) -> set[str | None]:
    """The bus ids of GPUs that a job which is being launched is known to leave alone."""
    job, tasks = node.job, node.job.tasks.get(node.name, [])
    if not (job.launch or job.seating) or node.visibility.guessed or any(task.gpus != tasks[0].gpus for task in tasks):
        return set()
    ranks = None if job.launch and job.launch.opaque and not job.seating else max(node.ranks, len(tasks))
    return {gpu.bus_id for gpu in node.own_gpus} - {device.gpu.bus_id for device in node.visibility.devices[:ranks]}


def unless_spare(node: Node, finding: Finding, after: Sequence[Check]) -> Finding:
    """A fault that stays within one GPU needn't stop a job on the others. It is told once, as a failure would be."""
    if (
        finding.status is not Status.FAIL
        or finding.device not in _spare(node)
        or (finding.fix or "").startswith(REBOOT)
    ):
        return finding
    for check in after:
        if any(problem.device == finding.device for problem in check.problems(node)):
            return skip(f"moot after {check.id}")
    return replace(finding, status=Status.WARN, summary=f"{finding.summary}; the job doesn't use it")


class NoReading(Exception):
    """The GPU has nothing for this check to judge. With a reason, it may have the fault, so the check can't pass."""


@dataclass(eq=False, kw_only=True)
class gpu_check(Check):
    """The rule is called for each GPU on which no check that it consults has failed.

    It words a problem as it would follow the GPU's name, unless it names the host, for a fault of the whole node.
    It returns a pass only to say something other than `fine`.
    """

    fine: str  # what a pass says
    reads: Reading
    of_the_job: bool = False  # only the GPUs on which its ranks would land
    contained: bool = False  # what it finds on one GPU leaves the others usable

    def __call__(self, rule: Callable[[Node, Gpu], Finding | None]) -> Check:
        self.rule = rule
        return self

    def _apply(self, cluster: Cluster, nodes: list[Node]) -> Findings:
        return for_each(nodes, self._each_gpu)

    def _each_gpu(self, node: Node) -> Iterator[Finding]:
        gpus, judged, fine, not_a_pass = node.gpus, 0, self.fine, None
        if self.of_the_job:
            node.cluster.need_nccl()
            gpus = node.jobs_gpus
        guessed = self.of_the_job and node.visibility.guessed and len(gpus) < len(node.gpus)
        some_failed = first_failed(node, self.consults)
        for gpu in gpus:
            if earlier := some_failed and failed_on(node, gpu.bus_id, self.consults):
                not_a_pass = f"moot after {earlier}"
                continue
            try:
                finding = self.rule(node, gpu)
                judged += 1
            except NoReading as reason:
                finding = self._unanswered(node, gpu)
                not_a_pass = not_a_pass or str(reason)
            if not finding:
                continue
            if finding.status is Status.PASS:
                fine = finding.summary
                continue
            if not finding.hosts:
                finding.summary, finding.device = f"{named(gpu)} {finding.summary}", gpu.bus_id
            if guessed and finding.status is Status.FAIL:
                finding.status, finding.summary = Status.WARN, f"{finding.summary}, and CUDA is likely to choose it"
            yield unless_spare(node, finding, self.consults) if self.contained else finding
        if not_a_pass or not judged:
            raise Skip(not_a_pass or "the GPUs or their driver don't report this")
        if guessed:
            yield passed(f"{fine}, if CUDA chooses {', '.join(map(named, gpus))}")
        else:
            yield passed(fine if judged == len(gpus) else f"{fine}, on {judged} of {len(gpus)} GPUs")

    def _unanswered(self, node: Node, gpu: Gpu) -> Finding | None:
        error = node.vendor.silence(gpu, self.reads, node.gpus)
        return unknown(f"{named(gpu)} did not answer: {error}", hosts=[node.name]) if error is not None else None


def failed_on(node: Node, bus_id: str | None, checks: Sequence[Check]) -> str | None:
    return first_failed(node, checks, on=lambda failure: failure.device == bus_id)
