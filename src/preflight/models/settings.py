"""The value that NCCL would see for each variable: the environment first, then its configuration files."""

import re
from collections.abc import Iterator, Mapping

from preflight.agent.records.node import ConfFile, NcclFiles
from preflight.job.environment import Variable

Version = tuple[int, int, int]
NEWEST: Version = (2, 999, 0)  # assumed when there is no library to ask

_C_INTEGER = re.compile(r"\s*([+-]?)(0[xX][0-9a-fA-F]+|0[0-7]*|[1-9][0-9]*)")


def version_of(code: int | None) -> Version:
    """ncclGetVersion's number, which gained a digit in 2.9."""
    if not code:
        return NEWEST
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return (major, *divmod(rest, 100))


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def files_read(files: NcclFiles | None, env: Mapping[str, str], version: Version) -> list[ConfFile]:
    if files is None:
        return []
    if version >= (2, 23, 4) and env.get("NCCL_CONF_FILE"):
        user = files.named
    else:
        user = files.env_home if version >= (2, 30, 3) else files.passwd_home
    return [file for file in (user, files.system) if file]


def definitions(file: ConfFile, version: Version) -> Iterator[tuple[str, Variable]]:
    """Nothing is trimmed or unquoted: `export A=1` defines a variable named `export A`."""
    for number, line in enumerate(file.lines, start=1):
        name, equals, value = (line.removesuffix("\r") if version >= (2, 30, 3) else line).partition("=")
        if equals and not name.startswith("#"):
            yield name, Variable(value[:1023], f"{file.path}, line {number}")


def effective(
    job: Mapping[str, Variable], node_env: Mapping[str, str], files: NcclFiles | None, version: Version
) -> dict[str, Variable]:
    settings = {name: Variable(value, "the node's environment") for name, value in node_env.items()} | dict(job)
    for file in files_read(files, node_env, version):
        for name, variable in definitions(file, version):
            if name.startswith(("NCCL_", "RCCL_")):
                settings.setdefault(name, variable)
    return settings


def integer(text: str | None, default: int) -> int:
    """C's strtoll, as NCCL uses it: `0x10` is 16, `1x` is 1, and `true` is 0."""
    if not text:
        return default
    found = _C_INTEGER.match(text)
    if not found:
        return 0
    digits = found[2].lower()
    value = int(found[1] + digits[:64], 16 if digits.startswith("0x") else 8 if digits.startswith("0") else 10)
    return value if -(2**63) <= value < 2**63 else default
