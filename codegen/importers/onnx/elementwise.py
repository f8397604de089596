"""ONNX's arithmetic, activations, comparisons and casts."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.layer import Translator
from opkiln.codegen.importers.onnx.files import dtype_for
from opkiln.codegen.importers.onnx.layer import OnnxLayer
from opkiln.codegen.importers.terms import Term
from opkiln.codegen.ops import functions, logic
from opkiln.codegen.ops.arithmetic import Add, Clamp, Clip, HardSigmoid, HardSwish, Mul, Sub
from opkiln.codegen.ops.base import Op
from opkiln.codegen.ops.checks import checked_divisor
from opkiln.codegen.ops.logic import Compare, Div, Maximum, Minimum, Where
from opkiln.codegen.ops.movement import Broadcast
from opkiln.schedules.dtypes import DType

_EXACT_INTEGERS = 2**53  # beyond this, a float does not hold an int64 bound


def _direct(make: Callable[..., Op], *attributes: str) -> Callable[[OnnxLayer], Tensor]:
    return lambda layer: layer.add(make(*(layer.get(name) for name in attributes)), *layer.inputs)


def _binary(op: Op, layer: OnnxLayer) -> Tensor:
    a, b = layer.input(0), layer.input(1)
    broadcast, axis = layer.get("broadcast"), layer.get("axis")
    if broadcast and axis is not None:  # before opset 7, b lines up with an axis of a
        b = layer.along(b, layer.axis(a), a.rank)
    return layer.add(op, a, checked_divisor(layer.graph, a, b) if isinstance(op, Div | logic.Mod) else b)


def _variadic(op: Op, layer: OnnxLayer) -> Tensor:
    return reduce(partial(layer.add, op), layer.inputs)


def _holds(dtype: DType, values: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return bool(values.astype(dtype).tolist() == values.tolist())


def _power(layer: OnnxLayer) -> Tensor:
    base, exponent = layer.inputs
    common = DType.int64 if base.dtype.is_integer and exponent.dtype.is_integer else DType.float64
    if exponent.dtype == base.dtype or (exponent.data is not None and _holds(base.dtype, exponent.data)):
        common = base.dtype
    elif (common, exponent.dtype) == (DType.int64, DType.uint64):  # of so large a power, only the parity matters
        exponent = layer.add(Minimum(), exponent, layer.add(Add(), layer.add(logic.Mod(), exponent, 2), 2**62))
    power = _binary(logic.Pow(), layer.on(layer.cast(base, common), layer.cast(exponent, common)))
    return layer.cast(power, base.dtype)


def _prelu(layer: OnnxLayer) -> Tensor:
    x, slope = layer.inputs
    if layer.opset < 7 and slope.rank == 1:  # one slope for each channel
        slope = layer.along(slope, 1, x.rank)
    return x if x.dtype.kind == "unsigned" else layer.add(logic.PRelu(), x, slope)


def _hard_sigmoid(layer: OnnxLayer) -> Tensor:
    x, line = layer.input(), (layer.get("alpha", 1 / 6), layer.get("beta", 0.5))
    return layer.add(Clamp(0, 1), layer.affine(x, *line)) if x.dtype == "float64" else layer.add(HardSigmoid(*line), x)


def _hard_swish(layer: OnnxLayer) -> Tensor:
    x = layer.input()
    return layer.add(Mul(), x, _hard_sigmoid(layer)) if x.dtype == "float64" else layer.add(HardSwish(), x)


def _celu(layer: OnnxLayer) -> Tensor:
    """The standard's own body gives a scalar an axis, and is wrong for an alpha below 0."""
    x, alpha = layer.input(), layer.get("alpha")
    curve = layer.add(Mul(), layer.add(Sub(), layer.add(functions.Exp(), layer.add(Div(), x, alpha)), 1), alpha)
    return layer.add(Where(), layer.add(Compare("lt"), x, 0), curve, x)


def _shrink(layer: OnnxLayer) -> Tensor:
    """The standard's own body casts both numbers to the input's type, which goes wrong for integers."""
    x, limit, bias = layer.input(), layer.get("lambd"), layer.get("bias")
    real = layer.cast(x, "float64") if x.dtype.is_integer else x
    value = real if bias % 1 else x
    shift = layer.cast(constant(bias, "float64" if value is real else "int64"), value.dtype)
    above = layer.add(Where(), layer.add(Compare("gt"), real, limit), layer.add(Sub(), value, shift), 0)
    y = layer.add(Where(), layer.add(Compare("lt"), real, -limit), layer.add(Add(), value, shift), above)
    return layer.cast(y, x.dtype)


def _clip(layer: OnnxLayer) -> Tensor:
    x = layer.input()
    if layer.opset < 11:
        return layer.add(Clamp(layer.get("min"), layer.get("max")), x)
    low, high = layer.optional(1), layer.optional(2)
    bounds = [bound for bound in (low, high) if bound is not None]
    if all(t.data is not None and (t.dtype == "float32" or abs(t.data.item()) < _EXACT_INTEGERS) for t in bounds):
        (minimum,), (maximum,) = layer.parameter("min", 1) or [-np.inf], layer.parameter("max", 2) or [np.inf]
        return layer.add(Clamp(minimum, maximum), x)
    if low and high:
        return layer.add(Clip(), x, low, high)
    return layer.add(Maximum() if low else Minimum(), x, *bounds)


