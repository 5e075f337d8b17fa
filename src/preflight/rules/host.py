"""The host around the GPUs."""

from collections.abc import Iterator

from preflight.rules.check import node_check
from preflight.rules.findings import Blame, Finding, fail, passed, warn
from preflight.rules.models.settings import integer
from preflight.rules.view import Node
from preflight.rules.wording import count, size

JOB = Blame.JOB

_PROXY_POOL_BYTES = 34_210_176  # per rank with network connections, in NCCL 2.30; older releases need less
_ADVISED_SHM_BYTES = 1 << 30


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
    free = f"/dev/shm has {size(space.free_bytes)} free"
    pools = node.ranks * _PROXY_POOL_BYTES if node.cluster.multi_node else 0
    if space.total_bytes and space.free_bytes < pools:
        problem = fail if node.nccl_version >= (2, 30, 0) else warn
        yield problem(JOB, f"{free}, and NCCL needs up to {size(pools)} for {count(node.ranks, 'rank')}", fix)
    elif space.total_bytes and space.free_bytes < _ADVISED_SHM_BYTES and node.ranks > 1 and not _uses_cumem(node):
        yield warn(JOB, f"{free}; NCCL's guide asks for 1 GiB", fix)
    yield passed("/dev/shm has room")


def _uses_cumem(node: Node) -> bool:
    driver = (node.facts.nvml and node.facts.nvml.cuda_version) or 0
    enabled = all(integer(node.env.get(name), 1) for name in ("NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE"))
    return node.nccl_version >= (2, 24, 3) and driver >= 12060 and enabled
