"""The state of each GPU's memory and clocks, and the driver's own verdict."""

import statistics

from preflight.agent.records.gpu import BadPages, Gpu
from preflight.analysis.findings import NODE, Finding, Skip, fail, passed, warn
from preflight.analysis.view import Node, remembered
from preflight.facts import NOTHING
from preflight.judging.gpus import REBOOT, NoReading, command_for, gpu_check, reset_advice, use
from preflight.models.xids import RECOVERY_ACTIONS
from preflight.rules.gpu.devices import driver, lost
from preflight.units import count

_REPLACE = "drain the node and replace the GPU"
_COOLING = "check the node's fans, airflow and heat sinks"
# Being idle and the power cap are normal. The general slowdown comes last, because the two before it set it too.
_SLOWDOWNS = (
    (0x80, "the power brake", "check the node's power supplies and cables"),
    (0x40, "hardware thermal protection", _COOLING),
    (0x20, "heat", _COOLING),
    (0x08, "its hardware", "check the node's cooling and power"),
)
_HOT_CELSIUS, _HOTTER_BY_CELSIUS = 70, 30


@gpu_check("gpu.remap", "Is a repair of GPU memory pending, or has one failed?",
    blames=[NODE], needs=["gpus"], after=[driver], consults=[lost], disturbs=NOTHING, foresees=["gpu-ecc"],
    contained=True, fine="no memory repair pending", reads="repairs")  # fmt: skip
def remap(node: Node, gpu: Gpu) -> Finding | None:
    """Row remapping since Ampere, page retirement before, and on the newest GPUs the repair of a channel or a TPC.
    Rows that were remapped in the past are no fault. Nor are the pages that AMD's driver has retired, since it keeps
    its own limit; one that it has yet to retire is a warning."""
    if gpu.bad_pages:
        return _of_bad_pages(gpu.bad_pages)
    if gpu.remap_pending is None and gpu.retirement_pending is None and gpu.repair_pending is None:
        raise NoReading
    if gpu.remap_failed:
        return fail(NODE, "failed to remap a row of memory", _REPLACE)
    if gpu.unrepairable_memory:
        return fail(NODE, "has memory that cannot be repaired", _REPLACE)
    if (gpu.retired_pages or 0) >= node.rules.thresholds.retired_pages:
        return fail(NODE, f"has retired {gpu.retired_pages} pages of memory", _REPLACE)
    if gpu.remap_pending or gpu.retirement_pending:
        repair = "row remapping" if gpu.remap_pending else "page retirement"
        return fail(NODE, f"has a {repair} pending", reset_advice(gpu))
    if gpu.repair_pending:
        return fail(NODE, "has the repair of a memory channel or a TPC pending", reset_advice(gpu))
    return None


def _of_bad_pages(pages: BadPages) -> Finding | None:
    if pages.failed:
        return fail(NODE, f"failed to retire {count(pages.failed, 'bad page')} of memory", _REPLACE)
    if pages.pending:
        return warn(
            NODE, f"has yet to retire {count(pages.pending, 'bad page')} of memory", f"when it is free, {REBOOT}"
        )
    return None


@gpu_check("gpu.ecc", "Has GPU memory had errors that could not be corrected?",
    blames=[NODE], needs=["gpus"], after=[driver], consults=[lost, remap], disturbs=NOTHING, foresees=["gpu-ecc"],
    contained=True, fine="no ECC error", reads="ecc")  # fmt: skip
def ecc(node: Node, gpu: Gpu) -> Finding | None:
    """Counts since the driver was loaded, never lifetime totals. Corrected errors warn only in tens of millions.
    Without persistence mode the counts start again whenever the GPU is left alone, and the pass says so. AMD counts
    for each part of the chip, and also deferred errors, in data that nothing has read yet, which warn."""
    if gpu.sram_threshold_exceeded:
        return fail(NODE, "has had more SRAM errors than NVIDIA allows", _REPLACE)
    if not node.rules.expect.ecc if gpu.ecc_enabled is False else gpu.ecc_uncorrected is None:
        raise NoReading
    if gpu.ecc_uncorrected:
        errors = count(gpu.ecc_uncorrected, "uncorrectable ECC error")
        where = f" in {' and '.join(gpu.ecc_blocks)}" if gpu.ecc_blocks else ""
        fix = f"{node.vendor.after_ecc_errors(gpu)}; replace it if more follow"
        return fail(NODE, f"has had {errors}{where} since the driver loaded", fix)
    if gpu.ecc_deferred:
        summary = f"has had {count(gpu.ecc_deferred, 'deferred ECC error')} since the driver loaded"
        return warn(NODE, summary, f"when it is free, {node.vendor.after_ecc_errors(gpu)}")
    if (gpu.ecc_corrected or 0) > node.rules.thresholds.corrected_ecc_errors:
        return warn(NODE, f"has corrected {gpu.ecc_corrected:,} ECC errors", "plan to replace the GPU")
    if gpu.ecc_enabled is False:
        fix = f"run {command_for(gpu, '-e 1')}, and reboot"
        return warn(NODE, "has ECC off, and the profile expects it on", fix)
    if gpu.persistence_mode is False:
        return passed("no ECC error now, but without persistence mode the driver forgets them")
    return None


