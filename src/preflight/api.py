"""The Python API."""

import asyncio
import inspect
import logging
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from preflight.analysis.findings import Blame, Finding, Status
from preflight.coordinator.entry import check_plan
from preflight.job.burn import DEFAULT_DURATION, describe_burn_in
from preflight.job.describe import Plan, describe
from preflight.job.inputs import UsageError, quoted
from preflight.job.options import Options
from preflight.job.spec import BackendChoice, HostKeyPolicy, SmokeChoice, TransportChoice
from preflight.report import model
from preflight.report.model import Report

__all__ = ["Blame", "Finding", "Report", "Status", "UsageError", "burn_in", "check", "load_report"]

_File = str | os.PathLike[str]


def check(
    hosts: str | Iterable[str] | None = None,
    *,
    hostfile: _File | None = None,
    transport: TransportChoice = "auto",
    srun_args: str = "",
    peer_timeout: float = 900,
    identity: _File | None = None,
    jump: str | None = None,
    host_keys: HostKeyPolicy | None = None,
    env_file: _File | Iterable[_File] = (),
    master_addr: str | None = None,
    master_port: int | None = None,
    sweep: bool = False,
    min_busbw: float | None = None,
    nproc_per_node: int | None = None,
    backend: BackendChoice = "auto",
    smoke: SmokeChoice = "auto",
    env: Mapping[str, str] | None = None,
    python: str | None = None,
    setup: str | None = None,
    via: str | None = None,
    ssh_config: _File | None = None,
    gpus: int | None = None,
    profile: _File | None = None,
    paths: str | Iterable[str] = (),
    shared: _File | Iterable[_File] = (),
    topology: _File | None = None,
    topology_label: str | Iterable[str] = (),
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    passive: bool = False,
    need: int | None = None,
    strict: bool = False,
    timeout: float | None = None,
) -> Report:
    """As `preflight check`, with its options of the same names. Raises UsageError for a wrong one."""
    return _checked(describe(_options(locals()), [], os.environ))


def burn_in(
    hosts: str | Iterable[str] | None = None, *, duration: str | float = DEFAULT_DURATION, **options: Any
) -> Report:
    """As `preflight burn-in`, with the options of `check`. The duration is "90s", "10m" or "2h", or in seconds."""
    given = inspect.signature(check).bind(hosts, **options)
    given.apply_defaults()
    spelled = duration if isinstance(duration, str) else f"{duration}s"
    return _checked(describe_burn_in(_options(given.arguments), spelled, os.environ))


def _checked(plan: Plan) -> Report:
    note = logging.getLogger("preflight").warning
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return check_plan(plan, note)
    with ThreadPoolExecutor(1) as thread:  # a notebook's own event loop has this one
        return thread.submit(check_plan, plan, note).result()


def load_report(path: _File) -> Report:
    """A report that this or any earlier release saved as JSON."""
    return model.load_report(Path(path))


def _options(given: dict[str, Any]) -> Options:
    env = given["env"] or {}
    if not isinstance(env, Mapping) or not all(
        isinstance(value, str | int | float | os.PathLike) for value in env.values()
    ):
        raise UsageError('env takes names and their values, as in env={"NCCL_DEBUG": "WARN"}')
    plain = {name: _plain(value) for name, value in given.items()}
    plain["env"] = _plain([f"{name}={value}" for name, value in env.items()])
    for name in ("hosts", "env_file", "paths", "shared", "topology_label", "only", "skip"):
        if isinstance(plain[name], str):
            plain[name] = [plain[name]]
    try:
        return msgspec.convert(plain, Options, dec_hook=lambda _, path: Path(path))
    except msgspec.ValidationError as error:
        raise UsageError(str(error).replace("`$.", "`")) from None


def _plain(value: object) -> object:
    """Paths as text, and collections as lists."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and "\0" in value:
        raise UsageError(f"{quoted(value)} has a null character")
    return list(map(_plain, value)) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else value
