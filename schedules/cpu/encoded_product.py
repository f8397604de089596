"""Float products whose weights stay narrow in memory.

A few rows decode them in registers. Many rows share the decoding: it goes to the stack, a piece of a panel at a time,
and each tile's sums wait there for the next piece. Both add the same terms in the same order.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import tvm_ffi
from tvm import te, tirx

from opkiln.schedules.addressing import flat_offset, offset
from opkiln.schedules.cpu.dot import Dot
from opkiln.schedules.cpu.encoded_panels import EncodedPanels, Panel
from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.cpu.nests import Store, first_that_holds
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.cpu.product_nest import ProductBuilder, ProductKnobs, ProductLayout, Rows
from opkiln.schedules.cpu.rewrites import with_scalar_quotients
from opkiln.schedules.encodings import EncodedArray
from opkiln.schedules.intrinsics import constant_of, int32, load_at, sequence, store
from opkiln.schedules.kernel import Kernel, PrimFunc, Stmt, Tensor
from opkiln.schedules.packings import Packing
from opkiln.schedules.problems import Expr, Product, Workload
from opkiln.schedules.sizes import ceil_div, dense_strides, least, most, rounded_up
from opkiln.targets.machines import Cpu

_FEW_ROWS = 4  # more of them share the decoding
_MOST_ROWS_IN_BLOCK = 128  # whose sums wait on the stack
_MOST_VECTORS = 4  # each needs a register for its scales
_PIECE_BYTES = 24 << 10  # shorter ones move their sums more often, and longer ones were no faster
STREAM_AHEAD_BYTES = 2048


@dataclass(frozen=True)
class EncodedLayout(ProductLayout):
    def is_in_parts(self, knobs: ProductKnobs) -> bool:
        """A block of parts has a bounded number of rows, where a line may have any."""
        return True

    def panels_abreast(self, machine: Cpu, vectors: int) -> int:
        """Turning levels into floats takes longer than reading them, and leaves no registers for more panels."""
        assert self.problem.encoding
        decodes_levels = self.problem.encoding.scales and self.problem.x.dtype.is_float
        return 1 if decodes_levels else super().panels_abreast(machine, vectors)

    def step_bytes(self, knobs: ProductKnobs, vectors: int) -> int:
        assert self.problem.encoding
        return vectors * self.lanes * self.dot.depth * self.problem.encoding.bits // 8


def panels_of(layout: ProductLayout, machine: Cpu) -> EncodedPanels:
    problem = layout.problem
    assert problem.encoding
    in_words = problem.encoding.bits < 8 or problem.x.dtype.is_integer
    in_words |= bool(problem.packing and problem.packing.word > 1 and problem.encoding.block % 4 == 0)
    sizes = layout.groups, math.prod(problem.depth), layout.columns, layout.padding
    return EncodedPanels(problem.encoding, *sizes, in_words, instructions_of(machine).widens_halves)


def _of_encoded(packing: Packing, panels: EncodedPanels) -> Packing:
    return replace(packing, dtype=panels.encoding.dtype, word=panels.steps_in_row, depth=(panels.depth,))


class EncodedTiles(ProductTiles):
    name = "encoded_product"

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        problem = workload.problem_of(Product)
        return None if problem.encoding and problem.x.dtype.is_float else "its weights are not narrow floats"

    def dot(self, problem: Product, machine: Cpu) -> Dot:
        return instructions_of(machine).dot(problem)

    def layout(self, workload: Workload, machine: Cpu) -> ProductLayout:
        problem, (groups, *rows, columns) = workload.problem_of(Product), workload.shape
        dot = self.dot(problem, machine)
        return EncodedLayout(groups, tuple(rows), columns, problem, dot, machine.lanes, False, _MOST_ROWS_IN_BLOCK)

    def _tiles(self, layout: ProductLayout, machine: Cpu) -> list[ProductKnobs]:
        # A block shares the decoding, so its rows may fill more of the second cache than those of plain weights.
        rows = machine.l2_bytes * 3 // 4 // (math.prod(layout.problem.depth) * layout.problem.x.dtype.bytes)
        return [
            replace(tile, block=min(max(rows // tile.rows, 1), layout.most_tiles(tile.rows)), prefetch=True)
            for tile in super()._tiles(layout, machine)
            if tile.vectors <= _MOST_VECTORS
        ]

    def candidate_knobs(self, workload: Workload, machine: Cpu) -> Iterator[ProductKnobs]:
        tiles = self._tiles(self.layout(workload, machine), machine)
        yield from tiles[:8]
        yield from (replace(tile, prefetch=False) for tile in tiles[:2])

    def pack(self, workload: Workload, machine: Cpu, knobs: ProductKnobs, weights: np.ndarray) -> np.ndarray:
        panels = panels_of(layout := self.layout(workload, machine), machine)
        flat = weights.reshape(panels.groups, panels.depth, panels.columns)
        assert isinstance(flat, EncodedArray)
        return panels.pack(flat, layout.stored_width(knobs.vectors))

    def packing(self, kernel: Kernel) -> Packing:
        assert isinstance(kernel.machine, Cpu)
        layout = self.layout(kernel.workload, kernel.machine)
        return _of_encoded(layout.packing(kernel.knobs_of(ProductKnobs)), panels_of(layout, kernel.machine))

    def can_read(self, layout: ProductLayout, machine: Cpu) -> bool:
        packing = layout.problem.packing
        assert packing
        return packing == _of_encoded(packing, panels_of(layout, machine)) and packing.columns % layout.lanes == 0

    def schedule(self, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> PrimFunc:
        return _DecodingBuilder(self.layout(workload, machine), workload, machine, knobs).function()


class EncodedBuilder(ProductBuilder):
    """What the products of narrow weights share: their panels' parts, and sums that are kept beside the tiles."""

    def __init__(self, layout: ProductLayout, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> None:
        super().__init__(layout, workload, machine, knobs)
        self.panels = panels_of(layout, machine)
        self.parts = [self.nest.seen_as(self.w, dtype) for dtype in self.panels.types]

    def panel_at(self, group: Expr, column: Expr, columns: int) -> Panel:
        lanes, of_group = self.layout.lanes, group * self.panels.padded_columns
        panel = Panel(of_group + column, rounded_up(columns, lanes))
        if self.is_abreast(columns):
            return replace(panel, each=self.widths[0])
        if packing := self.layout.problem.packing:
            first, width = packing.panel_of(column)
            return replace(panel, whole=Panel(of_group + first, width))
        return panel

    def to_fetch(self, panel: Panel) -> Panel:
        """What to fetch ahead of. A strip needs all of its stored panel at once, so it takes a share of the next."""
        return Panel(panel.first + (self.beside + self.widths[0] if self.beside else 0), panel.width)

    def kept(self, rows: int, width: int, value: Callable[[Expr, Expr], Expr], into: Tensor, start: Expr = 0) -> Stmt:
        """Write rows of floats to an array on the stack."""
        return self.nest.tile([self.keeping(rows, width, value, into, start)])

    def keeping(
        self, rows: int, width: int, value: Callable[[Expr, Expr], Expr], into: Tensor, start: Expr = 0
    ) -> Store:
        lanes = self.layout.lanes
        return self.nest.keep(
            into,
            (rows, width // lanes, lanes),
            lambda i, vector, lane: value(i, vector * lanes + lane),
            lambda i, vector, lane: start + i * width + vector * lanes + lane,
        )

    def stores(self, sums: Tensor, group: Expr, rows: Rows, column: Expr, columns: int) -> list[Store]:
        locate = self.locator(group, rows, column)
        return self.nest.store_rows(rows.height, columns, self.machine.vector_bytes, sums, locate)


def starting_from(tile: Stmt, value: Callable[[Expr, Expr], Expr]) -> Stmt:
    """With these in place of the zeros that its sums start from. A tensor expression's own start can read nothing."""

    def started(node: Stmt) -> Stmt:
        is_start = node.buffer.name == "sums" and constant_of(node.value) == 0
        return tirx.BufferStore(node.buffer, value(*node.indices), node.indices) if is_start else node

    return tvm_ffi.structural_map(tile, (tirx.BufferStore, started))


class _DecodingBuilder(EncodedBuilder):
    def __init__(self, layout: ProductLayout, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> None:
        super().__init__(layout, workload, machine, knobs)
        self.run = layout.problem.depth[-1]
        self.together = self.panels.steps_together(self.run, 4)  # are decoded for a piece
        self.few_heights = [height for height in self.heights if height <= _FEW_ROWS]
        # A microcontroller has no stack for pieces, and no cache that would make them quick to read.
        has_room = machine.vector_registers >= 16 and machine.lanes > 1
        if most(layout.rows) <= _FEW_ROWS or not has_room:
            self.few_heights, self.are_few = self.heights, True
        else:
            may_be_few = least(layout.rows) <= _FEW_ROWS and self.few_heights
            self.are_few = int32(self.layout.rows) <= _FEW_ROWS if may_be_few else False

    def panel(self, group: Expr, begin: Expr, end: Expr, column: Expr, columns: int) -> Stmt:
        def in_registers() -> Stmt:
            return self.tiles(begin, end, self.few_heights, lambda rows: self.tile(group, rows, column, columns))

        by_pieces = partial(self._by_pieces, group, begin, end, column, columns)
        return first_that_holds([(self.are_few, in_registers), (True, by_pieces)])

    def _x(self, group: Expr, rows: Rows, i: Expr, run: Expr, step: Expr) -> Expr:
        """At a step along one of the depth's runs."""
        x, outer = self.layout.problem.x, self.layout.problem.depth[:-1]
        start = flat_offset(run, outer, x.strides[-1 - len(outer) : -1]) if outer else 0
        return self.x(self.row_start(x, group, rows.line, rows.first + i) + start + step * x.strides[-1])

    def tile(self, group: Expr, rows: Rows, column: Expr, columns: int) -> Stmt:
        panels, panel, each = self.panels, self.panel_at(group, column, columns), self.panels.steps_in_row
        size, together = panels.encoding.block or self.run, panels.steps_together(self.run, 2)
        extents = (panels.depth // self.run, self.run // size, size // together, together)
        run, block, _, within = steps = [te.reduce_axis((0, n), f"k{i}") for i, n in enumerate(extents)]
        row = offset(steps[:3], dense_strides(extents[:3])) * (together // each) + (0 if panels.in_words else within)

        def total(i: Expr, j: Expr) -> Expr:
            x = self._x(group, rows, i, run, offset(steps[1:], dense_strides(extents[1:])))
            return te.sum(x * panels.weight(self.parts, panel, run * extents[1] + block, row, within, j), axis=steps)

        sums = te.compute((rows.height, panel.width), total, "sums")
        order = partial(self.order, width=panel.width, unroll=together)
        tile = self.nest.tile(self.stores(sums, group, rows, column, columns), order)
        if panel.each:
            return with_scalar_quotients(tile)
        if not self.knobs.prefetch:
            return tile
        start, length = self._words(panel, 0, panels.depth)
        return self.nest.prefetching(tile, self.w, start + STREAM_AHEAD_BYTES // 4, length, cache=1)

    def _words(self, panel: Panel, first: Expr, steps: int) -> tuple[Expr, int]:
        """About where those steps of a panel's weights start and how long they are, in floats."""
        weights_in_word = 32 // self.panels.encoding.bits
        start = int32(self.to_fetch(panel).first * self.panels.depth + first * panel.width)
        return tirx.truncdiv(start, weights_in_word), ceil_div(steps * panel.width, weights_in_word)

    @cached_property
    def piece_steps(self) -> int:
        """A divisor of the run if there is a long one, since a shorter last piece is more code."""
        grain = math.lcm(self.together, self.layout.dot.depth)
        longest = max(min(_PIECE_BYTES // (4 * self.widths[0]), self.run) // grain, 1) * grain
        return next((steps for steps in range(longest, longest // 2, -grain) if self.run % steps == 0), longest)

    @cached_property
    def stack(self) -> "_Stack":
        # A line's last part has a tile more than the others. The first tile's room holds zeros to start from.
        nest, knobs, width = self.nest, self.knobs, self.widths[0]
        lines = 1 + ceil_div(knobs.block, max(self.least_line // knobs.rows, 1)) if knobs.by_line else 1
        rows = knobs.rows * (1 + knobs.block) + (knobs.rows + 1) * min(lines, knobs.block)
        counter = load_at(nest.buffer_of(nest.scratch("next_row", 1, "int32")), 0)
        return _Stack(nest.scratch("piece", self.piece_steps * width), nest.scratch("sums", rows * width), counter)

    def _by_pieces(self, group: Expr, begin: Expr, end: Expr, column: Expr, columns: int) -> Stmt:
        nest, knobs, panel = self.nest, self.knobs, self.panel_at(group, column, columns)
        together, steps = self.together, self.piece_steps
        stack = self.stack

        def piece(run: Expr, first: Expr, steps: int) -> Stmt:
            def decode(number: Expr) -> Stmt:
                start = run * self.run + first + number * together
                return self._decoded(panel, start, together, stack.weights, number * together * panel.width)

            def tile(rows: Rows) -> Stmt:
                return self._tile_of_piece(group, rows, column, columns, _Piece(run, first, steps))

            reset = store(stack.next_row, int32(knobs.rows))
            return sequence(
                [nest.loop("row", steps // together, decode), reset, self.tiles(begin, end, self.heights, tile)]
            )

        def pieces(run: Expr) -> Stmt:
            whole, rest = divmod(self.run, steps)
            loop = nest.loop("piece", whole, lambda number: piece(run, number * steps, steps))
            return sequence([loop, *([piece(run, whole * steps, rest)] if rest else [])])

        zeros = self.kept(knobs.rows, panel.width, lambda i, j: tirx.const(0, "float32"), stack.sums)
        return sequence([zeros, nest.loop("run", self.panels.depth // self.run, pieces)])

    def _decoded(self, panel: Panel, start: Expr, steps: int, into: Tensor, at: Expr) -> Stmt:
        panels = self.panels

        def statement(row: Expr, block: Expr) -> Stmt:
            def weight(step: Expr, j: Expr) -> Expr:
                return panels.weight(self.parts, panel, block, row if panels.in_words else row + step, step, j)

            return self.kept(steps, panel.width, weight, into, at)

        lengths = panels.steps_in_row, panels.encoding.block or panels.depth
        return self.nest.lets([tirx.truncdiv(int32(start), length) for length in lengths], statement)

    def _tile_of_piece(self, group: Expr, rows: Rows, column: Expr, columns: int, piece: "_Piece") -> Stmt:
        nest, dot, panel = self.nest, self.layout.dot, self.panel_at(group, column, columns)
        stack, width, done = self.stack, panel.width, int32(piece.run * self.run + piece.first)

        def summed(own: Expr, earlier: Expr) -> Stmt:
            word, within = te.reduce_axis((0, piece.steps // dot.depth), "k"), te.reduce_axis((0, dot.depth), "within")
            step = word * dot.depth + within

            def total(i: Expr, j: Expr) -> Expr:
                x = self._x(group, rows, i, piece.run, piece.first + step)
                return te.sum(x * stack.weights(step * width + j), axis=[word, within])

            sums = te.compute((rows.height, width), total, "sums")
            order = partial(
                self.order, width=width, unroll=math.gcd(piece.steps // dot.depth, self.knobs.unroll), dot=dot
            )
            tile = nest.tile([self.keeping(rows.height, width, sums, stack.sums, own)], order)
            tile = starting_from(tile, lambda i, j: load_at(nest.buffer_of(stack.sums), earlier + i * width + j))
            finished = self.stores(lambda i, j: stack.sums(own + i * width + j), group, rows, column, columns)
            is_last = tirx.EQ(done + piece.steps, self.panels.depth)
            return sequence(
                [
                    self._fetching_next(tile, rows, panel, done, piece.steps) if self.knobs.prefetch else tile,
                    tirx.IfThenElse(is_last, nest.tile(finished), None),
                    store(stack.next_row, stack.next_row + rows.height),
                ]
            )

        own = stack.next_row * width
        return nest.lets([own, tirx.Select(tirx.EQ(done, 0), int32(0), own)], summed)

    def _fetching_next(self, tile: Stmt, rows: Rows, panel: Panel, done: Expr, steps: int) -> Stmt:
        """Each tile of a block fetches its share of the next piece."""
        start, length = self._words(panel, done + steps, steps)

        def share(start: Expr, each: Expr) -> Stmt:
            longest = length * rows.height // max(self.knobs.rows, 2 * _FEW_ROWS)
            return self.nest.prefetching(
                tile, self.w, start + rows.before * each, rows.height * each, 2, max(longest, 1)
            )

        return self.nest.lets([start, tirx.truncdiv(int32(length), rows.in_block) + 1], share)


@dataclass(frozen=True)
class _Piece:
    run: Expr
    first: Expr  # step within the run
    steps: int


@dataclass(frozen=True)
class _Stack:
    weights: Tensor  # a piece
    sums: Tensor  # tiles may overlap, so each has rows of its own here, in the order in which they run
    next_row: Expr
