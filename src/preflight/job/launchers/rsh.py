"""Logging in as the launcher will, since its own options may lead to another port, user or container."""

import functools
import shlex
import shutil
import socket
import subprocess
from collections.abc import Container, Mapping
from pathlib import Path

from preflight.job.hosts import Host
from preflight.job.launchers.model import Launch

_SPOILING_INPUT = ("-n", "-f", "-t", "-tt")  # ssh's; the agent arrives on standard input
_TRIAL_SECONDS = 20


def follow(launch: Launch, agents: str, arguments: str, env: Mapping[str, str]) -> None:
    """mpirun takes the first of `agents` that it finds, splits words at spaces alone, and never logs in to itself."""
    choices = [agent.split() for agent in agents.split(":") if agent.strip()] or [["ssh"]]
    search = f"{env.get('PATH', '')}:."
    program, *own = next((words for words in choices if shutil.which(words[0], path=search)), choices[0])
    if choices[0] == ["ssh"] and not arguments.strip():
        return
    here = _own_names()
    local = {host.label for host in launch.hosts if here & {host.name, host.name.partition(".")[0]}}
    if remote := next((host for host in launch.hosts if host.label not in local), None):
        login = [shutil.which(program, path=search) or program, *own, *arguments.split()]
        launch.via = via(login, launch.hosts, local)
        if Path(program).name != "ssh":
            launch.find_hosts = functools.partial(_try, [*login, remote.name], env)


def via(login: list[str], hosts: list[Host], local: Container[str] = ()) -> list[str]:
    """One command for all hosts, some of which need no login, or have a port or a user in the host file."""
    is_ssh = Path(login[0]).name == "ssh"
    login = [word for word in login if not (is_ssh and word in _SPOILING_INPUT)]
    cases = []
    for host in hosts:
        if host.label in local:
            cases.append(f"{shlex.quote(host.label)}) exec sh;;")
        elif is_ssh and (host.port or host.user):
            own = [*(["-p", str(host.port)] if host.port else []), *(["-l", host.user] if host.user else [])]
            cases.append(f"{shlex.quote(host.label)}) exec {shlex.join([*login, *own, host.name])} sh;;")
    choosing = ["sh", "-c", f'case $0 in {" ".join(cases)} esac; exec "$@"', "{host}"] if cases else []
    return [*choosing, *login, "{host}"]


def _own_names() -> set[str]:
    import ifaddr  # late, since importing it runs ldconfig

    ips = (address.ip for adapter in ifaddr.get_adapters() for address in adapter.ips)
    name = socket.gethostname()
    return {"localhost", name, name.partition(".")[0], *(ip for ip in ips if isinstance(ip, str))}


def _try(login: list[str], env: Mapping[str, str], launch: Launch) -> None:
    """A script around `kubectl exec` without -i serves mpirun, but can't carry the agent."""
    try:
        done = subprocess.run(
            [*login, "cat"],
            input=b"echoed",
            capture_output=True,
            env=env,
            timeout=_TRIAL_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired):
        return  # the check's own login will say why
    if done.returncode == 0 and b"echoed" not in done.stdout:
        launch.hosts, launch.via, launch.ranks, launch.ranks_by_host = [], [], None, {}
        launch.program = launch.layout = launch.master_addr = None
        launch.assumed.append("mpirun's hosts are like this machine")
        launch.notes.append(f"{login[0]} passes no input on, so mpirun's hosts can't be reached; name them, with --via")
