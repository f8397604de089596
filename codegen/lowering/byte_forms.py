"""Rewrites for machines with scarce memory, where no quantized tensor or weight is stored wider than a byte.

Each activation is centered by the kernel that reads it. None of these changes a bit of any result.
"""

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from opkiln.codegen.graph import Node, Rewrite, Tensor, constant
from opkiln.codegen.lowering.forms import Depthwise, Stored
from opkiln.codegen.lowering.integers import reach
from opkiln.codegen.lowering.products import channel_for_each
from opkiln.codegen.ops.arithmetic import Add, Clip
from opkiln.codegen.ops.base import Elementwise, Op, Pointwise
from opkiln.codegen.ops.movement import Reshape
from opkiln.codegen.ops.pooling import Pool
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.codegen.ops.quantized import Center, RoundScaled, Uncenter, clamped, round_to_int
from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import Expr
from opkiln.schedules.sizes import is_open


class RoundToByte(Elementwise, key="RoundToByte(dtype)"):
    """(accumulator, multiplier) or (accumulator, multiplier, zero point), whose product is far inside int32."""

    dtype: str

    def reference(
        self, node: Node, value: np.ndarray, factor: np.ndarray, zero_point: np.ndarray | int = 0
    ) -> np.ndarray:
        return np.clip(np.rint(value.astype(np.float32) * factor) + zero_point, *DType(self.dtype).limits)

    def expression(self, value: Expr, factor: Expr, *zero_point: Expr) -> Expr:
        level = sum(zero_point, round_to_int(value.astype("float32") * factor))
        return clamped(level, *(tirx.const(limit, "int32") for limit in DType(self.dtype).limits)).astype(self.dtype)


def _number(tensor: Tensor) -> int | None:
    return int(tensor.data.item()) if tensor.data is not None and tensor.size == 1 else None


def _bytes_of(graph: Rewrite, centered: Tensor) -> tuple[Tensor, int] | None:
    """What a tensor was centered from, if that has one zero point."""
    center = graph.producer(centered, Center)
    zero_point = _number(center.inputs[1]) if center else None
    return (center.inputs[0], zero_point) if center and zero_point is not None else None


def end_early_operands(graph: Rewrite, node: Node) -> Tensor | None:
    """Only the kernel of an operator's latest operand takes it in. A view keeps the others from starting on it."""
    made = [x for x in node.inputs if x.quant and graph.producer(x)]
    if not isinstance(node.op, Pointwise) or len(set(made)) < 2:
        return None
    latest = next(each.output for each in reversed(graph.nodes) if each.output in made)
    ended = {x: graph.add(Reshape(x.shape), x, like=x) for x in dict.fromkeys(made) if x is not latest}
    return graph.add(node.op, *(ended.get(x, x) for x in node.inputs), like=node.output)


def _stored_by(graph: Rewrite, maker: Node, op: Op, zero_point: Tensor, like: Tensor | None = None) -> Tensor:
    """Other bytes than the maker's own, as a part of its layer."""
    reader, graph.layer = graph.layer, maker.name
    stored = graph.add(op, maker.inputs[0], zero_point, like=like)
    graph.layer = reader
    return stored


def _prefer_unsigned(graph: Rewrite, q: Tensor, zero_point: int) -> tuple[Tensor, int]:
    """After a ReLU, centered values are bytes themselves. The kernel that makes them can as well store those."""
    maker = graph.producer(q, Uncenter)
    if zero_point == -128 and maker and _number(maker.inputs[1]) == zero_point and not graph.is_shared(q):
        return _stored_by(graph, maker, Uncenter("uint8"), constant(0, "int16")), 0
    return graph.add(Stored(), q), zero_point


def _depthwise(graph: Rewrite, op: Conv, q: Tensor, zero_point: int, weights: np.ndarray) -> Tensor | None:
    outputs, height, width, _ = weights.shape
    lowest, highest = int(weights.max()) - 127, int(weights.min()) + 128
    if lowest > highest:
        return None
    shift = min(max(0, lowest), highest)
    x, zero_point = _prefer_unsigned(graph, q, zero_point)
    x = channel_for_each(graph, x, outputs)
    w = constant((weights - shift).reshape(outputs, height, width).transpose(1, 2, 0), "int8")
    return graph.add(Depthwise(op.sliding, "int32", zero_points=(zero_point, -shift)), x, w)


def read_bytes(graph: Rewrite, node: Node, dot_types: Sequence[DType]) -> Tensor | None:
    """Products and windows. The machine's products take activations of the `dot_types`."""
    op = node.op
    if not isinstance(op, Conv | MatMul | Pool) or not (source := _bytes_of(graph, node.inputs[0])):
        return None
    q, zero_point = source
    if isinstance(op, Pool):
        if op.combiner != "sum" or is_open(*q.shape[1:3]):
            return None
        counts = op.reference(node, np.ones((1, *q.shape[1:3], 1), np.int32))
        taken = -zero_point * (counts if counts.min() < counts.max() else counts.max())
        return graph.add(Add(), graph.add(op, graph.add(Stored(), q)), constant(taken, "int32"))
    if (weights := node.inputs[1].data) is None:
        return None
    if isinstance(op, Conv) and op.is_depthwise(node.inputs[1]):
        return _depthwise(graph, op, q, zero_point, weights)
    if DType.uint8 in dot_types and (unsigned := _prefer_unsigned(graph, q, zero_point))[1] != zero_point:
        return graph.add(op, graph.add(Center(), unsigned[0], constant(0, "int16")), node.inputs[1], like=node.output)
    return None


def convert_once(graph: Rewrite, node: Node) -> Tensor | None:
    """Bytes that are only converted to the other type of byte are made in that type."""
    source = _bytes_of(graph, node.inputs[0]) if isinstance(node.op, Uncenter) else None
    maker = graph.producer(source[0], Uncenter) if source else None
    if not (source and maker) or _number(maker.inputs[1]) != source[1] or graph.is_shared(source[0]):
        return None
    return _stored_by(graph, maker, node.op, node.inputs[1], node.output)


def round_to_bytes(graph: Rewrite, node: Node) -> Tensor | None:
    """Saturating to a byte is one instruction, where each bound of a float is four."""
    rounding = graph.producer(node.inputs[0], RoundScaled) if isinstance(node.op, Uncenter) else None
    if not rounding or graph.is_shared(rounding.output):
        return None
    value, factor, *_ = rounding.inputs
    if factor.data is None or reach(graph, value) * reach(graph, factor) > 2**30:
        return None
    zero_point, low, high = map(_number, (node.inputs[1], *rounding.inputs[2:]))
    if zero_point is None or low is None or high is None:
        return None
    dtype, bounds = node.output.dtype, (low + zero_point, high + zero_point)
    operands = (value, factor, *[constant(zero_point, "int32")] * bool(zero_point))
    if bounds == dtype.limits:
        return graph.add(RoundToByte(dtype), *operands, like=node.output)
    rounded = graph.add(RoundToByte(dtype), *operands)
    return graph.add(Clip(), rounded, *(constant(bound, dtype) for bound in bounds), like=node.output)
