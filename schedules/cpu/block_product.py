"""Products of bytes with narrow weights, which are summed in integers within each block and in floats across them."""

from functools import partial

from tvm import te, tirx

from opkiln.schedules.cpu.dot import Dot
from opkiln.schedules.cpu.encoded_panels import Panel
from opkiln.schedules.cpu.encoded_product import (
    STREAM_AHEAD_BYTES,
    EncodedBuilder,
    EncodedTiles,
    starting_from,
)
from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.cpu.nests import LINE_BYTES
from opkiln.schedules.cpu.product_nest import ProductKnobs, Rows
from opkiln.schedules.intrinsics import int32, load_at, prefetch, sequence
from opkiln.schedules.kernel import PrimFunc, Stmt
from opkiln.schedules.problems import BlockProduct, Expr, Product, Workload
from opkiln.schedules.sizes import ceil_div
from opkiln.targets.machines import Cpu

_TURNS_TO_FETCH = 2  # tiles that fetch the next panel between them


class BlockTiles(EncodedTiles):
    name = "block_product"
    solves = BlockProduct

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        return None

    def dot(self, problem: Product, machine: Cpu) -> Dot:
        kind = instructions_of(machine).block_dot
        assert kind
        return kind(problem, machine)

    def schedule(self, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> PrimFunc:
        return _BlockBuilder(self.layout(workload, machine), workload, machine, knobs).function()


class _BlockBuilder(EncodedBuilder):
    def tile(self, group: Expr, rows: Rows, column: Expr, columns: int) -> Stmt:
        """Panels that are abreast take turns, block by block, since registers hold the operands of only one."""
        nest, each = self.nest, min(columns, self.widths[0])
        count, width = columns // each, self.panel_at(group, column, each).width
        totals = nest.scratch("totals", rows.height * count * width)
        offsets = nest.buffer_of(nest.seen_as(nest.operands[3], "int32"))

        def total(i: Expr, j: Expr) -> Expr:
            return totals(i * width + j)

        def block(number: Expr, turn: Expr) -> Stmt:
            panel, start = self.panel_at(group, column + turn * width, each), turn * width
            sums, term = self._sums(group, rows, panel, number), partial(self._term, group, rows, panel, number)
            added = self.keeping(rows.height, width, lambda i, j: total(i, start + j) + term(sums, i, j), totals, start)
            order = partial(self.order, width=width, unroll=1, dot=self.layout.dot)
            # The offset takes the middle level off every weight.
            tile = starting_from(
                nest.tile([added], order), lambda i, j: load_at(offsets, self._place(group, rows, i, number))
            )
            return sequence([*self._fetches(rows, panel, number), tile])

        zeros = self.kept(rows.height, count * width, lambda i, j: tirx.const(0, "float32"), totals)
        blocks = nest.loop(
            "block", self.panels.rows[1], lambda number: nest.loop("turn", count, partial(block, number))
        )
        finished = nest.tile(self.stores(total, group, rows, column, columns))
        return sequence([zeros, blocks, finished])

    def _place(self, group: Expr, rows: Rows, i: Expr, block: Expr) -> Expr:
        """Of the step and the offset of a row's block."""
        problem = self.layout.problem
        assert isinstance(problem, BlockProduct)
        return self.row_start(problem.steps, group, rows.line, rows.first + i) + block

    def _sums(self, group: Expr, rows: Rows, panel: Panel, block: Expr) -> te.Tensor:
        panels, depth = self.panels, self.layout.dot.depth
        size, bits, each = panels.encoding.block, panels.encoding.bits, panels.steps_in_row
        step, within = te.reduce_axis((0, size // depth), "k"), te.reduce_axis((0, depth), "within")
        row = block * (size // each) + step * (depth // each) + tirx.truncdiv(within, each)
        shift = tirx.truncmod(within, 4) * 8 + tirx.truncdiv(tirx.truncmod(within, each), 4) * bits

        def total(i: Expr, j: Expr) -> Expr:
            start = self.row_start(self.layout.problem.x, group, rows.line, rows.first + i)
            x = self.x(start + block * size + step * depth + within).astype("int32")
            level = self.parts[0](panels.place(0, panel, row, j)) >> shift & 2**bits - 1
            return te.sum(x * level, axis=[step, within])

        return te.compute((rows.height, panel.width), total, "sums")

    def _term(self, group: Expr, rows: Rows, panel: Panel, block: Expr, sums: te.Tensor, i: Expr, j: Expr) -> Expr:
        panels, value = self.panels, sums(i, j).astype("float32")
        step, offset = (operand(self._place(group, rows, i, block)) for operand in self.nest.operands[2:])
        if panels.encoding.zero_points:
            zero = panels.zero_point(self.parts, panel, block, j).astype("float32")
            value += (zero * (1 / panels.encoding.middle) - 1.0) * offset.astype("float32")
        return value * (panels.scale(self.parts, panel, block, j) * step)

    def _fetches(self, rows: Rows, panel: Panel, block: Expr) -> list[Stmt]:
        """A low tile may be alone, and streams. Taller ones take turns to fetch the next panel."""
        panels, panel, fetches = self.panels, self.to_fetch(panel), list[Stmt]()
        for part, buffer in enumerate(map(self.nest.buffer_of, self.parts) if self.knobs.prefetch else []):
            each, gap = panels.rows[part] // panels.rows[1], LINE_BYTES // panels.types[part].bytes
            start, lines = panels.place(part, panel, block * each, 0), ceil_div(each * panel.width, gap)
            if rows.height <= max(1, self.knobs.rows // 2):
                ahead = STREAM_AHEAD_BYTES // LINE_BYTES // (4 if part else 1)
                fetches += [prefetch(load_at(buffer, start + (ahead + line) * gap), 1) for line in range(lines)]
                continue
            turn = tirx.truncmod(tirx.truncdiv(int32(rows.before), self.knobs.rows), _TURNS_TO_FETCH)
            count = ceil_div(lines, _TURNS_TO_FETCH)
            first = start + panels.rows[part] * panel.width + (turn * count * gap if lines > 1 else 0)
            fetches += [prefetch(load_at(buffer, first + line * gap), 2) for line in range(count)]
        return fetches
