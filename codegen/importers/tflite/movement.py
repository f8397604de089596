"""TFLite operators that move elements, and those that compute shapes."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from tflite import MirrorPadMode

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import Unsupported, check_folded_size, checked_axis
from opkiln.codegen.importers.tflite.layer import Layer, require_image, translates
from opkiln.codegen.ops.arithmetic import Add, Mul
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.movement import Broadcast, Concat, Gather, Pad, Slice, Transpose


@translates("RESHAPE")
def reshape(layer: Layer, x: Tensor, shape: Tensor | None = None) -> Tensor:
    extents = layer.option("NewShape", ())
    if shape is not None and shape.rank == 1:
        extents = layer.integers(shape, "shape")
    elif extents == (0,):  # the legacy converter keeps it in the options, and writes a scalar's shape so
        extents = ()
    known = math.prod(extent for extent in extents if extent != -1)
    require(extents.count(-1) <= 1, f"the shape {list(extents)} has more than one -1")
    return layer.reshaped(x, [x.size // max(known, 1) if extent == -1 else extent for extent in extents])


@translates("SQUEEZE")
def squeeze(layer: Layer, x: Tensor) -> Tensor:
    axes = [checked_axis(axis, x.rank) for axis in layer.option("SqueezeDims", ())]
    return layer.without(x, axes or [axis for axis, extent in enumerate(x.shape) if extent == 1])


def _with_axis(layer: Layer, x: Tensor, axis: int) -> Tensor:
    return layer.reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@translates("EXPAND_DIMS")
def expand_dims(layer: Layer, x: Tensor, axis: Tensor) -> Tensor:
    return _with_axis(layer, x, checked_axis(layer.integer(axis, "axis"), x.rank + 1))


@translates("TRANSPOSE")
def transpose(layer: Layer, x: Tensor, perm: Tensor) -> Tensor:
    return layer.add(Transpose(tuple(checked_axis(axis, x.rank) for axis in layer.integers(perm, "permutation"))), x)


@translates("CONCATENATION")
def concatenation(layer: Layer, first: Tensor, *others: Tensor) -> Tensor:
    axis = checked_axis(layer.option("Axis"), first.rank)
    return layer.activated(layer.add(Concat(axis), *map(layer.rescaled, (first, *others))))


@translates("PACK")
def pack(layer: Layer, first: Tensor, *others: Tensor) -> Tensor:
    axis = checked_axis(layer.option("Axis"), first.rank + 1)
    return layer.add(Concat(axis), *(_with_axis(layer, layer.rescaled(x), axis) for x in (first, *others)))


@translates("UNPACK")
def unpack(layer: Layer, x: Tensor) -> list[Tensor]:
    axis = checked_axis(layer.option("Axis"), x.rank)
    return [layer.without(part, [axis]) for part in _parts(layer, x, axis, [1] * len(layer.outputs))]


@translates("SPLIT")
def split(layer: Layer, axis_tensor: Tensor, x: Tensor) -> list[Tensor]:
    axis, count = checked_axis(layer.integer(axis_tensor, "axis"), x.rank), len(layer.outputs)
    return _parts(layer, x, axis, [x.shape[axis] // count] * count)


@translates("SPLIT_V")
def split_v(layer: Layer, x: Tensor, size_tensor: Tensor, axis_tensor: Tensor) -> list[Tensor]:
    axis, sizes = checked_axis(layer.integer(axis_tensor, "axis"), x.rank), layer.integers(size_tensor, "list of sizes")
    rest = x.shape[axis] - sum(size for size in sizes if size != -1)
    return _parts(layer, x, axis, [rest if size == -1 else size for size in sizes])


def _parts(layer: Layer, x: Tensor, axis: int, sizes: list[int]) -> list[Tensor]:
    require(sum(sizes) == x.shape[axis], f"parts of sizes {sizes} do not make up axis {axis} of {list(x.shape)}")
    return [layer.add(Slice(axis, sum(sizes[:i]), size), x) for i, size in enumerate(sizes)]


def _taken(layer: Layer, x: Tensor, axis: int, indices: range) -> Tensor:
    if indices == range(x.shape[axis]):
        return x
    return layer.add(Slice(axis, indices.start if indices else 0, len(indices), indices.step), x)


@translates("SLICE")
def slice_(layer: Layer, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    spans = zip(layer.integers(begin, "start"), layer.integers(size, "size"), x.shape, strict=True)
    for axis, (start, count, extent) in enumerate(spans):
        x = _taken(layer, x, axis, range(start, extent if count == -1 else start + count))
    return x


@translates("STRIDED_SLICE")
def strided_slice(layer: Layer, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    masks = {name: layer.option(f"{name}Mask") for name in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")}
    ends_are_lengths = layer.option("Offset")

    def masked(mask: str, entry: int) -> bool:
        return bool(masks[mask] >> entry & 1)

    bounds = (layer.integers(begin, "start"), layer.integers(end, "end"), layer.integers(strides, "stride"))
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
            whole, given = range(x.shape[axis]), None if masked("Begin", entry) else start
            origin = whole[given::step].start if ends_are_lengths else 0  # where the slice really starts
            indices = whole[given : None if masked("End", entry) else origin + stop : step]
            if masked("ShrinkAxis", entry):
                indices = whole[given:][:1]
            else:
                fits = not ends_are_lengths or len(indices) == -(-stop // step)  # LiteRT's shape, whatever it reads
                require(
                    fits, f"a length of {stop} from {start} in steps of {step} does not fit an axis of {len(whole)}"
                )
                shape.append(len(indices))
            x = _taken(layer, x, axis, indices)
            axis += 1
    return layer.reshaped(x, (*shape, *x.shape[axis:]))


@translates("REVERSE_V2")
def reverse(layer: Layer, x: Tensor, axes: Tensor) -> Tensor:
    for axis in (checked_axis(axis, x.rank) for axis in layer.integers(axes, "axis")):
        x = _taken(layer, x, axis, range(x.shape[axis])[::-1])
    return x


def _pairs(layer: Layer, tensor: Tensor, role: str) -> tuple[tuple[int, int], ...]:
    numbers = layer.integers(tensor, role)
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))


def _zero(x: Tensor) -> int:
    return x.quant.zero_point if x.quant else 0


@translates("PAD", "PADV2")
def pad(layer: Layer, x: Tensor, pads: Tensor, fill: Tensor | None = None) -> Tensor:
    value = _zero(x) if fill is None else layer.value(fill, "fill value").item()
    return layer.add(Pad(_pairs(layer, pads, "padding"), value), x)


@translates("MIRROR_PAD")
def mirror_pad(layer: Layer, x: Tensor, pads: Tensor) -> Tensor:
    reflects, pairs = layer.option("Mode") == MirrorPadMode.REFLECT, _pairs(layer, pads, "padding")
    return layer.add(Pad(pairs, mode="reflect" if reflects else "symmetric"), x) if pairs or x.rank else x


@translates("GATHER")
def gather(layer: Layer, x: Tensor, indices: Tensor) -> Tensor:
    axis, batch_dims = checked_axis(layer.option("Axis"), x.rank), layer.option("BatchDims")
    batch_dims += indices.rank if batch_dims < 0 else 0
    indices = layer.checked(indices, x.shape[axis])
    if not batch_dims:
        return layer.add(Gather(axis), x, indices)
    # With the batches laid end to end along the axis, each one's indices start where it does.
    batches, between = x.shape[:batch_dims], x.shape[batch_dims:axis]
    require(batch_dims <= axis and indices.shape[:batch_dims] == batches, "its inputs' batch dimensions differ")
    starts = np.arange(math.prod(batches)).reshape(*batches, *[1] * (indices.rank - batch_dims)) * x.shape[axis]
    rows = layer.add(Add(), indices, constant(starts, indices.dtype))
    grouped = layer.reshaped(x, (starts.size, math.prod(between), x.shape[axis], math.prod(x.shape[axis + 1 :])))
    count, outer, extent, inner = grouped.shape
    joined = layer.reshaped(layer.add(Transpose((1, 0, 2, 3)), grouped), (outer, count * extent, inner))
    picked = layer.add(Gather(1), joined, layer.reshaped(rows, (count, rows.size // count)))
    shape = (*batches, *between, *indices.shape[batch_dims:], *x.shape[axis + 1 :])
    return layer.reshaped(layer.add(Transpose((1, 0, 2, 3)), picked), shape)


@translates("GATHER_ND")
def gather_nd(layer: Layer, x: Tensor, indices: Tensor) -> Tensor:
    depth = indices.shape[-1]
    rows = constant(0, indices.dtype)
    for axis, coordinate in enumerate(_parts(layer, indices, indices.rank - 1, [1] * depth)):
        start = layer.add(Mul(), rows, constant(x.shape[axis], indices.dtype))
        rows = layer.add(Add(), start, layer.checked(coordinate, x.shape[axis]))
    table = layer.reshaped(x, (math.prod(x.shape[:depth]), *x.shape[depth:]))
    return layer.add(Gather(0), table, layer.reshaped(rows, indices.shape[:-1]))


@translates("BROADCAST_TO")
def broadcast_to(layer: Layer, x: Tensor, shape: Tensor) -> Tensor:
    return layer.add(Broadcast(layer.integers(shape, "shape")), x)


@translates("FILL")
def fill(layer: Layer, shape: Tensor, value: Tensor) -> Tensor:
    return layer.add(Broadcast(layer.integers(shape, "shape")), value)


@translates("ZEROS_LIKE")
def zeros_like(layer: Layer, x: Tensor) -> Tensor:
    return layer.add(Broadcast(x.shape), constant(_zero(layer.output), x.dtype))


@translates("TILE")
def tile(layer: Layer, x: Tensor, multiples: Tensor) -> Tensor:
    counts = layer.integers(multiples, "list of multiples")
    require(len(counts) == x.rank, f"it has {len(counts)} multiples for {x.rank} axes")
    for axis, count in enumerate(counts):
        if count != 1:
            before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            copies = layer.add(Broadcast((*before, count, extent, *after)), _with_axis(layer, x, axis))
            x = layer.reshaped(copies, (*before, count * extent, *after))
    return x


def _regrouped(layer: Layer, x: Tensor, parts: Sequence[int], perm: Sequence[int], shape: Sequence[int]) -> Tensor:
    return layer.reshaped(layer.add(Transpose(tuple(perm)), layer.reshaped(x, parts)), shape)


@translates("DEPTH_TO_SPACE")
def depth_to_space(layer: Layer, x: Tensor) -> Tensor:
    require_image(x)
    (batch, height, width, channels), block = x.shape, layer.option("BlockSize")
    parts = (batch, height, width, block, block, channels // block**2)
    return _regrouped(layer, x, parts, (0, 1, 3, 2, 4, 5), (batch, height * block, width * block, parts[-1]))


@translates("SPACE_TO_DEPTH")
def space_to_depth(layer: Layer, x: Tensor) -> Tensor:
    require_image(x)
    (batch, height, width, channels), block = x.shape, layer.option("BlockSize")
    parts = (batch, height // block, block, width // block, block, channels)
    return _regrouped(layer, x, parts, (0, 1, 3, 2, 4, 5), (batch, parts[1], parts[3], channels * block**2))


def _blocks(layer: Layer, x: Tensor, block_shape: Tensor) -> tuple[int, ...]:
    blocks = layer.integers(block_shape, "block shape")
    if x.rank != len(blocks) + 2:
        raise Unsupported(f"it has {len(blocks)} block sizes for rank {x.rank}", "give one for each spatial axis")
    return blocks


@translates("SPACE_TO_BATCH_ND")
def space_to_batch(layer: Layer, x: Tensor, block_shape: Tensor, pads: Tensor) -> Tensor:
    blocks = _blocks(layer, x, block_shape)
    x = layer.add(Pad(((0, 0), *_pairs(layer, pads, "padding"), (0, 0)), _zero(x)), x)
    image = [extent // block for extent, block in zip(x.shape[1:-1], blocks, strict=True)]
    parts = (x.shape[0], *(n for pair in zip(image, blocks, strict=True) for n in pair), x.shape[-1])
    last = len(parts) - 1
    perm = (*range(2, last, 2), 0, *range(1, last, 2), last)
    return _regrouped(layer, x, parts, perm, (x.shape[0] * math.prod(blocks), *image, x.shape[-1]))


@translates("BATCH_TO_SPACE_ND")
def batch_to_space(layer: Layer, x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    blocks = _blocks(layer, x, block_shape)
    batch, count = x.shape[0] // math.prod(blocks), len(blocks)
    perm = (count, *(axis for i in range(count) for axis in (count + 1 + i, i)), 2 * count + 1)
    image = [extent * block for extent, block in zip(x.shape[1:-1], blocks, strict=True)]
    x = _regrouped(layer, x, (*blocks, batch, *x.shape[1:]), perm, (batch, *image, x.shape[-1]))
    for axis, (before, after) in enumerate(_pairs(layer, crops, "cropping"), 1):
        x = _taken(layer, x, axis, range(before, x.shape[axis] - after))
    return x


@translates("SHAPE")
def shape_of(layer: Layer, x: Tensor) -> Tensor:
    return _known(layer, x.shape)


@translates("RANK")
def rank_of(layer: Layer, x: Tensor) -> Tensor:
    return _known(layer, x.rank)


@translates("BROADCAST_ARGS")
def broadcast_args(layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    return _known(layer, np.broadcast_shapes(layer.integers(a, "shape"), layer.integers(b, "shape")))


@translates("RANGE")
def range_(layer: Layer, start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    """Counted and added up in its own type, as LiteRT does: float32's rounding decides how many values there are."""
    require(start.dtype in ("float32", "int32", "int64") and not start.quant, f"it cannot count in {start.dtype}")
    first, end, delta = (layer.value(tensor, "bound or step").reshape(())[()] for tensor in (start, limit, step))
    with np.errstate(all="ignore"):
        steps = (end - first) / delta if start.dtype == "float32" else Fraction(int(end) - int(first), int(delta))
        require(0 <= steps < np.inf, f"steps of {delta} do not lead from {first} to {end}")
        check_folded_size(math.ceil(steps) * start.nbytes)
        terms = np.full(math.ceil(steps), delta)
        terms[:1] = first
        return _known(layer, terms.cumsum(dtype=start.dtype))


def _known(layer: Layer, value: object) -> Tensor:
    return constant(value, layer.output.dtype, layer.output.name)


@translates("DENSIFY")
def densify(layer: Layer, x: Tensor) -> Tensor:
    """Sparse constants are unpacked as the file is decoded."""
    return x