def _is_infinite(layer: OnnxLayer) -> Tensor:
    x = layer.input()
    wanted = [value for name, value in (("positive", np.inf), ("negative", -np.inf)) if layer.get(f"detect_{name}")]
    found = [layer.add(Compare("eq"), x, value) for value in wanted or [np.nan]]
    return _variadic(logic.Or(), layer.on(*found))


def _dropout(layer: OnnxLayer) -> list[Tensor]:
    training = not layer.get("is_test", 1) or any(layer.parameter("training_mode", 2) or [])
    if training and any(layer.parameter("ratio", 1) or [0.5]):
        raise Unsupported("it drops values at random", "export the model in evaluation mode")
    x = layer.input()
    kept = constant(1, "bool" if layer.opset >= 10 else x.dtype)
    return [x, layer.add(Broadcast(x.shape), kept)] if layer.has_extra_outputs else [x]


def _fused_gelu(approximate: bool, layer: OnnxLayer) -> Tensor:
    return layer.add(functions.Gelu(approximate), _variadic(Add(), layer))


def _gated_gelu(layer: OnnxLayer) -> Tensor:
    """The gate keeps its digits far below 0, since the other input may magnify it."""
    gate, value = layer.inputs
    x = Term(layer.graph, gate)
    if layer.choice("approximate", ("none", "tanh")) == "none":
        return (x * 0.5 * (x * -(0.5**0.5)).then(functions.FromLibrary("erfc")) * value).tensor
    return (x / ((x * (x * x * 0.044715 + 1) * -((8 / np.pi) ** 0.5)).then(functions.Exp()) + 1) * value).tensor


def _quick_gelu(layer: OnnxLayer) -> Tensor:
    x = layer.input()
    return layer.add(Mul(), x, layer.add(functions.Sigmoid(), layer.add(Mul(), x, layer.get("alpha", 1.702))))


_elu = _direct(functions.Elu, "alpha")
_SAME_NAME = "Abs Ceil Cos Erf Exp Floor Log Log1p Neg Reciprocal Round Sigmoid Sign Sin Softplus Sqrt Tanh"
_FROM_LIBRARY = "Acos Acosh Asin Asinh Atan Atanh Cosh Expm1 Sinh"
_BINARY: dict[str, Op] = {
    "Add": Add(),
    "And": logic.And(),
    "Div": Div(),
    "Equal": Compare("eq"),
    "Greater": Compare("gt"),
    "GreaterOrEqual": Compare("ge"),
    "Less": Compare("lt"),
    "LessOrEqual": Compare("le"),
    "Mul": Mul(),
    "Or": logic.Or(),
    "Sub": Sub(),
    "Xor": logic.Xor(),
}

TRANSLATORS: dict[str, Translator] = {
    **{name: _direct(getattr(functions, name)) for name in _SAME_NAME.split()},
    **{name: _direct(partial(functions.FromLibrary, name.lower())) for name in _FROM_LIBRARY.split()},
    **{name: partial(_binary, op) for name, op in _BINARY.items()},
    "Cast": lambda layer: layer.cast(layer.input(), dtype_for(layer.get("to"))),
    "CastLike": lambda layer: layer.cast(layer.input(0), layer.input(1).dtype),
    "Celu": _celu,
    "Clip": _clip,
    "Dropout": _dropout,
    "Elu": _elu,
    "GeGLU": _gated_gelu,
    "Gelu": lambda layer: _fused_gelu(layer.choice("approximate", ("none", "tanh"), "none") == "tanh", layer),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
    "Identity": OnnxLayer.input,
    "IsInf": _is_infinite,
    "IsNaN": lambda layer: layer.add(Compare("ne"), layer.input(), layer.input()),
    "LeakyRelu": _direct(functions.LeakyRelu, "alpha"),
    "Max": partial(_variadic, Maximum()),
    "Mean": lambda layer: layer.add(Div(), _variadic(Add(), layer), len(layer.inputs)),
    "Min": partial(_variadic, Minimum()),
    "Mod": lambda layer: _binary(logic.Mod(bool(layer.get("fmod"))), layer),
    "Not": _direct(logic.Not),
    "OptionalGetElement": OnnxLayer.input,  # only tensors exist, and they are never absent
    "OptionalHasElement": lambda layer: constant(bool(layer.inputs)),
    "Pow": _power,
    "PRelu": _prelu,
    "Relu": lambda layer: layer.add(Clamp(0), layer.input()),
    "Selu": lambda layer: layer.add(Mul(), _elu(layer), layer.get("gamma")),
    "Shrink": _shrink,
    "Sum": partial(_variadic, Add()),
    "Tan": lambda layer: layer.add(Div(), *(layer.add(op, layer.input()) for op in (functions.Sin(), functions.Cos()))),
    "Where": _direct(Where),
    "com.microsoft.BiasGelu": partial(_fused_gelu, False),
    "com.microsoft.FastGelu": partial(_fused_gelu, True),
    "com.microsoft.Gelu": partial(_fused_gelu, False),
    "com.microsoft.QuickGelu": _quick_gelu,
}
