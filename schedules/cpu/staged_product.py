"""Products with many rows, of weights that were packed for a deeper dot instruction than this machine has.

Each strip of a panel is rearranged onto the stack once for a block of rows, whose tiles then run as on weights of their
own. One or two rows, of an open number, would not repay that, and read the strip where it lies.
"""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np
from tvm import tirx

from opkiln.schedules.addressing import offset
from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.cpu.nests import first_that_holds, tiles_to_cover
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.cpu.product_nest import ProductBuilder, ProductKnobs, ProductLayout
from opkiln.schedules.cpu.rewrites import use_dot
from opkiln.schedules.intrinsics import int32, load_at, sequence, shuffle, splat, store
from opkiln.schedules.kernel import PrimFunc, Stmt
from opkiln.schedules.packings import Packing
from opkiln.schedules.problems import Expr, Workload
from opkiln.schedules.sizes import dense_strides, is_open, least, rounded_up
from opkiln.targets.machines import Cpu

_MOST_STAGED_BYTES = 48 << 10
_FEW_ROWS = 2
_STAGING_CYCLES = 3  # for a vector of stored weights, each time that its words are halved


def _stored(layout: ProductLayout) -> Packing:
    assert layout.problem.packing
    return layout.problem.packing


class StagedTiles(ProductTiles):
    name = "staged_product"

    def layout(self, workload: Workload, machine: Cpu) -> ProductLayout:
        layout = super().layout(workload, machine)
        return replace(layout, dot=instructions_of(machine).dot(replace(layout.problem, packing=None)))

    def can_read(self, layout: ProductLayout, machine: Cpu) -> bool:
        packing, dot = _stored(layout), layout.dot
        in_place = replace(layout, dot=instructions_of(machine).dot(layout.problem))
        return super().can_read(in_place, machine) and dot.word < packing.word and packing.depth[-1] % dot.depth == 0

    def _tiles(self, layout: ProductLayout, machine: Cpu) -> list[ProductKnobs]:
        vector_bytes = math.prod(_stored(layout).depth) * layout.lanes * layout.dot.weight_type.bytes
        return [tile for tile in super()._tiles(layout, machine) if tile.vectors * vector_bytes <= _MOST_STAGED_BYTES]

    def _cost(self, layout: ProductLayout, machine: Cpu, knobs: ProductKnobs) -> float:
        packing, blocks = _stored(layout), math.ceil(tiles_to_cover(layout.rows, knobs.rows * knobs.block))
        vectors = math.prod(packing.depth) * layout.columns / machine.vector_bytes
        halvings = math.log2(packing.word // layout.dot.word)
        return super()._cost(layout, machine, knobs) + blocks * vectors * halvings * _STAGING_CYCLES

    def pack(self, workload: Workload, machine: Cpu, knobs: ProductKnobs, weights: np.ndarray) -> np.ndarray:
        return ProductTiles().pack(workload, machine, knobs, weights)

    def use_instructions(self, workload: Workload, machine: Cpu, body: Stmt) -> Stmt:
        return use_dot(ProductTiles().use_instructions(workload, machine, body), self.layout(workload, machine).dot)

    def schedule(self, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> PrimFunc:
        return _StagingBuilder(self.layout(workload, machine), workload, machine, knobs).function()


class _StagingBuilder(ProductBuilder):
    def __init__(self, layout: ProductLayout, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> None:
        super().__init__(layout, workload, machine, knobs)
        self.packing, may_be_few = _stored(layout), is_open(layout.rows) and least(layout.rows) <= _FEW_ROWS
        self.are_few = int32(self.layout.rows) <= _FEW_ROWS if may_be_few else False
        self.source = self.nest.buffer_of(self.nest.seen_as(self.w, self.packing.dtype))
        self.strip = self.nest.scratch("strip", math.prod(self.packing.depth) * self.widths[0], layout.dot.weight_type)
        self.abreast = 1  # the stack holds a single strip
        self.in_place = copy(self)
        self.in_place.layout = replace(self.layout, dot=instructions_of(machine).dot(layout.problem))
        self.in_place.knobs = replace(knobs, unroll=1)

    def weight(self, group: Expr, column: Expr, width: int, steps: Sequence[Expr], within: Expr, j: Expr) -> Expr:
        dot, (*outer, run) = self.layout.dot, self.packing.depth
        if dot.word == self.packing.word:
            return super().weight(group, column, width, steps, within, j)
        step = offset(steps, dense_strides((*outer, run // dot.depth)))
        return self.strip(step * (width * dot.depth) + dot.position(j, within, width))

    def panel(self, group: Expr, begin: Expr, end: Expr, column: Expr, columns: int) -> Stmt:
        def row_by_row() -> Stmt:
            return self.tiles(begin, end, [1], lambda rows: self.in_place.tile(group, rows, column, columns))

        def staged() -> Stmt:
            width = rounded_up(columns, self.layout.lanes)
            tiles = ProductBuilder.panel(self, group, begin, end, column, columns)
            return sequence([self._rearranged(group, column, width), tiles])

        return first_that_holds([(self.are_few, row_by_row), (True, staged)])

    def _rearranged(self, group: Expr, column: Expr, width: int) -> Stmt:
        """Each row of the stored words becomes several rows of the dot's own."""
        packing, dot, depth = self.packing, self.layout.dot, math.prod(self.packing.depth)
        (first, stored_width), count = packing.panel_of(column), width * packing.word
        start = (group * packing.columns + first) * depth + (column - first) * packing.word
        order = np.arange(count).reshape(width, -1, dot.word).swapaxes(0, 1).ravel()

        def row(number: Expr) -> Stmt:
            words = load_at(self.source, start + number * (stored_width * packing.word), count)
            if dot.weight_type == packing.dtype:
                values = shuffle([words], order.tolist())
            else:  # this way no byte leaves its word, which spares shuffles across a register's halves
                doubled = tirx.reinterpret(f"int16x{count}", shuffle([words], order.repeat(2).tolist()))
                values = doubled >> splat(8, "int16", count)
            return store(load_at(self.nest.buffer_of(self.strip), number * count, count), values)

        return self.nest.loop("row", depth // packing.word, row)
