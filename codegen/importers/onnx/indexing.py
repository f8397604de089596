"""ONNX's operators that pick elements by index. They all become a `Gather`, or a choice by position."""

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.layer import Translator, checked_axis
from opkiln.codegen.importers.measuring import Measurer
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.importers.onnx.scattering import positions_behind, scatter_elements, scatter_nd, tensor_scatter
from opkiln.codegen.importers.shape_tensors import elements_of, is_size
from opkiln.codegen.ops.arithmetic import Clamp, Sub
from opkiln.codegen.ops.base import require, with_extent
from opkiln.codegen.ops.logic import Compare, Minimum, Where
from opkiln.codegen.ops.movement import Gather
from opkiln.codegen.ops.positions import TakeAlong, diagonals
from opkiln.codegen.ops.selection import TopIndices, is_at
from opkiln.schedules.sizes import is_open, most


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
    axis = layer.axis(x)
    if is_open(indices.size) and with_extent(x.shape, axis) == with_extent(indices.shape, axis):
        return layer.add(TakeAlong(axis), x, layer.checked(indices, x.shape[axis]))
    coordinates = layer.positions(indices.shape, x.rank, indices.dtype)
    coordinates[axis] = indices
    return layer.picked(x, coordinates)


def _gather_nd(layer: OnnxLayer) -> Tensor:
    (x, indices), batch_axes = layer.inputs, layer.get("batch_dims", 0)
    if not batch_axes and (found := positions_behind(layer, indices, x.shape)):
        return layer.rows_at(x, indices.shape[-1], found)
    return layer.gather_nd(x, indices, batch_axes)


def _one_hot(layer: OnnxLayer) -> Tensor:
    indices, given, values = layer.inputs
    (depth,) = layer.graph.sizes_in(layer.cast(given, "int64"), "depth")
    axis = checked_axis(layer.get("axis"), indices.rank + 1)
    indices = layer.with_axis(indices, axis)
    if indices.dtype == "uint64":  # the largest would turn negative, and count from the end
        indices = layer.add(Minimum(), indices, depth)
    wanted = layer.from_start(indices, depth) if layer.opset >= 11 else layer.cast(indices, "int64")
    hot = is_at(layer.graph, wanted, axis, depth)
    return layer.add(Where(), hot, layer.stretch(values, 0, 1, 1), layer.stretch(values, 0, 0, 1))


def _reverse_sequence(layer: OnnxLayer) -> Tensor:
    (x, lengths), time = layer.inputs, layer.choice("time_axis", (0, 1))
    require(layer.get("batch_axis") == 1 - time, "its two axes must be the first two")
    lengths = layer.along(layer.in_range(lengths, x.shape[time] + 1, from_end=False), 1 - time, 2)
    coordinates = layer.positions(x.shape[:2], 2, lengths.dtype)
    mirrored = layer.add(Sub(), layer.add(Sub(), lengths, 1), steps := coordinates[time])
    coordinates[time] = layer.add(Where(), layer.add(Compare("lt"), steps, lengths), mirrored, steps)
    return layer.rows_at(x, 2, layer.affine(coordinates[0], x.shape[1], coordinates[1]))


def _trilu(layer: OnnxLayer) -> Tensor:
    x, k = layer.input(), layer.optional(1) or constant(0, "int64")
    require(x.rank >= 2, f"{x.shape} is no matrix")
    relation = Compare("ge" if layer.get("upper") else "le")
    k = layer.cast(layer.add(Clamp(-most(x.shape[-2]), most(x.shape[-1])), layer.reshape(k, ())), "int32")
    return layer.add(Where(), layer.add(relation, diagonals(layer.graph, x), k), x, 0)


def _top_k(layer: OnnxLayer) -> list[Tensor]:
    x, given = layer.input(), layer.optional(1)
    require(not given or given.size == 1, "its k is not one number")
    axis = layer.axis(x, -1)
    (k,) = [Measurer(layer.graph).size(given, bound=most(x.shape[axis]))] if given else layer.required("k", 1)
    indices = layer.add(TopIndices("max" if layer.get("largest", 1) else "min", axis, k), x)
    return [layer.add(TakeAlong(axis), x, indices), indices]


TRANSLATORS: dict[str, Translator] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "Scatter": scatter_elements,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "TensorScatter": tensor_scatter,
    "TopK": _top_k,
    "Trilu": _trilu,
}
