"""TFLite operators that move elements, and those that compute shapes."""

import math
from fractions import Fraction

import numpy as np
from tflite import MirrorPadMode

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import Unsupported, check_folded_size
from opkiln.codegen.importers.layer import Translator, checked_axis
from opkiln.codegen.importers.picking import distinct, nonzero, scattered
from opkiln.codegen.importers.tflite.layer import TfliteLayer, require_image
from opkiln.codegen.ops.arithmetic import Sub
from opkiln.codegen.ops.base import broadcast_shapes, require
from opkiln.codegen.ops.logic import And, Compare, Maximum, Minimum, Where
from opkiln.codegen.ops.movement import Broadcast, Gather, Pad
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import minimum


def _reshape(layer: TfliteLayer, x: Tensor, shape: Tensor | None = None) -> Tensor:
    extents = layer.get("NewShape", ())
    if shape is not None and shape.rank == 1:
        extents = layer.sizes(shape, "shape")
    elif extents == (0,):  # the legacy converter keeps it in the options, and writes a scalar's shape so
        extents = ()
    return layer.reshape(x, extents)


def _transpose(layer: TfliteLayer, x: Tensor, perm: Tensor) -> Tensor:
    return layer.transpose(x, [checked_axis(axis, x.rank) for axis in layer.integers(perm, "permutation")])


def _concatenation(layer: TfliteLayer, first: Tensor, *others: Tensor) -> Tensor:
    return layer.activated(layer.concat([layer.rescaled(x) for x in (first, *others)], layer.get("Axis")))


def _pack(layer: TfliteLayer, first: Tensor, *others: Tensor) -> Tensor:
    axis = layer.get("Axis")
    return layer.concat([layer.with_axis(layer.rescaled(x), axis) for x in (first, *others)], axis)


def _unpack(layer: TfliteLayer, x: Tensor) -> list[Tensor]:
    axis = checked_axis(layer.get("Axis"), x.rank)
    return [layer.without_axes(part, [axis]) for part in layer.split(x, axis, [1] * len(layer.outputs))]


