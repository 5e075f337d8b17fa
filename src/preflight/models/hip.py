"""Which devices HIP has. ROCR_VISIBLE_DEVICES chooses first, and HIP's or CUDA's variable among what that leaves."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from preflight.agent.records.amd import Amdgpu
from preflight.models.defect import Defect
from preflight.models.settings import integer
from preflight.models.visibility import Device, Visibility

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
_C_INTEGER = re.compile(r"[+-]?(0X[0-9A-F]+|0[0-7]*|[1-9][0-9]*)")
_JOIN_THE_GROUP = (
    "add the job's user to the group that owns it, usually render (usermod -aG render USER), and log in again; "
    "a container needs that group's number in --group-add"
)
_SLURMS_DEFAULT = (
    f"unset {CUDA} in each task; Slurm sets both, unless gres.conf has Flags=amd_gpu_env or AutoDetect=rsmi"
)


def visible(env: Mapping[str, str], driver: Amdgpu) -> Visibility:
    """A render node that is missing or hidden is skipped, and the later ones move up."""
    gpus, nodes = {gpu.bus_id: gpu for gpu in driver.gpus}, driver.nodes or []
    forbidden = ["/dev/kfd"] * (driver.kfd == "forbidden")
    forbidden += [f"/dev/dri/renderD{node.render_minor}" for node in nodes if node.access == "forbidden"]
    if forbidden:
        summary = f"this user may not open {forbidden[0]}, so HIP finds no GPU at all"
        return Visibility((), variable=HIP, obstacle=Defect(summary, fix=_JOIN_THE_GROUP))
    given = (node for node in nodes if node.access == "open" and node.bus_id in gpus)
    seen = Visibility(tuple(Device(gpus[node.bus_id], gpus[node.bus_id].uuid, node.partition) for node in given))
    seen = replace(seen, variable=HIP)
    if ROCR in env:
        seen = _first(env[ROCR], seen.devices)
    if (inner := next((name for name in (HIP, CUDA) if name in env), None)) and seen.devices:
        seen = _among(seen, inner, env)
    if ROCR in env and HIP in env and env[HIP].count(",") > env[ROCR].count(","):
        summary = f"torch refuses to start where {HIP} lists more GPUs than {ROCR}"
        return replace(seen, obstacle=Defect(summary, fix=f"unset {HIP}, which counts among the GPUs of {ROCR}"))
    return seen


def _first(value: str, devices: tuple[Device, ...]) -> Visibility:
    """It reads no more entries than there are devices, and gives up altogether at an empty one."""
    seen = _chosen(ROCR, value, devices, _by_rocr)
    unused = value.removesuffix(",").split(",")[len(seen.devices) : len(devices)]
    return Visibility((), variable=ROCR) if unused and not unused[0].strip() else seen


def _among(outer: Visibility, variable: str, env: Mapping[str, str]) -> Visibility:
    seen = _chosen(variable, env[variable], outer.devices, _by_hip)
    if ROCR not in env or not env[variable]:
        return seen
    if seen.ignored is None:
        return seen if outer.ignored is None else replace(outer, devices=seen.devices)
    as_slurm_sets_them = variable == CUDA and env[CUDA] == env[ROCR]
    cure = _SLURMS_DEFAULT if as_slurm_sets_them else f"unset {variable}, or number its GPUs from 0"
    return replace(seen, counts_within=ROCR, cure=cure)


def _chosen(
    variable: str,
    value: str,
    devices: tuple[Device, ...],
    index_of: Callable[[str, tuple[Device, ...], list[int]], int | None],
) -> Visibility:
    entries, indices = value.split(","), list[int]()
    for place, entry in enumerate(entries):
        index = index_of(entry, devices, indices)
        if index is None or not 0 <= index < len(devices):
            ignored = entry if "".join(entries[place:]).strip() else None
            return Visibility(tuple(devices[each] for each in indices), ignored, variable=variable)
        indices += [index] * (index not in indices)
    return Visibility(tuple(devices[each] for each in indices), variable=variable)


def _by_rocr(entry: str, devices: tuple[Device, ...], earlier: list[int]) -> int | None:
    """Lenient about spelling. A repeat ends the list, and so does a UUID that several partitions share."""
    entry = entry.strip().upper()
    if _C_INTEGER.fullmatch(entry):
        named = [integer(entry, -1)]
    else:
        uuids = ((device.uuid or "").upper() for device in devices)
        named = [index for index, uuid in enumerate(uuids) if len(entry) > len("GPU-") and uuid.startswith(entry)]
    return named[0] if len(named) == 1 and named[0] not in earlier else None


def _by_hip(entry: str, devices: tuple[Device, ...], _: list[int]) -> int | None:
    """Strict about spelling, but it skips a repeat, and takes the first device that a UUID fits."""
    if "GPU-" in entry:
        return next((index for index, device in enumerate(devices) if entry in (device.uuid or "")), None)
    return int(entry) if re.fullmatch(r"0|[1-9][0-9]{0,8}", entry) else None
