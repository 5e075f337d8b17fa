"""The options that describe a job. The command's flags, and the guards of both the command and the API, follow."""

import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from msgspec import Struct, structs

from preflight.job.env_file import read_env_file
from preflight.job.environment import NAME, Variable, Variables
from preflight.job.hosts import Host, parse_hosts, read_host_file, unique
from preflight.job.inputs import MAX_VARIABLE_BYTES, UsageError, quoted
from preflight.job.profile_files import shipped_profiles
from preflight.job.seating import DEFAULT_PEER_TIMEOUT
from preflight.job.spec import MAX_RANKS_PER_NODE, BackendChoice, HostKeyPolicy, SmokeChoice, TransportChoice


@dataclass(frozen=True)
class Flag:
    help: str
    metavar: str | None = None
    least: int | None = None
    most: int | None = None
    spelled: str = ""  # on the command line, where that is not just the option's name with dashes
    must_exist: bool = False
    choices: Callable[[], list[str]] | None = None  # for the shell's completion
    harmless: bool | None = None  # a stranger's config file may set it; by default, unless it takes text

    def names(self, option: str) -> list[str]:
        return self.spelled.split() or [f"--{option.replace('_', '-')}"]

    def refuse_out_of_range(self, name: str, value: Any) -> None:
        if value is not None and self.least is not None and not self.least <= value <= (self.most or math.inf):
            raise UsageError(f"{name} takes a number from {self.least} {f'to {self.most}' if self.most else 'up'}")


@dataclass(frozen=True)
class Configured:
    """What a config file adds to the flags."""

    path: Path
    values: dict[str, Any]  # by option
    distrust: str | None  # why a file that was merely found may be somebody else's work

    def need_trust(self, to: str) -> None:
        if self.distrust:
            raise UsageError(
                f"{self.path} may not {to}, because {self.distrust}; "
                "name it with --config if you trust it, or do without: --config /dev/null"
            )


ProfileOption = Annotated[
    str | None,
    Flag(
        "What the nodes should have, and the site's thresholds.", "NAME|FILE", choices=shipped_profiles, harmless=True
    ),
]
OnlyOption = Annotated[list[str], Flag("Run only this check or family; repeatable.", "ID", harmless=True)]
SkipOption = Annotated[list[str], Flag("Leave out this check or family; repeatable.", "ID", harmless=True)]
_HOSTS = "gpu[01-16], a,b or user@host:2222. Default: a launch command's, the Slurm allocation, else this machine."


