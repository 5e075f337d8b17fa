"""Do shared memory, the limits and the host's memory leave room for the job?"""

import dataclasses
from collections.abc import Iterator

from preflight.analysis.findings import JOB, NODE, Finding, Skip, fail, passed, warn
from preflight.analysis.view import Cluster, Node, majority, remembered
from preflight.facts import NOTHING
from preflight.judging.causes import reported
from preflight.judging.declare import node_check
from preflight.models.settings import integer
from preflight.units import count, size

_PROXY_POOL_BYTES = 34_210_176  # per rank with network connections, in NCCL 2.30; older releases need less
_FILES_PER_PEER = 4
_DEFAULT_OPEN_FILES = 1024
_LARGE_JOB_RANKS = 32  # some jobs of this size run out of that default, and most don't
_THREADS_PER_RANK = 128  # NCCL, CUDA, the watchdog and a few data loaders
_MEMORY_PER_RANK_BYTES = 1 << 30  # torch and a CUDA context
_LOST_MEMORY = 0.97  # one DIMM of 32


@node_check("host.shm", "Is there room in /dev/shm for NCCL?",
    blames=[JOB], needs=["host"], disturbs=NOTHING, foresees=["shm"], headline=1)  # fmt: skip
def shm(node: Node) -> Iterator[Finding]:
    """Each rank of a multi-node job keeps 33 MiB there, and Docker gives a container 64 MiB. Under 1 GiB is a
    warning: NCCL keeps more buffers there before 2.24 or a CUDA 12.6 driver, and data loaders always do."""
    node.cluster.need_nccl()
    space = node.host.shm
    fix = "enlarge it: mount -o remount,size=16g /dev/shm"
    if node.context.container:
        fix = "start the container with --shm-size=1g, or mount a Memory emptyDir on /dev/shm"
    if space is None or not space.writable:
        yield fail(JOB, "/dev/shm is missing or not writable", "mount a tmpfs there, with mode 1777")
        return
    if node.job.passive:
        space = dataclasses.replace(space, free_bytes=space.total_bytes)  # what a running job holds is no problem
    if 2 * space.free_bytes < space.total_bytes:
        held = size(space.total_bytes - space.free_bytes)
        fix = f"clear /dev/shm of what crashed jobs left (its files hold {held}), or {fix}"
    free = f"/dev/shm has {size(space.free_bytes)} free"
    pools = node.ranks * _PROXY_POOL_BYTES if node.cluster.multi_node else 0
    if space.total_bytes and space.free_bytes < pools:
        problem = fail if node.nccl_version >= (2, 30, 0) else warn
        yield problem(
            JOB, f"{free}, and {node.vendor.library} needs up to {size(pools)} for {count(node.ranks, 'rank')}", fix
        )
    elif (
        space.total_bytes
        and space.free_bytes < node.rules.thresholds.shm_gib * 2**30
        and node.ranks > 1
        and not _uses_cumem(node)
    ):
        yield warn(JOB, f"{free}; NCCL's guide asks for 1 GiB", fix)
    elif 0 < space.total_bytes < node.rules.thresholds.shm_gib * 2**30 and not node.job.node_only:
        yield warn(JOB, f"/dev/shm holds only {size(space.total_bytes)}; data loaders and vLLM need more", fix)
    yield passed("/dev/shm has room")


def _uses_cumem(node: Node) -> bool:
    driver = (node.facts.nvml and node.facts.nvml.cuda_version) or 0
    enabled = all(integer(node.env.get(name), 1) for name in ("NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE"))
    return node.nccl_version >= (2, 24, 3) and driver >= 12060 and enabled


@node_check("host.limits", "Do the limits on open files, processes and stack leave room for the job?",
    blames=[JOB], needs=["host"], disturbs=NOTHING, foresees=["open-files", "process-limit"], headline=2)  # fmt: skip
