"""Trying the pairs that a check leaves out of a large cluster, as `burn-in` has time to."""

import time
from collections.abc import Collection, Iterator, Sequence

from preflight.analysis.attribution import Pair, pair
from preflight.analysis.pairing import shifted
from preflight.coordinator.fleet import Fleet

_SHARE_OF_A_BURN, _LEAST_SECONDS = 0.035, 5
_MOST_AT_ONCE = 1 << 16


def untried(fleet: Fleet, hosts: Sequence[str], tried: Collection[Pair], peers_at_once: int) -> Iterator[list[Pair]]:
    """Batch after batch, until all pairs have been tried or the time is up."""
    if not (fleet.job.burn_seconds and hosts):
        return
    deadline = time.monotonic() + max(fleet.job.burn_seconds * _SHARE_OF_A_BURN, _LEAST_SECONDS)
    strides, step = range(1, len(hosts) // 2 + 1), max(1, min(peers_at_once // 2, _MOST_AT_ONCE // len(hosts)))
    for first in range(0, len(strides), step):
        if time.monotonic() > deadline:
            return
        pairs = dict.fromkeys(pair(*way) for stride in strides[first : first + step] for way in shifted(hosts, stride))
        if batch := [ends for ends in pairs if ends not in tried and all(map(fleet.alive, ends))]:
            fleet.progress(f"trying all pairs of nodes ({100 * first // len(strides)}%)")
            yield batch
