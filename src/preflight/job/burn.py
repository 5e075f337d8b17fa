"""A burn-in is a check with a duration."""

import dataclasses
import re
from collections.abc import Mapping

from msgspec import structs

from preflight.job.describe import Plan, describe
from preflight.job.inputs import UsageError, quoted
from preflight.job.options import Options

DEFAULT_DURATION = "10m"
_SHORTEST_SECONDS, _LONGEST_SECONDS = 5, 7 * 86400
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"\s*([0-9]{1,9}(?:\.[0-9]+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)"


def seconds_of(duration: str) -> float:
    """A bare number is refused: it means minutes to Slurm, and seconds to `sleep`."""
    text = duration.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise UsageError(f"--duration takes a time with its unit, such as 90s, 10m or 1h30m, not {quoted(duration)}")
    seconds = sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(_PART, text))
    if not _SHORTEST_SECONDS <= seconds <= _LONGEST_SECONDS:
        raise UsageError(f"--duration takes from 5s to 7d, not {quoted(duration)}")
    return seconds


def describe_burn_in(options: Options, duration: str, environment: Mapping[str, str]) -> Plan:
    seconds = seconds_of(duration)
    options.drop_defaults("passive", "smoke", "timeout")  # a config file means these for a check
    if options.passive or options.smoke == "off":
        raise UsageError(f"a burn-in loads the nodes; drop {'--passive' if options.passive else '--smoke off'}")
    plan = describe(options, [], environment)
    if options.timeout is not None and options.timeout <= seconds:
        raise UsageError("--timeout would cut the burn-in short; make it longer than --duration, or drop it")
    return dataclasses.replace(plan, job=structs.replace(plan.job, burn_seconds=seconds))
