"""Can the job's torch use each GPU, and does each compute rightly and as fast as its peers?"""

import re
import shlex
from collections.abc import Iterator

from preflight.agent.records.gpu import Gpu
from preflight.agent.records.ranks import Rank, Torch
from preflight.analysis import rounds
from preflight.analysis.findings import JOB, NODE, Finding, Skip, Unknown, fail, passed, warn
from preflight.analysis.rounds import python_of, skip_if_python_is_guessed
from preflight.analysis.speed import gpu_times, slow_gpus
from preflight.analysis.view import MEASUREMENTS_TO_ACCUSE, Cluster, Node, remembered
from preflight.facts import EVERYTHING, Round
from preflight.judging.causes import caused, stated_cause
from preflight.judging.declare import node_check
from preflight.judging.gpus import named, reset_advice
from preflight.models import cuda
from preflight.models.settings import integer
from preflight.rules.gpu.devices import driver, lost
from preflight.rules.gpu.mapping import ranks, visible

_LOADER_ERROR = re.compile(r"undefined symbol|version .\S+' not found|not defined in file|cannot open shared object")
# What a card does, and no limit or setting of a job's.
_GPU_FAULT = re.compile(
    r"launch failure|illegal (memory|instruction)|misaligned address|hardware stack|unknown error|EXECUTION_FAILED"
)


@node_check("gpu.cuda", "Can the job's torch start CUDA or HIP with this driver and architecture?",
    blames=[NODE, JOB], needs=["torch", "gpu_work"], after=[driver, lost, visible, ranks],
    disturbs=EVERYTHING, foresees=["driver"])  # fmt: skip
def starts_cuda(node: Node) -> Iterator[Finding]:
    """Each rank of the NCCL all-reduce runs a kernel on its GPU first. Versions only explain a failure, since a
    compatibility library can make an old driver work. A GPU that faults while others of its node run the same code is
    the node's fault. A torch that can't load its libraries is the job's."""
    if node.cluster.smoke_backend == "nccl" and (finding := broken_torch(node)):
        yield finding
        return
    torch, vendor = _torch_for_gpus(node), node.vendor
    if torch.cuda is None or not vendor.runs(torch) or "nccl" not in torch.backends:
        summary = f"torch {torch.version} of {python_of(node)} was built without {vendor.platform} or {vendor.library}"
        yield fail(JOB, summary, f"install a {vendor.platform} build of torch")
        return
    started = [rank for own in node.rounds for rank in own]
    unspoilt = _unspoilt(node.cluster).get(node.name, [])
    stuck = {
        rank.local_rank: rank
        for round_ in unspoilt
        for rank in round_.ranks[node.name]
        if rank.stage == "cuda" and rank.trouble
    }
    if stuck:
        findings = [_cuda_failure(node, torch, rank) for rank in stuck.values()]
        first = next(round_ for round_ in unspoilt if not round_.passed)
        for finding in [each for each in findings if each.device] or findings[:1]:
            if not any(rank.stage == "cuda" and rank.trouble for rank in first.all_ranks):
                finding.evidence["first failure"] = rounds.story(first, node.name)
            yield finding
    elif len({rank.local_rank for rank in started if rank.work_seconds is not None}) >= node.ranks:
        yield passed(f"torch {torch.version} starts {vendor.platform} {torch.cuda}")
    else:
        raise _took_no_part(node)


@remembered
def _unspoilt(cluster: Cluster) -> dict[str, list[Round]]:
    return rounds.by_host(rounds.unspoilt(cluster.measurements.rounds))


@remembered
def _started_somewhere(cluster: Cluster) -> bool:
    return any(rank.work_seconds for round_ in cluster.measurements.rounds for rank in round_.all_ranks)


def broken_torch(node: Node) -> Finding | None:
    """Installed, but its libraries don't fit those that the job's variables lead to."""
    torch, library = node.facts.torch, node.facts.nccl
    if not (torch and torch.error and _LOADER_ERROR.search(torch.error)) or rounds.python_is_guessed(node):
        return None
    summary = f"torch cannot be imported by {python_of(node)}: {torch.error}"
    loaded = torch.libnccl or ([library.path] if library and library.path else [])
    if loaded and re.search(r"symbol: _?p?nccl", torch.error):
        summary += f"; it loads {' and '.join(loaded)}"
        other = f"lib{node.vendor.library.lower()}"
        fix = f"take any {other} off LD_PRELOAD and LD_LIBRARY_PATH, or {node.vendor.match_library}"
    else:
        fix = f"{node.vendor.reinstall_torch}, and check LD_LIBRARY_PATH; if the job sets that, use --setup"
    return fail(JOB, summary, fix, hosts=[node.name])


