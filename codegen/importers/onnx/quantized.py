"""ONNX's quantized operators. Each is written out as dequantize, float operator, quantize, which `qdq` then folds."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from opkiln.codegen.graph import Quant, Tensor, constant
from opkiln.codegen.importers.common import checked_axis
from opkiln.codegen.importers.onnx import elementwise, products, reductions, shapes, windows
from opkiln.codegen.importers.onnx.call import Call, Translator
from opkiln.codegen.importers.onnx.files import dtype_name
from opkiln.codegen.ops.arithmetic import Add, Clamp, Mul, Sub
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.functions import Neg, Round
from opkiln.codegen.ops.logic import Compare, Div, Maximum, Minimum, Where
from opkiln.codegen.ops.movement import Broadcast
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.quantized import BYTE_TYPES, Dequantize, Quantize


def _fixed(call: Call, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> Quant | None:
    """None for what only float arithmetic can follow: scales known at run time, in blocks, or not above 0."""
    if scale.data is None or zero_point.data is None or call.get("block_size") or max(scale.rank, zero_point.rank) > 1:
        return None
    if not np.all(np.isfinite(scale.data) & (scale.data > 0)):
        return None
    scales, zero_points = np.broadcast_arrays(scale.data.ravel(), zero_point.data.ravel())
    if scales.size == 1:
        return Quant.of(scales[0], zero_points[0])
    axis = checked_axis(axis, x.rank)
    require(scales.size == x.shape[axis], f"it has {scales.size} scales for axis {axis} of {x.shape}")
    return Quant(tuple(scales.tolist()), tuple(zero_points.tolist()), axis)


def _spread(call: Call, values: Tensor, x: Tensor, axis: int, dtype: str = "float32") -> Tensor:
    """Scales or zero points, shaped to broadcast against `x`."""
    values = call.cast(values, dtype)
    if values.size == 1:
        return call.reshape(values, ())
    axis = checked_axis(axis, x.rank)
    if size := call.get("block_size"):
        before, (count, *after), size = values.shape[:axis], values.shape[axis:], min(size, x.shape[axis])
        rows = call.reshape(values, (math.prod(before) * count, 1, math.prod(after)))
        repeated = call.add(Broadcast((rows.shape[0], size, rows.shape[2])), rows)
        return call.slice(call.reshape(repeated, (*before, count * size, *after)), axis, 0, x.shape[axis])
    return call.along(values, axis, x.rank) if values.rank == 1 else values


def _dequantized(call: Call, q: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = 1) -> Tensor:
    zero_point = zero_point or constant(0, q.dtype)
    quant = _fixed(call, q, scale, zero_point, axis)
    if quant and (q.dtype in BYTE_TYPES or q.data is not None):
        return call.add(Dequantize(), call.graph.labelled(q, quant))
    centered = call.add(Sub(), call.cast(q, "int32"), _spread(call, zero_point, q, axis, "int32"))
    return call.add(Mul(), call.cast(centered, "float32"), _spread(call, scale, q, axis))


def _quantized(call: Call, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int = 1) -> Tensor:
    x, quant = call.cast(x, "float32"), _fixed(call, x, scale, zero_point, axis)
    if quant and zero_point.dtype in BYTE_TYPES:
        return call.add(Quantize(zero_point.dtype, quant), x)
    steps = call.add(Round(), call.add(Div(), x, _spread(call, scale, x, axis)))
    steps = call.add(Where(), call.add(Compare("eq"), steps, steps), steps, 0)
    limits = np.iinfo(zero_point.dtype)
    level = call.add(Clamp(limits.min, limits.max), call.add(Add(), steps, _spread(call, zero_point, x, axis)))
    return call.cast(level, zero_point.dtype)


def _operand(call: Call, first: int, axis: int = 1) -> Tensor:
    """The real values of the three inputs from `first` on: integers, scale and zero point."""
    return _dequantized(call, call.input(first), call.input(first + 1), call.optional(first + 2), axis)


def _result(call: Call, y: Tensor, first: int, like: int = 0) -> Tensor:
    """Quantized by the scale and zero point from input `first` on. Without a zero point it has input `like`'s type."""
    return _quantized(call, y, call.input(first), call.optional(first + 1) or constant(0, call.input(like).dtype))


def _quantize_linear(call: Call) -> Tensor:
    call.precision("precision")
    stated = dtype_name(code) if (code := call.get("output_dtype")) else None
    zero_point = call.optional(2) or constant(0, stated or "uint8")
    require(stated in (None, zero_point.dtype), f"its output is {stated}, and its zero point is {zero_point.dtype}")
    return _quantized(call, call.input(0), call.input(1), zero_point, call.get("axis", 1))


