"""The loops and the tensor expression of a product, given its knobs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tvm import te, tirx

from opkiln.schedules.addressing import flat_offset, offset, with_variables
from opkiln.schedules.cpu.dot import Dot
from opkiln.schedules.cpu.nests import PASS_MARK, Locator, first_that_holds, rungs
from opkiln.schedules.cpu.rewrites import with_scalar_quotients
from opkiln.schedules.cpu.scratch import ScratchNest
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import int32, sequence
from opkiln.schedules.kernel import PrimFunc, Schedule, Stmt
from opkiln.schedules.packings import Packing
from opkiln.schedules.problems import Access, Expr, Product, Workload
from opkiln.schedules.sizes import Size, ceil_div, dense_strides, is_open, least, most, rounded_up, typical
from opkiln.targets.machines import Cpu

_STREAM_AHEAD = 1024  # weights, for a lone tile that meets each only once
SHARES = 1024  # the tasks of a product in parts, which each call spreads over its groups, rows and columns
_FEW_WEIGHT_BYTES = 256 << 10  # every thread can read them all
_ENOUGH_TO_SHARE = 32  # groups, for threads to get about as many each
_FEW_TILES = 3  # for each panel
_MOST_STREAMS = 8  # an Ice Lake reads 15 GB/s in as many, and 12 in one
_LEAST_WEIGHTS_TO_STREAM = 1 << 17
_FEW_PARTS = 16  # of rows, which would leave some threads none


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
    # The depth's last axis is the outermost loop. Neighbouring pixels share most of a short run. Were it unrolled,
    # LLVM would keep what they share, and spill.
    run_first: bool
    most_rows_in_block: int = 1 << 30
    prepares_rows: bool = False  # once for all panels, which threads therefore do not share out

    @property
    def rows(self) -> Size:
        return math.prod(self.row_shape)

    @property
    def is_open(self) -> bool:
        return is_open(self.groups, self.rows, self.columns)

    def line(self, by_line: bool) -> Size:
        """The rows that no tile reaches beyond."""
        return self.row_shape[-1] if by_line else self.rows

    def row_tasks(self, knobs: ProductKnobs) -> Size:
        return math.prod(self.row_shape[:-1]) if knobs.by_line else self.rows

    @property
    def steps(self) -> tuple[int, ...]:
        """The loops over the depth, whose contiguous last axis is counted in dot instructions."""
        *outer, run = self.problem.depth
        words = ceil_div(run, self.dot.depth)
        return (words, *outer) if self.run_first else (*outer, words)

    def panels(self, vectors: int) -> tuple[int, int]:
        """The number of whole panels of columns, and the columns left for a narrower one."""
        return divmod(self.columns, vectors * self.lanes)

    @property
    def padding(self) -> int:
        """Packed columns are filled up to a multiple of it."""
        return self.problem.packing.columns if self.problem.packing else self.lanes

    def packing(self, knobs: ProductKnobs) -> Packing:
        """Of constant weights. In another variant's, a panel may be several of this kernel's, side by side."""
        (*outer, run), columns = self.problem.depth, rounded_up(self.columns, self.lanes)
        depth, width = (*outer, rounded_up(run, self.dot.depth)), min(knobs.vectors * self.lanes, columns)
        return self.problem.packing or Packing(self.weight_type(knobs), self.dot.word, depth, columns, width)

    def stored_width(self, vectors: int) -> int:
        return self.problem.packing.width if self.problem.packing else vectors * self.lanes

    def most_tiles(self, rows: int) -> int:
        """In one block."""
        return ceil_div(min(most(self.rows), self.most_rows_in_block), rows)

    def weight_type(self, knobs: ProductKnobs) -> DType:
        return self.problem.w_dtype if knobs.narrow or self.problem.w else self.dot.weight_type

    def step_bytes(self, knobs: ProductKnobs, vectors: int) -> int:
        """Of a panel's weights."""
        return vectors * self.lanes * self.dot.depth * self.weight_type(knobs).bytes

    def panels_abreast(self, machine: Cpu, vectors: int) -> int:
        """How many a product of a single row reads side by side, since memory serves several streams faster."""
        if self.problem.w or self.dot.orders_sums or streams_to_a_lone_tile(machine) or least(self.rows) > 1:
            return 1
        are_far = math.prod(self.problem.depth) * self.columns >= _LEAST_WEIGHTS_TO_STREAM
        if not are_far or self.stored_width(vectors) != vectors * self.lanes:
            return 1
        return max(min(_MOST_STREAMS, machine.vector_registers * 3 // 4 // vectors, self.panels(vectors)[0]), 1)

    def split_by_columns(self, knobs: ProductKnobs) -> bool:
        return self.rows < 2 * knobs.rows and not knobs.by_line

    def most_rows_by_panels(self, knobs: ProductKnobs) -> int:
        """Up to here the weights outweigh inputs and results, so that no two threads should read the same ones."""
        depth, columns = typical(math.prod(self.problem.depth)), typical(self.columns)
        weight_bytes = depth * columns * self.weight_type(knobs).bytes
        if self.prepares_rows or weight_bytes < _FEW_WEIGHT_BYTES:
            return 0
        return weight_bytes // ((depth + columns) * self.problem.x.dtype.bytes)

    def is_in_parts(self, knobs: ProductKnobs) -> bool:
        return self.is_open or (not self.split_by_columns(knobs) and self.rows <= self.most_rows_by_panels(knobs))


Range = tuple[Expr, Expr]


class Rows(NamedTuple):
    """Those of one tile. `first` counts within the line if there is one, and otherwise through all lines."""

    line: Expr
    first: Expr
    height: int
    before: Expr  # about how many rows of a block of parts come before it
    in_block: Expr


class ProductBuilder:
    """Blocks are ranges of rows, or of lines. Where the shape is open or the rows are few, they are ranges of parts.

    A part is a whole tile, but a line's last also has the rows that are left over. So no tile leaves its part.
    """

    def __init__(self, layout: ProductLayout, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> None:
        self.machine, self.knobs, self.by_parts = machine, knobs, layout.is_in_parts(knobs)
        self.most_rows_by_panels = layout.most_rows_by_panels(knobs)
        self.has_far_weights = least(layout.rows) < _FEW_TILES * knobs.rows <= self.most_rows_by_panels
        # Only a step of whole cache lines lasts long enough to hide the addresses, and those of evenly spaced rows.
        self.fetches_results = (
            not streams_to_a_lone_tile(machine)
            and (knobs.by_line or len(layout.row_shape) == 1)
            and most(math.prod(workload.shape)) * workload.epilogue.output.dtype.bytes > machine.l2_bytes // 2
        )
        self.abreast = layout.panels_abreast(machine, knobs.vectors)
        self.joined_width = _joined_width(layout, workload, machine, knobs)
        self.heights, self.widths = rungs(knobs.rows, layout.line(knobs.by_line)), _widths(layout, knobs)
        self.least_line = least(layout.line(knobs.by_line))
        workload, sizes = with_variables(workload)
        (groups, *rows, columns), problem = workload.shape, workload.problem_of(Product)
        self.layout = layout = replace(layout, groups=groups, row_shape=tuple(rows), columns=columns, problem=problem)
        others = (access.dtype for access, _ in problem.sources(workload.shape)[2:])
        self.nest = ScratchNest(workload, sizes, (problem.x.dtype, layout.weight_type(knobs), *others))
        self.x, self.w, *_ = self.nest.operands
        self.origin: Expr = 0  # without lines, a band's rows are a line of their own that starts here
        self.line = layout.line(knobs.by_line)

    @property
    def parts_in_line(self) -> Expr:
        return _parts(self.line, self.knobs.rows)

    @property
    def block_size(self) -> int:
        knobs = self.knobs
        if self.by_parts:
            return knobs.block
        return ceil_div(knobs.block, ceil_div(self.line, knobs.rows)) if knobs.by_line else knobs.block * knobs.rows

    def function(self) -> PrimFunc:
        nest, layout = self.nest, self.layout
        if self.by_parts:
            is_band = nest.begin >= SHARES
            of_band, of_share = (
                (nest.begin - SHARES, nest.end - nest.begin, 0, SHARES),
                (0, layout.row_tasks(self.knobs), nest.begin, nest.end),
            )
            values = [tirx.Select(is_band, int32(a), int32(b)) for a, b in zip(of_band, of_share, strict=True)]
            return nest.function(nest.lets(values, self._shares))
        if layout.split_by_columns(self.knobs):
            return nest.function(self._block((0, layout.groups), (nest.begin, nest.end), 0, layout.rows))
        return nest.function(self._blocks((0, layout.groups), (nest.begin, nest.end), None))

    def _shares(self, origin: Expr, extent: Expr, begin: Expr, end: Expr) -> Stmt:
        """A range of the shares of `extent` lines, or rows, from `origin` on.

        They share out groups if there are enough. Otherwise they follow the parts of rows, with all panels for each
        or, where the rows are few, one panel after the other.
        """
        nest, layout, width = self.nest, self.layout, self.widths[0]
        rows = extent * self.line if self.knobs.by_line else extent
        if not self.knobs.by_line:
            self.origin, self.line, origin, extent = origin, extent, 0, 1
        panels = ceil_div(layout.columns, width) if isinstance(layout.columns, int) else _parts(layout.columns, width)
        groups, parts, panels = (int32(count) for count in (layout.groups, extent * self.parts_in_line, panels))
        by_groups = groups >= tirx.min(tirx.max(parts, panels), _ENOUGH_TO_SHARE)
        has_few_rows = tirx.any(parts < tirx.min(panels, _FEW_PARTS), rows <= self.most_rows_by_panels)
        by_panels = tirx.all(end - begin < SHARES, tirx.Not(by_groups), has_few_rows, not layout.prepares_rows)

        def ends(count: Expr, is_shared: Expr) -> list[Expr]:
            nearest = (tirx.truncdiv(count.astype("int64") * task + SHARES // 2, SHARES) for task in (begin, end))
            pairs = zip(nearest, (int32(0), count), strict=True)
            return [tirx.Select(is_shared, shared.astype("int32"), whole) for shared, whole in pairs]

        def sweeps(parts: Expr, each: Expr, first: Expr, last: Expr, *of_groups: Expr) -> Stmt:
            def sweep(number: Expr, *of_parts: Expr) -> Stmt:
                start, stop = (origin * self.parts_in_line + part for part in of_parts)
                following = tirx.Select(is_single, last, number + 1) if self.abreast > 1 else number + 1
                return self._blocks(of_groups, (start, stop), (number * each, following * each))

            is_single = tirx.EQ(int32(layout.rows), 1)  # one sweep then takes all its panels
            end = tirx.Select(is_single, first + 1, last) if self.abreast > 1 else last
            return tirx.IfThenElse(first < last, nest.lines(first, end, parts, sweep), None)

        tiles = ends(tirx.Select(by_panels, parts * panels, parts), tirx.Not(by_groups))
        return nest.lets([parts, tirx.Select(by_panels, int32(1), panels), *tiles, *ends(groups, by_groups)], sweeps)

    def _blocks(self, groups: Range, rows: Range, panels: Range | None) -> Stmt:
        nest, size, (first, last) = self.nest, self.block_size, rows
        moves_back = self.knobs.block == 1 and not self.by_parts

        def block(step: Expr) -> Stmt:
            begin = first + step * size
            return nest.let(
                "block_end",
                tirx.min(begin + size, last),
                lambda end: self._block(groups, panels, end - size if moves_back else begin, end),
            )

        return nest.loop("block", ceil_div(last - first, size), block)

    def _block(self, groups: Range, panels: Range | None, begin: Expr, end: Expr) -> Stmt:
        return self.nest.spans([groups], lambda group: self.group(group, begin, end, panels))

    def lines(self, begin: Expr, end: Expr, body: Callable[[Expr, Expr, Expr], Stmt]) -> Stmt:
        """Run `body(line, first row, last row)` for each line of a block."""
        nest, by_line = self.nest, self.knobs.by_line
        if not self.by_parts:
            return nest.span("line", begin, end, lambda n: body(n, 0, self.line)) if by_line else body(None, begin, end)

        def of_parts(line: Expr, first: Expr, last: Expr) -> Stmt:
            ends = _elements((first, last), self.line, self.knobs.rows)
            return nest.lets([self.origin + each for each in ends], partial(body, line))

        return nest.lines(begin, end, self.parts_in_line, of_parts) if by_line else of_parts(None, begin, end)

    def group(self, group: Expr, begin: Expr, end: Expr, panels: Range | None) -> Stmt:
        """One group's rows in a block, against a range of panels or all of them."""
        nest, layout, width = self.nest, self.layout, self.widths[0]
        rows = partial(self.panel, group, begin, end)
        if panels and not isinstance(layout.columns, int):
            ends = _elements(panels, layout.columns, width)
            return nest.lets(ends, lambda first, last: nest.ladder("column", first, last, self.widths, rows))
        whole, rest = layout.panels(self.knobs.vectors)
        first, last = (panels[0], tirx.min(panels[1], whole)) if panels else (0, whole)

        def one_by_one(first: Expr) -> Stmt:
            return nest.span("panel", first, last, lambda panel: rows(panel * width, width))

        parts = [self._side_by_side(group, first, last, one_by_one)] if whole else []
        if rest:
            remainder = rows(whole * width, rest)
            if panels:
                is_ours = tirx.all(panels[0] <= whole, panels[1] > whole) if self.by_parts else panels[1] > whole
                remainder = tirx.IfThenElse(is_ours, remainder, None)
            parts.append(remainder)
        return sequence(parts)

    def _side_by_side(self, group: Expr, first: Expr, last: Expr, others: Callable[[Expr], Stmt]) -> Stmt:
        """A single row meets several whole panels in one tile. `others` goes on from the first that is left."""
        nest, width = self.nest, self.widths[0]
        row = Rows(0 if self.knobs.by_line else None, 0, 1, 0, 1)

        def from_here(counts: Sequence[int], start: Expr) -> Stmt:
            if not counts:
                return others(start)

            def tiles(number: Expr) -> Stmt:
                def tile(step: Expr) -> Stmt:
                    return self.tile(group, row, (start + step * count) * width, count * width)

                rest = nest.lets([start + number * count], partial(from_here, counts[1:]))
                return sequence([nest.loop("abreast", number, tile), rest])

            count, is_single = counts[0], tirx.all(*(tirx.EQ(int32(n), 1) for n in (self.layout.rows, self.line)))
            return nest.lets([tirx.Select(is_single, tirx.truncdiv(tirx.max(int32(last - start), 0), count), 0)], tiles)

        return from_here([count for count in (self.abreast, self.abreast // 2) if count > 1], first)

    def is_abreast(self, columns: int) -> bool:
        """Whether a tile of so many covers several panels."""
        return self.abreast > 1 and columns > self.widths[0]

    def panel(self, group: Expr, begin: Expr, end: Expr, column: Expr, columns: int) -> Stmt:
        # Narrow tiles of an open width do too little of the work to be worth a whole ladder each.
        is_minor = columns < self.widths[0] and len(self.widths) > 1
        heights = [*dict.fromkeys((self.heights[0], self.heights[-1]))] if is_minor else self.heights
        return self.tiles(begin, end, heights, lambda rows: self.tile(group, rows, column, columns))

    def tiles(self, begin: Expr, end: Expr, heights: Sequence[int], body: Callable[[Rows], Stmt]) -> Stmt:
        """Cover a block's rows."""

        def of_line(line: Expr, first: Expr, last: Expr) -> Stmt:
            before = ((0 if line is None else line * self.parts_in_line) - begin) * self.knobs.rows - self.origin
            in_block = last - first if line is None else (end - begin) * self.knobs.rows

            def tile(row: Expr, height: int) -> Stmt:
                return body(Rows(line, row, height, before + row, in_block))

            return self.nest.ladder("row", first, last, heights, tile)

        return self.lines(begin, end, of_line)

    def locator(self, group: Expr, rows: Rows, column: Expr) -> Locator:
        def locate(access: Access, i: Expr, j: Expr) -> Expr:
            return self.row_start(access, group, rows.line, rows.first + i) + (column + j) * access.strides[-1]

        return locate

    def order(self, sch: Schedule, width: int, unroll: int, dot: Dot | None = None) -> None:
        """Keep a tile's `sums` in registers. With a dot, their last axis is its depth."""
        block, lanes = sch.get_sblock("sums"), self.layout.lanes
        i, j, *steps = sch.get_loops(block)
        (*outer, last), within = (steps[:-1], steps[-1:]) if dot else (steps, [])
        passes, unrolled = sch.split(last, [None, unroll])
        vector, lane = sch.split(j, [None, lanes if width % lanes == 0 else width])
        sch.reorder(*outer, passes, unrolled, i, vector, lane, *within)
        for loop in (unrolled, i, vector):
            sch.unroll(loop)
        sch.vectorize(sch.get_loops(sch.decompose_reduction(block, [*outer, passes][0]))[-1])
        if dot:
            dot.schedule(sch, i, vector, lane, *within)
        else:
            sch.vectorize(lane)
        for loop in (*outer, passes):
            sch.annotate(loop, PASS_MARK, 1)

    def row_start(self, access: Access, group: Expr, line: Expr, row: Expr) -> Expr:
        """`row` counts within the line if there is one, and otherwise through all lines."""
        shape = self.layout.row_shape
        by_group, *by_row = access.strides[: 1 + len(shape)]
        if line is None:
            return group * by_group + flat_offset(row, shape, by_row)
        return group * by_group + flat_offset(line, shape[:-1], by_row[:-1]) + row * by_row[-1]

    def tile(self, group: Expr, rows: Rows, column: Expr, columns: int) -> Stmt:
        layout, knobs, problem, dot = self.layout, self.knobs, self.layout.problem, self.layout.dot
        line, row, rank = rows.line, rows.first, 1 + len(layout.row_shape)
        width = rounded_up(columns, layout.lanes) if isinstance(layout.columns, int) else columns
        if problem.w and width > columns:
            # Reading in place, the last panel moves back to end with the matrix.
            columns, column = width, layout.columns - width

        steps = [te.reduce_axis((0, extent), f"k{i}") for i, extent in enumerate(layout.steps)]
        within = te.reduce_axis((0, dot.depth), "within")
        *outer_steps, word = (*steps[1:], steps[0]) if layout.run_first else steps
        depth = [*outer_steps, word * dot.depth + within]

        def weight(j: Expr) -> Expr:
            if problem.w:
                return self.nest.readers[1](group, *depth, column + j)
            return self.weight(group, column, width, steps, within, j)

        def total(i: Expr, j: Expr) -> Expr:
            x = self.x(self.row_start(problem.x, group, line, row + i) + offset(depth, problem.x.strides[rank:]))
            return te.sum(problem.widened(x) * problem.widened(weight(j)), axis=[*steps, within])

        order, locate = (
            partial(self.order, width=width, unroll=knobs.unroll, dot=dot),
            self.locator(group, rows, column),
        )
        sums = te.compute((rows.height, width), total, "sums")
        if self.joined_width:
            stores = self.nest.store_joined_rows(rows.height, columns, self.joined_width, sums, locate)
        else:
            stores = self.nest.store_rows(rows.height, columns, self.machine.vector_bytes, sums, locate)
        tile = self.nest.tile(stores, order)
        if self.is_abreast(columns):
            return with_scalar_quotients(tile)
        if not knobs.prefetch:
            return tile
        if self.fetches_results and rows.height == knobs.rows:
            tile = self.nest.prefetching_results(tile, rows.height, columns, locate)
        each = math.prod(layout.packing(knobs).depth)
        return self._prefetching(tile, rows, (self._columns_before(group) + column + self.beside) * each, each * width)

    def _columns_before(self, group: Expr) -> Expr:
        return group * ceil_div(self.layout.columns, self.layout.padding) * self.layout.padding

    def weight(self, group: Expr, column: Expr, width: int, steps: Sequence[Expr], within: Expr, j: Expr) -> Expr:
        """The packed one for column `j` of a tile of that width, which starts at `column`."""
        if self.is_abreast(width):
            width = self.widths[0]
            column, j = column + j // width * width, j % width
        dot, extents, first = self.layout.dot, self.layout.steps, column
        if packing := self.layout.problem.packing:
            (first, width), extents = packing.panel_of(column), (*extents[:-1], packing.depth[-1] // dot.depth)
            j = column - first + j
        panel = (self._columns_before(group) + first) * (math.prod(extents) * dot.depth)
        step = offset(steps, dense_strides(extents))
        return self.w(panel + step * (width * dot.depth) + dot.position(j, within, width))

    @property
    def beside(self) -> int:
        """The other columns of a stored panel. Each strip fetches its share of the next, as that lies in memory."""
        return max(self.layout.stored_width(self.knobs.vectors) - self.widths[0], 0)

    def _prefetching(self, tile: Stmt, rows: Rows, panel: Expr, size: int) -> Stmt:
        """The tiles of a block take turns to fetch the panel after the one of `size` weights that starts at `panel`."""
        nest, layout, knobs, (line, row, height, *_) = self.nest, self.layout, self.knobs, rows
        in_block = knobs.block if self.by_parts else min(knobs.block, ceil_div(layout.rows, knobs.rows))
        is_single_row, streams = height == 1 < knobs.rows, streams_to_a_lone_tile(self.machine)
        if is_single_row and not streams:
            return tile
        streams &= not self.beside
        if streams and (in_block == 1 or is_single_row):  # it needs them at once
            return nest.prefetching(tile, self.w, panel + min(size, _STREAM_AHEAD), size, cache=1)
        if self.by_parts:

            def by_rows(ahead: Expr, each: Expr) -> Stmt:
                def fetching(longest: int) -> Stmt:
                    return nest.prefetching(tile, self.w, panel + ahead + rows.before * each, height * each, 2, longest)

                # Spare fetches slow a tile down, but a few tiles that fetch too little wait for memory.
                if not self.has_far_weights:
                    return fetching(size // _FEW_TILES)
                if height < knobs.rows:
                    return fetching(size)
                are_few = rows.in_block < _FEW_TILES * knobs.rows
                return first_that_holds(
                    [(are_few, lambda: fetching(size)), (True, lambda: fetching(size // _FEW_TILES))]
                )

            ahead = tirx.Select(rows.in_block <= knobs.rows, min(size, _STREAM_AHEAD), size) if streams else size
            return nest.lets([ahead, tirx.truncdiv(int32(size), rows.in_block)], by_rows)
        first_row = row if line is None else line * layout.row_shape[-1] + row
        turn = tirx.truncmod(tirx.truncdiv(first_row + (knobs.rows - 1), knobs.rows), in_block)
        share = ceil_div(size, in_block)
        return self.nest.prefetching(tile, self.w, panel + size + turn * share, share, cache=2)


def streams_to_a_lone_tile(machine: Cpu) -> bool:
    """A tile that loads whole cache lines would double its loads, for a stream that the core foresees."""
    return machine.vector_bytes < 64


def _joined_width(layout: ProductLayout, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> int:
    """The results that fill a register, if they are of several whole rows. Narrowing them together halves the work."""
    epilogue, columns = workload.epilogue, layout.columns
    widest = machine.vector_bytes // epilogue.output.dtype.bytes
    is_even = layout.groups == 1 and (knobs.by_line or len(layout.row_shape) == 1)
    is_short = columns == knobs.vectors * machine.lanes and columns < widest and widest % columns == 0
    sides_fit = all(side.strides[-2:] in ((0, 0), (0, 1), (columns, 1)) for side in epilogue.operands)
    return widest if is_even and is_short and sides_fit and epilogue.output.strides[-2:] == (columns, 1) else 0


def _widths(layout: ProductLayout, knobs: ProductKnobs) -> list[int]:
    """Of the tiles for open columns. Fixed ones need only the first, and one for what is left."""
    sizes = sorted({knobs.vectors * layout.lanes, layout.lanes, min(4, layout.lanes), 1}, reverse=True)
    return sizes[: max(2, 1 + sum(size > least(layout.columns) for size in sizes)) if is_open(layout.columns) else 1]


def _parts(extent: Expr, size: int) -> Expr:
    return max(extent // size, 1) if isinstance(extent, int) else tirx.max(tirx.truncdiv(extent, size), 1)


def _elements(parts: Range, extent: Expr, size: int) -> list[Expr]:
    """Where a range of parts begins and ends."""
    return [tirx.Select(tirx.EQ(part, _parts(extent, size)), int32(extent), part * size) for part in parts]
