"""Timing work on a GPU with CUDA events."""

from collections.abc import Callable

from opkiln.checking.timing import ROUND_SECONDS, ROUNDS, Times
from opkiln.runtime.cuda import StagedCall
from opkiln.targets.cuda_driver import Stream

_MOST_RUNS = 1000  # in a round


def time_enqueued(stream: Stream, enqueue: Callable[[], object], repeat: int | None = None) -> Times:
    """`repeat` single runs, or else the mean of each of a few rounds. An untimed round lets the clocks rise."""
    if repeat is not None:
        return Times(tuple(stream.seconds(enqueue, 1) for _ in range(repeat)))
    count = min(int(ROUND_SECONDS / max(stream.seconds(enqueue, 1), 1e-9)) + 1, _MOST_RUNS)
    return Times(tuple(stream.seconds(enqueue, count) for _ in range(ROUNDS + 1))[1:])


def time_replay(stream: Stream, call: StagedCall, repeat: int | None = None) -> Times:
    """The call as a CUDA graph, with its tensors on the device."""
    with stream.captured(call.enqueue) as replay:
        return time_enqueued(stream, replay, repeat)
