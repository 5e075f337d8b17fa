"""The driver's errors in the kernel log."""

from collections.abc import Iterator

from preflight.agent.records.gpu import Gpu, Xid
from preflight.analysis.findings import NODE, Finding, Skip, fail, passed, warn
from preflight.analysis.view import Node
from preflight.facts import NOTHING
from preflight.job.profile import XidClass
from preflight.judging.declare import first_failed, node_check
from preflight.judging.gpus import REBOOT, failed_on, named, reset_advice, unless_spare
from preflight.models.xids import RECOVERY_ACTION_CHANGED
from preflight.rules.gpu.devices import driver, gpu_count, lost
from preflight.rules.gpu.health import ecc, recovery, remap
from preflight.units import count

_GRAVEST_FIRST = ("replace", "reboot", "power", "cooling", "reset", "warn")
_TIME_TO_RESET_SECONDS = 3600


@node_check("gpu.xid", "Has the driver logged a hardware error?",
    blames=[NODE], needs=["kernel_log", "gpu_bus"], after=[driver], consults=[gpu_count, lost, remap, ecc, recovery],
    disturbs=NOTHING, foresees=["gpu-lost", "gpu-ecc", "nvlink"])  # fmt: skip
def xid(node: Node) -> Iterator[Finding]:
    """Xids are classed as NVIDIA's catalogue classes them; a profile can change that. Those that a program causes,
    and those older than a day, fail nothing. One that calls for a reset only warns once the driver has taken its
    request back, or has made none in an hour. An NVSwitch's SXid fails if it is fatal. amdgpu's errors are classed
    by their wording, and a reset or a timeout, which a program can cause, only warns. Many systems let only root read
    the kernel log."""
    node.need_gpus()
    if node.facts.gpu_bus and node.facts.gpu_bus.wsl:
        raise Skip("under WSL the driver logs to Windows")
    log = node.need(node.facts.kernel_log, "kernel_log")
    if not log.readable:
        raise Skip("this user may not read the kernel log")
    gpus = {gpu.bus_id: gpu for gpu in node.own_gpus}
    vendor, events = node.vendor, node.vendor.events(log)
    recent = [event for event in events if event.age_seconds <= node.rules.thresholds.xid_hours * 3600]
    ours = [event for event in recent if event.bus_id in gpus or event.switch or not node.confined]
    classed = [
        (node.rules.xid.get(_key(event)) or vendor.classify(event, gpus.get(event.bus_id)), event) for event in ours
    ]
    told, cause = set(), None
    for kind, event in ((kind, event) for wanted in _GRAVEST_FIRST for kind, event in classed if kind == wanted):
        gpu = gpus.get(event.bus_id)
        if gpu:
            earlier = failed_on(node, event.bus_id, [lost, remap, ecc, recovery])
        else:
            earlier = first_failed(node, [gpu_count, lost])
        cause = cause or earlier
        if earlier or event.bus_id in told:
            continue
        told.add(event.bus_id)
        finding = _finding(node, kind, event, gpu, is_over=kind == "reset" and _seems_over(node, event, gpu, events))
        finding.device = event.bus_id
        finding.evidence = {"minutes ago": round(event.age_seconds / 60), "log": [event.text]}
        yield unless_spare(node, finding, xid.consults)
    if cause:
        raise Skip(f"moot after {cause}")
    yield passed(f"{count(len(events), vendor.event)}, old or harmless" if events else f"no {vendor.event}")


def _key(event: Xid) -> str:
    """In a profile."""
    return event.name or str(event.code)


def _seems_over(node: Node, event: Xid, gpu: Gpu | None, log: list[Xid]) -> bool:
    """A reset leaves the log as it is. But the driver doesn't ask for one after every Xid that needs it."""
    if not gpu or gpu.recovery_action != 0 or _key(event) in node.rules.xid:
        return False
    changes = (each for each in log if (each.code, each.bus_id) == (RECOVERY_ACTION_CHANGED, event.bus_id))
    had_asked = any(change.age_seconds <= event.age_seconds + 1 for change in changes)  # ages are rounded
    return had_asked or event.age_seconds > _TIME_TO_RESET_SECONDS


def _finding(node: Node, kind: XidClass, event: Xid, gpu: Gpu | None, is_over: bool) -> Finding:
    if event.switch:
        summary = f"the NVSwitch at {event.bus_id} logged SXid {event.code}"
    else:
        summary = f"{named(gpu) if gpu else f'the GPU at {event.bus_id}'} logged {node.vendor.event} {_key(event)}"
    reset = reset_advice(gpu) if gpu else REBOOT
    if is_over:
        return warn(
            NODE, f"{summary}, but the driver asks for no reset now", f"unless it has been reset since, {reset}"
        )
    if kind == "warn":
        return warn(NODE, summary, f"{node.vendor.events_guide}; a profile can class it")
    fixes = {
        "reboot": f"{REBOOT}; {'have the baseboard checked' if event.switch else 'reseat the GPU'} if this returns",
        "power": "drain the node, and check the GPU's power cables",
        "cooling": "drain the node, and check its fans, airflow and heat sinks",
        "replace": "drain the node and replace the GPU",
    }
    return fail(NODE, summary, fixes.get(kind, reset))
