"""Are the job's GPUs free for it?"""

from collections import Counter

from preflight.agent.records.gpu import Gpu, GpuProcess
from preflight.analysis.findings import JOB, Finding, fail, warn
from preflight.analysis.view import Node
from preflight.facts import NOTHING
from preflight.judging.causes import caused
from preflight.judging.gpus import NoReading, command_for, gpu_check, use
from preflight.rules.gpu.devices import driver, lost
from preflight.rules.gpu.mapping import visible
from preflight.units import size

_PROHIBITED, _EXCLUSIVE = 2, 3
_UNSEEN = "a process that can't be seen from here"
_NEEDED_TO_START_BYTES = 1 << 30  # a CUDA context and NCCL's buffers


@gpu_check("gpu.busy", "Are other processes on the job's GPUs?",
    blames=[JOB], needs=["gpus", "gpu_bus"], after=[driver, visible], consults=[lost], disturbs=NOTHING,
    foresees=["gpu-busy", "gpu-oom"], idle_only=True, of_the_job=True, fine="the GPUs are idle",
    reads="memory")  # fmt: skip
def busy(node: Node, gpu: Gpu) -> Finding | None:
    """Busy is not broken, so this never blames the node. It fails only if the job could not even start. A container
    hides other people's processes, so memory in use counts too, but not where the kernel keeps its caches there, as
    on GH200 and GB200. A desktop counts only if it leaves no room, and the MPS server never."""
    if gpu.mig_enabled or (gpu.processes is None and gpu.memory_used_bytes is None):
        raise NoReading  # with MIG, the readings are those of all instances together
    used = use(node, gpu)
    no_room = gpu.memory_bytes is not None and gpu.memory_bytes - used.taken_bytes < _NEEDED_TO_START_BYTES
    is_busy = used.is_busy(node.rules.thresholds.busy_gpu_gib)
    if not (is_busy or no_room):
        return None
    who = ", ".join(map(_spelled, (used.holders if is_busy else used.desktop)[:4]))
    # A holder without a name may be the MPS server, which is usually run in this mode.
    keeps_others_out = gpu.compute_mode == _EXCLUSIVE and any(holder.name for holder in used.holders)
    summary = f"has {size(used.taken_bytes)} in use" if used.taken_bytes else "is in use"
    summary += f" by {who or _UNSEEN}"
    return caused("gpu-busy", summary, fail if no_room or keeps_others_out else warn, node.vendor)


def _spelled(process: GpuProcess) -> str:
    return f"{process.user}'s {process.name} (pid {process.pid})" if process.name else f"pid {process.pid}"


@gpu_check("gpu.mode", "Do the compute mode, MIG and partitions let the job use its GPUs?",
    blames=[JOB], needs=["gpus"], after=[driver, visible], consults=[lost], disturbs=NOTHING,
    foresees=["mig", "gpu-busy"], of_the_job=True, fine="the GPUs are open to the job",
    reads="mode")  # fmt: skip
def mode(node: Node, gpu: Gpu) -> Finding | None:
    """Both are an administrator's choice and no defect, so they never blame the node. NVIDIA does not support NCCL
    between MIG instances, so a node's only rank may have one, and no more. AMD's partitions are GPUs to RCCL, but
    ranks on partitions of different sizes wait for the smallest."""
    if gpu.compute_mode is None and gpu.mig_enabled is None and gpu.partitioning is None:
        raise NoReading
    modes = Counter(own.partitioning for own in node.jobs_gpus if own.partitioning)
    if gpu.partitioning and gpu.partitioning != (usual := modes.most_common(1)[0][0]):
        fix = f"give them one mode with {node.vendor.set_partitions}, or choose GPUs that are alike"
        return warn(JOB, f"is partitioned as {gpu.partitioning}, and others of the job's as {usual}", fix)
    by_instance = node.env.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-")
    if gpu.compute_mode == _PROHIBITED:
        return fail(JOB, "is in compute mode Prohibited", f"run {command_for(gpu, '-c DEFAULT')}")
    if gpu.mig_enabled and not (node.ranks == 1 and gpu.mig_uuids):
        problem = warn if by_instance else fail
        fix = f"use other GPUs, or run {command_for(gpu, '-mig 0')}"
        return problem(JOB, "is split by MIG, on which NCCL is not supported", fix)
    return None
