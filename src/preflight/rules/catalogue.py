"""Every check, in the order in which they are judged: a check can only be moot after an earlier one."""

import difflib
from collections.abc import Iterable

from preflight.job.inputs import UsageError, quoted
from preflight.rules import (
    env,
    gpu,
    gpu_mapping,
    host,
    net_choice,
    net_paths,
    node,
    rdma,
    rdma_memory,
    smoke,
    smoke_speed,
)
from preflight.rules.check import Check

_MODULES = (node, gpu, gpu_mapping, net_choice, net_paths, rdma, rdma_memory, env, host, smoke, smoke_speed)

CHECKS = {each.id: each for module in _MODULES for each in vars(module).values() if isinstance(each, Check)}
FAMILIES = list(dict.fromkeys(check.family for check in CHECKS.values()))


def selectors(values: Iterable[str]) -> list[str]:
    """Ids and families, repeated or separated by commas."""
    names = [name for value in values for name in value.replace(",", " ").split()]
    for name in names:
        if name not in CHECKS and name not in FAMILIES:
            nearest = difflib.get_close_matches(name, [*CHECKS, *FAMILIES], n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else "`preflight checks` lists them"
            raise UsageError(f"there is no check {quoted(name)}; {hint}")
    return names
