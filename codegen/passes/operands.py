"""Lets a matrix product read a large run-time operand, such as a cache of keys, where it lies."""

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor
from opkiln.codegen.ops.arithmetic import Mul
from opkiln.codegen.ops.movement import Broadcast, Reshape, Transpose
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.passes.rewriting import apply, made_by, made_only_for_this, scalar
from opkiln.codegen.passes.rounding import ahead_of_steps
from opkiln.codegen.passes.views import reshaped, transposed
from opkiln.schedules.sizes import is_open, most

_LEAST_FACTOR = 1 / 16  # up to 1, a factor overflows nothing, and only the tiniest values lose digits to it


def is_mild_factor(x: Tensor) -> bool:
    return _LEAST_FACTOR <= abs(scalar(x) or 0) <= 1


def _is_plain_product(node: Node) -> bool:
    return isinstance(node.op, MatMul) and len(node.inputs) == 2 and node.inputs[1].data is None


def scale_smaller_operands(graph: Graph) -> Graph:
    """x @ (w * s) is (x * s) @ w."""
    steps = ahead_of_steps(graph)

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        if not _is_plain_product(node) or node.output in steps:
            return None
        x, w = node.inputs
        scaling = made_only_for_this(new, w, Mul)
        if not scaling or most(w.size) <= most(x.size):
            return None
        for source, factor in (scaling.inputs, scaling.inputs[::-1]):
            if source.shape == w.shape and factor.rank <= x.rank and is_mild_factor(factor):
                return new.add(node.op, new.add(Mul(), x, factor), source)
        return None

    return apply(graph, rule)


def share_repeated_operands(graph: Graph) -> Graph:
    """Where neighbouring matrices of w are copies, as with grouped heads, those of x become the rows of one."""

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        if not _is_plain_product(node) or not node.inputs[0].rank == node.inputs[1].rank >= 3:
            return None
        x, w = node.inputs
        order = (*range(w.rank - 2), w.rank - 1, w.rank - 2)
        swap = made_by(new, w, Transpose)
        is_swapped = swap is not None and swap.op == Transpose(order)
        merged = swap.inputs[0] if swap and is_swapped else w
        reshape = made_by(new, merged, Reshape)
        if not (reshape and (repeat := made_by(new, reshape.inputs[0], Broadcast))) or x.shape[:-2] != w.shape[:-2]:
            return None
        (source,), (*outer, heads, rows, columns) = repeat.inputs, merged.shape
        groups, copies = repeat.output.shape[-4:-2] if repeat.output.rank == w.rank + 1 else (heads, 1)
        if is_open(copies) or source.shape != (*outer, groups, 1, rows, columns) or groups * copies != heads:
            return None
        shared = reshaped(new, source, (*outer, groups, rows, columns))
        stacked = reshaped(new, x, (*outer, groups, copies * x.shape[-2], x.shape[-1]))
        product = new.add(node.op, stacked, transposed(new, shared, order) if is_swapped else shared, like=node.output)
        return reshaped(new, product, node.output.shape)

    return apply(graph, rule)
