"""The options that describe a job, and the job that they describe."""

import math
import os
import shlex
import shutil
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from preflight.agent.records.node import is_recorded
from preflight.job.environment import Variable, job_environment
from preflight.job.hosts import Host, parse_hosts, read_host_file, unique
from preflight.job.inputs import UsageError, quoted
from preflight.job.profile import Profile, load_profile, shipped_profiles, site_executables
from preflight.job.spec import (
    DEFAULT_MASTER_PORT,
    Access,
    BackendChoice,
    HostKeyPolicy,
    Job,
    SmokeChoice,
    TransportChoice,
)
from preflight.rules.catalogue import refuse_unknown_severities, selectors

_MAX_RANKS_PER_NODE = 256


def _option(metavar: str | None, help_text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help_text, show_default=False, **more)


ProfileOption = Annotated[
    str | None,
    _option("NAME|FILE", "What the nodes should have, and the site's thresholds.", autocompletion=shipped_profiles),
]


def checked_profile(name: str | None) -> Profile:
    profile = Profile() if name is None else load_profile(name)
    refuse_unknown_severities(profile)
    return profile


@dataclass
class JobOptions:
    hostfile: Annotated[Path | None, _option("FILE", "Hosts, as mpirun, DeepSpeed and pdsh take them.")] = None
    transport: Annotated[TransportChoice, _option(None, "auto: ssh with hosts, else local.")] = "auto"
    via: Annotated[str | None, _option("COMMAND", "Reach nodes through this, as in 'kubectl exec -i {host} --'.")] = (
        None
    )
    ssh_config: Annotated[Path | None, _option("FILE", "As ssh -F.", exists=True, dir_okay=False)] = None
    identity: Annotated[Path | None, _option("FILE", "As ssh -i.", exists=True, dir_okay=False)] = None
    jump: Annotated[str | None, _option("HOST", "As ssh -J.")] = None
    host_keys: Annotated[HostKeyPolicy | None, _option(None, "Default: as your ssh configuration says.")] = None
    python: Annotated[str | None, _option("COMMAND", "The job's interpreter, or a command that ends in one.")] = None
    setup: Annotated[str | None, _option("SHELL", "Run first on each node, as in 'module load cuda'.")] = None
    env: Annotated[list[str], _option("NAME=VALUE", "A variable of the job; repeatable.")] = field(default_factory=list)
    env_file: Annotated[list[Path], _option("FILE", "The job's variables, one a line.")] = field(default_factory=list)
    nproc_per_node: Annotated[
        int | None,
        _option("N", "Default: one per GPU.", "--nproc-per-node", "--nproc_per_node", min=1, max=_MAX_RANKS_PER_NODE),
    ] = None
    master_addr: Annotated[
        str | None, _option("HOST", "Default: the first good host.", "--master-addr", "--master_addr")
    ] = None
    master_port: Annotated[
        int | None, _option("PORT", "Default: 29500.", "--master-port", "--master_port", min=1, max=65535)
    ] = None
    backend: Annotated[BackendChoice, _option(None, "The job's. auto: nccl if any node has an NVIDIA GPU.")] = "auto"
    smoke: Annotated[SmokeChoice, _option(None, "The all-reduce. gloo leaves the GPUs alone.")] = "auto"
    sweep: Annotated[bool, _option(None, "Time the all-reduce at every size from 1 KiB up.", "--sweep")] = False
    min_busbw: Annotated[float | None, _option("GB/S", "Warn below this bus bandwidth.", min=0)] = None
    gpus: Annotated[int | None, _option("N", "How many GPUs each node should have.", min=1)] = None
    profile: ProfileOption = None
    path: Annotated[list[str], _option("PATH", "Must be readable on every node; repeatable.", "--path")] = field(
        default_factory=list
    )
    only: Annotated[list[str], _option("ID", "Run only this check or family; repeatable.")] = field(
        default_factory=list
    )
    skip: Annotated[list[str], _option("ID", "Leave out this check or family; repeatable.")] = field(
        default_factory=list
    )
    passive: Annotated[bool, _option(None, "Disturb no running job: no CUDA, load or all-reduce.", "--passive")] = False
    need: Annotated[int | None, _option("N", "Succeed if N hosts pass together; the rest are spares.", min=1)] = None
    strict: Annotated[bool, _option(None, "Warnings fail.", "--strict")] = False
    timeout: Annotated[float | None, _option("SECONDS", "A deadline for the whole run.")] = None

    def describe(self, host_arguments: list[str]) -> tuple[Job, Access]:
        named = unique([*parse_hosts(host_arguments), *(read_host_file(self.hostfile) if self.hostfile else [])])
        if host_arguments and not named:
            raise UsageError("the list of hosts is empty")
        env = job_environment(self.env, self.env_file, os.environ)
        profile = checked_profile(self.profile)
        access = self._access(named, env, profile)
        if self.need and self.need > len(access.hosts):
            raise UsageError(f"--need {self.need} is more than the {len(access.hosts)} hosts given")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise UsageError("--timeout takes a number of seconds above 0")
        if self.backend == "gloo" and self.smoke == "nccl":
            raise UsageError("--smoke nccl would test a backend that the job doesn't use; drop --backend gloo")
        if self.passive and self.smoke in ("nccl", "gloo"):
            raise UsageError("--passive runs no all-reduce; drop it, or --smoke")
        job = Job(
            hosts=[host.label for host in access.hosts],
            env={name: variable for name, variable in env.items() if is_recorded(name)},
            nproc_per_node=self.nproc_per_node,
            master_addr=self.master_addr or (env["MASTER_ADDR"].value or None if "MASTER_ADDR" in env else None),
            master_port=self.master_port or _master_port(env.get("MASTER_PORT")),
            backend=self.backend,
            smoke=self.smoke,
            sweep=self.sweep,
            min_busbw=self.min_busbw,
            gpus=self.gpus,
            profile=profile,
            paths=self.path,
            only=selectors(self.only, profile),
            skip=selectors(self.skip, profile),
            passive=self.passive,
            need=self.need,
            strict=self.strict,
            timeout=self.timeout,
        )
        return job, access

    def _access(self, hosts: list[Host], env: dict[str, Variable], profile: Profile) -> Access:
        via = _via_words(self.via, len(hosts)) if self.via is not None else []
        if via and self.transport != "auto":
            raise UsageError("--via is a transport of its own; drop --transport")
        if (self.transport == "ssh" or "{host}" in (self.via or "")) and not hosts:
            raise UsageError("name the hosts to check")
        if self.transport == "local" and len(hosts) > 1:
            raise UsageError("--transport local checks only this machine")
        if self.jump:
            parse_hosts([self.jump])
        return Access(
            hosts=hosts or [Host(socket.gethostname(), socket.gethostname())],
            transport="via" if via else "ssh" if hosts and self.transport != "local" else "local",
            via=via,
            ssh_config=self.ssh_config,
            identity=self.identity,
            jump=self.jump,
            host_keys=self.host_keys,
            python=self.python or None,
            setup=self.setup or None,
            env={name: variable.value for name, variable in env.items()},
            site_executables=site_executables(profile),
        )


def _via_words(command: str, hosts: int) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"--via {quoted(command)}: {error}") from None
    if not words or ("{host}" not in words[0] and not shutil.which(words[0])):
        raise UsageError(f"--via {quoted(command)}: no such command")
    if hosts > 1 and "{host}" not in command:
        raise UsageError("--via needs {host} where the host's name goes, as in --via 'ssh {host}'")
    return words


def _master_port(variable: Variable | None) -> int:
    if variable is None or not variable.value:
        return DEFAULT_MASTER_PORT
    if not (variable.value.isdecimal() and len(variable.value) < 6 and 0 < int(variable.value) < 65536):
        raise UsageError(f"MASTER_PORT={quoted(variable.value)} (from {variable.source}) is not a port number")
    return int(variable.value)
