"""Reads dequantize, float operator, quantize as the integer operator that ONNX means by it.

A float tensor has a *source* if it is exactly some dequantized integers, and a *target* if all that ever happens to it
is to be quantized in one way. An operator with both runs on integers, and its result is dequantized again: that gives
the next operator its source, and is dropped if nothing else reads it.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Graph, Node, Quant, Rewrite, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Cast, Clamp
from opkiln.codegen.ops.base import Op
from opkiln.codegen.ops.logic import Where
from opkiln.codegen.ops.movement import Concat, Pad
from opkiln.codegen.ops.pooling import Mean
from opkiln.codegen.ops.products import MatMul, Product
from opkiln.codegen.ops.quantized import Dequantize, Quantize, Scaled, at_scale_of, quantized_bound, requantized
from opkiln.codegen.ops.selection import ArgExtreme
from opkiln.schedules.dtypes import DType

_NEGLIGIBLE_STEPS = 1 / 32  # of the output, by which rounding may move a bias


def fold_quantization(graph: Graph, integers: Mapping[Tensor, Tensor]) -> Graph:
    """`integers` has the quantized form of float32 constants."""
    graph = graph.with_bodies(lambda body: fold_quantization(body, integers))
    if not any(x.quant for node in graph.nodes for x in (*node.inputs, node.output)):
        return graph
    graph = _with_quantized_inputs(graph)
    return graph.rewritten(_Folder(integers, _targets(graph)).fold)


def _with_quantized_inputs(graph: Graph) -> Graph:
    """An input that is only ever read with one scale and zero point has them itself."""
    labels: dict[Tensor, set[Quant | None]] = defaultdict(set)
    for node in graph.nodes:
        for x in node.inputs:
            labels[x].add(node.output.quant if node.op == Cast(x.dtype) else None)
    only = {x: quant for x in graph.inputs if len(labels[x]) == 1 and (quant := labels[x].pop())}
    inputs = {x: replace(x, quant=quant) for x, quant in only.items()}
    return graph.rewritten(lambda _, node: inputs.get(node.inputs[0])).with_inputs(inputs)


def _selects(op: Op) -> bool:
    """Whether each output is one of the first input's values, the same one before and after quantizing."""
    if isinstance(op, Pad):
        return op.mode != "constant" or op.value == 0
    return op.selects and not isinstance(op, Concat)


def _targets(graph: Graph) -> dict[Tensor, Quantize]:
    fates: dict[Tensor, set[Quantize | None]] = defaultdict(set, {x: {None} for x in graph.outputs.values()})
    for node in reversed(graph.nodes):
        fate: set[Quantize | None] = {None}
        if isinstance(node.op, Quantize) and node.op.quant.axis is None:
            fate = {node.op}
        elif _selects(node.op) or isinstance(node.op, Clamp):
            fate = fates[node.output]
        for x in node.inputs:
            fates[x] |= fate
    return {x: target for x, fate in fates.items() if len(fate) == 1 and (target := next(iter(fate)))}


def _in_steps(bias: Tensor, scales: np.ndarray) -> np.ndarray | None:
    """At the scale of the sums, if it is a constant that float32 holds there."""
    if bias.data is None:
        return None
    with np.errstate(all="ignore"):
        steps = bias.data / scales.astype(np.float64)
    return steps if np.all(abs(steps) <= np.finfo(np.float32).max) else None


