"""Convolutions and matrix products as implicit GEMM: tiles in shared memory, and a tile of sums in each thread.

The depth is one flat axis, padded with zeros to whole steps. int8 is multiplied four at a time, by dp4a.
"""

import math
from collections.abc import Iterator

import numpy as np
from tvm import tirx

from opkiln.schedules.addressing import flat_offset, unravel
from opkiln.schedules.combining import reducer
from opkiln.schedules.cuda.family import GpuFamily
from opkiln.schedules.cuda.operands import (
    Index,
    WorkloadGrid,
    below,
    masked,
)
from opkiln.schedules.cuda.product_tiles import COLUMNS, WORDS, ProductSize, TileKnobs, ranked_tiles
from opkiln.schedules.dtypes import DType
from opkiln.schedules.kernel import Tasks
from opkiln.schedules.problems import Expr, Product, Reader, Workload
from opkiln.schedules.sizes import ceil_div
from opkiln.targets.machines import Gpu

_CANDIDATES = 24


def _word(problem: Product) -> int:
    """Elements that one instruction multiplies."""
    return 4 if problem.x.dtype == problem.w_dtype == DType.int8 else 1


def _x_width(workload: Workload) -> int:
    """A vector of x is aligned, and lies within one contiguous run of the depth and within one chunk."""
    problem = workload.problem_of(Product)
    *others, last = zip((*workload.shape[:-1], *problem.depth), problem.x.strides, strict=True)
    strides = (stride for extent, stride in others if extent > 1)
    return math.gcd(WORDS * _word(problem), last[0], *strides) if last[1] == 1 else 1


def _sizes(workload: Workload) -> ProductSize:
    problem, (groups, *rows, columns) = workload.problem_of(Product), workload.shape
    words = ceil_div(math.prod(problem.depth), _word(problem))
    loads_per_chunk = WORDS * _word(problem) // _x_width(workload)
    return ProductSize(groups, math.prod(rows), columns, words, loads_per_chunk, problem.w is None)


class SharedTiles(GpuFamily):
    name = "cuda-shared-tiles"
    solves = Product

    def default_knobs(self, workload: Workload, machine: Gpu) -> TileKnobs:
        return ranked_tiles(_sizes(workload))[0]

    def candidate_knobs(self, workload: Workload, machine: Gpu) -> Iterator[TileKnobs]:
        yield from ranked_tiles(_sizes(workload))[:_CANDIDATES]

    def tasks(self, workload: Workload, machine: Gpu, knobs: TileKnobs) -> Tasks:
        return Tasks(_sizes(workload).blocks(knobs))

    def pack(self, workload: Workload, machine: Gpu, knobs: TileKnobs, weights: np.ndarray) -> np.ndarray:
        """As [group, tile of columns, word of the depth, column, element of the word]: a step reads one run."""
        problem, sizes = workload.problem_of(Product), _sizes(workload)
        word, tiles = _word(problem), ceil_div(sizes.columns, knobs.width)
        matrices = weights.reshape(sizes.groups, -1, sizes.columns)
        padded = np.zeros((sizes.groups, sizes.steps(knobs) * knobs.words * word, tiles * knobs.width), problem.w_dtype)
        padded[:, : matrices.shape[1], : sizes.columns] = matrices
        return np.ascontiguousarray(padded.reshape(sizes.groups, -1, word, tiles, knobs.width).transpose(0, 3, 1, 4, 2))

    def add_stages(self, grid: WorkloadGrid, workload: Workload, knobs: TileKnobs) -> None:
        _ProductBlock(grid, workload, knobs).add_stages()


