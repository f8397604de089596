"""Rewrites around concatenations, which cost nothing where each part's producer can write into the result."""

import numpy as np

from opkiln.codegen.graph import Node, Quant, Rewrite, Tensor, constant
from opkiln.codegen.ops.movement import Concat, Reshape, Slice
from opkiln.codegen.ops.products import Conv
from opkiln.codegen.passes.rewriting import as_pass, made_by, made_only_for_this, rebuilt
from opkiln.codegen.passes.views import joined, sliced
from opkiln.schedules.encodings import as_held

_LONGEST_TAIL = 4  # elementwise nodes between each group's convolution and the concatenation


def _stacked(parts: list[Tensor]) -> Tensor:
    """Weights or biases, one after another along the output channels. Each channel keeps its scale."""
    quant = parts[0].quant
    if quant and any(part.quant != quant or part.affine.axis is not None for part in parts):
        scales = np.concatenate([np.broadcast_to(part.affine.scales, part.shape[0]) for part in parts])
        zero_points = np.concatenate([np.broadcast_to(part.affine.zero_points, part.shape[0]) for part in parts])
        quant = Quant(tuple(scales.tolist()), tuple(zero_points.tolist()), 0)
    return constant(np.concatenate([as_held(part.data) for part in parts]), name=parts[0].name, quant=quant)


def _alike(graph: Rewrite, tensors: list[Tensor]) -> list[Node] | None:
    """Their producers, if these have no other readers and differ at most in their first input and their constants."""
    nodes = [node for x in tensors if (node := made_only_for_this(graph, x, object))]
    forms = {
        (n.op, n.output.quant, n.inputs[0].quant, *((x.shape, x.dtype, not x.quant) for x in (*n.inputs, n.output)))
        for n in nodes
    }
    fixed = all(x.data is not None for node in nodes for x in node.inputs[1:])
    return nodes if len(nodes) == len(tensors) and len(forms) == 1 and fixed else None


def _sliced_from(graph: Rewrite, parts: list[Tensor]) -> Tensor | None:
    """The tensor whose channels the parts hold, one after another."""
    cuts = [cut for part in parts if (cut := made_by(graph, part, Slice))]
    if len(cuts) < len(parts) or not isinstance(first := cuts[0].op, Slice):
        return None
    expected = [(Slice(3, first.start + i * first.count, first.count), cuts[0].inputs) for i in range(len(cuts))]
    if [(cut.op, cut.inputs) for cut in cuts] != expected:
        return None
    return sliced(graph, cuts[0].inputs[0], Slice(3, first.start, first.count * len(cuts)))


@as_pass
def group_convolutions(graph: Rewrite, node: Node) -> Tensor | None:
    """Equal convolutions of a tensor's slices, joined again, are one grouped convolution."""
    if node.op != Concat(3):
        return None
    tail: list[Node] = []
    nodes = _alike(graph, list(node.inputs))
    while nodes and len(nodes[0].inputs) == 1 and nodes[0].op.is_pointwise(nodes[0]) and len(tail) < _LONGEST_TAIL:
        tail.append(nodes[0])
        nodes = _alike(graph, [each.inputs[0] for each in nodes])
    if not nodes or not isinstance(conv := nodes[0].op, Conv):
        return None
    if (x := _sliced_from(graph, [each.inputs[0] for each in nodes])) is None:
        return None
    constants = [_stacked(list(parts)) for parts in zip(*(each.inputs[1:] for each in nodes), strict=True)]
    grouped = Conv(conv.sliding, conv.groups * len(nodes))
    graph.layer = nodes[0].name
    y = graph.add(grouped, x, *constants, name=f"{node.output.name}/groups", like=nodes[0].output)
    for step in reversed(tail):
        y = rebuilt(graph, step, Reshape(y.shape) if isinstance(step.op, Reshape) else step.op, [y], "groups")
    return y


@as_pass
def compute_before_joining(graph: Rewrite, node: Node) -> Tensor | None:
    """An activation of a concatenation is applied to each part, where it can join the part's kernel."""
    if not node.op.is_pointwise(node) or isinstance(node.op, Reshape):
        return None
    concat = made_only_for_this(graph, node.inputs[0], Concat)
    if concat is None or not isinstance(concat.op, Concat) or any(part.data is not None for part in concat.inputs):
        return None
    others = node.op.data_operands(node)[1:]
    if any(x.data is None or x.size != 1 for x in others) or node.output.shape != concat.output.shape:
        return None
    parts = [rebuilt(graph, node, node.op, [part, *others], "part") for part in concat.inputs]
    return joined(graph, parts, concat.op.axis)
