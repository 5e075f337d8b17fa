"""What a launch command says about its job, and how its options are told from the program's."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from preflight.job.environment import NAME, Variables, values_of
from preflight.job.hosts import Host
from preflight.job.inputs import UsageError, quoted
from preflight.job.meeting import Peers
from preflight.job.spec import Task
from preflight.job.understood import Layout, Program

ANY_PORT = 0  # the job takes a free one, or we can't know which
SAME_VARIABLES = "the variables reach the ranks unchanged"
# These stand for a number that differs between srun's tasks. They are private characters, which nobody types.
TASK_NUMBER, NODE_NUMBER = "\ue000", "\ue001"
_CONTAINER_TOOLS = re.compile(
    r"(?<![\w.=-])(apptainer|singularity|docker|podman|podman-hpc|enroot|shifter|sarus|ch-run)(\s|$)"
)


@dataclass
class Launch:
    launcher: str = ""  # empty for a command that we don't know
    hosts: list[Host] = field(default_factory=list)
    hostfile: Path | None = None  # where it read them
    ranks: int | None = None  # on each node; None is one per GPU
    ranks_by_host: dict[str, int] = field(default_factory=dict)
    master_addr: str | None = None
    master_port: int | None = None
    env: Variables = field(default_factory=dict)  # all that the ranks get
    withheld: dict[str, str] = field(default_factory=dict)  # for a variable that they don't get, why, or what to do
    python: str | None = None  # as shell text
    peers: Peers | None = None
    starts_own_ranks: bool = False  # on the node where it runs, unless it names others
    find_hosts: Callable[["Launch"], None] | None = None  # for a launcher that has to be asked where its ranks land
    srun_context: list[str] = field(default_factory=list)  # the options that the agents' own step needs too
    tasks: dict[str, list[Task]] = field(default_factory=dict)
    mpi_version: str | None = None
    via: list[str] = field(default_factory=list)  # its own way of logging in, with {host}
    notes: list[str] = field(default_factory=list)
    program: Program | None = None
    layout: Layout | None = None
    opaque: bool = False  # it starts something that we can't read, and which may start any number of ranks
    assumed: list[str] = field(default_factory=list)  # in place of lesser things that we can't know
    in_container: bool = False
    agents_in_image: bool = False  # srun_context takes them into that container too
    nodes_to_come: bool = False  # the launcher has yet to ask for them
    is_movable: bool = False  # it runs on whichever of its hosts it is given

    def start_as_ranks(self, inner: "Launch") -> None:
        """For a launcher such as srun, which starts copies of any command and tells them of no master."""
        self.program, self.layout, self.in_container = inner.program, inner.layout, inner.in_container
        self.opaque = inner.opaque or bool(inner.launcher and not inner.starts_own_ranks)
        self.assumed = [*dict.fromkeys(self.assumed + inner.assumed)]
        if not (self.opaque or inner.launcher or "MASTER_ADDR" in inner.env):
            self.assumed.append("the program works out its ranks and master itself")

    def start_program(self, command: "Command", words: list[str], flags: Collection[str]) -> None:
        """For a launcher such as torchrun, which runs a script or a module with its own Python."""
        if "no-python" in flags:
            self.in_container = command.unread().in_container
            self.assumed.append(SAME_VARIABLES)
        else:
            self.python = command.python
            self.program = command.place.program(words[0], "m" in flags or "module" in flags) if words else None

    def withhold(self, names: Collection[str], why: str) -> None:
        self.pass_only({name: variable for name, variable in self.env.items() if name not in names}, why)

    def pass_only(self, sent: Variables, why: str) -> None:
        self.withheld |= {name: why for name in self.env if name not in sent}
        self.env = sent

    def set_master(self) -> None:
        """For a launcher that tells its ranks where the master is, whatever their variables said."""
        own = {"MASTER_ADDR": self.master_addr, "MASTER_PORT": str(self.master_port)}
        other = [name for name in own if name in self.env and self.env[name].value != own[name]]
        self.withhold(other, f"{self.launcher} sets the master from its own options")


@dataclass(frozen=True)
class Whereabouts:
    """Where a command starts."""

    folder: str | None = os.curdir  # None in a container, whose files we can't see
    slurm_variables: Mapping[str, str] | None = None  # in a task of srun's, those that we know beforehand

    def within(self, folder: str | None) -> "Whereabouts":
        return Whereabouts(self.folder and os.path.join(self.folder, folder or ""), self.slurm_variables)

    def program(self, name: str, is_module: bool = False) -> Program | None:
        return Program(name, is_module, os.path.abspath(self.folder)) if self.folder else None


@dataclass(frozen=True)
class Command:
    """What a launcher's reader is given."""

    program: str
    arguments: list[str]
    variables: Variables
    place: Whereabouts
    reader: Callable[[list[str], Variables, Whereabouts], Launch]

    def read_inner(self, words: list[str], variables: Variables, place: Whereabouts | None = None) -> Launch:
        """For a command that this one starts."""
        return self.reader(words, variables, place or self.place)

    def unread(self, launcher: str = "") -> Launch:
        in_container = bool(_CONTAINER_TOOLS.search(" ".join([self.program, *self.arguments])))
        return Launch(launcher, env=self.variables, opaque=True, in_container=in_container)

    @property
    def env(self) -> dict[str, str]:
        return values_of(self.variables)

    @property
    def python(self) -> str | None:
        """As shell text. A launcher such as torchrun runs its ranks with its own."""
        if not self.place.folder:  # a path on this machine says nothing about an image
            return shlex.quote(self.program) if is_python(self.program) else None
        search = self.env.get("PATH", "")
        path = shutil.which(
            os.path.join(self.place.folder, self.program) if "/" in self.program else self.program, path=search
        )
        path = path and os.path.abspath(path)
        python = (path or self.program) if is_python(self.program) else path and _interpreter_of(path, search)
        return python and shlex.quote(python)


