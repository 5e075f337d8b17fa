"""How a rank finds the coordinator, and how each proves to the other that it belongs to the job."""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import select
import socket
import time
from collections.abc import Mapping
from dataclasses import astuple, dataclass

VARIABLE = "PYTHON_PREFLIGHT"  # DeepSpeed passes on what starts with PYTHON
FOLDER = os.path.dirname(os.path.abspath(__file__))
GREETING = "preflight"
CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Ticket:
    port: int
    token: str
    agent_digest: str  # a rank runs no other code that the coordinator sends
    ips: tuple[str, ...]

    def __str__(self) -> str:
        *single, ips = astuple(self)
        return "+".join(map(str, [*single, *ips]))  # nothing that a shell or a launcher would split

    @classmethod
    def parse(cls, text: str) -> Ticket:
        port, token, digest, *ips = text.split("+")
        return cls(int(port), token, digest, tuple(ips))


def hook_path(env: Mapping[str, str]) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(filter(None, (os.path.join(FOLDER, "path"), env.get("PYTHONPATH"))))}


def hooked(env: Mapping[str, str], ticket: str) -> dict[str, str]:
    """The variables with which a job's Pythons load the hook, and are checked."""
    return {**hook_path(env), VARIABLE: ticket}


def signed(token: str, role: str, nonce: str, ip: str) -> str:
    """The address is the coordinator's, so that whoever answers at another one can't pass the proofs along."""
    statement = f"{role} {nonce} {ip}"
    return hmac.new(token.encode(errors="replace"), statement.encode(errors="replace"), "sha256").hexdigest()


def connect(ticket: Ticket) -> socket.socket:
    """To all of the addresses at once, since some lead nowhere from here. Nothing is sent to what isn't preflight."""
    deadline = time.monotonic() + CONNECT_SECONDS
    with contextlib.ExitStack() as opened:
        waiting, tried = select.poll(), {}
        for ip in ticket.ips:
            with contextlib.suppress(OSError):
                attempt = opened.enter_context(socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET))
                attempt.setblocking(False)
                attempt.connect_ex((ip, ticket.port))
                waiting.register(attempt, select.POLLIN)
                tried[attempt.fileno()] = attempt, ip
        while tried and (left := deadline - time.monotonic()) > 0:
            for descriptor, _ in waiting.poll(left * 1000)[:1]:
                waiting.unregister(descriptor)
                attempt, ip = tried.pop(descriptor)
                attempt.settimeout(max(deadline - time.monotonic(), 0.1))
                with contextlib.suppress(OSError, ValueError):
                    if _shake_hands(attempt, ticket.token, ip):
                        return attempt.dup()
    raise ConnectionError(f"it cannot reach port {ticket.port} of the machine where preflight runs")


def _shake_hands(connection: socket.socket, token: str, ip: str) -> bool:
    with connection.makefile("rb", buffering=0) as lines:  # what follows is not ours to read
        greeting, theirs = lines.readline(256).decode().split()
        if greeting != GREETING:
            return False
        ours = secrets.token_hex(16)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(f"{ours} {signed(token, 'rank', theirs, ip)}\n".encode())
        return hmac.compare_digest(lines.readline(256).strip(), signed(token, "coordinator", ours, ip).encode())
