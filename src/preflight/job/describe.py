"""From options, a launch command and the caller's variables to the job that they describe."""

import inspect
import os
import shlex
import shutil
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from msgspec import structs

from preflight.agent.records.node import CHOOSE_GPUS, is_recorded
from preflight.job import placeholders, route
from preflight.job.defaults import settle_defaults
from preflight.job.environment import CALLER, COMMAND, Variable, Variables, sourced, values_of
from preflight.job.hosts import Host, parse_hosts
from preflight.job.inputs import UsageError, quoted
from preflight.job.interpreter import activated_python, guess_python
from preflight.job.launchers.command import read_launch
from preflight.job.launchers.model import ANY_PORT, SAME_VARIABLES, Launch, without_assignments
from preflight.job.launchers.srun import notice_a_short_step
from preflight.job.meeting import Peers
from preflight.job.options import Options
from preflight.job.peers import look_for_peers
from preflight.job.profile import Profile
from preflight.job.profile_files import load_profile, site_executables
from preflight.job.slurm import VISIBLE_DEVICES
from preflight.job.spec import DEFAULT_MASTER_PORT, Access, Job
from preflight.job.topology.model import Topology
from preflight.job.understood import A_RANK_PER_GPU, THE_PYTHON_IS, Understood

R = TypeVar("R")


@dataclass(frozen=True)
class Plan:
    job: Job
    access: Access
    launch: Launch
    peers: Peers | None  # if the check is to be made among them
    peer_timeout: float
    nodes_to_come: bool = False  # the launcher has yet to ask for them, so there are none to check

    def on(self, labels: list[str], need: int | None) -> "Plan":
        """For some of its hosts, in this order."""
        known = {host.label: host for host in self.access.hosts}
        access = replace(self.access, hosts=[known[label] for label in labels])
        return replace(self, job=structs.replace(self.job, hosts=labels, need=need), access=access)


def describe(options: Options, command: list[str], environment: Mapping[str, str], movable: bool = False) -> Plan:
    """Our own options win over what the launch command says. There need be no command.

    A `movable` command has placeholders for its hosts, which are to be chosen among those that `check` would check.
    """
    options.refuse_wrong_values()
    named = options.named_hosts()
    if options.hosts is not None and not named:
        raise UsageError("the list of hosts is empty")
    profile = Profile() if options.profile is None else load_profile(options.profile)
    pool = _pool(options, named, profile, environment) if movable else []
    examples = [host.label for host in pool[: options.need]]
    command = placeholders.filled(command, examples) if movable else command
    assigned, command = without_assignments(command)
    started_with = sourced(environment, CALLER) | sourced(assigned, COMMAND) | options.variables
    launch = read_launch(command, started_with)
    if movable:
        placeholders.untie(launch, examples, pool)
    notice_a_short_step(launch, environment)
    launch.notes += _not_passed_on(options.variables, launch)
    look_for_peers(launch, values_of(started_with | launch.env), options, bool(command))
    if launch.find_hosts:
        launch.find_hosts(launch)
    named += settle_defaults(options, profile, launch, environment)
    transport, hosts = route.choose(options, named, launch, environment)
    peers = launch.peers if transport == "peer" else None
    nodes_to_come = launch.nodes_to_come and transport == "local" and not named
    if options.need and not nodes_to_come and options.need > (available := peers.most if peers else len(hosts)):
        raise UsageError(f"--need {options.need} is more than the {available} hosts given")
    if options.jump:
        parse_hosts([options.jump])

    # Of the caller's variables only NCCL_* and the like are taken to the nodes, and Slurm chooses the GPUs itself.
    env = {
        name: variable
        for name, variable in launch.env.items()
        if variable.source != CALLER or (is_recorded(name) and not (transport == "slurm" and name in VISIBLE_DEVICES))
    }
    for name in CHOOSE_GPUS if transport in ("ssh", "via") and not launch.launcher else ():
        if name in env and env[name].source == CALLER and env[name].value.startswith(("GPU-", "MIG-")):
            del env[name]
            launch.notes.append(f"your {name} names this machine's GPUs, so the nodes get it only with --env")
    if launch.launcher and transport in ("ssh", "via"):  # a login loses these, and the launcher passes them on
        env |= {name: launch.env[name] for name in ("TMPDIR", "PYTHONPATH") if name in launch.env}
    # A script that we can't read may well choose another master than the caller's.
    trusted = {name: variable for name, variable in env.items() if variable.source != CALLER or not launch.opaque}
    address = trusted["MASTER_ADDR"].value if "MASTER_ADDR" in trusted else None
    port = launch.master_port
    if port is None:
        port = _master_port(trusted.get("MASTER_PORT"), ANY_PORT if command else DEFAULT_MASTER_PORT)
    if launch.agents_in_image:  # they inherit the caller's as the ranks do: under the image's own
        env = {name: variable for name, variable in env.items() if variable.source != CALLER}
    python, guessed = options.python or (None if options.setup else launch.python), None
    if command and not (python or options.setup):
        guessed, python = guess_python(
            "" if launch.agents_in_image else values_of(started_with | launch.env).get("PATH", "")
        )
    elif not (python or options.setup):
        python = activated_python(environment)
    if launch.program and launch.program.folder and (peers or options.via):
        # Each peer has a working folder of its own, and where --via leads is anyone's guess.
        launch.program.folder = os.path.relpath(launch.program.folder) if peers else None
    job = _passed_on(
        options,
        Job,
        hosts=[host.label for host in hosts],
        env={name: variable for name, variable in env.items() if is_recorded(name)},
        nproc_per_node=options.nproc_per_node or (None if launch.ranks_by_host else launch.ranks),
        ranks_by_host=launch.ranks_by_host,
        tasks=launch.tasks,
        launch=_understood(launch, options, guessed) if command else None,
        mpi_version=launch.mpi_version,
        master_addr=options.master_addr or launch.master_addr or address or None,
        master_port=options.master_port or port,
        profile=profile,
        topology=_topology(options),
    )
    access = _passed_on(
        options,
        Access,
        hosts=hosts,
        transport=transport,
        via=launch.via if options.via is None else _via_words(options.via, len(hosts), environment),
        srun_args=[*launch.srun_context, *_words("--srun-args", options.srun_args)],
        local_hosts=frozenset(host.label for host in hosts if launch.mpi_version and route.is_this_machine(host)),
        python=python,
        setup=options.setup or None,
        env=values_of(env),
        site_executables=site_executables(profile),
    )
    return Plan(job, access, launch, peers, options.peer_timeout, nodes_to_come)


