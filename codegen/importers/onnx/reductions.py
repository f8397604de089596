"""ONNX's reductions and normalisations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.common import checked_axis
from opkiln.codegen.importers.onnx.call import Call, Translator, checked_axes
from opkiln.codegen.importers.onnx.shapes import flatten
from opkiln.codegen.ops.arithmetic import Add, Clamp, Mul, Sub
from opkiln.codegen.ops.base import Op
from opkiln.codegen.ops.functions import Abs, Exp, Log, Rsqrt, Sqrt
from opkiln.codegen.ops.logic import Compare, Div, Where
from opkiln.codegen.ops.movement import Pad
from opkiln.codegen.ops.normalization import LogSoftmax, Normalize, Softmax
from opkiln.codegen.ops.pooling import Mean, Reduce
from opkiln.codegen.ops.selection import ArgExtreme, is_at
from opkiln.schedules.problems import Combiner

Axes = tuple[int, ...]
Reducer = Callable[[Call, Tensor, Axes], Tensor]  # the reduced axes stay, with extent 1


def _combine(combiner: Combiner, call: Call, x: Tensor, axes: Axes) -> Tensor:
    if not axes:
        return x
    if x.dtype == "bool":
        truth = call.add(Reduce(combiner, axes), call.cast(x, "uint8"))
        return call.add(Compare("eq"), truth, 1) if combiner == "max" else call.cast(truth, "bool")
    return call.cast(call.add(Reduce(combiner, axes), x), x.dtype)


_sum = partial(_combine, "sum")


def _mean(call: Call, x: Tensor, axes: Axes) -> Tensor:
    if x.dtype == "float32" and axes:
        return call.add(Mean(axes), x)
    wide = x if x.dtype.endswith("64") or x.dtype == "float32" else call.cast(x, "int64")  # the sum may not fit
    return call.cast(call.add(Div(), _sum(call, wide, axes), math.prod(x.shape[axis] for axis in axes)), x.dtype)


def _sum_of_squares(call: Call, x: Tensor, axes: Axes) -> Tensor:
    return _sum(call, call.add(Mul(), x, x), axes)


def _l1(call: Call, x: Tensor, axes: Axes) -> Tensor:
    return _sum(call, call.add(Abs(), x), axes)


def _l2(call: Call, x: Tensor, axes: Axes) -> Tensor:
    return call.add(Sqrt(), _sum_of_squares(call, x, axes))


def _log_sum_exp(call: Call, x: Tensor, axes: Axes) -> Tensor:
    limit = float(np.finfo(x.dtype).max)
    largest = call.add(Clamp(-limit, limit), _combine("max", call, x, axes))
    return call.add(Add(), call.add(Log(), _sum(call, call.add(Exp(), call.add(Sub(), x, largest)), axes)), largest)


def _in_floats(reducer: Reducer) -> Reducer:
    return lambda call, x, axes: call.cast(
        reducer(call, call.cast(x, "float64") if "int" in x.dtype else x, axes), x.dtype
    )


def _reduction(reducer: Reducer, call: Call) -> Tensor:
    stated, x, none_by_default = call.parameter("axes", 1), call.input(), call.get("noop_with_empty_axes")
    axes = tuple(sorted(checked_axes(stated or ([] if none_by_default else range(x.rank)), x.rank)))
    return call.without_axes(reducer(call, x, axes), [] if call.get("keepdims", 1) else axes)


reduce_mean = partial(_reduction, _mean)


def _global(reducer: Reducer, call: Call) -> Tensor:
    return reducer(call, call.input(), tuple(range(2, call.input().rank)))


def _arg_extreme(combiner: Literal["max", "min"], call: Call) -> Tensor:
    x = call.input()
    index = call.add(ArgExtreme(combiner, call.axis(x), bool(call.get("select_last_index"))), x)
    return call.without_axes(index, [] if call.get("keepdims") else [call.axis(x)])


def _cumulative(op: Op, neutral: int, call: Call) -> Tensor:
    """Each round combines an element with the one twice as far back as in the round before."""
    (stated,), x = call.required("axis", 1), call.input()
    axis = checked_axis(stated, x.rank)
    extent, reverse = x.shape[axis], call.get("reverse")

    def shifted(values: Tensor, distance: int) -> Tensor:
        pads = [(0, 0)] * x.rank
        pads[axis] = (0, distance) if reverse else (distance, 0)
        kept = call.slice(values, axis, distance if reverse else 0, extent - distance)
        return call.add(Pad(tuple(pads), neutral), kept)

    for level in range(max(extent - 1, 0).bit_length()):
        x = call.add(op, x, shifted(x, 2**level))
    return shifted(x, 1) if call.get("exclusive") and extent else x


def _over_axis(compute: Callable[[Call, Tensor, int], Tensor], call: Call) -> Tensor:
    """Before opset 13, everything from the axis on counts as one row."""
    x = call.input()
    axis = call.axis(x, -1)
    if call.opset >= 13 or axis == x.rank - 1:
        return compute(call, x, axis)
    return call.reshape(compute(call, flatten(call), 1), x.shape)


softmax = partial(_over_axis, lambda call, x, axis: call.add(Softmax(axis), x))


def _hardmax(call: Call, x: Tensor, axis: int) -> Tensor:
    index = call.add(ArgExtreme("max", axis), x)
    return call.cast(is_at(call.graph, index, axis, x.shape[axis]), x.dtype)


def _affine(call: Call, x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    scaled = call.add(Mul(), x, scale)
    return scaled if bias is None else call.add(Add(), scaled, bias)


def _moments(call: Call, x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """The mean and the variance."""
    mean = _mean(call, x, axes)
    deviation = call.add(Sub(), x, mean)
    return mean, _mean(call, call.add(Mul(), deviation, deviation), axes)


def _batch_normalization(call: Call) -> list[Tensor]:
    """In training, which opsets 7 to 13 show only by more outputs, it takes the statistics of the batch itself."""
    (x, *statistics), momentum, spatial = call.inputs, call.get("momentum"), call.get("spatial", 1)
    scale, bias, mean, variance = (call.along(call.cast(t, x.dtype), 1, x.rank) for t in statistics)

    def factor(variance: Tensor) -> Tensor:
        return call.add(Mul(), scale, call.add(Rsqrt(), call.add(Add(), variance, call.get("epsilon"))))

    def running(old: Tensor, new: Tensor) -> Tensor:
        new = call.reshape(call.cast(new, old.dtype), old.shape)
        return call.add(Add(), call.add(Mul(), old, momentum), call.add(Mul(), new, 1 - momentum))

    if not call.get("training_mode", not call.get("is_test", not call.has_extra_outputs)):
        fixed = factor(variance)
        return [_affine(call, x, fixed, call.add(Sub(), bias, call.add(Mul(), mean, fixed)))]
    mean, variance = _moments(call, x, (0, *range(2, x.rank if spatial else 0)))
    y = _affine(call, call.add(Sub(), x, mean), factor(variance), bias)
    return [y, running(statistics[2], mean), running(statistics[3], variance)]


def _instance_normalization(call: Call) -> Tensor:
    x, scale, bias = call.inputs
    normal = call.add(Normalize(tuple(range(2, x.rank)), call.get("epsilon")), x)
    return _affine(call, normal, call.along(scale, 1, x.rank), call.along(bias, 1, x.rank))


def _group_normalization(call: Call) -> Tensor:
    call.precision("stash_type")
    x, scale, bias = call.inputs
    normal = call.add(Normalize((2,), call.get("epsilon")), call.reshape(x, (x.shape[0], call.get("num_groups"), -1)))
    # Opset 18 has a scale for each group, and opset 21 one for each channel.
    normal = call.reshape(normal, x.shape if scale.size == x.shape[1] else normal.shape)
    return call.reshape(_affine(call, normal, *(call.along(t, 1, normal.rank) for t in (scale, bias))), x.shape)


def _layer_normalization(call: Call) -> list[Tensor]:
    call.precision("stash_type")
    x, epsilon = call.input(), call.get("epsilon", 1e-5)
    axes = tuple(range(call.axis(x, -1), x.rank))
    y = _affine(call, call.add(Normalize(axes, epsilon), x), call.input(1), call.optional(2))
    mean, variance = _moments(call, x, axes)
    return [y, mean, call.add(Rsqrt(), call.add(Add(), variance, epsilon))]


def _lp_normalization(call: Call) -> Tensor:
    norm, x = _l1 if call.choice("p", (1, 2)) == 1 else _l2, call.input()
    length = norm(call, x, (call.axis(x),))
    return call.add(Div(), x, call.add(Where(), call.add(Compare("eq"), length, 0), 1, length))


_REDUCERS: dict[str, Reducer] = {
    "L1": _l1,
    "L2": _in_floats(_l2),
    "LogSum": _in_floats(lambda call, x, axes: call.add(Log(), _sum(call, x, axes))),
    "LogSumExp": _in_floats(_log_sum_exp),
    "Max": partial(_combine, "max"),
    "Mean": _mean,
    "Min": partial(_combine, "min"),
    "Prod": partial(_combine, "prod"),
    "Sum": _sum,
    "SumSquare": _sum_of_squares,
}

TRANSLATORS: dict[str, Translator] = {
    **{f"Reduce{name}": partial(_reduction, reducer) for name, reducer in _REDUCERS.items()},
    "ArgMax": partial(_arg_extreme, "max"),
    "ArgMin": partial(_arg_extreme, "min"),
    "BatchNormalization": _batch_normalization,
    "CumProd": partial(_cumulative, Mul(), 1),
    "CumSum": partial(_cumulative, Add(), 0),
    "GlobalAveragePool": partial(_global, _mean),
    "GlobalMaxPool": partial(_global, _REDUCERS["Max"]),
    "GroupNormalization": _group_normalization,
    "Hardmax": partial(_over_axis, _hardmax),
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": _layer_normalization,
    "LogSoftmax": partial(_over_axis, lambda call, x, axis: call.add(LogSoftmax(axis), x)),
    "LpNormalization": _lp_normalization,
    "Softmax": softmax,
}
