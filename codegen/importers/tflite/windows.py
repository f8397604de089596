"""TFLite's convolutions, matrix products, poolings and resizings."""

import struct
from dataclasses import replace

import numpy as np
from tflite import Padding

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.layer import Translator, same_padded
from opkiln.codegen.importers.tflite.layer import TfliteLayer, require_image
from opkiln.codegen.importers.volumes import stacked_planes
from opkiln.codegen.ops.arithmetic import Add, Cast, Clamp, Mul, Sub
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.functions import Floor, Sqrt
from opkiln.codegen.ops.movement import Gather
from opkiln.codegen.ops.pooling import AveragePool, Pool
from opkiln.codegen.ops.products import Conv, MatMul, Product
from opkiln.codegen.ops.resampling import ConvTranspose, Resize, Sampling, Step, ratio
from opkiln.codegen.ops.windows import Sliding
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import Shape, is_positive, most, require_fixed

_MEDIAPIPE_OPTIONS = struct.Struct("<3i")  # padding, stride along the width, stride along the height
_MEDIAPIPE_SAME = 1


def _sliding(layer: TfliteLayer, image: Shape, size: Shape) -> Sliding:
    strides = (layer.get("StrideH"), layer.get("StrideW"))
    dilations = (layer.get("DilationHFactor", 1), layer.get("DilationWFactor", 1))
    require(min(strides) >= 1, f"its strides are {list(strides)}")
    require(layer.get("Padding") in (Padding.SAME, Padding.VALID), "its padding is neither SAME nor VALID")
    sliding = Sliding(strides, dilations)
    return same_padded(sliding, image, size) if layer.get("Padding") == Padding.SAME else sliding


def float_weights(layer: TfliteLayer, w: Tensor) -> Tensor:
    """Weight-only quantization. The first converters to offer it declared their signed bytes as uint8."""
    if w.dtype == "uint8" and w.data is not None and w.quant and not any(w.quant.zero_points):
        w = replace(w, dtype=DType.int8, data=w.data.view(np.int8))
    return layer.real(w)


