"""Ending on Ctrl-C, SIGTERM or a hang-up, at any moment: nodes clean, no traceback, and no job started.

A signal that the caller ignores, as `&` and nohup do, stays ignored, by us and by a job that we become.
This module is imported before the handlers are in place, so it imports little.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

STOPPED = 130
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GRACE_SECONDS = 15  # for the agents' farewell, and then srun's
_REPORTING_SECONDS = 45  # more, for a command that still writes its report

requested = threading.Event()
reports_anyway = threading.Event()  # set by a command whose check may take the cancellation, and return what it has


@contextlib.contextmanager
def on_signals() -> Iterator[None]:
    try:
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        for number in _SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, _stop)
        threading.Thread(target=_keep_deadline, args=[read_end], daemon=True).start()
        yield
    finally:
        release()


def release() -> None:
    """Before exiting, or becoming a job. It doesn't return if a signal has come, and a later one ends us at once."""
    with contextlib.suppress(KeyboardInterrupt):
        for number in _SIGNALS:
            if signal.getsignal(number) is _stop and not requested.is_set():
                signal.signal(number, signal.SIG_DFL)
    if requested.is_set():
        os._exit(STOPPED)


def _stop(*_: object) -> None:
    if requested.is_set():  # `timeout` and Slurm send theirs twice, and the second must not cut the farewell short
        return
    requested.set()
    # An interrupt is lost if it lands in a finalizer.
    sys.unraisablehook = lambda _: os._exit(STOPPED)
    sys.tracebacklimit = 0
    if not _cancel_the_check():
        _interrupt()


def _cancel_the_check() -> bool:
    """Only the loop's first task, which needs the others while it takes leave of the agents."""
    try:
        tasks = sys.modules["asyncio"].all_tasks()
        first = min(tasks, key=lambda task: (len(task.get_name()), task.get_name()))  # Task-1, Task-2...
    except (KeyError, AttributeError, RuntimeError, ValueError):  # asyncio isn't imported yet, or runs nothing
        return False
    first.add_done_callback(lambda task: None if reports_anyway.is_set() and not task.cancelled() else _interrupt())
    first.get_loop().call_soon_threadsafe(first.cancel)
    return True


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def _keep_deadline(wakeups: int) -> None:
    """From a thread, because no handler runs while SQLite waits for a lock or a dead mount blocks a call."""
    while os.read(wakeups, 1)[0] not in _SIGNALS:
        pass
    time.sleep(_GRACE_SECONDS + _REPORTING_SECONDS * reports_anyway.is_set())
    os._exit(STOPPED)