class _Folder:
    def __init__(self, integers: Mapping[Tensor, Tensor], targets: Mapping[Tensor, Quantize]) -> None:
        self.sources, self.targets = dict(integers), targets

    def source(self, x: Tensor, channel_axis: int | None = None) -> Tensor | None:
        q = self.sources.get(x)
        return q if q and q.dtype.is_byte and q.affine.axis in (None, channel_axis) else None

    def fold(self, graph: Rewrite, node: Node) -> Tensor | None:
        op, x, y = node.op, node.inputs[0], node.output
        if isinstance(op, Dequantize):
            self.sources[y] = x
            return None
        if isinstance(op, Quantize):
            q = self.source(x)
            return at_scale_of(graph, q, y) if q and op.quant.axis is None else None
        target = self.targets.get(y)
        like = Tensor(y.name, y.shape, DType(target.dtype), target.quant) if target else None
        result = self._product(graph, op, node, like) if isinstance(op, Product) else self._other(graph, node, like)
        if result is None or result.quant is None:
            return result
        real = graph.add(Dequantize(), result, like=y)
        self.sources[real] = result
        return real

    def _other(self, graph: Graph, node: Node, like: Tensor | None) -> Tensor | None:
        op, y = node.op, node.output
        operands = [q for x in node.inputs if (q := self.source(x) if x.dtype == "float32" else x)]
        if len(operands) < len(node.inputs) or not any(x.dtype == "float32" for x in node.inputs):
            if isinstance(op, Mean) and len(op.axes) > 1:
                # A pooling left in float would otherwise be the one step whose bits vary between targets.
                return graph.add(replace(op, ordered=True), *node.inputs, like=y)
            return None
        if isinstance(op, Pad) and not _selects(op):
            if like is None:
                return None
            padding = replace(op, value=quantized_bound(op.value, like))
            return graph.add(padding, at_scale_of(graph, operands[0], like), name=y.name)
        if isinstance(op, Pad):
            op = replace(op, value=operands[0].affine.zero_point)
        if _selects(node.op) or isinstance(op, ArgExtreme):
            return graph.add(op, *operands, name=y.name)
        if isinstance(op, Concat | Where):
            quantized = [q for q in operands if q.quant]
            if len({(q.dtype, q.quant) for q in quantized}) == 1:
                like = quantized[0]
            if like is None:
                return None
            return graph.add(op, *(at_scale_of(graph, q, like) if q.quant else q for q in operands), name=y.name)
        return graph.add(op, *operands, like=like) if like and op.rescales else None

    def _product(self, graph: Graph, op: Product, node: Node, like: Tensor | None) -> Tensor | None:
        real_x, real_w, *real_bias = node.inputs
        x, w = self.source(real_x), self.source(real_w, real_w.rank - 1 if isinstance(op, MatMul) else 0)
        if x is None or w is None:
            return None
        scales = x.affine.scale * np.squeeze(np.array(w.affine.scales, np.float32))
        bias = [q for real in real_bias if like and (q := self._bias(real, scales, like))]
        if like and len(bias) == len(real_bias):
            return graph.add(op, x, w, *bias, like=like)
        # The sums are still exact integers when the model wants them as floats.
        wide = DType.int64 if op.may_wrap(x, w) else DType.int32
        sums = graph.add(op, x, w, like=Tensor(f"{node.name}/sums", (), wide))
        if like and (steps := _in_steps(real_bias[0], scales)) is not None:
            # Adding before scaling leaves nothing for an FMA to fuse, so every target still gives the same bits.
            total = graph.add(Add(), graph.add(Cast("float32"), sums), constant(steps, "float32", real_bias[0].name))
            return requantized(graph, total, scales / like.affine.scale, like)
        real = graph.add(Scaled(), sums, constant(scales), name="" if real_bias else node.output.name)
        return graph.add(Add(), real, *real_bias, like=node.output) if real_bias else real

    def _bias(self, real: Tensor, scales: np.ndarray, y: Tensor) -> Tensor | None:
        """As int32 at the scale of the sums, if it is a constant that fits and that loses nothing by it."""
        q = self.sources.get(real)
        plain = q and q.dtype == "int32" and q.affine.axis in (None, q.rank - 1) and not any(q.affine.zero_points)
        if q and plain and np.allclose(q.affine.scales, scales, rtol=1e-6, atol=0):
            return replace(q, quant=None)  # as stored, since float32 does not hold every int32
        steps = _in_steps(real, scales)
        if steps is None or np.any(abs(steps) >= 2**30):
            return None
        lost = abs(np.rint(steps) - steps) * scales / y.affine.scale
        return constant(np.rint(steps), "int32", real.name) if np.all(lost <= _NEGLIGIBLE_STEPS) else None
