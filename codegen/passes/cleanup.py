"""Work that need not be done at run time, or not twice, or not at all."""

from collections.abc import Hashable

import numpy as np

from opkiln.codegen.graph import MAX_FOLDED_BYTES, Graph, Node, Rewrite, Tensor, folded, is_known
from opkiln.codegen.ops.arithmetic import Additive, Cast, Clamp, Mul, Sub
from opkiln.codegen.ops.base import Elementwise, ScalarSetup, View, broadcast_shape
from opkiln.codegen.ops.checks import CheckIndices
from opkiln.codegen.ops.custom.definition import Custom
from opkiln.codegen.ops.logic import Div, Where
from opkiln.codegen.ops.movement import Broadcast, Concat
from opkiln.codegen.ops.quantized import Requantize
from opkiln.codegen.ops.selection import Search
from opkiln.codegen.passes.rewriting import as_pass, made_by, scalar, with_data
from opkiln.errors import InvalidArgument
from opkiln.schedules.encodings import EncodedArray
from opkiln.schedules.sizes import least

_LARGEST_COMPARED_BYTES = 4096  # larger constants are equal only where they are one tensor


@as_pass
def expand_custom_operators(graph: Rewrite, node: Node) -> Tensor | None:
    """Users' own operators become ordinary ones first, so that every other pass works on them too."""
    return node.op.expand(graph, node) if isinstance(node.op, Custom) else None


def fold_constants(graph: Graph) -> Graph:
    """A node whose inputs are constant or empty, or whose output is empty, becomes a constant."""

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        y = node.output
        if isinstance(node.op, ScalarSetup) or not is_known(node):
            return None
        if y.nbytes > MAX_FOLDED_BYTES:
            raise InvalidArgument(
                f"{node.op.label} {node.name!r} folds to a constant of {y.nbytes:,} bytes, and the limit is 1 GiB; "
                "pass that tensor as an input, or make it smaller"
            )
        return folded(node)

    return graph.rewritten(rule)


def _smallest_operand(graph: Rewrite, x: Tensor) -> Tensor:
    if spread := made_by(graph, x, Broadcast):
        return spread.inputs[0]
    if x.data is None or x.size == 0 or isinstance(x.data, EncodedArray):
        return x
    data = x.data
    for axis in range(x.rank):
        first = data[(slice(None),) * axis + (slice(1),)]
        if data.shape[axis] > 1 and np.broadcast_to(first, data.shape).tobytes() == data.tobytes():
            data = first
    return x if data is x.data else with_data(x, data)


@as_pass
def broadcast_implicitly(graph: Rewrite, node: Node) -> Tensor | None:
    """Elementwise operators read what a Broadcast or a repetitive constant repeats."""
    if not isinstance(node.op, Elementwise):
        return None
    operands = list(node.inputs)
    for position, x in enumerate(node.inputs):
        smaller = [*operands[:position], _smallest_operand(graph, x), *operands[position + 1 :]]
        if broadcast_shape(*smaller) == node.output.shape:
            operands = smaller
    return None if tuple(operands) == node.inputs else graph.add(node.op, *operands, like=node.output)


def _is_neutral(node: Node, operand: Tensor) -> bool:
    """Adding +0 is not: it turns -0 into +0, whose reciprocal is the other infinity."""
    value = scalar(operand)
    if isinstance(node.op, Additive):
        return value == 0 and np.signbit(value) == (node.op.sign > 0)
    return value == 1


def _are_positions(graph: Rewrite, indices: Tensor, extent: int) -> bool:
    """Whether they were found along an axis of at most this extent."""
    node = graph.producer(indices)
    while node and (isinstance(node.op, View) or node.op in (Cast("int32"), Cast("int64"))):
        node = graph.producer(node.inputs[0])
    if node is None or not isinstance(node.op, Search):
        return False
    return least(extent - node.inputs[0].shape[node.op.axis]) >= 0


@as_pass
def drop_identities(graph: Rewrite, node: Node) -> Tensor | None:
    """Nodes that give back their input, and the empty parts of a concatenation."""
    y = node.output
    same = [x for x in node.inputs if (x.shape, x.dtype, x.quant) == (y.shape, y.dtype, y.quant)]
    match node.op:
        case Clamp() as clamp if clamp.bounds(y) == y.dtype.limits:
            return same[0] if same else graph.add(Requantize(), *node.inputs, like=y)
        case Concat() if not all(part.size for part in node.inputs):
            return graph.add(node.op, *(part for part in node.inputs if part.size), like=y)
        case op if op.is_idle_on_same_type and same:
            return same[0]
        case Where() if (flags := node.inputs[0].data) is not None and flags.size and flags.all() == flags.any():
            return chosen if (chosen := node.inputs[1 if flags.all() else 2]) in same else None
        case CheckIndices(extent) if _are_positions(graph, same[0], extent):
            return same[0]
        case Additive() | Mul() | Div() if same:
            a, b = node.inputs
            if a in same and _is_neutral(node, b):
                return a
            if b in same and _is_neutral(node, a) and not isinstance(node.op, Sub | Div):
                return b
    return None


def _identity_of(x: Tensor) -> Hashable:
    if x.data is None or x.nbytes > _LARGEST_COMPARED_BYTES:
        return x
    return x.shape, x.dtype, x.quant, x.data.tobytes()


def merge_duplicates(graph: Graph) -> Graph:
    """Equal operators on equal inputs are computed once."""
    first: dict[Hashable, Tensor] = {}

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        y = node.output
        earlier = first.setdefault((node.op, tuple(map(_identity_of, node.inputs)), y.dtype, y.quant), y)
        return None if earlier is y else earlier

    return graph.rewritten(rule)