class _ProductBlock:
    """The work of one thread block. A thread's rows are `row_threads` apart, and its columns are neighbours."""

    def __init__(self, grid: WorkloadGrid, workload: Workload, knobs: TileKnobs) -> None:
        self.grid, self.workload, self.knobs = grid, workload, knobs
        self.problem, self.sizes = workload.problem_of(Product), _sizes(workload)
        self.word, self.steps = _word(self.problem), self.sizes.steps(knobs)
        self.tiles = (ceil_div(self.sizes.rows, knobs.height), ceil_div(self.sizes.columns, knobs.width))
        self.group, self.row_tile, self.column_tile = unravel(self.grid.block, (self.sizes.groups, *self.tiles))

    def add_stages(self) -> None:
        """The sums pass through shared memory, where the slices are added and the results dealt out for coalescing."""
        grid, knobs, (_, *rows, columns) = self.grid, self.knobs, self.workload.shape
        lanes = math.gcd(knobs.lanes, COLUMNS, columns, max(knobs.height * knobs.width // knobs.threads, 1))
        items = ceil_div(knobs.height * knobs.width // lanes, knobs.threads)
        number = grid.spread(knobs.height * knobs.width // lanes, items)

        def within_tile(item: Expr) -> list[Expr]:
            return unravel(number(item)[0] * lanes, (knobs.height, knobs.width))

        def place(item: Expr) -> tuple[Index, Expr]:
            row, column = within_tile(item)
            row, column = self.row_tile * knobs.height + row, self.column_tile * knobs.width + column
            inside = tirx.all(number(item)[1], row < self.sizes.rows, column < columns)
            index = unravel(tirx.min(row, self.sizes.rows - 1), rows)
            return [self.group, *index, tirx.min(column, columns - lanes)], inside

        def term(item: Expr, lane: Expr, part: Expr) -> Expr:
            row, column = within_tile(item)
            thread = (part * knobs.row_threads + row % knobs.row_threads) * knobs.column_threads + column // COLUMNS
            return parts(row // knobs.row_threads, thread, column % COLUMNS + lane)

        finish = grid.epilogue(items, lanes, place)
        parts = grid.exchange("parts", (knobs.rows, COLUMNS), self._sums(), COLUMNS)
        finish(grid.reduce("totals", (items, lanes), (knobs.slices,), term, reducer("sum")))

    def _sums(self) -> Reader:
        grid, knobs, word = self.grid, self.knobs, self.word
        chunk_size = WORDS * word
        part, row, column = unravel(grid.thread, (knobs.slices, knobs.row_threads, knobs.column_threads))
        with grid.loop("step", self.steps) as step:
            x, x_width = self._rows(step)
            w, w_width = self._weights(step)
            if self.sizes.stages_x(knobs):
                # An odd number of chunks for each row puts neighbouring rows in different banks.
                x = grid.tile("x_tile", (knobs.height, knobs.words * word), x, x_width, (2 * chunk_size, chunk_size))
                x_width = chunk_size
            if self.sizes.stages_w(knobs):
                w = grid.tile("w_tile", (knobs.words, knobs.width * word), w, w_width)
                w_width = COLUMNS * word
            with grid.loop("chunk", knobs.chunks, unrolled=True) as chunk:
                first = (chunk * knobs.slices + part) * WORDS
                a = grid.registers(
                    "a",
                    (knobs.rows, chunk_size),
                    lambda r, k: x(r * knobs.row_threads + row, first * word + k),
                    x_width,
                )
                b = grid.registers(
                    "b", (WORDS, COLUMNS * word), lambda k, n: w(first + k, column * COLUMNS * word + n), w_width
                )

                def term(r: Expr, n: Expr, k: Expr, within: Expr = 0) -> Expr:
                    factors = a(r, k * word + within), b(k, n * word + within)
                    return self.problem.term([lambda *_, value=value: value for value in factors], (0, r, n), ())

                inner = (WORDS, word) if word > 1 else (WORDS,)
                return grid.reduce("sums", (knobs.rows, COLUMNS), inner, term, reducer("sum"), dot4=word > 1)

    def _in_depth(self, k: Expr) -> Expr:
        return below(k, math.prod(self.problem.depth), self.steps * self.knobs.words * self.word)

    def _rows(self, step: Expr) -> tuple[Reader, int]:
        """x by (row of the tile, element of the step), and how many elements one read moves."""
        strides, depth, rows = self.problem.x.strides, self.problem.depth, self.workload.shape[1:-1]
        x, width = self.grid.sources[0].pointer, min(_x_width(self.workload), self.knobs.lanes)
        self.grid.rely_on(x, width)

        def read(row: Expr, element: Expr) -> Expr:
            row = tirx.min(self.row_tile * self.knobs.height + row, self.sizes.rows - 1)
            k = step * self.knobs.words * self.word + element
            start = self.group * strides[0] + flat_offset(row, rows, strides[1 : 1 + len(rows)])
            return masked(self._in_depth(k), x(start + flat_offset(k, depth, strides[1 + len(rows) :])))

        return read, width

    def _weights(self, step: Expr) -> tuple[Reader, int]:
        """w by (word of the step, column of the tile and element of the word), and how many elements one read moves."""
        knobs, word, w = self.knobs, self.word, self.grid.sources[1]
        if self.sizes.packed:
            first = ((self.group * self.tiles[1] + self.column_tile) * self.steps + step) * knobs.words
            self.grid.rely_on(w.pointer, COLUMNS * word)
            return lambda k, n: w.pointer((first + k) * (knobs.width * word) + n), COLUMNS * word
        width = w.width(math.gcd(knobs.lanes, COLUMNS, self.sizes.columns)) if word == 1 else 1
        self.grid.rely_on(w.pointer, width)

        def read(k: Expr, n: Expr) -> Expr:
            k, n = (step * knobs.words + k) * word + n % word, self.column_tile * knobs.width + n // word
            inside = tirx.all(self._in_depth(k), n < self.sizes.columns)
            return masked(inside, w(self.group, *unravel(k, self.problem.depth), n))

        return read, width
