"""Python stacks, through py-spy. Without --nonblocking it would pause the rank."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections import Counter
from typing import Any, Callable, TypeVar

from ..processes import die_with_parent
from ..records.live import Frame, Stack

T = TypeVar("T")

SHIPPED_AS = "py-spy"
_SAMPLES_A_SECOND = 20
_KEPT_STACKS = 24
_KEPT_FRAMES = 64
_ANSWER_SECONDS = 3


class NoStacks(Exception):
    pass


def find_spy(folder: str) -> str | None:
    """Ours, unless it is for another processor or the cache may not hold programs; then the node's own."""
    shipped = os.path.join(folder, "site", SHIPPED_AS)
    try:
        os.chmod(shipped, 0o700)  # an archive carries no modes
        subprocess.run([shipped, "--version"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return shutil.which(SHIPPED_AS)
    return shipped


def _start(spy: str, *arguments: object, **more: Any) -> subprocess.Popen[bytes]:
    command = [spy, *map(str, arguments), "--nonblocking", "--full-filenames"]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: die_with_parent(signal.SIGKILL),
        **more,
    )


def _output(spy: subprocess.Popen[bytes]) -> bytes:
    try:
        output, errors = spy.communicate(timeout=_ANSWER_SECONDS)
    except subprocess.TimeoutExpired:
        spy.kill()
        raise NoStacks(f"py-spy did not answer in {_ANSWER_SECONDS} s") from None
    if spy.returncode:
        raise NoStacks(errors.decode(errors="replace").strip().partition("\n")[0][:200] or "py-spy gave no stack")
    return output


def _is_main(name: str | None, frames: list[Frame]) -> tuple[bool, bool]:
    """As a key to sort by: names aren't always known."""
    return "MainThread" in (name or ""), bool(frames) and not frames[-1].file.endswith("threading.py")


class Recording:
    """One py-spy for all the samples, since starting it costs as much as hundreds."""

    def __init__(self, spy: str, pid: int) -> None:
        self._file = tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)  # noqa: SIM115
        descriptor = self._file.fileno()
        options = ["--idle", "--rate", _SAMPLES_A_SECOND, "--format", "speedscope", "--output", f"/dev/fd/{descriptor}"]
        self._spy = _start(spy, "record", "--pid", pid, *options, pass_fds=[descriptor])

    def stacks(self) -> list[Stack]:
        self._spy.send_signal(signal.SIGINT)
        _output(self._spy)
        recorded = json.load(self._file)
        known = [Frame(frame["file"], frame["line"], frame["name"]) for frame in recorded["shared"]["frames"]]

        def frames(sample: tuple[int, ...]) -> list[Frame]:
            return [known[index] for index in reversed(sample)]

        threads = [thread for thread in recorded["profiles"] if thread["samples"]]
        if not threads:
            raise NoStacks("py-spy took no sample")
        main = max(threads, key=lambda thread: _is_main(thread["name"], frames(thread["samples"][0])))
        return commonest(Counter(tuple(sample) for sample in main["samples"]), frames)


def commonest(samples: Counter[T], frames: Callable[[T], list[Frame]]) -> list[Stack]:
    total = sum(samples.values())
    return [
        Stack(frames(sample)[:_KEPT_FRAMES], round(times / total, 3))
        for sample, times in samples.most_common(_KEPT_STACKS)
    ]


def snapshots(spy: str, pids: list[int]) -> list[tuple[list[Frame], bool]]:
    """Of each process's main thread: its stack, and whether it holds the GIL. Those that fail are left out."""
    found = []
    for running in [_start(spy, "dump", "--json", "--pid", pid) for pid in pids]:
        try:
            threads = json.loads(_output(running))
        except NoStacks:
            continue
        stacks = [[Frame(each["filename"], each["line"], each["name"]) for each in t["frames"]] for t in threads]
        for thread, frames in sorted(zip(threads, stacks), key=lambda t: _is_main(t[0]["thread_name"], t[1]))[-1:]:
            found.append((frames[:_KEPT_FRAMES], thread["owns_gil"]))
    return found
