"""Rotary position embedding as one elementwise kernel, which reads each half of a head's features through a view."""

from opkiln.codegen.graph import Node, Rewrite, Tensor
from opkiln.codegen.ops.arithmetic import Add, Mul
from opkiln.codegen.ops.functions import Neg
from opkiln.codegen.ops.movement import Concat, Slice
from opkiln.codegen.ops.rotation import rotated_halves
from opkiln.codegen.passes.rewriting import as_pass, made_by, made_only_for_this
from opkiln.schedules.sizes import is_open


def _before_quarter_turn(graph: Rewrite, y: Tensor) -> Tensor | None:
    """The x whose halves (a, b) have become (-b, a)."""
    joining, last, length = made_only_for_this(graph, y, Concat), y.rank - 1, y.shape[-1]
    if joining is None or joining.op != Concat(last) or len(joining.inputs) != 2 or is_open(length):
        return None
    negation = made_by(graph, joining.inputs[0], Neg)
    second, first = negation and made_by(graph, negation.inputs[0], Slice), made_by(graph, joining.inputs[1], Slice)
    if not (first and second) or first.inputs != second.inputs or first.inputs[0].shape != y.shape:
        return None
    half = length // 2
    return first.inputs[0] if (first.op, second.op) == (Slice(last, 0, half), Slice(last, half, half)) else None


@as_pass
def swap_halves_in_place(graph: Rewrite, node: Node) -> Tensor | None:
    """x * cos + concat(-second half, first half) * sin. The sign goes to the sines, which all layers share."""
    y = node.output
    if not isinstance(node.op, Add) or y.dtype != "float32" or not 0 < y.rank < 8:
        return None
    a, b = (made_only_for_this(graph, term, Mul) for term in node.inputs)
    for straight, crossed in ((a, b), (b, a)) if a and b else ():
        for turned, sin in (crossed.inputs, crossed.inputs[::-1]):
            x = _before_quarter_turn(graph, turned) if turned.shape == y.shape else None
            if x is not None and x in straight.inputs:
                cos = straight.inputs[straight.inputs[0] is x]
                if cos.shape[-1:] == sin.shape[-1:] == y.shape[-1:]:
                    return rotated_halves(graph, x, cos, sin)
    return None
