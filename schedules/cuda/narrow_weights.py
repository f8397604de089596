"""Products with narrow weights, which are decoded in registers. A single token reads each byte of them once.

Threads lie along the columns and the depth. Each loads 128 bits of a column, and all read the same x from the L1 cache.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from tvm import tirx

from opkiln.schedules.addressing import unravel
from opkiln.schedules.combining import reducer
from opkiln.schedules.cuda.grid import VECTOR_BYTES, WARP
from opkiln.schedules.cuda.operands import Index, WorkloadGrid, below
from opkiln.schedules.cuda.statements import Statements, address
from opkiln.schedules.cuda.tiled_products import (
    L2_CYCLES,
    CostModel,
    ProductSize,
    ResultTile,
    TiledProduct,
    row_count,
    x_lanes,
)
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import Encoding
from opkiln.schedules.expressions import real
from opkiln.schedules.problems import Expr, Product, Workload
from opkiln.schedules.sizes import ceil_div, least
from opkiln.targets.machines import Gpu

_CHUNK = 4  # elements of x that a thread holds of each row
_MOST_ROWS_OF_HALVES = 8  # with more, decoding saves too few bytes to beat tiles in shared memory
_C_TYPES = {DType.uint8: "uchar", DType.float16: "half", DType.float32: "float"}


@dataclass(frozen=True)
class DecodingKnobs:
    lanes: int
    height: int  # rows, which every thread has
    columns: int  # for each thread
    column_threads: int
    slices: int  # threads along the depth

    @property
    def threads(self) -> int:
        return self.column_threads * self.slices

    @property
    def width(self) -> int:
        return self.columns * self.column_threads


@dataclass(frozen=True)
class _Packing:
    """Levels as [group, vector, column, 128 bits], and then scales and zero points as [group, block, column]."""

    encoding: Encoding
    groups: int
    depth: int
    columns: int

    @classmethod
    def of(cls, workload: Workload) -> "_Packing":
        problem = workload.problem_of(Product)
        return cls(cast(Encoding, problem.encoding), workload.shape[0], problem.depth[0], workload.shape[-1])

    @property
    def in_vector(self) -> int:
        return 8 * VECTOR_BYTES // self.encoding.bits

    @property
    def vectors(self) -> int:
        return ceil_div(self.depth, self.in_vector)

    @property
    def blocks(self) -> int:
        return self.depth // self.encoding.block if self.encoding.block else 0

    @property
    def piece(self) -> int:
        """Elements of a vector that certainly share a scale."""
        return math.gcd(self.encoding.block, self.in_vector) if self.blocks > 1 else self.in_vector

    def table_starts(self) -> tuple[int, int]:
        """In words, of the scales and of the zero points."""
        levels, scales = self.groups * self.vectors * self.columns * 4, cast(DType, self.encoding.scales)
        return levels, levels + ceil_div(self.groups * self.blocks * self.columns * scales.bytes, 4)

    def packed(self, weights: Any) -> np.ndarray:
        encoding, stored = self.encoding, weights.stored()
        stored = stored.view(np.uint16) if encoding.bits == 16 else stored
        padded = np.pad(stored, ((0, 0), (0, -self.depth % self.in_vector), (0, 0)))
        fields = padded.reshape(self.groups, self.vectors, -1, max(8 // encoding.bits, 1), self.columns)
        merged = sum(fields[..., i, :] << i * encoding.bits for i in range(fields.shape[-2]))
        parts = [np.swapaxes(merged, 2, 3)]
        if encoding.block:
            tables = zip(weights.by_block(encoding.block), (encoding.scales, encoding.zero_points), strict=True)
            parts += [values.astype(dtype) for values, dtype in tables if dtype]
        flat = (np.ravel(part).view(np.uint8) for part in parts)
        return np.concatenate([np.pad(part, (0, -part.size % 4)) for part in flat])


@dataclass(frozen=True)
class _VectorCounts(CostModel):
    vectors: int  # in a column
    in_vector: int

    def cycles(self, knobs: DecodingKnobs) -> float:
        """Each step waits for memory. A weight costs two instructions to decode, and one for each row."""
        steps, threads = ceil_div(self.vectors, knobs.slices), self.load(knobs) * knobs.threads
        x_loads = knobs.height * ceil_div(WARP, knobs.column_threads) / min(self.lanes, _CHUNK)
        finishing = ceil_div(knobs.height * knobs.width, knobs.threads) * (2 * knobs.slices + 16)
        instructions = steps * self.in_vector * (knobs.columns * (2 + knobs.height) + x_loads) + finishing + 60
        return math.hypot(ceil_div(threads, 512) * (steps * L2_CYCLES + 2 * instructions), threads * instructions / 128)

    def tiles(self) -> Iterator[DecodingKnobs]:
        shapes = itertools.product((1, 2, 4, 8), (1, 2, 4), (4, 8, 16, 32, 64), (1, 2, 4, 8, 16, 32, 64))
        every = (DecodingKnobs(self.lanes, *shape) for shape in shapes)
        return (each for each in every if 64 <= each.threads <= 256)


class NarrowWeights(TiledProduct):
    name = "cuda-narrow-weights"
    has_tile_for_one_row = True

    def why_not(self, workload: Workload, machine: Gpu) -> str | None:
        if not (encoding := (problem := workload.problem_of(Product)).encoding):
            return "its weights are not narrow"
        if len(problem.depth) > 1 or problem.x.strides[-1] != 1:
            return "its rows are not contiguous"
        if not encoding.block and least(row_count(workload)) > _MOST_ROWS_OF_HALVES:
            return "it has many rows"
        return "its blocks do not fit vectors" if _Packing.of(workload).piece < _CHUNK else None

    def counts(self, workload: Workload, size: ProductSize) -> _VectorCounts:
        packing = _Packing.of(workload)
        return _VectorCounts(**vars(size), vectors=packing.vectors, in_vector=packing.in_vector)

    def pack(self, workload: Workload, machine: Gpu, knobs: DecodingKnobs, weights: np.ndarray) -> np.ndarray:
        return _Packing.of(workload).packed(weights)

    def add_stages(self, grid: WorkloadGrid, workload: Workload, knobs: DecodingKnobs) -> None:
        _DecodingBlock(grid, workload, knobs).add_stages()


class _DecodingBlock:
    """The work of one thread block. A thread's columns are `column_threads` apart."""

    def __init__(self, grid: WorkloadGrid, workload: Workload, knobs: DecodingKnobs) -> None:
        self.grid, self.knobs, self.packing = grid, knobs, _Packing.of(workload)
        self.tile, self.lanes = ResultTile(grid, knobs.height, knobs.width), x_lanes(workload, knobs.lanes)
        self.slice, self.across = unravel(grid.thread, (knobs.slices, knobs.column_threads))
        self.x, self.w = (source.pointer for source in grid.sources)
        self.count = knobs.height * knobs.columns
        grid.rely_on(self.x, self.lanes)
        grid.rely_on(self.w, 4)

    def add_stages(self) -> None:
        grid, knobs = self.grid, self.knobs
        items = ceil_div(knobs.height * knobs.width, knobs.threads)
        number = grid.spread(knobs.height * knobs.width, items)

        def place(item: Expr) -> tuple[Index, Expr]:
            row, column = unravel(number(item)[0], (knobs.height, knobs.width))
            index, inside = self.tile.place(row, column, 1)
            return index, tirx.all(number(item)[1], inside)

        def term(item: Expr, part: Expr) -> Expr:
            which, across = unravel(number(item)[0], (self.count, knobs.column_threads))
            return parts(which, part * knobs.column_threads + across, 0)

        finish = grid.epilogue(items, 1, place)
        with grid.written() as code:
            sums = self._sums(code)
        parts = grid.exchange("parts", (self.count, 1), lambda which, _: sums(which))
        totals = grid.reduce("totals", (items,), (knobs.slices,), term, reducer("sum"))
        finish(lambda item, _: totals(item))

    def _column(self, column: Expr) -> Expr:
        return tirx.min(self.tile.left + column * self.knobs.column_threads + self.across, self.tile.columns - 1)

    def _sums(self, code: Statements) -> Any:
        grid, knobs, packing = self.grid, self.knobs, self.packing
        sums, starts = grid.array("sums", "float32", self.count), grid.array("starts", "int32", knobs.height)
        words, steps = grid.array("words", "float32", 4 * knobs.columns), ceil_div(packing.vectors, knobs.slices)
        with code.loop("i", self.count) as i:
            code.set(sums(i), 0)
        with code.loop("row", knobs.height) as row:
            code.set(starts(row), self.tile.row_start(row))
        with code.loop("step", steps, unrolled=False) as step:
            vector = step * knobs.slices + self.slice
            with code.when(below(vector, packing.vectors, steps * knobs.slices)):
                with code.loop("column", knobs.columns) as column:
                    number = (self.tile.group * packing.vectors + vector) * packing.columns + self._column(column)
                    code.copy(4, words(4 * column), self.w(4 * number))
                with code.loop("piece", packing.in_vector // packing.piece) as piece:
                    self._add_piece(code, sums, starts, words, vector * packing.in_vector, piece * packing.piece)
        return sums

    def _add_piece(self, code: Statements, sums: Any, starts: Any, words: Any, start: Expr, first: Expr) -> None:
        """Of the vector that starts at that depth. The piece's products are summed before their scale is applied."""
        grid, knobs, packing = self.grid, self.knobs, self.packing
        x, partial = grid.array("x", "float32", knobs.height * _CHUNK), grid.array("partial", "float32", self.count)
        scales, zeros, weight = (grid.array(name, "float32", knobs.columns) for name in ("scales", "zeros", "weight"))
        with code.loop("column", knobs.columns) as column:
            scale, zero = self._scaling(start + first, self._column(column))
            code.set(scales(column), scale)
            code.set(zeros(column), zero)
        with code.loop("i", self.count) as i:
            code.set(partial(i), 0)
        with code.loop("chunk", packing.piece // _CHUNK) as chunk:
            with code.loop("row", knobs.height) as row, code.loop("i", _CHUNK // self.lanes) as i:
                k = start + first + chunk * _CHUNK + i * self.lanes
                inside = k < packing.depth if packing.depth % packing.in_vector else None
                code.copy(self.lanes, x(row * _CHUNK + i * self.lanes), self.x(starts(row) + k), inside)
            with code.loop("i", _CHUNK) as i, code.loop("column", knobs.columns) as column:
                code.set(weight(column), self._decoded(words(4 * column), first + chunk * _CHUNK + i, zeros(column)))
                with code.loop("row", knobs.height) as row:
                    total = partial(row * knobs.columns + column)
                    code.set(total, total + x(row * _CHUNK + i) * weight(column))
        with code.loop("i", self.count) as i:
            code.set(sums(i), sums(i) + partial(i) * scales(i % knobs.columns))

    def _scaling(self, k: Expr, column: Expr) -> tuple[Expr, Expr]:
        packing, encoding = self.packing, self.packing.encoding
        if not encoding.scales:
            return real(1), real(0)
        block = tirx.min(tirx.truncdiv(k, encoding.block), packing.blocks - 1)
        number = (self.tile.group * packing.blocks + block) * packing.columns + column
        scales, zeros = (self.w(start) for start in packing.table_starts())
        zero = _float_at(encoding.zero_points, zeros, number) if encoding.zero_points else real(encoding.middle)
        return _float_at(encoding.scales, scales, number), zero

    def _decoded(self, vector: Expr, number: Expr, zero: Expr) -> Expr:
        encoding = self.packing.encoding
        if encoding.dtype == DType.float16:
            return _float_at(encoding.dtype, vector, number)
        if encoding.dtype == DType.bfloat16:
            return tirx.call_pure_extern("float32", "bfloat16_at", address(vector), number)
        is_whole = encoding.zero_points != DType.float32
        name, whole = f"level_at<{encoding.bits}>", zero if is_whole else real(0)
        level = tirx.call_pure_extern("float32", name, address(vector), number, whole)
        return level if is_whole else level - zero


def _float_at(dtype: DType, first: Expr, number: Expr) -> Expr:
    return tirx.call_pure_extern("float32", f"float_at<{_C_TYPES[dtype]}>", address(first), number)
