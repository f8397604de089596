"""ONNX's operators that replace elements by index, and what exporters' indices turn out to mean."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from opkiln.codegen.graph import Node, Tensor, constant
from opkiln.codegen.importers.common import check_folded_size
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.importers.picking import assigned, scattered
from opkiln.codegen.importers.shape_tensors import elements_of, is_size
from opkiln.codegen.ops.arithmetic import Add, Cast, Sub
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.logic import And, Compare, Div, Mod, Where
from opkiln.codegen.ops.movement import Broadcast, Concat, Gather, Pad, Reshape, Transpose
from opkiln.codegen.ops.positions import Coordinates, Positions
from opkiln.schedules.limits import Limit
from opkiln.schedules.problems import Combiner
from opkiln.schedules.sizes import Shape, Size, is_open

_COMBINERS: dict[str, Combiner | None] = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}
_COMBINERS |= {"mean": "sum"}

Producers = Mapping[Tensor, Node]


def positions_behind(layer: OnnxLayer, indices: Tensor, shape: Shape) -> Tensor | None:
    """The ascending row-major positions of indices that `NonZero` found in a mask over the leading axes of a shape."""
    producers = layer.graph.producers()
    turned = producers.get(indices)
    found = producers.get(turned.inputs[0]) if turned and turned.op == Transpose((1, 0)) else None
    return found.inputs[0] if found and found.op == Coordinates(shape[: indices.shape[-1]]) else None


class _Ramp(NamedTuple):
    """Each element is `start` plus its index along `axis`, which counts from the last as -1."""

    start: Size
    axis: int | None = None


def _ramp(producers: Producers, x: Tensor) -> _Ramp | None:
    if x.size == 1 and is_size(start := elements_of(x).item()):
        return _Ramp(start)
    if x.data is not None and x.size:
        start, along = x.data.item(0), [(None, 0), *enumerate(np.indices(x.shape, sparse=True), -x.rank)]
        return next((_Ramp(start, axis) for axis, steps in along if (x.data == start + steps).all()), None)
    if (node := producers.get(x)) is None or x.dtype not in ("int32", "int64"):
        return None
    if node.op == Positions((x.size,), (1,)):
        return _Ramp(0, -1)
    if not isinstance(node.op, Add | Broadcast | Reshape) and node.op != Cast("int64"):
        return None
    ramps = [(ramp, each.shape) for each in node.inputs if (ramp := _ramp(producers, each))]
    rising = [(ramp.axis, shape) for ramp, shape in ramps if ramp.axis and shape[ramp.axis] != 1]
    if len(ramps) < len(node.inputs) or len(rising) > 1:
        return None
    start, (axis, shape) = sum(ramp.start for ramp, _ in ramps), rising[0] if rising else (None, ())
    if axis is None or not isinstance(node.op, Reshape):
        return _Ramp(start, axis)
    old, new = _long_axes(shape), _long_axes(x.shape)
    return _Ramp(start, [*new][[*old].index(axis)]) if [*old.values()] == [*new.values()] else None


def _long_axes(shape: Shape) -> dict[int, Size]:
    return {axis: extent for axis, extent in enumerate(shape, -len(shape)) if extent != 1}


def _box(layer: OnnxLayer, indices: Tensor, shape: Shape) -> list[tuple[Size, Size]] | None:
    """The start and the length along each indexed axis, if the indices list a box in row-major order."""
    producers, spans, axes = layer.graph.producers(), [], []
    joined = producers.get(indices)
    is_joined = joined and joined.op == Concat(indices.rank - 1) and len(joined.inputs) == indices.shape[-1]
    parts = joined.inputs if joined and is_joined else layer.split(indices, indices.rank - 1, [1] * indices.shape[-1])
    for part, extent in zip(parts, shape, strict=False):
        if (ramp := _ramp(producers, part)) is None:
            return None
        count = 1 if ramp.axis is None else part.shape[ramp.axis]
        start = layer.position(ramp.start, extent) if count == 1 else ramp.start
        if min(map(layer.graph.dimensions.lowest, (start, extent - start - count))) < 0:
            return None
        spans.append((start, count))
        axes += [ramp.axis] * (count != 1)
    return spans if axes == [*_long_axes((*indices.shape[:-1], 1))] else None


def _with_constant_indices(layer: OnnxLayer, x: Tensor, indices: np.ndarray, updates: Tensor) -> Tensor:
    """Each result is known to be old or an update."""
    targets = indices.reshape(-1, indices.shape[-1])
    indexed, rest = x.shape[: targets.shape[1]], x.shape[targets.shape[1] :]
    check_folded_size(math.prod(indexed) * 4)
    rows = np.arange(math.prod(indexed), dtype=np.int32).reshape(indexed)
    rows[tuple(targets.T)] = rows.size + np.arange(len(targets))
    both = layer.concat([layer.reshape(x, (rows.size, *rest)), layer.reshape(updates, (len(targets), *rest))], 0)
    return layer.add(Gather(0), both, constant(rows))


def _combiner(layer: OnnxLayer) -> Combiner | None:
    return _COMBINERS[layer.choice("reduction", _COMBINERS, "none")]


def _scattered(layer: OnnxLayer, rows: Tensor, targets: Tensor, updates: Tensor, is_sorted: bool = False) -> Tensor:
    if layer.get("reduction") != "mean":
        return scattered(layer, rows, targets, updates, _combiner(layer), is_sorted)
    # One more column counts the terms. Wider sums overflow only where the mean would.
    wide = "float64" if rows.dtype.is_float else rows.dtype if rows.dtype.bits == 64 else "int64"
    old, new = (layer.add(Pad(((0, 0), (0, 1)), 1), layer.cast(each, wide)) for each in (rows, updates))
    sums, counts = layer.split(scattered(layer, old, targets, new, "sum", is_sorted), 1, [rows.shape[1], 1])
    if not rows.dtype.is_float:  # the mean is rounded down
        sums = layer.add(Sub(), sums, layer.add(Mod(), sums, counts))
    return layer.cast(layer.add(Div(), sums, counts), rows.dtype)


def scatter_nd(layer: OnnxLayer) -> Tensor:
    (x, indices, updates), combiner = layer.inputs, _combiner(layer)
    require(1 <= (depth := indices.shape[-1]) <= x.rank, f"its indices {indices.shape} do not fit {x.shape}")
    if indices.data is not None and not combiner and not is_open(*x.shape[:depth]):
        return _with_constant_indices(layer, x, indices.data, updates)
    rest = x.shape[depth:]
    if not combiner and (box := _box(layer, indices, x.shape)):  # an assignment to a slice
        corner, extents = zip(*box, strict=True)
        return assigned(layer, x, corner, layer.reshape(updates, (*extents, *rest)))
    found, count = positions_behind(layer, indices, x.shape), math.prod(indices.shape[:-1])
    targets = found or layer.row_numbers(x.shape, layer.unstack(indices, indices.rank - 1))
    rows = layer.reshape(x, (math.prod(x.shape[:depth]), math.prod(rest)))
    targets, updates = layer.reshape(targets, (count,)), layer.reshape(updates, (count, math.prod(rest)))
    return layer.reshape(_scattered(layer, rows, targets, updates, is_sorted=bool(found)), x.shape)


def scatter_elements(layer: OnnxLayer) -> Tensor:
    x, indices, updates = layer.inputs
    require(indices.rank == x.rank, f"its indices {indices.shape} have not the rank of {x.shape}")
    coordinates = layer.positions(indices.shape, x.rank, indices.dtype)
    coordinates[layer.axis(x)] = indices
    targets = layer.reshape(layer.row_numbers(x.shape, coordinates), (indices.size,))
    rows, updates = layer.reshape(x, (x.size, 1)), layer.reshape(updates, (indices.size, 1))
    return layer.reshape(_scattered(layer, rows, targets, updates), x.shape)


def tensor_scatter(layer: OnnxLayer) -> Tensor:
    """Each place in the cache works out which update is its own."""
    cache, updates, starts = layer.input(0), layer.input(1), layer.optional(2) or constant([0], "int64")
    axis, is_circular = layer.axis(cache), layer.choice("mode", ("linear", "circular")) == "circular"
    (batch, *between), (room, *rest), count = cache.shape[:axis], cache.shape[axis:], updates.shape[axis]
    layer.graph.require(Limit("the room that an update leaves in its cache", room - count))
    starts = starts if is_circular else layer.in_range(starts, room - count + 1, from_end=False)
    steps = layer.add(Sub(), layer.counting(room, "int64"), layer.along(starts, 0, 3))
    steps = layer.add(Mod(), steps, room) if is_circular else steps
    is_new = layer.add(And(), layer.add(Compare("ge"), steps, 0), layer.add(Compare("lt"), steps, count))
    heads = layer.reshape(layer.counting(batch * math.prod(between), "int64"), (batch, math.prod(between), 1))
    layer.graph.require(Limit("the length of an update", count, 1))
    sources = layer.affine(heads, count, layer.add(Where(), is_new, steps, 0))
    new = layer.add(Gather(0), layer.reshape(updates, (heads.size * count, math.prod(rest))), sources)
    updated = layer.add(Where(), layer.with_axis(is_new, 3), new, layer.reshape(cache, new.shape))
    return layer.reshape(updated, cache.shape)