def limits(node: Node) -> Iterator[Finding]:
    """It warns only of limits that are too low for a job to start. What a program with many process groups or
    workers needs later can't be foreseen. With NCCL the hard limit on open files is judged, since NCCL raises the soft
    one on the first rank, which needs most. A login's limits are not a Slurm job's: check from where the job will
    run."""
    host, nccl = node.host, node.cluster.backend == "nccl"
    files = node.need(host.open_files, "host")
    allowed = files.hard if nccl else files.soft
    world_size = node.ranks * len(node.job.hosts)
    # Gloo keeps a socket to every other rank, and NCCL only to its neighbours.
    needed = node.rules.thresholds.open_files if nccl else 256 + _FILES_PER_PEER * world_size
    if allowed is not None and allowed < needed:
        yield warn(JOB, f"only {allowed} files may be open, and the job may need {needed}", "raise ulimit -n to 65536")
    threads = _THREADS_PER_RANK * node.ranks
    if host.processes and host.processes.soft is not None and host.processes.soft < threads and node.context.uid:
        summary = f"only {host.processes.soft} threads may run, and the job may need {threads}"
        yield warn(JOB, summary, "raise ulimit -u")
    many_nvlinks = node.ranks >= 8 and any(gpu.fabric_state for gpu in node.own_gpus)
    if nccl and host.stack and host.stack.soft is None and many_nvlinks and node.nccl_version < (2, 28, 3):
        yield warn(JOB, "an unlimited stack gives NCCL's threads only 2 MB, which can crash them", "ulimit -s 8192")
    if world_size >= _LARGE_JOB_RANKS and files.soft is not None and files.soft <= _DEFAULT_OPEN_FILES:
        yield passed(f"limits leave room to start, but whether {files.soft} open files will last was not checked")
    yield passed("limits leave room")


@remembered
def _usual_gib(cluster: Cluster) -> int | None:
    totals = (node.facts.host.memory_bytes for node in cluster.nodes if node.facts.host)
    return majority(round(total / 2**30) for total in totals if total)


@node_check("host.memory", "Is the host's memory all there, and enough of it free?",
    blames=[NODE, JOB], needs=["host"], disturbs=NOTHING, foresees=["killed"])  # fmt: skip
def memory(node: Node) -> Iterator[Finding]:
    """Less than the profile expects fails, and a little less than most peers have, as after a lost DIMM, warns. So
    does under 5% available, or a cgroup that leaves a rank under 1 GiB. On AMD nodes, so does automatic NUMA
    balancing."""
    host, expected, usual = node.host, node.rules.expect.memory_gib, _usual_gib(node.cluster)
    if host.memory_bytes is None:
        raise Skip("this system has no /proc/meminfo")
    gib, has = host.memory_bytes / 2**30, f"has {size(host.memory_bytes)} of memory"
    fix = "look for a failed DIMM in the BMC's log, and reseat or replace it"
    if expected and gib < expected:
        yield fail(NODE, f"{has}, and the profile expects {expected:g} GiB", fix)
    elif not expected and usual and 0.7 * usual < gib + 1 < _LOST_MEMORY * usual:  # much less is another model
        yield warn(NODE, f"{has}, and most peers have {usual} GiB", fix)
    threshold = node.rules.thresholds.available_memory
    if (
        not node.job.passive
        and host.available_bytes is not None
        and host.available_bytes < threshold * host.memory_bytes
    ):
        yield warn(JOB, f"under {threshold:.0%} of the memory is available", "find what holds it: ps -eo rss,user,comm")
    if host.cgroup_memory_bytes and host.cgroup_memory_bytes < _MEMORY_PER_RANK_BYTES * node.ranks:
        summary = f"the cgroup allows {size(host.cgroup_memory_bytes)} for {count(node.ranks, 'rank')}"
        yield warn(JOB, summary, "ask for more memory, as with srun --mem=0")
    for wish in node.vendor.host_wishes(node.facts) if node.cluster.backend == "nccl" else ():
        yield reported(wish, node.vendor, warn)
    yield passed("memory is free")
