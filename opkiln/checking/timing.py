"""Timing engines against each other. They take turns in short rounds, so that a noisy moment slows all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from opkiln.codegen.settings import Progress, ignore
from opkiln.errors import InvalidArgument
from opkiln.runtime.cuda import StagedCall
from opkiln.targets.cuda_driver import Stream

ROUNDS = 9
ROUND_SECONDS = 0.03
_MOST_RUNS = 1000  # in a round on a GPU


@dataclass(frozen=True)
class Times:
    seconds: tuple[float, ...]  # of each timed run, or the mean of each round where a device timed them

    @property
    def minimum(self) -> float:
        return min(self.seconds)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def take_turns(
    calls: Mapping[str, Callable[[], object]], repeat: int | None = None, progress: Progress = ignore
) -> dict[str, Times]:
    """Each call is timed `repeat` times in all, or else as often as fits its rounds."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    rounds = ROUNDS if repeat is None else min(ROUNDS, repeat)
    for done in range(rounds):
        progress("Timing", done, rounds)
        count = None if repeat is None else len(range(done, repeat, rounds))
        for name, call in calls.items():
            # The engine before has emptied the caches. That hardly matters to a run as long as a round.
            if not samples[name] or samples[name][-1] < ROUND_SECONDS:
                call()
            samples[name] += _round(call, count)
    return {name: Times(tuple(seconds)) for name, seconds in samples.items()}


def _round(call: Callable[[], object], count: int | None) -> list[float]:
    seconds: list[float] = []
    deadline = time.perf_counter() + ROUND_SECONDS
    while not seconds or (time.perf_counter() < deadline if count is None else len(seconds) < count):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def time_enqueued(stream: Stream, enqueue: Callable[[], object], repeat: int | None = None) -> Times:
    """On a GPU: `repeat` single runs, or else the mean of each of a few rounds, after one that lets the clocks rise."""
    if repeat is not None:
        return Times(tuple(stream.seconds(enqueue, 1) for _ in range(repeat)))
    count = min(int(ROUND_SECONDS / max(stream.seconds(enqueue, 1), 1e-9)) + 1, _MOST_RUNS)
    return Times(tuple(stream.seconds(enqueue, count) for _ in range(ROUNDS + 1))[1:])


def time_replay(stream: Stream, call: StagedCall, repeat: int | None = None) -> Times:
    """The call as a CUDA graph, with its tensors on the device."""
    if not call.can_be_captured:
        cause = "it waits for a branch, a loop's condition or a size, so no CUDA graph can replay it"
        raise InvalidArgument(f"cannot time this function: {cause}; time your own calls of the module instead")
    with stream.captured(call.enqueue) as replay:
        return time_enqueued(stream, replay, repeat)
