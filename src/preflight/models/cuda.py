"""Which GPUs CUDA_VISIBLE_DEVICES leaves, and in what order."""

import re
from dataclasses import replace

from preflight.agent.records.gpu import Gpu
from preflight.models.visibility import Device, Visibility

# The oldest driver that runs each major release of CUDA.
OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_UUID_PREFIXES = ("GPU-", "MIG-")


def visible(value: str | None, gpus: list[Gpu], order: str | None = None) -> Visibility:
    """CUDA puts the fastest GPU first, by a rule that isn't published. So between models the order is a guess."""
    if order == "PCI_BUS_ID" or len({gpu.name for gpu in gpus if gpu.name}) < 2:
        return _chosen(value, gpus)
    seen = _chosen(value, sorted(gpus, key=_likely_speed, reverse=True))
    return replace(seen, guessed=not (value or "").startswith(_UUID_PREFIXES))


def _likely_speed(gpu: Gpu) -> tuple[bool, int, float]:
    """Memory outweighs the architecture, because a small display card may well be the newer one."""
    is_lost = gpu.memory_bytes is None  # then it may be the job's, and mustn't push the others forward
    return is_lost, round((gpu.memory_bytes or 0) / 2**30), float(gpu.capability or 0)


def _chosen(value: str | None, gpus: list[Gpu]) -> Visibility:
    """As torch reads the variable, which imitates the driver."""
    whole = [Device(gpu, gpu.uuid) for gpu in gpus]
    if value is None:
        return Visibility(tuple(whole))
    by_uuid = value.startswith(_UUID_PREFIXES)
    entries = value.split(",")
    keys: list[str | int] = []
    for entry in entries:
        key = (entry if entry.startswith(value[:4]) else None) if by_uuid else _index(entry)
        if key is None:
            break
        if key in keys:
            return Visibility((), repeated=entry.strip())
        keys.append(key)

    instances = [Device(gpu, uuid) for gpu in gpus for uuid in gpu.mig_uuids]
    devices: list[Device] = []
    for key in keys:
        matches = whole[key : key + 1] if isinstance(key, int) else _by_uuid(key, whole, instances)
        if len(matches) != 1:
            break
        if matches[0] in devices and "/" not in str(key):
            return Visibility((), repeated=str(key))
        devices.append(matches[0])
    rest = entries[len(devices) :]
    return Visibility(tuple(devices), ignored=rest[0] if "".join(rest).strip() else None)


def _index(entry: str) -> int | None:
    number = re.match(r"[+-]?[0-9]{1,9}", entry.strip())
    return int(number[0]) if number and int(number[0]) >= 0 else None


def _by_uuid(entry: str, whole: list[Device], instances: list[Device]) -> list[Device]:
    if entry.startswith("MIG-GPU-"):  # before R470: MIG-<GPU's UUID>/<GPU instance>/<compute instance>
        entry = entry.removeprefix("MIG-").partition("/")[0]
    return [device for device in whole + instances if (device.uuid or "").startswith(entry)]
