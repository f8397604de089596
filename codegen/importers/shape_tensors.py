"""Shape arithmetic: what is known of a small tensor's elements, where that is less than their numbers.

Each element is a number, an open size, a `Tabulated` function of one size, or a `Computed` value.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from opkiln.codegen.graph import Node, Tensor, evaluate_node
from opkiln.codegen.ops.arithmetic import Add, Cast, Clamp, Mul, Sub
from opkiln.codegen.ops.base import Elementwise, Op
from opkiln.codegen.ops.checks import CheckDivisor
from opkiln.codegen.ops.functions import Abs, Neg
from opkiln.codegen.ops.logic import And, Compare, Div, Maximum, Minimum, Mod, Not, Or, Where
from opkiln.codegen.ops.pooling import Reduce
from opkiln.schedules.sizes import (
    MAX_ELEMENTS,
    NeedsFixedSize,
    Size,
    exact_quotient,
    is_open,
    is_positive,
    least,
    maximum,
    minimum,
    most,
    open_sizes,
)

MOST_SIZES = 64  # elements of a tensor that may decide a shape
_LONGEST_TABLE = 2**22
_LARGEST_DENOMINATOR = 4096


@dataclass(frozen=True)
class Computed:
    """An element, by its place in row-major order, of the tensor that first holds it at run time."""

    tensor: Tensor
    index: int


@dataclass(frozen=True, eq=False)
class Tabulated:
    """A value for each value of a size, from its least on. Floats are followed so, since their rounding counts."""

    size: Size
    values: np.ndarray

    def as_size(self) -> Size | None:
        """If the values are a line's, rounded down."""
        if not (np.abs(self.values.astype(np.float64)) <= MAX_ELEMENTS).all():
            return None
        values, steps = self.values.astype(np.int64), np.arange(len(self.values))
        if (values != self.values).any():
            return None
        last = max(len(values) - 1, 1)
        rise, probes = int(values[-1] - values[0]), steps[:: last // 61 + 1]
        for denominator in range(1, min(last, _LARGEST_DENOMINATOR) + 1):
            for numerator in range((near := rise * denominator // last) - 1, near + 3):
                if np.ptp(values[probes] * denominator - probes * numerator) >= denominator:
                    continue
                if np.ptp(offsets := values * denominator - steps * numerator) < denominator:
                    return ((self.size - least(self.size)) * numerator + int(offsets.max())) // denominator
        return None


def tabulated(size: Size, function: Callable[[np.ndarray], np.ndarray], purpose: str) -> Size:
    """A function of a size, as a size."""
    if most(size) - least(size) < _LONGEST_TABLE:
        result = Tabulated(size, function(np.arange(least(size), most(size) + 1))).as_size()
        if result is not None:
            return result
    raise NeedsFixedSize.of(size, purpose)


def is_size(element: object) -> bool:
    return isinstance(element, int) or is_open(element)


def elements_of(x: Tensor) -> np.ndarray:
    """An array of objects, for a tensor of a fixed shape."""
    if x.data is not None:
        return x.data.astype(object)
    if x.sizes is not None:
        return x.sizes
    return np.array([Computed(x, index) for index in range(x.size)], object).reshape(x.shape)


def followed(node: Node) -> np.ndarray | None:
    """The elements of a node's output, with None for those that it computes itself, if any are known."""
    op, y = node.op, node.output
    if any(is_open(*x.shape) or x.size > MOST_SIZES or x.quant for x in (*node.inputs, y)) or open_sizes(op):
        return None
    if op.moves and (y.dtype in ("int32", "int64") or any(x.sizes is not None for x in node.inputs)):
        moved = op.data_operands(node)
        others = [x.data for x in node.inputs[len(moved) :]]
        if any(data is None for data in others):
            return None
        return np.asarray(op.reference(node, *map(elements_of, moved), *others), object).reshape(y.shape)
    if all(x.sizes is None for x in node.inputs):
        return None
    if isinstance(op, CheckDivisor):
        sizes = elements_of(node.inputs[0])
        return sizes if all(is_size(size) and least(size) > 0 for size in sizes.flat) else None
    if isinstance(op, Elementwise):
        return np.asarray(
            np.frompyfunc(partial(_element, node), len(node.inputs), 1)(*map(elements_of, node.inputs)), object
        )
    if isinstance(op, Reduce) and y.size == 1 and all(map(is_size, sizes := elements_of(node.inputs[0]).ravel())):
        return np.full(y.shape, _held(reduce(_COMBINERS[op.combiner], sizes), y), object)
    return None


def _element(node: Node, *operands: Any) -> Any:
    y = node.output
    if isinstance(node.op, Where) and isinstance(operands[0], int):
        return operands[1] if operands[0] else operands[2]
    if isinstance(node.op, Cast) and isinstance(operands[0], Computed):
        return operands[0] if (node.inputs[0].dtype, y.dtype) == ("int32", "int64") else None
    if any(isinstance(each, Computed) for each in operands):
        return None
    if is_open(*operands) and not y.dtype.is_float and all(map(is_size, operands)):
        try:
            if (size := _whole(node.op, *operands)) is not None:
                return _held(size, y)
        except NeedsFixedSize:
            return None
    return _tabulated(node, operands)


def _held(size: Size, y: Tensor) -> Size | None:
    """Unless it might wrap around, in its own type or in the int32 in which kernels get it."""
    low, high = (0, 1) if y.dtype.kind == "bool" else y.dtype.limits
    if is_open(size):
        low, high = max(low, -MAX_ELEMENTS), min(high, MAX_ELEMENTS)
    return size if low <= least(size) and most(size) <= high else None


def _truncated(a: Size, b: Size) -> Size | None:
    if least(b) <= 0:
        return None
    return exact_quotient(a, b) if is_open(b) else maximum(a, 0) // b - maximum(-a, 0) // b


_COMBINERS: dict[str, Callable[[Size, Size], Size]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
}
_RELATIONS: dict[str, Callable[[Size], Size]] = {  # of the difference
    "gt": is_positive,
    "ge": lambda size: is_positive(size + 1),
    "lt": lambda size: is_positive(-size),
    "le": lambda size: is_positive(1 - size),
    "ne": lambda size: is_positive(abs(size)),
    "eq": lambda size: 1 - is_positive(abs(size)),
}
_RULES: dict[type[Op], Callable[..., Size | None]] = {
    Abs: abs,
    Add: operator.add,
    And: minimum,
    Div: _truncated,
    Maximum: maximum,
    Minimum: minimum,
    Mul: operator.mul,
    Neg: operator.neg,
    Not: lambda holds: 1 - holds,
    Or: maximum,
    Sub: operator.sub,
    Where: lambda holds, a, b: b + holds * (a - b),
}


def _whole(op: Op, *sizes: Size) -> Size | None:
    """Of whole numbers, with 0 and 1 for false and true."""
    first, last = sizes[0], sizes[-1]
    match op:
        case Cast():
            return _RELATIONS["ne"](first) if op.dtype == "bool" else first
        case Compare():
            return _RELATIONS[op.relation](first - last)
        case Clamp():
            low, high = (int(np.clip(bound, -(2**62), 2**62)) for bound in (op.low, op.high))
            return minimum(maximum(first, low), high)
        case Mod():
            return first % last if least(last) > 0 and (least(first) >= 0 or not op.truncated) else None
    return _RULES[type(op)](*sizes) if type(op) in _RULES else None


def _tabulated(node: Node, operands: Sequence[Any]) -> Any:
    """By the operator's own reference, if its operands are numbers or follow from a single size."""
    sizes = {
        each.size if isinstance(each, Tabulated) else each for each in operands if not isinstance(each, int | float)
    }
    size, *others = sizes or {0}
    if others or most(size) - least(size) >= _LONGEST_TABLE:
        return None
    every = np.arange(least(size), most(size) + 1)
    tables = [each.values if isinstance(each, Tabulated) else every if is_open(each) else each for each in operands]
    values = [np.broadcast_to(np.asarray(t, x.dtype), every.shape) for t, x in zip(tables, node.inputs, strict=True)]
    result = Tabulated(size, evaluate_node(replace(node, output=replace(node.output, shape=every.shape)), values))
    if (result.values == result.values[0]).all():
        return result.values[0].item()
    fitted = None if node.output.dtype.is_float else result.as_size()
    return result if fitted is None else fitted
