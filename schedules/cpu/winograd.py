"""The input and output transforms of Winograd's 3x3 convolution, with channels in the lanes."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from tvm import te, tirx

from opkiln.schedules.addressing import offset, unravel, with_variables
from opkiln.schedules.cpu.nests import Nest, Store, in_vectors, keep_in_registers
from opkiln.schedules.cpu.winograd_bases import (
    TransformKnobs,
    basis,
    checked,
    squares,
    transformed,
)
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import named
from opkiln.schedules.intrinsics import int32, load_at, sequence
from opkiln.schedules.kernel import Family, PrimFunc, Stmt, Tasks, Tensor
from opkiln.schedules.problems import Access, Expr, TileTransform, Workload
from opkiln.schedules.sizes import ceil_div, rounded_up
from opkiln.targets.machines import Cpu

# A float tile is summed directly if the squares of its products exceed those of its least pixels by more than this.
# Up to here a pixel is off by about 1e-4 of its neighbours' usual size; noise has a ratio of 2^15.
LARGEST_ENERGY_RATIO = 2.0**24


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
        shape, stages = (results, results, self.lanes), [columns]
        if margins is None:
            stores = [self.nest.store("out", shape, result, target)]
        else:
            pixels = te.compute(shape, result, "pixels")
            terms = te.compute((self.lanes,), lambda lane: _margin(problem.size, given, pixels, lane), "margin")
            stores = [Store(terms, lambda lane: lane, margins), self.nest.store("out", shape, pixels, target)]
            stages.append(pixels)
        return self.nest.tile(stores, in_vectors(*stages))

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
        nest, padded = self.nest, rounded_up(self.channels, self.product_lanes)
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
