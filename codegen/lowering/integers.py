"""Rewrites between the primitives of quantized operators. None changes a bit of any result.

Together they leave each activation in the width that its reader wants, and never narrow one only to widen it again.
"""

import math
from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor, constant
from opkiln.codegen.lowering.forms import Depthwise, Rounded, RoundScaledWide, RoundShrunk, Stored
from opkiln.codegen.ops.arithmetic import Add, Additive, Cast, Clip, Mul
from opkiln.codegen.ops.base import Elementwise
from opkiln.codegen.ops.logic import PRelu
from opkiln.codegen.ops.movement import Pad, Reshape
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.quantized import (
    Center,
    Lookup,
    RoundQuotient,
    RoundScaled,
    Uncenter,
)
from opkiln.codegen.ops.run_time_sizes import size_beside


def _single_value(tensor: Tensor) -> int | None:
    return int(tensor.data.item()) if tensor.data is not None and tensor.rank == 0 else None


def _uncentered(graph: Rewrite, tensor: Tensor) -> tuple[Tensor, int] | None:
    """The centered tensor and the one zero point from which bytes are made."""
    node = graph.producer(tensor, Uncenter)
    zero_point = _single_value(node.inputs[1]) if node else None
    return (node.inputs[0], zero_point) if node and zero_point is not None else None


def compose_tables(graph: Rewrite, node: Node) -> Tensor | None:
    """A table after a table, or a clamp after one, is one table."""
    first = graph.producer(node.inputs[0], Lookup) if isinstance(node.op, Lookup | Clip) else None
    if not first or graph.is_shared(first.output):
        return None
    tables = [first.inputs[1], *node.inputs[1:]]
    if any(t.data is None for t in tables) or (isinstance(node.op, Clip) and any(t.rank for t in tables[1:])):
        return None
    table = constant(node.op.reference(node, *(t.data for t in tables)), node.output.dtype)
    return graph.add(Lookup(), first.inputs[0], table, like=node.output)


def narrow_bounds(graph: Rewrite, node: Node) -> Tensor | None:
    """A clamp of a rounded value only narrows the bounds within which it is rounded."""
    source = _uncentered(graph, node.inputs[0]) if isinstance(node.op, Clip) else None
    rounding = source and graph.producer(source[0], RoundScaled | RoundQuotient)
    if not (source and rounding) or graph.is_shared(node.inputs[0]):
        return None
    low, high = (_single_value(bound) for bound in node.inputs[1:])
    value, factor, *old = rounding.inputs
    if low is None or high is None:
        return None
    bounds = (np.minimum(np.maximum(np.asarray(t.data), low - source[1]), high - source[1]) for t in old)
    rounded = graph.add(rounding.op, value, factor, *(constant(bound, "float32") for bound in bounds))
    return graph.add(Uncenter(node.output.dtype), rounded, constant(source[1], "int16"), like=node.output)


def stay_centered(graph: Rewrite, node: Node) -> Tensor | None:
    """Move, pad and take extremes of centered values, where the kernel after wants those anyway."""
    op = node.op
    if not op.selects or op.has_empty_windows or isinstance(op, Stored):
        return None
    moved = op.data_operands(node)
    source = next(filter(None, (_uncentered(graph, tensor) for tensor in moved)), None)
    if source is None:
        return None
    zero_point = constant(source[1], "int16")
    centers = [_centered(graph, tensor, zero_point) or graph.add(Center(), tensor, zero_point) for tensor in moved]
    op = replace(op, value=op.value - source[1]) if isinstance(op, Pad) else op
    result = graph.add(op, *centers, *node.inputs[len(moved) :])
    return graph.add(Uncenter(node.output.dtype), result, zero_point, like=node.output)


def _centered(graph: Rewrite, q: Tensor, zero_point: Tensor) -> Tensor | None:
    source = _uncentered(graph, q)
    return source[0] if source and source[1] == _single_value(zero_point) else None


def cancel_centering(graph: Rewrite, node: Node) -> Tensor | None:
    return _centered(graph, *node.inputs) if isinstance(node.op, Center) else None


def narrow_before_reshaping(graph: Rewrite, node: Node) -> Tensor | None:
    """Where no kernel wanted the centered values after all, the one that makes them can store the bytes."""
    reshape = graph.producer(node.inputs[0], Reshape) if isinstance(node.op, Uncenter) else None
    if not reshape or node.inputs[1].rank or graph.is_shared(reshape.output):
        return None
    return graph.add(reshape.op, graph.add(node.op, reshape.inputs[0], node.inputs[1]), like=node.output)


