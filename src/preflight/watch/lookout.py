"""Telling a stall from a pause. Silence is only a reason to look; a stall is what `inspect` sees lasting."""

from preflight.analysis.findings import NODE, Status
from preflight.report.inspection import Inspection

_LOOKS_WHILE_IT_PRINTS = 3  # one in so many times --stall: a hung job may go on printing warnings
_SAMPLE_SECONDS = 5


class Lookout:
    """Times are seconds on any one clock."""

    def __init__(self, stall: float, now: float) -> None:
        self._stall, self._looked = stall, now
        self._again: float | None = None  # when a suspicion is to be looked into
        self._suspicion: tuple[object, float] | None = None  # what was seen, and since when
        self.sample_seconds = min(_SAMPLE_SECONDS, stall)

    def due_in(self, now: float, silence: float) -> float:
        if self._again is not None:
            return self._again - now
        when_silent = max(self._looked, now - silence) + self._stall
        return min(when_silent, self._looked + _LOOKS_WHILE_IT_PRINTS * self._stall) - now

    def saw_nothing(self, now: float) -> None:
        self._looked, self._again, self._suspicion = now, None, None

    def confirms(self, seen: Inspection, now: float) -> bool:
        """Whether the job has made no progress for the whole of --stall."""
        earlier = self._suspicion
        self.saw_nothing(now)
        down = [each.hosts for each in seen.findings if each.status is Status.FAIL and each.blame is NODE]
        if not (seen.state == "stuck" or (seen.state in ("none", "unknown") and down)):
            return False
        sight = seen.state, seen.ranks, seen.where, down
        since = earlier[1] if earlier and earlier[0] == sight else now
        lasted = now - since if seen.waited_seconds is None else seen.waited_seconds
        if lasted >= self._stall:
            return True
        # Without a counter only repeated looks can tell, and one in between keeps two pauses from seeming one.
        left = self._stall - lasted
        self._again = now + (min(left, self._stall / 2) if seen.waited_seconds is None else left)
        self._suspicion = sight, since
        return False
