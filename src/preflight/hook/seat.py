"""What a rank can see of its place in the job, just before it calls init_process_group."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal
from urllib.parse import parse_qsl, urlparse

from .devices import in_reach
from .ticket import VARIABLE

_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")


@dataclass
class Seat:
    rank: int
    world_size: int
    host: str
    machine: str = ""  # the same for ranks that share a network
    backend: Literal["auto", "nccl", "gloo"] = "auto"
    master: str | None = None  # None where they meet in a file, or in a store of the program's own
    port: int | None = None
    file: str | None = None
    master_is: Literal["loopback", "here", "elsewhere"] = "elsewhere"
    store_is_up: bool = False  # a launcher or guard() has opened it already
    local_size: int = 1  # of the job's ranks on this machine, at least
    restarts: int = 0
    timeout: float | None = None  # if the program gave one
    devices: list[str] = field(default_factory=list)  # see InReach, also for `visible` and `visible_first`
    visible: str | None = None
    settings: int = 0  # a checksum of NCCL's and Gloo's variables, which may differ between the ranks of a node
    visible_first: str | None = None


def seat_for(arguments: Mapping[str, Any]) -> Seat | None:
    """By torch's own rules. None for another backend, and where torch is about to refuse the arguments."""
    env, asked = os.environ, str(arguments.get("backend") or "undefined").lower()
    url = urlparse("" if arguments.get("store") is not None else arguments.get("init_method") or "env://")
    given = {"rank": env.get("RANK"), "world_size": env.get("WORLD_SIZE")} if url.scheme == "env" else {}
    given.update(parse_qsl(url.query))
    given.update({name: arguments[name] for name in ("rank", "world_size") if arguments.get(name) not in (None, -1)})
    try:
        seat = Seat(int(str(given["rank"])), int(str(given["world_size"])), _host())
        if url.scheme == "env":
            seat.master, seat.port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        elif url.scheme == "tcp":
            seat.master, seat.port = url.hostname, url.port
    except (KeyError, ValueError):
        return None
    if "nccl" in asked or "gloo" in asked:
        seat.backend = "nccl" if "nccl" in asked else "gloo"
    elif asked != "undefined":
        return None
    seat.file = url.path if url.scheme == "file" else None
    seat.machine = _machine()
    seat.master_is = _where_is(seat.master) if seat.master else "elsewhere"
    seat.store_is_up = bool(seat.master) and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    seat.local_size = next((int(env[name]) for name in _LOCAL_SIZES if name in env), 0) or _local_ranks()
    seat.restarts = int(env.get("TORCHELASTIC_RESTART_COUNT", 0))
    seat.timeout = timeout.total_seconds() if isinstance(timeout := arguments.get("timeout"), timedelta) else None
    seat.devices, seat.visible, seat.visible_first = in_reach(env)
    settings = [
        item for item in env.items() if item[0].startswith(("NCCL_", "RCCL_", "GLOO_")) and "DEBUG" not in item[0]
    ]
    seat.settings = zlib.crc32(ascii(sorted(settings)).encode())
    return seat


def _host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _machine() -> str:
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}/{os.readlink('/proc/self/ns/net')}"


def _where_is(master: str) -> Literal["loopback", "here", "elsewhere"]:
    with contextlib.suppress(OSError, ValueError):
        family, kind, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
        ip = ipaddress.ip_address(address[0])
        if ip.is_loopback or ip.is_unspecified:
            return "loopback"
        with socket.socket(family, kind) as unused:
            unused.connect(address)  # sends nothing: it only asks for the route
            if unused.getsockname()[0] == address[0]:
                return "here"
    return "elsewhere"


def _local_ranks() -> int:
    """The job's processes here that have loaded torch, less our own ancestors, which may be mere launchers."""
    ancestors, pid = set(), os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            ancestors.add(str(pid))
            pid = int(_read(pid, "stat").rpartition(b")")[2].split()[1])
    others, mark = 0, os.fsencode(f"{VARIABLE}={os.environ.get(VARIABLE)}")
    for name in set(filter(str.isdecimal, os.listdir("/proc"))) - ancestors - {str(os.getpid())}:
        with contextlib.suppress(OSError):
            alike = all(os.path.samefile(f"/proc/{name}/{part}", f"/proc/self/{part}") for part in ("exe", "ns/net"))
            if alike and mark in _read(name, "environ"):
                others += b"libtorch" in _read(name, "maps")
    return 1 + others


def _read(pid: int | str, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