class Options(Struct, kw_only=True, dict=True):
    hosts: Annotated[list[str] | None, Flag(_HOSTS, spelled="HOSTS", harmless=True)] = None
    hostfile: Annotated[Path | None, Flag("Hosts, as mpirun, DeepSpeed and pdsh take them.", "FILE", harmless=True)] = (
        None
    )
    transport: Annotated[TransportChoice, Flag("auto: the first that fits of peer, slurm, ssh and local.")] = "auto"
    srun_args: Annotated[str, Flag("More for the slurm transport, such as a container image.", "OPTIONS")] = ""
    peer_timeout: Annotated[
        float, Flag("How long peers or ranks wait for each other. Default: 900.", "SECONDS", least=1)
    ] = DEFAULT_PEER_TIMEOUT
    via: Annotated[str | None, Flag("Reach nodes through this, as in 'kubectl exec -i {host} --'.", "COMMAND")] = None
    ssh_config: Annotated[Path | None, Flag("As ssh -F.", "FILE", must_exist=True)] = None
    identity: Annotated[Path | None, Flag("As ssh -i.", "FILE", must_exist=True)] = None
    jump: Annotated[str | None, Flag("As ssh -J.", "HOST")] = None
    host_keys: Annotated[HostKeyPolicy | None, Flag("Default: as your ssh configuration says.", harmless=False)] = None
    python: Annotated[str | None, Flag("The job's interpreter, or a command that ends in one.", "COMMAND")] = None
    setup: Annotated[str | None, Flag("Run first on each node, as in 'module load cuda'.", "SHELL")] = None
    env: Annotated[list[str], Flag("A variable of the job; repeatable.", "NAME=VALUE")] = []
    env_file: Annotated[list[Path], Flag("The job's variables, one a line.", "FILE")] = []
    nproc_per_node: Annotated[
        int | None, Flag("Default: one per GPU.", "N", 1, MAX_RANKS_PER_NODE, "--nproc-per-node --nproc_per_node")
    ] = None
    master_addr: Annotated[
        str | None, Flag("Default: the first good host.", "HOST", spelled="--master-addr --master_addr", harmless=True)
    ] = None
    master_port: Annotated[int | None, Flag("Default: 29500.", "PORT", 1, 65535, "--master-port --master_port")] = None
    backend: Annotated[BackendChoice, Flag("The job's. auto: nccl if any node has an NVIDIA or AMD GPU.")] = "auto"
    smoke: Annotated[SmokeChoice, Flag("The all-reduce. gloo leaves the GPUs alone.")] = "auto"
    sweep: Annotated[bool, Flag("Time the all-reduce at every size from 1 KiB up.")] = False
    min_busbw: Annotated[float | None, Flag("Warn below this bus bandwidth.", "GB/S", least=0)] = None
    gpus: Annotated[int | None, Flag("How many GPUs each node should have.", "N", least=1)] = None
    profile: ProfileOption = None
    paths: Annotated[
        list[str], Flag("Must be readable on every node; repeatable.", "PATH", spelled="--path", harmless=True)
    ] = []
    shared: Annotated[list[str], Flag("Must be one writable folder on all nodes; repeatable.", "PATH")] = []
    topology: Annotated[
        Path | None, Flag("The switches, from Slurm, ibnetdiscover or kubectl.", "FILE", harmless=True)
    ] = None
    topology_label: Annotated[
        list[str], Flag("A Kubernetes label that names a switch; repeat from the top down.", "KEY", harmless=True)
    ] = []
    only: OnlyOption = []
    skip: SkipOption = []
    passive: Annotated[bool, Flag("Disturb no running job: no CUDA, load or all-reduce.")] = False
    need: Annotated[int | None, Flag("Succeed if N hosts pass together; the rest are spares.", "N", least=1)] = None
    strict: Annotated[bool, Flag("Warnings fail.")] = False
    timeout: Annotated[float | None, Flag("A deadline for the whole run.", "SECONDS")] = None
    configured: Configured | None = None

    def __post_init__(self) -> None:
        for rivals, _ in self._conflicts():
            if sum(option in self._defaults for option in rivals) == 1:
                self.drop_defaults(*rivals)

    @property
    def _defaults(self) -> dict[str, Any]:
        return self.configured.values if self.configured else {}

    def drop_defaults(self, *options: str) -> None:
        """Those of these options that came from the config file."""
        for option in self._defaults.keys() & options:
            setattr(self, option, getattr(Options(), option))

    def named_hosts(self) -> list[Host]:
        return unique([*parse_hosts(self.hosts or []), *(read_host_file(self.hostfile) if self.hostfile else [])])

    @cached_property
    def variables(self) -> Variables:
        """The config file's, over them --env-file's, and then --env's. Read once, since a file may be a pipe."""
        env: Variables = {}
        if self.configured:
            env = _variables(self._defaults.get("env_file", []), self._defaults.get("env", []), self.configured.path)
        env |= _variables(self.env_file, self.env, "--env")
        for name, variable in env.items():
            if len(f"{name}={variable.value}".encode(errors="replace")) >= MAX_VARIABLE_BYTES:
                raise UsageError(f"{name} (from {variable.source}) is longer than {MAX_VARIABLE_BYTES >> 10} KiB")
        return env

    @property
    def input_files(self) -> list[Path | str | None]:
        """What no output may replace."""
        config = self.configured.path if self.configured else None
        env_files = [*self.env_file, *self._defaults.get("env_file", [])]
        return [self.ssh_config, self.identity, self.profile, self.topology, *env_files, config]

    def refuse_wrong_values(self) -> None:
        for field in (field for field in structs.fields(self) if field.name != "configured"):
            flag, value = field.type.__metadata__[0], getattr(self, field.name)
            name = flag.names(field.name)[0]
            flag.refuse_out_of_range(name, value)
            if value is not None and flag.must_exist and (os.path.isdir(value) or not os.access(value, os.R_OK)):
                raise UsageError(f"{name}: {value} is not a file that you can read")
        if self.topology_label and not self.topology:
            raise UsageError("--topology-label needs --topology, with the output of kubectl get nodes -o json")
        if "" in self.shared:
            raise UsageError("--shared takes a folder, and was given an empty name")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise UsageError("--timeout takes a number of seconds above 0")
        for _, message in self._conflicts():
            raise UsageError(message)

    def _conflicts(self) -> Iterator[tuple[tuple[str, str], str]]:
        if self.backend == "gloo" and self.smoke == "nccl":
            yield (
                ("backend", "smoke"),
                "--smoke nccl would test a backend that the job doesn't use; drop --backend gloo",
            )
        if self.passive and self.smoke in ("nccl", "gloo"):
            yield ("passive", "smoke"), "--passive runs no all-reduce; drop it, or --smoke"
        if self.via is not None and self.transport != "auto":
            yield ("via", "transport"), "--via is a transport of its own; drop --transport"


def _variables(files: list[Path], assignments: list[str], source: Path | str) -> Variables:
    env = {name: variable for path in files for name, variable in read_env_file(path).items()}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals or not re.fullmatch(NAME, name):
            raise UsageError(f"--env takes NAME=VALUE, not {quoted(assignment)}")
        env[name] = Variable(value, str(source))
    return env