def _took_no_part(node: Node) -> Exception:
    if node.cluster.measurements.timed_out:
        return Unknown(node.cluster.missing("the GPU"))
    return Skip("the node took no part in the all-reduce")


def _torch_for_gpus(node: Node) -> Torch:
    if node.cluster.smoke_backend != "nccl":
        raise Skip("runs only with an NCCL all-reduce")
    torch = node.need(node.facts.torch, "torch")
    skip_if_python_is_guessed(node)
    if torch.error:
        raise Unknown(f"torch cannot be imported by {python_of(node)}: {torch.error}")
    return torch


def _cuda_failure(node: Node, torch: Torch, rank: Rank) -> Finding:
    assert rank.trouble
    said = rank.trouble.detail.partition("\n")[0]
    gpu, vendor = node.gpu_of(rank.local_rank), node.vendor
    summary = f"{vendor.runtime} does not start on {named(gpu) if gpu else f'device {rank.local_rank}'}: {said}"
    cause = stated_cause([rank.trouble.detail], vendor)
    if gpu and _works_beside(node, gpu) and not gpu.processes:
        if cause and cause.blame == "node":
            return caused(cause, summary, device=gpu.bus_id)
        if rank.trouble.kind == "hung" or _GPU_FAULT.search(said):
            fix = f"{reset_advice(gpu)}; if that doesn't cure it, run {vendor.diagnostic} and replace the GPU"
            return fail(NODE, f"{summary}; the same code runs on the node's other GPUs", fix, device=gpu.bus_id)
    if rank.trouble.kind == "hung":
        if not _started_somewhere(node.cluster):
            fix = "it started on no GPU: look for a slow file system, or a torch that must compile its kernels"
            return fail(JOB, summary, fix)
        return fail(NODE, summary, f"drain and reboot the node; its kernel log may have an {vendor.event}")
    installed = node.facts.nvml.driver if node.facts.nvml else None
    needed = cuda.OLDEST_DRIVER.get(integer(torch.cuda, 0), 0)
    if (not cause or cause.cause == "driver") and installed and integer(installed, 0) < needed:
        finding = caused("driver/too-old", summary)
        finding.fix = f"CUDA {torch.cuda} needs driver {needed} or newer, not {installed}: {finding.fix}"
        return finding
    if cause:
        is_full = cause.cause == "gpu-oom"  # although we ask for very little
        return caused("gpu-busy" if is_full else cause, summary, vendor=vendor)
    only = f"{vendor.only_this_gpu}={shlex.quote(gpu.uuid)} " if gpu and gpu.uuid else ""
    return fail(JOB, summary, f"run {only}python -c 'import torch; torch.ones(1).cuda()' on the node to see more")


def _works_beside(node: Node, gpu: Gpu) -> bool:
    """Whether another GPU of this model in the node has run the matrix product."""
    working = map(node.gpu_of, {rank.local_rank for own in node.rounds for rank in own if rank.work_correct})
    return any(other and other is not gpu and other.name == gpu.name for other in working)


@node_check("gpu.compute", "Does a matrix product come out right on each GPU, and as fast as on its peers?",
    blames=[NODE], needs=["torch", "gpu_work", "gpu_times"], after=[driver, lost, visible, ranks, starts_cuda],
    disturbs=EVERYTHING)  # fmt: skip
def compute(node: Node) -> Iterator[Finding]:
    """Six products of 4096 × 4096, compared bit for bit with a known result that uses every bit. A GPU that takes half
    as long again as others of its model is measured twice more before it is named."""
    slow = slow_gpus(node.cluster)
    _torch_for_gpus(node)
    if not (times := gpu_times(node)):
        raise _took_no_part(node)
    wrong = {rank.local_rank for own in node.rounds for rank in own if rank.work_correct is False}
    for index in sorted(times):
        gpu = node.gpu_of(index)
        assert gpu
        if index in wrong:
            fix = f"drain the node, run {node.vendor.diagnostic}, and replace the GPU"
            yield fail(NODE, f"{named(gpu)} computed a matrix product wrongly", fix, device=gpu.bus_id)
        elif (node.name, index) in slow and len(times[index]) >= MEASUREMENTS_TO_ACCUSE:
            summary = f"{named(gpu)} takes {slow[node.name, index]:.1f} times as long as its peers"
            fix = f"check its clocks, power limit and cooling: {node.vendor.status_command(gpu)}"
            yield warn(NODE, summary, fix, device=gpu.bus_id)
    yield passed("every GPU computes rightly")
