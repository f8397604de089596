"""ONNX's reductions and normalisations."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.layer import Axes, Translator, checked_axis
from opkiln.codegen.importers.onnx.layer import OnnxLayer, checked_axes
from opkiln.codegen.importers.onnx.ngrams import term_frequencies
from opkiln.codegen.importers.onnx.shapes import flatten
from opkiln.codegen.ops.arithmetic import Add, Clamp, Mul, Sub
from opkiln.codegen.ops.base import Op
from opkiln.codegen.ops.functions import Abs, Exp, Log, Log1p, Neg, Rsqrt, Sqrt
from opkiln.codegen.ops.logic import Compare, Div, Maximum, Where
from opkiln.codegen.ops.movement import Pad
from opkiln.codegen.ops.normalization import LogSoftmax, Normalize, Softmax
from opkiln.codegen.ops.selection import ArgExtreme, is_at
from opkiln.schedules.problems import Combiner
from opkiln.schedules.sizes import minimum, most

Reducer = Callable[[OnnxLayer, Tensor, Axes], Tensor]  # the reduced axes stay, with extent 1


def _combine(combiner: Combiner, layer: OnnxLayer, x: Tensor, axes: Axes) -> Tensor:
    return layer.cast(layer.combine(x, axes, combiner), x.dtype)


_sum = partial(_combine, "sum")


def _sum_of_squares(layer: OnnxLayer, x: Tensor, axes: Axes) -> Tensor:
    return _sum(layer, layer.add(Mul(), x, x), axes)


def _l1(layer: OnnxLayer, x: Tensor, axes: Axes) -> Tensor:
    return _sum(layer, layer.add(Abs(), x), axes)


def _l2(layer: OnnxLayer, x: Tensor, axes: Axes) -> Tensor:
    return layer.add(Sqrt(), _sum_of_squares(layer, x, axes))


def _log_sum(layer: OnnxLayer, x: Tensor, axes: Axes) -> Tensor:
    return layer.add(Log(), _sum(layer, x, axes))


def _log_sum_exp(layer: OnnxLayer, x: Tensor, axes: Axes) -> Tensor:
    limit = float(np.finfo(x.dtype).max)
    largest = layer.add(Clamp(-limit, limit), _combine("max", layer, x, axes))
    return layer.add(Add(), _log_sum(layer, layer.add(Exp(), layer.add(Sub(), x, largest)), axes), largest)


def _in_floats(reducer: Reducer, layer: OnnxLayer, x: Tensor, axes: Axes) -> Tensor:
    return layer.cast(reducer(layer, layer.cast(x, "float64") if x.dtype.is_integer else x, axes), x.dtype)


def _reduction(reducer: Reducer, layer: OnnxLayer) -> Tensor:
    stated, x, none_by_default = layer.parameter("axes", 1), layer.input(), layer.get("noop_with_empty_axes")
    axes = tuple(sorted(checked_axes(stated or ([] if none_by_default else range(x.rank)), x.rank)))
    return layer.without_axes(reducer(layer, x, axes), [] if layer.get("keepdims", 1) else axes)


def _global(reducer: Reducer, layer: OnnxLayer) -> Tensor:
    return reducer(layer, layer.input(), tuple(range(2, layer.input().rank)))


def _arg_extreme(combiner: Literal["max", "min"], layer: OnnxLayer) -> Tensor:
    x = layer.input()
    index = layer.add(ArgExtreme(combiner, layer.axis(x), bool(layer.get("select_last_index"))), x)
    return layer.without_axes(index, [] if layer.get("keepdims") else [layer.axis(x)])


def _log_add_exp(layer: OnnxLayer, a: Tensor, b: Tensor) -> Tensor:
    below = layer.add(Neg(), layer.add(Abs(), layer.add(Sub(), a, b)))
    below = layer.add(Where(), layer.add(Compare("eq"), a, b), 0, below)  # of two infinities it would be NaN
    return layer.add(Add(), layer.add(Maximum(), a, b), layer.add(Log1p(), layer.add(Exp(), below)))


def _cumulative(op: Op | None, neutral: float, layer: OnnxLayer) -> Tensor:
    """Each round combines an element with the one twice as far back as in the round before. None adds exponentials."""
    (stated,), x = layer.required("axis", 1), layer.input()
    axis = checked_axis(stated, x.rank)
    extent, reverse = x.shape[axis], layer.get("reverse")

    def shifted(values: Tensor, distance: int) -> Tensor:
        pads, distance = [(0, 0)] * x.rank, minimum(distance, extent)
        pads[axis] = (0, distance) if reverse else (distance, 0)
        kept = layer.slice(values, axis, distance if reverse else 0, extent - distance)
        return layer.add(Pad(tuple(pads), neutral), kept)

    for level in range(max(most(extent) - 1, 0).bit_length()):
        x = layer.add(op, x, shifted(x, 2**level)) if op else _log_add_exp(layer, x, shifted(x, 2**level))
    return shifted(x, 1) if layer.get("exclusive") and extent else x


def _over_axis(compute: Callable[[OnnxLayer, Tensor, int], Tensor], layer: OnnxLayer) -> Tensor:
    """Before opset 13, everything from the axis on counts as one row."""
    x = layer.input()
    axis = layer.axis(x, -1)
    if layer.opset >= 13 or axis == x.rank - 1:
        return compute(layer, x, axis)
    return layer.reshape(compute(layer, flatten(layer), 1), x.shape)


def _hardmax(layer: OnnxLayer, x: Tensor, axis: int) -> Tensor:
    index = layer.add(ArgExtreme("max", axis), x)
    return layer.cast(is_at(layer.graph, index, axis, x.shape[axis]), x.dtype)


def _moments(layer: OnnxLayer, x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """The mean and the variance."""
    mean = layer.mean(x, axes)
    deviation = layer.add(Sub(), x, mean)
    return mean, layer.mean(layer.add(Mul(), deviation, deviation), axes)


def _batch_normalization(layer: OnnxLayer) -> list[Tensor]:
    """In training, which opsets 7 to 13 show only by more outputs, it takes the statistics of the batch itself."""
    (x, *statistics), momentum, spatial = layer.inputs, layer.get("momentum"), layer.get("spatial", 1)
    scale, bias, mean, variance = (layer.along(layer.cast(t, x.dtype), 1, x.rank) for t in statistics)

    def factor(variance: Tensor) -> Tensor:
        return layer.add(Mul(), scale, layer.add(Rsqrt(), layer.add(Add(), variance, layer.get("epsilon"))))

    def running(old: Tensor, new: Tensor) -> Tensor:
        new = layer.reshape(layer.cast(new, old.dtype), old.shape)
        return layer.affine(old, momentum, layer.add(Mul(), new, 1 - momentum))

    if not layer.get("training_mode", not layer.get("is_test", not layer.has_extra_outputs)):
        fixed = factor(variance)
        return [layer.affine(x, fixed, layer.add(Sub(), bias, layer.add(Mul(), mean, fixed)))]
    mean, variance = _moments(layer, x, (0, *range(2, x.rank if spatial else 0)))
    y = layer.affine(layer.add(Sub(), x, mean), factor(variance), bias)
    return [y, running(statistics[2], mean), running(statistics[3], variance)]


def _instance_normalization(layer: OnnxLayer) -> Tensor:
    x, scale, bias = layer.inputs
    normal = layer.add(Normalize(tuple(range(2, x.rank)), layer.get("epsilon")), x)
    return layer.affine(normal, layer.along(scale, 1, x.rank), layer.along(bias, 1, x.rank))


def _group_normalization(layer: OnnxLayer) -> Tensor:
    layer.precision("stash_type")
    x, scale, bias = layer.inputs
    groups = layer.reshape(x, (x.shape[0], layer.get("num_groups"), -1))
    normal = layer.add(Normalize((2,), layer.get("epsilon")), groups)
    # Opset 18 has a scale for each group, and opset 21 one for each channel.
    normal = layer.reshape(normal, x.shape if scale.size == x.shape[1] else normal.shape)
    return layer.reshape(layer.affine(normal, *(layer.along(t, 1, normal.rank) for t in (scale, bias))), x.shape)


def _layer_normalization(layer: OnnxLayer) -> list[Tensor]:
    layer.precision("stash_type")
    x, epsilon = layer.input(), layer.get("epsilon", 1e-5)
    axes = tuple(range(layer.axis(x, -1), x.rank))
    y = layer.affine(layer.add(Normalize(axes, epsilon), x), layer.input(1), layer.optional(2))
    mean, variance = _moments(layer, x, axes)
    return [y, mean, layer.add(Rsqrt(), layer.add(Add(), variance, epsilon))]


def _lp_normalization(layer: OnnxLayer) -> Tensor:
    norm, x = _l1 if layer.choice("p", (1, 2)) == 1 else _l2, layer.input()
    length = norm(layer, x, (layer.axis(x),))
    return layer.add(Div(), x, layer.add(Where(), layer.add(Compare("eq"), length, 0), 1, length))


_REDUCERS: dict[str, Reducer] = {
    "L1": _l1,
    "L2": partial(_in_floats, _l2),
    "LogSum": partial(_in_floats, _log_sum),
    "LogSumExp": partial(_in_floats, _log_sum_exp),
    "Max": partial(_combine, "max"),
    "Mean": OnnxLayer.mean,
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
    "GlobalAveragePool": partial(_global, OnnxLayer.mean),
    "GlobalMaxPool": partial(_global, _REDUCERS["Max"]),
    "GroupNormalization": _group_normalization,
    "Hardmax": partial(_over_axis, _hardmax),
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": _layer_normalization,
    "LogCumSumExp": partial(_cumulative, None, -np.inf),
    "LogSoftmax": partial(_over_axis, lambda layer, x, axis: layer.add(LogSoftmax(axis), x)),
    "LpNormalization": _lp_normalization,
    "Softmax": partial(_over_axis, lambda layer, x, axis: layer.add(Softmax(axis), x)),
    "TfIdfVectorizer": term_frequencies,
}
