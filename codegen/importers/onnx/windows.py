"""ONNX's convolutions and poolings. Their images are channels first, and a 1-D one is an image of one row.

Kernels slide over two axes. Any before those are folded into the batch, and get a step of their own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import check_folded_size
from opkiln.codegen.importers.layer import Translator, halves, same_padded
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.importers.picking import scattered
from opkiln.codegen.importers.volumes import stacked_planes
from opkiln.codegen.ops.arithmetic import Add
from opkiln.codegen.ops.base import require, with_extent
from opkiln.codegen.ops.functions import Abs
from opkiln.codegen.ops.logic import Pow
from opkiln.codegen.ops.movement import Broadcast, Gather, Pad
from opkiln.codegen.ops.pooling import AveragePool, Pool
from opkiln.codegen.ops.positions import Positions, TakeAlong
from opkiln.codegen.ops.products import Conv
from opkiln.codegen.ops.resampling import ConvTranspose
from opkiln.codegen.ops.selection import ArgExtreme
from opkiln.codegen.ops.windows import Pair, Sliding
from opkiln.schedules.problems import Combiner
from opkiln.schedules.sizes import Shape, ceil_div, dense_strides, is_positive, maximum, require_fixed, rounded_up

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_BY_AXIS = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0, "output_shape": 1, "pads": 0}


def _only(layer: OnnxLayer, axes: Sequence[int | None], *operands: Tensor) -> OnnxLayer:
    """The same node over some of its spatial axes. None stands for one that it leaves alone."""
    rank, attributes = layer.input().rank - 2, {}
    for name, neutral in _BY_AXIS.items():
        if values := layer.get(name):
            require(name == "output_shape" or len(values) == rank * (1 + (name == "pads")), f"its {name} are {values}")
            parts = (values[:rank], values[rank:]) if name == "pads" else (values[-rank:],)
            attributes[name] = [neutral if axis is None else part[axis] for part in parts for axis in axes]
    return layer.on(*operands, **attributes)


def _line(x: Tensor, axis: int) -> Tensor:
    """Stands for an image of one row, which is as long as a spatial axis."""
    return Tensor(x.name, (1, 1, x.shape[2 + axis], 1), x.dtype)


def _moved(layer: OnnxLayer, x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(target % x.rank, source % x.rank)
    return layer.transpose(x, order)


def _channels_last(layer: OnnxLayer, x: Tensor) -> Tensor:
    require(x.rank in (3, 4), f"{x.shape} holds no images")
    return layer.transpose(layer.reshape(x, (*x.shape[:2], *_pair(x.shape[2:], 1))), (0, 2, 3, 1))


def _channels_first(layer: OnnxLayer, image: Tensor) -> Tensor:
    return layer.without_axes(layer.transpose(image, (0, 3, 1, 2)), [2] if layer.input().rank == 3 else [])


def _pair(values: Sequence[int] | None, neutral: int) -> Pair:
    first, second = [*[neutral] * (2 - len(values or ())), *(values or ())]
    return first, second


def _stated_sliding(layer: OnnxLayer) -> Sliding:
    stated = layer.get("pads", [])
    pads = stated if _auto_pad(layer) == "NOTSET" else []
    (top, left), (bottom, right) = _pair(pads[: len(pads) // 2], 0), _pair(pads[len(pads) // 2 :], 0)
    return Sliding(_pair(layer.get("strides"), 1), _pair(layer.get("dilations"), 1), ((top, bottom), (left, right)))


def _auto_pad(layer: OnnxLayer) -> str:
    return layer.choice("auto_pad", _AUTO_PADS, "NOTSET") if layer.get("auto_pad") else "NOTSET"


def _span(sliding: Sliding, size: Shape, i: int) -> int:
    return (size[i] - 1) * sliding.dilations[i] + 1


def _sliding(layer: OnnxLayer, image: Tensor, size: Shape) -> Sliding:
    sliding, mode = _stated_sliding(layer), _auto_pad(layer)
    return same_padded(sliding, image.shape[1:3], size, mode == "SAME_LOWER") if mode.startswith("SAME") else sliding


def _rounded_up(layer: OnnxLayer, sliding: Sliding, image: Tensor, size: Pair) -> Sliding:
    """`ceil_mode` as more padding. It adds no window that would start beyond the image."""
    if not layer.get("ceil_mode"):
        return sliding
    pads = []
    for i, (before, after) in enumerate(sliding.pads):
        end, stride, span = before + image.shape[1 + i], sliding.strides[i], _span(sliding, size, i)
        last_start = rounded_up(end + after - span, stride)
        pads.append((before, maximum(last_start - stride * is_positive(last_start - end + 1) + span - end, 0)))
    return replace(sliding, pads=(pads[0], pads[1]))


def _operands(layer: OnnxLayer) -> list[Tensor]:
    """The image, the weights as they are stored, and any bias."""
    x, w, *bias = layer.inputs
    stated = tuple(layer.get("kernel_shape") or w.shape[2:])
    require(stated == w.shape[2:], f"its kernel_shape {stated} is not that of its weights {w.shape}")
    return [_channels_last(layer, x), w, *bias]


def _volume_conv(layer: OnnxLayer) -> Tensor:
    x, w, *bias = layer.inputs
    outputs, _, taps, *size = w.shape
    require((layer.get("kernel_shape") or [taps])[0] == taps, f"its kernel_shape is not that of its weights {w.shape}")
    sliding = _sliding(_only(layer, [0]), _line(x, 0), (1, taps))
    images, depth = stacked_planes(layer, _moved(layer, x, 1, -1), taps, sliding, layer.get("group", 1))
    operands = _moved(layer, images, -1, 1), layer.reshape(_moved(layer, w, 2, 1), (outputs, -1, *size)), *bias
    y = _moved(layer, conv(_only(layer, range(1, x.rank - 2), *operands)), 1, -1)
    return _moved(layer, layer.reshape(y, (x.shape[0], depth, *y.shape[1:])), -1, 1)


def conv(layer: OnnxLayer) -> Tensor:
    if layer.input().rank > 4:
        return _volume_conv(layer)
    image, w, *bias = _operands(layer)
    weights = _channels_last(layer, w)
    op = Conv(_sliding(layer, image, weights.shape[1:3]), layer.get("group", 1))
    return _channels_first(layer, layer.add(op, image, weights, *bias))


def _transposed_sliding(layer: OnnxLayer, image: Tensor, size: Pair, rank: int) -> tuple[Sliding, Pair]:
    """With its output padding."""
    sliding, extra = _stated_sliding(layer), _pair(layer.get("output_padding"), 0)
    wanted = layer.get("output_shape", [])[-rank:]
    if not wanted and _auto_pad(layer).startswith("SAME"):
        wanted = [image.shape[1 + i] * sliding.strides[i] for i in range(2)]
    if wanted:
        reach = [(image.shape[1 + i] - 1) * sliding.strides[i] + _span(sliding, size, i) + extra[i] for i in range(2)]
        rows, columns = (halves(reach[i] - _pair(wanted, 1)[i], _auto_pad(layer) != "SAME_UPPER") for i in range(2))
        sliding = replace(sliding, pads=(rows, columns))
    return sliding, extra


def _overlap_added(layer: OnnxLayer, x: Tensor, axis: int, sliding: Sliding, extent: int) -> Tensor:
    """An axis of windows and the next, of their taps, become the one that they slide over, as along an image's row."""
    (windows, taps), stride, dilation = x.shape[axis : axis + 2], sliding.strides[1], sliding.dilations[1]
    require_fixed("where windows are added up", windows, extent)
    overlap = min(ceil_div(_span(sliding, (1, taps), 1), stride), windows)
    check_folded_size(overlap * extent * 32)
    places = np.arange(extent) + sliding.pads[1][0]
    window = np.minimum(places // stride, windows - 1) - np.arange(overlap)[:, None]
    tap, between = np.divmod(places - window * stride, dilation)
    sources = np.where((window >= 0) & (tap < taps) & (between == 0), window * taps + tap, windows * taps)
    flat = layer.reshape(x, (*x.shape[:axis], windows * taps, *x.shape[axis + 2 :]))
    flat = layer.add(Pad(tuple((0, int(each == axis)) for each in range(flat.rank))), flat)
    terms = layer.add(Gather(axis), flat, constant(sources, "int32"))
    total = layer.combine(terms, (axis,), "max" if x.dtype == "bool" else "sum")
    return layer.without_axes(layer.cast(total, x.dtype), [axis])


def _volume_conv_transpose(layer: OnnxLayer) -> Tensor:
    """Each tap along the first axis gets output channels of its own, which are then added up."""
    x, w, *bias = layer.inputs
    (batch, channels, depth, *plane), taps = x.shape, w.shape[2]
    images = layer.reshape(_moved(layer, x, 2, 1), (batch * depth, channels, *plane))
    weights = layer.reshape(w, (channels, -1, *w.shape[3:]))
    y = _conv_transpose(_only(layer, range(1, x.rank - 2), images, weights))
    sliding, (_, extra) = _transposed_sliding(_only(layer, [0]), _line(x, 0), (1, taps), 1)
    extent = (depth - 1) * sliding.strides[1] + _span(sliding, (1, taps), 1) + extra - sum(sliding.pads[1])
    windows = _moved(layer, layer.reshape(y, (batch, depth, y.shape[1] // taps, taps, *y.shape[2:])), 1, 2)
    y = _overlap_added(layer, windows, 2, sliding, extent)
    return layer.add(Add(), y, layer.along(bias[0], 1, y.rank)) if bias else y


def _conv_transpose(layer: OnnxLayer) -> Tensor:
    if layer.input().rank > 4:
        return _volume_conv_transpose(layer)
    (image, w, *bias), groups = _operands(layer), layer.get("group", 1)
    size = _pair(w.shape[2:], 1)
    weights = layer.regrouped(w, (groups, -1, w.shape[1], *size), (0, 2, 3, 4, 1), (groups * w.shape[1], *size, -1))
    sliding, extra = _transposed_sliding(layer, image, size, layer.input().rank - 2)
    return _channels_first(layer, layer.add(ConvTranspose(sliding, groups, extra), image, weights, *bias))


def _columns_to_image(layer: OnnxLayer) -> Tensor:
    x, extents, size = layer.input(), layer.required("image_shape", 1), layer.required("block_shape", 2)
    whole = layer.on(Tensor(x.name, (1, 1, *extents), x.dtype))
    slidings = [_stated_sliding(_only(whole, [axis])) for axis in range(len(extents))]
    counts = [each.output_size((1, n), (1, k))[1] for each, n, k in zip(slidings, extents, size, strict=True)]
    planes = (x.shape[0], x.shape[1] // math.prod(size))
    for axis, sliding in enumerate(slidings):
        done, taps, windows = map(math.prod, ((*planes, *extents[:axis]), size[axis + 1 :], counts[axis + 1 :]))
        x = layer.transpose(layer.reshape(x, (done, size[axis], taps, counts[axis], windows)), (0, 3, 1, 2, 4))
        x = _overlap_added(layer, x, 1, sliding, extents[axis])
    return layer.reshape(x, (*planes, *extents))


def _window(layer: OnnxLayer, image: Tensor) -> tuple[Pair, Sliding]:
    size = _pair(layer.get("kernel_shape"), 1)
    return size, _rounded_up(layer, _sliding(layer, image, size), image, size)


def _pooled(layer: OnnxLayer, pool: Callable[[OnnxLayer, Tensor], Tensor]) -> Tensor:
    """Over the last two axes, and then over each other one."""
    if (x := layer.input()).rank <= 4:
        return _channels_first(layer, pool(layer, _channels_last(layer, x)))
    x = _moved(layer, x, 1, -1)
    planes = layer.reshape(x, (math.prod(x.shape[:-3]), *x.shape[-3:]))
    planes = pool(_only(layer, [x.rank - 4, x.rank - 3]), planes)
    x = layer.reshape(planes, (*x.shape[:-3], *planes.shape[1:]))
    for axis in range(1, x.rank - 3):
        shape = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 : -1]), x.shape[-1])
        columns = pool(_only(layer, [axis - 1, None]), layer.reshape(x, shape))
        x = layer.reshape(columns, with_extent(x.shape, axis, columns.shape[1]))
    return _moved(layer, x, -1, 1)


def _combined(combiner: Combiner, layer: OnnxLayer, image: Tensor) -> Tensor:
    return layer.add(Pool(combiner, *_window(layer, image)), image)


def _averaged(layer: OnnxLayer, image: Tensor) -> Tensor:
    size, sliding = _window(layer, image)
    counted = _sliding(layer, image, size) if layer.get("count_include_pad") else Sliding()
    return layer.add(AveragePool(size, sliding, counted.pads), image)


def _places_of_maxima(layer: OnnxLayer) -> Tensor:
    """One axis after another, from the last, so that the first of equal pixels wins."""
    x = layer.input()
    require_fixed("for the indices of maxima", *x.shape[1:])
    steps, extents = dense_strides(x.shape), x.shape[2:]
    if layer.choice("storage_order", (0, 1), 0):
        steps = (*steps[:2], *dense_strides(extents[::-1])[::-1])
    places = layer.add(Positions(x.shape, steps), x)
    for axis in reversed(range(2, x.rank)):
        size, sliding = _window(_only(layer, [axis - 2]), _line(x, axis - 2))
        starts = np.arange(sliding.output_size((1, x.shape[axis]), size)[1]) * sliding.strides[1] - sliding.pads[1][0]
        taps = starts + np.arange(size[1])[:, None] * sliding.dilations[1]
        inside = (taps >= 0) & (taps < x.shape[axis])
        first = np.take_along_axis(taps, inside.argmax(0)[None], 0)  # it stands in for the padding
        table = constant(np.where(inside, taps, first).clip(0, x.shape[axis] - 1), "int32")
        seen = [layer.add(Gather(axis), each, table) for each in (x, places)]
        best = layer.add(ArgExtreme("max", axis), seen[0])
        x, places = (layer.without_axes(layer.add(TakeAlong(axis), each, best), [axis]) for each in seen)
    return layer.cast(places, "int64")


def _max_pool(layer: OnnxLayer) -> list[Tensor]:
    maxima = _pooled(layer, partial(_combined, "max"))
    return [maxima, _places_of_maxima(layer)] if layer.has_extra_outputs else [maxima]


def _max_unpool(layer: OnnxLayer) -> Tensor:
    x, places, shape = layer.input(0), layer.input(1), list(layer.input().shape)
    for axis in range(x.rank - 2):
        sliding, size = _stated_sliding(_only(layer, [axis])), layer.get("kernel_shape")[axis]
        shape[2 + axis] = (shape[2 + axis] - 1) * sliding.strides[1] + size - sum(sliding.pads[1])
    shape = layer.sizes("output_shape", 2) or shape
    targets = layer.in_range(layer.reshape(places, (x.size,)), math.prod(shape), from_end=False)
    zeros = layer.add(Broadcast((math.prod(shape), 1)), constant(0, x.dtype))
    return layer.reshape(scattered(layer, zeros, targets, layer.reshape(x, (x.size, 1)), None), shape)


def _lp_pool(layer: OnnxLayer) -> Tensor:
    powers = layer.add(Pow(), layer.add(Abs(), layer.input()), p := layer.get("p"))
    return layer.add(Pow(), _pooled(layer.on(powers), partial(_combined, "sum")), 1 / p)


def _global_lp_pool(layer: OnnxLayer) -> Tensor:
    powers = layer.add(Pow(), layer.add(Abs(), layer.input()), p := layer.get("p"))
    return layer.add(Pow(), layer.combine(powers, tuple(range(2, powers.rank)), "sum"), 1 / p)


def _local_response_normalization(layer: OnnxLayer) -> Tensor:
    x, size = layer.input(), layer.get("size")
    require(x.rank >= 2, f"{x.shape} has no channels")
    return layer.local_response(x, 1, size, layer.get("alpha") / size, layer.get("beta"), layer.get("bias"))


TRANSLATORS: dict[str, Translator] = {
    "AveragePool": partial(_pooled, pool=_averaged),
    "Col2Im": _columns_to_image,
    "Conv": conv,
    "ConvTranspose": _conv_transpose,
    "GlobalLpPool": _global_lp_pool,
    "LpPool": _lp_pool,
    "LRN": _local_response_normalization,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
