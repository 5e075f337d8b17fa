"""Times that no change of the date disturbs, and the deadline that a gate keeps whatever blocks."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_START_TIME_FIELD = 19  # of /proc/PID/stat, counted from after the name
_LONGEST_START_SECONDS = 2


def now() -> float:
    """Seconds since the node booted."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def started(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return int(fields[_START_TIME_FIELD]) / os.sysconf("SC_CLK_TCK")


def our_start() -> float:
    """The consumer's clock has run while we were imported. But a shell that became us may have waited for long."""
    return max(started(os.getpid()), now() - _LONGEST_START_SECONDS)


class Deadline:
    def __init__(self, start: float, limit: float) -> None:
        """`limit` is when the consumer gives up on us."""
        self.limit = limit
        self._end = start + limit - max(0.5, limit / 30)

    @property
    def left(self) -> float:
        return max(0.0, self._end - now())

    @contextlib.contextmanager
    def enforced(self, last_words: Callable[[], int]) -> Iterator[None]:
        """From a thread, because no signal handler runs while a dead mount blocks a call. An agent ends with us."""
        timer = threading.Timer(self.left, lambda: os._exit(last_words()))
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
