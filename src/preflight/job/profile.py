"""Profiles: what a site expects of its nodes, and how strict each check is."""

from functools import cached_property
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field

from preflight.agent.records.amd import AmdEvent
from preflight.job.hosts import fold, parse_hosts

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(gt=0)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Severity = Literal["fail", "warn", "off"]
XidClass = Literal["reboot", "reset", "power", "cooling", "replace", "warn", "application", "ignore"]
_EVENT = f"^([0-9]+|{'|'.join(get_args(AmdEvent))})$"


class Expect(Struct, omit_defaults=True):
    gpus: Count | None = None
    gpu_model: str | None = None  # a part of the name
    ecc: bool = False
    pcie_width: Count | None = None
    nvlinks: Count | None = None  # or XGMI links: up, on each GPU
    rdma_ports: Count | None = None  # active, at rdma_gigabits or faster
    rdma_gigabits: Amount | None = None
    memory_gib: Amount | None = None
    paths: list[str] = []


class Floor(Struct, omit_defaults=True):
    """For an NCCL all-reduce over all GPUs of each node. A small message never reaches the peak, hence the size."""

    busbw: Amount
    size_gib: Amount
    source: str = ""


class BurnFloor(Struct, omit_defaults=True):
    """What one GPU, or one CPU core, sustains in a burn-in. The last three are in GB/s."""

    tflops: Amount | None = None
    memory: Amount | None = None
    to_device: Amount | None = None
    to_host: Amount | None = None
    source: str = ""


class Floors(Struct, omit_defaults=True):
    one_node: Floor | None = None
    many_nodes: Floor | None = None
    burn: dict[str, BurnFloor] = {}  # by a part of the model's name


class Thresholds(Struct, omit_defaults=True):
    busy_gpu_gib: Amount = 2
    corrected_ecc_errors: Count = 50_000_000
    retired_pages: Count = 63
    xid_hours: Amount = 24
    slow_gpu_factor: Annotated[float, Meta(gt=1)] = 1.5
    memlock_gib: Amount = 4
    shm_gib: Amount = 1
    open_files: Count = 4096
    available_memory: Fraction = 0.05
    free_disk_gib: Amount = 1
    clock_seconds: Amount = 30
    burn_slower_by: Fraction = 0.1
    burn_copy_slower_by: Fraction = 0.25


class SiteCheck(Struct, omit_defaults=True):
    run: str
    arguments: list[str] = []
    timeout: Annotated[float, Meta(gt=0, le=1500)] = 60
    passive: bool = False  # safe beside a running job


class NodeRules(Struct, omit_defaults=True):
    expect: Expect = field(default_factory=Expect)
    floors: Floors = field(default_factory=Floors)
    thresholds: Thresholds = field(default_factory=Thresholds)
    severity: dict[str, Severity] = {}
    xid: dict[Annotated[str, Meta(pattern=_EVENT)], XidClass] = {}
    site: dict[Annotated[str, Meta(pattern=r"^[A-Za-z0-9][\w-]*$")], SiteCheck] = {}


class Profile(Struct, dict=True):
    name: str = ""
    rules: NodeRules = field(default_factory=NodeRules)
    ranges: dict[str, NodeRules] = {}  # each already merged with `rules`

    @cached_property
    def _range_by_host(self) -> dict[str, str]:
        return {host.name: hosts for hosts in self.ranges for host in parse_hosts([hosts])}

    def _range_of(self, label: str) -> str:
        """A range needn't repeat the user, port or domain with which a host was given."""
        name = parse_hosts([label])[0].name if self.ranges else ""
        return self._range_by_host.get(name) or self._range_by_host.get(name.partition(".")[0], "")

    def rules_for(self, label: str) -> NodeRules:
        return self.ranges[hosts] if (hosts := self._range_of(label)) else self.rules

    def unmatched_ranges(self, labels: list[str]) -> str | None:
        """A line about them. Where every host has a range, the other ranges are simply for other hosts."""
        used = {label: self._range_of(label) for label in labels}
        outside, unused = [label for label in labels if not used[label]], self.ranges.keys() - used.values()
        if not (outside and unused):
            return None
        return f"{self.name}: no checked host is in {', '.join(sorted(unused))}; {fold(outside)} got the general rules"

    @property
    def all_rules(self) -> list[NodeRules]:
        return [self.rules, *self.ranges.values()]

    @property
    def site_names(self) -> list[str]:
        return list(dict.fromkeys(name for rules in self.all_rules for name in rules.site))
