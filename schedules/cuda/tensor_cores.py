"""Convolutions and matrix products as implicit GEMM on tensor cores.

Asynchronous copies fill a ring of stages in shared memory, a few steps ahead of the warps that multiply. Float
operands lie in memory as float32 and are rounded in registers; constant weights are packed in the narrow type.
"""

import math
from contextlib import nullcontext
from typing import Any, cast

import numpy as np
from tvm import tirx

from opkiln.schedules.addressing import unravel
from opkiln.schedules.cuda.fragments import Operands, operands_of, swizzled
from opkiln.schedules.cuda.grid import VECTOR_BYTES, WARP
from opkiln.schedules.cuda.matrix_tiles import FRAGMENT, UNIT_BYTES, MatrixKnobs, UnitCounts
from opkiln.schedules.cuda.operands import WorkloadGrid, below
from opkiln.schedules.cuda.statements import Statements, address
from opkiln.schedules.cuda.tiled_products import ProductSize, ResultTile, TiledProduct, result_lanes, x_lanes
from opkiln.schedules.problems import Expr, Product, Workload
from opkiln.schedules.sizes import ceil_div, most, typical
from opkiln.targets.machines import Gpu

_FEWEST_COLUMNS = 8  # what one instruction computes
_ITEMS = 4  # vectors of results that a thread finishes at once
_FRAGMENT_WORDS = FRAGMENT * UNIT_BYTES // 4


def _operands(workload: Workload) -> Operands:
    return cast(Operands, operands_of(workload.problem_of(Product)))


