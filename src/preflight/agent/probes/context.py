"""Who and where the agent is."""

from __future__ import annotations

import os
import pwd
import socket
import sys
from typing import Iterator

from ..records.node import Context
from ..records.wire import printable
from . import probe, sysfs

_CONTAINER_FILES = (
    "/.dockerenv",
    "/run/.containerenv",
    "/.singularity.d",
    "/.enroot.lock",
    "/var/run/secrets/kubernetes.io",
)
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST", "APPTAINER_CONTAINER")
_EVERY_USER = ["0", "0", "4294967295"]  # what the host's own user namespace maps


def identity() -> str:
    parts = (socket.gethostname(), sysfs.text("/proc/sys/kernel/random/boot_id"), sysfs.link_name("/proc/self/ns/net"))
    return printable("/".join(part or "" for part in parts))


def has_own_users() -> bool:
    """Whether we are in a user namespace other than the host's."""
    users = sysfs.text("/proc/self/uid_map")
    return users is not None and users.split() != _EVERY_USER


def _in_container() -> bool:
    """Runtimes that need no root, as enroot and Charliecloud, may leave no sign but their user namespace."""
    # sshd, sudo and cron start with a fresh environment, but the container's first process keeps its own.
    first = {entry.partition("=")[0] for entry in (sysfs.text("/proc/1/environ") or "").split("\0")}
    return (
        has_own_users()
        or any(map(os.path.exists, _CONTAINER_FILES))
        or any(name in os.environ or name in first for name in _CONTAINER_VARIABLES)
    )


@probe("context")
def read() -> Iterator[Context]:
    uid = os.geteuid()
    context = Context(
        hostname=socket.gethostname(),
        identity=identity(),
        user=f"uid {uid}",
        uid=uid,
        python=sys.executable,
        python_version=sys.version.split()[0],
        container=_in_container(),
        slurm_job=os.environ.get("SLURM_JOB_ID"),
    )
    yield context  # the user's name may need a directory server
    try:
        context.user = pwd.getpwuid(uid).pw_name
    except KeyError:
        return
    yield context
