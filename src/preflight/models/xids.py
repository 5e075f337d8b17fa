"""Xid errors by the immediate action that NVIDIA's catalogue gives for each."""

import re

from preflight.agent.records.gpu import Gpu, Xid
from preflight.job.profile import XidClass

_BY_CLASS: dict[XidClass, tuple[int, ...]] = {
    "reboot": (79, 151),
    "power": (54,),
    "reset": (46, 48, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158),
    "application": (
        *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 75, 76, 77, 80, 88, 89, 94, 139),
        *(*range(68, 73), *range(82, 87), *range(96, 106), *range(126, 136)),
    ),
    # With 45, 171 and 172, which only follow or describe another, and 162, which says that a feature is back.
    "ignore": (37, 38, 43, 44, 45, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 161, 162, 171, 172),
}
_CLASSES = {code: kind for kind, codes in _BY_CLASS.items() for code in codes}
_NVLINK_5 = range(144, 151)  # the message itself says whether it is fatal
_REPAIR_PENDING = 160
RECOVERY_ACTION_CHANGED = 154

# What the driver may ask for, by its number in NVML and in that Xid.
RECOVERY_ACTIONS: dict[int, tuple[str, XidClass]] = {
    1: ("a reset", "reset"),
    2: ("a reboot", "reboot"),
    3: ("draining its peer-to-peer traffic", "reset"),
    4: ("a drain and reset", "reset"),
    5: ("the recovery of its IMEX domain", "warn"),
    6: ("a reset of its bus", "reboot"),
    7: ("a reboot of the whole system", "reboot"),
}


def classify(xid: Xid, gpu: Gpu | None) -> XidClass:
    if xid.switch or xid.code in _NVLINK_5:
        return "ignore" if "Fatal" not in xid.text else "reboot" if xid.switch else "reset"
    # These two announce a state. Where NVML tells the present one, another check judges that.
    if xid.code == _REPAIR_PENDING:
        return "ignore" if gpu and gpu.repair_pending is not None else "warn"
    if xid.code == RECOVERY_ACTION_CHANGED:
        action = int(found[1], 16) if (found := re.search(r" to 0x([0-9a-f]+)", xid.text)) else 0
        if not action or (gpu and gpu.recovery_action is not None):
            return "ignore"
        return RECOVERY_ACTIONS[action][1] if action in RECOVERY_ACTIONS else "warn"
    return _CLASSES.get(xid.code, "warn")
