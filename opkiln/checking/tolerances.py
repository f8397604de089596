"""Judging outputs: by the tightest tolerance that they meet, and by whether meeting it proves anything."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opkiln.checking.differences import Allowance, Finding, distances, largest_distance, mismatch, sizes_of


@dataclass(frozen=True)
class Tolerance:
    """Every value may be off by `each`. A few may be off by `worst` more, if the excess stays within `rms` overall."""

    each: Allowance = 0.0
    worst: float = 0.0
    rms: float = 0.0

    @property
    def limit(self) -> Allowance:
        return self.each + self.worst

    def excess(self, actual: np.ndarray, expected: np.ndarray) -> float:
        return root_mean_square(np.maximum(distances(actual, expected) - self.each, 0))

    def fault(self, actual: np.ndarray, expected: np.ndarray) -> str | None:
        fault = mismatch(actual, expected, self.limit)
        if self.rms and actual.shape == expected.shape and (excess := self.excess(actual, expected)) > self.rms:
            overall = f"is off by {excess:.3g} rms, where {self.rms:.3g} is allowed"
            return f"{overall}, and {fault}" if fault else overall
        return fault


@dataclass(frozen=True)
class UserTolerance:
    """The user's own tolerance, in the units in which an output is stored."""

    atol: float
    rtol: float

    def around(self, expected: np.ndarray) -> Tolerance:
        return Tolerance(self.atol + self.rtol * sizes_of(expected))


@dataclass(frozen=True)
class Comparison:
    name: str
    actual: np.ndarray
    expected: np.ndarray
    zero: Allowance  # what stands for 0 in this output
    tolerance: Tolerance
    fault: str | None

    @property
    def difference(self) -> float:
        return largest_distance(self.actual, self.expected)

    @property
    def doubt(self) -> str | None:
        """A plainly wrong result that would have passed too."""
        if self.difference:
            # One large value that gives a decoy away says little about the rest.
            overall = replace(self.tolerance, worst=np.inf) if self.tolerance.rms else self.tolerance
            for name, decoy in self._decoys():
                if not overall.fault(decoy, self.expected.astype(np.float64)):
                    return name
        return None

    def _decoys(self) -> Iterator[tuple[str, np.ndarray]]:
        real = self.expected.astype(np.float64) - self.zero
        finite = np.isfinite(real)
        yield "zeros", np.where(finite, 0, real) + self.zero
        yield "values of half the size", real / 2 + self.zero
        if self.tolerance.rms and np.unique(real[finite]).size > 1:
            yield "a constant", np.where(finite, real[finite].mean(), real) + self.zero

    def __str__(self) -> str:
        apart, tolerance = distances(self.actual, self.expected), self.tolerance
        limits = np.broadcast_to(tolerance.limit, apart.shape)
        limit = limits.flat[apart.argmax()] if apart.any() else limits.max(initial=0)
        text = f"differs by {self.difference:.3g}" if apart.any() else "is identical"
        text += f" ({limit:.3g} allowed)"
        if tolerance.rms:
            text += f" and by {tolerance.excess(self.actual, self.expected):.3g} rms ({tolerance.rms:.3g} allowed)"
        return text


def root_mean_square(values: np.ndarray) -> float:
    return float(np.hypot.reduce(values, axis=None, initial=0) / np.sqrt(max(values.size, 1)))


def is_blank(values: np.ndarray, zero: Allowance) -> bool:
    """Whether a library that computes nothing could have given them."""
    return not np.any(np.isfinite(values) & (values != zero))


def compare(
    name: str, actual: np.ndarray, expected: np.ndarray, zero: Allowance, tolerances: Iterable[Tolerance]
) -> Comparison:
    """`tolerances` grow, and each is asked for only if the one before it is not met."""
    for tolerance in tolerances:
        if not (fault := tolerance.fault(actual, expected)):
            break
    return Comparison(name, actual, expected, zero, tolerance, fault)


def first_fault(comparisons: Iterable[Comparison]) -> str | None:
    return next((f"output {each.name!r} {each.fault}" for each in comparisons if each.fault), None)


def closeness(comparisons: Sequence[Comparison]) -> str:
    """Of many comparisons that passed."""
    furthest = max(comparisons, key=lambda each: each.difference)
    return f"the furthest {furthest}" if furthest.difference else "identical"


def conclusion(check: str, comparisons: Sequence[Comparison], detail: str = "") -> Finding:
    if fault := first_fault(comparisons):
        return Finding("FAIL", check, fault)
    for each in comparisons:
        if doubt := each.doubt:
            return Finding("WEAK", check, f"{each.name!r} {each}, but {doubt} would pass too")
    detail = detail or "; ".join(f"{each.name!r} {each}" for each in comparisons)
    return Finding("ok", check, detail, max((each.difference for each in comparisons), default=0))
