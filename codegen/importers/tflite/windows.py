"""TFLite's convolutions, matrix products, poolings and resizings."""

import struct
from dataclasses import replace

import numpy as np
from tflite import Padding

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.tflite.layer import Layer, require_image, translates
from opkiln.codegen.ops.arithmetic import Add, Cast, Clamp, Mul, Sub
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.functions import Floor, Sqrt
from opkiln.codegen.ops.movement import Gather, Transpose
from opkiln.codegen.ops.pooling import AveragePool, Pool
from opkiln.codegen.ops.products import Conv, MatMul, Product
from opkiln.codegen.ops.resampling import ConvTranspose, Resize, Sampling, Step
from opkiln.codegen.ops.windows import Pair, Sliding
from opkiln.schedules.sizes import Shape

_MEDIAPIPE_OPTIONS = struct.Struct("<3i")  # padding, stride along the width, stride along the height
_MEDIAPIPE_SAME = 1


def _halves(total: int) -> Pair:
    return max(total, 0) // 2, (max(total, 0) + 1) // 2


def _sliding(layer: Layer, image: Shape, size: Shape) -> Sliding:
    strides = (layer.option("StrideH"), layer.option("StrideW"))
    dilations = (layer.option("DilationHFactor", 1), layer.option("DilationWFactor", 1))
    require(min(strides) >= 1, f"its strides are {list(strides)}")
    require(layer.option("Padding") in (Padding.SAME, Padding.VALID), "its padding is neither SAME nor VALID")
    if layer.option("Padding") == Padding.VALID:
        return Sliding(strides, dilations)
    rows, columns = (_halves((size[i] - 1) * dilations[i] - (image[i] - 1) % strides[i]) for i in range(2))
    return Sliding(strides, dilations, (rows, columns))


def _float_weights(layer: Layer, w: Tensor) -> Tensor:
    """Weight-only quantization. The first converters to offer it declared their signed bytes as uint8."""
    if w.dtype == "uint8" and w.data is not None and w.quant and not any(w.quant.zero_points):
        w = replace(w, dtype="int8", data=w.data.view(np.int8))
    return layer.real(w)


