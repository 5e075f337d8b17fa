"""Reading what users type and save."""

from collections.abc import Callable
from pathlib import Path
from typing import TextIO

MAX_FILE_BYTES = 16 << 20
MAX_VARIABLE_BYTES = 128 << 10  # Linux starts no program with a longer one


class UsageError(ValueError):
    """A flag or a file is wrong. The message is one line that says which, and why."""


class CannotRun(Exception):
    """The job's command was found, and could not be started."""

    def __init__(self, command: list[str], error: OSError) -> None:
        super().__init__(f"cannot run {command[0]}: {error.strerror}")


def read_text(path: Path, limit: int = MAX_FILE_BYTES, opener: Callable[..., TextIO] = open) -> str:
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8")
    if len(text) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit >> 20} MiB")
    return text


def quoted(text: str) -> str:
    """User's text for a message: escaped, and cut to a readable length."""
    return repr(text if len(text) <= 80 else text[:77] + "...")
