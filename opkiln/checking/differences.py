"""Comparing two tensors, and the findings that come of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opkiln.codegen.emit.text import shape_text
from opkiln.schedules.dtypes import DType

Arrays = Mapping[str, np.ndarray]
Allowance = np.ndarray | float  # how far each element may be off

_MASK_SIZE, _MASK_GAP = 1e3, 100  # values this large, and this many times above all others, are a mask's


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "FAIL", "WEAK", "skip"]  # WEAK: it passed, as a plainly wrong result would have
    check: str
    detail: str
    difference: float = 0.0  # the largest, in a check that passed

    def __str__(self) -> str:
        return f"{self.verdict:5} {self.check}: {self.detail}"


def distances(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """NaN equals NaN, and is infinitely far from any number."""
    with np.errstate(all="ignore"):
        apart = np.abs(actual.astype(np.float64) - expected)
    # Large int64 values that differ can be one float64.
    is_float = DType.of_array(expected).is_float
    apart = np.nan_to_num(apart, nan=np.inf, posinf=np.inf) if is_float else np.maximum(apart, 1)
    return np.where((actual == expected) | (np.isnan(actual) & np.isnan(expected)), 0, apart)


def largest_distance(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(distances(actual, expected).max(initial=0))


def sizes_of(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.abs(values.astype(np.float64)), posinf=0)


def masked(values: np.ndarray) -> np.ndarray:
    """Where an attention mask such as -1e9 lies. It was no term of its neighbours, and must excuse no error in them."""
    sizes = sizes_of(values)
    large = sizes >= _MASK_SIZE
    return large & (0 < sizes[~large].max(initial=0) < sizes[large].min(initial=np.inf) / _MASK_GAP)


def magnitudes(values: np.ndarray) -> np.ndarray:
    """Each element's size plus the mean size, since a sum that cancels keeps the rounding errors of its terms."""
    sizes = sizes_of(values)
    terms = sizes[~masked(values)]
    return sizes + (terms / terms.size).sum()


def mismatch(actual: np.ndarray, expected: np.ndarray, allowed: Allowance = 0.0) -> str | None:
    """What is wrong with `actual`, if anything."""
    if (actual.shape, actual.dtype.name) != (expected.shape, expected.dtype.name):
        return f"is {actual.dtype}{shape_text(actual.shape)}, not {expected.dtype}{shape_text(expected.shape)}"
    apart = distances(actual, expected)
    wrong = apart > allowed
    if not wrong.any():
        return None
    worst = tuple(map(int, np.unravel_index(np.where(wrong, apart, 0).argmax(), apart.shape)))
    limit = np.broadcast_to(allowed, apart.shape)[worst]
    return (
        f"has {wrong.sum()} of {wrong.size} values off; the worst, at {shape_text(worst)}, "
        f"is {actual[worst]!s} for {expected[worst]!s}, where {f'{limit:.3g}' if limit else 'no difference'} is allowed"
    )
