"""Matrix products and dense, grouped and pointwise convolutions: a tile of rows by vectors of columns in registers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.cpu.nests import rungs, tiles_to_cover
from opkiln.schedules.cpu.product_nest import (
    SHARES,
    ProductBuilder,
    ProductKnobs,
    ProductLayout,
    streams_to_a_lone_tile,
)
from opkiln.schedules.cpu.rewrites import use_dot
from opkiln.schedules.kernel import Family, Kernel, PrimFunc, Stmt, Tasks
from opkiln.schedules.packings import Packing
from opkiln.schedules.problems import Problem, Product, Workload
from opkiln.schedules.sizes import Size, ceil_div, is_open, least, most, typical
from opkiln.targets.machines import Cpu, Machine

_MOST_ROWS_TO_PREFETCH_FOR = 1024
_ROWS_PAST_A_DEEP_PANEL = 512
_SECOND_CACHE_BYTES_A_CYCLE = 18
_DIVISION_CYCLES = 12  # by a number that only a call knows
_AMPLE_COLUMNS = 192  # open ones get a tile for as many, since the ladder serves fewer


def is_bound_by_weights(rows: Size, weights: int) -> bool:
    """Whether each weight is used so few times, or comes from so far, that it should be kept narrow."""
    if is_open(rows) and least(rows) <= 8 and weights >= 1 << 17:  # such as a decoder's, for its single tokens
        return True
    return typical(rows) <= 8 or (typical(rows) <= 64 and weights >= 1 << 19)


class ProductTiles(Family):
    name = "product"
    solves: ClassVar[type[Problem]] = Product
    takes_open_sizes = True

    def layout(self, workload: Workload, machine: Cpu) -> ProductLayout:
        problem, (groups, *row_shape, columns) = workload.problem_of(Product), workload.shape
        # Weights that arrive at run time are read in place, so a vector cannot be wider than they are.
        lanes = min(machine.lanes, most(columns)) if problem.w else machine.lanes
        (*outer, run), strides, dot = problem.depth, problem.x.strides, instructions_of(machine).dot(problem)
        is_free = bool(outer) and not problem.w and not problem.packing
        run_first = is_free and most(strides[len(row_shape)]) < most(run * strides[-1]) <= 24
        return ProductLayout(groups, tuple(row_shape), columns, problem, dot, lanes, run_first)

    def _cost(self, layout: ProductLayout, machine: Cpu, knobs: ProductKnobs) -> float:
        """Modelled cycles."""
        instructions, steps = instructions_of(machine), typical(math.prod(layout.steps))
        tiles, divisions = tiles_to_cover(layout.line(knobs.by_line), knobs.rows), 0
        if knobs.by_line:
            # As many rows as without lines, in open shapes too, so that the two compare.
            tiles *= tiles_to_cover(layout.rows, 1) / tiles_to_cover(layout.line(True), 1)
        elif len(layout.row_shape) > 1:
            divisions = knobs.rows * (4 + _DIVISION_CYCLES * sum(map(is_open, layout.row_shape[1:])))

        def panel(vectors: int) -> float:
            step = layout.dot.cycles(knobs.rows, vectors)
            step_bytes = layout.step_bytes(knobs, vectors)
            if tiles > 1 and step_bytes * steps > machine.l1_bytes:
                step = max(step, step_bytes / _SECOND_CACHE_BYTES_A_CYCLE)
            epilogue = instructions.epilogue_cycles(sums := knobs.rows * vectors) + sums * layout.dot.finishing_cycles
            return tiles * (steps * step + epilogue + divisions + 8)

        if is_open(layout.columns):
            return min(most(layout.columns), _AMPLE_COLUMNS) / knobs.vectors * panel(knobs.vectors)
        whole, rest = layout.panels(knobs.vectors)
        return whole * panel(knobs.vectors) + (panel(ceil_div(rest, layout.lanes)) if rest else 0)

    def _with_defaults(
        self, layout: ProductLayout, machine: Cpu, rows: int, vectors: int, by_line: bool
    ) -> ProductKnobs:
        sizes = (layout.groups, math.prod(layout.problem.depth), layout.columns)
        groups, depth, columns = (max(typical(size), 1) for size in sizes)
        weight_bytes = depth * columns * layout.dot.weight_type.bytes
        tile_bytes = rows * depth * layout.problem.x.dtype.bytes
        # Weights that fit the first cache are swept for each tile of rows. Larger ones are read once for each
        # block of rows that fits the second.
        block = max(1, machine.l2_bytes // 2 // tile_bytes)
        if weight_bytes * layout.stored_width(vectors) // columns > machine.l2_bytes // 3:
            # Two such panels leave no room for rows. One stays, while many rows stream past it.
            block = _ROWS_PAST_A_DEEP_PANEL // rows
        if most(sizes[1] * sizes[2]) * layout.dot.weight_type.bytes <= machine.l1_bytes // 2:
            # Finding the tiles of an open block takes as long as a small tile. A few share that, or many of one panel.
            few = max(1, machine.l1_bytes // 2 // (tile_bytes + rows * columns * 4))
            block = 1 if not layout.is_open else block if groups == 1 and columns <= vectors * layout.lanes else few
        last, longest = layout.steps[-1], layout.dot.most_unrolled
        if rows > 12 and layout.dot.registers(rows, vectors) == machine.vector_registers:
            longest = 1  # LLVM loads the next step's rows early, and spills
        if is_open(last):
            unroll = 1
        else:
            unroll = last if last <= longest and len(layout.steps) > 1 else min(2, longest) if last % 2 == 0 else 1
        narrow = layout.problem.w_dtype != layout.dot.weight_type and is_bound_by_weights(layout.rows, depth * columns)
        if packing := layout.problem.packing:
            narrow = packing.dtype != layout.dot.weight_type
        # Weights come from far memory on first use. With many rows that wait is too small a part to matter,
        # unless each block has to fetch them again.
        are_large = weight_bytes > machine.l2_bytes // 2
        prefetch = (
            layout.problem.w is None
            and groups * weight_bytes > machine.l1_bytes
            and (least(layout.rows) <= _MOST_ROWS_TO_PREFETCH_FOR or are_large)
            and (layout.rows != rows or streams_to_a_lone_tile(machine) or (rows > 1 and are_large))
        )
        if prefetch and groups > 1:  # all groups' weights do not fit the first cache, though one group's do
            block = max(block, min(16, machine.l2_bytes // 4 // groups // (tile_bytes + rows * columns * 4)))
        return ProductKnobs(rows, vectors, min(block, layout.most_tiles(rows)), unroll, by_line, narrow, prefetch)

    def _tiles(self, layout: ProductLayout, machine: Cpu) -> list[ProductKnobs]:
        # Weights that are read in place have no padding, so a panel is no wider than they are.
        widest = most(layout.columns) // layout.lanes if layout.problem.w else ceil_div(layout.columns, layout.lanes)
        has_open_stride = is_open(layout.problem.x.strides[len(layout.row_shape)])
        packing = layout.problem.packing
        fitting = [
            self._with_defaults(layout, machine, rows, vectors, by_line)
            for by_line in ([False, True] if len(layout.row_shape) > 1 else [False])
            for rows in range(1, min(14, most(layout.line(by_line))) + 1)
            for vectors in range(1, min(8, widest) + 1)
            if layout.dot.registers(rows, vectors) <= machine.vector_registers
            and (not packing or packing.width == packing.columns or packing.width % (vectors * layout.lanes) == 0)
            # Rows that are not a constant apart take a general register each.
            and (rows <= 8 or ((by_line or len(layout.row_shape) == 1) and not has_open_stride))
        ]
        return sorted(fitting, key=lambda knobs: self._cost(layout, machine, knobs))

    def default_knobs(self, workload: Workload, machine: Cpu) -> ProductKnobs:
        tiles = self._tiles(layout := self.layout(workload, machine), machine)
        if layout.rows == 1 and layout.panels_abreast(machine, 2) > 1:  # narrow panels make more streams
            return next((tile for tile in tiles if tile.vectors == 2), tiles[0])
        return tiles[0]

    def candidate_knobs(self, workload: Workload, machine: Cpu) -> Iterator[ProductKnobs]:
        layout = self.layout(workload, machine)
        tiles = self._tiles(layout, machine)
        yield from tiles[:4]
        for tile in tiles[:4]:
            yield from (replace(tile, block=min(block, layout.most_tiles(tile.rows))) for block in (1, 4, 16, 64))
            if not is_open(steps := layout.steps[-1]):
                yield from (replace(tile, unroll=n) for n in (1, 2, 3, 4, 8) if steps % n == 0)
            if layout.problem.w is None:
                yield replace(tile, prefetch=not tile.prefetch)
            if layout.problem.w_dtype != layout.dot.weight_type:
                yield replace(tile, narrow=not tile.narrow)
        yield from tiles[4:12]

    def tasks(self, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> Tasks:
        layout = self.layout(workload, machine)
        if layout.is_in_parts(knobs):
            grain = 1 if knobs.by_line else rungs(knobs.rows, layout.rows)[-1]
            return Tasks(SHARES, for_bands=Tasks(layout.row_tasks(knobs), grain, in_row_order=True))
        if layout.split_by_columns(knobs):
            return Tasks(ceil_div(layout.columns, knobs.vectors * layout.lanes))
        if knobs.by_line:
            return Tasks(layout.row_tasks(knobs), in_row_order=True)
        return Tasks(layout.rows, knobs.rows, in_row_order=True)

    def pack(self, workload: Workload, machine: Cpu, knobs: ProductKnobs, weights: np.ndarray) -> np.ndarray:
        """From [groups, *depth, columns] to each group's panels, each [*steps, its columns, the dot's depth]."""
        layout = self.layout(workload, machine)
        packing = layout.packing(knobs)
        padding = [(0, packing.depth[-1] - weights.shape[-2]), (0, packing.columns - layout.columns)]
        padded = np.pad(weights, [(0, 0)] * (weights.ndim - 2) + padding).astype(packing.dtype)
        words = padded.reshape(*padded.shape[:-2], -1, layout.dot.depth, padded.shape[-1])
        steps = (np.moveaxis(words, -3, 1) if layout.run_first else words).reshape(layout.groups, -1, *words.shape[-2:])
        width = packing.width
        panels = [layout.dot.arrange(steps[..., start : start + width]) for start in range(0, layout.columns, width)]
        return np.concatenate([panel.reshape(layout.groups, -1) for panel in panels], 1)

    def knobs_sharing(self, workload: Workload, machine: Cpu, other: Kernel) -> ProductKnobs | None:
        ours, theirs = (each.problem_of(Product) for each in (workload, other.workload))
        if len({(each.depth, each.x.dtype, each.small, each.encoding) for each in (ours, theirs)}) > 1:
            return None
        wanted, tiles = other.knobs_of(ProductKnobs), self._tiles(self.layout(workload, machine), machine)
        return next((replace(tile, narrow=wanted.narrow) for tile in tiles if tile.vectors == wanted.vectors), None)

    def packing(self, kernel: Kernel) -> Packing | None:
        assert isinstance(kernel.machine, Cpu)
        layout = self.layout(kernel.workload, kernel.machine)
        return None if layout.run_first or layout.problem.w else layout.packing(kernel.knobs_of(ProductKnobs))

    def reading(self, workload: Workload, machine: Machine) -> dict[Kernel, float]:
        """The best kernel for the packing that the problem names, if there is one, with its cost."""
        assert isinstance(machine, Cpu)
        layout = self.layout(workload, machine)
        tiles = self._tiles(layout, machine)[:1] if self.can_read(layout, machine) else []
        return {Kernel(type(self), workload, machine, knobs): self._cost(layout, machine, knobs) for knobs in tiles}

    def cost(self, kernel: Kernel) -> float:
        assert isinstance(kernel.machine, Cpu)
        return self._cost(self.layout(kernel.workload, kernel.machine), kernel.machine, kernel.knobs_of(ProductKnobs))

    def can_read(self, layout: ProductLayout, machine: Cpu) -> bool:
        """Whether the tiles fit the packing that their problem names."""
        packing, dot, depth = layout.problem.packing, layout.dot, layout.problem.depth
        assert packing
        has_steps = packing.depth[:-1] == depth[:-1] and packing.depth[-1] >= depth[-1]
        has_whole_steps = has_steps and packing.depth[-1] % dot.depth == packing.columns % layout.lanes == 0
        return (
            has_whole_steps and dot.word == packing.word and packing.dtype in (layout.problem.w_dtype, dot.weight_type)
        )

    def use_instructions(self, workload: Workload, machine: Cpu, body: Stmt) -> Stmt:
        return use_dot(body, self.layout(workload, machine).dot)

    def schedule(self, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> PrimFunc:
        return ProductBuilder(self.layout(workload, machine), workload, machine, knobs).function()