def _split(layer: TfliteLayer, axis_tensor: Tensor, x: Tensor) -> list[Tensor]:
    axis, count = layer.axis(axis_tensor, x), len(layer.outputs)
    return layer.split(x, axis, [x.shape[axis] // count] * count)


def _split_v(layer: TfliteLayer, x: Tensor, size_tensor: Tensor, axis_tensor: Tensor) -> list[Tensor]:
    axis, sizes = layer.axis(axis_tensor, x), layer.sizes(size_tensor, "list of sizes")
    rest = x.shape[axis] - sum(size for size in sizes if size != -1)
    return layer.split(x, axis, [rest if size == -1 else size for size in sizes])


def _slice(layer: TfliteLayer, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    spans = zip(layer.sizes(begin, "start"), layer.sizes(size, "size"), x.shape, strict=True)
    for axis, (start, count, extent) in enumerate(spans):
        x = layer.stretch(x, axis, start, extent - start if count == -1 else count)
    return x


def _strided_slice(layer: TfliteLayer, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    masks = {name: layer.get(f"{name}Mask") for name in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")}
    ends_are_lengths = layer.get("Offset")

    def masked(mask: str, entry: int) -> bool:
        return bool(masks[mask] >> entry & 1)

    bounds = (layer.sizes(begin, "start"), layer.sizes(end, "end"), layer.integers(strides, "stride"))
    entries, axis = list(zip(*bounds, strict=True)), 0
    shape: list[int] = []
    for entry, (start, stop, step) in enumerate(entries):
        if masked("Ellipsis", entry):
            resume = x.rank - sum(not masked("NewAxis", later) for later in range(entry + 1, len(entries)))
            shape += x.shape[axis:resume]
            axis = resume
        elif masked("NewAxis", entry):
            shape.append(1)
        else:
            extent, given = x.shape[axis], None if masked("Begin", entry) else start
            origin = layer.span(extent, given, None, step)[0] if ends_are_lengths else 0  # where it really starts
            first, count = layer.span(extent, given, None if masked("End", entry) else origin + stop, step)
            if masked("ShrinkAxis", entry):
                first, count = layer.span(extent, given, None, 1)
                count = minimum(count, 1)
            else:
                if ends_are_lengths:  # LiteRT's shape, whatever it reads
                    problem = f"length {stop} from {start} in steps of {step} does not fit an axis of {extent}"
                    layer.equate(count, -(-stop // step), problem)
                shape.append(count)
            x = layer.slice(x, axis, first, count, step)
            axis += 1
    return layer.reshape(x, (*shape, *x.shape[axis:]))


def _reverse(layer: TfliteLayer, x: Tensor, axes: Tensor) -> Tensor:
    for axis in (checked_axis(axis, x.rank) for axis in layer.integers(axes, "axis")):
        x = layer.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def _pairs(layer: TfliteLayer, tensor: Tensor, role: str) -> tuple[tuple[int, int], ...]:
    numbers = layer.sizes(tensor, role)
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))


def _zero(x: Tensor) -> int:
    return x.quant.zero_point if x.quant else 0


def _pad(layer: TfliteLayer, x: Tensor, pads: Tensor, fill: Tensor | None = None) -> Tensor:
    value = _zero(x) if fill is None else layer.value(fill, "fill value").item()
    return layer.add(Pad(_pairs(layer, pads, "padding"), value), x)


def _mirror_pad(layer: TfliteLayer, x: Tensor, pads: Tensor) -> Tensor:
    reflects, pairs = layer.get("Mode") == MirrorPadMode.REFLECT, _pairs(layer, pads, "padding")
    return layer.add(Pad(pairs, mode="reflect" if reflects else "symmetric"), x) if pairs or x.rank else x


def _gather(layer: TfliteLayer, x: Tensor, indices: Tensor) -> Tensor:
    axis, batch_dims = checked_axis(layer.get("Axis"), x.rank), layer.get("BatchDims")
    batch_dims += indices.rank if batch_dims < 0 else 0
    if not batch_dims:
        return layer.add(Gather(axis), x, layer.checked(indices, x.shape[axis]))
    batches, own = indices.shape[:batch_dims], indices.shape[batch_dims:]
    require(batch_dims <= min(axis, indices.rank), problem := "its inputs' batch dimensions differ")
    for pair in zip(x.shape, batches, strict=False):
        layer.equate(*pair, problem)
    spread = layer.reshape(indices, (*batches, *[1] * (axis - batch_dims), *own))
    return layer.picked(x, [*layer.positions(x.shape[:axis], spread.rank, indices.dtype), spread])


def _dynamic_update_slice(layer: TfliteLayer, x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """A start that would put the update outside is moved back. Converters fill a loop's lists with it."""
    require(update.rank == x.rank and starts.shape == (x.rank,), f"{update} and {starts} do not fit {x}")
    add, inside, update = layer.add, constant(True), layer.declared(update, x)
    for axis, (extent, count) in enumerate(zip(x.shape, update.shape, strict=True)):
        if extent == count:
            continue
        layer.graph.require(Limit("the room around the update", extent - count))
        last, length = (layer.graph.shape_tensor(size, starts.dtype) for size in (extent - count, count))
        start = add(Minimum(), add(Maximum(), layer.slice(starts, 0, axis, 1), 0), last)
        places = add(Sub(), layer.counting(extent, starts.dtype), start)
        hits = add(And(), add(Compare("ge"), places, 0), add(Compare("lt"), places, length))
        inside = add(And(), inside, layer.along(hits, axis, x.rank))
        update = update if count == 1 else add(Gather(axis), update, places)
    return add(Where(), inside, update, x)


def _scatter_nd(layer: TfliteLayer, indices: Tensor, updates: Tensor, shape_tensor: Tensor) -> Tensor:
    """Updates for one place add up."""
    shape, depth, count = layer.sizes(shape_tensor, "shape"), indices.shape[-1], math.prod(indices.shape[:-1])
    targets = layer.reshape(layer.row_numbers(shape, layer.unstack(indices, indices.rank - 1)), (count,))
    rows = layer.reshape(layer.graph.labelled(updates, None), (count, math.prod(shape[depth:])))
    zeros = layer.add(Broadcast((math.prod(shape[:depth]), rows.shape[1])), constant(0, rows.dtype.stored))
    sums = scattered(layer, zeros, targets, layer.cast(rows, zeros.dtype), "max" if rows.dtype == "bool" else "sum")
    return layer.reshape(layer.cast(sums, rows.dtype), shape)


def _depth_to_space(layer: TfliteLayer, x: Tensor) -> Tensor:
    require_image(x)
    (batch, height, width, channels), block = x.shape, layer.get("BlockSize")
    parts = (batch, height, width, block, block, channels // block**2)
    return layer.regrouped(x, parts, (0, 1, 3, 2, 4, 5), (batch, height * block, width * block, parts[-1]))


def _space_to_depth(layer: TfliteLayer, x: Tensor) -> Tensor:
    require_image(x)
    (batch, height, width, channels), block = x.shape, layer.get("BlockSize")
    parts = (batch, height // block, block, width // block, block, channels)
    return layer.regrouped(x, parts, (0, 1, 3, 2, 4, 5), (batch, parts[1], parts[3], channels * block**2))


def _blocks(layer: TfliteLayer, x: Tensor, block_shape: Tensor) -> tuple[int, ...]:
    blocks = layer.integers(block_shape, "block shape")
    if x.rank != len(blocks) + 2:
        raise Unsupported(f"it has {len(blocks)} block sizes for rank {x.rank}", "give one for each spatial axis")
    return blocks


def _space_to_batch(layer: TfliteLayer, x: Tensor, block_shape: Tensor, pads: Tensor) -> Tensor:
    blocks = _blocks(layer, x, block_shape)
    x = layer.add(Pad(((0, 0), *_pairs(layer, pads, "padding"), (0, 0)), _zero(x)), x)
    image = [extent // block for extent, block in zip(x.shape[1:-1], blocks, strict=True)]
    parts = (x.shape[0], *(n for pair in zip(image, blocks, strict=True) for n in pair), x.shape[-1])
    last = len(parts) - 1
    perm = (*range(2, last, 2), 0, *range(1, last, 2), last)
    return layer.regrouped(x, parts, perm, (x.shape[0] * math.prod(blocks), *image, x.shape[-1]))


def _batch_to_space(layer: TfliteLayer, x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    blocks = _blocks(layer, x, block_shape)
    batch, count = x.shape[0] // math.prod(blocks), len(blocks)
    perm = (count, *(axis for i in range(count) for axis in (count + 1 + i, i)), 2 * count + 1)
    image = [extent * block for extent, block in zip(x.shape[1:-1], blocks, strict=True)]
    x = layer.regrouped(x, (*blocks, batch, *x.shape[1:]), perm, (batch, *image, x.shape[-1]))
    for axis, (before, after) in enumerate(_pairs(layer, crops, "cropping"), 1):
        x = layer.stretch(x, axis, before, x.shape[axis] - before - after)
    return x


def _broadcast_args(layer: TfliteLayer, a: Tensor, b: Tensor) -> Tensor:
    return layer.graph.shape_tensor(
        broadcast_shapes(layer.sizes(a, "shape"), layer.sizes(b, "shape")), layer.output.dtype
    )


def _range(layer: TfliteLayer, start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    """Counted and added up in its own type, as LiteRT does: float32's rounding decides how many values there are."""
    require(start.dtype in ("float32", "int32", "int64") and not start.quant, f"it cannot count in {start.dtype}")
    if not layer.follows_blocker and any(tensor.data is None for tensor in (start, limit, step)):
        (first,), (end,), (delta,) = (layer.graph.sizes_in(tensor, "bound or step") for tensor in (start, limit, step))
        return layer.open_range(first, end, delta, layer.output.dtype)
    first, end, delta = (layer.value(tensor, "bound or step").reshape(())[()] for tensor in (start, limit, step))
    with np.errstate(all="ignore"):
        steps = (end - first) / delta if start.dtype == "float32" else Fraction(int(end) - int(first), int(delta))
        require(0 <= steps < np.inf, f"steps of {delta} do not lead from {first} to {end}")
        check_folded_size(math.ceil(steps) * start.nbytes)
        terms = np.full(math.ceil(steps), delta)
        terms[:1] = first
        return constant(terms.cumsum(dtype=start.dtype), layer.output.dtype)


def _unique(layer: TfliteLayer, x: Tensor) -> list[Tensor]:
    require(x.rank == 1, f"{x.shape} is no vector")
    found = distinct(layer, x, 0, is_sorted=False)
    return [found.values, layer.cast(found.inverse, layer.outputs[-1].dtype)]


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(["PAD", "PADV2"], _pad),
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_ARGS": _broadcast_args,
    "BROADCAST_TO": lambda layer, x, shape: layer.add(Broadcast(layer.sizes(shape, "shape")), x),
    "CONCATENATION": _concatenation,
    "DENSIFY": lambda layer, x: x,  # sparse constants are unpacked as the file is decoded
    "DEPTH_TO_SPACE": _depth_to_space,
    "DYNAMIC_UPDATE_SLICE": _dynamic_update_slice,
    "EXPAND_DIMS": lambda layer, x, axis: layer.with_axis(x, layer.integer(axis, "axis")),
    "FILL": lambda layer, shape, value: layer.add(Broadcast(layer.sizes(shape, "shape")), value),
    "GATHER": _gather,
    "GATHER_ND": lambda layer, x, indices: layer.gather_nd(x, indices),
    "MIRROR_PAD": _mirror_pad,
    "PACK": _pack,
    "RANGE": _range,
    "RANK": lambda layer, x: constant(x.rank, layer.output.dtype),
    "RESHAPE": _reshape,
    "REVERSE_V2": _reverse,
    "SCATTER_ND": _scatter_nd,
    "SHAPE": lambda layer, x: layer.graph.shape_tensor(x.shape, layer.output.dtype),
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": _space_to_depth,
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    "SQUEEZE": lambda layer, x: layer.squeeze(x, layer.get("SqueezeDims", ())),
    "STRIDED_SLICE": _strided_slice,
    "TILE": lambda layer, x, multiples: layer.tile(x, layer.sizes(multiples, "list of multiples")),
    "TRANSPOSE": _transpose,
    "UNIQUE": _unique,
    "UNPACK": _unpack,
    "WHERE": lambda layer, x: layer.cast(layer.transpose(nonzero(layer, x), (1, 0)), layer.output.dtype),
    "ZEROS_LIKE": lambda layer, x: layer.add(Broadcast(x.shape), constant(_zero(layer.output), x.dtype)),
}
