"""The input and output transforms of Winograd's 3x3 convolution, with channels in the lanes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
from tvm import te, tirx

from opkiln.schedules.addressing import ceil_div, offset, unravel
from opkiln.schedules.kernel import Family, PrimFunc, Tasks
from opkiln.schedules.nests import Finish, Nest, Schedule, Stmt, Store, Tensor, unroll_vectors, widest_run
from opkiln.schedules.problems import Access, Expr, TileTransform, Workload, dtype_of
from opkiln.targets.machines import Cpu

# Where the polynomials are evaluated, besides at infinity. Pairs of opposite sign share their sums, and powers of two
# keep the transforms of data exact.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}


@dataclass(frozen=True)
class Basis:
    """A row of outputs is `outputs @ ((weights @ filter) * (inputs @ data))`."""

    inputs: np.ndarray
    weights: np.ndarray
    outputs: np.ndarray
    gain: int = 1  # how many times too large that row is


@cache
def basis(size: int, dtype: str) -> Basis:
    """By Lagrange interpolation, with its denominators moved into the weights. For integers, all is scaled whole."""
    points = np.array(_POINTS[size], np.float64)
    others = [np.delete(points, i) for i in range(len(points))]
    inputs = [*(np.append(np.poly(roots)[::-1], 0) for roots in others), np.poly(points)[::-1]]
    denominators = np.array([np.prod(point - roots) for point, roots in zip(points, others, strict=True)])
    weights = np.vstack([np.vander(points, 3, increasing=True) / denominators[:, None], np.eye(3)[-1]])
    outputs = np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]]).T
    if dtype == "float32":
        return Basis(np.array(inputs), weights, outputs)
    # The point at infinity has no denominator. It takes its gain later, which keeps the weights within 16 bits.
    gain = int(np.lcm.reduce(denominators.astype(int)))
    early = np.append(np.full(len(points), gain), 1)
    return Basis(np.array(inputs), np.rint(weights * early[:, None]), outputs * (gain // early), gain)


def tile_starts(extent: int, size: int) -> list[int]:
    """The last tile moves back to end with the image."""
    return [min(start, extent - size) for start in range(0, extent, size)]


def _times(value: Expr, factor: float) -> Expr:
    return value * tirx.const(int(factor), "int32").astype(dtype_of(value))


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


@dataclass(frozen=True)
class TransformKnobs:
    lanes: int


def _channels(workload: Workload) -> int:
    problem = workload.problem_of(TileTransform)
    return workload.shape[3] // (problem.size + 2) ** 2 if problem.forward else workload.shape[3]


class TileTransforms(Family):
    name = "winograd"

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        return None if isinstance(workload.problem, TileTransform) else "it is no Winograd transform"

    def default_knobs(self, workload: Workload, machine: Cpu) -> TransformKnobs:
        return TransformKnobs(
            min(widest_run([workload.problem_of(TileTransform).x.dtype], machine.vector_bytes), _channels(workload))
        )

    def tasks(self, workload: Workload, machine: Cpu, knobs: TransformKnobs) -> Tasks:
        problem = workload.problem_of(TileTransform)
        return Tasks(workload.shape[0] * ceil_div(problem.image[0], problem.size), in_row_order=True)

    def schedule(self, workload: Workload, machine: Cpu, knobs: TransformKnobs) -> PrimFunc:
        nest, problem, channels = Nest(), workload.problem_of(TileTransform), _channels(workload)
        x, finish = nest.operand(problem.x.dtype, "x"), Finish(nest, workload.epilogue)
        size, (height, width) = problem.size, problem.image
        matrix = basis(size, problem.x.dtype).inputs if problem.forward else basis(size, problem.x.dtype).outputs
        results, points = matrix.shape

        def tile(image: Expr, down: Expr, across: Expr, channel: Expr) -> Stmt:
            top, left = tirx.min(down * size, height - size), tirx.min(across * size, width - size)

            def pixel(access: Access, i: Expr, j: Expr, lane: Expr) -> Expr:
                # A last tile's rows may repeat another task's, with other rounding. They land on its own first row
                # instead, which is stored after them.
                y = top + i if problem.forward or height % size == 0 else tirx.max(top + i, down * size)
                return offset((image, y, left + j, channel + lane), access.strides)

            def point(access: Access, i: Expr, j: Expr, lane: Expr) -> Expr:
                return offset((image, down, across, (i * points + j) * channels + channel + lane), access.strides)

            source, target = (pixel, point) if problem.forward else (point, pixel)

            def transformed(row: Expr, value: Callable[[int], Expr]) -> Expr:
                return _by_row(row, results, lambda r: _combination(matrix, r, value, problem.forward))

            columns: Tensor = te.compute(
                (points, results, knobs.lanes),
                lambda j, i, lane: transformed(i, lambda k: x(source(problem.x, k, j, lane))),
                "columns",
            )
            store: Store = finish.store(
                "out",
                (results, results, knobs.lanes),
                lambda i, j, lane: transformed(j, lambda k: columns(k, i, lane)),
                target,
            )

            def order(sch: Schedule) -> None:
                unroll_vectors(sch, sch.get_loops(sch.get_sblock("columns")))

            return nest.tile([store], order)

        def row(task: Expr) -> Stmt:
            image, down = unravel(task, (workload.shape[0], ceil_div(height, size)))
            return nest.loop(
                "across",
                ceil_div(width, size),
                lambda across: nest.cover("channel", 0, channels, knobs.lanes, lambda c: tile(image, down, across, c)),
            )

        return nest.function(nest.span("row", nest.begin, nest.end, row))
