"""The host around the GPUs."""

import dataclasses
import statistics
from collections.abc import Iterator

from preflight.rules.check import cluster_check, for_each, node_check
from preflight.rules.findings import JOB, LINK, NODE, Finding, Skip, fail, passed, warn
from preflight.rules.models.settings import integer
from preflight.rules.view import Cluster, Node, majority
from preflight.rules.wording import count, size

_PROXY_POOL_BYTES = 34_210_176  # per rank with network connections, in NCCL 2.30; older releases need less
_FILES_PER_PEER = 4
_THREADS_PER_RANK = 128  # NCCL, CUDA, the watchdog and a few data loaders
_MEMORY_PER_RANK_BYTES = 1 << 30  # torch and a CUDA context
_LOST_MEMORY = 0.97  # one DIMM of 32


@node_check("host.shm", "Is there room in /dev/shm for NCCL?", JOB)
def shm(node: Node) -> Iterator[Finding]:
    """Each rank of a multi-node job keeps 33 MiB there, and Docker gives a container 64 MiB. Under 1 GiB is a
    warning, unless NCCL 2.24 and a CUDA 12.6 driver keep their other buffers elsewhere."""
    node.cluster.need_nccl()
    space = node.host.shm
    fix = "clear /dev/shm, or enlarge it: mount -o remount,size=16g /dev/shm"
    if node.context.container:
        fix = "start the container with --shm-size=1g, or mount a Memory emptyDir on /dev/shm"
    if space is None or not space.writable:
        yield fail(JOB, "/dev/shm is missing or not writable", "mount a tmpfs there, with mode 1777")
        return
    if node.job.passive:
        space = dataclasses.replace(space, free_bytes=space.total_bytes)  # what a running job holds is no problem
    free = f"/dev/shm has {size(space.free_bytes)} free"
    pools = node.ranks * _PROXY_POOL_BYTES if node.cluster.multi_node else 0
    if space.total_bytes and space.free_bytes < pools:
        problem = fail if node.nccl_version >= (2, 30, 0) else warn
        yield problem(JOB, f"{free}, and NCCL needs up to {size(pools)} for {count(node.ranks, 'rank')}", fix)
    elif (
        space.total_bytes
        and space.free_bytes < node.rules.thresholds.shm_gib * 2**30
        and node.ranks > 1
        and not _uses_cumem(node)
    ):
        yield warn(JOB, f"{free}; NCCL's guide asks for 1 GiB", fix)
    yield passed("/dev/shm has room")


def _uses_cumem(node: Node) -> bool:
    driver = (node.facts.nvml and node.facts.nvml.cuda_version) or 0
    enabled = all(integer(node.env.get(name), 1) for name in ("NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE"))
    return node.nccl_version >= (2, 24, 3) and driver >= 12060 and enabled


@node_check("host.limits", "Do the limits on open files, processes and stack leave room for the job?", JOB)
def limits(node: Node) -> Iterator[Finding]:
    """NCCL raises its own limit on open files to the hard one, so that is judged. A login's limits are not a Slurm
    job's: check from where the job will run."""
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
        yield warn(
            JOB, f"only {host.processes.soft} threads may run, and the job may need {threads}", "raise ulimit -u"
        )
    many_nvlinks = node.ranks >= 8 and any(gpu.fabric_state for gpu in node.own_gpus)
    if nccl and host.stack and host.stack.soft is None and many_nvlinks and node.nccl_version < (2, 28, 3):
        yield warn(JOB, "an unlimited stack gives NCCL's threads only 2 MB, which can crash them", "ulimit -s 8192")
    yield passed("limits leave room")


@cluster_check("host.memory", "Is the host's memory all there, and enough of it free?", NODE, JOB)
def memory(cluster: Cluster) -> Iterator[Finding]:
    """Less than the profile expects fails, and a little less than most peers have, as after a lost DIMM, warns. So
    does under 5% available, or a cgroup that leaves a rank under 1 GiB."""
    usual = majority(
        round(node.facts.host.memory_bytes / 2**30)
        for node in cluster.nodes
        if node.facts.host and node.facts.host.memory_bytes
    )

    def judged(node: Node) -> Iterator[Finding]:
        host, expected = node.host, node.rules.expect.memory_gib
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
            not cluster.job.passive
            and host.available_bytes is not None
            and host.available_bytes < threshold * host.memory_bytes
        ):
            yield warn(
                JOB, f"under {threshold:.0%} of the memory is available", "find what holds it: ps -eo rss,user,comm"
            )
        if host.cgroup_memory_bytes and host.cgroup_memory_bytes < _MEMORY_PER_RANK_BYTES * node.ranks:
            summary = f"the cgroup allows {size(host.cgroup_memory_bytes)} for {count(node.ranks, 'rank')}"
            yield warn(JOB, summary, "ask for more memory, as with srun --mem=0")
        yield passed("memory is free")

    yield from for_each(cluster.nodes, judged)


