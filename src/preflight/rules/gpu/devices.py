"""Are the GPUs there, and does the driver answer?"""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from preflight.agent.records.gpu import Gpu
from preflight.analysis.findings import JOB, NODE, Finding, Skip, Unknown, fail, passed, warn
from preflight.analysis.view import Cluster, Node, majority, remembered
from preflight.facts import NOTHING
from preflight.judging.causes import caused, reported
from preflight.judging.declare import node_check
from preflight.judging.gpus import REBOOT, named
from preflight.models.vendors.vendor import Circumstances
from preflight.units import count


@node_check("gpu.driver", "Does the GPUs' driver answer?",
    blames=[NODE, JOB], needs=["gpus", "gpu_bus"], disturbs=NOTHING, foresees=["driver"], headline=2)  # fmt: skip
def driver(node: Node) -> Iterator[Finding]:
    """NVML, or amdgpu's files, are read in a process that can be abandoned, so a wedged driver is a finding and not a
    hang. A driver that a container hides is the job's fault. Without NVIDIA's persistence daemon a healthy node may be
    slow to start its GPUs, so that is held against it only if a node like it was in time. Other makers' accelerators
    make it unknown, unless the job asked for Gloo."""
    vendor, others = node.vendor, node.unchecked_accelerators
    if node.has_only_unchecked_accelerators and node.job.backend != "gloo":
        raise Unknown(f"its {others} were not checked; with --backend gloo, preflight checks all but them")
    node.need_gpus()
    reading = node.need(node.driver, vendor.probe)
    if trouble := node.facts.troubles.get(vendor.probe):
        if trouble.kind == "error":
            raise Unknown(f"the {vendor.probe} probe failed: {trouble.detail}")
        summary = f"{vendor.source} {trouble.kind} at {reading.unfinished}: {trouble.detail}"
        if trouble.kind == "hung" and reading.unfinished == "nvmlInit" and _may_be_slow(node):
            raise Unknown(f"{summary}; it may only be slow, so start nvidia-persistenced and check again")
        yield fail(NODE, summary, f"{REBOOT}; its kernel log may have an {vendor.event}")
    elif not vendor.has_started(node.facts):
        finding = reported(vendor.why_not(node.facts, _circumstances(node)), vendor)
        if finding.blame is JOB and node.cluster.backend != "nccl":
            raise Skip("no GPU is at hand, and a Gloo job needs none")
        yield finding
    else:
        yield passed(f"driver {reading.driver}" + (others and f"; {others} not checked"))


def _starts_cold(node: Node) -> bool:
    return node.facts.gpu_bus is not None and node.facts.gpu_bus.persistence_daemon is False and len(node.bus_ids) > 1


def _may_be_slow(node: Node) -> bool:
    return _starts_cold(node) and not _some_started_cold(node.cluster)


@remembered
def _some_started_cold(cluster: Cluster) -> bool:
    return any(node.own_gpus and _starts_cold(node) for node in cluster.nodes)


@remembered
def _some_have_gpus(cluster: Cluster) -> bool:
    return any(node.own_gpus for node in cluster.nodes)


def _circumstances(node: Node) -> Circumstances:
    peers_have_gpus = _some_have_gpus(node.cluster)
    return Circumstances(
        node.context.container, node.confined, bool(node.bus_ids), bool(node.expected_gpus), peers_have_gpus
    )


def is_of_the_profile(node: Node, gpu: Gpu) -> bool:
    return not gpu.name or (node.rules.expect.gpu_model or "").lower() in gpu.name.lower()


@remembered
def _usual_counts(cluster: Cluster) -> dict[str | None, int | None]:
    """By model."""
    counts: dict[str | None, list[int]] = {}
    for node in cluster.nodes:
        reading = node.driver
        if reading and reading.gpus and not reading.unfinished and not node.confined:
            counts.setdefault(reading.gpus[0].name, []).append(len(reading.gpus))
    return {model: majority(numbers) for model, numbers in counts.items()}


@node_check("gpu.count", "As many GPUs as expected, as on the PCI bus, and as on the peers?",
    blames=[NODE, JOB], needs=["gpus", "gpu_bus"], after=[driver], disturbs=NOTHING, headline=1)  # fmt: skip
def gpu_count(node: Node) -> Iterator[Finding]:
    """Held against --gpus or the profile, and against the bus and most nodes with the same model. Where a container
    or cgroup may hide GPUs, only --gpus counts, since a profile describes the whole node, and a shortfall is the
    job's. A GPU counts once, however it is partitioned."""
    gpus = node.gpus
    expected = node.job.gpus if node.confined and not node.job.node_only else node.expected_gpus
    has = f"{node.vendor.source} lists {count(len(gpus), 'GPU')}"
    peers = _usual_counts(node.cluster).get(gpus[0].name) if gpus else None
    if node.confined and not gpus and not expected and node.cluster.backend != "nccl":
        raise Skip("no GPU is at hand, and a Gloo job needs none")
    if node.confined and len(gpus) < (expected or 1):
        yield caused(
            "driver/hidden", f"{has} in this container or cgroup; the job needs {expected or 1}", vendor=node.vendor
        )
    elif not node.confined and len(node.bus_ids) > len(gpus):
        absent = sorted(set(node.bus_ids) - {gpu.bus_id for gpu in gpus})
        yield caused("gpu-lost", f"{has}, but the PCI bus has {len(node.bus_ids)}: {', '.join(absent)} is missing")
    elif len(gpus) < (expected or 1):
        yield caused("gpu-lost", f"{has}, not the expected {expected or 'one or more'}")
    elif not expected and not node.confined and peers and len(gpus) < peers:
        yield caused("gpu-lost", f"{has}, while most nodes with this model have {peers}")
    elif expected and len(gpus) > expected:
        yield warn(JOB, f"{has}, more than the expected {expected}", "correct --gpus or the profile")
    model = node.rules.expect.gpu_model
    if other := next((gpu for gpu in node.jobs_gpus if not is_of_the_profile(node, gpu)), None):
        yield warn(JOB, f"has a {other.name}, and the profile expects {model}", "use the profile of this hardware")
    models = " + ".join(f"{n} × {name}" for name, n in Counter(gpu.name or "GPU" for gpu in gpus).items())
    partitions = sum(gpu.partitions or 1 for gpu in gpus)
    yield passed(f"{models} in {partitions} partitions" if partitions > len(gpus) else models)


@node_check("gpu.lost", "Does each GPU answer?",
    blames=[NODE], needs=["gpus"], after=[driver], disturbs=NOTHING, foresees=["gpu-lost"])  # fmt: skip
def lost(node: Node) -> Iterator[Finding]:
    """A GPU is lost if any call of NVML says so, even when its name still reads. One of AMD's is lost if its PCI
    configuration reads as all ones."""
    for gpu in node.gpus:
        if loss := node.vendor.loss(gpu):
            yield replace(reported(loss, node.vendor), summary=f"{named(gpu)} {loss.summary}", device=gpu.bus_id)
    yield passed("every GPU answers")