def _product(layer: Layer, op: Product, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    channel_axis = w.rank - 1 if isinstance(op, MatMul) else 0
    if x.quant is None:
        w = _float_weights(layer, w)
    elif w.affine.axis not in (None, channel_axis):
        raise Unsupported("its weights' scales are not by output channel", "quantize by tensor or by output channel")
    if bias is None:
        return layer.activated(layer.result(op, x, w))
    require(bias.dtype == ("int32" if x.quant else "float32"), f"its bias is {bias.dtype}")
    require(bias.size == w.shape[channel_axis], f"its bias has {bias.size} values for {w.shape[channel_axis]} outputs")
    return layer.activated(layer.result(op, x, w, layer.reshaped(bias, (bias.size,))))


@translates("CONV_2D", "DEPTHWISE_CONV_2D")
def convolution(layer: Layer, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    require_image(x, w)
    if layer.kind == "DEPTHWISE_CONV_2D":
        w = layer.add(Transpose((3, 1, 2, 0)), w)
    groups = x.shape[3] // w.shape[3]
    return _product(layer, Conv(_sliding(layer, x.shape[1:3], w.shape[1:3]), groups), x, w, bias)


def _transposed(x: Tensor, w: Tensor, strides: Pair, cuts: list[int], image: Shape) -> ConvTranspose:
    """With `cuts` off the top and the left, and the bottom and the right cut or extended to give `image`."""
    excess = [(x.shape[1 + i] - 1) * strides[i] + w.shape[1 + i] - cuts[i] - image[i] for i in range(2)]
    pads = ((cuts[0], max(excess[0], 0)), (cuts[1], max(excess[1], 0)))
    return ConvTranspose(Sliding(strides, pads=pads), output_padding=(max(-excess[0], 0), max(-excess[1], 0)))


@translates("TRANSPOSE_CONV")
def transpose_conv(layer: Layer, output_shape: Tensor, w: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    require_image(x, w)
    image = layer.integers(output_shape, "output shape")[1:3]
    forward = _sliding(layer, image, w.shape[1:3])  # the convolution whose gradient this is
    return _product(layer, _transposed(x, w, forward.strides, [pad[0] for pad in forward.pads], image), x, w, bias)


@translates("Convolution2DTransposeBias")
def mediapipe_transpose_conv(layer: Layer, x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    require_image(x, w)
    require(len(layer.custom_options) >= _MEDIAPIPE_OPTIONS.size, "it lacks its padding and strides")
    if any(layer.custom_options[_MEDIAPIPE_OPTIONS.size :]):
        raise Unsupported("it has options beyond its padding and strides")
    padding, stride_w, stride_h = _MEDIAPIPE_OPTIONS.unpack_from(layer.custom_options)
    strides, cuts, image = (stride_h, stride_w), [], []
    for extent, size, stride in zip(x.shape[1:3], w.shape[1:3], strides, strict=True):
        lost = max(size - 1 - (extent - 1) % stride, 0) if padding == _MEDIAPIPE_SAME else 0
        cuts.append(lost // 2)
        image.append((extent - 1) * stride + size - lost)
    return _product(layer, _transposed(x, w, strides, cuts, tuple(image)), x, w, bias)


@translates("FULLY_CONNECTED")
def fully_connected(layer: Layer, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    if layer.option("WeightsFormat"):
        raise Unsupported("its weights are shuffled", "convert the model with the default weights format")
    require(w.rank == 2, f"its weights have the shape {list(w.shape)}, not that of a matrix")
    outputs, depth = w.shape
    rows = layer.reshaped(x, (x.size // depth, depth))
    y = _product(layer, MatMul(), rows, layer.add(Transpose((1, 0)), w), bias)
    return layer.reshaped(y, (*x.shape[:-1], outputs)) if layer.option("KeepNumDims") else y


@translates("BATCH_MATMUL")
def batch_matmul(layer: Layer, x: Tensor, w: Tensor) -> Tensor:
    def flipped(matrices: Tensor, option: str) -> Tensor:
        last = matrices.rank - 1
        return layer.add(Transpose((*range(last - 1), last, last - 1)), matrices) if layer.option(option) else matrices

    x, w = flipped(x, "AdjX"), flipped(w, "AdjY")
    if x.quant and layer.output.dtype == "int32":
        return layer.graph.add(MatMul(), x, w, like=layer.output)
    return _product(layer, MatMul(), x, w, None)


@translates("EMBEDDING_LOOKUP")
def embedding_lookup(layer: Layer, indices: Tensor, table: Tensor) -> Tensor:
    indices = layer.checked(indices, table.shape[0])
    return layer.add(Gather(0), _float_weights(layer, table) if layer.output.dtype == "float32" else table, indices)


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pooling(layer: Layer, x: Tensor) -> Tensor:
    require_image(x)
    size = (layer.option("FilterHeight"), layer.option("FilterWidth"))
    sliding = _sliding(layer, x.shape[1:3], size)
    if layer.kind == "MAX_POOL_2D":
        y = layer.declared(layer.add(Pool("max", size, sliding), x), layer.output)
    elif layer.kind == "L2_POOL_2D":
        y = layer.result(Sqrt(), layer.add(AveragePool(size, sliding), layer.add(Mul(), x, x)))
    else:
        y = layer.result(AveragePool(size, sliding), x)
    return layer.activated(y)


@translates("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(layer: Layer, x: Tensor, size: Tensor) -> Tensor:
    require_image(x)
    image = layer.integers(size, "size")
    require(len(image) == 2 and min(image) >= 1, f"it cannot resize to {list(image)}")
    Tensor(layer.output.name, (x.shape[0], *image, x.shape[3]), x.dtype)  # refuses a huge size before it is sampled
    samplings = (_sampling(layer, old, new) for old, new in zip(x.shape[1:3], image, strict=True))
    return layer.result(Resize((None, *samplings, None)), x)


def _sampling(layer: Layer, old: int, new: int) -> Sampling:
    """In float32, whose rounding decides which pixel is the nearest."""
    corners, offset = layer.option("AlignCorners"), np.float32(0.5 if layer.option("HalfPixelCenters") else 0)
    require(not (corners and offset and layer.kind == "RESIZE_BILINEAR"), "it aligns both corners and pixels' centres")
    scale = np.float32(old - 1) / np.float32(new - 1) if corners and new > 1 else np.float32(old) / np.float32(new)
    steps: list[Step] = [(Add(), offset), (Mul(), scale)]
    if layer.kind == "RESIZE_BILINEAR":  # the clamp changes nothing, but rules out FMA
        return Sampling.by_steps(new, [*steps, (Clamp(0),), (Sub(), offset)], linear=True)
    return Sampling.by_steps(new, [*steps, (Cast("float64"),), (Add(), 0.5 if corners else 0), (Floor(),)])
