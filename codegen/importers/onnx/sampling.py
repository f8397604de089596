"""ONNX's operators that read an image at places which the data decides. Each blends whole pixels, channels last."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.measuring import Measurer
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.importers.terms import Term
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.control import Loop
from opkiln.codegen.ops.functions import Abs, Ceil, Floor, Round
from opkiln.codegen.ops.movement import Broadcast, Gather, Pad, Slice
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.products import Conv
from opkiln.codegen.ops.resampling import Interpolate
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Shape, Size

_MODES = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}  # taps along each axis
_CUBIC_SLOPE = -0.75
_FARTHEST = 2**30  # pixels from the image, so that int32 holds every tap
_MOST_SAMPLES = 2**20  # in one bin of a region


class _Taps(NamedTuple):
    """Both are [taps, points]."""

    indices: Term
    weights: Term


def _taps(coordinates: Term, count: int) -> _Taps:
    """The pixels around each of a row of coordinates, which may lie outside the image."""
    whole, steps = coordinates.then(Round() if count == 1 else Floor()), np.arange(count)[:, None] - (count - 1) // 2
    indices = whole.cast("int32").at_least(-_FARTHEST).at_most(_FARTHEST) + steps
    distance = (coordinates - whole - steps).then(Abs())
    if count < 4:
        return _Taps(indices, 1 - distance)
    near = (distance * (_CUBIC_SLOPE + 2) - (_CUBIC_SLOPE + 3)) * distance * distance + 1
    return _Taps(indices, near.where(distance <= 1, (distance - 1) * (distance - 2) * (distance - 2) * _CUBIC_SLOPE))


def _crossed(images: Term, along: Sequence[_Taps], extents: Shape) -> _Taps:
    """Every combination of taps, as row-major positions in a stack of images. `images` has each point's own."""
    indices, weights = images, along[0].weights
    for axis, (taps, extent) in enumerate(zip(along, extents, strict=True)):
        (old, points), new = indices.tensor.shape, taps.indices.tensor.shape[0]
        indices = (indices.reshape(old, 1, points) * extent + taps.indices).reshape(old * new, points)
        weights = (weights.reshape(old, 1, points) * taps.weights).reshape(old * new, points) if axis else weights
    return _Taps(indices, weights)


def _each_point(values: Term, shape: Shape) -> Term:
    return values.then(Broadcast(shape)).reshape(1, math.prod(shape))


def _channels_last(layer: OnnxLayer, x: Tensor) -> Tensor:
    require(x.rank >= 3 and all(x.shape[2:]), f"{x.shape} holds no images")
    for extent in x.shape[2:]:
        layer.graph.require(Limit("a side of a sampled image", extent, 1))
    return layer.transpose(x, (0, *range(2, x.rank), 1))


def _inside(indices: Term, extent: Size, padding: str, aligned: bool) -> Term:
    if padding != "reflection":
        return indices.at_least(0).at_most(extent - 1)
    period = Term(indices.graph, indices.operand(2 * (extent - aligned))).at_least(1)
    folded = indices % period
    return folded.at_most(period - int(not aligned) - folded)


def _sampled(
    layer: OnnxLayer, image: Tensor, images: Term, along: list[_Taps], padding: str = "zeros", aligned: bool = False
) -> Tensor:
    """As [points, channels]."""
    if padding == "zeros":  # a weight of 0 would let a NaN at the edge through
        image = layer.add(Pad(((0, 0), *[(1, 1)] * len(along), (0, 0))), image)
        along = [_Taps(indices + 1, weights) for indices, weights in along]
    extents = image.shape[1:-1]
    along = [_Taps(_inside(i, extent, padding, aligned), w) for (i, w), extent in zip(along, extents, strict=True)]
    indices, weights = (each.tensor for each in _crossed(images, along, extents))
    pixels = layer.reshape(image, (math.prod(image.shape[:-1]), image.shape[-1]))
    if indices.shape[0] == 1:
        return layer.add(Gather(0), pixels, layer.without_axes(indices, [0]))
    real = layer.cast(pixels, weights.dtype if image.dtype.bits < 64 else "float64")
    return layer.cast(layer.add(Interpolate(0), real, indices, layer.cast(weights, real.dtype)), image.dtype)


