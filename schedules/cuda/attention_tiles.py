"""Attention for many queries. A block keeps its queries in shared memory, and the keys and values stream past them.

The scores stay in registers. Both products run on tensor cores where the precision allows, and else on FMA.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from opkiln.schedules.addressing import unravel
from opkiln.schedules.cuda.fragments import NARROW_FLOATS
from opkiln.schedules.cuda.grid import WARP
from opkiln.schedules.cuda.matrix_tiles import FRAGMENT
from opkiln.schedules.cuda.operands import Index, StridedPointer, WorkloadGrid, below
from opkiln.schedules.cuda.softmax import Head, RunningSoftmax
from opkiln.schedules.cuda.statements import Statements, address
from opkiln.schedules.problems import Attention, Expr
from opkiln.schedules.sizes import ceil_div, rounded_up


@dataclass(frozen=True)
class StreamedKnobs:
    lanes: int
    warps: int  # each takes 16 queries
    keys: int  # in a step

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def height(self) -> int:
        return FRAGMENT * self.warps


def _pitch(features: int) -> int:
    """An odd number of vectors puts neighbouring rows in different banks."""
    return (features // 4 | 1) * 4


class StreamedBlock(ABC):
    """A thread has `rows` queries, and shares their keys and their results with its neighbours."""

    rows: int
    sharers: int
    run: int  # neighbouring results that a thread holds
    depth_unit: int

    @classmethod
    def padded(cls, depth: int, width: int) -> tuple[int, int]:
        return rounded_up(depth, cls.depth_unit), rounded_up(width, cls.sharers * cls.run)

    @classmethod
    def shared_floats(cls, depth: int, width: int, knobs: StreamedKnobs) -> list[int]:
        """Of the queries, of two steps' keys and of their values."""
        by_key, by_value = map(_pitch, cls.padded(depth, width))
        return [knobs.height * by_key, 2 * knobs.keys * by_key, 2 * knobs.keys * by_value]

    def __init__(self, grid: WorkloadGrid, knobs: StreamedKnobs) -> None:
        *batch, tile = unravel(grid.block, (*grid.shape[:-2], ceil_div(grid.shape[-2], knobs.height)))
        self.grid, self.knobs, self.head, self.top = grid, knobs, Head(grid, batch), tile * knobs.height
        self.depth, self.width = self.padded(self.head.depth, self.head.width)
        self.warp, self.group, self.member = unravel(grid.thread, (knobs.warps, WARP // self.sharers, self.sharers))
        self.keys, self.columns = knobs.keys // self.sharers, self.width // self.sharers  # of each thread
        sizes = self.shared_floats(self.head.depth, self.head.width, knobs)
        self.tiles = [grid.shared_array(f"tile{i}", "float32", n, 4 * sum(sizes[:i])) for i, n in enumerate(sizes)]
        self._scores = grid.array("scores", "float32", self.rows * self.keys)
        self._means = grid.array("means", "float32", self.rows * self.columns)

    def scores(self, row: Expr, key: Expr) -> Expr:
        return self._scores(self._in_pairs(row, key))

    def means(self, row: Expr, column: Expr) -> Expr:
        return self._means(self._in_pairs(row, column))

    def _in_pairs(self, row: Expr, i: Expr) -> Expr:
        """As a matrix instruction holds its sums."""
        return (i // 2 * self.rows + row) * 2 + i % 2

    def row_of(self, row: Expr) -> Expr:
        return self.warp * FRAGMENT + row * (WARP // self.sharers) + self.group

    def column_of(self, column: Expr) -> Expr:
        return (column // self.run * self.sharers + self.member) * self.run + column % self.run

    def q(self, row: Expr, feature: Expr) -> Expr:
        return self.tiles[0](row * _pitch(self.depth) + feature)

    def k(self, stage: Expr, key: Expr, feature: Expr) -> Expr:
        return self.tiles[1]((stage * self.knobs.keys + key) * _pitch(self.depth) + feature)

    def v(self, stage: Expr, key: Expr, feature: Expr) -> Expr:
        return self.tiles[2]((stage * self.knobs.keys + key) * _pitch(self.width) + feature)

    @abstractmethod
    def key_of(self, key: Expr) -> Expr:
        """Within the step."""

    @abstractmethod
    def add_products(self, code: Statements, stage: Expr) -> None:
        """Of the queries and the keys, to the scores."""

    @abstractmethod
    def add_values(self, code: Statements, stage: Expr) -> None:
        """To the means, with the shares that the scores have become."""

    def add_stages(self) -> None:
        head, lanes = self.head, math.gcd(self.knobs.lanes, self.run, self.head.width)
        across = self.columns // lanes
        with self.grid.written() as code:
            softmax = self._stream(code)

        def place(item: Expr) -> tuple[Index, Expr]:
            query, column = self.top + self.row_of(item // across), self.column_of(item % across * lanes)
            inside = tirx.all(query < head.queries, below(column, head.width, self.width))
            return [*head.batch, tirx.min(query, head.queries - 1), tirx.min(column, head.width - lanes)], inside

        def result(item: Expr, lane: Expr) -> Expr:
            mean = self.means(row := item // across, item % across * lanes + lane)
            return head.result(mean, softmax.highest(row), self.top + self.row_of(row))

        self.grid.epilogue(self.rows * across, lanes, place)(result)

    def _fetch(self, code: Statements, to: Any, x: StridedPointer, first: Expr, tile: Index, ends: Index) -> None:
        """A tile of rows from `first` on, with zeros past the ends. Threads lie along the contiguous axis."""
        self.grid.rely_on(x.pointer, lanes := x.width(math.gcd(self.knobs.lanes, ends[1])))
        shape, order = (tile[0], tile[1] // lanes), -1 if x.strides[-2] == 1 else 1
        count, threads = math.prod(shape), self.knobs.threads
        with code.loop("i", ceil_div(count, threads), unrolled=count <= 8 * threads) as i:
            row, vector = unravel(number := i * threads + self.grid.thread, shape[::order])[::order]
            inside = tirx.all(first + row < ends[0], below(vector * lanes, ends[1], tile[1]))
            with code.when(below(number, count, rounded_up(count, threads))):
                source = x.stored(*self.head.batch, first + row, vector * lanes)
                code.copy_ahead(lanes, to(row, vector * lanes), source, inside)

    def _stream(self, code: Statements) -> RunningSoftmax:
        head, count = self.head, self.knobs.keys
        softmax = RunningSoftmax(self.grid, code, "softmax", self.rows, self.sharers)

        def fetch(first: Expr, stage: Expr) -> None:
            with code.when(first < head.keys):
                keys, values = (lambda *i: self.k(stage, *i)), (lambda *i: self.v(stage, *i))
                self._fetch(code, keys, head.k, first, (count, self.depth), (head.keys, head.depth))
                self._fetch(code, values, head.v, first, (count, self.width), (head.keys, head.width))
            code.call("commit_copies")

        with code.when(tirx.convert(head.keys) > 0):  # else nobody would wait for the copies
            self._fetch(code, self.q, head.q, self.top, (self.knobs.height, self.depth), (head.queries, head.depth))
        fetch(0, 0)
        with code.loop("i", self.rows * self.columns) as i:
            code.set(self._means(i), 0)
        with code.loop("step", ceil_div(head.keys, count), unrolled=False) as step:
            first, stage = step.astype(self.top.ty.dtype) * count, step & 1
            code.call("await_copies<0>")
            code.barrier()
            fetch(first + count, 1 - stage)
            with code.loop("i", self.rows * self.keys) as i:
                code.set(self._scores(i), 0)
            self.add_products(code, stage)
            with code.loop("row", self.rows) as row, code.loop("key", self.keys) as key:
                score = head.score(self.scores(row, key), self.top + self.row_of(row), first + self.key_of(key))
                code.set(self.scores(row, key), score)
            softmax.take(self.scores, self.keys)
            with code.loop("row", self.rows) as row, code.loop("column", self.columns) as column:
                code.set(self.means(row, column), self.means(row, column) * softmax.kept(row))
            self.add_values(code, stage)
        return softmax


class _OnFma(StreamedBlock):
    rows, sharers, run, depth_unit = 4, 8, 4, 4

    @classmethod
    def shared_floats(cls, depth: int, width: int, knobs: StreamedKnobs) -> list[int]:
        """And of the shares, since every thread needs those of all keys."""
        return [*super().shared_floats(depth, width, knobs), knobs.height * (knobs.keys + cls.sharers)]

    def key_of(self, key: Expr) -> Expr:
        return key * self.sharers + self.member

    def _vectors(self, code: Statements, name: str, count: int, first: Any) -> Any:
        values = self.grid.array(name, "float32", 4 * count)
        with code.loop("i", count) as i:
            code.copy(4, values(4 * i), first(i))
        return values

    def add_products(self, code: Statements, stage: Expr) -> None:
        with code.loop("chunk", self.depth // 4, unrolled=False) as chunk:
            q = self._vectors(code, "q", self.rows, lambda row: self.q(self.row_of(row), 4 * chunk))
            k = self._vectors(code, "k", self.keys, lambda key: self.k(stage, self.key_of(key), 4 * chunk))
            with code.loop("i", 4) as i, code.loop("row", self.rows) as row, code.loop("key", self.keys) as key:
                code.set(self.scores(row, key), self.scores(row, key) + q(4 * row + i) * k(4 * key + i))

    def add_values(self, code: Statements, stage: Expr) -> None:
        def shares(row: Expr, key: Expr) -> Expr:
            return self.tiles[3](self.row_of(row) * (self.knobs.keys + self.sharers) + key)

        with code.loop("row", self.rows) as row, code.loop("key", self.keys) as key:
            code.set(shares(row, self.key_of(key)), self.scores(row, key))
        code.barrier()
        with code.loop("chunk", self.knobs.keys // 4, unrolled=False) as chunk:
            p = self._vectors(code, "p", self.rows, lambda row: shares(row, 4 * chunk))
            with code.loop("key", 4) as key:
                v = self._vectors(
                    code, "v", self.columns // 4, lambda i: self.v(stage, 4 * chunk + key, self.column_of(4 * i))
                )
                with code.loop("row", self.rows) as row, code.loop("column", self.columns) as column:
                    code.set(self.means(row, column), self.means(row, column) + p(4 * row + key) * v(column))


class _OnTensorCores(StreamedBlock):
    rows, sharers, run, depth_unit = 2, 4, 2, 16

    def key_of(self, key: Expr) -> Expr:
        return self.column_of(key)

    def add_products(self, code: Statements, stage: Expr) -> None:
        operands, lane = NARROW_FLOATS[self.head.problem.precision], self.group * self.sharers + self.member
        q, k, bits = (self.grid.array(name, "uint32", size) for name, size in (("q", 4), ("k", 4), ("bits", 8)))
        with code.loop("unit", self.depth // operands.in_unit) as unit:
            first = unit * operands.in_unit
            operands.load(code, q, bits, lane, lambda row, i: self.q(self.warp * FRAGMENT + row, first + i))
            with code.loop("fragment", self.knobs.keys // FRAGMENT) as fragment:
                by_column = (0, 2, 1, 3).__getitem__
                operands.load(
                    code,
                    lambda word: k(by_column(word)),
                    bits,
                    lane,
                    lambda key, i: self.k(stage, fragment * FRAGMENT + key, first + i),
                )
                for part in (0, 1):
                    sums = self.scores(0, 4 * fragment + 2 * part)
                    code.call(f"multiply_{operands.name}", *map(address, (sums, q(0), k(2 * part))))

    def add_values(self, code: Statements, stage: Expr) -> None:
        """A thread's shares serve as they lie, and it reads the values of just those keys."""
        operands = NARROW_FLOATS[self.head.problem.precision]
        p, v = self.grid.array("p", "uint32", 4), self.grid.array("v", "uint32", 2)
        with code.loop("unit", self.knobs.keys // operands.in_unit) as unit:
            words = [[(2 * unit + word) * operands.in_word + i for i in range(operands.in_word)] for word in (0, 1)]
            for word in range(4):
                code.set(p(word), operands.word([self.scores(word % 2, key) for key in words[word // 2]]))
            with code.loop("across", self.width // 8) as across:
                for word, keys in enumerate(words):
                    values = [self.v(stage, self.key_of(key), 8 * across + self.group) for key in keys]
                    code.set(v(word), operands.word(values))
                code.call(f"multiply_{operands.name}", *map(address, (self.means(0, 2 * across), p(0), v(0))))


def streamed_block(problem: Attention) -> type[StreamedBlock]:
    return _OnTensorCores if problem.precision in NARROW_FLOATS else _OnFma
