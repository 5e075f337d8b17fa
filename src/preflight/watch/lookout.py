"""Telling a stall from a pause. Silence is only a reason to look; a stall is what `inspect` sees lasting."""

from preflight.analysis.findings import NODE, Status
from preflight.coordinator.inspect import Sighting
from preflight.explain.causes import rests_on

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

    def confirms(self, sighting: Sighting, now: float, silence: float) -> bool:
        """Whether the job has made no progress for the whole of --stall."""
        earlier, seen = self._suspicion, sighting.inspection
        self.saw_nothing(now)
        if not _is_a_standstill(sighting, is_silent=silence >= self._stall):
            return False
        sight = seen.state, seen.ranks, seen.where, sighting.down
        since = earlier[1] if earlier and earlier[0] == sight else now
        lasted = now - since if seen.waited_seconds is None else seen.waited_seconds
        if lasted >= self._stall:
            return True
        # Without a counter only repeated looks can tell, and one in between keeps two pauses from seeming one.
        left = self._stall - lasted
        self._again = now + (min(left, self._stall / 2) if seen.waited_seconds is None else left)
        self._suspicion = sight, since
        return False


def _is_a_standstill(sighting: Sighting, is_silent: bool) -> bool:
    """Where no rank is seen to wait for another, any sign of life is enough to leave the job alone."""
    seen = sighting.inspection
    if seen.state != "stuck":
        broken = (each.hosts for each in seen.findings if each.status is Status.FAIL and each.blame is NODE)
        is_down = any(set(hosts) & set(sighting.down) for hosts in broken)
        return is_silent and is_down and seen.state in ("none", "unknown")
    if rests_on(seen, "timeout/all-idle"):  # as a job's inference servers are while its trainers work
        return is_silent and not any(part.state in ("running", "busy", "slow") for part in seen.other_jobs)
    is_paused = rests_on(seen, "stalled-rank/stopped") and not seen.ranks  # all of them, as by scontrol suspend
    return not is_paused
