"""How each GPU is attached: PCIe, and NVLink or XGMI."""

from collections import defaultdict
from collections.abc import Callable
from itertools import product

from preflight.agent.records.gpu import Gpu
from preflight.analysis.findings import NODE, Finding, Skip, fail, passed, warn
from preflight.analysis.view import Cluster, Node, majority, remembered
from preflight.facts import NOTHING
from preflight.judging.declare import first_failed
from preflight.judging.gpus import REBOOT, NoReading, gpu_check, reset_advice
from preflight.rules.gpu.devices import driver, is_of_the_profile, lost
from preflight.rules.gpu.fabric import fabric, gpus_on_board
from preflight.rules.gpu.health import recovery
from preflight.rules.gpu.xid import xid


def _width(gpu: Gpu) -> int | None:
    """A GPU that saves power narrows its link on purpose."""
    return None if gpu.power_state else gpu.pcie_width


def _links_up(gpu: Gpu) -> int | None:
    """MIG turns NVLink off."""
    return None if gpu.nvlinks is None or gpu.mig_enabled else sum(gpu.nvlinks)


@remembered
def _majorities(cluster: Cluster) -> dict[object, int | None]:
    seen: dict[object, list[int]] = defaultdict(list)
    for gpu, reading in product((gpu for node in cluster.nodes for gpu in node.own_gpus), (_width, _links_up)):
        if (value := reading(gpu)) is not None:
            seen[reading, gpu.name].append(value)
            seen[reading, gpu.name, gpu.bus_id].append(value)
    return {key: majority(values) for key, values in seen.items()}


def _in_this_slot(node: Node, reading: Callable[[Gpu], int | None], gpu: Gpu) -> int | None:
    return _majorities(node.cluster).get((reading, gpu.name, gpu.bus_id))


def _usual(node: Node, reading: Callable[[Gpu], int | None], gpu: Gpu) -> int | None:
    """What most GPUs of the same model have: those in the same slot of other nodes, if there are enough."""
    in_this_slot = _in_this_slot(node, reading, gpu)
    return _majorities(node.cluster).get((reading, gpu.name)) if in_this_slot is None else in_this_slot


def on_an_nvlink_board(node: Node, gpu: Gpu) -> bool:
    """Unlike a card, which has NVLink only with a bridge. A virtual machine may get such GPUs without their links."""
    bus = node.facts.gpu_bus
    switched = (bus and bus.switches) or any(own.fabric_state for own in node.own_gpus)
    socketed = node.vendor.is_socketed(gpu) and bus and not bus.virtual_machine
    return gpus_on_board(node) > 1 and bool(switched or socketed)


def _is_outside_the_hive(node: Node, gpu: Gpu) -> bool:
    if not any(own.hive for own in node.own_gpus):
        return False
    usual = majority(own.hive for own in node.gpus if own.name == gpu.name)
    return bool(usual) and gpu.hive != usual and on_an_nvlink_board(node, gpu)


@gpu_check("gpu.pcie", "Is a GPU's PCIe link narrower than it should be?",
    blames=[NODE], needs=["gpus"], after=[driver], consults=[lost], disturbs=NOTHING,
    fine="PCIe links as wide as expected", reads="pcie")  # fmt: skip
def pcie(node: Node, gpu: Gpu) -> Finding | None:
    """Held against the profile, or against GPUs of the same model; never against the card's maximum, since many
    healthy servers wire x8. The generation drops when a GPU is idle, so it isn't judged. Some cards
    narrow the link too: while one that saves power is too narrow, the check is skipped."""
    expected = node.rules.expect.pcie_width
    if not (expected or any(_usual(node, _width, own) for own in node.gpus)):
        raise Skip("no profile, and too few GPUs at full power to compare")
    expected = expected if is_of_the_profile(node, gpu) else None
    wanted, width = expected or _usual(node, _width, gpu), gpu.pcie_width
    if not (wanted and width):
        raise NoReading
    if width >= wanted:
        return None
    if not _width(gpu):
        raise NoReading(f"a link is narrower than x{wanted} while its GPU saves power; check again under load")
    summary = f"has a PCIe link of x{width}, and {'the profile expects' if expected else 'its peers have'} x{wanted}"
    return warn(NODE, summary, "reseat the GPU and its riser")


@gpu_check("gpu.nvlink", "Are the GPU's NVLinks or XGMI links up?",
    blames=[NODE], needs=["gpus", "gpu_bus"], after=[driver], consults=[lost, xid, recovery, fabric], disturbs=NOTHING,
    foresees=["nvlink"], contained=True, fine="links up", reads="links")  # fmt: skip
def nvlink(node: Node, gpu: Gpu) -> Finding | None:
    """Fewer up than on its peers is a warning, as is none on a board that is built around them. Fewer than the
    profile expects is a failure. A GPU that reports no link has none up. A PCIe card needs no bridge, unless the same
    slot of the other nodes has one. AMD's driver tells the links' state only from MI300 on, but a GPU that is
    outside its board's XGMI hive is a warning on any."""
    if cause := first_failed(node, [fabric], on=lambda failure: failure.device is None):
        raise Skip(f"moot after {cause}")
    link = node.vendor.link
    if _is_outside_the_hive(node, gpu):
        fix = f"{REBOOT}; if it stays outside, have its baseboard checked"
        return warn(NODE, f"has no {link} to the node's other GPUs, which are one hive", fix)
    unanswered = gpu.nvlinks is None and not node.vendor.lacks(gpu, "links")
    is_display_card = gpu.nvlinks is None and any(own.nvlinks and own.name != gpu.name for own in node.gpus if gpu.name)
    if gpu.mig_enabled or unanswered or is_display_card:
        raise NoReading
    up, built_in = _links_up(gpu) or 0, on_an_nvlink_board(node, gpu)
    expected = node.rules.expect.nvlinks if is_of_the_profile(node, gpu) else None
    wanted = expected or (_usual if up or built_in else _in_this_slot)(node, _links_up, gpu)
    if built_in and not wanted:  # such a board wires all alike, so two are enough to compare
        wanted = max(_links_up(own) or 0 for own in node.gpus if own.name == gpu.name) if len(node.gpus) > 1 else None
    if wanted:
        summary = f"has {up} {link}s up, and {'the profile expects' if expected else 'its peers have'} {wanted}"
    elif built_in and not up:
        summary, wanted = f"has no {link} up, on a board that joins its GPUs by {link}", 1
    elif not any(map(_links_up, node.gpus)):
        raise Skip(f"no {link} is up, and neither a profile nor a peer says that one should be")
    elif up and wanted is None:
        raise NoReading("no profile, and too few GPUs to compare")
    elif not up:
        raise NoReading
    if up >= (wanted or 0):
        return passed(f"{link}s up")
    down = ", ".join(str(link) for link, active in enumerate(gpu.nvlinks or []) if not active)
    fix = f"{reset_advice(gpu)}; if the links stay down, reseat or replace the GPU"
    finding = (fail if expected else warn)(NODE, summary, fix, evidence={"links down": down or "all"})
    if not up and len(node.gpus) > 1 and not any(map(_links_up, node.gpus)):  # one cause
        finding.summary, finding.hosts = f"every GPU {summary}", [node.name]
        finding.fix = f"{REBOOT}; if the links stay down, have its baseboard or bridges checked"
    return finding
