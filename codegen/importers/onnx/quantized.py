"""ONNX's quantized operators. Each is written out as dequantize, float operator, quantize, which `qdq` then folds."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from opkiln.codegen.graph import Quant, Tensor, constant
from opkiln.codegen.importers.layer import Translator, checked_axis
from opkiln.codegen.importers.onnx import elementwise, products, reductions, windows
from opkiln.codegen.importers.onnx.files import dtype_for
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.ops.arithmetic import Add, Clamp, Mul, Sub
from opkiln.codegen.ops.base import require, with_extent
from opkiln.codegen.ops.functions import Round
from opkiln.codegen.ops.logic import Compare, Div, Where
from opkiln.codegen.ops.movement import Broadcast
from opkiln.codegen.ops.own_range import QuantizeBy, Reach
from opkiln.codegen.ops.quantized import Center, Dequantize, Quantize
from opkiln.schedules.encodings import are_bare_levels, encoded_levels
from opkiln.schedules.sizes import ceil_div, require_fixed


def _fixed(layer: OnnxLayer, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> Quant | None:
    """None for what only float arithmetic can follow: scales known at run time, in blocks, or not above 0."""
    if scale.data is None or zero_point.data is None or layer.get("block_size") or max(scale.rank, zero_point.rank) > 1:
        return None
    if not np.all(np.isfinite(scale.data) & (scale.data > 0)):
        return None
    scales, zero_points = np.broadcast_arrays(scale.data.ravel(), zero_point.data.ravel())
    if scales.size == 1:
        return Quant.of(scales[0], zero_points[0])
    axis = checked_axis(axis, x.rank)
    require_fixed("for an axis with a scale for each index", x.shape[axis])
    require(scales.size == x.shape[axis], f"it has {scales.size} scales for axis {axis} of {x.shape}")
    return Quant(tuple(scales.tolist()), tuple(zero_points.tolist()), axis)


def _spread(layer: OnnxLayer, values: Tensor, x: Tensor, axis: int, dtype: str = "float32") -> Tensor:
    """Scales or zero points, shaped to broadcast against `x`."""
    values = layer.cast(values, dtype)
    if values.size == 1:
        return layer.reshape(values, ())
    axis = checked_axis(axis, x.rank)
    if size := layer.get("block_size"):
        require_fixed("for an axis that is quantized in blocks", x.shape[axis])
        before, (count, *after), size = values.shape[:axis], values.shape[axis:], min(size, x.shape[axis])
        rows = layer.reshape(values, (math.prod(before) * count, 1, math.prod(after)))
        repeated = layer.add(Broadcast((rows.shape[0], size, rows.shape[2])), rows)
        return layer.slice(layer.reshape(repeated, (*before, count * size, *after)), axis, 0, x.shape[axis])
    return layer.along(values, axis, x.rank) if values.rank == 1 else values


def _block_weights(layer: OnnxLayer, q: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> Tensor | None:
    size = layer.get("block_size") or 0
    are_levels = q.dtype.is_byte or are_bare_levels(q.data)
    if size <= 0 or not are_levels or q.data is None or scale.data is None or zero_point.data is None:
        return None
    axis = checked_axis(axis, q.rank)
    if scale.shape != with_extent(q.shape, axis, ceil_div(q.shape[axis], size)) or zero_point.shape not in (
        scale.shape,
        (),
    ):
        return None
    box = with_extent((1,) * q.rank, axis, size)
    return layer.graph.quantized_weights(encoded_levels(q.data, scale.data, zero_point.data, box), q.name)


def _dequantized(layer: OnnxLayer, q: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = 1) -> Tensor:
    zero_point = zero_point or constant(0, q.dtype)
    quant = _fixed(layer, q, scale, zero_point, axis)
    if quant and (q.dtype.is_byte or q.data is not None):
        return layer.add(Dequantize(), layer.graph.labelled(q, quant))
    if weights := _block_weights(layer, q, scale, zero_point, axis):
        return weights
    centered = layer.add(Sub(), layer.cast(q, "int32"), _spread(layer, zero_point, q, axis, "int32"))
    return layer.add(Mul(), layer.cast(centered, "float32"), _spread(layer, scale, q, axis))


def _quantized(layer: OnnxLayer, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int = 1) -> Tensor:
    x, quant = layer.cast(x, "float32"), _fixed(layer, x, scale, zero_point, axis)
    if quant and zero_point.dtype.is_byte:
        return layer.add(Quantize(zero_point.dtype, quant), x)
    if zero_point.dtype.is_byte:
        spread = _spread(layer, scale, x, axis), _spread(layer, zero_point, x, axis, "int16")
        return layer.add(QuantizeBy(zero_point.dtype), x, *spread)
    steps = layer.add(Round(), layer.add(Div(), x, _spread(layer, scale, x, axis)))
    steps = layer.add(Where(), layer.add(Compare("eq"), steps, steps), steps, 0)
    level = layer.add(Add(), steps, _spread(layer, zero_point, x, axis))
    return layer.cast(layer.add(Clamp(*zero_point.dtype.limits), level), zero_point.dtype)


def _operand(layer: OnnxLayer, first: int, axis: int = 1) -> Tensor:
    """The real values of the three inputs from `first` on: integers, scale and zero point."""
    return _dequantized(layer, layer.input(first), layer.input(first + 1), layer.optional(first + 2), axis)


def _result(layer: OnnxLayer, y: Tensor, first: int, like: int = 0) -> Tensor:
    """Quantized by the scale and zero point from input `first` on. Without a zero point it has input `like`'s type."""
    return _quantized(layer, y, layer.input(first), layer.optional(first + 1) or constant(0, layer.input(like).dtype))


