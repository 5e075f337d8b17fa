"""`{hosts}` and `{master}` in a watched job's command, which are filled in for each attempt."""

import re

from preflight.job.hosts import Host, parse_hosts
from preflight.job.launchers.model import Launch
from preflight.job.understood import ANY_HOSTS_WILL_DO

_PLACEHOLDER = re.compile(r"(?<!\$)\{(hosts|master)\}")  # ${hosts} is the shell's


def is_movable(command: list[str]) -> bool:
    return any(map(_PLACEHOLDER.search, command))


def filled(command: list[str], hosts: list[str]) -> list[str]:
    values = {"hosts": ",".join(hosts), "master": parse_hosts(hosts[:1])[0].name if hosts else ""}
    return [_PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in command]


def untie(launch: Launch, examples: list[str], pool: list[Host]) -> None:
    """The command was read with `examples` for its hosts. What it says of them then holds for any of the `pool`."""
    if launch.ranks_by_host:
        launch.ranks = max(launch.ranks_by_host.values())
    elif launch.find_hosts and not launch.layout:  # only a trial step would say how many tasks a node gets
        launch.ranks = None
    launch.is_movable, launch.hosts, launch.ranks_by_host, launch.find_hosts = True, pool, {}, None
    first = parse_hosts(examples[:1])[0].name
    if launch.master_addr == first:
        launch.master_addr = None
    if "MASTER_ADDR" in launch.env and launch.env["MASTER_ADDR"].value == first:
        launch.env = {name: variable for name, variable in launch.env.items() if name != "MASTER_ADDR"}
    launch.assumed.append(ANY_HOSTS_WILL_DO)
