"""ONNX's arithmetic, activations, comparisons and casts."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.importers.onnx.call import Call, Translator
from opkiln.codegen.importers.onnx.files import dtype_name
from opkiln.codegen.ops import functions, logic
from opkiln.codegen.ops.arithmetic import Add, Clamp, Clip, HardSigmoid, HardSwish, Mul, Sub
from opkiln.codegen.ops.base import Op
from opkiln.codegen.ops.checks import checked_divisor
from opkiln.codegen.ops.logic import Compare, Div, Maximum, Minimum, Where

_EXACT_INTEGERS = 2**53  # beyond this, a float does not hold an int64 bound


def _direct(make: Callable[..., Op], *attributes: str) -> Translator:
    return lambda call: call.add(make(*(call.get(name) for name in attributes)), *call.inputs)


def _binary(op: Op, call: Call) -> Tensor:
    a, b = call.input(0), call.input(1)
    broadcast, axis = call.get("broadcast"), call.get("axis")
    if broadcast and axis is not None:  # before opset 7, b lines up with an axis of a
        b = call.along(b, call.axis(a), a.rank)
    return call.add(op, a, checked_divisor(call.graph, a, b) if isinstance(op, Div | logic.Mod) else b)


def _variadic(op: Op, call: Call) -> Tensor:
    return reduce(partial(call.add, op), call.inputs)


def _holds(dtype: str, values: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return bool(values.astype(dtype).tolist() == values.tolist())


def _power(call: Call) -> Tensor:
    base, exponent = call.inputs
    common = "int64" if "int" in base.dtype and "int" in exponent.dtype else "float64"
    if exponent.dtype == base.dtype or (exponent.data is not None and _holds(base.dtype, exponent.data)):
        common = base.dtype
    elif (common, exponent.dtype) == ("int64", "uint64"):  # of so large a power, only the parity matters
        exponent = call.add(Minimum(), exponent, call.add(Add(), call.add(logic.Mod(), exponent, 2), 2**62))
    power = _binary(logic.Pow(), call.on(call.cast(base, common), call.cast(exponent, common)))
    return call.cast(power, base.dtype)


def _prelu(call: Call) -> Tensor:
    x, slope = call.inputs
    if call.opset < 7 and slope.rank == 1:  # one slope for each channel
        slope = call.along(slope, 1, x.rank)
    return x if x.dtype.startswith("uint") else call.add(logic.PRelu(), x, slope)


def _hard_sigmoid(call: Call, alpha: float, beta: float) -> Tensor:
    if (x := call.input()).dtype != "float64":
        return call.add(HardSigmoid(alpha, beta), x)
    return call.add(Clamp(0, 1), call.add(Add(), call.add(Mul(), x, alpha), beta))


def _hard_swish(call: Call) -> Tensor:
    x = call.input()
    return call.add(Mul(), x, _hard_sigmoid(call, 1 / 6, 0.5)) if x.dtype == "float64" else call.add(HardSwish(), x)


def _celu(call: Call) -> Tensor:
    """The standard's own body gives a scalar an axis, and is wrong for an alpha below 0."""
    x, alpha = call.input(), call.get("alpha")
    curve = call.add(Mul(), call.add(Sub(), call.add(functions.Exp(), call.add(Div(), x, alpha)), 1), alpha)
    return call.add(Where(), call.add(Compare("lt"), x, 0), curve, x)


def _shrink(call: Call) -> Tensor:
    """The standard's own body casts both numbers to the input's type, which goes wrong for integers."""
    x, limit, bias = call.input(), call.get("lambd"), call.get("bias")
    real = call.cast(x, "float64") if "int" in x.dtype else x
    value = real if bias % 1 else x
    shift = call.cast(constant(bias, "float64" if value is real else "int64"), value.dtype)
    above = call.add(Where(), call.add(Compare("gt"), real, limit), call.add(Sub(), value, shift), 0)
    y = call.add(Where(), call.add(Compare("lt"), real, -limit), call.add(Add(), value, shift), above)
    return call.cast(y, x.dtype)


