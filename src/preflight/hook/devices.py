"""The GPUs that this process may open, and the variables that choose among them. No driver is called."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

KFD_PROPERTIES = "/sys/class/kfd/kfd/topology/nodes/*/properties"


class InReach(NamedTuple):
    devices: list[str]  # each N of /dev/nvidiaN, or else of ROCm's /dev/dri/renderDN
    visible: str | None
    visible_first: str | None = None  # a variable that chooses before that one


def in_reach(env: Mapping[str, str]) -> InReach:
    paths = (path for path in glob.glob("/dev/nvidia[0-9]*") if os.access(path, os.R_OK))
    numbers = [number for path in paths if (number := path.partition("nvidia")[2]).isdecimal()]
    visible = env.get("CUDA_VISIBLE_DEVICES")
    if os.path.exists("/dev/nvidiactl") or numbers or not (minors := _render_minors()):
        return InReach(numbers, visible)
    return InReach(minors, env.get("HIP_VISIBLE_DEVICES", visible), env.get("ROCR_VISIBLE_DEVICES"))


def _render_minors() -> list[str]:
    """There are also render nodes for partitions that are not in use, so the driver's list counts."""
    minors = []
    for path in glob.glob(KFD_PROPERTIES):
        with contextlib.suppress(OSError), open(path) as properties:  # a cgroup may hide it
            minors += re.findall(r"^drm_render_minor ([1-9]\d*)$", properties.read(), re.MULTILINE)
    return [minor for minor in minors if os.access(f"/dev/dri/renderD{minor}", os.R_OK)]
