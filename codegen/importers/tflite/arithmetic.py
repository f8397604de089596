"""TFLite's elementwise operators, reductions and normalisations.

The few that have no integer form go through float32 between a dequantize and a quantize, which `inspect` shows.
"""

from functools import partial, reduce

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.layer import Translator, checked_axis
from opkiln.codegen.importers.tflite.layer import TfliteLayer, require_image
from opkiln.codegen.ops import functions, logic
from opkiln.codegen.ops.arithmetic import Add, Cast, Clamp, HardSwish, Mul, Sub
from opkiln.codegen.ops.base import Op, require
from opkiln.codegen.ops.checks import checked_divisor
from opkiln.codegen.ops.integer_forms import QuantizedSquaredDifference, QuantizedSum
from opkiln.codegen.ops.normalization import LogSoftmax, Softmax
from opkiln.codegen.ops.pooling import Mean
from opkiln.codegen.ops.quantized import Quantize, Requantize, centered
from opkiln.codegen.ops.selection import ArgExtreme, is_at
from opkiln.codegen.ops.sorting import SortKey
from opkiln.schedules.problems import Combiner

_SAME_NAME = "Abs Ceil Cos Elu Exp Floor Log Neg Round Rsqrt Sign Sin Sqrt Tanh"
_UNARY: dict[str, Op] = {
    **{name.upper(): getattr(functions, name)() for name in _SAME_NAME.split()},
    "FlexErf": functions.Erf(),  # TensorFlow's own, in the GELU of encoders converted before TFLite had one
    "HARD_SWISH": HardSwish(1 / 6, 0.5),
    "LOGICAL_NOT": logic.Not(),
    "LOGISTIC": functions.Sigmoid(),
    "RELU": Clamp(0),
    "RELU6": Clamp(0, 6),
    "RELU_0_TO_1": Clamp(0, 1),
    "RELU_N1_TO_1": Clamp(-1, 1),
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
ARITHMETIC = {kind for kind in (*_UNARY, *_BINARY) if not kind.startswith("LOGICAL")}
ARITHMETIC |= {"ADD_N", "DIV", "FLOOR_DIV", "SQUARE", "SQUARED_DIFFERENCE", "MEAN", "SUM", "REDUCE_PROD"}


def _unary(layer: TfliteLayer, x: Tensor) -> Tensor:
    if layer.kind == "HARD_SWISH":
        require(x.dtype == "float32" or x.quant, f"it takes float32 or quantized values, not {x.dtype}")
    if layer.kind == "LOG" and x.quant:
        x = layer.add(Clamp(0), x)  # no byte stands for NaN, and LiteRT gives the lowest
    return layer.result(_UNARY[layer.kind], x)


def _binary(layer: TfliteLayer, a: Tensor, b: Tensor) -> Tensor:
    require((a.quant is None) == (b.quant is None), "only one of its inputs is quantized")
    b = checked_divisor(layer.graph, a, b) if layer.kind == "FLOOR_MOD" else b
    return layer.activated(layer.result(_BINARY[layer.kind], a, b))


def _add_n(layer: TfliteLayer, first: Tensor, *others: Tensor) -> Tensor:
    return layer.stored(reduce(partial(layer.add, Add()), map(layer.real, (first, *others))))


def _div(layer: TfliteLayer, a: Tensor, b: Tensor) -> Tensor:
    divisor = checked_divisor(layer.graph, a, layer.real(b))
    return layer.activated(layer.stored(layer.add(logic.Div(), layer.real(a), divisor)))


def _floor_div(layer: TfliteLayer, a: Tensor, b: Tensor) -> Tensor:
    b = checked_divisor(layer.graph, a, b)
    if a.dtype == "float32":
        # In float32, a quotient just below a whole number would be rounded up to it.
        quotient = layer.add(logic.Div(), layer.cast(a, "float64"), layer.cast(b, "float64"))
        return layer.result(Cast("float32"), layer.add(functions.Floor(), quotient))
    remainders = (layer.add(logic.Mod(truncated), a, b) for truncated in (False, True))
    rounded_up = layer.add(Cast(a.dtype), layer.add(logic.Compare("ne"), *remainders))
    return layer.result(Sub(), layer.add(logic.Div(), a, b), rounded_up)


def _squared_difference(layer: TfliteLayer, a: Tensor, b: Tensor) -> Tensor:
    if a.quant:
        return layer.result(QuantizedSquaredDifference(), a, b)
    difference = layer.add(Sub(), a, b)
    return layer.result(Mul(), difference, difference)


def _compare(layer: TfliteLayer, a: Tensor, b: Tensor) -> Tensor:
    if a.quant != b.quant:
        a, b = layer.real(a), layer.real(b)
    return layer.result(logic.Compare(_RELATIONS[layer.kind]), a, b)


def _select(layer: TfliteLayer, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if layer.kind == "SELECT" and condition.rank == 1:  # it chooses whole rows
        condition = layer.along(condition, 0, a.rank)
    return layer.add(logic.Where(), condition, layer.declared(a, layer.output), layer.declared(b, layer.output))


def _one_hot(layer: TfliteLayer, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    axis, count = checked_axis(layer.get("Axis"), indices.rank + 1), layer.integer(depth, "depth")
    return layer.add(logic.Where(), is_at(layer.graph, layer.with_axis(indices, axis), axis, count), on, off)


def _quantize(layer: TfliteLayer, x: Tensor) -> Tensor:
    y = layer.output
    return layer.result(Requantize() if x.quant else Quantize(y.dtype, y.affine), x)


def _reduction(layer: TfliteLayer, x: Tensor, axes_tensor: Tensor) -> Tensor:
    listed, keeps_dims = layer.integers(axes_tensor, "list of axes"), layer.get("KeepDims")
    if not (listed and x.rank):
        return layer.rescaled(x)
    axes = tuple(sorted({checked_axis(axis, x.rank) for axis in listed}))
    if layer.kind == "MEAN" and x.dtype in ("int32", "int64"):
        y = layer.mean(x, axes)
    elif layer.kind == "MEAN":
        y = layer.result(Mean(axes), x)
    elif layer.kind == "SUM" and x.quant:
        y = layer.result(QuantizedSum(axes), x)
    elif layer.kind == "REDUCE_PROD":
        y = layer.stored(layer.combine(layer.real(x), axes, "prod"))
    else:
        y = layer.rescaled(layer.combine(x, axes, _COMBINERS[layer.kind]))
    return y if keeps_dims else layer.without_axes(y, axes)


def _arg_extreme(layer: TfliteLayer, x: Tensor, axis_tensor: Tensor) -> Tensor:
    axis = layer.axis(axis_tensor, x)
    search = ArgExtreme("max" if layer.kind == "ARG_MAX" else "min", axis)
    if x.dtype == "float32":  # LiteRT passes over NaN, whose key is the largest
        x = layer.add(SortKey(), layer.add(functions.Neg(), x) if search.combiner == "max" else x)
        search = ArgExtreme("min", axis)
    index = layer.without_axes(layer.add(search, layer.cast(x, "uint8") if x.dtype == "bool" else x), [axis])
    return index if layer.output.dtype == "int64" else layer.cast(index, "int32")


def _l2_normalization(layer: TfliteLayer, x: Tensor) -> Tensor:
    if x.quant:
        # The scale cancels out. Squares of whole numbers are exact, so that no FMA can change their sum's bits.
        x = layer.add(Cast("float32"), centered(layer.graph, x))
    squares = layer.combine(layer.add(Mul(), x, x), (x.rank - 1,), "sum")
    norm = layer.add(Clamp(_SMALLEST_NORM), layer.add(functions.Sqrt(), squares))
    return layer.activated(layer.stored(layer.add(logic.Div(), x, norm)))


def _local_response_normalization(layer: TfliteLayer, x: Tensor) -> Tensor:
    require_image(x)
    require(x.dtype == "float32", f"it takes float32, not {x.dtype}")
    return layer.local_response(x, 3, 2 * layer.get("Radius") + 1, *map(layer.get, ("Alpha", "Beta", "Bias")))


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(_RELATIONS, _compare),
    **dict.fromkeys(["SELECT", "SELECT_V2"], _select),
    **dict.fromkeys(["MEAN", *_COMBINERS], _reduction),
    **dict.fromkeys(["ARG_MAX", "ARG_MIN"], _arg_extreme),
    "ADD_N": _add_n,
    "CAST": lambda layer, x: layer.add(Cast(layer.output.dtype), x),
    "DEQUANTIZE": TfliteLayer.real,  # a float16 constant is already float32
    "DIV": _div,
    "FLOOR_DIV": _floor_div,
    "GELU": lambda layer, x: layer.result(functions.Gelu(bool(layer.get("Approximate"))), x),
    "L2_NORMALIZATION": _l2_normalization,
    "LEAKY_RELU": lambda layer, x: layer.result(functions.LeakyRelu(layer.get("Alpha")), x),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response_normalization,
    "LOG_SOFTMAX": lambda layer, x: layer.stored(layer.add(LogSoftmax(x.rank - 1), layer.real(x))),
    "ONE_HOT": _one_hot,
    "QUANTIZE": _quantize,
    "SOFTMAX": lambda layer, x: layer.result(Softmax(x.rank - 1, layer.get("Beta")), x),
    "SQUARE": lambda layer, x: layer.result(Mul(), x, x),
    "SQUARED_DIFFERENCE": _squared_difference,
}
