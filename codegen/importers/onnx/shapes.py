"""ONNX's constants, shape arithmetic, and operators that rearrange a tensor."""

import math
from itertools import zip_longest

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import Unsupported, check_folded_size
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.onnx import computed
from opkiln.codegen.importers.onnx.files import dtype_for
from opkiln.codegen.importers.onnx.layer import OnnxLayer, checked_axes
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.logic import Compare
from opkiln.codegen.ops.movement import Broadcast, Pad
from opkiln.codegen.ops.positions import LONGEST_TABLE, diagonals
from opkiln.schedules.sizes import ceil_div, is_open, maximum, minimum, most


def _constant(layer: OnnxLayer) -> Tensor:
    (name,) = layer.attributes
    if name.startswith("value_string"):
        raise Unsupported("strings are not supported")
    return constant(layer.get(name), {"value_float": "float32", "value_int": "int64"}.get(name.removesuffix("s")))


def _constant_of_shape(layer: OnnxLayer) -> Tensor:
    value = constant(np.reshape(layer.get("value", np.float32(0)), ()))
    return layer.add(Broadcast(tuple(layer.required_sizes("shape", 0))), value)


def _shape(layer: OnnxLayer) -> Tensor:
    return layer.graph.shape_tensor(layer.input().shape[layer.get("start") : layer.get("end")], "int64")