def _clip(call: Call) -> Tensor:
    x = call.input()
    if call.opset < 11:
        return call.add(Clamp(call.get("min"), call.get("max")), x)
    low, high = call.optional(1), call.optional(2)
    bounds = [bound for bound in (low, high) if bound is not None]
    if all(t.data is not None and (t.dtype == "float32" or abs(t.data.item()) < _EXACT_INTEGERS) for t in bounds):
        (minimum,), (maximum,) = call.parameter("min", 1) or [-np.inf], call.parameter("max", 2) or [np.inf]
        return call.add(Clamp(minimum, maximum), x)
    if low and high:
        return call.add(Clip(), x, low, high)
    return call.add(Maximum() if low else Minimum(), x, *bounds)


def _cast(call: Call) -> Tensor:
    converted = call.cast(call.input(), dtype_name(call.get("to")))
    return call.cast(converted, "float32") if converted.dtype == "float16" else converted


def _is_infinite(call: Call) -> Tensor:
    x = call.input()
    wanted = [value for name, value in (("positive", np.inf), ("negative", -np.inf)) if call.get(f"detect_{name}")]
    found = [call.add(Compare("eq"), x, value) for value in wanted or [np.nan]]
    return _variadic(logic.Or(), call.on(*found))


def _dropout(call: Call) -> list[Tensor]:
    training = not call.get("is_test", 1) or any(call.parameter("training_mode", 2) or [])
    if training and any(call.parameter("ratio", 1) or [0.5]):
        raise Unsupported("it drops values at random", "export the model in evaluation mode")
    x = call.input()
    return [x, constant(np.broadcast_to(np.ones((), "bool" if call.opset >= 10 else x.dtype), x.shape))]


def _fused_gelu(approximate: bool, call: Call) -> Tensor:
    return call.add(functions.Gelu(approximate), _variadic(Add(), call))


def _quick_gelu(call: Call) -> Tensor:
    x = call.input()
    return call.add(Mul(), x, call.add(functions.Sigmoid(), call.add(Mul(), x, call.get("alpha", 1.702))))


_SAME_NAME = "Abs Ceil Cos Erf Exp Floor Log Log1p Neg Reciprocal Round Sigmoid Sign Sin Softplus Sqrt Tanh"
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
    **{name: partial(_binary, op) for name, op in _BINARY.items()},
    "Cast": _cast,
    "CastLike": lambda call: call.cast(call.input(0), call.input(1).dtype),
    "Celu": _celu,
    "Clip": _clip,
    "Dropout": _dropout,
    "Elu": _direct(functions.Elu, "alpha"),
    "Gelu": lambda call: _fused_gelu(call.choice("approximate", ("none", "tanh"), "none") == "tanh", call),
    "HardSigmoid": lambda call: _hard_sigmoid(call, call.get("alpha"), call.get("beta")),
    "HardSwish": _hard_swish,
    "Identity": Call.input,
    "IsInf": _is_infinite,
    "IsNaN": lambda call: call.add(Compare("ne"), call.input(), call.input()),
    "LeakyRelu": _direct(functions.LeakyRelu, "alpha"),
    "Max": partial(_variadic, Maximum()),
    "Mean": lambda call: call.add(Div(), _variadic(Add(), call), len(call.inputs)),
    "Min": partial(_variadic, Minimum()),
    "Mod": lambda call: _binary(logic.Mod(bool(call.get("fmod"))), call),
    "Not": _direct(logic.Not),
    "Pow": _power,
    "PRelu": _prelu,
    "Relu": lambda call: call.add(Clamp(0), call.input()),
    "Selu": lambda call: call.add(Mul(), call.add(functions.Elu(call.get("alpha")), call.input()), call.get("gamma")),
    "Shrink": _shrink,
    "Sum": partial(_variadic, Add()),
    "Tan": lambda call: call.add(Div(), *(call.add(op, call.input()) for op in (functions.Sin(), functions.Cos()))),
    "Where": _direct(Where),
    "com.microsoft.BiasGelu": partial(_fused_gelu, False),
    "com.microsoft.FastGelu": partial(_fused_gelu, True),
    "com.microsoft.Gelu": partial(_fused_gelu, False),
    "com.microsoft.QuickGelu": _quick_gelu,
}
