"""Convolutions and matrix products as implicit GEMM: tiles in shared memory, and a tile of sums in each thread.

The depth is one flat axis, padded with zeros to whole steps. int8 is multiplied four at a time, by dp4a.
"""

import math

import numpy as np
from tvm import tirx

from opkiln.schedules.addressing import unravel
from opkiln.schedules.combining import reducer
from opkiln.schedules.cuda.operands import WorkloadGrid, below, masked
from opkiln.schedules.cuda.product_tiles import COLUMNS, WORDS, TileKnobs, WordCounts
from opkiln.schedules.cuda.tiled_products import ProductSize, ResultTile, TiledProduct, result_lanes, x_lanes
from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import Expr, Product, Reader, Workload
from opkiln.schedules.sizes import ceil_div, rounded_up, typical
from opkiln.targets.machines import Gpu

_PACKED_COLUMNS = 8  # a row of packed weights is whole sectors of 32 bytes


def word_of(problem: Product) -> int:
    """Elements that one instruction multiplies."""
    return 4 if problem.x.dtype == problem.w_dtype == DType.int8 else 1


def _x_width(workload: Workload, lanes: int) -> int:
    """A vector of x also lies within one chunk."""
    return x_lanes(workload, min(lanes, WORDS * word_of(workload.problem_of(Product))))


def _packed_row(columns: int) -> int:
    return rounded_up(columns, _PACKED_COLUMNS)


class SharedTiles(TiledProduct):
    name = "cuda-shared-tiles"

    def counts(self, workload: Workload, size: ProductSize) -> WordCounts:
        word = word_of(problem := workload.problem_of(Product))
        words = max(ceil_div(typical(math.prod(problem.depth)), word), 1)
        return WordCounts(**vars(size), words=words, loads_per_chunk=WORDS * word // _x_width(workload, size.lanes))

    def pack(self, workload: Workload, machine: Gpu, knobs: TileKnobs, weights: np.ndarray) -> np.ndarray:
        """As [group, word of the depth, column, element of the word]."""
        word, columns = word_of(workload.problem_of(Product)), workload.shape[-1]
        matrices = np.asarray(weights).reshape(len(weights), -1, columns)
        padded = np.pad(matrices, ((0, 0), (0, -matrices.shape[1] % word), (0, _packed_row(columns) - columns)))
        return np.ascontiguousarray(padded.reshape(len(weights), -1, word, padded.shape[2]).swapaxes(2, 3))

    def add_stages(self, grid: WorkloadGrid, workload: Workload, knobs: TileKnobs) -> None:
        ProductBlock(grid, workload, knobs).add_stages()


class ProductBlock:
    """The work of one thread block. A thread's rows are `row_threads` apart, and its columns are neighbours."""

    def __init__(self, grid: WorkloadGrid, workload: Workload, knobs: TileKnobs) -> None:
        self.grid, self.workload, self.knobs = grid, workload, knobs
        self.tile = ResultTile(grid, knobs.height, knobs.width)
        self.problem, self.word = self.tile.problem, word_of(self.tile.problem)
        self.words = ceil_div(self.tile.depth, self.word)
        self.steps = ceil_div(self.words, knobs.words)

    def add_stages(self) -> None:
        """The sums pass through shared memory, where the slices are added and the results dealt out for coalescing."""
        grid, knobs = self.grid, self.knobs
        lanes = math.gcd(result_lanes(self.workload, knobs.lanes), max(knobs.height * knobs.width // knobs.threads, 1))
        items = ceil_div(knobs.height * knobs.width // lanes, knobs.threads)
        number = grid.spread(knobs.height * knobs.width // lanes, items)

        def term(item: Expr, lane: Expr, part: Expr) -> Expr:
            row, column = self.tile.within(number(item)[0], lanes)
            thread = (part * knobs.row_threads + row % knobs.row_threads) * knobs.column_threads + column // COLUMNS
            return parts(row // knobs.row_threads, thread, column % COLUMNS + lane)

        finish = grid.epilogue(items, lanes, lambda item: self.tile.place_of(*number(item), lanes))
        parts = grid.exchange("parts", (knobs.rows, COLUMNS), self.sums(), COLUMNS)
        finish(grid.reduce("totals", (items, lanes), (knobs.slices,), term, reducer("sum")))

    def sums(self) -> Reader:
        grid, knobs, word = self.grid, self.knobs, self.word
        chunk_size = WORDS * word
        part, row, column = unravel(grid.thread, (knobs.slices, knobs.row_threads, knobs.column_threads))
        with grid.loop("step", self.steps) as step:
            x, x_width = self.x_of_step(step)
            w, w_width = self._weights(step)
            if knobs.stages_w(packed=self.problem.w is None):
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
        return below(k, self.tile.depth, self.steps * self.knobs.words * self.word)

    def x_of_step(self, step: Expr) -> tuple[Reader, int]:
        """x by (row of the tile, element of the step), and how many elements one read moves."""
        x, width = self.grid.sources[0].pointer, _x_width(self.workload, self.knobs.lanes)
        self.grid.rely_on(x, width)

        def read(row: Expr, element: Expr) -> Expr:
            k = step * self.knobs.words * self.word + element
            return masked(self._in_depth(k), x(self.tile.row_start(row) + self.tile.along_row(k)))

        if not self.knobs.stages_x:
            return read, width
        # An odd number of chunks for each row puts neighbouring rows in different banks.
        shape, chunk = (self.knobs.height, self.knobs.words * self.word), WORDS * self.word
        return self.grid.tile("x_tile", shape, read, width, (2 * chunk, chunk)), chunk

    def _weights(self, step: Expr) -> tuple[Reader, int]:
        """w by (word of the step, column of the tile and element of the word), and how many elements one read moves."""
        knobs, word, w, tile = self.knobs, self.word, self.grid.sources[1], self.tile
        if self.problem.w is None:
            self.grid.rely_on(w.pointer, COLUMNS * word)
            return lambda k, n: self._packed(step * knobs.words + k, tile.left * word + n), COLUMNS * word
        width = w.width(result_lanes(self.workload, knobs.lanes)) if word == 1 else 1
        self.grid.rely_on(w.pointer, width)

        def read(k: Expr, n: Expr) -> Expr:
            k, n = (step * knobs.words + k) * word + n % word, n // word
            inside = tirx.all(self._in_depth(k), tile.has_column(n))
            return masked(inside, w(tile.group, *unravel(k, self.problem.depth), tile.left + n))

        return read, width

    def _packed(self, k: Expr, n: Expr) -> Expr:
        row, covered = _packed_row(self.tile.columns), rounded_up(self.tile.columns, self.knobs.width)
        in_depth = below(k, self.words, self.steps * self.knobs.words)
        inside = tirx.all(in_depth, below(n, row * self.word, covered * self.word))
        return masked(inside, self.grid.sources[1].pointer((self.tile.group * self.words + k) * (row * self.word) + n))
