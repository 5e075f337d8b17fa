"""Records as lines of JSON. Each carries its class name, because the agent has no library to decode by type."""

from __future__ import annotations

import json
import re
from dataclasses import MISSING, Field, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

HEARTBEAT = b"{}\n"
HEARTBEAT_SECONDS = 1.0
FROZEN_AFTER_BEATS = 15
MAX_LINE_BYTES = 16 << 20

# Why an agent gives its node up. "killed" is for want of memory, under the job's own limit.
LossKind = Literal["frozen", "died", "killed"]

_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_TAG = "@"
_CLASSES: dict[str, type] = {}


if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # only type checkers need it, and a node's Python may not have it
    dataclass_transform = lambda: lambda cls: cls  # noqa: E731


@dataclass_transform()
class Record:
    """Whatever crosses a pipe. Each subclass is a dataclass."""

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __init_subclass__(cls) -> None:
        # Every process makes all of these classes as it starts, so nothing is generated for each that all can share.
        own_doc, cls.__doc__ = cls.__doc__, cls.__name__
        _CLASSES.setdefault(cls.__name__, dataclass(cls, init=False, eq=False, repr=False))
        cls.__doc__ = own_doc

    def __init__(self, /, *values: object, **named: object) -> None:
        declared = self.__dataclass_fields__
        for name, value in zip(declared, values):
            setattr(self, name, value)
        for name in list(declared)[len(values) :] if len(values) < len(declared) else ():
            setattr(self, name, named.pop(name) if name in named else _default(declared[name]))
        if named or len(values) > len(declared):
            raise TypeError(f"{type(self).__name__} has no place for {[*values[len(declared) :], *named]}")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def _default(field: Field[Any]) -> object:
    if field.default_factory is not MISSING:
        return field.default_factory()
    if field.default is MISSING:
        raise TypeError(f"a record lacks its {field.name}")
    return field.default


class Trouble(Record):
    """Why a child process gave no complete answer."""

    kind: Literal["hung", "crashed", "error"]
    detail: str


def encode(value: object) -> bytes:
    """Exactly, so that a path that isn't UTF-8 reaches the node as it was given."""
    return json.dumps(value, default=_tagged, separators=(",", ":")).encode() + b"\n"


def encode_printable(value: object) -> bytes:
    """For the coordinator, whose reports hold only Unicode. Every text arrives as `printable` gives it."""
    text = json.dumps(value, default=_tagged, separators=(",", ":"), ensure_ascii=False)
    return _STRAY_BYTE.sub(lambda found: "\\" + printable(found[0]), text).encode(errors="replace") + b"\n"


def printable(text: str) -> str:
    """With the bytes that weren't UTF-8 spelled out in hexadecimal."""
    return _STRAY_BYTE.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", text)


def decode(line: bytes) -> Any:
    return json.loads(line, object_hook=_revived)


def _tagged(record: Record) -> dict[str, object]:
    return {_TAG: type(record).__name__, **vars(record)}


def _revived(fields: dict[str, Any]) -> object:
    if _TAG not in fields:
        return fields
    if fields[_TAG] not in _CLASSES:
        from . import burn, live  # noqa: F401  # the agent starts without these
    return _CLASSES[fields.pop(_TAG)](**fields)