@gpu_check("gpu.recovery", "Does the driver itself ask for a reset or a reboot?",
    blames=[NODE], needs=["gpus"], after=[driver], consults=[lost, remap, ecc], disturbs=NOTHING,
    contained=True, fine="the driver asks for no recovery", reads="recovery")  # fmt: skip
def recovery(node: Node, gpu: Gpu) -> Finding | None:
    """The recovery action that recent drivers keep for each GPU."""
    if gpu.recovery_action is None:
        raise NoReading
    if not gpu.recovery_action:
        return None
    if gpu.recovery_action not in RECOVERY_ACTIONS:
        return warn(NODE, f"has recovery action {gpu.recovery_action}", f"{command_for(gpu, '-q')} spells it out")
    needs, kind = RECOVERY_ACTIONS[gpu.recovery_action]
    fix = {"reboot": REBOOT, "reset": reset_advice(gpu)}.get(kind)
    summary = f"needs {needs}, says the driver"
    return fail(NODE, summary, fix) if fix else warn(NODE, summary, "restart nvidia-imex on the domain's nodes")


@gpu_check("gpu.throttle", "Is a GPU being slowed by heat or by its power supply?",
    blames=[NODE], needs=["gpus"], after=[driver], consults=[lost], disturbs=NOTHING, fine="no slowdown",
    reads="throttle")  # fmt: skip
def throttle(node: Node, gpu: Gpu) -> Finding | None:
    """Being idle, application clocks and the power cap are normal, and are ignored. A GPU or its memory that has
    reached the temperature at which it slows down counts too."""
    for part, now, limit in (
        ("it", gpu.celsius, gpu.slowdown_celsius),
        ("its memory", gpu.memory_celsius, gpu.memory_slowdown_celsius),
    ):
        if now and limit and now >= limit:
            return warn(NODE, f"is slowed down by heat: {part} is at {now} °C, and the limit is {limit} °C", _COOLING)
    if gpu.clock_reasons is None:
        raise NoReading
    for bit, cause, fix in _SLOWDOWNS:
        if gpu.clock_reasons & bit:
            evidence = {"degrees Celsius": gpu.celsius} if gpu.celsius else {}
            return warn(NODE, f"is slowed down by {cause}", fix, evidence=evidence)
    return None


@gpu_check("gpu.temperature", "Is an idle GPU far hotter than the others?",
    blames=[NODE], needs=["gpus", "gpu_bus"], after=[driver], consults=[lost, throttle], disturbs=NOTHING,
    fine="no idle GPU is hot", reads="temperature")  # fmt: skip
def temperature(node: Node, gpu: Gpu) -> Finding | None:
    """At 70 °C or more, and 30 °C above the node's other idle GPUs of that model. It will slow down under load."""
    idle = _idle_gpus(node)
    if len({own.name for own in idle}) == len(idle):
        raise Skip("too few idle GPUs to compare")
    others = [own.celsius for own in idle if own.celsius and own.name == gpu.name and own is not gpu]
    if not (gpu.celsius and others and any(own is gpu for own in idle)):
        raise NoReading
    usual = statistics.median(others)
    if gpu.celsius < max(_HOT_CELSIUS, usual + _HOTTER_BY_CELSIUS):
        return None
    if any(slowdown.device == gpu.bus_id for slowdown in throttle.problems(node)):
        raise NoReading(f"moot after {throttle.id}")
    summary = f"is at {gpu.celsius} °C while idle, and the others at {usual:.0f} °C"
    return warn(NODE, summary, f"unless a job has only just left it, {_COOLING}")


@remembered
def _idle_gpus(node: Node) -> list[Gpu]:
    return [gpu for gpu in node.gpus if gpu.celsius and _is_idle(node, gpu)]


def _is_idle(node: Node, gpu: Gpu) -> bool:
    used = use(node, gpu)
    return not (gpu.processes or used.desktop or used.is_busy(node.rules.thresholds.busy_gpu_gib))
