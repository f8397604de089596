"""Elements that are picked or replaced by what the data holds, for the translators of every format."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.importers.layer import Layer
from opkiln.codegen.importers.measuring import Measurer
from opkiln.codegen.ops.arithmetic import Add, Mul, Sub
from opkiln.codegen.ops.base import Op, with_extent
from opkiln.codegen.ops.control import Loop
from opkiln.codegen.ops.logic import Compare, Maximum, Minimum, Where
from opkiln.codegen.ops.movement import Broadcast, Gather, Pad, Reshape, Slice
from opkiln.codegen.ops.positions import Coordinates
from opkiln.codegen.ops.scans import CountUpTo, Cumulative, TruePositions
from opkiln.codegen.ops.selection import TopIndices
from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import Combiner
from opkiln.schedules.sizes import Size, dimension, most

_COMBINING: dict[str, Op] = {"sum": Add(), "prod": Mul(), "max": Maximum(), "min": Minimum()}


def true_positions(layer: Layer, x: Tensor) -> Tensor:
    """Of the elements that are not zero, in row-major order."""
    mask = layer.reshape(layer.cast(x, "bool"), (1, x.size))
    count = Measurer(layer.graph).size(layer.combine(layer.cast(mask, "uint8"), (1,), "sum"))
    return layer.reshape(layer.add(TruePositions(count), mask), (count,))


def nonzero(layer: Layer, x: Tensor) -> Tensor:
    """As `np.nonzero`, with a row for each axis."""
    return layer.add(Coordinates(x.shape), true_positions(layer, x))


def _ascending(layer: Layer, vector: Tensor) -> Tensor:
    """The order in which it ascends, with the earlier of equal elements first."""
    return layer.add(TopIndices("min", 0, vector.size), vector)


def _ascending_rows(layer: Layer, rows: Tensor) -> Tensor:
    """Likewise for rows, as a dictionary orders words. Each pass sorts by one column, from the last on."""
    count, width = rows.shape
    if width == 1:
        return _ascending(layer, layer.reshape(rows, (count,)))
    counter = "sorted columns"
    body = Graph([order := Tensor("order", (count,), DType.int64), given := Tensor("rows", rows.shape, rows.dtype)])
    body.layer = layer.graph.layer
    column = body.add(Slice(1, width - 1 - dimension(counter, 0, max(most(width) - 1, 0)), 1), given)
    keys = body.add(Gather(0), body.add(Reshape((count,)), column), order)
    body.outputs["order"] = body.add(Gather(0), order, body.add(TopIndices("min", 0, count), keys))
    return Loop((body,), counter, width, 1).add_to(layer.graph, layer.counting(count, "int64"), rows)[0]


class Distinct(NamedTuple):
    values: Tensor
    firsts: Tensor  # where each first appears
    inverse: Tensor  # which of them each part of the input is
    counts: Tensor


def distinct(layer: Layer, x: Tensor, axis: int, is_sorted: bool) -> Distinct:
    """The distinct parts along an axis, in ascending order or as they first appear. No NaN equals another."""
    length, others = x.shape[axis], with_extent(tuple(range(x.rank)), axis)
    rows = layer.reshape(layer.transpose(x, (axis, *others)), (length, math.prod(x.shape[i] for i in others)))
    rows = layer.cast(layer.graph.labelled(rows, None), rows.dtype.stored)
    order, places = _ascending_rows(layer, rows), layer.counting(length, "int32")
    rows = layer.add(Gather(0), rows, order)
    before = layer.add(Gather(0), rows, layer.add(Sub(), places, 1))
    differs = layer.reshape(layer.combine(layer.add(Compare("ne"), rows, before), (1,), "max"), (length,))
    begins = layer.add(Where(), layer.add(Compare("eq"), places, 0), True, differs)
    starts = true_positions(layer, begins)
    bounds = layer.concat([starts, layer.graph.shape_tensor([length], "int32")], 0)
    counts = layer.cast(layer.add(Sub(), layer.slice(bounds, 0, 1, starts.size), starts), "int64")
    groups = layer.add(Sub(), layer.add(Cumulative(0, "sum"), layer.cast(begins, "int64")), 1)
    firsts, inverse = layer.add(Gather(0), order, starts), layer.add(Gather(0), groups, _ascending(layer, order))
    if not is_sorted:
        by_appearance = _ascending(layer, firsts)
        firsts, counts = (layer.add(Gather(0), each, by_appearance) for each in (firsts, counts))
        inverse = layer.add(Gather(0), _ascending(layer, by_appearance), inverse)
    return Distinct(layer.add(Gather(axis), x, firsts), firsts, inverse, counts)


def scattered(
    layer: Layer, rows: Tensor, targets: Tensor, updates: Tensor, combiner: Combiner | None, is_sorted: bool = False
) -> Tensor:
    """A matrix with rows replaced by `updates`, or combined with them. Of several replacements the last stays.

    No kernel writes where the data says, so each row looks for its own number among the sorted targets.
    """
    targets = layer.cast(targets, "int32")
    if not is_sorted:
        order = _ascending(layer, targets)
        targets, updates = (layer.add(Gather(0), each, order) for each in (targets, updates))
    if combiner:
        groups = layer.add(Broadcast(updates.shape), layer.with_axis(targets, 1))
        updates = layer.add(Cumulative(0, combiner), updates, groups)
    # One more target, before all others, gives every search something to find.
    targets, updates = layer.add(Pad(((1, 0),), -1), targets), layer.add(Pad(((1, 0), (0, 0))), updates)
    numbers = layer.counting(rows.shape[0], "int32")
    last = layer.add(Sub(), layer.add(CountUpTo(most(targets.size).bit_length()), targets, numbers), 1)
    nearest, new = (layer.add(Gather(0), each, last) for each in (targets, updates))
    new = layer.add(_COMBINING[combiner], rows, new) if combiner else new
    return layer.add(Where(), layer.with_axis(layer.add(Compare("eq"), nearest, numbers), 1), new, rows)


def assigned(layer: Layer, x: Tensor, corner: Sequence[Size], block: Tensor, axis: int = 0) -> Tensor:
    """With a block of the same rank in place of its elements from a corner on."""
    if not corner:
        return block
    start, extent = corner[0], block.shape[axis]
    before, middle, after = layer.split(x, axis, [start, extent, x.shape[axis] - start - extent])
    return layer.concat([before, assigned(layer, middle, corner[1:], block, axis + 1), after], axis)
