"""Every check that a module under `rules` declares, in the order in which they are told."""

import difflib
import importlib
import pkgutil
from collections.abc import Iterable

from preflight import rules
from preflight.job.inputs import UsageError, quoted
from preflight.job.profile import Profile
from preflight.judging.declare import Check
from preflight.rules.site import site_check

# Any other family comes last.
_FAMILY_ORDER = ("node", "launch", "gpu", "net", "rdma", "env", "host", "cluster", "site", "smoke", "burn")


def _depth(check: Check) -> int:
    earlier = [*check.after, *check.consults]
    return max((1 + _depth(other) for other in earlier if other.family == check.family), default=0)


def _in_order(checks: Iterable[Check]) -> list[Check]:
    return sorted(checks, key=lambda check: ((*_FAMILY_ORDER, check.family).index(check.family), _depth(check)))


def _declared() -> Iterable[Check]:
    for module in pkgutil.walk_packages(rules.__path__, f"{rules.__name__}."):
        values = list(vars(importlib.import_module(module.name)).values())
        yield from (value for value in values if isinstance(value, Check) and value.rule.__module__ == module.name)


CHECKS = {check.id: check for check in _in_order(_declared())}
DOCUMENTED = _in_order([*CHECKS.values(), site_check("NAME", passive=False)])
FAMILIES = list(dict.fromkeys(check.family for check in DOCUMENTED))


def checks_for(profile: Profile) -> list[Check]:
    passive = {name for own in profile.all_rules for name, site in own.site.items() if site.passive}
    return _in_order([*CHECKS.values(), *(site_check(name, name in passive) for name in profile.site_names)])


def selectors(values: Iterable[str], profile: Profile) -> list[str]:
    """Ids and families, repeated or separated by commas."""
    names = [name for value in values for name in value.replace(",", " ").split()]
    _refuse_unknown(names, [*(check.id for check in checks_for(profile)), *FAMILIES], "")
    return names


def refuse_unknown_severities(profile: Profile) -> None:
    ids = [check.id for check in checks_for(profile) if not check.always]
    _refuse_unknown([name for own in profile.all_rules for name in own.severity], ids, f"{profile.name}: [severity]: ")


def _refuse_unknown(names: list[str], known: list[str], where: str) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else "`preflight checks` lists them"
            raise UsageError(f"{where}there is no check {quoted(name)}; {hint}")


def checks_that_foresee(cause: str) -> list[str]:
    return [check.id for check in CHECKS.values() if cause in check.foresees]
