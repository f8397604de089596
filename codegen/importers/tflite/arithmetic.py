"""TFLite's elementwise operators, reductions and normalisations.

The few that have no integer form go through float32 between a dequantize and a quantize, which `inspect` shows.
"""

import math
from functools import reduce

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import checked_axis
from opkiln.codegen.importers.tflite.layer import Layer, require_image, translates
from opkiln.codegen.ops import functions, logic
from opkiln.codegen.ops.arithmetic import Add, Cast, Clamp, HardSwish, Mul, Sub
from opkiln.codegen.ops.base import Op, require
from opkiln.codegen.ops.checks import checked_divisor
from opkiln.codegen.ops.integer_forms import QuantizedSquaredDifference, QuantizedSum
from opkiln.codegen.ops.normalization import LogSoftmax, Softmax
from opkiln.codegen.ops.pooling import Mean, Pool, Reduce
from opkiln.codegen.ops.quantized import Quantize, Requantize, centered
from opkiln.codegen.ops.selection import ArgExtreme, is_at
from opkiln.codegen.ops.sorting import SortKey
from opkiln.codegen.ops.windows import Sliding
from opkiln.schedules.problems import Combiner

_UNARY: dict[str, Op] = {
    "ABS": functions.Abs(),
    "CEIL": functions.Ceil(),
    "COS": functions.Cos(),
    "ELU": functions.Elu(),
    "EXP": functions.Exp(),
    "FLOOR": functions.Floor(),
    "FlexErf": functions.Erf(),  # TensorFlow's own, in the GELU of encoders converted before TFLite had one
    "HARD_SWISH": HardSwish(1 / 6, 0.5),
    "LOG": functions.Log(),
    "LOGICAL_NOT": logic.Not(),
    "LOGISTIC": functions.Sigmoid(),
    "NEG": functions.Neg(),
    "RELU": Clamp(0),
    "RELU6": Clamp(0, 6),
    "RELU_0_TO_1": Clamp(0, 1),
    "RELU_N1_TO_1": Clamp(-1, 1),
    "ROUND": functions.Round(),
    "RSQRT": functions.Rsqrt(),
    "SIGN": functions.Sign(),
    "SIN": functions.Sin(),
    "SQRT": functions.Sqrt(),
    "TANH": functions.Tanh(),
}
_BINARY: dict[str, Op] = {
    "ADD": Add(),
    "FLOOR_MOD": logic.Mod(),
    "LOGICAL_AND": logic.And(),
    "LOGICAL_OR": logic.Or(),
    "MAXIMUM": logic.Maximum(),
    "MINIMUM": logic.Minimum(),
    "MUL": Mul(),
    "POW": logic.Pow(),
    "PRELU": logic.PRelu(),
    "SUB": Sub(),
}
_RELATIONS: dict[str, logic.Relation] = {
    "EQUAL": "eq",
    "NOT_EQUAL": "ne",
    "LESS": "lt",
    "LESS_EQUAL": "le",
    "GREATER": "gt",
    "GREATER_EQUAL": "ge",
}
_COMBINERS: dict[str, Combiner] = {
    "SUM": "sum",
    "REDUCE_PROD": "prod",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}
_SMALLEST_NORM = 1e-6  # TFLite's floor under the divisor of L2_NORMALIZATION


# The operators that compute with numbers, which truth values are not.
ARITHMETIC = {
    *_UNARY,
    *_BINARY,
    "ADD_N",
    "DIV",
    "FLOOR_DIV",
    "SQUARE",
    "SQUARED_DIFFERENCE",
    "MEAN",
    "SUM",
    "REDUCE_PROD",
}
ARITHMETIC -= {"LOGICAL_NOT", "LOGICAL_AND", "LOGICAL_OR"}


def _number(value: float) -> Tensor:
    return constant(value, "float32")