@dataclass(frozen=True)
class Option:
    name: str  # without dashes, and with - for _
    values: tuple[str, ...]
    words: tuple[str, ...]  # as typed

    @property
    def value(self) -> str:
        return self.values[0] if self.values else ""


def split_options(
    words: list[str], bare: Collection[str], pairs: Collection[str] = (), letters: bool = False
) -> tuple[list[Option], list[str]]:
    """The launcher's options, and the command that it runs.

    An option takes one value unless it is `bare` or one of the `pairs`, so that those of newer releases do no harm.
    With `letters`, -N2 is N with the value 2.
    """
    options, at = [], 0
    while at < len(words) and words[at].startswith("-") and words[at] not in ("-", "--"):
        word = words[at]
        name, equals, attached = word.lstrip("-").partition("=")
        if letters and word[1] != "-":
            name, equals, attached = word[1], word[2:], word[2:]
        name = name.replace("_", "-")
        wanted = 2 if name in pairs else 0 if equals or name in bare else 1
        values = words[at + 1 : at + 1 + wanted]
        if wanted == 1 and values and re.match("--?[A-Za-z]", values[0]) and " " not in values[0]:
            values = []
        options.append(Option(name, (attached,) if equals else tuple(values), (word, *values)))
        at += 1 + len(values)
    return options, words[at + 1 :] if words[at : at + 1] == ["--"] else words[at:]


def without_assignments(words: list[str]) -> tuple[dict[str, str], list[str]]:
    assigned = {}
    while words and re.match(f"{NAME}=", words[0]):
        name, _, assigned[name] = words[0].partition("=")
        words = words[1:]
    return assigned, words


def number(text: str, what: str, least: int = 1, most: int = 1 << 20) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()) or not least <= int(text) <= most:
        raise UsageError(f"{what} takes a number from {least} to {most}, not {quoted(text)}")
    return int(text)


def port(text: str, what: str) -> int:
    return number(text, what, 0, 65535)


def is_python(word: str) -> bool:
    return re.fullmatch(r"python[\d.]*", Path(word).name) is not None


def _interpreter_of(path: str, search: str) -> str | None:
    if not os.access(path, os.R_OK):
        return None
    with open(path, errors="replace") as file:
        start = file.read(1024)
    # pip writes a shell script when the interpreter's path is long or has a space.
    if wrapped := re.match(r"#!/bin/sh\n'''exec' \"?(.+?)\"? \"\$0\"", start):
        return wrapped[1]
    words = start.partition("\n")[0].removeprefix("#!").split() if start.startswith("#!") else []
    python = next(filter(is_python, words), None)
    return python and shutil.which(python, path=search)
