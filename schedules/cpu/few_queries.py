"""Attention for one query at a time, as in decoding: keys lie in the lanes of scores, and features in those of results.

Heads that share their keys and values are served together, by the task of the first of them.
"""

import math
from collections.abc import Sequence
from functools import partial

from tvm import te, tirx

from opkiln.schedules.cpu.attention_nest import AttentionTask, RunningSoftmax, is_always
from opkiln.schedules.cpu.lanes import Pairing, across_lanes, larger, sum_each
from opkiln.schedules.cpu.nests import keep_in_registers, runs
from opkiln.schedules.expressions import real
from opkiln.schedules.intrinsics import load_at, sequence, splat, store
from opkiln.schedules.kernel import Stmt, Tensor
from opkiln.schedules.problems import Expr
from opkiln.schedules.sizes import ceil_div

_MOST_HEADS = 4


class FewQueries:
    def __init__(self, task: AttentionTask) -> None:
        self.task, self.nest, self.problem, self.lanes = task, task.nest, task.problem, task.machine.lanes
        extent, shared = task.shape[-3], all(is_always(x.strides[-3], 0) for x in (self.problem.k, self.problem.v))
        sharing = extent if shared and isinstance(extent, int) else 1
        self.heads = max(count for count in range(1, _MOST_HEADS + 1) if sharing % count == 0)
        self.row = task.knobs.block + self.lanes  # of one head's scores, with room to pad the last vector
        self.softmax = RunningSoftmax(task, self.heads, self.heads * self.row)
        self.products = self.nest.scratch("products", self.heads * self.row)
        self.results = self.nest.scratch("results", self.heads * task.width)

    def run(self) -> Stmt:
        task = self.task
        queries = self.nest.span("query", task.first, task.first + task.count, self._query)
        if self.heads == 1:
            return queries
        return tirx.IfThenElse(tirx.EQ(tirx.truncmod(task.batch[-1], self.heads), 0), queries, None)

    def _batch(self, head: Expr) -> Sequence[Expr]:
        return (*self.task.batch[:-1], self.task.batch[-1] + head)

    def _query(self, query: Expr) -> Stmt:
        nest, task, width = self.nest, self.task, self.task.width

        def write(head: Expr) -> Stmt:
            total = self.softmax.total(head * self.lanes)
            return task.write(self._batch(head), query, lambda i: self.results(head * width + i), total)

        clear = nest.loop("i", self.heads * width, lambda i: store(load_at(nest.buffer_of(self.results), i), real(0)))
        totals = self._folded(self.softmax.total, tirx.Add)
        blocks = task.over_blocks(partial(self._block, query))
        return sequence([self.softmax.start(), clear, blocks, *totals, nest.loop("head", self.heads, write)])

    def _folded(self, array: Tensor, combine: Pairing) -> list[Stmt]:
        vectors = [load_at(self.nest.buffer_of(array), head * self.lanes, self.lanes) for head in range(self.heads)]
        return [store(vector, across_lanes(vector, combine)) for vector in vectors]

    def _block(self, query: Expr, start: Expr, keys: Expr) -> Stmt:
        nest, lanes, softmax, row = self.nest, self.lanes, self.softmax, self.row

        def scores(first: Expr, size: int) -> Stmt:
            def score(head: Expr, i: Expr) -> Expr:
                sides = [read(*self._batch(head), query, start + first + i) for read in nest.readers[3:]]
                return self.task.score(self.products(head * row + first + i), sides)

            return nest.tile([nest.keep(softmax.scores, (self.heads, size), score, lambda h, i: h * row + first + i)])

        def raise_top(step: Expr) -> Stmt:
            def top(head: Expr, lane: Expr) -> Expr:
                return larger(softmax.scores(head * row + step * lanes + lane), softmax.top(head * lanes + lane))

            return nest.tile([nest.keep(softmax.top, (self.heads, lanes), top, lambda head, i: head * lanes + i)])

        ends = (load_at(nest.buffer_of(softmax.scores), head * row + keys, lanes) for head in range(self.heads))
        steps, by_keys = ceil_div(keys, lanes), is_always(self.problem.k.strides[-2], 1)
        sizes = [min(lanes, keys)] if isinstance(keys, int) else list(dict.fromkeys((lanes, 1)))
        if by_keys:
            products = nest.ladder("key", 0, keys, sizes, partial(self._along_keys, query, start))
        else:
            products = self._along_features(query, start, keys)
        return sequence(
            [
                products,
                nest.ladder("key", 0, keys, sizes, scores),
                *(store(end, splat(-math.inf, "float32", lanes)) for end in ends),
                nest.loop("step", steps, raise_top),
                *self._folded(softmax.top, larger),
                softmax.update(self.heads, steps, lanes, row),
                *self._mixes(start, keys),
            ]
        )

    def _along_keys(self, query: Expr, start: Expr, first: Expr, size: int) -> Stmt:
        """Products with keys that lie transposed."""
        nest, feature = self.nest, te.reduce_axis((0, self.problem.depth), "feature")

        def product(head: Expr, i: Expr) -> Expr:
            key = nest.readers[1](*self.task.batch, start + first + i, feature)
            return te.sum(nest.readers[0](*self._batch(head), query, feature) * key, axis=feature)

        sums = te.compute((self.heads, size), product, "sums")
        stores = [nest.keep(self.products, (self.heads, size), sums, lambda head, i: head * self.row + first + i)]
        return nest.tile(stores, lambda sch: keep_in_registers(sch, sums, size))

    def _along_features(self, query: Expr, start: Expr, keys: Expr) -> Stmt:
        """Each key leaves a vector of partial sums, and a square of those is summed at once."""
        nest, block, depth = self.nest, self.task.knobs.block, self.problem.depth
        run = math.gcd(depth, self.lanes)
        parts = nest.scratch("parts", self.heads * block * run)

        def dots(key: Expr) -> Stmt:
            def product(head: Expr, lane: Expr) -> Expr:
                element = nest.readers[1](*self.task.batch, start + key, step * run + lane)
                return te.sum(nest.readers[0](*self._batch(head), query, step * run + lane) * element, axis=step)

            step = te.reduce_axis((0, depth // run), "step")
            sums = te.compute((self.heads, run), product, "sums")
            stores = [nest.keep(parts, (self.heads, run), sums, lambda head, i: (head * block + key) * run + i)]
            return nest.tile(stores, lambda sch: keep_in_registers(sch, sums, run))

        def pad(key: Expr, head: Expr) -> Stmt:
            return store(load_at(nest.buffer_of(parts), (head * block + key) * run, run), splat(0, "float32", run))

        def square(head: Expr, step: Expr) -> Stmt:
            vectors = [load_at(nest.buffer_of(parts), (head * block + step * run + i) * run, run) for i in range(run)]
            return sum_each(vectors, load_at(nest.buffer_of(self.products), head * self.row + step * run, run))

        squares = ceil_div(keys, run)
        padding = nest.spans([(keys, squares * run), (0, self.heads)], pad)
        return sequence([nest.loop("key", keys, dots), padding, nest.spans([(0, self.heads), (0, squares)], square)])

    def _mixes(self, start: Expr, keys: Expr) -> list[Stmt]:
        nest, softmax, heads, width = self.nest, self.softmax, self.heads, self.task.width
        most_vectors = min(8, max((self.task.machine.vector_registers - 1 - heads) // heads, 1))
        widest = self.lanes << (most_vectors.bit_length() - 1)

        def mix(first: int, size: int, step: Expr) -> Stmt:
            lanes, at = min(size, self.lanes), first + step * size

            def weighted(head: Expr, i: Expr) -> Expr:
                element = nest.readers[2](*self.task.batch, start + key, at + i)
                return te.sum(softmax.scores(head * self.row + key) * element, axis=key)

            def place(head: Expr, vector: Expr, lane: Expr) -> Expr:
                return head * width + at + vector * lanes + lane

            def result(head: Expr, vector: Expr, lane: Expr) -> Expr:
                earlier = self.results(place(head, vector, lane)) * softmax.fading(head * self.lanes)
                return earlier + sums(head, vector * lanes + lane)

            key = te.reduce_axis((0, keys), "key")
            sums = te.compute((heads, size), weighted, "sums")
            stores = [nest.keep(self.results, (heads, size // lanes, lanes), result, place)]
            return nest.tile(stores, lambda sch: keep_in_registers(sch, sums, lanes))

        return [
            nest.loop("features", count, partial(mix, first, size)) for first, count, size in runs(width, widest, 1)
        ]