def _quantize_linear(layer: OnnxLayer) -> Tensor:
    layer.precision("precision")
    stated = dtype_for(code) if (code := layer.get("output_dtype")) else None
    zero_point = layer.optional(2) or constant(0, stated or "uint8")
    require(stated in (None, zero_point.dtype), f"its output is {stated}, and its zero point is {zero_point.dtype}")
    return _quantized(layer, layer.input(0), layer.input(1), zero_point, layer.get("axis", 1))


def _dynamic_quantize_linear(layer: OnnxLayer) -> list[Tensor]:
    x = layer.input()
    reach = layer.add(Reach(), x)
    above, below = (layer.reshape(layer.slice(reach, 0, end, 1), ()) for end in (0, 1))
    scale = layer.add(Div(), layer.add(Add(), above, below), 255)
    scale = layer.add(Where(), layer.add(Compare("eq"), scale, 0), 1, scale)
    zero_point = _quantized(layer, below, scale, constant(0, "uint8"))
    return [_quantized(layer, x, scale, zero_point), scale, zero_point]


def _bias(layer: OnnxLayer, index: int, alpha: float = 1) -> Tensor | None:
    """An int32 bias, whose scale is the product of those of the inputs and the weights."""
    if not (bias := layer.optional(index)):
        return None
    scale = layer.add(Mul(), layer.input(1), layer.add(Mul(), layer.input(4), alpha))
    return _dequantized(layer, bias, scale, None, -1)


def _qlinear_conv(layer: OnnxLayer) -> Tensor:
    return _result(layer, windows.conv(layer.on(_operand(layer, 0), _operand(layer, 3, 0), _bias(layer, 8))), 6)


def _qlinear_matmul(layer: OnnxLayer) -> Tensor:
    return _result(layer, products.matmul(layer.on(_operand(layer, 0, -2), _operand(layer, 3, -1))), 6)


def _qgemm(layer: OnnxLayer) -> Tensor:
    weights = _operand(layer, 3, 0 if layer.get("transB") else 1)
    y = products.gemm(layer.on(_operand(layer, 0), weights, _bias(layer, 6, layer.get("alpha", 1))))
    return _result(layer, y, 7) if layer.optional(7) else y


