"""Under srun, the agent's own input and output are no channel, so it connects to the coordinator instead."""

from __future__ import annotations

import os
import socket
import time

from .tcp import proof

_PATIENCE = (0.3, 2, 10)  # some of the coordinator's addresses lead nowhere from here


def connect(ips: list[str], port: int, token: str) -> None:
    """Make the connection standard input and output."""
    host = os.environ["SLURMD_NODENAME"]
    for seconds in _PATIENCE:
        for ip in ips:
            try:
                with socket.create_connection((ip, port), seconds) as connection:
                    connection.settimeout(_PATIENCE[-1])
                    if _line(connection) == proof(token, "coordinator"):
                        connection.sendall(host.encode() + b" " + proof(token, f"agent {host}") + b"\n")
                        _line(connection)
                        connection.settimeout(None)
                        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        os.dup2(connection.fileno(), 0)
                        os.dup2(connection.fileno(), 1)
                        return
            except OSError:
                continue
        time.sleep(0.1)
    raise ConnectionError(f"it cannot connect back to port {port} of the machine where preflight runs")


def _line(connection: socket.socket) -> bytes:
    """A byte at a time, because what follows is not ours to read."""
    line = b""
    while len(line) < 256 and (byte := connection.recv(1)) != b"\n":
        if not byte:
            raise ConnectionError
        line += byte
    return line
