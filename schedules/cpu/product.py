"""Matrix products and dense, grouped and pointwise convolutions: a tile of rows by vectors of columns in registers."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.cpu.product_nest import Builder, ProductKnobs, Sizes
from opkiln.schedules.cpu.rewrites import use_dot
from opkiln.schedules.kernel import Family, PrimFunc, Stmt, Tasks
from opkiln.schedules.problems import Product, Workload
from opkiln.schedules.sizes import ceil_div
from opkiln.targets.machines import Cpu

_MOST_ROWS_TO_PREFETCH_FOR = 1024
_SECOND_CACHE_BYTES_A_CYCLE = 20


def is_bound_by_weights(rows: int, weights: int) -> bool:
    """Whether each weight is used so few times, or comes from so far, that it should be kept narrow."""
    return rows <= 8 or (rows <= 64 and weights >= 1 << 19)


class ProductTiles(Family):
    name = "product"
    solves = Product

    def sizes(self, workload: Workload, machine: Cpu) -> Sizes:
        problem, (groups, *row_shape, columns) = workload.problem_of(Product), workload.shape
        # Weights that arrive at run time are read in place, so a vector cannot be wider than they are.
        lanes = min(machine.lanes, columns) if problem.w else machine.lanes
        return Sizes(groups, tuple(row_shape), columns, problem, instructions_of(machine).dot(problem), lanes)

    def _cost(self, sizes: Sizes, machine: Cpu, knobs: ProductKnobs) -> float:
        """Modelled cycles."""
        line = sizes.row_shape[-1] if knobs.by_line else sizes.rows
        tiles, instructions = ceil_div(line, knobs.rows) * (sizes.rows // line), instructions_of(machine)
        divisions = 0 if knobs.by_line or len(sizes.row_shape) == 1 else 4 * knobs.rows

        def panel(vectors: int) -> float:
            step = sizes.dot.cycles(knobs.rows, vectors)
            step_bytes = vectors * sizes.lanes * sizes.dot.depth * sizes.weight_type(knobs).bytes
            if tiles > 1 and step_bytes * math.prod(sizes.steps) > machine.l1_bytes:
                step = max(step, step_bytes / _SECOND_CACHE_BYTES_A_CYCLE)
            epilogue = instructions.epilogue_cycles(knobs.rows * vectors)
            return tiles * (math.prod(sizes.steps) * step + epilogue + divisions + 8)

        whole, rest = sizes.panels(knobs.vectors)
        return whole * panel(knobs.vectors) + (panel(ceil_div(rest, sizes.lanes)) if rest else 0)

    def _with_defaults(self, sizes: Sizes, machine: Cpu, rows: int, vectors: int, by_line: bool) -> ProductKnobs:
        depth = math.prod(sizes.problem.depth)
        weight_bytes = depth * sizes.columns * sizes.dot.weight_type.bytes
        tile_bytes = rows * depth * sizes.problem.x.dtype.bytes
        # Weights that fit the first cache are swept for each tile of rows. Larger ones are read once for each
        # block of rows that fits the second.
        block = 1 if weight_bytes <= machine.l1_bytes // 2 else max(1, machine.l2_bytes // 2 // tile_bytes)
        last, most = sizes.steps[-1], sizes.dot.most_unrolled
        if rows > 12 and sizes.dot.registers(rows, vectors) == machine.vector_registers:
            most = 1  # LLVM loads the next step's rows early, and spills
        unroll = last if last <= most and len(sizes.steps) > 1 else min(2, most) if last % 2 == 0 else 1
        narrow = sizes.problem.w_dtype != sizes.dot.weight_type and is_bound_by_weights(
            sizes.rows, depth * sizes.columns
        )
        # Weights come from far memory on first use. With many rows that wait is too small a part to matter.
        prefetch = (
            sizes.problem.w is None
            and sizes.groups * weight_bytes > machine.l1_bytes
            and sizes.rows <= _MOST_ROWS_TO_PREFETCH_FOR
            # A lone tile that loads whole cache lines would double its loads, for a stream that the core foresees.
            and not (sizes.rows == rows and machine.vector_bytes == 64)
        )
        if prefetch and sizes.groups > 1:  # all groups' weights do not fit the first cache, though one group's do
            block = max(
                block, min(16, machine.l2_bytes // 4 // sizes.groups // (tile_bytes + rows * sizes.columns * 4))
            )
        return ProductKnobs(rows, vectors, min(block, sizes.most_tiles(rows)), unroll, by_line, narrow, prefetch)

    def _tiles(self, sizes: Sizes, machine: Cpu) -> list[ProductKnobs]:
        # Weights that are read in place have no padding, so a panel is no wider than they are.
        widest = sizes.columns // sizes.lanes if sizes.problem.w else ceil_div(sizes.columns, sizes.lanes)
        fitting = [
            self._with_defaults(sizes, machine, rows, vectors, by_line)
            for by_line in ([False, True] if len(sizes.row_shape) > 1 else [False])
            for rows in range(1, min(14, sizes.row_shape[-1] if by_line else sizes.rows) + 1)
            for vectors in range(1, min(8, widest) + 1)
            if sizes.dot.registers(rows, vectors) <= machine.vector_registers
            and (rows <= 8 or by_line or len(sizes.row_shape) == 1)  # uneven rows take a general register each
        ]
        return sorted(fitting, key=lambda knobs: self._cost(sizes, machine, knobs))

    def default_knobs(self, workload: Workload, machine: Cpu) -> ProductKnobs:
        return self._tiles(self.sizes(workload, machine), machine)[0]

    def candidate_knobs(self, workload: Workload, machine: Cpu) -> Iterator[ProductKnobs]:
        sizes = self.sizes(workload, machine)
        tiles = self._tiles(sizes, machine)
        yield from tiles[:4]
        for tile in tiles[:4]:
            most = sizes.most_tiles(tile.rows)
            yield from (replace(tile, block=min(block, most)) for block in (1, 4, 16, 64))
            yield from (replace(tile, unroll=n) for n in (1, 2, 3, 4, 8) if sizes.steps[-1] % n == 0)
            if sizes.problem.w is None:
                yield replace(tile, prefetch=not tile.prefetch)
            if sizes.problem.w_dtype != sizes.dot.weight_type:
                yield replace(tile, narrow=not tile.narrow)
        yield from tiles[4:12]

    def tasks(self, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> Tasks:
        sizes = self.sizes(workload, machine)
        if sizes.split_by_columns(knobs):
            return Tasks(ceil_div(sizes.columns, knobs.vectors * sizes.lanes))
        if knobs.by_line:
            return Tasks(sizes.rows // sizes.row_shape[-1], in_row_order=True)
        return Tasks(sizes.rows, knobs.rows, in_row_order=True)

    def pack(self, workload: Workload, machine: Cpu, knobs: ProductKnobs, weights: np.ndarray) -> np.ndarray:
        """From [groups, *depth, columns] to each group's panels, each [*steps, its columns, the dot's depth]."""
        sizes = self.sizes(workload, machine)
        padding = [(0, 0)] * (weights.ndim - 2) + [(0, -weights.shape[-2] % sizes.dot.depth)]
        padded = np.pad(weights, [*padding, (0, -sizes.columns % sizes.lanes)]).astype(sizes.weight_type(knobs))
        words = padded.reshape(*padded.shape[:-2], -1, sizes.dot.depth, padded.shape[-1])
        steps = (np.moveaxis(words, -3, 1) if sizes.run_first else words).reshape(sizes.groups, -1, *words.shape[-2:])
        width = knobs.vectors * sizes.lanes
        panels = [sizes.dot.arrange(steps[..., start : start + width]) for start in range(0, sizes.columns, width)]
        return np.concatenate([panel.reshape(sizes.groups, -1) for panel in panels], 1)

    def use_instructions(self, workload: Workload, machine: Cpu, body: Stmt) -> Stmt:
        return use_dot(body, self.sizes(workload, machine).dot)

    def schedule(self, workload: Workload, machine: Cpu, knobs: ProductKnobs) -> PrimFunc:
        return Builder(self.sizes(workload, machine), workload, machine, knobs).function()
