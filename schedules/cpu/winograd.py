"""The input and output transforms of Winograd's 3x3 convolution, with channels in the lanes."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
from tvm import te, tirx

from opkiln.schedules.addressing import offset, unravel, with_variables
from opkiln.schedules.cpu.nests import Nest, Store, keep_in_registers, sequence, unroll_vectors
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import int32, load_at, splat, store
from opkiln.schedules.kernel import Family, PrimFunc, Schedule, Stmt, Tasks, Tensor
from opkiln.schedules.problems import Access, Expr, TileTransform, Workload, dtype_of, named
from opkiln.schedules.sizes import ceil_div
from opkiln.targets.machines import Cpu

# Where the polynomials are evaluated, besides at 0 and infinity, by the number of all points. Each stands for a pair of
# opposite sign, which share their sums. Their few digits keep the matrices for data exact. The last set was the most
# accurate of those tried, and is as accurate along a line as six points are over an image.
_POINTS = {4: (1,), 6: (1, 2), 8: (1, 2, 0.5), 10: (0.375, 0.75, 1.25, 2.5)}
POINT_COUNTS = tuple(_POINTS)

# A float tile is summed directly if the squares of its products exceed those of its least pixels by more than this.
# Up to here a pixel is off by about 1e-4 of its neighbours' usual size; noise has a ratio of 2^15.
LARGEST_ENERGY_RATIO = 2.0**24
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


def tile_starts(extent: int, size: int) -> list[int]:
    """The last tile moves back to end with the image."""
    return [min(start, extent - size) for start in range(0, extent, size)]


def watched_points(size: int) -> dict[float, list[tuple[int, int]]]:
    """Enough of a tile's products to show any of its pixels, by the most that an output multiplies them by."""
    gains, found = np.abs(basis(size, "float32").outputs).max(0), defaultdict(list)
    for i, j in itertools.product((0, 1, size, size + 1), repeat=2):  # opposite points see the same pixels
        found[float(gains[i] * gains[j])].append((i, j))
    return found


def filter_taps(size: int) -> list[tuple[int, int, int, float]]:
    """Each weight of a filter's row is `(transformed[first] + sign * transformed[second]) * factor`."""
    weights = basis(size, "float32").weights
    pairs = ((0, 0, 1), (1, 2, -1), (size + 1, size + 1, 1))
    return [(*pair, round(1 / weights[pair[0], tap]) / 2) for tap, pair in enumerate(pairs)]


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


def _channels(workload: Workload) -> int:
    problem = workload.problem_of(TileTransform)
    return workload.shape[3] // (problem.size + 2) ** 2 if problem.forward else workload.shape[3]


class TileTransforms(Family):
    name = "winograd"
    solves = TileTransform
    takes_open_sizes = True

    def default_knobs(self, workload: Workload, machine: Cpu) -> TransformKnobs:
        lanes = machine.vector_bytes // workload.problem_of(TileTransform).x.dtype.bytes
        return TransformKnobs(min(lanes, _channels(workload)))

    def tasks(self, workload: Workload, machine: Cpu, knobs: TransformKnobs) -> Tasks:
        problem = workload.problem_of(TileTransform)
        return Tasks(workload.shape[0] * ceil_div(problem.image[0], problem.size), in_row_order=True)

    def pack(self, workload: Workload, machine: Cpu, knobs: TransformKnobs, weights: np.ndarray) -> np.ndarray:
        """As a product with one panel would."""
        return np.pad(weights, ((0, 0), (0, 0), (0, -weights.shape[2] % machine.lanes)))

    def schedule(self, workload: Workload, machine: Cpu, knobs: TransformKnobs) -> PrimFunc:
        return _Builder(workload, machine, knobs).function()


class _Tile(NamedTuple):
    image: Expr
    down: Expr
    across: Expr