def _grid_sample(layer: OnnxLayer) -> Tensor:
    (x, grid), aligned = layer.inputs, bool(layer.get("align_corners"))
    count = _MODES[layer.choice("mode", _MODES)]
    padding = layer.choice("padding_mode", ("zeros", "border", "reflection"))
    problem = f"the grid {grid.shape} does not fit {x.shape}"
    require(grid.rank == x.rank and grid.shape[-1] == x.rank - 2, problem)
    layer.equate(x.shape[0], grid.shape[0], problem)
    image, shape, along = _channels_last(layer, layer.graph.labelled(x, None)), grid.shape[:-1], []
    for extent, place in zip(x.shape[2:], reversed(layer.unstack(grid, grid.rank - 1)), strict=True):
        shifted = Term(layer.graph, layer.reshape(place, (1, place.size))) + 1
        along.append(_taps(shifted * 0.5 * (extent - 1) if aligned else (shifted * extent - 1) * 0.5, count))
    images = _each_point(Term(layer.graph, *layer.positions(shape[:1], len(shape), "int32")), shape)
    y = layer.reshape(_sampled(layer, image, images, along, padding, aligned), (*shape, x.shape[1]))
    return layer.transpose(y, (0, y.rank - 1, *range(1, y.rank - 1)))


def _deformable_convolution(layer: OnnxLayer) -> Tensor:
    """Each output's taps are sampled into a row, which an ordinary convolution then covers."""
    x, w, offsets, bias, mask = *map(layer.input, range(3)), layer.optional(3), layer.optional(4)
    (batch, channels, *extents), size, groups = x.shape, w.shape[2:], layer.get("offset_group", 1)
    rank, taps, outputs = len(extents), math.prod(size), offsets.shape[2:]
    strides, dilations = (layer.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = layer.get("pads", [0] * 2 * rank)
    require(tuple(layer.get("kernel_shape", size)) == size, f"its kernel_shape is not that of its weights {w.shape}")
    shape = (batch, math.prod(outputs), taps, groups)

    def by_point(values: Tensor, parts: int) -> Tensor:
        return layer.regrouped(values, (batch, groups, taps, parts, shape[1]), (3, 0, 4, 2, 1), (parts, *shape))

    along = []
    for axis, shift in enumerate(layer.unstack(by_point(offsets, rank), 0)):
        slack = extents[axis] + pads[axis] + pads[rank + axis] - (size[axis] - 1) * dilations[axis] - 1
        layer.equate(slack // strides[axis] + 1, outputs[axis], f"its offsets {offsets.shape} do not fit its output")
        pixels = Term(layer.graph, layer.positions(outputs, rank, x.dtype)[axis]) * strides[axis]
        within = np.indices(size)[axis].reshape(taps, 1) * dilations[axis] - pads[axis]
        places = pixels.then(Broadcast(outputs)).reshape(shape[1], 1, 1) + within + shift
        along.append(_taps(_each_point(places, shape), 2))
    image = _channels_last(layer, layer.reshape(x, (batch * groups, channels // groups, *extents)))
    images = Term(layer.graph, layer.counting(batch * groups, "int32")).reshape(batch, 1, 1, groups)
    seen = Term(layer.graph, _sampled(layer, image, _each_point(images, shape), along))
    seen = seen * layer.reshape(by_point(mask, 1), (math.prod(shape), 1)) if mask else seen
    weights = layer.transpose(layer.reshape(w, (w.shape[0], 1, w.shape[1], taps)), (0, 1, 3, 2))
    rows = seen.reshape(*shape[:3], channels).tensor
    y = layer.add(Conv(groups=layer.get("group", 1)), rows, weights, *filter(None, [bias]))
    return layer.reshape(layer.transpose(y, (0, 3, 1, 2)), (batch, w.shape[0], *outputs))


def _one_sample(layer: OnnxLayer, like: Sequence[Tensor], extents: Shape, shape: Shape, is_max: bool) -> Graph:
    """A loop's pass, which adds one more sample to every bin of the regions that have so many."""
    body = Graph.body_for(like, layer.graph.layer)
    total, step, pixels, images, starts, bins, counts = (Term(body, x) for x in body.inputs)
    rows, columns = (counts.part(0, axis) for axis in range(2))
    along, seen, width = [], [], columns.at_least(1)
    for axis, (extent, place) in enumerate(zip(extents, (step / width, step % width), strict=True)):
        size, count = bins.part(0, axis), counts.part(0, axis).at_least(1).cast(bins.tensor.dtype)
        corners = starts.part(0, axis) + size * np.arange(shape[1 + axis]).reshape(-1, *[1] * (1 - axis))
        at = _each_point(corners + (place.cast(size.tensor.dtype) + 0.5) * size / count, (1, *shape))
        indices, weights = _taps(at.at_least(0).at_most(extent - 1), 2)
        along.append(_Taps(indices.at_most(extent - 1), weights))
        seen.append((at >= -1) & (at <= extent))
    indices, weights = _crossed(images, along, extents)
    if is_max:  # of the four weighted pixels, as the standard's cases and ONNX Runtime have it
        terms = pixels.then(Gather(0), indices) * weights.reshape(*weights.tensor.shape, 1)
        sample = terms.then(Reduce("max", (0,)))
    else:
        sample = pixels.then(Interpolate(0), indices, weights)
    sample = sample.reshape(*total.tensor.shape).where((seen[0] & seen[1]).reshape(*shape, 1), 0)
    merged = total.at_least(sample) if is_max else total + sample
    is_wanted = (step < rows * columns).reshape(shape[0], 1, 1, 1)
    body.outputs = {"total": merged.where(is_wanted, total).tensor, "step": (step + 1).tensor}
    return body


def _roi_align(layer: OnnxLayer) -> Tensor:
    (x, regions, owners), is_max = layer.inputs, layer.choice("mode", ("avg", "max")) == "max"
    centred = layer.choice("coordinate_transformation_mode", ("half_pixel", "output_half_pixel"), "output_half_pixel")
    sides, ratio = (layer.get("output_height"), layer.get("output_width")), layer.get("sampling_ratio")
    fits = x.rank == 4 and regions.shape[1:] == (4,) and min(sides) > 0 and 0 <= ratio**2 <= _MOST_SAMPLES
    require(fits, f"it cannot pool the regions {regions.shape} of {x.shape} to {sides} with {ratio} samples")
    shape, image = (regions.shape[0], *sides), _channels_last(layer, x)
    if not shape[0]:
        return layer.add(Broadcast((0, x.shape[1], *sides)), constant(0, x.dtype))
    planes = layer.reshape(layer.transpose(regions, (1, 0)), (4, shape[0], 1, 1))
    corners = Term(layer.graph, planes) * layer.get("spatial_scale") - (centred == "half_pixel") / 2
    starts, ends = (corners.then(Slice(0, row, 2, -1)) for row in (1, 3))  # rows first
    sizes = ends - starts if centred == "half_pixel" else (ends - starts).at_least(1)
    bins = sizes / np.reshape(sides, (2, 1, 1, 1))
    counts = bins.then(Ceil()).where(bins > 0, 0).at_most(_MOST_SAMPLES + 1).cast("int32")
    if ratio > 0:
        counts = Term(layer.graph, constant(ratio, "int32")).then(Broadcast(bins.tensor.shape))
    samples = (counts.part(0, 0).cast("int64") * counts.part(0, 1).cast("int64")).reshape(shape[0], 1, 1, 1)
    most_samples = layer.add(Reduce("max", (0,)), samples.tensor)
    passes = ratio**2 if ratio > 0 else Measurer(layer.graph).count(most_samples, _MOST_SAMPLES, "samples")
    owners = layer.cast(layer.in_range(owners, x.shape[0], from_end=False), "int32")
    inputs = (
        layer.add(Broadcast((*shape, x.shape[1])), constant(-np.inf if is_max else 0, x.dtype)),
        constant(0, "int32"),
        layer.reshape(image, (math.prod(image.shape[:3]), x.shape[1])),
        _each_point(Term(layer.graph, layer.reshape(owners, (shape[0], 1, 1))), shape).tensor,
        *(each.tensor for each in (starts, bins, counts)),
    )
    loop = Loop((_one_sample(layer, inputs, x.shape[2:], shape, is_max),), "region sample", passes, 2)
    total = Term(layer.graph, loop.add_to(layer.graph, *inputs)[0])
    y = total.where(samples > 0, 0) if is_max else total / samples.at_least(1).cast(x.dtype)
    return layer.transpose(y.tensor, (0, 3, 1, 2))


TRANSLATORS: dict[str, Translator] = {
    "DeformConv": _deformable_convolution,
    "GridSample": _grid_sample,
    "RoiAlign": _roi_align,
}
