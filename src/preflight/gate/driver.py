"""Under Kubernetes the GPUs' driver comes from a pod, which a taint would keep away, and changes without a reboot."""

import contextlib
import math
from pathlib import Path

from msgspec import structs

from preflight.analysis.findings import Blame, Finding, Status, unknown
from preflight.analysis.view import Cluster
from preflight.gate import clock
from preflight.gate.ledger import Ledger, Moment
from preflight.gate.settings import Kind, Settings
from preflight.report.model import Report
from preflight.rules.gpu.devices import driver
from preflight.units import count

_GRACE_MINUTES = {"kubernetes": 30, "npd": 30}  # the GPU Operator gives its driver's pod 21 to start


def loaded_version() -> str | None:
    with contextlib.suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text().strip()
    return None


def allowing_for_its_pod(report: Report, kind: Kind, settings: Settings, ledger: Ledger) -> list[Finding]:
    """The report's findings. Since when no driver has been loaded is noted in the ledger."""
    (node,) = Cluster(report.job, report.facts).all_nodes.values()
    bus = node.facts.gpu_bus
    if not (node.driver and bus):
        return report.findings
    grace = _GRACE_MINUTES.get(kind, 0) if settings.driver_grace_minutes is None else settings.driver_grace_minutes
    is_away = bool(grace and not node.vendor.has_started(node.facts) and not bus.module_loaded)
    waited = ledger.seconds_without_driver(is_away, Moment(clock.boot_id(), clock.now()))
    minutes_left = math.ceil(grace - waited / 60) if is_away else 0

    def allowing(finding: Finding) -> Finding:
        if finding.check != driver.id or finding.status is not Status.FAIL:
            return finding
        if finding.blame is Blame.NODE and minutes_left > 0:
            summary = f"no driver is loaded; that fails the node in {count(minutes_left, 'minute')}"
            return unknown(summary, check=driver.id)
        if finding.blame is Blame.JOB and kind == "kubernetes" and bus.module_loaded:
            return structs.replace(finding, fix=node.vendor.give_a_pod_gpus)
        return finding

    return list(map(allowing, report.findings))
