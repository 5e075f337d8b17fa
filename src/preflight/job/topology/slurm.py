"""Slurm's topology.conf and topology.yaml, and what `scontrol show topology` prints. A block counts as a leaf."""

import re
from collections import defaultdict

import msgspec
from msgspec import Struct

from preflight.job.hosts import parse_hosts
from preflight.job.inputs import UsageError, quoted
from preflight.job.topology.model import Plug, Topology, as_tree

_NAMING = ("switchname", "blockname", "ringname")
_OTHER_KEYS = ("nodes", "switches", "linkspeed", "level", "blockindex", "blocksize", "blocksizes", "ringindex", "size")
_SETTING = re.compile(r'(\w+)\s*=\s*("[^"]*"|(?:,\s+(?!\w+\s*=)|[^\s="])*)(?:\s+|$)')


class _Switches:
    def __init__(self) -> None:
        self._plugs: list[Plug] = []
        self._above: dict[str, set[str]] = defaultdict(set)
        self._defined: set[str] = set()

    def add(self, name: str, nodes: str, children: str) -> None:
        if not name:
            raise UsageError("a switch has no name")
        if name in self._defined:
            raise UsageError(f"{quoted(name)} is defined twice")
        self._defined.add(name)
        for child in _names(children):
            self._above[child].add(name)
        if not _names(children):  # scontrol repeats under each switch all the nodes below it
            self._plugs += [Plug(name, host) for host in _names(nodes)]

    def tree(self) -> Topology:
        if missing := sorted(self._above.keys() - self._defined):
            parent = min(self._above[missing[0]])
            raise UsageError(f"{quoted(parent)} lists the switch {quoted(missing[0])}, which is not defined")
        return as_tree(self._plugs, self._above)


def _names(ranges: str) -> list[str]:
    return [] if ranges == "(null)" else [host.label for host in parse_hosts([ranges])]


def read_conf(text: str) -> Topology:
    switches, continued = _Switches(), ""
    for number, raw in enumerate(text.split("\n"), start=1):
        line = continued + raw.partition("#")[0].strip()
        continued = line[:-1] if line.endswith("\\") else ""
        try:
            if line and not continued:
                _read_line(line, switches)
        except UsageError as error:
            raise UsageError(f"line {number}: {error}") from None
    if continued:
        raise UsageError("its last line ends in a backslash, so the file seems to be cut short")
    return switches.tree()


def _read_line(line: str, switches: _Switches) -> None:
    if line.lower().startswith("include "):
        raise UsageError("Include is not followed; give the output of scontrol show topology")
    if rest := _SETTING.sub("", line):
        raise UsageError(f"expected settings such as SwitchName=s1 Nodes=gpu[01-16], not {quoted(rest.strip())}")
    pairs = [(key.lower(), value.strip('"')) for key, value in _SETTING.findall(line)]
    settings = dict(pairs)
    if "aggregatedblock" in settings or settings.keys() == {"blocksizes"}:
        return
    if len(settings) < len(pairs):
        raise UsageError("a setting is given twice; each switch takes a line of its own")
    if unknown := [key for key in settings if key not in (*_NAMING, *_OTHER_KEYS)]:
        raise UsageError(f"there is no setting {quoted(unknown[0])}; a switch has Nodes= or Switches=")
    name = next((settings[key] for key in _NAMING if key in settings), "")
    if "switchname" in settings and "level" not in settings and ("nodes" in settings) == ("switches" in settings):
        raise UsageError(f"{quoted(name)} needs either Nodes= or Switches=")
    switches.add(name, settings.get("nodes", ""), settings.get("switches", ""))


class _YamlSwitch(Struct):
    switch: str | int = ""
    block: str | int = ""
    nodes: str | list[str] = ""
    children: str | list[str] = ""


class _YamlLayout(Struct):
    switches: list[_YamlSwitch] = []
    blocks: list[_YamlSwitch] = []


class _YamlTopology(Struct):
    topology: str | int
    cluster_default: bool = False
    tree: _YamlLayout | None = None
    block: _YamlLayout | None = None


def read_yaml(text: str) -> Topology:
    """Of several topologies, a tree before blocks, since blocks need not be switches; and then the default."""
    try:
        listed = msgspec.yaml.decode(text, type=list[_YamlTopology])
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"it is not a valid topology.yaml: {' '.join(str(error).split())}") from None
    listed.sort(key=lambda each: (not each.tree, not each.cluster_default))
    layout = next(filter(None, (each.tree or each.block for each in listed)), _YamlLayout())
    switches = _Switches()
    for each in (*layout.switches, *layout.blocks):
        nodes, children = (
            names if isinstance(names, str) else ",".join(names) for names in (each.nodes, each.children)
        )
        if each.switch and bool(nodes) == bool(children):
            raise UsageError(f"{quoted(str(each.switch))} needs either nodes or children")
        switches.add(str(each.switch or each.block), nodes, children)
    return switches.tree()