def store_once(graph: Graph) -> Graph:
    """Where bytes must be stored anyway, elementwise readers center those, and the int16 is never stored."""
    readers, result = graph.consumers(), Graph(graph.inputs, graph.outputs)
    bytes_of: dict[Tensor, Node] = {}
    for node in graph.nodes:
        if bytes_of.get(node.inputs[0]) is node:
            continue
        result.layer = node.name
        stored = {t: bytes_of[t] for t in node.inputs if t in bytes_of}
        again = {t: result.add(Center(), each.output, each.inputs[1]) for t, each in stored.items()}
        result.nodes.append(replace(node, inputs=tuple(again.get(t, t) for t in node.inputs)))
        all_readers = readers[node.output]
        narrowing = next((reader for reader in all_readers if isinstance(reader.op, Uncenter)), None)
        if narrowing and all(isinstance(reader.op, Elementwise) for reader in all_readers):
            bytes_of[node.output] = narrowing
            result.nodes.append(narrowing)
    return result


def sum_bytes_directly(graph: Rewrite, node: Node) -> Tensor | None:
    """Take the zero point off the sum, once, instead of off each element."""
    summed = isinstance(node.op, Reduce) and node.op.combiner == "sum"
    center = graph.producer(node.inputs[0], Center) if summed else None
    if not center or (zero_point := _single_value(center.inputs[1])) is None:
        return None
    total = graph.add(node.op, graph.add(Stored(), center.inputs[0]))
    return graph.add(Add(), total, size_beside(graph, total, -zero_point * (center.output.size // total.size), "int32"))


def merge_offsets(graph: Rewrite, node: Node) -> Tensor | None:
    """Integer constants that are added one after the other."""
    first = graph.producer(node.inputs[0], Add) if node.op == Add() and node.output.dtype == "int32" else None
    if not first or graph.is_shared(first.output) or first.inputs[1].data is None or node.inputs[1].data is None:
        return None
    return graph.add(Add(), first.inputs[0], constant(first.inputs[1].data + node.inputs[1].data), like=node.output)


def keep_sums_in_float(graph: Rewrite, node: Node) -> Tensor | None:
    """An exact float sum plus an exact float bias rounds just as the integer sum does when it is converted."""
    if not isinstance(node.op, RoundScaled):
        return None
    total, *scaling = node.inputs
    biased = graph.producer(total, Add)
    cast = graph.producer(biased.inputs[0] if biased else total, Cast)
    if not (cast and cast.output.dtype == "int32" and graph.producer(cast.inputs[0], Depthwise)):
        return None
    total = cast.inputs[0]
    if biased:
        bias = biased.inputs[1].data
        if bias is None or np.abs(bias.astype(np.int64)).max() > 2**24:
            return None
        total = graph.add(Add(), total, constant(bias, "float32"))
    return graph.add(RoundScaled(), total, *scaling)


def stay_wide(graph: Rewrite, node: Node, floats: bool) -> Tensor | None:
    """Leave a rounded value 32 bits wide for a lone reader that would widen it. Not every machine rounds to floats."""
    if not isinstance(node.op, Cast | Depthwise | RoundScaled):
        return None
    dtype = "float32" if isinstance(node.op, RoundScaled) else node.output.dtype
    wanted = floats if dtype == "float32" else dtype == "int32" and isinstance(node.op, Cast)
    rounding = graph.producer(node.inputs[0], RoundScaled | Rounded)
    if not (wanted and rounding) or graph.is_shared(rounding.output):
        return None
    graph.layer = rounding.name
    rounded = graph.add((Rounded if isinstance(rounding.op, Rounded) else RoundScaledWide)(dtype), *rounding.inputs)
    graph.layer = node.name
    return rounded if isinstance(node.op, Cast) else graph.add(node.op, rounded, *node.inputs[1:])


def reach(graph: Rewrite, x: Tensor) -> float:
    """A bound on the size of an accumulator's values."""
    if x.data is not None:
        return float(np.abs(x.data.astype(np.float64)).max(initial=0))
    if x.dtype.is_integer:
        return x.dtype.limits[1] + 1.0
    if graph.producer(x, Depthwise):
        return 2.0**24
    if graph.producer(x, Rounded | RoundScaledWide):
        return 2.0**15
    if node := graph.producer(x, Additive | Cast | Mul | PRelu):
        bounds = [reach(graph, operand) for operand in node.inputs]
        return sum(bounds) if isinstance(node.op, Additive) else math.prod(bounds)
    return math.inf


def clamp_when_narrow(graph: Rewrite, node: Node) -> Tensor | None:
    if not isinstance(node.op, RoundScaled):
        return None
    value, factor, *bounds = node.inputs
    largest = math.inf if factor.data is None else reach(graph, factor)
    if not (largest < 1 and largest * reach(graph, value) <= 2**31 - 128):  # the last float32 that int32 holds
        return None
    rounded = graph.add(RoundShrunk(), value, factor)
    return graph.add(Clip(), rounded, *(constant(bound.data, "int16") for bound in bounds))