def _product(layer: TfliteLayer, op: Product, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    channel_axis = w.rank - 1 if isinstance(op, MatMul) else 0
    if x.quant is None:
        w = float_weights(layer, w)
    elif w.affine.axis not in (None, channel_axis):
        raise Unsupported("its weights' scales are not by output channel", "quantize by tensor or by output channel")
    if bias is None:
        return layer.activated(layer.result(op, x, w))
    kinds = ("int32", "int64") if x.dtype == "int16" else ("int32" if x.quant else "float32",)
    require(bias.dtype in kinds, f"its bias is {bias.dtype}")
    require(bias.size == w.shape[channel_axis], f"its bias has {bias.size} values for {w.shape[channel_axis]} outputs")
    return layer.activated(layer.result(op, x, w, layer.reshape(bias, (bias.size,))))


def _convolution(layer: TfliteLayer, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    require_image(x, w)
    if layer.kind == "DEPTHWISE_CONV_2D":
        w = layer.transpose(w, (3, 1, 2, 0))
    require_fixed("for a convolution's channels", x.shape[3])
    groups = x.shape[3] // w.shape[3]
    return _product(layer, Conv(_sliding(layer, x.shape[1:3], w.shape[1:3]), groups), x, w, bias)


def _volume_convolution(layer: TfliteLayer, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    require(x.rank == w.rank == 5, f"weights {w.shape} do not fit {x.shape}")
    (taps, *size, _, outputs), step, gap = w.shape, layer.get("StrideD"), layer.get("DilationDFactor", 1)
    along = Sliding((1, step), (1, gap))
    along = same_padded(along, (1, x.shape[1]), (1, taps)) if layer.get("Padding") == Padding.SAME else along
    images, depth = stacked_planes(layer, x, taps, along)
    y = _convolution(layer, images, layer.regrouped(w, w.shape, (4, 1, 2, 0, 3), (outputs, *size, -1)), bias)
    return layer.reshape(y, (x.shape[0], depth, *y.shape[1:]))


def _transpose_conv(layer: TfliteLayer, shape: Tensor, w: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    require_image(x, w)
    image = layer.sizes(shape, "output shape")[1:3]
    forward = _sliding(layer, image, w.shape[1:3])  # the convolution whose gradient this is
    # The bottom and the right are cut, or extended, to give the image.
    excess = [(x.shape[1 + i] - 1) * forward.strides[i] + w.shape[1 + i] - image[i] for i in range(2)]
    rows, columns = ((before, total - before) for (before, _), total in zip(forward.pads, excess, strict=True))
    return _product(layer, ConvTranspose(replace(forward, pads=(rows, columns))), x, w, bias)


def _mediapipe_transpose_conv(layer: TfliteLayer, x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    require_image(x, w)
    require(len(layer.custom_options) >= _MEDIAPIPE_OPTIONS.size, "it lacks its padding and strides")
    if any(layer.custom_options[_MEDIAPIPE_OPTIONS.size :]):
        raise Unsupported("it has options beyond its padding and strides")
    padding, stride_w, stride_h = _MEDIAPIPE_OPTIONS.unpack_from(layer.custom_options)
    sliding = Sliding((stride_h, stride_w))
    if padding == _MEDIAPIPE_SAME:
        sliding = same_padded(sliding, x.shape[1:3], w.shape[1:3])
    return _product(layer, ConvTranspose(sliding), x, w, bias)


def _fully_connected(layer: TfliteLayer, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    if layer.get("WeightsFormat"):
        raise Unsupported("its weights are shuffled", "convert the model with the default weights format")
    require(w.rank == 2, f"its weights have the shape {list(w.shape)}, not that of a matrix")
    outputs, depth = w.shape
    rows = layer.reshape(x, (x.size // depth, depth))
    y = _product(layer, MatMul(), rows, layer.transpose(w, (1, 0)), bias)
    return layer.reshape(y, (*x.shape[:-1], outputs)) if layer.get("KeepNumDims") else y


def _batch_matmul(layer: TfliteLayer, x: Tensor, w: Tensor) -> Tensor:
    x, w = layer.flipped(x, "AdjX"), layer.flipped(w, "AdjY")
    if x.quant and layer.output.dtype == "int32":
        return layer.graph.add(MatMul(), x, w, like=layer.output)
    return _product(layer, MatMul(), x, w, None)


def _embedding_lookup(layer: TfliteLayer, indices: Tensor, table: Tensor) -> Tensor:
    indices = layer.checked(indices, table.shape[0])
    return layer.add(Gather(0), float_weights(layer, table) if layer.output.dtype == "float32" else table, indices)


def _pooling(layer: TfliteLayer, x: Tensor) -> Tensor:
    require_image(x)
    size = (layer.get("FilterHeight"), layer.get("FilterWidth"))
    sliding = _sliding(layer, x.shape[1:3], size)
    if layer.kind == "MAX_POOL_2D":
        y = layer.declared(layer.add(Pool("max", size, sliding), x), layer.output)
    elif layer.kind == "L2_POOL_2D":
        y = layer.result(Sqrt(), layer.add(AveragePool(size, sliding), layer.add(Mul(), x, x)))
    else:
        y = layer.result(AveragePool(size, sliding), x)
    return layer.activated(y)


def _resize(layer: TfliteLayer, x: Tensor, size: Tensor) -> Tensor:
    require_image(x)
    image = layer.sizes(size, "size")
    require(len(image) == 2 and min(map(most, image)) >= 1, f"it cannot resize to {list(image)}")
    Tensor(layer.output.name, (x.shape[0], *image, x.shape[3]), x.dtype)  # refuses a huge size before it is sampled
    samplings = (_sampling(layer, old, new) for old, new in zip(x.shape[1:3], image, strict=True))
    return layer.result(Resize((None, *samplings, None)), x)


def _sampling(layer: TfliteLayer, old: int, new: int) -> Sampling:
    """In float32, whose rounding decides which pixel is the nearest."""
    corners, offset = layer.get("AlignCorners"), np.float32(0.5 if layer.get("HalfPixelCenters") else 0)
    require(not (corners and offset and layer.kind == "RESIZE_BILINEAR"), "it aligns both corners and pixels' centres")
    several = is_positive(new - 1) if corners else 0
    scale = ratio(old - several, new - several)
    steps: list[Step] = [(Add(), offset), (Mul(), scale)]
    if layer.kind == "RESIZE_BILINEAR":  # the clamp changes nothing, but rules out FMA
        return Sampling.by_steps(new, [*steps, (Clamp(0),), (Sub(), offset)], linear=True)
    return Sampling.by_steps(new, [*steps, (Cast("float64"),), (Add(), 0.5 if corners else 0), (Floor(),)])


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(["CONV_2D", "DEPTHWISE_CONV_2D"], _convolution),
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"], _pooling),
    **dict.fromkeys(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"], _resize),
    "BATCH_MATMUL": _batch_matmul,
    "CONV_3D": _volume_convolution,
    "Convolution2DTransposeBias": _mediapipe_transpose_conv,
    "EMBEDDING_LOOKUP": _embedding_lookup,
    "FULLY_CONNECTED": _fully_connected,
    "TRANSPOSE_CONV": _transpose_conv,
}
