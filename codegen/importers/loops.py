"""Loops, for every format. Each gives the last value of all that it carries, and then its stacks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.bodies import closed, new_size, padded, restated, translated
from opkiln.codegen.importers.common import AfterBlocker, GraphBuilder, Unsupported, check_node_count
from opkiln.codegen.importers.layer import Layer
from opkiln.codegen.importers.shape_tensors import elements_of, is_size
from opkiln.codegen.ops.arithmetic import Add
from opkiln.codegen.ops.base import require, with_extent
from opkiln.codegen.ops.checks import Approved, Verdict
from opkiln.codegen.ops.control import Loop
from opkiln.codegen.ops.logic import And, Compare
from opkiln.codegen.status import Status
from opkiln.schedules.sizes import MAX_ELEMENTS, Size, dimension, dimensions_in, is_open, least, most, pinned

_MOST_UNROLLED = 64  # passes of a loop whose shapes change

# From a pass's number and the carried values to their next ones, and then what is stacked.
Step = Callable[[Size, Sequence[Tensor]], Sequence[Tensor]]


def row_of(layer: Layer, x: Tensor, number: Size) -> Tensor:
    return layer.without_axes(layer.slice(x, 0, number, 1), [0])


def backwards(layer: Layer, x: Tensor) -> Tensor:
    return layer.slice(x, 0, x.shape[0] - 1, x.shape[0], -1)


def one_size(x: Tensor) -> Size | None:
    """The one whole number in a tensor, if sizes tell it."""
    return size if x.size == 1 and not x.quant and is_size(size := elements_of(x).item()) else None


def counting(step: Step, layer: Layer, initial: Sequence[Tensor], increments: Mapping[int, int]) -> Step:
    """For carried values to which each pass adds a number, or nothing. The body can then fold what reads them."""

    def known(index: int, number: Size, carried: Tensor) -> Tensor:
        first, increment = initial[index], increments.get(index)
        if increment == 0:
            return first
        if increment is None or (start := one_size(first)) is None or first.dtype.bits < 32:
            return carried
        value = start + number * increment
        fits = max(most(value), -least(value)) <= MAX_ELEMENTS
        return layer.reshape(layer.graph.shape_tensor(value, first.dtype), first.shape) if fits else carried

    return lambda number, carried: step(number, [known(i, number, x) for i, x in enumerate(carried)])


def repeated(layer: Layer, count: Size, initial: Sequence[Tensor], step: Step) -> list[Tensor]:
    if count == 1:
        return _unrolled(layer, count, initial, step)
    return _Draft(layer, count, initial, step).finished()


def scanned(
    layer: Layer, rows: Sequence[Tensor], initial: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    """A pass for each row. The step takes the carried values, and then a row of each tensor."""
    for x in rows:
        layer.equate(rows[0].shape[0], x.shape[0], f"{rows[0]} and {x} differ in length")

    def on_rows(number: Size, carried: Sequence[Tensor]) -> Sequence[Tensor]:
        return step(*carried, *(row_of(layer, x, number) for x in rows))

    return repeated(layer, rows[0].shape[0], initial, on_rows)


def repeated_while(
    layer: Layer, limit: Size | Tensor | None, initial: Sequence[Tensor], step: Step, has_stacks: bool = False
) -> list[Tensor]:
    """For at most `limit` passes, while the first carried value is true. That one is left out of the results."""
    graph, (going, *others) = layer.graph, initial
    true = constant(np.ones(going.shape, bool))

    def allowed(flag: Tensor, number: Size) -> Tensor:
        require(flag.dtype == "bool" and flag.size == 1, f"its condition {flag} is not one bool")
        if not isinstance(limit, Tensor):
            return layer.reshape(flag, ())
        below = layer.add(Compare("lt"), graph.shape_tensor(number, limit.dtype), layer.reshape(limit, ()))
        return layer.add(And(), layer.reshape(flag, ()), below)

    def counted(number: Size, carried: Sequence[Tensor]) -> Sequence[Tensor]:
        flag, *results = step(number, [true, *carried[2:]])
        return [allowed(flag, number + 1), graph.shape_tensor(number + 1, "int64"), *results]

    if limit is not None and not isinstance(limit, Tensor):
        count, is_bounded = limit, True
    else:
        count, is_bounded = graph.data_limit("its number of passes") if has_stacks else MAX_ELEMENTS, False
    draft = _Draft(layer, count, [allowed(going, 0), constant(0, "int64"), *others], counted)
    if is_bounded and draft.never_stops:
        return repeated(layer, count, others, lambda number, carried: step(number, [true, *carried])[1:])
    unfinished, passes, *results = draft.finished(is_conditional=True)
    if has_stacks:
        wanted = passes if is_bounded else layer.add(Add(), passes, layer.cast(unfinished, "int64"))
        length = new_size(graph, wanted, "passes", most(count))
        return [y if i < len(others) else layer.slice(y, 0, 0, length) for i, y in enumerate(results)]
    if is_bounded:
        return results
    verdict = layer.add(Verdict(Status.OVER_LIMIT), layer.cast(unfinished, "uint8"))
    return [y if y in others else graph.add(Approved(), y, verdict) for y in results]


@contextmanager
def _in_pass(graph: GraphBuilder, number: Size) -> Iterator[None]:
    first = len(graph.blockers)
    graph.passes.append(number)
    try:
        yield
    finally:
        graph.passes.pop()
        for index, blocker in enumerate(graph.blockers[first:], first):
            if is_open(number) and repr(str(number)) in blocker.remedy:  # no flag can pin a counter
                reason = f"{blocker.reason}, but {number} counts a loop's passes"
                graph.blockers[index] = replace(blocker, reason=reason, remedy="export the loop unrolled")


def _unrolled(layer: Layer, count: int, carried: Sequence[Tensor], step: Step) -> list[Tensor]:
    passes = []
    for number in range(count):
        check_node_count(f"{layer.graph.model}, unrolled,", len(layer.graph.nodes) + number)
        with _in_pass(layer.graph, number):
            blockers, results = len(layer.graph.blockers), step(number, carried)
        if len(layer.graph.blockers) > blockers:
            raise AfterBlocker
        carried, rows = results[: len(carried)], results[len(carried) :]
        passes.append([layer.with_axis(row, 0) for row in rows])
    return [*carried, *(layer.concat(rows, 0) for rows in zip(*passes, strict=True))]


class _Draft:
    """A loop's body, translated for carried values of the initial shapes."""

    def __init__(self, layer: Layer, count: Size, initial: Sequence[Tensor], step: Step) -> None:
        self.layer, self.graph, self.count, self.initial, self.step = layer, layer.graph, count, initial, step
        self.counter = f"_pass_{len(self.graph.enclosing)}"
        while self.counter in self.graph.request.dims:
            self.counter += "_"
        number = dimension(self.counter, 0, max(most(count) - 1, 0))
        self.carried = [Tensor(x.name, x.shape, x.dtype, x.quant) for x in initial]
        with _in_pass(self.graph, number):
            self.body = translated(self.graph, lambda: self._as_carried(step(number, self.carried)))
        require(len(self.body.results) >= len(initial), "its body gives fewer values than it carries")
        self.pairs = list(zip(self.carried, self.body.results, strict=False))
        for x, y in self.pairs:
            require(x.dtype == y.dtype, f"its body turns {x} into {y}")

    def _as_carried(self, results: Sequence[Tensor]) -> list[Tensor]:
        """In the carried values' own shapes, where the body has needed two dimensions to be equal."""
        lowest, results = self.graph.dimensions.lowest, list(results)
        for index, (x, y) in enumerate(zip(self.carried, results, strict=False)):
            if x.rank == y.rank and all(
                lowest(a - b) == lowest(b - a) == 0 for a, b in zip(x.shape, y.shape, strict=True)
            ):
                results[index] = self.graph.restated(y, x.shape)
        return results

    @property
    def never_stops(self) -> bool:
        """Whether its condition, the first carried value, holds before every pass."""
        first, following = one_size(self.initial[0]), one_size(self.body.results[0])
        before_last = {self.counter: dimension(self.counter, 0, max(most(self.count) - 2, 0))}
        return first == 1 and following is not None and pinned(following, before_last) == 1

    def finished(self, is_conditional: bool = False) -> list[Tensor]:
        if any(x.shape != y.shape for x, y in self.pairs):
            if not (is_conditional or is_open(self.count)) and 0 < self.count <= _MOST_UNROLLED:
                return _unrolled(self.layer, self.count, self.initial, self.step)
            return self._with_room(is_conditional)
        stacked = self.body.results[len(self.initial) :]
        for y in stacked:
            if {each.name for each in dimensions_in(*y.shape)} & {self.counter, *self.body.own_dims}:
                raise Unsupported(f"the shape of its stacked {y.name!r} varies between passes", "pad it to one shape")
        # A value that comes back unchanged is read from outside.
        same = {x: first for (x, y), first in zip(self.pairs, self.initial, strict=True) if y is x or y is first}
        if is_conditional:
            same.pop(self.carried[0], None)
        kept = [i for i, x in enumerate(self.carried) if x not in same]
        with self.graph.inside(self.body):
            self.body.results = [self.graph.labelled(self.pairs[i][1], self.carried[i].quant) for i in kept] + stacked
        (body,), outside = closed(self.graph, [self.body.reading(same)], [self.carried[i] for i in kept])
        loop = Loop((body,), self.counter, self.count, len(kept), is_conditional)
        results = iter(loop.add_to(self.graph, *(self.initial[i] for i in kept), *outside))
        return [*(same.get(x) or next(results) for x in self.carried), *results]

    def _with_room(self, is_conditional: bool) -> list[Tensor]:
        """Each value whose shape changes lies in the corner of a tensor at the data limit, beside its extents."""
        layer, graph, changing = self.layer, self.graph, list[tuple[int, int]]()
        for index, (x, y) in enumerate(self.pairs):
            if x.rank != y.rank:
                raise Unsupported(f"its body turns {x} into {y}", "carry values of one rank")
            changing += [(index, axis) for axis in range(x.rank) if x.shape[axis] != y.shape[axis]]
        limit, count = layer.graph.data_limit(f"the shape of {self.initial[changing[0][0]].name!r}"), len(self.initial)

        def packed(values: Sequence[Tensor]) -> list[Tensor]:
            values, extents = list(values), [graph.shape_tensor(values[i].shape[axis], "int64") for i, axis in changing]
            for (i, axis), extent in zip(changing, extents, strict=True):
                if most(values[i].shape[axis]) > limit:
                    size = new_size(graph, extent, "size", limit)
                    values[i] = restated(graph, values[i], with_extent(values[i].shape, axis, size))
                values[i] = padded(graph, values[i], with_extent(values[i].shape, axis, limit))
            return [*values[:count], *extents, *values[count:]]

        def unpacked(values: Sequence[Tensor]) -> list[Tensor]:
            values, extents = [*values[:count], *values[count + len(changing) :]], values[count:]
            for (i, axis), extent in zip(changing, extents, strict=False):
                values[i] = layer.slice(values[i], axis, 0, new_size(graph, extent, "size", limit))
            return values

        roomy = _Draft(layer, self.count, packed(self.initial), lambda n, now: packed(self.step(n, unpacked(now))))
        return unpacked(roomy.finished(is_conditional))
