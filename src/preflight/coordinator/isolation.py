"""After a group has failed, which smaller groups to try.

Each member runs alone, then in pairs, then suspects with proven members. If every pair passes and the whole still
fails, a binary search finds the two that can't be together. Groups of one round share no member and run side by
side, and the number of rounds is at most logarithmic. The members are nodes, or the GPUs of one node.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Protocol

from preflight.analysis.attribution import without_links
from preflight.analysis.trials import PARTNERS_TO_CONVICT, Diagnosis, Trial
from preflight.facts import Purpose

Group = tuple[str, ...]


class Bench(Protocol):
    async def run(self, groups: list[Group], purpose: Purpose) -> list[bool]:
        """Run the groups side by side, and say which passed."""

    def members(self) -> list[str]:
        """Those that can still take part."""

    def trials(self) -> list[Trial]: ...


def max_rounds(members: int) -> int:
    return 6 * math.ceil(math.log2(max(members, 2))) + 14


class _OutOfRounds(Exception):
    pass


class Isolation:
    def __init__(self, bench: Bench, thorough: bool = True) -> None:
        """Unless `thorough`, it ends when several pairs have failed and none has passed."""
        self._bench, self._thorough = bench, thorough
        self._rounds_left = max_rounds(len(bench.members())) - 1  # the last is kept for the proof

    async def run(self) -> None:
        """Ends with a round over the members that are left, as proof."""
        try:
            if await self._find_culprits():
                return
        except _OutOfRounds:
            pass
        present = set(self._bench.members())
        diagnosis = self._diagnosis()
        if len(group := tuple(filter(present.__contains__, diagnosis.largest_pass))) > 1:
            await self._bench.run([group], "whole")

    async def _find_culprits(self) -> bool:
        everyone = self._bench.members()
        if not all(await self._run([(member,) for member in everyone], "alone")):
            if not self._usable():
                return False
            if await self._passes(self._usable(), "whole"):
                return True
        while True:
            while pairs := _next_pairs(self._diagnosis()):
                await self._run(pairs, "pair")
                if not self._thorough and len(pairs) > 1 and not self._diagnosis().proven:
                    return False
            if not (usable := self._usable()):
                return False
            if await self._passes(usable, "whole"):
                return True
            if usable == self._usable() and not await self._find_link(usable):
                return False

    async def _find_link(self, failing: Group) -> bool:
        """The shortest failing prefix ends in one end of the link; the shortest that fails with it, in the other."""
        if len(failing) < 3:
            return False
        length = await _shortest(2, len(failing), lambda length: self._passes(failing[:length], "search"))
        end, before = failing[length - 1], failing[: length - 1]
        length = await _shortest(1, len(before), lambda length: self._passes((*before[:length], end), "search"))
        return not await self._passes((before[length - 1], end), "pair")

    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._bench.members(), self._bench.trials())

    def _usable(self) -> Group:
        diagnosis = self._diagnosis()
        undecided = set(diagnosis.undecided)
        return tuple(
            without_links([member for member in diagnosis.not_accused if member not in undecided], diagnosis.bad_links)
        )

    async def _passes(self, group: Group, purpose: Purpose) -> bool:
        return all(await self._run([group], purpose))

    async def _run(self, groups: list[Group], purpose: Purpose) -> list[bool]:
        if self._rounds_left == 0:
            raise _OutOfRounds
        self._rounds_left -= 1
        return await self._bench.run(groups, purpose)


async def _shortest(low: int, high: int, passes: Callable[[int], Awaitable[bool]]) -> int:
    """The least length that fails, given that `high` does."""
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if await passes(middle) else (low, middle)
    return low


def _next_pairs(diagnosis: Diagnosis) -> list[Group]:
    """Confirm links that failed once, and give each suspect a partner that it hasn't failed with."""
    pairs: list[Group] = []
    busy: set[str] = set()

    def match(member: str, partners: deque[str]) -> None:
        while partners and partners[0] in busy:  # or each member would go through all that are taken
            partners.popleft()
        if member in busy:
            return
        tried = diagnosis.failed_with[member]
        partner = next((other for other in partners if not (other == member or other in busy or other in tried)), None)
        if partner is not None:
            pairs.append((member, partner))
            busy.update(pairs[-1])

    for link in diagnosis.doubtful_links:
        if busy.isdisjoint(link):
            pairs.append(link)
            busy.update(link)
    proven = deque(member for member in diagnosis.members if member in diagnosis.proven)
    for member in diagnosis.suspects:
        match(member, proven)
    # With nobody proven, more pairings would only repeat a failure that is everywhere.
    hopeful = [member for member in diagnosis.suspects if len(diagnosis.failed_with[member]) < PARTNERS_TO_CONVICT]
    free = deque(hopeful)
    for member in hopeful:
        match(member, free)
    if not pairs and len(diagnosis.members) == 2 and list(diagnosis.pair_failures.values()) == [1]:
        pairs.append(tuple(diagnosis.members))  # the whole was this pair, and one failure may be chance
    return pairs
