"""The loops and the tensor expression of a product, given its knobs."""

import math
from dataclasses import dataclass

from tvm import te, tirx

from opkiln.schedules.addressing import flat_offset, offset
from opkiln.schedules.cpu.dot import Dot
from opkiln.schedules.cpu.nests import PASS_MARK, Nest, sequence
from opkiln.schedules.dtypes import DType
from opkiln.schedules.kernel import PrimFunc, Schedule, Stmt
from opkiln.schedules.problems import Access, Expr, Product, Workload
from opkiln.schedules.sizes import ceil_div, dense_strides
from opkiln.targets.machines import Cpu

_STREAM_AHEAD = 1024  # weights, for a lone tile that meets each only once


@dataclass(frozen=True)
class ProductKnobs:
    rows: int
    vectors: int
    block: int  # tiles of rows that meet one panel of weights before the next panel is read
    unroll: int  # steps along the depth in each pass of the inner loop
    by_line: bool  # tiles stay within a line of the image, so their rows are evenly spaced
    narrow: bool  # weights stay bytes in memory and are widened as they are loaded
    prefetch: bool  # while the rows of a block meet one panel, each tile fetches its share of the next


@dataclass(frozen=True)
class ProductLayout:
    groups: int
    row_shape: tuple[int, ...]
    columns: int
    problem: Product
    dot: Dot
    lanes: int
    most_rows_in_block: int = 1 << 30

    @property
    def rows(self) -> int:
        return math.prod(self.row_shape)

    @property
    def run_first(self) -> bool:
        """Whether the depth's last axis is the outermost loop.

        Neighbouring pixels share most of a short run. Were it unrolled, LLVM would keep what they share, and spill.
        """
        *outer, run = self.problem.depth
        strides = self.problem.x.strides
        return bool(outer) and self.problem.w is None and strides[len(self.row_shape)] < run * strides[-1] <= 24

    @property
    def steps(self) -> tuple[int, ...]:
        """The loops over the depth, whose contiguous last axis is counted in dot instructions."""
        *outer, run = self.problem.depth
        words = ceil_div(run, self.dot.depth)
        return (words, *outer) if self.run_first else (*outer, words)

    def panels(self, vectors: int) -> tuple[int, int]:
        """The number of whole panels of columns, and the columns left for a narrower one."""
        return divmod(self.columns, vectors * self.lanes)

    def most_tiles(self, rows: int) -> int:
        """In one block."""
        return ceil_div(min(self.rows, self.most_rows_in_block), rows)

    def weight_type(self, knobs: ProductKnobs) -> DType:
        return self.problem.w_dtype if knobs.narrow or self.problem.w else self.dot.weight_type

    def split_by_columns(self, knobs: ProductKnobs) -> bool:
        return self.rows < 2 * knobs.rows and not knobs.by_line