def _dynamic_quantize_linear(call: Call) -> list[Tensor]:
    x = call.input()
    low, high = (call.reshape(call.add(Reduce(end, tuple(range(x.rank))), x), ()) for end in ("min", "max"))
    low, high = call.add(Minimum(), low, 0), call.add(Maximum(), high, 0)
    scale = call.add(Div(), call.add(Sub(), high, low), 255)
    scale = call.add(Where(), call.add(Compare("eq"), scale, 0), 1, scale)
    zero_point = _quantized(call, call.add(Neg(), low), scale, constant(0, "uint8"))
    return [_quantized(call, x, scale, zero_point), scale, zero_point]


def _bias(call: Call, index: int, alpha: float = 1) -> Tensor | None:
    """An int32 bias, whose scale is the product of those of the inputs and the weights."""
    bias = call.optional(index)
    if bias is None:
        return None
    scale = call.add(Mul(), call.input(1), call.add(Mul(), call.input(4), alpha))
    return _dequantized(call, bias, scale, None, -1)


def _qlinear_conv(call: Call) -> Tensor:
    return _result(call, windows.conv(call.on(_operand(call, 0), _operand(call, 3, 0), _bias(call, 8))), 6)


def _qlinear_matmul(call: Call) -> Tensor:
    return _result(call, products.matmul(call.on(_operand(call, 0, -2), _operand(call, 3, -1))), 6)


def _qgemm(call: Call) -> Tensor:
    weights = _operand(call, 3, 0 if call.get("transB") else 1)
    y = products.gemm(call.on(_operand(call, 0), weights, _bias(call, 6, call.get("alpha", 1))))
    return _result(call, y, 7) if call.optional(7) else y


def _integer_product(translate: Translator, axes: tuple[int, int], call: Call) -> Tensor:
    """ConvInteger and MatMulInteger, whose zero points are often known only at run time."""
    operands = []
    for index, axis in enumerate(axes):
        x, zero_point = call.cast(call.input(index), "int16"), call.optional(2 + index)
        operands.append(call.add(Sub(), x, _spread(call, zero_point, x, axis, "int16")) if zero_point else x)
    return _only(translate, call.on(*operands))


def _only(translate: Translator, call: Call) -> Tensor:
    result = translate(call)
    assert isinstance(result, Tensor)
    return result


def _qlinear(translate: Translator, count: int, call: Call, **defaults: float) -> Tensor:
    """The contributed operators that take `count` quantized inputs, and then their output's scale and zero point."""
    operands = [_operand(call, 3 * index) for index in range(count)]
    perm = list(range(operands[0].rank))
    if call.get("channels_last"):
        perm.insert(1, perm.pop())
        operands = [call.transpose(x, perm) for x in operands]
    inner = replace(call.on(*operands, **{**defaults, **call.attributes}), opset=call.get("opset", 13))
    y = _result(call, _only(translate, inner), 3 * count)
    return call.transpose(y, np.argsort(perm).tolist()) if call.get("channels_last") else y


def _qlinear_concat(call: Call) -> Tensor:
    parts = [_operand(call, first) for first in range(2, len(call.operands), 3)]
    return _result(call, shapes.concat(call.on(*parts)), 0, like=2)


def _qlinear_where(call: Call) -> Tensor:
    return _result(call, call.add(Where(), call.input(0), _operand(call, 1), _operand(call, 4)), 7, like=1)


def _dequantize_linear(call: Call) -> Tensor:
    call.precision("output_dtype")
    return _operand(call, 0, call.get("axis", 1))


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
    "com.microsoft.QLinearAveragePool": partial(_qlinear, windows.average_pool, 1),
    "com.microsoft.QLinearConcat": _qlinear_concat,
    "com.microsoft.QLinearGlobalAveragePool": partial(_qlinear, reductions.TRANSLATORS["GlobalAveragePool"], 1),
    "com.microsoft.QLinearLeakyRelu": partial(_qlinear, elementwise.TRANSLATORS["LeakyRelu"], 1, alpha=0.01),
    "com.microsoft.QLinearMul": partial(_qlinear, elementwise.TRANSLATORS["Mul"], 2),
    "com.microsoft.QLinearReduceMean": partial(_qlinear, reductions.reduce_mean, 1),
    "com.microsoft.QLinearSigmoid": partial(_qlinear, elementwise.TRANSLATORS["Sigmoid"], 1),
    "com.microsoft.QLinearSoftmax": partial(_qlinear, reductions.softmax, 1, axis=-1),
    "com.microsoft.QLinearWhere": _qlinear_where,
    "com.microsoft.QuantizeLinear": _quantize_linear,
}