class _Builder:
    def __init__(self, workload: Workload, machine: Cpu, knobs: TransformKnobs) -> None:
        problem = workload.problem_of(TileTransform)
        self.repeats_rows = not problem.forward and problem.image[0] % problem.size != 0
        workload, sizes = with_variables(workload)
        self.problem = workload.problem_of(TileTransform)
        self.images, self.channels = workload.shape[0], _channels(workload)
        self.lanes, self.product_lanes = knobs.lanes, machine.lanes
        for_outliers = (DType.float32, DType.int32, DType.float32) if self.problem.source else ()
        self.nest = Nest(workload, (self.problem.x.dtype, *for_outliers), sizes)

    def function(self) -> PrimFunc:
        nest, (down, across) = self.nest, (ceil_div(extent, self.problem.size) for extent in self.problem.image)
        body = self._checked if self.problem.source else lambda tile: self._each_vector(partial(self._vector, tile))

        def row(task: Expr) -> Stmt:
            image, line = unravel(task, (self.images, down))
            return nest.loop("across", across, lambda step: body(_Tile(image, line, step)))

        return nest.function(nest.span("row", nest.begin, nest.end, row))

    def _each_vector(self, body: Callable[[Expr], Stmt]) -> Stmt:
        return self.nest.cover("channel", 0, self.channels, self.lanes, body)

    def _corner(self, tile: _Tile) -> tuple[Expr, Expr]:
        size, (height, width) = self.problem.size, self.problem.image
        return tirx.min(tile.down * size, height - size), tirx.min(tile.across * size, width - size)

    def _pixel(self, tile: _Tile, channel: Expr, access: Access, i: Expr, j: Expr, lane: Expr) -> Expr:
        # A last tile's rows may repeat another task's, with other rounding. They land on its own first row instead,
        # which is stored after them.
        size, (top, left) = self.problem.size, self._corner(tile)
        y = tirx.max(top + i, tile.down * size) if self.repeats_rows else top + i
        return offset((tile.image, y, left + j, channel + lane), access.strides)

    def _point(self, tile: _Tile, channel: Expr, access: Access, i: Expr, j: Expr, lane: Expr) -> Expr:
        return offset((*tile, (i * (self.problem.size + 2) + j) * self.channels + channel + lane), access.strides)

    def _vector(self, tile: _Tile, channel: Expr, margins: Any = None) -> Stmt:
        """Transform one vector of a tile's channels. `margins` is a buffer for their terms of the test for outliers."""
        problem, bases = self.problem, basis(self.problem.size, self.problem.x.dtype)
        matrix = bases.inputs if problem.forward else bases.outputs
        results, points = matrix.shape
        pixel, point = partial(self._pixel, tile, channel), partial(self._point, tile, channel)
        source, target = (pixel, point) if problem.forward else (point, pixel)

        def given(i: Expr, j: Expr, lane: Expr) -> Expr:
            return self.nest.operands[0](source(problem.x, i, j, lane))

        def result(i: Expr, j: Expr, lane: Expr) -> Expr:
            return transformed(matrix, j, lambda k: columns(k, i, lane), problem.forward)

        columns: Tensor = te.compute(
            (points, results, self.lanes),
            lambda j, i, lane: transformed(matrix, i, lambda k: given(k, j, lane), problem.forward),
            "columns",
        )
        shape, stages = (results, results, self.lanes), ["columns"]
        if margins is None:
            stores = [self.nest.store("out", shape, result, target)]
        else:
            pixels = te.compute(shape, result, "pixels")
            terms = te.compute((self.lanes,), lambda lane: _margin(problem.size, given, pixels, lane), "margin")
            stores = [Store(terms, lambda lane: lane, margins), self.nest.store("out", shape, pixels, target)]
            stages.append("pixels")

        def order(sch: Schedule) -> None:
            for stage in stages:
                unroll_vectors(sch, sch.get_loops(sch.get_sblock(stage)))

        return self.nest.tile(stores, order)

    def _checked(self, tile: _Tile) -> Stmt:
        return checked(self.nest, self.channels, self.lanes, partial(self._vector, tile), self._direct_tile(tile))

    def _direct_tile(self, tile: _Tile) -> Stmt:
        lanes = self.product_lanes  # so that no vector lies in two panels
        whole, rest = divmod(self.channels, lanes)
        parts = [self.nest.loop("vector", whole, lambda n: self._direct(tile, n * lanes, lanes))] if whole else []
        return sequence([*parts, self._direct(tile, whole * lanes, rest)] if rest else parts)

    def _direct(self, tile: _Tile, channel: Expr, lanes: int) -> Stmt:
        """The plain convolution. Its weights are recovered from the transformed ones, which saves storing them."""
        assert self.problem.source
        size, source, (top, left) = self.problem.size, self.problem.source, self._corner(tile)
        row, column = (te.reduce_axis((0, 3), name) for name in ("tap_row", "tap_column"))
        depth = te.reduce_axis((0, source.channels), "depth")
        nest, padded = self.nest, self.channels + -self.channels % self.product_lanes
        _, weights, panel_width, image = nest.operands

        def recovered(tap: Expr, value: Callable[[Expr], Expr]) -> Expr:
            firsts, seconds, signs, factors = zip(*filter_taps(size), strict=True)
            first, second = (value(_chosen(tap, points, "int32")) for points in (firsts, seconds))
            return (first + second * _chosen(tap, signs, "float32")) * _chosen(tap, factors, "float32")

        def in_panel(start: Expr, width: Expr) -> Stmt:
            def packed(i: Expr, j: Expr, lane: Expr) -> Expr:
                panel = ((i * (size + 2) + j) * padded + start) * source.channels
                return weights(panel + depth * width + (channel - start) + lane)

            def total(i: Expr, j: Expr, lane: Expr) -> Expr:
                x = image(offset((tile.image, top + i + row, left + j + column, depth), source.x.strides))
                weight = recovered(row, lambda a: recovered(column, lambda b: packed(a, b, lane)))
                return te.sum(x * weight, axis=[row, column, depth])

            sums = te.compute((size, size, lanes), total, "sums")
            stores = [nest.store("direct", (size, size, lanes), sums, partial(self._pixel, tile, channel))]
            return nest.tile(stores, lambda sch: keep_in_registers(sch, sums, lanes))

        declaration, widths = nest.view(panel_width, "int32")
        widest = load_at(widths, 0)
        found = nest.let(
            "panel",
            channel - tirx.truncmod(int32(channel), widest),
            lambda start: nest.let("width", tirx.min(widest, padded - start), partial(in_panel, start)),
        )
        return sequence([declaration, found])


def _chosen(index: Expr, numbers: Sequence[float], dtype: str) -> Expr:
    values = [tirx.const(number, dtype) for number in numbers]
    return reduce(lambda rest, i: tirx.Select(index == i, values[i], rest), range(1, len(values)), values[0])


def _margin(size: int, products: Callable[..., Expr], pixels: Tensor, lane: Expr) -> Expr:
    """How far one channel's products stay below what its least pixel allows. In one channel that pixel is often near
    zero by chance, but a pixel whose window excludes an outlier is small in them all.
    """
    rows = (reduce(tirx.Min, (tirx.abs(pixels(i, j, lane)) for j in range(size))) for i in range(size))
    margin = named(reduce(tirx.Min, rows), squares) * tirx.const(LARGEST_ENERGY_RATIO, "float32")
    for gain, points in watched_points(size).items():
        margin = squares(*(products(i, j, lane) for i, j in points)) * tirx.const(-(gain**2), "float32") + margin
    return margin
