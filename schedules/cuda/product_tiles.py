"""The tiles of a matrix product, and a model of their cost from which the default is chosen.

A layer at batch 1 has too few results to fill the device with large tiles, so a block's threads also split the depth.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from opkiln.schedules.cuda.grid import SHARED_BYTES
from opkiln.schedules.cuda.tiled_products import L2_BYTES_PER_CYCLE, L2_CYCLES, CostModel
from opkiln.schedules.sizes import ceil_div

COLUMNS = 4  # for each thread: one 128-bit read of weights
WORDS = 4  # in a chunk of the depth: one 128-bit read of a row
_STATIC_BYTES = 48 << 10  # the most that a block gets without asking
_MOST_COPIES = 24  # loads that a thread has in flight while it fills the tiles

# Rough figures of an H100 multiprocessor. They rank tiles; they are not measurements.
_ISSUE_SLOTS = 4
_CYCLES_PER_DEPENDENT_INSTRUCTION = 2


@dataclass(frozen=True)
class TileKnobs:
    lanes: int
    rows: int  # for each thread
    row_threads: int
    column_threads: int
    slices: int  # threads along the depth
    chunks: int  # for each thread between two barriers

    @property
    def threads(self) -> int:
        return self.row_threads * self.column_threads * self.slices

    @property
    def height(self) -> int:
        return self.rows * self.row_threads

    @property
    def width(self) -> int:
        return COLUMNS * self.column_threads

    @property
    def words(self) -> int:
        """The depth of one step."""
        return WORDS * self.chunks * self.slices

    @property
    def stages_x(self) -> bool:
        """A single row is so small that the L1 cache serves as well as shared memory, and needs no barrier."""
        return self.height > 1

    def stages_w(self, packed: bool) -> bool:
        return self.row_threads > 1 or not packed


@dataclass(frozen=True)
class WordCounts(CostModel):
    """Its depth is counted in words, each of which one instruction multiplies: four int8, or one wider element."""

    words: int
    loads_per_chunk: int  # of x, which depends on its alignment

    def steps(self, knobs: TileKnobs) -> int:
        return ceil_div(self.words, knobs.words)

    def shared_bytes(self, knobs: TileKnobs) -> int:
        x = knobs.stages_x * knobs.height * (knobs.words + 2 * WORDS)
        w = knobs.stages_w(self.packed) * knobs.words * knobs.width
        return 4 * (x + w + knobs.threads * knobs.rows * COLUMNS)

    def copies(self, knobs: TileKnobs) -> int:
        """Loads from global memory for each thread and step."""
        x_sharers = knobs.threads if knobs.stages_x else knobs.slices
        x = ceil_div(knobs.height * knobs.words // WORDS * self.loads_per_chunk, x_sharers)
        return x + ceil_div(knobs.words * knobs.column_threads, knobs.threads)

    def cycles(self, knobs: TileKnobs) -> float:
        """Each wave of blocks waits for memory once a step. Beyond that, issue slots or the L2 cache set the pace."""
        steps, load = self.steps(knobs), self.load(knobs)
        multiplying = knobs.chunks * (knobs.rows * COLUMNS * WORDS + 4 * (knobs.rows + WORDS))
        finishing = ceil_div(knobs.height * knobs.width, knobs.threads) * (2 * knobs.slices + 16)
        instructions = steps * (multiplying + 10 * self.copies(knobs)) + finishing + 60
        registers = 40 + 8 * knobs.rows + 4 * self.copies(knobs)
        resident = min(SHARED_BYTES // self.shared_bytes(knobs), 65536 // (registers * knobs.threads), 16)
        waiting = (steps + 1) * L2_CYCLES + instructions * _CYCLES_PER_DEPENDENT_INSTRUCTION
        issuing = instructions * knobs.threads / 32 / _ISSUE_SLOTS
        fetching = 4 * self.words * (knobs.height + knobs.width) / L2_BYTES_PER_CYCLE
        return math.hypot(ceil_div(load, resident) * waiting, load * (issuing + fetching))

    def fits(self, knobs: TileKnobs) -> bool:
        return self.shared_bytes(knobs) <= _STATIC_BYTES - 256 and self.copies(knobs) <= _MOST_COPIES

    def tiles(self) -> Iterator[TileKnobs]:
        tiles: dict[TileKnobs, None] = {}
        chunks, powers = ceil_div(self.words, WORDS), (1, 2, 4, 8, 16, 32, 64)
        for rows, row_threads, column_threads, slices in itertools.product(powers[:4], powers, powers[:6], powers):
            if 32 <= row_threads * column_threads * slices <= 256:
                for most in (1, 2, 4, 8):
                    per_step = ceil_div(chunks, slices * ceil_div(chunks, slices * most))
                    tiles[TileKnobs(self.lanes, rows, row_threads, column_threads, slices, per_step)] = None
        return filter(self.fits, tiles)
