"""Writing results so that a reader never sees half a file, and a failed write keeps the old one."""

import contextlib
import glob
import os
import secrets
from pathlib import Path

from preflight.job.inputs import UsageError
from preflight.render.formats import EXTENSIONS

_ABANDONED_AFTER_SECONDS = 300


def check_destination(path: Path, report: bool = False) -> None:
    """Before the run, so that its result isn't lost to a typing error."""
    if report and path.suffix.lower() not in EXTENSIONS:
        raise UsageError(f"cannot tell the format of {path}: its name should end in {' or '.join(EXTENSIONS)}")
    if os.path.isdir(path):
        raise UsageError(f"cannot write {path}: it is a folder")
    if not is_stream(path) and not os.access(_target(path).parent, os.W_OK):
        raise UsageError(f"cannot write {path}: its folder is missing or not writable")


def would_replace(written: Path, other: Path) -> bool:
    """Through links too, and whether or not the file is there yet."""
    if is_stream(written):
        return False
    try:
        return written.samefile(other)
    except OSError:
        return _target(written) == _target(other)


def write(path: Path, text: str) -> None:
    if is_stream(path):
        with path.open("a", encoding="utf-8") as stream:
            stream.write(text)
        return
    target = _target(path)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            _clear_abandoned_drafts(draft)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _clear_abandoned_drafts(ours: Path) -> None:
    """Those of runs that were killed. Ages are by our draft's time, since a file server has a clock of its own."""
    with contextlib.suppress(OSError):
        for draft in ours.parent.glob(f"{glob.escape(ours.name.rsplit('.', 2)[0])}.{'[0-9a-f]' * 8}.tmp"):
            if ours.stat().st_mtime - draft.lstat().st_mtime > _ABANDONED_AFTER_SECONDS:
                draft.unlink()


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links


def is_stream(path: Path) -> bool:
    """A pipe or a device can't be replaced, nor can the file that /dev/stdout leads to."""
    return os.path.exists(path) and (not path.is_file() or str(path).startswith(("/dev/std", "/dev/fd/")))