@node_check("host.disk", "Is there room for temporary files and caches?", NODE, JOB)
def disk(node: Node) -> Iterator[Finding]:
    """The temporary folder and the home. Free space counts, not a percentage: 5% of a large disk is plenty."""
    disks = node.need(node.facts.disks, "disks")
    if trouble := node.facts.troubles.get("disks"):
        yield warn(JOB, f"the home folder does not answer: {trouble.detail}", "check its mount and file server")
    for name, space in disks.items():
        place, blame = ("the temporary folder", NODE) if name == "tmp" else ("the home folder", JOB)
        small_by_design = space.total_bytes < 2 * node.rules.thresholds.free_disk_gib * 2**30
        enough = space.total_bytes / 20 if small_by_design else node.rules.thresholds.free_disk_gib * 2**30
        if space.writable and (space.free_bytes < enough or space.free_inodes == 0):
            lacks = "has no free inode" if space.free_inodes == 0 else "is nearly full"
            yield warn(blame, f"{place} {lacks}", "clear it", evidence={"free": size(space.free_bytes)})
    yield passed("disks have room")


@cluster_check("host.paths", "Can every node read the paths that the job needs?", NODE, LINK, JOB)
def paths(cluster: Cluster) -> Iterator[Finding]:
    """Those of --path and of the profile. A mount that hangs on one node is that node's fault; on most of them, the
    file server's. A missing path is the job's, unless the profile expects it."""

    def hung_nearly_everywhere(path: str) -> bool:
        hung = [node.facts.paths[path].hung for node in cluster.nodes if path in node.facts.paths]
        return len(hung) > 1 and 2 * sum(hung) > len(hung)

    servers_down = set(filter(hung_nearly_everywhere, {path for node in cluster.nodes for path in node.facts.paths}))

    def judged(node: Node) -> Iterator[Finding]:
        wanted = list(dict.fromkeys([*cluster.job.paths, *node.rules.expect.paths]))
        if not wanted:
            raise Skip("no --path was given")
        for path in wanted:
            state = node.need(node.facts.paths.get(path), "paths")
            if path in servers_down and state.hung:
                yield fail(LINK, f"{path} hangs on most nodes", "check its file server")
            elif state.hung:
                yield fail(NODE, f"{path} hangs: {state.error}", "remount it, or reboot the node")
            elif state.error:
                its_own = path in node.rules.expect.paths and state.error != "Permission denied"
                yield fail(
                    NODE if its_own else JOB,
                    f"{path}: {state.error}",
                    "mount it, or correct the path or its permissions",
                )
        yield passed(f"{count(len(wanted), 'path')} readable")

    yield from for_each(cluster.nodes, judged)


@cluster_check("host.clock", "Do the nodes' clocks agree?", NODE)
def clock(cluster: Cluster) -> Iterator[Finding]:
    """Against the median of the nodes, so a wrong clock on this machine accuses nobody; with two nodes it breaks
    the tie. The time that the answer took is allowed for."""
    offsets = [node.facts.clock.ahead_seconds for node in cluster.nodes if node.facts.clock]
    if len(cluster.nodes) < 2:
        raise Skip("too few nodes to compare")
    usual = statistics.median(offsets + [0.0] * (len(offsets) < 3))

    def judged(node: Node) -> Iterator[Finding]:
        reading = node.need(node.facts.clock, "clock")
        off = reading.ahead_seconds - usual
        if abs(off) - reading.uncertainty_seconds > node.rules.thresholds.clock_seconds:
            summary = f"the clock is {abs(off):.0f} s {'ahead of' if off > 0 else 'behind'} the others'"
            yield warn(NODE, summary, "start chrony or systemd-timesyncd")
        yield passed("clocks agree")

    yield from for_each(cluster.nodes, judged)


@node_check("host.acs", "Does PCIe access control send traffic between GPUs through the CPU?", NODE)
def acs(node: Node) -> Iterator[Finding]:
    """ACS on a PCIe switch slows peer-to-peer and GPUDirect traffic, or hangs it. Only root can read the setting, and
    virtual machines need it on."""
    node.cluster.need_nccl()
    bus = node.need(node.facts.gpu_bus, "gpu_bus")
    if bus.virtual_machine:
        raise Skip("a virtual machine needs ACS")
    if not any(gpu.path[2:-1] for gpu in bus.gpus):
        raise Skip("no GPU is behind a PCIe switch")
    if bus.redirecting_bridges is None:
        raise Skip("only root may read it")
    if bus.redirecting_bridges:
        fix = "turn ACS off in the BIOS, or for each: setpci -s BRIDGE ECAP_ACS+0x6.w=0000"
        summary = f"ACS is on at {count(len(bus.redirecting_bridges), 'PCIe switch port')} above the GPUs"
        yield warn(NODE, summary, fix, evidence={"bridges": " ".join(bus.redirecting_bridges)})
    yield passed("ACS is off")
