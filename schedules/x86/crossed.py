"""Integer products for cores with one vector multiplier, which `pmaddwd` alone keeps busy while three adders idle.

Winograd's inner product trades a multiplication for an addition:

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two terms are summed once for each row, and at build time for each column. All of it is exact. Every other
vector of a tile is crossed like this, which on a Zen 2 measured a third faster than none and 7% faster than all.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx

from opkiln.schedules.addressing import offset, unravel
from opkiln.schedules.cpu.dot import StepOperands
from opkiln.schedules.cpu.nests import marked_loops, replace_loop
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.cpu.product_nest import ProductBuilder, ProductKnobs, ProductLayout, Range, Rows
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import named
from opkiln.schedules.intrinsics import (
    in_order,
    intrinsic,
    load_at,
    nodes_of,
    ramp,
    shuffle,
    splat,
    store,
    vector_load,
)
from opkiln.schedules.kernel import Kernel, PrimFunc, Stmt
from opkiln.schedules.problems import Expr, Product, Workload
from opkiln.schedules.sizes import rounded_up, typical
from opkiln.schedules.x86.dots import PairDot, pair_products
from opkiln.targets.machines import Cpu

_MOST_ROWS_IN_BLOCK = 1024  # each has a term on the stack


class CrossedDot(PairDot):
    """A step of two words. The sums of crossed vectors must start at minus their row's and column's terms."""

    depth = 4

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + 2 * vectors + 4  # two words of weights and of the row, and two sums of them

    def cycles(self, rows: int, vectors: int) -> float:
        return rows * vectors * 1.5 + (rows + vectors) / 8 + rows * (vectors % 2) / 8 + 0.5

    def instructions(self, step: StepOperands) -> list[Any]:
        lanes, statements = self.machine.lanes, []
        pairs = f"int16x{2 * lanes}"
        for row in range(step.rows):
            words = (tirx.Broadcast(tirx.reinterpret("int32", vector_load(step.x(row, i), 2)), lanes) for i in (0, 2))
            x0, x1 = (tirx.reinterpret(pairs, word) for word in words)
            for column in range(0, step.columns, lanes):
                sums = vector_load(step.sums(row, column), lanes)
                w0, w1 = (vector_load(step.w(column, i), 2 * lanes).astype(pairs) for i in (0, 2))
                factors = [(x0 + w1, x1 + w0)] if column // lanes % 2 == 0 else [(x0, w0), (x1, w1)]
                statements += [store(sums, in_order(sums + pair_products(a, b))) for a, b in factors]
        return statements


class CrossedTiles(ProductTiles):
    name = "crossed_product"

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        problem = workload.problem_of(Product)
        if machine.byte_dot or not machine.one_integer_multiplier:
            return "multiplying is no bottleneck on this core"
        if not (problem.x.dtype == DType.int16 and problem.w is None and problem.small):
            return "its operands cannot be added in 16 bits"
        if problem.depth[-1] % 8:
            return "its depth is no whole number of vectors"
        if min(math.prod(problem.depth), workload.shape[-1]) < 24 or typical(math.prod(workload.shape[1:-1])) < 4:
            return "it is too small to pay for the extra terms"
        return None

    def layout(self, workload: Workload, machine: Cpu) -> ProductLayout:
        layout = super().layout(workload, machine)
        dot = CrossedDot(layout.problem, machine)
        return replace(layout, dot=dot, most_rows_in_block=_MOST_ROWS_IN_BLOCK, prepares_rows=True)

    def pack(self, workload: Workload, machine: Cpu, knobs: ProductKnobs, weights: np.ndarray) -> np.ndarray:
        """The panels, followed by minus each column's term as int32."""
        steps = weights.astype(np.int64).reshape(weights.shape[0], -1, 2, 2, weights.shape[-1])
        terms = np.pad(
            -(steps[:, :, 0] * steps[:, :, 1]).sum((1, 2)), [(0, 0), (0, -weights.shape[-1] % machine.lanes)]
        )
        panels = super().pack(workload, machine, knobs, weights)
        return np.concatenate([panels.ravel(), terms.astype("<i4").ravel().view(panels.dtype)])

    def packing(self, kernel: Kernel) -> None:
        """The columns' terms are part of it."""

    def schedule(self, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> PrimFunc:
        return _CrossedBuilder(self.layout(workload, machine), workload, machine, knobs).function()


class _CrossedBuilder(ProductBuilder):
    _row_terms: Any
    _first_row: Expr

    def group(self, group: Expr, begin: Expr, end: Expr, panels: Range | None) -> Stmt:
        nest, layout, knobs = self.nest, self.layout, self.knobs
        if self.by_parts:
            line, part = unravel(begin, (0, self.parts_in_line)) if knobs.by_line else (0, begin)
            most, self._first_row = 2 * knobs.rows * self.block_size, self.origin + line * self.line + part * knobs.rows
        else:
            line = self.line if knobs.by_line else 1
            most = layout.rows if panels else self.block_size * line
            self._first_row = begin * line if knobs.by_line or panels else tirx.min(begin, end - knobs.rows)
        self._row_terms = tirx.decl_buffer((most,), "int32", "row_terms", scope="local")

        def of_line(line: Expr, first: Expr, last: Expr) -> Stmt:
            return nest.spans([(first, last)], lambda row: self._row_term(group, line, row))

        terms = self.lines(begin if self.by_parts or knobs.by_line else self._first_row, end, of_line)
        return tirx.SeqStmt([tirx.AllocBuffer(self._row_terms), terms, super().group(group, begin, end, panels)])

    def _term_of(self, line: Expr, row: Expr) -> Expr:
        position = row if line is None else line * self.layout.row_shape[-1] + row
        return load_at(self._row_terms, position - self._first_row)

    def _row_term(self, group: Expr, line: Expr, row: Expr) -> Stmt:
        """Each word times its neighbour. The odd lanes repeat the even ones."""
        problem = self.layout.problem
        words = self.machine.lanes if problem.depth[-1] % (2 * self.machine.lanes) == 0 else 4
        extents, pairs = (*problem.depth[:-1], problem.depth[-1] // (2 * words)), f"int16x{2 * words}"
        strides = (*problem.x.strides[-len(extents) : -1], 2 * words)
        (declaration, x), total = self.nest.view(self.x, "int16"), tirx.decl_buffer((words,), "int32", scope="local")
        lanes = load_at(total, 0, words)

        def add(*index: Expr) -> Stmt:
            values = load_at(x, self.row_start(problem.x, group, line, row) + offset(index, strides), 2 * words)
            neighbours = shuffle([tirx.reinterpret(f"int32x{words}", values)], [i ^ 1 for i in range(words)])
            return store(lanes, lanes + pair_products(values, tirx.reinterpret(pairs, neighbours)))

        summed = named(shuffle([lanes], range(0, words, 2)), lambda even: intrinsic("vector.reduce.add", "int32", even))
        start = store(lanes, splat(0, "int32", words))
        loops = self.nest.spans([(0, extent) for extent in extents], add)
        return tirx.SeqStmt(
            [declaration, tirx.AllocBuffer(total), start, loops, store(self._term_of(line, row), summed)]
        )

    def tile(self, group: Expr, rows: Rows, column: Expr, columns: int) -> Stmt:
        layout, lanes = self.layout, self.layout.lanes
        padded = rounded_up(layout.columns, lanes)
        panel_bytes = math.prod(layout.problem.depth) * layout.weight_type(self.knobs).bytes
        first_term = layout.groups * padded * panel_bytes // 4 + group * padded + column
        declaration, words = self.nest.view(self.w, "int32")

        tile = super().tile(group, rows, column, columns)
        sums = next(each.buffer for each in nodes_of(tile, tirx.AllocBuffer) if each.buffer.name == "sums")

        def start(i: int, j: int) -> Stmt:
            of_row = tirx.Broadcast(self._term_of(rows.line, rows.first + i), lanes)
            terms = load_at(words, first_term + j, lanes) - of_row
            return tirx.BufferStore(sums, terms, [i, ramp(j, lanes)])

        starts = [start(i, j) for i in range(rows.height) for j in range(0, columns, 2 * lanes)]
        started = replace_loop(tile, marked_loops(tile)[0], lambda depth: tirx.SeqStmt([*starts, depth]))
        return tirx.SeqStmt([declaration, started])
