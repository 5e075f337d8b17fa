"""Profiles: what a site expects of its nodes, and how strict each check is."""

import difflib
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from preflight.job.hosts import parse_hosts
from preflight.job.inputs import UsageError, quoted, read_text

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(gt=0)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Severity = Literal["fail", "warn", "off"]
XidClass = Literal["reboot", "reset", "power", "warn", "application", "ignore"]

_MAX_SITE_CHECK_BYTES = 8 << 20


class Expect(Struct, omit_defaults=True):
    gpus: Count | None = None
    gpu_model: str | None = None  # a part of the name
    ecc: bool = False
    pcie_width: Count | None = None
    nvlinks: Count | None = None  # up, on each GPU
    rdma_ports: Count | None = None  # active, at rdma_gigabits or faster
    rdma_gigabits: Amount | None = None
    memory_gib: Amount | None = None
    paths: list[str] = []


class Floor(Struct, omit_defaults=True):
    """For an NCCL all-reduce over all GPUs of each node. A small message never reaches the peak, hence the size."""

    busbw: Amount
    size_gib: Amount
    source: str = ""


class Floors(Struct, omit_defaults=True):
    one_node: Floor | None = None
    many_nodes: Floor | None = None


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
    xid: dict[Annotated[str, Meta(pattern=r"^[0-9]+$")], XidClass] = {}
    site: dict[Annotated[str, Meta(pattern=r"^[A-Za-z0-9][\w-]*$")], SiteCheck] = {}


class Profile(Struct, dict=True):
    name: str = ""
    rules: NodeRules = field(default_factory=NodeRules)
    ranges: dict[str, NodeRules] = {}  # each already merged with `rules`

    @cached_property
    def _by_host(self) -> dict[str, NodeRules]:
        return {host.name: rules for hosts, rules in self.ranges.items() for host in parse_hosts([hosts])}

    def rules_for(self, label: str) -> NodeRules:
        """A range needn't repeat the user, port or domain with which a host was given."""
        if not self.ranges:
            return self.rules
        name = parse_hosts([label])[0].name
        return self._by_host.get(name) or self._by_host.get(name.partition(".")[0]) or self.rules

    @property
    def all_rules(self) -> list[NodeRules]:
        return [self.rules, *self.ranges.values()]

    @property
    def site_names(self) -> list[str]:
        return list(dict.fromkeys(name for rules in self.all_rules for name in rules.site))


def _shipped(kind: str) -> Path:
    """In the wheel, or at the top of a checkout."""
    package = Path(str(resources.files("preflight")))
    return package / "checks" / kind if (package / "checks").is_dir() else package.parents[1] / "checks" / kind


def shipped_profiles() -> list[str]:
    return sorted(path.stem for path in _shipped("profiles").glob("*.toml"))


def _find(name: str) -> Path:
    if name in shipped_profiles():
        return _shipped("profiles") / f"{name}.toml"
    if not Path(name).exists() and not name.endswith(".toml"):
        raise UsageError(f"no profile or file {quoted(name)}; the shipped profiles are {', '.join(shipped_profiles())}")
    return Path(name)


def load_profile(name: str) -> Profile:
    path = _find(name)
    text = read_text(path)
    try:
        table = _table(text)
        if "extends" in table:
            if table["extends"] not in shipped_profiles():
                raise UsageError(f"extends takes one of {', '.join(shipped_profiles())}")
            table = _merged(_table(read_text(_find(table.pop("extends")))), table)
        ranges = table.pop("hosts", {})
        if not isinstance(ranges, dict) or not all(isinstance(each, dict) for each in ranges.values()):
            raise UsageError('write a range of hosts as [hosts."gpu[01-08]".expect]')
        _refuse_overlaps(list(ranges))
        return Profile(
            str(path) if name not in shipped_profiles() else name,
            _rules(table),
            {hosts: _rules(_merged(table, own)) for hosts, own in ranges.items()},
        )
    except (msgspec.DecodeError, UsageError) as error:
        raise UsageError(f"{path}: {str(error).replace('`$.', '`')}") from None


def site_executables(profile: Profile) -> dict[str, bytes]:
    """By `run`: a file beside the profile, or one of the shipped examples."""
    found = {}
    for run in {check.run for rules in profile.all_rules for check in rules.site.values()}:
        beside = Path(profile.name).parent / run
        path = beside if beside.exists() or "/" in run else _shipped("site") / run
        if not path.is_file() or path.stat().st_size > _MAX_SITE_CHECK_BYTES:
            raise UsageError(f"{profile.name}: the site check {beside} is missing, or larger than 8 MiB")
        found[run] = path.read_bytes()
        if not found[run].startswith((b"#!", b"\x7fELF")) or found[run].partition(b"\n")[0].endswith(b"\r"):
            raise UsageError(f"{path} must start with a line such as #!/bin/sh, and have Unix line ends")
    return found


def _table(text: str) -> dict[str, Any]:
    return msgspec.toml.decode(text, type=dict[str, Any])


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    both_tables = (key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict))
    return base | changes | {key: _merged(base[key], changes[key]) for key in both_tables}


def _refuse_overlaps(ranges: list[str]) -> None:
    seen: dict[str, str] = {}
    for hosts in ranges:
        for host in parse_hosts([hosts]):
            if seen.setdefault(host.name, hosts) != hosts:
                raise UsageError(f"{host.name} is in both {seen[host.name]} and {hosts}")


def _rules(table: dict[str, Any]) -> NodeRules:
    _refuse_unknown_keys(table, msgspec.inspect.type_info(NodeRules), "")
    return msgspec.convert(table, NodeRules)


def _refuse_unknown_keys(value: object, expected: msgspec.inspect.Type, where: str) -> None:
    if isinstance(expected, msgspec.inspect.UnionType):
        expected = expected.types[0]
    if isinstance(expected, msgspec.inspect.LiteralType) and value not in expected.values:
        raise UsageError(f"{where.rstrip('.')} takes {', '.join(map(str, expected.values))}")
    for key, item in value.items() if isinstance(value, dict) else ():
        if isinstance(expected, msgspec.inspect.DictType):
            if isinstance(item, dict) and where == "severity.":
                raise UsageError(f'put a check\'s id in quotes, as in "{key}.{next(iter(item), "")}" = "warn"')
            _refuse_unknown_keys(item, expected.value_type, f"{where}{key}.")
        elif isinstance(expected, msgspec.inspect.StructType):
            fields = {each.name: each.type for each in expected.fields}
            if key not in fields:
                raise UsageError(
                    f"there is no key {quoted(where + key)}; did you mean {_nearest(key, list(fields), where)}?"
                )
            _refuse_unknown_keys(item, fields[key], f"{where}{key}.")


def _nearest(key: str, names: list[str], where: str) -> str:
    """At the top, a key may only lack its table."""
    spelled = {name: where + name for name in names}
    if not where:
        spelled |= {name: name for name in ("extends", "hosts")}
        spelled |= {name: f"{name} under [expect]" for name in Expect.__struct_fields__}
    return spelled[difflib.get_close_matches(key, spelled, n=1, cutoff=0)[0]]
