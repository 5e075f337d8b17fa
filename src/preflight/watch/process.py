"""The job as our child. It keeps our input, terminal and process group, and only its output takes a detour."""

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import termios
import time
import tty
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Pipe
from typing import Any

from preflight.job.inputs import CannotRun
from preflight.watch import relay

STOPS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)  # as schedulers send before a time limit
PASSED_ON = (*STOPS, *WARNINGS, signal.SIGURG, signal.SIGWINCH)
SIGNALLED = 128
_HEEDED_SECONDS = 900  # a job may also take a signal for a request, and go on
_ANSWER_SECONDS = 30
_SIGNAL_SECONDS = 2
_OUTPUT, _ERRORS = 1, 2


@dataclass(frozen=True)
class Output:
    """What was kept of it."""

    head: bytes = b""
    dropped_lines: int = 0
    tail: bytes = b""

    def line_number(self, kept: int) -> int:
        return kept + self.dropped_lines * (kept > self.head.count(b"\n"))


class Heard:
    def __init__(self) -> None:
        self._heeded_until = 0.0

    def note(self, number: int) -> None:
        if number in (*STOPS, *WARNINGS):
            self._heeded_until = time.monotonic() + _HEEDED_SECONDS

    @property
    def of_the_end(self) -> bool:
        """Whether a signal has lately told the job to end, or warned that it must."""
        return time.monotonic() < self._heeded_until


class JobProcess:
    def __init__(self, command: list[str], env: Mapping[str, str]) -> None:
        self._command, self._env = command, env
        self._terminals: dict[int, int] = {}  # by the user's, the one that stands in for it
        self._unanswered = 0

    def _start(self) -> None:
        self._control, relays_end = Pipe()
        with contextlib.ExitStack() as unneeded:
            unneeded.enter_context(relays_end)
            sinks = [sink for sink in (_OUTPUT, _ERRORS) if _is_inherited(sink)]
            # One channel for both where they end in one place, or lines would change their order.
            shared = len(sinks) == 2 and os.path.sameopenfile(_OUTPUT, _ERRORS)
            channels = {sink: self._channel(sink, unneeded) for sink in sinks[shared:]}
            pairs = [f"{source}:{sink}" for sink, (source, _) in channels.items()]
            self._relay = subprocess.Popen(
                [sys.executable, "-I", "-S", relay.__file__, str(relays_end.fileno()), *pairs],
                stdin=subprocess.DEVNULL,
                pass_fds=[relays_end.fileno(), *(source for source, _ in channels.values())],
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON),
            )
            ends = {sink: channels[_ERRORS if shared else sink][1] for sink in sinks}
            # It inherits what we did, such as MPI's descriptor and those of a shell's <(...).
            try:
                self._job = subprocess.Popen(
                    self._command, env=self._env, stdout=ends.get(_OUTPUT), stderr=ends.get(_ERRORS), close_fds=False
                )
            except OSError as error:
                raise CannotRun(self._command, error) from None
        self.pid = self._job.pid

    def _channel(self, sink: int, unneeded: contextlib.ExitStack) -> tuple[int, int]:
        ends = os.openpty() if os.isatty(sink) else os.pipe()
        if os.isatty(sink):
            tty.setraw(ends[1])  # the user's own terminal does what is to be done with the bytes
            self._terminals[sink] = os.dup(ends[0])
            self._copy_window_size()
        for end in ends:
            unneeded.callback(os.close, end)
        return ends

    def _copy_window_size(self) -> None:
        for real, stand_in in self._terminals.items():
            with contextlib.suppress(OSError):
                fcntl.ioctl(stand_in, termios.TIOCSWINSZ, fcntl.ioctl(real, termios.TIOCGWINSZ, bytes(8)))

    @property
    def returncode(self) -> int | None:
        return self._job.poll()

    def pass_on(self, number: signal.Signals) -> None:
        """Unless the job has got it too, as from Ctrl-C or scancel: many take a second one for impatience."""
        if number is signal.SIGWINCH:
            self._copy_window_size()
        elif self._ask(False, _SIGNAL_SECONDS, "signal", int(number)) and self._is_in_our_group():
            return
        self._job.send_signal(number)

    def _is_in_our_group(self) -> bool:
        return self.returncode is None and os.getpgid(self.pid) == os.getpgrp()

    def silence(self) -> float | None:
        """Seconds since it last printed. None while its output is held up on our side."""
        each: list[float | None] = self._ask([0], _ANSWER_SECONDS, "silence")
        return None if None in each else min((seconds or 0 for seconds in each), default=0)

    def drain(self) -> bool:
        """Returns when all that it has printed so far has been passed on, and says whether the reader has left.

        Like any writer it waits for a slow reader, or the job's last words would be missing from the explanation.
        """
        return bool(self._ask(False, None, "drain"))

    def output(self) -> Output:
        return Output(*self._ask((), _ANSWER_SECONDS, "output"))

    def close(self) -> None:
        """The relay stays for as long as any process of the job has its output open."""
        self._control.close()
        while self._terminals:
            os.close(self._terminals.popitem()[1])
        self._job.poll()

    def _ask(self, otherwise: Any, seconds: float | None, *question: object) -> Any:
        with contextlib.suppress(EOFError, OSError):
            self._control.send(question)
            self._unanswered += 1
            while self._control.poll(seconds):
                answer, self._unanswered = self._control.recv(), self._unanswered - 1
                if not self._unanswered:
                    return answer
        return otherwise

    @contextlib.contextmanager
    def running(self, heard: Heard) -> Iterator[asyncio.Event]:
        """Starts the job, and passes signals on. The event is set when it has exited."""
        loop, exited = asyncio.get_running_loop(), asyncio.Event()

        def on(number: signal.Signals) -> None:
            if number is not signal.SIGCHLD:
                heard.note(number)
                self.pass_on(number)
            elif self.returncode is not None:
                exited.set()

        handlers = {number: signal.getsignal(number) for number in (*PASSED_ON, signal.SIGCHLD)}
        handlers = {n: old for n, old in handlers.items() if old is not signal.SIG_IGN or n is signal.SIGCHLD}
        wakeup = signal.set_wakeup_fd(-1)
        try:
            for number in handlers:
                loop.add_signal_handler(number, on, number)
            self._start()
            yield exited
        finally:
            for number, old in handlers.items():
                loop.remove_signal_handler(number)
                signal.signal(number, old)
            signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)


def exit_code_of(returncode: int) -> int:
    """As a shell gives it."""
    return SIGNALLED - returncode if returncode < 0 else returncode


def _is_inherited(descriptor: int) -> bool:
    """Where the caller has closed it, the number is free or is one of our own files."""
    with contextlib.suppress(OSError):
        return os.get_inheritable(descriptor)
    return False
