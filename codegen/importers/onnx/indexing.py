"""ONNX's operators that pick elements by index. They all become a `Gather`, or a choice by position."""

import math

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import check_folded_size, constant_value
from opkiln.codegen.importers.layer import Translator, checked_axis
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.importers.shape_tensors import elements_of, is_size
from opkiln.codegen.ops.arithmetic import Clamp
from opkiln.codegen.ops.base import require, with_extent
from opkiln.codegen.ops.logic import Compare, Minimum, Where
from opkiln.codegen.ops.movement import Gather
from opkiln.codegen.ops.positions import TakeAlong, diagonals
from opkiln.codegen.ops.selection import TopIndices, is_at
from opkiln.schedules.sizes import is_open, most, require_fixed


def _gather(layer: OnnxLayer) -> Tensor:
    x, indices = layer.inputs
    axis = layer.axis(x)
    extent = x.shape[axis]
    indices = layer.in_range(indices, extent, from_end=True)
    if indices.size == 1 and is_size(index := elements_of(indices).item()):
        picked = layer.slice(x, axis, layer.position(index, extent), 1)
        return layer.reshape(picked, with_extent(x.shape, axis, *indices.shape))
    return layer.add(Gather(axis), x, indices)


def _gather_elements(layer: OnnxLayer) -> Tensor:
    x, indices = layer.inputs
    require(indices.rank == x.rank, f"its indices {indices.shape} have not the rank of {x.shape}")
    coordinates = layer.positions(indices.shape, x.rank, indices.dtype)
    coordinates[layer.axis(x)] = indices
    return layer.picked(x, coordinates)


def _scatter_nd(layer: OnnxLayer) -> Tensor:
    """With constant indices, as an assignment to a slice exports, each result is known to be old or an update."""
    layer.choice("reduction", ("none",), "none")
    x, indices, updates = layer.inputs
    targets = constant_value(indices, "indices").reshape(-1, indices.shape[-1])
    indexed, rest = x.shape[: targets.shape[1]], x.shape[targets.shape[1] :]
    require_fixed("for an axis that is scattered into", *indexed)
    check_folded_size(math.prod(indexed) * 4)
    rows = np.arange(math.prod(indexed), dtype=np.int32).reshape(indexed)
    rows[tuple(targets.T)] = rows.size + np.arange(len(targets))
    both = layer.concat([layer.reshape(x, (rows.size, *rest)), layer.reshape(updates, (len(targets), *rest))], 0)
    return layer.add(Gather(0), both, constant(rows))


def _one_hot(layer: OnnxLayer) -> Tensor:
    (depth,), indices, values = layer.required_sizes("depth", 1), layer.input(0), layer.input(2)
    axis, depth = checked_axis(layer.get("axis"), indices.rank + 1), depth if is_open(depth) else int(depth)
    indices = layer.with_axis(indices, axis)
    if indices.dtype == "uint64":  # the largest would turn negative, and count from the end
        indices = layer.add(Minimum(), indices, depth)
    wanted = layer.from_start(indices, depth) if layer.opset >= 11 else layer.cast(indices, "int64")
    hot = is_at(layer.graph, wanted, axis, depth)
    return layer.add(Where(), hot, layer.stretch(values, 0, 1, 1), layer.stretch(values, 0, 0, 1))


def _trilu(layer: OnnxLayer) -> Tensor:
    x, k = layer.input(), layer.optional(1) or constant(0, "int64")
    require(x.rank >= 2, f"{x.shape} is no matrix")
    relation = Compare("ge" if layer.get("upper") else "le")
    k = layer.cast(layer.add(Clamp(-most(x.shape[-2]), most(x.shape[-1])), layer.reshape(k, ())), "int32")
    return layer.add(Where(), layer.add(relation, diagonals(layer.graph, x), k), x, 0)


def _top_k(layer: OnnxLayer) -> list[Tensor]:
    (k,), x = layer.required_sizes("k", 1), layer.input()
    indices = layer.add(TopIndices("max" if layer.get("largest", 1) else "min", layer.axis(x, -1), k), x)
    return [layer.add(TakeAlong(layer.axis(x, -1)), x, indices), indices]


TRANSLATORS: dict[str, Translator] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": lambda layer: layer.gather_nd(layer.input(0), layer.input(1), layer.get("batch_dims", 0)),
    "OneHot": _one_hot,
    "ScatterND": _scatter_nd,
    "TopK": _top_k,
    "Trilu": _trilu,
}
