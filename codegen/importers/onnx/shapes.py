"""ONNX's constants, shape arithmetic, and operators that rearrange a tensor."""

import math
from itertools import accumulate

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import Unsupported, check_folded_size, checked_axis
from opkiln.codegen.importers.onnx.call import Call, Translator, checked_axes
from opkiln.codegen.importers.onnx.files import dtype_name
from opkiln.codegen.ops.base import broadcast_shape, require
from opkiln.codegen.ops.logic import Compare
from opkiln.codegen.ops.movement import Broadcast, Pad
from opkiln.codegen.ops.positions import LONGEST_TABLE, diagonals


def _constant(call: Call) -> Tensor:
    (name,) = call.attributes
    if name.startswith("value_string"):
        raise Unsupported("strings are not supported")
    return constant(call.get(name), {"value_float": "float32", "value_int": "int64"}.get(name.removesuffix("s")))


def _constant_of_shape(call: Call) -> Tensor:
    value = constant(np.reshape(call.get("value", np.float32(0)), ()))
    return call.add(Broadcast(tuple(call.required("shape", 0))), value)


def _range(call: Call) -> Tensor:
    (start,), (limit,), (delta,) = (call.required(name, i) for i, name in enumerate(("start", "limit", "delta")))
    require(delta, "its delta is 0")
    dtype = call.input().dtype
    count = max(-((start - limit) // delta) if "int" in dtype else math.ceil((limit - start) / delta), 0)
    check_folded_size(count * np.dtype(dtype).itemsize)
    return constant(start + np.arange(count) * delta, dtype)


def _eye_like(call: Call) -> Tensor:
    x = call.input()
    dtype = dtype_name(call.get("dtype")) if call.get("dtype") else x.dtype
    rows, columns = x.shape
    if x.size > LONGEST_TABLE:
        k = min(max(call.get("k"), -rows), columns)
        return call.cast(call.add(Compare("eq"), diagonals(call.graph, x), k), dtype)
    return constant(np.eye(rows, columns, call.get("k"), dtype))


def _reshape(call: Call) -> Tensor:
    shape, x = call.required("shape", 1), call.input()
    if not call.get("allowzero"):
        shape = [extent or x.shape[axis] for axis, extent in enumerate(shape)]
    return call.reshape(x, shape)


def flatten(call: Call) -> Tensor:
    x, axis = call.input(), call.get("axis")
    require(-x.rank <= axis <= x.rank, f"axis {axis} is outside {x.shape}")
    return call.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(call: Call) -> Tensor:
    axes, x = call.parameter("axes", 1), call.input()
    return call.without_axes(x, checked_axes(axes or [i for i in range(x.rank) if x.shape[i] == 1], x.rank))


def _unsqueeze(call: Call) -> Tensor:
    axes, x = call.required("axes", 1), call.input()
    shape = list(x.shape)
    for axis in sorted(checked_axes(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return call.reshape(x, shape)


def _slice(call: Call) -> Tensor:
    starts, ends, x = call.required("starts", 1), call.required("ends", 2), call.input()
    axes = checked_axes(call.parameter("axes", 3) or range(len(starts)), x.rank)
    for axis, start, end, step in zip(axes, starts, ends, call.parameter("steps", 4) or [1] * len(axes), strict=True):
        # Unlike Python, ONNX moves a start before the first element onto it when the step is negative, too.
        picked = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        x = call.slice(x, axis, picked.start if picked else 0, len(picked), step if len(picked) > 1 else 1)
    return x


def _split(call: Call) -> list[Tensor]:
    sizes, x = call.parameter("split", 1), call.input()
    axis = call.axis(x)
    require(call.get("num_outputs", call.output_count) == call.output_count, "num_outputs is not its number of outputs")
    if not sizes:
        size = -(-x.shape[axis] // call.output_count)
        sizes = [len(range(x.shape[axis])[part * size :][:size]) for part in range(call.output_count)]
    fits = sum(sizes) == x.shape[axis] and len(sizes) == call.output_count
    require(fits, f"cannot split {x.shape[axis]} elements into {call.output_count} parts of {sizes}")
    return [call.slice(x, axis, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def concat(call: Call) -> Tensor:
    return call.concat(call.inputs, checked_axis(call.get("axis"), max(part.rank for part in call.inputs)))


def _pad(call: Call) -> Tensor:
    mode = call.choice("mode", ("constant", "edge", "reflect", "wrap"))
    amounts, x = call.required("pads", 1), call.input()
    (value,) = call.parameter("value", 2) or [0]
    axes = checked_axes(call.parameter("axes", 3) or range(x.rank), x.rank)
    pads = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        # A negative amount cuts, and may reach into the other side's padding.
        extent, total = x.shape[axis], x.shape[axis] + before + after
        kept = range(extent)[max(-before, 0) : max(extent + after, 0)]
        x = call.slice(x, axis, kept.start, len(kept))
        pads[axis] = (leading := min(max(before, 0), total), total - leading - len(kept))
    return call.add(Pad(tuple(pads), value, mode), x) if any(map(any, pads)) else x


def _expand(call: Call) -> Tensor:
    wanted, x = Tensor("shape", tuple(call.required("shape", 1)), "bool"), call.input()
    shape = broadcast_shape(x, wanted)
    return x if shape == x.shape else call.add(Broadcast(shape), x)


def _tile(call: Call) -> Tensor:
    repeats, x = call.required("repeats", 1), call.input()
    require(len(repeats) == x.rank, f"{repeats} are not one count for each axis of {x.shape}")
    for axis, count in enumerate(repeats):
        if count != 1:
            before, (extent, *after) = x.shape[:axis], x.shape[axis:]
            rows, run = math.prod(before), extent * math.prod(after)
            copies = call.add(Broadcast((rows, count, run)), call.reshape(x, (rows, 1, run)))
            x = call.reshape(copies, (*before, count * extent, *after))
    return x


def _depth_to_space(call: Call) -> Tensor:
    blocks_first, size = call.choice("mode", ("DCR", "CRD"), "DCR") == "DCR", call.get("blocksize")
    batch, _, height, width = call.input().shape
    x = call.reshape(call.input(), (batch, *((size, size, -1) if blocks_first else (-1, size, size)), height, width))
    x = call.transpose(x, (0, 3, 4, 1, 5, 2) if blocks_first else (0, 1, 4, 2, 5, 3))
    return call.reshape(x, (batch, -1, height * size, width * size))


def _space_to_depth(call: Call) -> Tensor:
    blocks_first, size = call.choice("mode", ("DCR", "CRD"), "DCR") == "DCR", call.get("blocksize")
    batch, channels, height, width = call.input().shape
    x = call.reshape(call.input(), (batch, channels, height // size, size, width // size, size))
    x = call.transpose(x, (0, 3, 5, 1, 2, 4) if blocks_first else (0, 1, 3, 5, 2, 4))
    return call.reshape(x, (batch, -1, height // size, width // size))


TRANSLATORS: dict[str, Translator] = {
    "Concat": concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda call: constant(call.input().shape[call.get("start") : call.get("end")], "int64"),
    "Size": lambda call: constant(call.input().size, "int64"),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda call: call.transpose(call.input(), call.get("perm") or range(call.input().rank)[::-1]),
    "Unsqueeze": _unsqueeze,
}
