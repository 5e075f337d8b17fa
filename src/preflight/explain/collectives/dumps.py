"""Reading flight-recorder dumps, which may come from anyone.

A pickle can name code to run, and a few bytes of one can ask for any amount of memory or time. So no name is ever
looked up, and the files are read by a child with limits.
"""

import asyncio
import contextlib
import gc
import io
import math
import os
import pickle
import re
import resource
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta, Struct

from preflight.agent.children import Child
from preflight.agent.live.trail import call_of, trail_of
from preflight.agent.records.live import Frame, Trail
from preflight.agent.records.wire import Record
from preflight.explain.model import Unread
from preflight.job.inputs import UsageError

MAX_BYTES = 256 << 20
_MAX_MEMORY_BYTES = 8 << 30
_SECONDS_PER_FILE = 60
_MOST_READERS = 4
_MAX_RANK = 1 << 20
_START = re.compile(
    rb"(\x80[\x02-\x05]|\s*\{).*(pg_config|comm_lib_version|nccl_comm_state|collective_seq_id|[\0\7]entries)", re.DOTALL
)
_RANK_IN_NAME = re.compile(r"(\d+)(?:\.(?:json|pkl|pickle))?$")
_Name = Annotated[str, Meta(max_length=200)]
_Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]


class _Entry(Struct, gc=False):
    process_group: tuple[_Name, Any]
    collective_seq_id: _Count
    profiling_name: _Name
    time_created_ns: _Count
    state: str
    retired: bool
    is_p2p: bool = False
    p2p_seq_id: int = 0
    input_sizes: list[list[_Count]] = []
    timeout_ms: _Count = 0
    frames: Any = None


class _Group(Struct):
    ranks: str = "[]"


class _File(Struct):
    version: str
    pg_config: dict[_Name, _Group] = {}
    entries: list[_Entry] = []


class _Frame(Struct):
    filename: str
    line: int
    name: str


class Dump(Record):
    file: str
    trail: Trail
    frames: list[Frame]  # of the last of its recent calls
    timeout_seconds: float
    new_members: dict[str, list[int]]  # of the groups that no earlier dump has listed


@dataclass
class Dumps:
    by_rank: dict[int, Dump] = field(default_factory=dict)
    members: dict[str, list[int]] = field(default_factory=dict)
    unread: list[Unread] = field(default_factory=list)


def is_dump(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():  # a pipe can be read only once
            with path.open("rb") as file:
                return bool(_START.match(file.read(1024)))
    return False


def read_dumps(paths: list[Path]) -> Dumps:
    by_rank: dict[int, Path] = {}
    for path in paths:
        if not (found := _RANK_IN_NAME.search(path.name)) or int(found[1]) > _MAX_RANK:
            raise UsageError(f"{path} is a flight-recorder dump, whose name must end in its rank, as in trace_3")
        if (other := by_rank.setdefault(int(found[1]), path)) != path:
            raise UsageError(f"{other} and {path} are dumps of one rank; name only one run's")
    dumps = Dumps()
    asyncio.run(_read_all(list(by_rank.items()), dumps))
    return dumps


async def _read_all(files: list[tuple[int, Path]], dumps: Dumps) -> None:
    readers = min(_MOST_READERS, os.cpu_count() or 1)
    await asyncio.gather(*(_read(files[first::readers], dumps) for first in range(readers)))
    dumps.unread.sort(key=lambda unread: unread.file)


async def _read(left: list[tuple[int, Path]], dumps: Dumps) -> None:
    """A file that can't be read ends the child, and another takes the rest."""
    while left:
        child = Child(lambda: _load_each([path for _, path in reversed(left)]))
        with contextlib.suppress(ValueError):  # an answer past the limit of a line
            while left and await child.advance(_SECONDS_PER_FILE) and child.latest:
                dumps.by_rank[left.pop()[0]] = child.latest
                dumps.members |= child.latest.new_members
        await child.end()
        if left:
            reason = _why(child.trouble.detail if child.trouble else MemoryError.__name__)
            dumps.unread.append(Unread(str(left.pop()[1]), reason))


def _why(trouble: str) -> str:
    kind, _, detail = trouble.partition(": ")
    if kind == UsageError.__name__:
        return detail
    return "it needs too much memory" if kind == "MemoryError" else f"it is cut short or damaged ({detail or kind:.80})"


def _load_each(paths: list[Path]) -> Iterator[Dump]:
    gc.disable()
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    listed: set[str] = set()
    for path in paths:
        content = _load(path)
        groups = {name: group.ranks for name, group in content.pg_config.items() if name not in listed}
        members = {name: _ranks(text) for name, text in groups.items() if text != "[]"}
        listed.update(members)
        trail = trail_of([call_of(entry, number) for number, entry in enumerate(content.entries, 1)])
        for call in trail.recent:
            call.elements = min(sum(map(math.prod, content.entries[call.number - 1].input_sizes)), 1 << 62)
        last = content.entries[trail.recent[-1].number - 1] if trail.recent else None
        frames = msgspec.convert((last and last.frames) or [], list[_Frame])
        stack = [Frame(frame.filename, frame.line, frame.name) for frame in frames]
        yield Dump(str(path), trail, stack, last.timeout_ms / 1000 if last else 0, members)


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise UsageError(f"it would run code ({module:.40}.{name:.40}), which no real dump does")


def _load(path: Path) -> _File:
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"it is larger than {MAX_BYTES >> 20} MiB")
    with open(path, "rb", buffering=0) as raw, io.BufferedReader(raw, 1 << 20) as file:
        if file.peek().startswith(pickle.PROTO):
            return msgspec.convert(_PlainValues(file).load(), _File)
        return msgspec.json.decode(file.read(), type=_File)


def _ranks(text: str) -> list[int]:
    return msgspec.json.decode(text, type=list[Annotated[int, Meta(ge=0, le=_MAX_RANK)]])
