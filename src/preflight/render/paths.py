"""Paths as short as they can be without naming another file. A fix is never shortened, since it may run anywhere."""

import contextlib
import os


def from_home(path: str) -> str:
    """For a node's path, in a job of this user's. The working folder is left in, since a node's may be another."""
    inner = _within(os.path.expanduser("~"), path)
    return f"~/{inner}" if inner else path


def from_here(path: str) -> str:
    """For a file on this machine."""
    with contextlib.suppress(OSError):  # the working folder may have been removed
        if inner := _within(os.getcwd(), path):
            return f"./{inner}" if inner.startswith(("~", "-")) else inner
    return from_home(path)


def _within(folder: str, path: str) -> str:
    folder = folder.rstrip("/")
    return path.removeprefix(f"{folder}/").lstrip("/") if folder and path.startswith(f"{folder}/") else ""
