"""The report as it is saved. Fields are only ever added, so that every stored report stays readable."""

import json
from datetime import datetime
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from preflight.analysis.findings import Finding, Link, Status
from preflight.escaping import printable
from preflight.facts import Facts, Measurements, NodeFacts
from preflight.job.hosts import fold
from preflight.job.inputs import UsageError, read_text
from preflight.job.spec import Backend, Job
from preflight.job.understood import Reading

Content = TypeVar("Content", bound=Struct)

SCHEMA = 1
_MAX_REPORT_BYTES = 2 << 30  # a node with eight GPUs takes 40 kB
_MOST_BYTES_TO_INDENT = 32 << 20  # nobody reads more by eye, and indenting nearly doubles it


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    UNKNOWN = 3


class SmokeSummary(Struct):
    backend: Backend
    world_size: int
    hosts: list[str]
    passed: bool
    seconds: float
    algbw: float | None = None  # GB/s, at the best size
    busbw: float | None = None


class LaunchSummary(Struct):
    launcher: str  # empty if there is none that we know
    read: Reading
    inside: bool  # this is the check from inside the job


class BadSwitch(Struct):
    switch: str
    hosts: list[str]
    check: str


class NodeReport(Struct):
    verdict: Status
    nccl_interface: str | None
    facts: NodeFacts


class Report(Struct, kw_only=True):
    schema: int
    verdict: Status
    exit_code: ExitCode
    findings: list[Finding]
    good_hosts: list[str]
    bad_hosts: list[str]
    bad_links: list[Link]
    bad_switches: list[BadSwitch] = []
    suggested_env: dict[str, str]
    smoke: SmokeSummary | None
    backend: Backend
    started: datetime
    seconds: float
    job: Job
    nodes: dict[str, NodeReport]
    measurements: Measurements
    launch: LaunchSummary | None = None  # only for `run` and guard()
    version: str = "0.1.0"  # of the preflight that judged the facts; that one did not say

    @property
    def because(self) -> str:
        """The end of a line that says that the job doesn't run. With --quiet it may be the only one."""
        if not (failures := [finding for finding in self.findings if finding.status is Status.FAIL]):
            return ""
        first, (check, *others) = failures[0], dict.fromkeys(finding.check for finding in failures)
        where = f" on {fold(first.hosts)}" if first.hosts else ""
        more = f"; {', '.join(others)} failed too" if others else ""
        return printable(f": {first.summary} ({check}{where}){more}")

    @property
    def facts(self) -> Facts:
        return Facts({host: node.facts for host, node in self.nodes.items()}, self.measurements)

    def to_json(self) -> str:
        return json_text(self)


def encodable(record: Content) -> Content:
    """File names and variables need not be UTF-8, but what we write must be: with a question mark for each byte."""
    try:
        msgspec.json.encode(record)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(record), ensure_ascii=False).encode(errors="replace")
        return msgspec.convert(json.loads(text), type(record))
    return record


def json_text(content: Struct) -> str:
    encoded = bytearray()
    msgspec.json.Encoder().encode_into(content, encoded)
    if len(encoded) <= _MOST_BYTES_TO_INDENT:
        encoded[:] = msgspec.json.format(encoded, indent=1)
    encoded += b"\n"
    return encoded.decode()


class _Header(Struct):
    schema: int


def load_report(path: Path) -> Report:
    if path.suffix.lower() in (".html", ".prom"):
        raise UsageError(f"{path} holds no facts to read; give a report that was saved as .json")
    text = read_text(path, _MAX_REPORT_BYTES)
    try:
        schema = msgspec.json.decode(text, type=_Header).schema
        if schema > SCHEMA:
            raise UsageError(
                f"{path} is a report of format {schema}, and this preflight reads up to {SCHEMA}; upgrade it"
            )
        return msgspec.json.decode(text, type=Report)
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} is not a preflight report: {error}") from None