def _pool(options: Options, named: list[Host], profile: Profile, environment: Mapping[str, str]) -> list[Host]:
    named = named or settle_defaults(options, profile, Launch(), environment)
    transport, hosts = route.choose(options, named, Launch(), environment)
    if transport in ("local", "peer"):
        raise UsageError("{hosts} needs hosts to choose from; name them before --, or run inside a Slurm allocation")
    return hosts


def _topology(options: Options) -> Topology | None:
    if options.topology is None:
        return None
    from preflight.job.topology.files import read_topology

    return read_topology(options.topology, options.topology_label)


def _understood(launch: Launch, options: Options, guessed_python: str | None) -> Understood:
    assumed = list(launch.assumed)
    counted = options.nproc_per_node or launch.ranks or (launch.launcher and not launch.opaque)
    assumed += [] if counted else [A_RANK_PER_GPU]
    assumed += [SAME_VARIABLES] if launch.opaque else []
    assumed += [THE_PYTHON_IS + guessed_python] if guessed_python else []
    whole = launch.launcher and not (assumed or launch.in_container or launch.nodes_to_come)
    return Understood(
        launcher=launch.launcher,
        read="fully" if whole else "partly" if launch.launcher or launch.peers else "no",
        program=launch.program,
        in_container=launch.in_container,
        assumed=[*dict.fromkeys(assumed)],
        opaque=launch.opaque,
        python_guessed=bool(guessed_python),
        layout=launch.layout,
    )


def _passed_on(options: Options, record: type[R], **resolved: object) -> R:
    """A field that needed no resolving takes the option of the same name."""
    given = {
        name: getattr(options, name)
        for name in inspect.signature(record).parameters
        if name in options.__struct_fields__
    }
    return record(**given | resolved)


def _master_port(variable: Variable | None, default: int) -> int:
    if variable is None or not variable.value:
        return default
    if not (variable.value.isdecimal() and len(variable.value) < 6 and 0 < int(variable.value) < 65536):
        raise UsageError(f"MASTER_PORT={quoted(variable.value)} (from {variable.source}) is not a port number")
    return int(variable.value)


def _not_passed_on(given: Variables, launch: Launch) -> list[str]:
    """A line for each reason why the ranks won't get what --env or --env-file gives."""
    lost = defaultdict(list)
    for name, variable in given.items():
        if name not in launch.env:
            lost[launch.withheld[name]].append(name)
        elif launch.env[name].value != variable.value:
            lost[f"another value comes from {launch.env[name].source}"].append(name)
    return [f"your {', '.join(names)} will not reach the ranks: {why}" for why, names in lost.items()]


def _words(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{flag} {quoted(text)}: {error}") from None


def _via_words(command: str, hosts: int, environment: Mapping[str, str]) -> list[str]:
    words = _words("--via", command)
    if not words or ("{host}" not in words[0] and not shutil.which(words[0], path=environment.get("PATH", os.defpath))):
        raise UsageError(f"--via {quoted(command)}: no such command")
    if hosts > 1 and "{host}" not in command:
        raise UsageError("--via needs {host} where the host's name goes, as in --via 'ssh {host}'")
    return words
