"""Rows that nothing reads are not computed, as in the last layer of a classifier that takes only its first token."""

import math
from dataclasses import replace

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor
from opkiln.codegen.ops.attention import Attention
from opkiln.codegen.ops.base import Op, Pointwise, with_extent
from opkiln.codegen.ops.movement import Reshape, Slice, Transpose
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.passes.rewriting import apply, is_per_axis
from opkiln.codegen.passes.views import sliced

Cuts = list[Slice | None]  # of each input; None stands for all of it


def _broadcast_cut(x: Tensor, y: Tensor, cut: Slice) -> Slice | None:
    axis = cut.axis - y.rank + x.rank
    return replace(cut, axis=axis) if axis >= 0 and x.shape[axis] != 1 else None


def _for_part(node: Node, cut: Slice) -> tuple[Op, Cuts] | None:
    """The operator that makes only this part of the node's output, and the parts of the inputs that it needs."""
    op, y = node.op, node.output
    aligned = [_broadcast_cut(x, y, cut) for x in node.inputs]
    pairs = zip(node.inputs, aligned, strict=True)
    scaled_along = any(x.quant and each and x.quant.axis == each.axis for x, each in pairs)
    if is_per_axis(node) or scaled_along or y.shape[cut.axis] == 1:
        return None
    match op:
        case MatMul() if cut.axis == y.rank - 2 or (cut.axis < y.rank - 2 and node.inputs[1].rank == 2):
            return op, [aligned[0], None, *aligned[2:]]
        case Attention() if cut.axis == y.rank - 2:
            return op, [aligned[0], None, None, *aligned[3:]]
        case Transpose(perm):
            return op, [replace(cut, axis=perm[cut.axis])]
        case Reshape(shape):
            source, place = node.inputs[0].shape, (math.prod(shape[: cut.axis]), shape[cut.axis])
            axis = next((i for i in range(len(source)) if (math.prod(source[:i]), source[i]) == place), None)
            return (
                None if axis is None else (Reshape(with_extent(shape, cut.axis, cut.count)), [replace(cut, axis=axis)])
            )
        case Pointwise():
            return op, [each if i < len(op.data_operands(node)) else None for i, each in enumerate(aligned)]
    return (op, aligned) if op.normalized_axes and cut.axis not in op.normalized_axes else None


def _wanted_parts(graph: Graph) -> dict[Tensor, Slice | None]:
    """For each tensor, the one slice that all its readers need, if there is one."""
    wanted: dict[Tensor, Slice | None] = dict.fromkeys(graph.outputs.values())
    for node in reversed(graph.nodes):
        cut = wanted.get(node.output)
        cuts: Cuts = [node.op] if isinstance(node.op, Slice) else [None] * len(node.inputs)
        if cut and (part := _for_part(node, cut)):
            cuts = part[1]
        for x, each in zip(node.inputs, cuts, strict=True):
            wanted[x] = each if wanted.get(x, each) == each else None
    return wanted


def compute_only_sliced_rows(graph: Graph) -> Graph:
    """From the first matrix product or attention on. Lighter nodes before that stay with the kernel they can join."""
    wanted, parts = _wanted_parts(graph), dict[Tensor, Tensor]()

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        if isinstance(node.op, Slice):
            return parts.get(node.inputs[0])
        cut = wanted.get(node.output)
        is_worth_it = isinstance(node.op, MatMul | Attention) or any(x in parts for x in node.inputs)
        if cut and is_worth_it and (part := _for_part(node, cut)):
            op, cuts = part
            inputs = (
                parts.get(x) or sliced(new, x, each) if each else x for x, each in zip(node.inputs, cuts, strict=True)
            )
            parts[node.output] = new.add(op, *inputs, name=f"{node.output.name}/sliced", like=node.output)
        return None

    return apply(graph, rule)
