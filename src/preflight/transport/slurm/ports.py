"""A port that the nodes can reach. A login node's firewall may open only those of Slurm's SrunPortRange."""

import asyncio
import contextlib
import random
import re
import socket
from asyncio.subprocess import DEVNULL, PIPE

from preflight.agent import tcp
from preflight.transport.waiting import within

_ASKING_SECONDS = 10


async def listen_as_srun_does() -> socket.socket:
    """On any port, if no range is set or all of it is taken."""
    ports = await _srun_ports()
    for port in random.sample(ports, len(ports)):
        with contextlib.suppress(OSError):
            return tcp.bind(port)
    return tcp.bind(0)


async def _srun_ports() -> range:
    try:
        asking = await asyncio.create_subprocess_exec(
            "scontrol", "show", "config", stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL
        )
    except OSError:
        return range(0)
    try:
        said, _ = await within(asking.communicate(), _ASKING_SECONDS)
    except asyncio.TimeoutError:
        return range(0)
    finally:
        with contextlib.suppress(ProcessLookupError):
            asking.kill()
    found = re.search(rb"^SrunPortRange *= (\d+)-(\d+)", said, re.MULTILINE)
    return range(int(found[1]), int(found[2]) + 1) if found else range(0)
