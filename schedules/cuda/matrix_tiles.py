"""The tiles of a product on tensor cores, and a model of their cost from which the default is chosen.

A fragment is 16 rows or 16 columns by one unit of the depth: the 32 bytes that an instruction takes of each.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from opkiln.schedules.cuda.grid import MOST_SHARED_BYTES, SHARED_BYTES, VECTOR_BYTES, WARP
from opkiln.schedules.cuda.tiled_products import L2_BYTES_PER_CYCLE, L2_CYCLES, CostModel
from opkiln.schedules.sizes import ceil_div

FRAGMENT = 16
UNIT_BYTES = 32
_MOST_COPIES = 16  # of x, for each thread and step; each takes a register

# Rough figures of an H100 multiprocessor. They rank tiles; they are not measurements.
_CYCLES_PER_FRAGMENT = 3  # two instructions, on one of four tensor cores
_SHARED_BYTES_PER_CYCLE = 128
_ISSUE_SLOTS = 4
_CYCLES_PER_DEPENDENT_INSTRUCTION = 3
_CYCLES_PER_STEP = 80  # a barrier, a load from shared memory and a matrix instruction, one after the other


@dataclass(frozen=True)
class MatrixKnobs:
    lanes: int
    rows: int  # fragments for each warp
    columns: int
    row_warps: int
    column_warps: int
    slices: int  # warps along the depth
    units: int  # for each warp between two barriers
    stages: int  # steps that shared memory holds: one is multiplied while the others arrive

    @property
    def threads(self) -> int:
        return WARP * self.row_warps * self.column_warps * self.slices

    @property
    def height(self) -> int:
        return FRAGMENT * self.rows * self.row_warps

    @property
    def width(self) -> int:
        return FRAGMENT * self.columns * self.column_warps

    @property
    def step_units(self) -> int:
        return self.units * self.slices

    @property
    def registers(self) -> int:
        """For each thread: its sums, two sets of fragments and its addresses."""
        return 8 * self.rows * self.columns + 8 * (self.rows + self.columns) + 48


@dataclass(frozen=True)
class UnitCounts(CostModel):
    units: int  # of the depth
    x_bytes: int  # of a unit in one row, which is more than an instruction takes where floats are narrowed
    w_bytes: int  # of a unit in one column
    x_copy_bytes: int  # that one access moves

    def steps(self, knobs: MatrixKnobs) -> int:
        return ceil_div(self.units, knobs.step_units)

    def step_bytes(self, knobs: MatrixKnobs) -> int:
        return knobs.step_units * (knobs.height * self.x_bytes + knobs.width * self.w_bytes)

    def shared_bytes(self, knobs: MatrixKnobs) -> int:
        return max(knobs.stages * self.step_bytes(knobs), 4 * knobs.slices * knobs.height * knobs.width)

    def x_copies(self, knobs: MatrixKnobs) -> int:
        return ceil_div(knobs.height * knobs.step_units * self.x_bytes // self.x_copy_bytes, knobs.threads)

    def cycles(self, knobs: MatrixKnobs) -> float:
        """A wave of blocks waits for memory whenever its pipeline runs dry. Beyond that, the busiest unit counts."""
        steps, load, warps = self.steps(knobs), self.load(knobs), knobs.threads // WARP
        fragments = knobs.units * knobs.rows * knobs.columns
        read = knobs.units * FRAGMENT * (knobs.rows * self.x_bytes + knobs.columns * self.w_bytes)
        copies = self.x_copies(knobs) + knobs.step_units * knobs.width * self.w_bytes / VECTOR_BYTES / knobs.threads
        stepping = 2 * fragments + 3 * read / (WARP * VECTOR_BYTES) + 4 * copies + 20
        finishing = knobs.height * knobs.width / knobs.threads * (2 * knobs.slices + 10) + 20 * self.x_copies(knobs)
        instructions = steps * stepping + finishing + 60
        shared = (steps * (warps * read + self.step_bytes(knobs))) / _SHARED_BYTES_PER_CYCLE
        fetched = self.units * (min(knobs.height, self.rows) * self.x_bytes + knobs.width * self.w_bytes)
        multiplying = steps * warps * fragments * _CYCLES_PER_FRAGMENT
        busy = math.hypot(multiplying, shared, instructions * warps / _ISSUE_SLOTS, fetched / L2_BYTES_PER_CYCLE)
        resident = min(SHARED_BYTES // self.shared_bytes(knobs), 65536 // (knobs.registers * knobs.threads), 16)
        waits = 1 + ceil_div(steps, knobs.stages - 1)
        waiting = waits * L2_CYCLES + steps * _CYCLES_PER_STEP + instructions * _CYCLES_PER_DEPENDENT_INSTRUCTION
        return math.hypot(ceil_div(load, resident) * waiting, load * busy)

    def _is_worth_it(self, tile: MatrixKnobs) -> bool:
        fits = self.shared_bytes(tile) <= MOST_SHARED_BYTES and self.x_copies(tile) <= _MOST_COPIES
        is_filled = tile.step_units < 2 * self.units and tile.width < 2 * max(self.columns, FRAGMENT)
        return fits and is_filled and tile.stages <= self.steps(tile) + 1

    def tiles(self) -> Iterator[MatrixKnobs]:
        powers = (1, 2, 4)
        every = itertools.product(powers, powers, powers, powers, (*powers, 8), powers, (2, 3, 4))
        tiles = (MatrixKnobs(self.lanes, *each) for each in every)
        return (tile for tile in tiles if tile.threads <= 256 and self._is_worth_it(tile))
