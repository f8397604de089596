"""The least and the greatest value that a graph lets a tensor hold, which bound a size that is read from it."""

import math
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from opkiln.codegen.graph import Node, Tensor
from opkiln.codegen.importers.shape_tensors import is_size
from opkiln.codegen.ops.arithmetic import Add, Cast, Clamp, Clip, Mul, Sub
from opkiln.codegen.ops.checks import Check
from opkiln.codegen.ops.functions import Abs, Ceil, Exp, Floor, Neg, Round, Sigmoid
from opkiln.codegen.ops.logic import Div, Maximum, Minimum, Where
from opkiln.codegen.ops.movement import Pad
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.positions import TakeAlong
from opkiln.codegen.ops.scans import TruePositions
from opkiln.codegen.ops.selection import Search
from opkiln.schedules.sizes import least, most

Range = tuple[float, float]

_ANY = (-math.inf, math.inf)
_DEEPEST = 24  # nodes between a size and what bounds it
_ROUNDING = 1e-5  # room for the errors of float arithmetic


def value_range(producers: Mapping[Tensor, Node], x: Tensor) -> Range:
    """It takes no account of NaN or of wide integers that wrap around, so a call must still check the value."""

    @cache
    def of(x: Tensor, depth: int) -> Range:
        if x.data is not None:
            return (float(x.data.min()), float(x.data.max())) if x.size else (0, 0)
        if x.sizes is not None and all(map(is_size, x.sizes.flat)):
            return min(map(least, x.sizes.flat)), max(map(most, x.sizes.flat))
        held, node = x.dtype.limits if x.dtype.bits < 32 else _ANY, producers.get(x)
        if node is None or depth > _DEEPEST or any(each.quant for each in (x, *node.inputs)):
            return held
        low, high = _of_node(node, lambda index: of(node.inputs[index], depth + 1))
        return (low, high) if held[0] <= low <= high <= held[1] else held

    return of(x, 0)


def _of_node(node: Node, operand: Callable[[int], Range]) -> Range:
    op, x = node.op, node.inputs[0]
    match op:
        case Pad():
            return _spanning(*operand(0), op.value)
        case Where():
            return _spanning(*operand(1), *operand(2))
        case Check() | TakeAlong() | Reduce("max" | "min"):
            return operand(0)
        case _ if op.moves:
            return _spanning(*(end for index in range(len(op.data_operands(node))) for end in operand(index)))
        case Search():
            return 0, most(x.shape[op.axis]) - 1
        case TruePositions():
            return 0, max(most(x.shape[1]) - 1, 0)
        case Cast() if op.dtype != "bool":
            return _each(np.trunc if node.output.dtype.is_integer else float, operand(0))
        case Ceil() | Floor() | Round():
            return _each(op.function, operand(0))
        case Clamp():
            return _each(lambda end: min(max(end, op.low), op.high), operand(0))
        case Clip():
            return _each(min, _each(max, operand(0), operand(1)), operand(2))
        case Maximum() | Minimum():
            return _each(op.function, operand(0), operand(1))
        case Abs():
            return 0, max(map(abs, operand(0)))
        case Neg():
            return -operand(0)[1], -operand(0)[0]
        case Exp() | Sigmoid():
            return 0, 1 if isinstance(op, Sigmoid) else math.inf
    low, high = _of_arithmetic(node, operand)
    if node.output.dtype.is_float:
        return low - abs(low) * _ROUNDING, high + abs(high) * _ROUNDING
    return _each(np.trunc, (low, high))


def _of_arithmetic(node: Node, operand: Callable[[int], Range]) -> Range:
    match node.op:
        case Add():
            return _each(np.add, operand(0), operand(1))
        case Sub():
            return _each(np.subtract, operand(0), operand(1)[::-1])
        case Mul():
            return _product(operand(0), operand(1))
        case Div() if operand(1)[0] > 0:
            return _spanning(*(a / b for a in operand(0) for b in operand(1) if math.isfinite(b)), 0)
        case Reduce("sum", axes):
            count = math.prod(node.inputs[0].shape[axis] for axis in axes)
            return _product(operand(0), (least(count), most(count)))
    return _ANY


def _spanning(*values: float) -> Range:
    return min(values), max(values)


def _each(increasing: Callable[..., float], *operands: Range) -> Range:
    with np.errstate(invalid="ignore"):
        low, high = (float(increasing(*ends)) for ends in zip(*operands, strict=True))
    return low, high


def _product(first: Range, second: Range) -> Range:
    return _spanning(*(a * b if a and b else 0 for a in first for b in second))
