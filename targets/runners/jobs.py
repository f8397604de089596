"""What a runner is asked and what it answers, and how both are written for harness.c."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from io import BytesIO
from typing import Any

import numpy as np

_ANSWER = b"opkiln-answer\n"


class Placement(IntEnum):
    """Where a buffer lies between its guard pages. The workspace always keeps its 64-byte alignment."""

    ALIGNED = 0  # on 64 bytes, as in a careful program
    AT_START = 1  # the byte before it faults
    AT_END = 2  # the byte after it faults
    ONE_ELEMENT_IN = 3  # aligned to its element and to nothing larger


def _numbered(outputs: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    return dict(enumerate(outputs))


@dataclass(frozen=True)
class Invocation:
    """One call of a function. The arrays have the strides that the function expects."""

    symbol: str
    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]  # patterns: only their type, shape and strides are used
    dims: Sequence[int] = ()
    threads: int = 1
    placement: Placement = Placement.ALIGNED
    poison: int = 0xFF  # fills outputs, workspace and the gaps between rows; this one makes floats NaN
    # If not 0, the last output is a state. It starts with its pattern's bytes, and each timed call with this many.
    state_header_bytes: int = 0
    results: Callable[[Sequence[np.ndarray]], Mapping[Any, np.ndarray]] = _numbered  # what of the outputs is defined
    choices: Sequence[int] = ()  # harness.h's `harness_choices`


@dataclass(frozen=True)
class Timing:
    """After warming up, the calls of a job take turns, each repeating for about `round_seconds` a round."""

    rounds: int = 15
    round_seconds: float = 0.01
    warm_up_seconds: float = 0.05


@dataclass(frozen=True)
class Result:
    status: int  # what the function returned
    outputs: list[np.ndarray]
    seconds: tuple[float, ...]  # the mean time of one call in each round
    gaps_untouched: bool  # nothing between the rows of a strided output was written
    timers: np.ndarray  # [round, timer]: the mean seconds that one call added to each of the harness's timers


def encode_job(calls: Sequence[Invocation], symbols: Sequence[str], timing: Timing | None, time_limit: float) -> bytes:
    timing = timing or Timing(rounds=0)
    limit = max(1, round(time_limit * 1e6))  # zero would switch the timer off
    times = (round(timing.round_seconds * 1e9), round(timing.warm_up_seconds * 1e9))
    parts = [_words(limit, timing.rounds, *times, len(calls))]
    for call in calls:
        dims = (*call.dims, *call.choices)
        counts = (call.state_header_bytes, len(dims), len(call.inputs), len(call.outputs))
        parts.append(_words(symbols.index(call.symbol), call.threads, call.placement, call.poison, *counts, *dims))
        for array in call.inputs:
            memory = _poisoned(array, call.poison)
            _view(memory, array)[...] = array
            parts += [_words(len(memory), array.itemsize), bytes(memory)]
        parts += [_words(byte_span(array), array.itemsize) for array in call.outputs]
        parts += [call.outputs[-1].tobytes()] if call.state_header_bytes else []
    return b"".join(parts)


def decode_answer(
    answer: bytes, calls: Sequence[Invocation], timing: Timing | None, timers: int
) -> list[Result] | None:
    """One result for each call, or None if the answer is not whole. A login script may print before it."""
    rounds, words = timing.rounds if timing else 0, 2 + timers
    _, found, body = answer.partition(_ANSWER)
    if not found or len(body) < sum(8 + sum(map(byte_span, call.outputs)) + 8 * words * rounds for call in calls):
        return None
    stream = BytesIO(body)
    runs = [(_read_words(stream, 1)[0], [bytearray(stream.read(byte_span(a))) for a in call.outputs]) for call in calls]
    times = np.reshape(_read_words(stream, rounds * len(calls) * words), (rounds, len(calls), words))
    seconds = (times / times[..., 1:2] / 1e9).swapaxes(0, 1)
    results = []
    for call, (status, memories), samples in zip(calls, runs, seconds, strict=True):
        outputs = [_view(memory, pattern) for memory, pattern in zip(memories, call.outputs, strict=True)]
        untouched = all(_gaps_untouched(m, output, call.poison) for m, output in zip(memories, outputs, strict=True))
        results.append(Result(status, outputs, tuple(samples[:, 0].tolist()), untouched, samples[:, 2:]))
    return results


def _gaps_untouched(memory: bytearray, output: np.ndarray, poison: int) -> bool:
    if output.flags.c_contiguous:
        return True
    expected = _poisoned(output, poison)
    _view(expected, output)[...] = output
    return expected == memory


def byte_span(array: np.ndarray) -> int:
    """The bytes from the first element to the end of the last."""
    reach = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
    return reach + array.itemsize if array.size else 0


def _poisoned(pattern: np.ndarray, poison: int) -> bytearray:
    return bytearray([poison]) * byte_span(pattern)


def _view(memory: bytearray, pattern: np.ndarray) -> np.ndarray:
    if not pattern.size:
        return np.empty_like(pattern)
    return np.ndarray(pattern.shape, pattern.dtype, memory, strides=pattern.strides)


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def _read_words(stream: BytesIO, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", stream.read(8 * count))
