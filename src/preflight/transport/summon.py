"""Starting the coordinator for a check from inside. It runs beside this process, and ends with it."""

import contextlib
import dataclasses
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping

from preflight.agent.tcp import proof
from preflight.hook.ticket import VARIABLE, Ticket
from preflight.transport.bundle import Bundle
from preflight.transport.peer.messages import TOKEN_VARIABLE
from preflight.transport.sockets import own_ips

# It forks so as to be no child of the job, which may wait for all of its children.
_PROGRAM = "import os, sys; os.fork() and os._exit(0); del sys.path[0]; from preflight.cli.inside import main; main()"
_FORK_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Summons:
    listener: int
    token: str
    job_pid: int
    brief: object  # what `cli.inside` is to check, and where it reports
    own_file: str | None  # to remove when the job has ended


@dataclasses.dataclass(frozen=True)
class Summoned:
    invitation: str  # it may cross the network: with PREFLIGHT_TOKEN set, it is no use by itself
    process_group: int

    def dismiss(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process_group, signal.SIGKILL)


def summon(
    listener: socket.socket, brief: object, mark: Mapping[str, str] = {}, own_file: str | None = None
) -> Summoned:
    """With the `mark` of a watched job in its environment, it is ended with each attempt."""
    invitation = Ticket(listener.getsockname()[1], secrets.token_hex(16), "", tuple(own_ips()))
    with listener, tempfile.TemporaryFile() as handed:
        pickle.dump(Summons(listener.fileno(), _token_for(invitation), os.getpid(), brief, own_file), handed)
        handed.seek(0)
        forking = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM],
            stdin=handed,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env={name: value for name, value in os.environ.items() if name != VARIABLE} | dict(mark),
            start_new_session=True,
        )
    summoned = Summoned(str(invitation), forking.pid)
    try:
        if forking.wait(_FORK_SECONDS):
            raise subprocess.CalledProcessError(forking.returncode, sys.executable)
    except BaseException:
        summoned.dismiss()
        raise
    return summoned


def ticket_for(invitation: str, agent: Bundle) -> Ticket:
    """The ranks run only the agent that we have ourselves, whoever invited us."""
    parsed = Ticket.parse(invitation)
    return dataclasses.replace(parsed, token=_token_for(parsed), agent_digest=agent.digest)


def _token_for(invitation: Ticket) -> str:
    return proof(os.environ.get(TOKEN_VARIABLE, ""), f"inside {invitation.token}").decode()[:32]
