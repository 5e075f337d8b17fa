"""Records as lines of JSON. Each carries its class name, because the agent has no library to decode by type."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Literal

HEARTBEAT = b"{}\n"
HEARTBEAT_SECONDS = 1.0
MAX_LINE_BYTES = 16 << 20

_TAG = "@"
_CLASSES: dict[str, type] = {}


class Record:
    """Base of every dataclass that crosses a pipe."""

    def __init_subclass__(cls) -> None:
        _CLASSES.setdefault(cls.__name__, cls)


@dataclass
class Trouble(Record):
    """Why a child process gave no complete answer."""

    kind: Literal["hung", "crashed", "error"]
    detail: str


def encode(value: object) -> bytes:
    text = json.dumps(value, default=_tagged, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="replace") + b"\n"


def decode(line: bytes) -> Any:
    return json.loads(line, object_hook=_revived)


def _tagged(record: Record) -> dict[str, object]:
    return {_TAG: type(record).__name__, **vars(record)}


def _revived(fields: dict[str, Any]) -> object:
    return _CLASSES[fields.pop(_TAG)](**fields) if _TAG in fields else fields