class ProductBuilder:
    def __init__(self, layout: ProductLayout, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> None:
        self.layout, self.machine, self.knobs = layout, machine, knobs
        self.nest = Nest(workload, (layout.problem.x.dtype, layout.weight_type(knobs)))
        self.x, self.w = self.nest.operands
        lines = ceil_div(knobs.block, ceil_div(layout.row_shape[-1], knobs.rows))
        self.block_size = lines if knobs.by_line else knobs.block * knobs.rows  # in tasks

    def function(self) -> PrimFunc:
        nest, layout, knobs = self.nest, self.layout, self.knobs
        if layout.split_by_columns(knobs):
            return nest.function(self._block(0, layout.rows, (nest.begin, nest.end)))
        size = self.block_size

        def block(step: Expr) -> Stmt:
            begin = nest.begin + step * size
            return nest.let(
                "block_end",
                tirx.min(begin + size, nest.end),
                lambda end: self._block(end - size if knobs.block == 1 else begin, end, None),
            )

        return nest.function(nest.loop("block", ceil_div(nest.end - nest.begin, size), block))

    def _block(self, begin: Expr, end: Expr, panels: tuple[Expr, Expr] | None) -> Stmt:
        return self.nest.loop("group", self.layout.groups, lambda group: self.group(group, begin, end, panels))

    def group(self, group: Expr, begin: Expr, end: Expr, panels: tuple[Expr, Expr] | None) -> Stmt:
        """One group's rows, or lines, in a range, against a range of panels or all of them."""
        nest, layout, knobs = self.nest, self.layout, self.knobs
        whole, rest = layout.panels(knobs.vectors)
        width = knobs.vectors * layout.lanes

        def rows(column: Expr, columns: int) -> Stmt:
            def tiles(line: Expr, begin: Expr, end: Expr) -> Stmt:
                return nest.cover(
                    "row", begin, end, knobs.rows, lambda row: self.tile(group, line, row, column, columns)
                )

            if knobs.by_line:
                return nest.span("line", begin, end, lambda line: tiles(line, 0, layout.row_shape[-1]))
            return tiles(None, begin, end)

        first, last = (panels[0], tirx.min(panels[1], whole)) if panels else (0, whole)
        parts = [nest.span("panel", first, last, lambda panel: rows(panel * width, width))] if whole else []
        if rest:
            remainder = rows(whole * width, rest)
            parts.append(tirx.IfThenElse(panels[1] > whole, remainder, None) if panels else remainder)
        return sequence(parts)

    def row_start(self, access: Access, group: Expr, line: Expr, row: Expr) -> Expr:
        """`row` counts within the line if there is one, and otherwise through all lines."""
        shape = self.layout.row_shape
        by_group, *by_row = access.strides[: 1 + len(shape)]
        if line is None:
            return group * by_group + flat_offset(row, shape, by_row)
        return group * by_group + flat_offset(line, shape[:-1], by_row[:-1]) + row * by_row[-1]

    def tile(self, group: Expr, line: Expr, row: Expr, column: Expr, columns: int) -> Stmt:
        layout, knobs, problem, dot = self.layout, self.knobs, self.layout.problem, self.layout.dot
        width, rank = ceil_div(columns, layout.lanes) * layout.lanes, 1 + len(layout.row_shape)
        if problem.w and width > columns:
            # Reading in place, the last panel moves back to end with the matrix.
            columns, column = width, layout.columns - width

        steps = [te.reduce_axis((0, extent), f"k{i}") for i, extent in enumerate(layout.steps)]
        within = te.reduce_axis((0, dot.depth), "within")
        *outer_steps, word = (*steps[1:], steps[0]) if layout.run_first else steps
        depth = [*outer_steps, word * dot.depth + within]

        panel_depth = math.prod(layout.steps) * dot.depth
        panel = (group * ceil_div(layout.columns, layout.lanes) * layout.lanes + column) * panel_depth

        def weight(j: Expr) -> Expr:
            if problem.w:
                return self.nest.readers[1](group, *depth, column + j)
            step = offset(steps, dense_strides(layout.steps))
            return self.w(panel + step * (width * dot.depth) + dot.position(j, within, width))

        def total(i: Expr, j: Expr) -> Expr:
            x = self.x(self.row_start(problem.x, group, line, row + i) + offset(depth, problem.x.strides[rank:]))
            dtype = problem.combination.accumulator
            return te.sum(x.astype(dtype) * weight(j).astype(dtype), axis=[*steps, within])

        def order(sch: Schedule) -> None:
            block = sch.get_sblock("sums")
            i, j, *outer, last, within = sch.get_loops(block)
            passes, unrolled = sch.split(last, [None, knobs.unroll])
            vector, lane = sch.split(j, [None, layout.lanes if width % layout.lanes == 0 else width])
            sch.reorder(*outer, passes, unrolled, i, vector, lane, within)
            for loop in (unrolled, i, vector):
                sch.unroll(loop)
            sch.vectorize(sch.get_loops(sch.decompose_reduction(block, [*outer, passes][0]))[-1])
            dot.schedule(sch, i, vector, lane, within)
            for loop in (*outer, passes):
                sch.annotate(loop, PASS_MARK, 1)

        sums = te.compute((knobs.rows, width), total, "sums")
        stores = self.nest.store_rows(
            knobs.rows,
            columns,
            self.machine.vector_bytes,
            sums,
            lambda access, i, j: self.row_start(access, group, line, row + i) + (column + j) * access.strides[-1],
        )
        tile = self.nest.tile(stores, order)
        return self._prefetching(tile, line, row, panel, panel_depth * width) if knobs.prefetch else tile

    def _prefetching(self, tile: Stmt, line: Expr, row: Expr, panel: Expr, size: int) -> Stmt:
        """The tiles of a block take turns to fetch the panel after the one of `size` weights that starts at `panel`."""
        layout, knobs = self.layout, self.knobs
        in_block = min(knobs.block, ceil_div(layout.rows, knobs.rows))
        if in_block == 1:  # it needs them at once, and on Intel a stop in the second cache costs more than it saves
            return self.nest.prefetching(tile, self.w, panel + min(size, _STREAM_AHEAD), size, cache=1)
        first_row = row if line is None else line * layout.row_shape[-1] + row
        turn = tirx.truncmod(tirx.truncdiv(first_row + (knobs.rows - 1), knobs.rows), in_block)
        share = ceil_div(size, in_block)
        return self.nest.prefetching(tile, self.w, panel + size + turn * share, share, cache=2)