@translates(*_UNARY)
def unary(layer: Layer, x: Tensor) -> Tensor:
    if layer.kind == "HARD_SWISH":
        require(x.dtype == "float32" or x.quant, f"it takes float32 or quantized values, not {x.dtype}")
    if layer.kind == "LOG" and x.quant:
        x = layer.add(Clamp(0), x)  # no byte stands for NaN, and LiteRT gives the lowest
    return layer.result(_UNARY[layer.kind], x)


@translates("LEAKY_RELU")
def leaky_relu(layer: Layer, x: Tensor) -> Tensor:
    return layer.result(functions.LeakyRelu(layer.option("Alpha")), x)


@translates("GELU")
def gelu(layer: Layer, x: Tensor) -> Tensor:
    return layer.result(functions.Gelu(bool(layer.option("Approximate"))), x)


@translates("SQUARE")
def square(layer: Layer, x: Tensor) -> Tensor:
    return layer.result(Mul(), x, x)


@translates(*_BINARY)
def binary(layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    require((a.quant is None) == (b.quant is None), "only one of its inputs is quantized")
    b = checked_divisor(layer.graph, a, b) if layer.kind == "FLOOR_MOD" else b
    return layer.activated(layer.result(_BINARY[layer.kind], a, b))


@translates("ADD_N")
def add_n(layer: Layer, first: Tensor, *others: Tensor) -> Tensor:
    return layer.stored(reduce(lambda a, b: layer.add(Add(), a, b), map(layer.real, (first, *others))))


@translates("DIV")
def div(layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    divisor = checked_divisor(layer.graph, a, layer.real(b))
    return layer.activated(layer.stored(layer.add(logic.Div(), layer.real(a), divisor)))


@translates("FLOOR_DIV")
def floor_div(layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    b = checked_divisor(layer.graph, a, b)
    if a.dtype == "float32":
        # In float32, a quotient just below a whole number would be rounded up to it.
        quotient = layer.add(logic.Div(), layer.add(Cast("float64"), a), layer.add(Cast("float64"), b))
        return layer.result(Cast("float32"), layer.add(functions.Floor(), quotient))
    remainders = (layer.add(logic.Mod(truncated), a, b) for truncated in (False, True))
    rounded_up = layer.add(Cast(a.dtype), layer.add(logic.Compare("ne"), *remainders))
    return layer.result(Sub(), layer.add(logic.Div(), a, b), rounded_up)


@translates("SQUARED_DIFFERENCE")
def squared_difference(layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    if a.quant:
        return layer.result(QuantizedSquaredDifference(), a, b)
    difference = layer.add(Sub(), a, b)
    return layer.result(Mul(), difference, difference)


@translates(*_RELATIONS)
def compare(layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    if a.quant != b.quant:
        a, b = layer.real(a), layer.real(b)
    return layer.result(logic.Compare(_RELATIONS[layer.kind]), a, b)


@translates("SELECT", "SELECT_V2")
def select(layer: Layer, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if layer.kind == "SELECT" and condition.rank == 1:  # it chooses whole rows
        condition = layer.reshaped(condition, (condition.size, *[1] * (a.rank - 1)))
    return layer.add(logic.Where(), condition, layer.declared(a, layer.output), layer.declared(b, layer.output))


@translates("ONE_HOT")
def one_hot(layer: Layer, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    axis, count = checked_axis(layer.option("Axis"), indices.rank + 1), layer.integer(depth, "depth")
    spread = layer.reshaped(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    return layer.add(logic.Where(), is_at(layer.graph, spread, axis, count), on, off)


@translates("CAST")
def cast(layer: Layer, x: Tensor) -> Tensor:
    return layer.add(Cast(layer.output.dtype), x)


@translates("QUANTIZE")
def quantize(layer: Layer, x: Tensor) -> Tensor:
    y = layer.output
    return layer.result(Requantize() if x.quant else Quantize(y.dtype, y.affine), x)


@translates("DEQUANTIZE")
def dequantize(layer: Layer, x: Tensor) -> Tensor:
    """A float16 constant is already float32."""
    return layer.real(x)


@translates("MEAN", *_COMBINERS)
def reduction(layer: Layer, x: Tensor, axes_tensor: Tensor) -> Tensor:
    listed, keeps_dims = layer.integers(axes_tensor, "list of axes"), layer.option("KeepDims")
    if not (listed and x.rank):
        return layer.rescaled(x)
    axes = tuple(sorted({checked_axis(axis, x.rank) for axis in listed}))
    if layer.kind == "MEAN" and x.dtype in ("int32", "int64"):
        total = layer.add(Reduce("sum", axes), layer.add(Cast("int64"), x))
        count = constant(max(math.prod(x.shape[axis] for axis in axes), 1), "int64")
        y = layer.add(Cast(x.dtype), layer.add(logic.Div(), total, count))
    elif layer.kind == "MEAN":
        y = layer.result(Mean(axes), x)
    elif layer.kind == "SUM" and x.quant:
        y = layer.result(QuantizedSum(axes), x)
    elif layer.kind == "REDUCE_PROD":
        y = layer.stored(layer.add(Reduce("prod", axes), layer.real(x)))
    elif x.dtype == "bool":
        y = layer.add(Cast("bool"), layer.add(Reduce(_COMBINERS[layer.kind], axes), layer.add(Cast("uint8"), x)))
    else:
        y = layer.rescaled(layer.add(Reduce(_COMBINERS[layer.kind], axes), x))
    return y if keeps_dims else layer.without(y, axes)


@translates("ARG_MAX", "ARG_MIN")
def arg_extreme(layer: Layer, x: Tensor, axis_tensor: Tensor) -> Tensor:
    axis = checked_axis(layer.integer(axis_tensor, "axis"), x.rank)
    search = ArgExtreme("max" if layer.kind == "ARG_MAX" else "min", axis)
    if x.dtype == "float32":  # LiteRT passes over NaN, whose key is the largest
        x = layer.add(SortKey(), layer.add(functions.Neg(), x) if search.combiner == "max" else x)
        search = ArgExtreme("min", axis)
    index = layer.without(layer.add(search, layer.add(Cast("uint8"), x) if x.dtype == "bool" else x), [axis])
    return index if layer.output.dtype == "int64" else layer.add(Cast("int32"), index)


@translates("SOFTMAX")
def softmax(layer: Layer, x: Tensor) -> Tensor:
    return layer.result(Softmax(x.rank - 1, layer.option("Beta")), x)


@translates("LOG_SOFTMAX")
def log_softmax(layer: Layer, x: Tensor) -> Tensor:
    return layer.stored(layer.add(LogSoftmax(x.rank - 1), layer.real(x)))


@translates("L2_NORMALIZATION")
def l2_normalization(layer: Layer, x: Tensor) -> Tensor:
    if x.quant:
        # The scale cancels out. Squares of whole numbers are exact, so that no FMA can change their sum's bits.
        x = layer.add(Cast("float32"), centered(layer.graph, x))
    squares = layer.add(Reduce("sum", (x.rank - 1,)), layer.add(Mul(), x, x))
    norm = layer.add(Clamp(_SMALLEST_NORM), layer.add(functions.Sqrt(), squares))
    return layer.activated(layer.stored(layer.add(logic.Div(), x, norm)))


@translates("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(layer: Layer, x: Tensor) -> Tensor:
    require_image(x)
    radius = layer.option("Radius")
    squares = layer.reshaped(layer.add(Mul(), x, x), (1, x.size // x.shape[3], x.shape[3], 1))
    near = layer.add(Pool("sum", (1, 2 * radius + 1), Sliding(pads=((0, 0), (radius, radius)))), squares)
    weighted = layer.add(Mul(), layer.reshaped(near, x.shape), _number(layer.option("Alpha")))
    base = layer.add(Add(), weighted, _number(layer.option("Bias")))
    return layer.result(Mul(), x, layer.add(logic.Pow(), base, _number(-layer.option("Beta"))))