class TensorCores(TiledProduct):
    name = "cuda-tensor-cores"

    def why_not(self, workload: Workload, machine: Gpu) -> str | None:
        if not machine.has_tensor_cores:
            return f"{machine.architectures[0]} lacks the instructions"
        if operands_of(workload.problem_of(Product)) is None:
            return "its operands are neither bytes nor floats that may be rounded"
        return "it has too few columns" if most(workload.shape[-1]) < _FEWEST_COLUMNS else None

    def counts(self, workload: Workload, size: ProductSize) -> UnitCounts:
        problem, in_unit = workload.problem_of(Product), _operands(workload).in_unit
        x_bytes = in_unit * problem.x.dtype.bytes
        return UnitCounts(
            **vars(size),
            units=max(ceil_div(typical(math.prod(problem.depth)), in_unit), 1),
            x_bytes=x_bytes,
            w_bytes=UNIT_BYTES if size.packed else x_bytes,
            x_copy_bytes=x_lanes(workload, size.lanes) * problem.x.dtype.bytes,
        )

    def pack(self, workload: Workload, machine: Gpu, knobs: MatrixKnobs, weights: np.ndarray) -> np.ndarray:
        return _operands(workload).packed(np.asarray(weights).reshape(len(weights), -1, workload.shape[-1]))

    def add_stages(self, grid: WorkloadGrid, workload: Workload, knobs: MatrixKnobs) -> None:
        grid.resident_threads = min(65536 // knobs.registers, 512)
        _MatrixBlock(grid, workload, knobs).add_stages()


class _MatrixBlock:
    """The work of one thread block."""

    def __init__(self, grid: WorkloadGrid, workload: Workload, knobs: MatrixKnobs) -> None:
        self.grid, self.workload, self.knobs, self.operands = grid, workload, knobs, _operands(workload)
        self.tile = ResultTile(grid, knobs.height, knobs.width)
        self.x_type, self.is_packed = self.tile.problem.x.dtype, self.tile.problem.w is None
        self.x_lanes, self.lanes = x_lanes(workload, knobs.lanes), result_lanes(workload, knobs.lanes)
        self.step_depth = knobs.step_units * self.operands.in_unit
        self.steps = ceil_div(self.tile.depth, self.step_depth)
        warps = (knobs.slices, knobs.row_warps, knobs.column_warps, WARP)
        self.slice, row_warp, column_warp, self.lane = unravel(grid.thread, warps)
        self.first_row, self.first_fragment = row_warp * knobs.rows * FRAGMENT, column_warp * knobs.columns
        self.g, self.t = unravel(self.lane, (8, 4))

        stages = min(knobs.stages, self.steps) if isinstance(self.steps, int) else knobs.stages
        self.x_stage = knobs.height * self.step_depth
        self.w_stage = knobs.width * (knobs.step_units * UNIT_BYTES // 4 if self.is_packed else self.step_depth)
        self.x_ring = grid.shared_array("x_ring", self.x_type, stages * self.x_stage)
        w_type, w_start = "uint32" if self.is_packed else "float32", stages * self.x_stage * self.x_type.bytes
        self.w_ring = grid.shared_array("w_ring", w_type, stages * self.w_stage, w_start)
        self.accumulator = self.tile.problem.combination.accumulator
        self.sums = grid.array("sums", self.accumulator, knobs.rows * knobs.columns * 8)

    def add_stages(self) -> None:
        """The sums pass through shared memory, where the slices are added and the results dealt out for coalescing."""
        grid, knobs, lanes = self.grid, self.knobs, self.lanes
        vectors, area = knobs.height * knobs.width // lanes, knobs.height * knobs.width
        items = min(ceil_div(vectors, knobs.threads), _ITEMS)
        pieces = ceil_div(vectors, items * knobs.threads)
        staged = grid.shared_array("staged", self.accumulator, knobs.slices * area)
        if pieces > 1:  # there are no registers to spare for side operands
            self._multiply(staged)
        with grid.loop("piece", pieces) as piece:
            number = grid.spread(vectors, items, piece * (items * knobs.threads))

            def part(item: Expr, which: Expr, lane: Expr) -> Expr:
                return staged(which * area + self._across(*self.tile.within(number(item)[0], lanes)) + lane)

            finish = grid.epilogue(items, lanes, lambda item: self.tile.place_of(*number(item), lanes))
            if pieces == 1:
                self._multiply(staged)
            parts = grid.registers("parts", (items, knobs.slices, lanes), part, lanes)
            finish(lambda item, lane: sum((parts(item, i, lane) for i in range(1, knobs.slices)), parts(item, 0, lane)))

    def _across(self, row: Expr, column: Expr) -> Expr:
        """In rows of words as wide as the tile, of which a warp touches eight neighbours in four rows at once."""
        return swizzled(row, column, self.knobs.width, 4, UNIT_BYTES)

    def _in_x(self, stage: Expr, row: Expr, k: Expr) -> Expr:
        return self.x_ring(stage * self.x_stage + swizzled(row, k, self.step_depth, self.x_type.bytes, VECTOR_BYTES))

    def _multiply(self, staged: Any) -> None:
        knobs, ahead = self.knobs, self.knobs.stages - 1
        with self.grid.written() as code:
            fetch_x = self._x_fetcher(code)

            def fetch(step: Expr) -> None:
                with code.when(step < self.steps):
                    fetch_x(step, stage := tirx.truncmod(step, knobs.stages))
                    (self._fetch_packed if self.is_packed else self._fetch_w)(code, step, stage)
                code.call("commit_copies")  # also none, so that the wait below can count them

            with code.loop("early", ahead) as step:
                fetch(step)
            with code.loop("i", knobs.rows * knobs.columns * 8) as i:
                code.set(self.sums(i), 0)
            with code.loop("step", self.steps, unrolled=False) as step:
                code.call(f"await_copies<{ahead - 1}>")
                code.barrier()  # this step has arrived for all, and all are done with the stage that is filled next
                fetch(step + ahead)
                with code.loop("unit", knobs.units) as unit:
                    self._multiply_unit(code, tirx.truncmod(step, knobs.stages), unit * knobs.slices + self.slice)
            code.barrier()
            with code.loop("pair", knobs.rows * knobs.columns * 4) as pair:
                down, across, lower = unravel(pair, (knobs.rows, 2 * knobs.columns, 2))
                row = self.first_row + down * FRAGMENT + lower * 8 + self.g
                column = self.first_fragment * FRAGMENT + across * 8 + self.t * 2
                place = staged(self.slice * (knobs.height * knobs.width) + self._across(row, column))
                code.copy(2, place, self.sums(pair * 2))
            code.barrier()

    def _in_depth(self, k: Expr) -> Expr:
        return below(k, self.tile.depth, self.steps * self.step_depth)

    def _x_fetcher(self, code: Statements) -> Any:
        """A thread copies the same rows in every step, so it finds their starts once."""
        grid, knobs, tile, lanes = self.grid, self.knobs, self.tile, self.x_lanes
        x, vectors = grid.sources[0].pointer, self.step_depth // lanes
        across = min(vectors, knobs.threads)
        down = knobs.threads // across
        rows, (top, left) = ceil_div(knobs.height, down), unravel(grid.thread, (down, across))
        starts = grid.array("starts", "int32", rows)
        grid.rely_on(x, lanes)
        with code.loop("i", rows) as i:
            code.set(starts(i), tile.row_start(i * down + top))

        def fetch(step: Expr, stage: Expr) -> None:
            with (
                code.when(top < knobs.height) if down > knobs.height else nullcontext(),
                code.loop("j", vectors // across) as j,
                code.loop("i", rows) as i,
            ):
                row, within = i * down + top, (j * across + left) * lanes
                k = step * self.step_depth + within
                inside = tirx.all(tile.has_row(row), self._in_depth(k))
                code.copy_ahead(lanes, self._in_x(stage, row, within), x(starts(i) + tile.along_row(k)), inside)

        return fetch

    def _fetch_packed(self, code: Statements, step: Expr, stage: Expr) -> None:
        knobs, tile, w = self.knobs, self.tile, self.grid.sources[1]
        lanes, units = VECTOR_BYTES // w.dtype.bytes, ceil_div(tile.depth, self.operands.in_unit)
        shape, fragments = (knobs.width // FRAGMENT, knobs.step_units, WARP), ceil_div(tile.columns, FRAGMENT)
        self.grid.rely_on(w.pointer, lanes)
        with code.loop("i", ceil_div(math.prod(shape), knobs.threads)) as i:
            vector = i * knobs.threads + self.grid.thread
            fragment, unit, lane = unravel(vector, shape)
            unit += step * knobs.step_units
            inside = tirx.all(tile.has_column(fragment * FRAGMENT), self._in_depth(unit * self.operands.in_unit))
            number = ((tile.group * fragments + tile.left // FRAGMENT + fragment) * units + unit) * WARP + lane
            with code.when(below(vector, math.prod(shape), max(math.prod(shape), knobs.threads))):
                code.copy_ahead(4, self.w_ring(stage * self.w_stage + vector * 4), w.pointer(number * lanes), inside)

    def _fetch_w(self, code: Statements, step: Expr, stage: Expr) -> None:
        knobs, tile, w = self.knobs, self.tile, self.grid.sources[1]
        self.grid.rely_on(w.pointer, lanes := w.width(self.lanes))
        vectors = self.w_stage // lanes
        with code.loop("i", ceil_div(vectors, knobs.threads)) as i:
            vector = i * knobs.threads + self.grid.thread
            row, column = unravel(vector * lanes, (self.step_depth, knobs.width))
            k = step * self.step_depth + row
            source = w.stored(tile.group, *unravel(k, tile.problem.depth), tile.left + column)
            inside = tirx.all(self._in_depth(k), tile.has_column(column))
            with code.when(below(vector, vectors, max(vectors, knobs.threads))):
                code.copy_ahead(lanes, self.w_ring(stage * self.w_stage + self._across(row, column)), source, inside)

    def _multiply_unit(self, code: Statements, stage: Expr, unit: Expr) -> None:
        a, b = self._x_fragments(code, stage, unit), self._w_fragments(code, stage, unit)
        with code.loop("down", self.knobs.rows) as down, code.loop("across", 2 * self.knobs.columns) as across:
            sums = self.sums((down * 2 * self.knobs.columns + across) * 4)
            code.call(f"multiply_{self.operands.name}", *map(address, (sums, a(down * 4), b(across * 2))))

    def _x_fragments(self, code: Statements, stage: Expr, unit: Expr) -> Any:
        a, bits = self.grid.array("a", "uint32", self.knobs.rows * 4), self.grid.array("bits", "uint32", 8)
        with code.loop("down", self.knobs.rows) as down:

            def element(row: Expr, k: Expr) -> Expr:
                return self._in_x(stage, self.first_row + down * FRAGMENT + row, unit * self.operands.in_unit + k)

            self.operands.load(code, lambda word: a(down * 4 + word), bits, self.lane, element)
        return a

    def _w_fragments(self, code: Statements, stage: Expr, unit: Expr) -> Any:
        knobs, operands = self.knobs, self.operands
        b, start = self.grid.array("b", "uint32", knobs.columns * 4), stage * self.w_stage
        with code.loop("across", knobs.columns) as across:
            fragment = self.first_fragment + across
            if self.is_packed:
                first = start + (fragment * knobs.step_units + unit) * _FRAGMENT_WORDS
                code.copy(4, b(across * 4), self.w_ring(first + self.lane * 4))
                return b
            for word in range(4):
                k = unit * operands.in_unit + word % 2 * 4 * operands.in_word + self.t
                column = fragment * FRAGMENT + word // 2 * 8 + self.g
                floats = [self.w_ring(start + self._across(k + 4 * i, column)) for i in range(operands.in_word)]
                code.set(b(across * 4 + word), operands.word(floats))
        return b
