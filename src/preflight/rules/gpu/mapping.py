"""Does each rank get a GPU of its own, and can the job's torch use it?"""

from collections import Counter
from collections.abc import Iterator

from preflight.analysis.findings import JOB, Finding, Skip, Unknown, fail, passed, warn
from preflight.analysis.view import Node
from preflight.facts import NOTHING
from preflight.judging.causes import reported
from preflight.judging.declare import first_failed, node_check
from preflight.judging.gpus import named
from preflight.models.settings import integer
from preflight.rules.gpu.devices import driver, gpu_count
from preflight.units import count

_TABLE_ROWS = 32


@node_check("gpu.visible", "What do CUDA_VISIBLE_DEVICES and its like leave?",
    blames=[JOB], needs=["gpus"], after=[driver], consults=[gpu_count], disturbs=NOTHING,
    foresees=["invalid-device", "gpu-isolation"])  # fmt: skip
def visible(node: Node) -> Iterator[Finding]:
    """CUDA silently ends the list at the first entry that names no GPU, and a repeated entry hides every GPU. On a
    node with several models it counts from the fastest. That order is guessed from their memory, unless
    CUDA_DEVICE_ORDER=PCI_BUS_ID or UUIDs settle it, and what rests on the guess only warns. With ROCm,
    ROCR_VISIBLE_DEVICES chooses first, and HIP's or CUDA's variable counts among what that leaves. One render node that
    the user may not open hides every GPU."""
    gpus = _gpus_for_nccl(node)
    seen, variable = node.visibility, node.visibility.variable
    fix = seen.cure or f"unset {variable}, or export {variable}={','.join(map(str, range(gpus)))}"
    within = f"; it counts among those that {node.spelled(seen.counts_within)} leaves" if seen.counts_within else ""
    if seen.obstacle:
        yield reported(seen.obstacle, node.vendor)
    elif seen.repeated:
        yield fail(JOB, f"{node.spelled(variable)} repeats {seen.repeated}, which leaves no GPU", fix)
    elif not seen.devices:
        yield fail(JOB, f"{node.spelled(variable)} leaves none of {count(gpus, 'GPU')}{within}", fix)
    elif seen.ignored is not None:
        leaves = f"leaves {count(len(seen.devices), 'GPU')}: {node.vendor.runtime} ignores it from {seen.ignored!r} on"
        yield warn(JOB, f"{node.spelled(variable)} {leaves}{within}", fix)
    guess = f", taking CUDA's order to be {', '.join(named(each.gpu) for each in seen.devices)}" if seen.guessed else ""
    yield passed(f"{len(seen.devices)} of {gpus} visible{guess}")


@node_check("gpu.ranks", "Does each rank get its own GPU?",
    blames=[JOB], needs=["gpus"], after=[driver, visible], consults=[gpu_count], disturbs=NOTHING,
    foresees=["duplicate-gpu", "invalid-device"])  # fmt: skip
def ranks(node: Node) -> Iterator[Finding]:
    """NCCL refuses two ranks on one GPU, with "invalid usage". The table shows where each local rank would land."""
    gpus = _gpus_for_nccl(node)
    devices, variable, vendor = node.visibility.devices, node.visibility.variable, node.vendor
    if clash := _tasks_clash(node):
        yield clash
        return
    if not devices:
        yield fail(JOB, f"{count(node.ranks, 'rank')}, 0 GPUs", f"unset {variable}")
        return
    table = [
        {"rank": rank, f"{vendor.runtime} index": index, "UUID": devices[index].uuid, "bus id": devices[index].bus_id}
        for rank in range(min(node.ranks, _TABLE_ROWS))
        for index in [rank % len(devices)]
    ]
    may_share = node.nccl_version >= (2, 30, 3) and integer(node.env.get("NCCL_MULTI_RANK_GPU_ENABLE"), 0)
    used, library = devices[: node.ranks], vendor.library
    if node.ranks > len(devices) and not may_share:
        summary = f"{count(node.ranks, 'rank')}, {count(len(devices), 'GPU')}: {library} needs a GPU for each rank"
        fix = f"launch with --nproc-per-node {len(devices)}"
        if len(devices) < gpus:
            fix = node.visibility.cure or f"{fix}, or widen {node.spelled(variable)}"
        yield fail(JOB, summary, fix, evidence={"ranks": table})
    elif node.twin and _taken(node) & _taken(node.twin):
        summary = f"would put its ranks on the GPUs of {node.twin.name}, which is the same machine"
        yield fail(JOB, summary, "give each machine once", evidence={"ranks": table})
    elif (
        len({(device.gpu.index, device.partition) for device in used}) < len(used)
        and node.nccl_version < (2, 30, 7)
        and not may_share
    ):
        summary = "ranks on MIG instances of one GPU share its bus id, which NCCL takes for a duplicate"
        yield fail(JOB, summary, "give each rank a whole GPU", evidence={"ranks": table})
    yield passed(
        f"{count(max(node.ranks, len(node.job.tasks.get(node.name, ()))), 'rank')} per node", evidence={"ranks": table}
    )


def _taken(node: Node) -> set[tuple[str | None, int]]:
    return {(device.uuid, device.partition) for device in node.visibility.devices[: node.ranks]}


def _tasks_clash(node: Node) -> Finding | None:
    """Under srun each task has GPUs of its own, or all share the step's and pick by their local rank."""
    tasks = node.job.tasks.get(node.name, [])
    if not tasks or any(task.gpus is None for task in tasks):
        return None
    needs = f"{node.vendor.library} needs a GPU for each"
    each = max(1, node.ranks // len(tasks))
    table = [{"task": task.local_id, "GPUs": ",".join(task.gpus or []) or "none"} for task in tasks[:_TABLE_ROWS]]
    sharing = Counter(tuple(task.gpus or []) for task in tasks)
    for gpus, sharers in sharing.items():
        if sharers * each > len(gpus):
            summary = f"srun gives {count(sharers * each, 'rank')} {count(len(gpus), 'GPU')}: {needs}"
            fix = "ask srun for as many GPUs as ranks, with --gpus-per-node"
            if node.job.seating:  # whoever started them
                summary = f"{count(sharers, 'rank')} can see only {count(len(gpus), 'GPU')}: {needs}"
                fix = f"give each rank a GPU of its own in {node.visibility.variable}, or all of them all"
            return fail(JOB, summary, fix, evidence={"tasks": table})
    return None


def _gpus_for_nccl(node: Node) -> int:
    """As the runtime counts them, with each partition."""
    gpus = node.gpus
    node.cluster.need_nccl()
    if not gpus:
        cause = first_failed(node, [gpu_count])
        raise Skip(f"moot after {cause}") if cause else Unknown(f"{node.vendor.source} lists no GPU")
    return sum(gpu.partitions or 1 for gpu in gpus)
