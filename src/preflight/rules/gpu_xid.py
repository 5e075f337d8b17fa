"""The driver's errors in the kernel log."""

from collections.abc import Iterator

from preflight.rules.check import node_check
from preflight.rules.each_gpu import failed_on, named, reset_advice
from preflight.rules.findings import NODE, Finding, Skip, fail, passed, warn
from preflight.rules.models.xids import classify
from preflight.rules.view import Node
from preflight.rules.wording import count

_GRAVEST_FIRST = ("reboot", "power", "reset", "warn")


@node_check("gpu.xid", "Has the driver logged a hardware error?", NODE)
def xid(node: Node) -> Iterator[Finding]:
    """Xids are classed as NVIDIA's catalogue classes them; a profile can change that. Those that a program causes,
    and those older than a day, fail nothing. Many systems let only root read the kernel log."""
    node.need_nvidia()
    node.moot_after("gpu.driver")
    log = node.need(node.facts.kernel_log, "kernel_log")
    if not log.readable:
        raise Skip("this user may not read the kernel log")
    gpus = {gpu.bus_id: gpu for gpu in node.own_gpus}
    recent = [each for each in log.xids if each.age_seconds <= node.rules.thresholds.xid_hours * 3600]
    classed = [(classify(each, node.rules.xid), each) for each in recent if each.bus_id in gpus or not node.confined]
    told, cause = set(), None
    for kind, each in ((kind, each) for wanted in _GRAVEST_FIRST for kind, each in classed if kind == wanted):
        gpu = gpus.get(each.bus_id)
        if gpu:
            earlier = failed_on(node, each.bus_id, "gpu.lost", "gpu.remap", "gpu.ecc", "gpu.recovery")
        else:
            earlier = node.cluster.failed(node.name, "gpu.count", "gpu.lost")
        cause = cause or earlier
        if earlier or each.bus_id in told:
            continue
        told.add(each.bus_id)
        fix = {
            "reboot": "drain and reboot the node; reseat the GPU if this returns",
            "power": "drain the node, and check the GPU's power cables",
            "reset": reset_advice(gpu) if gpu else "drain and reboot the node",
            "warn": "look it up in NVIDIA's Xid catalogue; a profile can class it",
        }[kind]
        yield (warn if kind == "warn" else fail)(
            NODE,
            f"{named(gpu) if gpu else f'the GPU at {each.bus_id}'} logged Xid {each.code}",
            fix,
            device=each.bus_id,
            evidence={"minutes ago": round(each.age_seconds / 60), "log": [each.text]},
        )
    if cause:
        raise Skip(f"moot after {cause}")
    yield passed(f"{count(len(log.xids), 'Xid')}, old or harmless" if log.xids else "no Xid")
