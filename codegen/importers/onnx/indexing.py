"""ONNX's operators that pick elements by index. They all become a `Gather`, or a choice by position."""

import math

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import check_folded_size, checked_axis, constant_value
from opkiln.codegen.importers.onnx.call import Call, Translator
from opkiln.codegen.ops.arithmetic import Add, Clamp, Mul
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.checks import CheckIndices
from opkiln.codegen.ops.logic import Compare, Minimum, Where
from opkiln.codegen.ops.movement import Gather
from opkiln.codegen.ops.positions import TakeAlong, diagonals
from opkiln.codegen.ops.selection import TopIndices, is_at


def positions(extent: int, axis: int, rank: int) -> Tensor:
    """Each element's index along an axis, shaped to broadcast."""
    check_folded_size(extent * 8)
    return constant(np.arange(extent).reshape(extent, *[1] * (rank - 1 - axis)), "int64")


def _from_start(call: Call, indices: Tensor, extent: int) -> Tensor:
    indices = call.cast(indices, "int64")
    return call.add(Where(), call.add(Compare("lt"), indices, 0), call.add(Add(), indices, extent), indices)


def _flat_offsets(call: Call, shape: tuple[int, ...], coordinates: list[Tensor]) -> Tensor:
    offsets = constant(0, "int64")
    for extent, coordinate in zip(shape, coordinates, strict=True):
        inside = _from_start(call, call.add(CheckIndices(extent, from_end=True), coordinate), extent)
        offsets = call.add(Add(), call.add(Mul(), offsets, extent), inside)
    return offsets


def _gather(call: Call) -> Tensor:
    x, indices = call.inputs
    axis = call.axis(x)
    extent = x.shape[axis]
    indices = call.add(CheckIndices(extent, from_end=True), indices)
    if indices.data is not None and indices.size == 1:
        picked = call.slice(x, axis, indices.data.item() % extent, 1)
        return call.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return call.add(Gather(axis), x, indices)


def _gather_elements(call: Call) -> Tensor:
    x, indices = call.inputs
    coordinates = [positions(extent, axis, x.rank) for axis, extent in enumerate(indices.shape)]
    coordinates[call.axis(x)] = indices
    return call.add(Gather(0), call.reshape(x, (x.size,)), _flat_offsets(call, x.shape, coordinates))


def _gather_nd(call: Call) -> Tensor:
    (x, indices), batch_axes = call.inputs, call.get("batch_dims", 0)
    last = indices.rank - 1
    coordinates = [positions(indices.shape[axis], axis, last) for axis in range(batch_axes)]
    coordinates += [call.without_axes(call.slice(indices, last, i, 1), [last]) for i in range(indices.shape[last])]
    indexed, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    return call.add(Gather(0), call.reshape(x, (math.prod(indexed), *rest)), _flat_offsets(call, indexed, coordinates))


def _scatter_nd(call: Call) -> Tensor:
    """With constant indices, as an assignment to a slice exports, each result is known to be old or an update."""
    call.choice("reduction", ("none",), "none")
    x, indices, updates = call.inputs
    targets = constant_value(indices, "indices").reshape(-1, indices.shape[-1])
    indexed, rest = x.shape[: targets.shape[1]], x.shape[targets.shape[1] :]
    sources = positions(math.prod(indexed), 0, 1)
    rows = np.array(sources.data, np.int32).reshape(indexed)
    rows[tuple(targets.T)] = rows.size + np.arange(len(targets))
    both = call.concat([call.reshape(x, (rows.size, *rest)), call.reshape(updates, (len(targets), *rest))], 0)
    return call.add(Gather(0), both, constant(rows))


def _one_hot(call: Call) -> Tensor:
    (depth,), indices, values = call.required("depth", 1), call.input(0), call.input(2)
    axis = checked_axis(call.get("axis"), indices.rank + 1)
    indices = call.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    if indices.dtype == "uint64":  # the largest would turn negative, and count from the end
        indices = call.add(Minimum(), indices, int(depth))
    wanted = _from_start(call, indices, int(depth)) if call.opset >= 11 else call.cast(indices, "int64")
    hot = is_at(call.graph, wanted, axis, int(depth))
    return call.add(Where(), hot, call.slice(values, 0, 1, 1), call.slice(values, 0, 0, 1))


def _trilu(call: Call) -> Tensor:
    x, k = call.input(), call.optional(1) or constant(0, "int64")
    require(x.rank >= 2, f"{x.shape} is no matrix")
    k = call.cast(call.add(Clamp(-x.shape[-2], x.shape[-1]), call.reshape(k, ())), "int32")
    return call.add(Where(), call.add(Compare("ge" if call.get("upper") else "le"), diagonals(call.graph, x), k), x, 0)


def _top_k(call: Call) -> list[Tensor]:
    (k,), x = call.required("k", 1), call.input()
    indices = call.add(TopIndices("max" if call.get("largest", 1) else "min", call.axis(x, -1), k), x)
    return [call.add(TakeAlong(call.axis(x, -1)), x, indices), indices]


TRANSLATORS: dict[str, Translator] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "ScatterND": _scatter_nd,
    "TopK": _top_k,
    "Trilu": _trilu,
}
