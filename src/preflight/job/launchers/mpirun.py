"""Open MPI's mpirun."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from preflight.job import route, slurm
from preflight.job.environment import CALLER, COMMAND, Variable, Variables, starting_with, values_of
from preflight.job.hosts import parse_hosts, read_slots
from preflight.job.inputs import read_text
from preflight.job.launchers import mca, rsh
from preflight.job.launchers.model import ANY_PORT, Command, Launch, Option, number, split_options

_BARE = (
    *("allow-run-as-root", "oversubscribe", "nooversubscribe", "use-hwthread-cpus", "nolocal", "pernode", "q", "quiet"),
    *("tag-output", "timestamp-output", "merge-stderr-to-stdout", "xml", "v", "verbose", "d", "debug", "debug-daemons"),
    *("display-map", "display-allocation", "display-topo", "report-bindings", "leave-session-attached", "s"),
    *("bynode", "byslot", "bycore", "bind-to-core", "bind-to-socket", "enable-recovery", "continuous", "noprefix"),
    *("preload-binary", "show-progress", "get-stack-traces", "report-state-on-timeout", "no-ready-msg", "novm"),
    "set-cwd-to-session-dir",
)
_JUDGED = ("btl", "pml", "btl_tcp_if_include", "btl_tcp_if_exclude")  # the settings that rules read
_NOT_FOLLOWED = ("app", "am", "tune", "rankfile", "rf", "nolocal")
_MOVING_FILES = ("s", "preload-binary", "preload-files", "set-cwd-to-session-dir")
_OTHER_SCHEDULERS = ("PBS_NODEFILE", "LSB_JOBID", "PE_HOSTFILE")
_EVENLY, _ONE_PER_GPU = "mpirun spreads its ranks evenly over the hosts", "mpirun starts a rank for each GPU"


def read(command: Command) -> Launch:
    env, folder = command.env, command.place.folder
    if not folder or not (version := mca.version(command.program, env)):  # an image has an mpirun of its own
        return command.unread("mpirun")
    options, inner_words = split_options(command.arguments, _BARE, mca.OPTIONS)
    launch = Launch("mpirun", env=command.variables, mpi_version=version)
    settings = mca.settings(command.program, version, options, command.variables)
    values = values_of(settings)
    given = {option.name: option.value for option in options}
    for name in (name for name in given if name in _NOT_FOLLOWED):
        launch.assumed.append(f"mpirun's --{name} changes nothing")
    if ":" in inner_words:
        launch.assumed.append("all ranks are like those before mpirun's first ':'")

    default_hostfile = None if slurm.allocation(env) else _default_hostfile(given, settings, folder)
    slots = _read_hosts(launch, options, default_hostfile, folder)
    _place(launch, given, given.get("map-by") or values.get("rmaps_base_mapping_policy", ""), slots, env)
    by_slurm = bool(slurm.allocation(env)) and values.get("plm") not in ("rsh", "ssh")
    _send(launch, options, settings, by_slurm)
    if not by_slurm:
        rsh.follow(launch, values.get("plm_rsh_agent", ""), values.get("plm_rsh_args", ""), env)
    if "MASTER_PORT" not in launch.env:
        launch.master_port = ANY_PORT  # the program may well find its master through MPI
    place = command.place.within(given.get("wdir") or given.get("wd"))
    _start(launch, command.read_inner(inner_words, launch.env, place), env)
    if ":" in inner_words or not given.keys().isdisjoint(_MOVING_FILES):
        launch.program = None  # it needn't be on every node
    return launch


def _start(launch: Launch, inner: Launch, env: Mapping[str, str]) -> None:
    """So far its ranks are copies of the inner command, which may start ranks in turn."""
    counts = [launch.ranks_by_host.get(host.label, launch.ranks) for host in launch.hosts] or [launch.ranks]
    is_certain = not launch.assumed and (launch.hosts or len(slurm.allocation(env)) < 2)
    launch.start_as_ranks(inner)
    launch.python, launch.env = inner.python, inner.env
    launch.withheld |= inner.withheld
    if launch.layout and is_certain:
        launch.layout.copies = [count for count in counts if count]
    elif launch.layout:
        launch.assumed.append(f"mpirun starts {launch.layout.launcher} as often as it expects")
    if launch.opaque or inner.starts_own_ranks:
        launch.ranks, launch.ranks_by_host = None if launch.opaque else inner.ranks, {}
    if inner.peers:
        launch.master_addr, launch.master_port = inner.master_addr, inner.master_port


def _default_hostfile(given: dict[str, str], settings: Variables, folder: str) -> Path | None:
    """Kubeflow names its workers so. The file that comes with Open MPI has only comments, if it is there at all."""
    setting = settings.get("orte_default_hostfile", Variable("", mca.DEFAULT))
    name = given.get("default-hostfile", setting.value)
    is_shipped = "default-hostfile" not in given and setting.source == mca.DEFAULT
    file = Path(folder, name)
    if name in ("", "none") or (is_shipped and not file.is_file()):
        return None
    return file if re.search(r"^\s*[^#\s]", read_text(file), re.MULTILINE) else None


def _read_hosts(launch: Launch, options: list[Option], default_hostfile: Path | None, folder: str) -> Counter[str]:
    """Each host's slots, where they are given. -H wins over --hostfile, and both over the default file."""
    slots: Counter[str] = Counter()
    for option in (option for option in options if option.name in ("H", "host")):
        for item in filter(None, option.value.split(",")):
            name, _, count = item.partition(":")
            launch.hosts += parse_hosts([name])
            slots[name] += number(count or "1", "-H")
    files = [Path(folder, option.value) for option in options if option.name in ("hostfile", "machinefile")]
    for file in [] if launch.hosts else files or filter(None, [default_hostfile]):
        launch.hostfile, listed = file, read_slots(file)
        launch.hosts += listed
        slots.update({host.label: count for host, count in listed.items() if count})
    launch.hosts = list(dict.fromkeys(launch.hosts))
    return slots