def _integer_product(translate: Callable[[OnnxLayer], Tensor], axes: tuple[int, int], layer: OnnxLayer) -> Tensor:
    """ConvInteger and MatMulInteger, whose zero points are often known only at run time."""
    operands = []
    for index, axis in enumerate(axes):
        q = layer.input(index)
        require(q.dtype.is_byte, f"it takes int8 or uint8, not {q.dtype}")
        zero_point = layer.optional(2 + index) or constant(0, q.dtype)
        require(zero_point.dtype == q.dtype, f"{q.dtype} has a zero point of {zero_point.dtype}")
        operands.append(layer.add(Center(), q, _spread(layer, zero_point, q, axis, "int16")))
    return translate(layer.on(*operands))


def _qlinear(translate: Translator, count: int, layer: OnnxLayer, **defaults: float) -> Tensor:
    """The contributed operators that take `count` quantized inputs, and then their output's scale and zero point."""
    operands = [_operand(layer, 3 * index) for index in range(count)]
    perm = list(range(operands[0].rank))
    if layer.get("channels_last"):
        perm.insert(1, perm.pop())
        operands = [layer.transpose(x, perm) for x in operands]
    inner = replace(layer.on(*operands, **{**defaults, **layer.attributes}), opset=layer.get("opset", 13))
    y = _result(layer, inner.translated(translate)[0], 3 * count)
    return layer.transpose(y, np.argsort(perm).tolist()) if layer.get("channels_last") else y


def _qlinear_concat(layer: OnnxLayer) -> Tensor:
    parts = [_operand(layer, first) for first in range(2, len(layer.operands), 3)]
    return _result(layer, layer.concat(parts, layer.get("axis")), 0, like=2)


def _qlinear_where(layer: OnnxLayer) -> Tensor:
    return _result(layer, layer.add(Where(), layer.input(0), _operand(layer, 1), _operand(layer, 4)), 7, like=1)


def _dequantize_linear(layer: OnnxLayer) -> Tensor:
    layer.precision("output_dtype")
    return _operand(layer, 0, layer.get("axis", 1))


TRANSLATORS: dict[str, Translator] = {
    "ConvInteger": partial(_integer_product, windows.conv, (1, 0)),
    "DequantizeLinear": _dequantize_linear,
    "DynamicQuantizeLinear": _dynamic_quantize_linear,
    "MatMulInteger": partial(_integer_product, products.matmul, (-2, -1)),
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize_linear,
    "com.microsoft.DequantizeLinear": _dequantize_linear,
    "com.microsoft.QGemm": _qgemm,
    "com.microsoft.QLinearAdd": partial(_qlinear, elementwise.TRANSLATORS["Add"], 2),
    "com.microsoft.QLinearAveragePool": partial(_qlinear, windows.TRANSLATORS["AveragePool"], 1),
    "com.microsoft.QLinearConcat": _qlinear_concat,
    "com.microsoft.QLinearGlobalAveragePool": partial(_qlinear, reductions.TRANSLATORS["GlobalAveragePool"], 1),
    "com.microsoft.QLinearLeakyRelu": partial(_qlinear, elementwise.TRANSLATORS["LeakyRelu"], 1, alpha=0.01),
    "com.microsoft.QLinearMul": partial(_qlinear, elementwise.TRANSLATORS["Mul"], 2),
    "com.microsoft.QLinearReduceMean": partial(_qlinear, reductions.TRANSLATORS["ReduceMean"], 1),
    "com.microsoft.QLinearSigmoid": partial(_qlinear, elementwise.TRANSLATORS["Sigmoid"], 1),
    "com.microsoft.QLinearSoftmax": partial(_qlinear, reductions.TRANSLATORS["Softmax"], 1, axis=-1),
    "com.microsoft.QLinearWhere": _qlinear_where,
    "com.microsoft.QuantizeLinear": _quantize_linear,
}
