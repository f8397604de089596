"""Attention with a query in each lane. Elements of keys and values are broadcast, so they may lie in any way."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from tvm import te, tirx

from opkiln.schedules.addressing import offset
from opkiln.schedules.cpu.attention_nest import AttentionTask, RunningSoftmax, held_below, is_always
from opkiln.schedules.cpu.lanes import across_lanes, larger, transpose
from opkiln.schedules.cpu.nests import Store, first_that_holds, keep_in_registers, replace_loop, runs
from opkiln.schedules.expressions import real, size_bits
from opkiln.schedules.intrinsics import int32, load_at, nodes_of, prefetch, sequence, store, with_body
from opkiln.schedules.kernel import Stmt, Tensor
from opkiln.schedules.problems import Access, Expr
from opkiln.schedules.sizes import ceil_div, rounded_up

_MOST_ROWS = 8  # each takes a general register
_NEGLIGIBLE = -104  # e to this power is 0 in float32


def _stays(stride: Expr) -> bool:
    return is_always(stride, 0)


class ManyQueries:
    """Its arrays have a row for each feature or key, and a column for each query. Spare lanes repeat the last query."""

    def __init__(self, task: AttentionTask, choices: Sequence[int]) -> None:
        """`choices` are the numbers of vectors that the task may need, the largest first."""
        self.task, self.choices, self.nest, self.problem = task, choices, task.nest, task.problem
        self.lanes, nest, block = task.machine.lanes, task.nest, task.knobs.block
        self.columns = columns = choices[0] * self.lanes
        self.vectors = choices[0] if len(choices) == 1 else ceil_div(task.count, self.lanes)
        self.softmax = RunningSoftmax(task, choices[0], block * columns)
        self.queries = nest.scratch("queries", self.problem.depth * columns)
        self.results = nest.scratch("results", task.width * columns)
        self.values = nest.scratch("values", block * task.width)
        self.turned_sides = {
            number: nest.scratch("side", columns * (1 if _stays(side.strides[-1]) else block), side.dtype)
            for number, side in enumerate(self.problem.sides)
            if not _stays(side.strides[-2])
        }

    def run(self) -> Stmt:
        nest, task = self.nest, self.task

        def cleared(feature: Expr) -> Stmt:
            place = partial(self._place, feature)
            return nest.tile([nest.keep(self.results, (self.choices[0], self.lanes), lambda *_: real(0), place)])

        start = [self._turn(0, self.problem.q, self.queries, 0, self.problem.depth), *self._turn_sides(False, 0, 1)]
        start += [self.softmax.start(), nest.loop("feature", task.width, cleared)]
        return sequence([*start, task.over_blocks(self._block), nest.loop("vector", self.vectors, self._finish)])

    def _place(self, row: Expr, vector: Expr, lane: Expr) -> Expr:
        return row * self.columns + vector * self.lanes + lane

    def _rows(self, vectors: int) -> int:
        """Of a tile whose sums stay in registers, beside one row of the other operand and a broadcast."""
        fitting = min(_MOST_ROWS, max((self.task.machine.vector_registers - vectors - 1) // vectors, 1))
        return 1 << (fitting.bit_length() - 1)

    def _turn(self, operand: int, access: Access, array: Tensor, start: Expr, length: Expr) -> Stmt:
        """Copy a stretch of each query's row of an operand into that query's column."""
        nest, task, lanes, target = self.nest, self.task, self.lanes, self.nest.buffer_of(array)
        declaration, source = nest.view(nest.operands[operand], access.dtype)

        def address(query: Expr, element: Expr) -> Expr:
            return offset((*task.batch, task.first + held_below(query, task.count), start + element), access.strides)

        def square(vector: Expr, at: Expr) -> Stmt:
            starts = (int32(address(vector * lanes + i, at)) for i in range(lanes))
            rows = [tirx.BufferLoad(source, [tirx.Ramp(each, int32(access.strides[-1]), lanes)]) for each in starts]
            return transpose(rows, [load_at(target, self._place(at + i, vector, 0), lanes) for i in range(lanes)])

        def squares() -> Stmt:
            return nest.loop("vector", self.vectors, lambda v: nest.cover("at", 0, length, lanes, partial(square, v)))

        def single(query: Expr, element: Expr) -> Stmt:
            return store(load_at(target, self._place(element, 0, query)), load_at(source, address(query, element)))

        singles = partial(nest.spans, [(0, self.vectors * lanes), (0, length)], single)
        return sequence([declaration, first_that_holds([(lanes > 1 and length >= lanes, squares), (True, singles)])])

    def _turn_sides(self, follow_keys: bool, start: Expr, length: Expr) -> list[Stmt]:
        sides = ((number, self.problem.sides[number], array) for number, array in self.turned_sides.items())
        return [
            self._turn(3 + number, side, array, start, length)
            for number, side, array in sides
            if _stays(side.strides[-1]) != follow_keys
        ]

    def _score(self, product: Expr, start: Expr, key: Expr, column: Expr) -> Expr:
        """`key` counts from the block's `start`."""

        def side(number: int, access: Access) -> Expr:
            if number not in self.turned_sides:
                return self.nest.readers[3 + number](*self.task.batch, 0, start + key)
            return self.turned_sides[number](column if _stays(access.strides[-1]) else self._place(key, 0, column))

        return self.task.score(product, [side(*each) for each in enumerate(self.problem.sides)])

    def _block(self, start: Expr, keys: Expr) -> Stmt:
        def attend(vectors: int) -> Stmt:
            rows = self._rows(vectors)
            scores = self.nest.loop("keys", ceil_div(keys, rows), partial(self._scores, vectors, start, keys))
            mixes = [
                self.nest.loop("features", count, partial(self._mix, vectors, start, keys, first, size))
                for first, count, size in runs(self.task.width, rows, rows)
            ]
            weights = self.softmax.update(vectors, keys, self.columns, self.lanes, partial(self._copy_value, start))
            return sequence([scores, weights, *mixes])

        tests = [*(tirx.EQ(self.vectors, each) for each in self.choices[:-1]), True]
        work = first_that_holds(zip(tests, (partial(attend, each) for each in self.choices), strict=True))
        if (
            any(not _stays(side.strides[-1]) for side in self.problem.sides)
            and self.task.most_keys > self.task.knobs.block
        ):
            work = self._unless_masked(start, keys, work)
        return sequence([*self._turn_sides(True, start, keys), work])

    def _scores(self, vectors: int, start: Expr, keys: Expr, step: Expr) -> Stmt:
        """A last tile repeats the last key, which changes no maximum."""
        nest, lanes, rows, softmax = self.nest, self.lanes, self._rows(vectors), self.softmax

        def key(row: Expr) -> Expr:
            is_whole = isinstance(keys, int) and keys % rows == 0
            return step * rows + row if is_whole else held_below(step * rows + row, keys)

        def product(row: Expr, column: Expr) -> Expr:
            element = nest.readers[1](*self.task.batch, start + key(row), feature)
            return te.sum(element * self.queries(self._place(feature, 0, column)), axis=feature)

        def place(row: Expr, vector: Expr, lane: Expr) -> Expr:
            return self._place(step * rows + row, vector, lane)

        def score(row: Expr, vector: Expr, lane: Expr) -> Expr:
            return self._score(products(row, vector * lanes + lane), start, key(row), vector * lanes + lane)

        def top(row: Expr, vector: Expr, lane: Expr) -> Expr:
            return larger(softmax.scores(place(row, vector, lane)), softmax.top(vector * lanes + lane))

        feature = te.reduce_axis((0, self.problem.depth), "feature")
        products = te.compute((rows, vectors * lanes), product, "products")
        stores = [
            nest.keep(softmax.scores, (rows, vectors, lanes), score, place),
            nest.keep(softmax.top, (rows, vectors, lanes), top, lambda _, vector, lane: vector * lanes + lane),
        ]
        return nest.tile(stores, lambda sch: keep_in_registers(sch, products, lanes))

    def _copy_value(self, start: Expr, key: Expr) -> list[Store]:
        """Values are read in several passes. Where they lie, they may all fall into one set of the first cache."""

        def part(first: int, count: int, size: int) -> Store:
            return self.nest.keep(
                self.values,
                (count, size),
                lambda run, i: self.nest.readers[2](*self.task.batch, start + key, first + run * size + i),
                lambda run, i: key * self.task.width + first + run * size + i,
            )

        return [part(*run) for run in runs(self.task.width, self.lanes, 1)]

    def _mix(self, vectors: int, start: Expr, keys: Expr, origin: int, features: int, step: Expr) -> Stmt:
        nest, lanes, softmax, first = self.nest, self.lanes, self.softmax, origin + step * features

        def weighted(feature: Expr, column: Expr) -> Expr:
            element = self.values(key * self.task.width + first + feature)
            return te.sum(element * softmax.scores(self._place(key, 0, column)), axis=key)

        def place(feature: Expr, vector: Expr, lane: Expr) -> Expr:
            return self._place(first + feature, vector, lane)

        def result(feature: Expr, vector: Expr, lane: Expr) -> Expr:
            column = vector * lanes + lane
            return self.results(place(feature, vector, lane)) * softmax.fading(column) + sums(feature, column)

        key = te.reduce_axis((0, keys), "key")
        sums = te.compute((features, vectors * lanes), weighted, "sums")
        stores = [nest.keep(self.results, (features, vectors, lanes), result, place)]
        tile = nest.tile(stores, lambda sch: keep_in_registers(sch, sums, lanes))
        return self._fetching(tile, start, first) if self.task.most_keys > self.task.knobs.block else tile

    def _fetching(self, tile: Stmt, start: Expr, feature: Expr) -> Stmt:
        """Each pass fetches a line of the next block's keys and values. No processor foresees rows so far apart."""
        nest, problem = self.nest, self.problem
        (loop,) = (each for each in nodes_of(tile, tirx.For) if each.kind == tirx.ForKind.SERIAL)
        views = [nest.view(operand, "float32") for operand in nest.operands[1:3]]

        def with_fetches(ahead: Expr, loop: Stmt) -> Stmt:
            places = (problem.k, feature * problem.depth // self.task.width), (problem.v, feature)
            addresses = (offset((*self.task.batch, ahead + loop.loop_var, at), x.strides) for x, at in places)
            fetches = [prefetch(load_at(buffer, at), 2) for (_, buffer), at in zip(views, addresses, strict=True)]
            return with_body(loop, sequence([*fetches, loop.body]))

        following = int32(start + self.task.knobs.block)
        ahead = tirx.Select(following < problem.keys, following, 0)
        fetching = nest.lets([ahead], lambda ahead: replace_loop(tile, loop, partial(with_fetches, ahead)))
        return sequence([*(declaration for declaration, _ in views), fetching])

    def _unless_masked(self, start: Expr, keys: Expr, work: Stmt) -> Stmt:
        """Leave out a block of finite values whose weights would all be 0, whatever products its keys can give.

        Most blocks fail the first test, which is of their first key alone.
        """
        nest, lanes = self.nest, self.lanes
        excess, reach = nest.scratch("excess", lanes), nest.scratch("reach", lanes)
        largest = nest.scratch("largest", lanes, "int32")  # the bits of a magnitude, among which NaN is the largest

        def fill(array: Tensor, value: Callable[[Expr], Expr]) -> Stmt:
            return nest.tile([nest.keep(array, (lanes,), value, lambda lane: lane)])

        def folded(array: Tensor) -> Stmt:
            vector = load_at(nest.buffer_of(array), 0, lanes)
            return store(vector, across_lanes(vector, tirx.Max))

        def compare(products: Callable[[Expr], list[Expr]], vector: Expr, key: Expr) -> Stmt:
            def highest(lane: Expr) -> Expr:
                scores = [self._score(each, start, key, vector * lanes + lane) for each in products(lane)]
                return tirx.Max(excess(lane), reduce(tirx.Max, scores) - self.softmax.peak(vector * lanes + lane))

            return fill(excess, highest)

        def widen(key: Expr) -> Stmt:
            def stretch(operand: int, features: int) -> Stmt:
                size = min(lanes, features)

                def value(at: Expr, lane: Expr) -> Expr:
                    element = nest.readers[operand](*self.task.batch, start + key, at + lane)
                    return tirx.max(largest(lane), size_bits(element))

                def tile(at: Expr) -> Stmt:
                    return nest.tile([nest.keep(largest, (size,), partial(value, at), lambda lane: lane)])

                return nest.cover("at", 0, features, size, tile)

            return sequence([stretch(1, self.problem.depth), stretch(2, self.task.width)])

        def bounded(vector: Expr) -> Stmt:
            def add(feature: Expr) -> Stmt:
                query = partial(self._place, feature, vector)
                return fill(reach, lambda i: reach(i) + tirx.abs(self.queries(query(i))))

            def products(lane: Expr) -> list[Expr]:
                return [reach(lane), -reach(lane)]

            sums = [fill(reach, lambda _: real(1)), nest.loop("feature", self.problem.depth, add)]
            sums.append(fill(reach, lambda i: reach(i) * real(2) * tirx.reinterpret("float32", largest(i))))
            spoilt = fill(excess, lambda i: tirx.Select(reach(i) < real(math.inf), excess(i), real(0)))
            return sequence([*sums, spoilt, nest.loop("key", keys, partial(compare, products, vector))])

        is_masked = load_at(nest.buffer_of(excess), 0) < real(_NEGLIGIBLE)
        glance = nest.loop("vector", self.vectors, lambda vector: compare(lambda _: [real(0)], vector, 0))
        proof = [fill(largest, lambda _: int32(0)), nest.loop("key", keys, widen), folded(largest)]
        proof += [nest.loop("vector", self.vectors, bounded), folded(excess)]
        tests = [fill(excess, lambda _: real(-math.inf)), glance, folded(excess)]
        tests.append(tirx.IfThenElse(is_masked, sequence(proof), None))
        return sequence([*tests, tirx.IfThenElse(is_masked, tirx.Evaluate(0), work)])

    def _finish(self, vector: Expr) -> Stmt:
        """One vector of queries is turned back, and each is written."""
        nest, task, lanes = self.nest, self.task, self.lanes
        length = rounded_up(task.width, lanes)
        rows = nest.scratch("rows", lanes * length)
        source, target = nest.buffer_of(self.results), nest.buffer_of(rows)

        def square(step: Expr) -> Stmt:
            features = [
                held_below(step * lanes + i, task.width) if length > task.width else step * lanes + i
                for i in range(lanes)
            ]
            columns = [load_at(source, self._place(feature, vector, 0), lanes) for feature in features]
            return transpose(columns, [load_at(target, i * length + step * lanes, lanes) for i in range(lanes)])

        def write(row: Expr) -> Stmt:
            query = vector * lanes + row
            return task.write(
                task.batch, task.first + query, lambda i: rows(row * length + i), self.softmax.total(query)
            )

        count = tirx.min(int32(task.count - vector * lanes), lanes)
        return sequence([nest.loop("square", length // lanes, square), nest.loop("row", count, write)])