def _send(launch: Launch, options: list[Option], settings: Variables, by_slurm: bool) -> None:
    """Ranks on this machine, and those that Slurm starts, inherit everything. Over ssh only what is named goes."""
    own = mca.given(options)
    # Each node reads parameter files of its own, which are taken to be like this machine's.
    own |= {
        mca.PREFIX + name: settings[name]
        for name in _JUDGED
        if name in settings and settings[name].source != mca.DEFAULT
    }
    listed = values_of(settings).get("mca_base_env_list", "").split(";")
    for item in [*listed, *(option.value for option in options if option.name == "x")]:
        own |= _named(item, launch.env, wildcards=not mca.has_own_runtime(launch.mpi_version or ""))
    if by_slurm:
        launch.withhold(slurm.VISIBLE_DEVICES, slurm.SETS_VISIBLE_DEVICES)
    elif not all(map(route.is_this_machine, launch.hosts)):
        launch.pass_only(starting_with(("OMPI_",), launch.env), "mpirun sends other nodes only what -x names")
    launch.env = launch.env | own


def _named(item: str, variables: Variables, wildcards: bool) -> Variables:
    """NAME=VALUE, NAME, or from Open MPI 5 on PREFIX*."""
    name, equals, value = item.partition("=")
    if equals:
        return {name: Variable(value, COMMAND)}
    return {
        found: Variable(variable.value, COMMAND) if variable.source == CALLER else variable
        for found, variable in variables.items()
        if found == name or (wildcards and name.endswith("*") and found.startswith(name[:-1]))
    }


def _place(launch: Launch, given: dict[str, str], mapping: str, slots: Counter[str], env: Mapping[str, str]) -> None:
    """Ranks fill each host's slots in turn, unless they are mapped otherwise."""
    total = next((number(given[name], f"-{name}") for name in ("np", "n", "c") if name in given), None)
    policy, *details = mapping.lower().replace(",", ":").split(":")
    per_node = given.get("npernode") or given.get("N") or ("1" if "pernode" in given else None)
    if policy == "ppr" and details[1:2] == ["node"]:
        per_node = details[0]
    # How many ranks these put on a host depends on its sockets and the like, or on a file.
    by_hardware = policy in ("ppr", "seq", "rankfile") or "npersocket" in given
    labels = [host.label for host in launch.hosts]

    def fill(room: Mapping[str, int], left: int) -> None:
        for label in labels:
            launch.ranks_by_host[label] = min(left, room[label])
            left -= launch.ranks_by_host[label]

    def spread(ranks: int) -> None:
        launch.ranks_by_host = {label: len(range(at, ranks, len(labels))) for at, label in enumerate(labels)}

    if not labels and any(name in env for name in _OTHER_SCHEDULERS):
        launch.assumed.append("the job runs on this machine, though its scheduler may give mpirun more")
    elif per_node:
        launch.ranks = number(per_node, "-npernode")
        if total and total % launch.ranks:
            fill(dict.fromkeys(labels, launch.ranks), total)
        elif total:
            launch.hosts = launch.hosts[: total // launch.ranks]
    elif not labels:
        nodes = number(env.get("SLURM_JOB_NUM_NODES", "1"), "SLURM_JOB_NUM_NODES")
        launch.ranks = total and -(-total // nodes)
        if not total or nodes > 1:
            launch.assumed.append(_EVENLY if total else _ONE_PER_GPU)
    elif total and (policy == "node" or "span" in details or "bynode" in given):
        spread(total)
    elif by_hardware or not all(slots[label] for label in labels) or (total or 0) > slots.total():
        if total:
            spread(total)
        elif not by_hardware:
            launch.ranks_by_host = dict(slots)
        if not total or len(labels) > 1:
            launch.assumed.append(_EVENLY if total else _ONE_PER_GPU)
    else:
        fill(slots, total or slots.total())
    launch.hosts = [host for host in launch.hosts if launch.ranks_by_host.get(host.label) != 0]
