"""What a node's shell and bootstrap have said, and what that means when the agent fails to come or goes."""

import asyncio
import contextlib
import re
from collections.abc import Callable

from preflight.agent.bootstrap import MARK
from preflight.agent.records.wire import FROZEN_AFTER_BEATS, HEARTBEAT_SECONDS
from preflight.facts import Failure
from preflight.transport.waiting import within

# A word may land in the middle of any other output.
WORD = re.compile(re.escape(MARK.encode()) + rb"([^\n]{0,300})\n")
_OLDEST_PYTHON = (3, 8)
_BY_SIGKILL = "137"


class Lifeline:
    def __init__(self) -> None:
        self.words: dict[str, str] = {}  # each with what followed it
        self.silent_beats = 0
        self._stopped = False

    def hear(self, said: str = "") -> None:
        """A word, or any other sign of life."""
        if said:
            word, _, rest = said.partition(" ")
            self.words[word] = rest.strip()
            self._stopped = word == "stopped"
        if not self._stopped:
            self.silent_beats = 0

    def frozen(self, after_beats: int = FROZEN_AFTER_BEATS) -> Failure | None:
        if self.silent_beats < after_beats:
            return None
        what = "a process was stopped" if self._stopped else "no sign of life"
        return Failure("frozen", f"{what} for {self.silent_beats * HEARTBEAT_SECONDS:.0f} s while the agent started")

    def old_python(self) -> Failure | None:
        version = re.fullmatch(r"(\d+)\.(\d+)", self.words.get("python", ""))
        return (
            Failure("old-python", version[0])
            if version and (int(version[1]), int(version[2])) < _OLDEST_PYTHON
            else None
        )

    def why_it_ended(self, last_words: str, running: bool) -> Failure:
        """For a node whose shell has answered. `running` is whether its agent had started work."""
        status = self.words.get("ended")
        if "out-of-memory" in self.words:
            return Failure("killed", "its cgroup counted a kill by the out-of-memory killer")
        if "setup-failed" in self.words:
            return Failure("setup", last_words or "it printed nothing")
        if status == _BY_SIGKILL:
            return Failure("died", "it was killed by signal 9")
        if running:
            return Failure("died", last_words or "its connection closed")
        if status is None:
            return Failure("died", "its shell or its connection was lost while it started")
        detail = last_words or f"it printed nothing, and exited with status {status}"
        return self.old_python() or Failure("start" if "python" in self.words else "no-python", detail)


async def wait_a_beat(changed: asyncio.Event, done: Callable[[], object]) -> bool:
    """Whether `done` came true. Callers count beats, so that a pause of our own is held against no node."""

    async def wait() -> None:
        while not done():
            changed.clear()
            await changed.wait()

    with contextlib.suppress(asyncio.TimeoutError):
        await within(wait(), HEARTBEAT_SECONDS)
    return bool(done())
