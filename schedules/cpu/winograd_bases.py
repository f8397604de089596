"""What Winograd's method has alike over images and along signals: its matrices, and the check for outliers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
from tvm import tirx

from opkiln.schedules.cpu.nests import Nest
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.intrinsics import load_at, sequence, splat, store
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr

# Where the polynomials are evaluated, besides at 0 and infinity, by the number of all points. Each stands for a pair of
# opposite sign, which share their sums. Their few digits keep the matrices for data exact. The last set was the most
# accurate of those tried, and is as accurate along a line as six points are over an image.
_POINTS = {4: (1,), 6: (1, 2), 8: (1, 2, 0.5), 10: (0.375, 0.75, 1.25, 2.5)}
POINT_COUNTS = tuple(_POINTS)

_FLOOR = 2.0**-100  # sums of squares start from it, since Intel's cores are very slow to make a subnormal number


@dataclass(frozen=True)
class Basis:
    """A row of outputs is `outputs @ ((weights @ filter) * (inputs @ data))`."""

    inputs: np.ndarray
    weights: np.ndarray
    outputs: np.ndarray
    gain: int = 1  # how many times too large that row is


@cache
def basis(size: int, dtype: str, taps: int = 3) -> Basis:
    """By Lagrange interpolation, with its denominators moved into the weights. For integers, all is scaled whole."""
    points = np.array([0, *(sign * point for point in _POINTS[size + taps - 1] for sign in (1, -1))], np.float64)
    others = [np.delete(points, i) for i in range(len(points))]
    inputs = [*(np.append(np.poly(roots)[::-1], 0) for roots in others), np.poly(points)[::-1]]
    denominators = np.array([np.prod(point - roots) for point, roots in zip(points, others, strict=True)])
    weights = np.vstack([np.vander(points, taps, increasing=True) / denominators[:, None], np.eye(taps)[-1]])
    outputs = np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]]).T
    if DType(dtype).is_float:
        return Basis(np.array(inputs), weights, outputs)
    # The point at infinity has no denominator. It takes its gain later, which keeps the weights within 16 bits.
    gain = int(np.lcm.reduce(denominators.astype(int)))
    early = np.append(np.full(len(points), gain), 1)
    return Basis(np.array(inputs), np.rint(weights * early[:, None]), outputs * (gain // early), gain)


def _times(value: Expr, factor: float) -> Expr:
    return value * tirx.const(float(factor) if DType.of(value).is_float else int(factor), dtype_of(value))


def _weighted_sum(terms: Sequence[tuple[float, Expr]]) -> Expr:
    def add(total: Expr, term: tuple[float, Expr]) -> Expr:
        factor, value = term
        return total + value if factor == 1 else total - value if factor == -1 else _times(value, factor) + total

    (factor, value), *rest = sorted(terms, key=lambda term: term[0] != 1)
    return reduce(add, rest, value if factor == 1 else _times(value, factor))


def _combination(matrix: np.ndarray, row: int, value: Callable[[int], Expr], forward: bool) -> Expr:
    """One row of a transform, written so that LLVM finds the sums that it shares with other rows."""
    factors = matrix[row]
    if not forward:  # opposite points meet as a sum or a difference
        pairs = [
            (factors[i], _weighted_sum([(1, value(i)), (factors[i + 1] / factors[i], value(i + 1))]))
            for i in range(1, len(factors) - 1, 2)
        ]
        return _weighted_sum([*pairs, *((factors[i], value(i)) for i in (0, len(factors) - 1) if factors[i])])
    halves = [[(factors[i], value(i)) for i in range(parity, len(factors), 2) if factors[i]] for parity in (0, 1)]
    # Opposite points have the same even and odd parts, but for a sign.
    return _weighted_sum([(h[-1][0], _weighted_sum([(f / h[-1][0], v) for f, v in h])) for h in halves if h])


def _by_row(index: Expr, count: int, value: Callable[[int], Expr]) -> Expr:
    """A choice that vanishes when the loop over `index` is unrolled."""
    return reduce(lambda rest, row: tirx.if_then_else(index == row, value(row), rest), range(1, count), value(0))


def transformed(matrix: np.ndarray, row: Expr, value: Callable[[int], Expr], forward: bool) -> Expr:
    """The matrix times the values, for a loop over `row` that is unrolled."""
    return _by_row(row, len(matrix), lambda each: _combination(matrix, each, value, forward))


def squares(*values: Expr) -> Expr:
    return reduce(lambda total, x: x * x + total, values, tirx.const(_FLOOR, "float32"))


def checked(nest: Nest, channels: int, lanes: int, vector: Callable[[Expr, Any], Stmt], direct: Stmt) -> Stmt:
    """Transform a tile, and then sum it directly if its channels' margins are not positive in all.

    `vector(first channel, buffer)` transforms one vector of channels, and leaves their margins in the buffer.
    """
    total, terms = (tirx.decl_buffer((lanes,), "float32", name, scope="local") for name in ("total", "terms"))

    def add(buffer: Any, start: int, count: int) -> Stmt:
        return store(load_at(total, 0, count), load_at(total, 0, count) + load_at(buffer, start, count))

    left = lanes
    statements = [
        *map(tirx.AllocBuffer, (total, terms)),
        store(load_at(total, 0, left), splat(0, "float32", left)),
        nest.cover("channel", 0, channels, lanes, lambda at: sequence([vector(at, terms), add(terms, 0, lanes)])),
    ]
    while half := left // 2:
        left -= half
        statements.append(add(total, left, half))
    spoiled = tirx.Not(load_at(total, 0) > 0)  # also by a NaN
    return sequence([*statements, tirx.IfThenElse(spoiled, direct, None)])


@dataclass(frozen=True)
class TransformKnobs:
    lanes: int