def _range(layer: OnnxLayer) -> Tensor:
    if computed.depends_on_data(layer, 0, 1, 2):
        return computed.range_of(layer)
    (start,), (limit,), (delta,) = (layer.required_sizes(name, i) for i, name in enumerate(("start", "limit", "delta")))
    require(delta, "its delta is 0")
    dtype = layer.input().dtype
    if is_open(start, limit, delta):
        return layer.open_range(start, limit, delta, dtype)
    count = max(-((start - limit) // delta) if dtype.is_integer else math.ceil((limit - start) / delta), 0)
    check_folded_size(count * dtype.bytes)
    return constant(start + np.arange(count) * delta, dtype)


def _eye_like(layer: OnnxLayer) -> Tensor:
    x = layer.input()
    dtype = dtype_for(layer.get("dtype")) if layer.get("dtype") else x.dtype
    rows, columns = x.shape
    if is_open(x.size) or x.size > LONGEST_TABLE:
        k = min(max(layer.get("k"), -most(rows)), most(columns))
        return layer.cast(layer.add(Compare("eq"), diagonals(layer.graph, x), k), dtype)
    return constant(np.eye(rows, columns, layer.get("k"), dtype))


def _reshape(layer: OnnxLayer) -> Tensor:
    if computed.depends_on_data(layer, 1):
        return computed.reshape_of(layer)
    shape, x = layer.required_sizes("shape", 1), layer.input()
    if not layer.get("allowzero"):
        shape = [extent or x.shape[axis] for axis, extent in enumerate(shape)]
    require(-1 not in shape or 0 not in shape, f"cannot reshape {x.shape} to {tuple(shape)}")
    return layer.reshape(x, shape)


def flatten(layer: OnnxLayer) -> Tensor:
    x, axis = layer.input(), layer.get("axis")
    require(-x.rank <= axis <= x.rank, f"axis {axis} is outside {x.shape}")
    return layer.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(layer: OnnxLayer) -> Tensor:
    axes, x = layer.parameter("axes", 1), layer.input()
    return layer.squeeze(x, checked_axes(axes or (), x.rank))


def _unsqueeze(layer: OnnxLayer) -> Tensor:
    axes, x = layer.required("axes", 1), layer.input()
    shape = list(x.shape)
    for axis in sorted(checked_axes(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return layer.reshape(x, shape)


def _slice(layer: OnnxLayer) -> Tensor:
    if computed.depends_on_data(layer, 1, 2, 4):
        return computed.slice_of(layer)
    starts, ends, x = layer.required_sizes("starts", 1), layer.required_sizes("ends", 2), layer.input()
    axes = checked_axes(layer.parameter("axes", 3) or range(len(starts)), x.rank)
    for axis, start, end, step in zip(axes, starts, ends, layer.parameter("steps", 4) or [1] * len(axes), strict=True):
        # Unlike Python, ONNX moves a start before the first element onto it when the step is negative, too.
        extent = x.shape[axis]
        start = layer.graph.dimensions.maximum(start, -extent) if step < 0 else start
        x = layer.slice(x, axis, *layer.span(extent, start, end, step), step)
    return x


def _split(layer: OnnxLayer) -> list[Tensor]:
    sizes, x, count = layer.sizes("split", 1), layer.input(), layer.output_count
    axis = layer.axis(x)
    require(layer.get("num_outputs", count) == count, "num_outputs is not its number of outputs")
    if not sizes:
        size = ceil_div(x.shape[axis], count)
        sizes = [minimum(maximum(x.shape[axis] - part * size, 0), size) for part in range(count)]
    require(len(sizes) == count, f"cannot split {x.shape[axis]} elements into {count} parts of {sizes}")
    return layer.split(x, axis, sizes)


def _pad(layer: OnnxLayer) -> Tensor:
    if computed.depends_on_data(layer, 1, 2):
        return computed.pad_of(layer)
    mode = layer.choice("mode", ("constant", "edge", "reflect", "wrap"))
    amounts, x = layer.required_sizes("pads", 1), layer.input()
    (value,) = layer.parameter("value", 2) or [0]
    axes = checked_axes(layer.parameter("axes", 3) or range(x.rank), x.rank)
    pads = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        # A negative amount cuts, and may reach into the other side's padding.
        extent, total = x.shape[axis], x.shape[axis] + before + after
        start, count = layer.span(extent, maximum(-before, 0), maximum(extent + minimum(after, 0), 0), 1)
        x = layer.slice(x, axis, start, count)
        pads[axis] = (leading := minimum(maximum(before, 0), total), total - leading - count)
    return layer.add(Pad(tuple(pads), value, mode), x) if any(map(any, pads)) else x


def _expand(layer: OnnxLayer) -> Tensor:
    if computed.depends_on_data(layer, 1):
        return computed.expand_of(layer)
    wanted, x = tuple(layer.required_sizes("shape", 1)), layer.input()
    # Where both have an extent, Broadcast's own rule compares them.
    pairs = zip_longest(x.shape[::-1], wanted[::-1], fillvalue=1)
    shape = tuple(old if new == 1 else new for old, new in pairs)[::-1]
    return x if shape == x.shape else layer.add(Broadcast(shape), x)


def _depth_to_space(layer: OnnxLayer) -> Tensor:
    blocks_first, size = layer.choice("mode", ("DCR", "CRD"), "DCR") == "DCR", layer.get("blocksize")
    batch, channels, height, width = layer.input().shape
    depth = channels // size**2
    parts = (batch, *((size, size, depth) if blocks_first else (depth, size, size)), height, width)
    perm = (0, 3, 4, 1, 5, 2) if blocks_first else (0, 1, 4, 2, 5, 3)
    return layer.regrouped(layer.input(), parts, perm, (batch, depth, height * size, width * size))


def _space_to_depth(layer: OnnxLayer) -> Tensor:
    blocks_first, size = layer.choice("mode", ("DCR", "CRD"), "DCR") == "DCR", layer.get("blocksize")
    batch, channels, height, width = layer.input().shape
    parts = (batch, channels, height // size, size, width // size, size)
    perm = (0, 3, 5, 1, 2, 4) if blocks_first else (0, 1, 3, 5, 2, 4)
    return layer.regrouped(layer.input(), parts, perm, (batch, channels * size**2, height // size, width // size))


TRANSLATORS: dict[str, Translator] = {
    "Concat": lambda layer: layer.concat(layer.inputs, layer.get("axis")),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda layer: layer.graph.shape_tensor(layer.input().size, "int64"),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda layer: layer.tile(counts=layer.required_sizes("repeats", 1), x=layer.input()),
    "Transpose": lambda layer: layer.transpose(layer.input(), layer.get("perm") or range(layer.input().rank)[::-1]),
    "Unsqueeze": _unsqueeze,
}
