"""What each consumer expects: how long it waits, what it reads, and what an exit status means to it."""

import sys
import syslog
from collections.abc import Mapping
from dataclasses import dataclass

from preflight.escaping import printable
from preflight.gate.run import Outcome
from preflight.gate.settings import Kind, Settings
from preflight.gate.verdict import Standing

# Not 1 or 2, with which Python exits if it can't start us: the shipped hook fails a Prolog for this status alone.
PROLOG_FAILED = 10

_NPD_BYTES = 80
_NAGIOS_BYTES = 1000  # NRPE's limit, less room for the line's end
_NAGIOS_WORDS = ("OK", "WARNING", "CRITICAL", "UNKNOWN")


@dataclass(frozen=True)
class Consumer:
    limit_seconds: float  # its default, where it has one
    statuses: Mapping[Standing, int]  # any other is 0
    usage: int


_FAILING, _RECOVERING, _UNKNOWN = Standing.FAILING, Standing.RECOVERING, Standing.UNKNOWN
CONSUMERS: dict[Kind, Consumer] = {
    "slurm-health": Consumer(60, {_FAILING: 1, _RECOVERING: 1, _UNKNOWN: 3}, usage=2),
    "slurm-prolog": Consumer(60, {}, usage=0),
    "kubernetes": Consumer(300, {_FAILING: 1, _RECOVERING: 1, _UNKNOWN: 3}, usage=2),
    "npd": Consumer(5, {_FAILING: 1, _RECOVERING: 1, _UNKNOWN: 2}, usage=2),
    "nagios": Consumer(10, {_FAILING: 2, _RECOVERING: 1, Standing.WARNING: 1, _UNKNOWN: 3}, usage=3),
}


def tell(kind: Kind, outcome: Outcome, settings: Settings) -> int:
    """Print and log the outcome, and return the exit status."""
    verdict, status = outcome.verdict, _status(kind, outcome, settings)
    details = [printable(remark) for remark in (*outcome.notes, *outcome.troubles)]
    whole = "; ".join([verdict.line_with_fix, *details])
    if kind == "npd":
        line = _cut("; ".join([verdict.line, *details]), _NPD_BYTES)
    elif kind == "nagios":
        # Nagios takes what follows a bar for performance data.
        line = _cut(f"PREFLIGHT {_NAGIOS_WORDS[status]} - {whole}".replace("|", "/"), _NAGIOS_BYTES)
    else:
        line = f"{verdict.standing.value.upper()}  {whole}"
    sys.stdout.buffer.write(f"{line}\n".encode(errors="replace"))
    sys.stdout.flush()
    if verdict.standing is not Standing.HEALTHY or details:
        log(kind, f"{verdict.standing.value}: {whole}")
    return status


def log(kind: Kind, line: str) -> None:
    """Slurm throws a hook's output away. The others keep it."""
    if kind.startswith("slurm"):
        syslog.openlog("preflight", facility=syslog.LOG_DAEMON)
        syslog.syslog(syslog.LOG_WARNING, f"{kind}: {printable(line)}")


def _status(kind: Kind, outcome: Outcome, settings: Settings) -> int:
    statuses, standing = CONSUMERS[kind].statuses, outcome.verdict.standing
    if kind == "slurm-prolog":
        # Failing drains the node too, so a node that the cap keeps in service must not fail.
        fails = settings.fail_prolog and standing is Standing.FAILING and outcome.is_out and not settings.dry_run
        return PROLOG_FAILED if fails else 0
    if kind == "npd" and settings.dry_run and not outcome.verdict.is_fit:
        return statuses[_UNKNOWN]  # its exit status is this gate's action
    return statuses.get(standing) or (statuses[_UNKNOWN] if outcome.troubles else 0)


def _cut(text: str, size: int) -> str:
    return text.encode(errors="replace")[:size].decode(errors="ignore")
