"""The buffer in which a function keeps what one call leaves for the next."""

import ctypes
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from opkiln.codegen.emit.manifest import Signature
from opkiln.codegen.program import WORKSPACE_ALIGNMENT, StatePart


def aligned_bytes(count: int, make: Any = np.empty) -> np.ndarray:
    """Memory that starts on a cache line."""
    raw = make(count + WORKSPACE_ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw))  # quicker than numpy's own way
    start = -address % WORKSPACE_ALIGNMENT
    return raw[start : start + count]


class State:
    """One stream's state, from `Module.new_state`. Calls that share it take turns."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self._lock = signature, threading.Lock()
        self._buffer = aligned_bytes(int(signature.outputs[-1].shape[0]), np.zeros)

    def reset(self) -> None:
        """Back to the start of a stream."""
        with self._lock:
            self._buffer[:] = 0

    def copy(self) -> "State":
        """A state that goes on from the same point, as a beam search needs."""
        other = State(self._signature)
        with self._lock:
            other._buffer[:] = self._buffer
        return other


def buffer_of(state: State) -> np.ndarray:
    return state._buffer


def lock_of(state: State) -> threading.Lock:
    return state._lock


def is_for(state: object, signature: Signature) -> bool:
    return isinstance(state, State) and state._signature == signature


def _header(signature: Signature, buffer: np.ndarray) -> np.ndarray:
    return buffer[: signature.state_header_bytes].view(np.int64)


def stored_sizes(signature: Signature, buffer: np.ndarray) -> dict[str, int]:
    """The states' open extents, which are 0 before the first call."""
    return dict(zip(signature.state_extents, _header(signature, buffer)[1:].tolist(), strict=True))


def _view(part: StatePart, buffer: np.ndarray, sizes: Mapping[str, int]) -> np.ndarray:
    shape = [sizes[size] if isinstance(size, str) else size for size in part.input.shape]
    strides = [int(stride) * np.dtype(part.input.dtype).itemsize for stride in part.input.strides or ()]
    return np.ndarray(shape, part.input.dtype, buffer, part.offset, strides)


def holding(signature: Signature, values: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> np.ndarray:
    """A buffer with these values, by their inputs' names. They have been checked against the sizes."""
    buffer = buffer_of(State(signature))
    _header(signature, buffer)[:] = [1, *(sizes[name] for name in signature.state_extents)]
    for part in signature.states or ():
        _view(part, buffer, sizes)[...] = values[part.input.name]
    return buffer


def values_in(signature: Signature, buffer: np.ndarray) -> dict[str, np.ndarray]:
    """After a call, by their outputs' names."""
    sizes = stored_sizes(signature, buffer)
    return {part.output: _view(part, buffer, sizes) for part in signature.states or ()}
