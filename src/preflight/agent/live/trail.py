"""Boiling a flight recorder's thousands of entries down to where its rank stands. Dumps are read the same way."""

from __future__ import annotations

from typing import Any, Protocol, Sequence

from ..records.live import Call, Trail

_KEPT_CALLS = 16


class RecorderEntry(Protocol):
    """By torch's own names."""

    process_group: tuple[str, Any]
    collective_seq_id: int
    profiling_name: str
    time_created_ns: int
    state: str
    retired: bool
    is_p2p: bool
    p2p_seq_id: int


def call_of(entry: RecorderEntry, number: int, elements: int = 0) -> Call:
    backend, _, operation = entry.profiling_name.partition(":")
    return Call(
        entry.process_group[0],
        entry.collective_seq_id,
        operation,
        elements,
        entry.time_created_ns / 1e9,
        entry.retired if backend == "gloo" else entry.state == "completed",  # NCCL retires what has timed out too
        entry.p2p_seq_id if entry.is_p2p else None,
        number,
    )


def trail_of(calls: Sequence[Call]) -> Trail:
    """`calls` are oldest first."""
    if not calls:
        return Trail()
    # Calls in a batch or in a CUDA graph are never marked. The batch's own entry is, or a later collective.
    batches = {(call.group, call.pair_sequence) for call in calls if call.finished and call.pair_sequence is not None}
    finished = {call.group: call.sequence for call in calls if call.finished and call.pair_sequence is None}
    unfinished = [
        index
        for index, call in enumerate(calls)
        if not call.finished
        and (
            call.sequence > finished.get(call.group, -1)
            if call.pair_sequence is None
            else (call.group, call.pair_sequence) not in batches
        )
    ]
    for call in (calls[index] for index in reversed(unfinished)):
        if call.pair_sequence is None:  # a dump may hold only what is unfinished
            finished[call.group] = call.sequence - 1
    end = unfinished[0] + 1 if unfinished else len(calls)
    kinds = [(call.group, call.operation) for call in calls[:end]]
    times = [call.created for call in calls]
    return Trail(
        waiting=calls[end - 1] if unfinished else None,
        recent=list(calls[max(0, end - _KEPT_CALLS) : end]),
        finished=finished,
        usual=any([*pair] == kinds[-2:] for pair in zip(kinds, kinds[1:-1])),
        newest=times[-1],
        longest_gap=max((later - earlier for earlier, later in zip(times, times[1:])), default=0),
    )
