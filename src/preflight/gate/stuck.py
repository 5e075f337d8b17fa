"""Probes of earlier runs that were killed, and that the kernel still holds."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from preflight.agent.probes import PROBE_NAME_PREFIX, PROBE_SECONDS
from preflight.analysis.findings import Blame, Finding, fail, unknown
from preflight.gate import clock
from preflight.models.vendors import VENDORS
from preflight.rules.gpu.devices import driver
from preflight.rules.node import agent
from preflight.rules.rdma.devices import devices

# The check whose driver each probe calls. Any other probe waits for a file system, which may be a server's fault.
_CHECKS = {probe: check.id for check in (driver, devices) for probe in check.needs}
_CHECKS |= {vendor.probe: driver.id for vendor in VENDORS.values()}


def stuck_probes() -> Iterator[Finding]:
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # it has ended since
            # Unlike cmdline and environ, these files take no lock that the stuck process may hold.
            name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
            if name.startswith(PROBE_NAME_PREFIX) and _is_ours_and_will_not_die(int(pid)):
                yield _finding(name.removeprefix(PROBE_NAME_PREFIX), int(pid))


def _is_ours_and_will_not_die(pid: int) -> bool:
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    killed = int(status["ShdPnd"][0], 16) >> (signal.SIGKILL - 1) & 1
    dead = status["State"][0] in "ZX" and status["Threads"] == ["1"]
    return int(status["Uid"][0]) == os.getuid() and bool(killed) and not dead


def _finding(probe: str, pid: int) -> Finding:
    summary = f"the {probe} probe of an earlier run (pid {pid}) cannot be killed"
    # A slow driver gets as long as any other run would give it, however short this consumer's limit is.
    if probe in _CHECKS and clock.now() - clock.started(pid) >= PROBE_SECONDS:
        return fail(Blame.NODE, f"hung: {summary}", "drain and reboot the node", check=_CHECKS[probe])
    return unknown(f"{summary}, so no other was started", check=agent.id)
