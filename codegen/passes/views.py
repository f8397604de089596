"""Chains of movements. Each builder here adds the fewest nodes that do its job, often none."""

import math
from collections.abc import Sequence

import numpy as np

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor, constant
from opkiln.codegen.ops.base import Order, permuted
from opkiln.codegen.ops.movement import Broadcast, Concat, Gather, Reshape, Slice, Transpose
from opkiln.codegen.passes.rewriting import apply, made_by, made_only_for_this, rebuilt, varying, with_data
from opkiln.schedules.sizes import Shape, exact_quotient, is_open, least, open_sizes

MOST_PARTS = 64  # of a flattened concatenation, which keeps a long chain of them linear in time


def inverse(order: Sequence[int]) -> Order:
    return tuple(np.argsort(order).tolist())


def moves_data(shape: Shape, order: Sequence[int]) -> bool:
    """False for a transposition that moves only axes of extent 1."""
    long_axes = [axis for axis in order if shape[axis] != 1]
    return long_axes != sorted(long_axes)


def matching_axes(before: Shape, after: Shape) -> dict[int, int] | None:
    """For shapes that differ only in unit axes, where each other axis of `after` is in `before`."""
    old, new = ([axis for axis, extent in enumerate(shape) if extent != 1] for shape in (before, after))
    same = [before[axis] for axis in old] == [after[axis] for axis in new]
    return dict(zip(new, old, strict=True)) if same else None


def reshaped(graph: Rewrite, x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.data is not None:
        return with_data(x, x.data.reshape(shape))
    if earlier := made_by(graph, x, Reshape):
        (x,) = earlier.inputs
    return x if x.shape == tuple(shape) else graph.add(Reshape(tuple(shape)), x)


def before_transposes(graph: Rewrite, x: Tensor, order: Sequence[int]) -> tuple[Tensor, Order]:
    """The tensor that `x` is a transposition of, and the one order that takes it to `x` in `order`."""
    earlier = made_by(graph, x, Transpose)
    if earlier and isinstance(earlier.op, Transpose):
        return earlier.inputs[0], permuted(earlier.op.perm, order)
    return x, tuple(order)


def transposed(graph: Rewrite, x: Tensor, order: Sequence[int]) -> Tensor:
    if x.data is not None:
        return with_data(x, x.data.transpose(order))
    x, order = before_transposes(graph, x, order)
    return x if order == tuple(range(x.rank)) else graph.add(Transpose(order), x)


def picked_indices(node: Node | None) -> np.ndarray | None:
    """What a Slice, or a Gather by a constant list, takes along its axis."""
    if (
        node
        and isinstance(node.op, Slice | Gather)
        and is_open(node.inputs[0].shape[node.op.axis], *open_sizes(node.op))
    ):
        return None
    if node and isinstance(node.op, Slice):
        return node.op.start + node.op.step * np.arange(node.op.count)
    if node and isinstance(node.op, Gather) and node.inputs[1].data is not None and node.inputs[1].rank == 1:
        return _inside_axis(node.inputs[1].data, node.inputs[0].shape[node.op.axis])
    return None


def _inside_axis(indices: np.ndarray, extent: int) -> np.ndarray:
    return np.clip(np.where(indices < 0, indices + extent, indices), 0, extent - 1)


def sliced(graph: Rewrite, x: Tensor, cut: Slice) -> Tensor:
    earlier = made_by(graph, x, Slice)
    if earlier and isinstance(first := earlier.op, Slice) and first.axis == cut.axis:
        (x,) = earlier.inputs
        cut = Slice(cut.axis, first.start + cut.start * first.step, cut.count, first.step * cut.step)
    if cut.count == 1:
        cut = Slice(cut.axis, cut.start, 1)
    return x if cut == Slice(cut.axis, 0, x.shape[cut.axis]) else graph.add(cut, x)


def picked(graph: Rewrite, x: Tensor, axis: int, indices: np.ndarray) -> Tensor:
    """`np.take`, as a Slice where the indices are evenly spaced."""
    if x.data is not None:
        return with_data(x, x.data.take(indices, axis))
    earlier = made_by(graph, x, Gather | Slice)
    if earlier and getattr(earlier.op, "axis", None) == axis and (first := picked_indices(earlier)) is not None:
        x, indices = earlier.inputs[0], first[indices]
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if step and (np.diff(indices) == step).all():
        return sliced(graph, x, Slice(axis, int(indices[0]), len(indices), step))
    return graph.add(Gather(axis), x, constant(indices, "int32", "indices"))


def joined(graph: Rewrite, parts: Sequence[Tensor], axis: int) -> Tensor:
    flat: list[Tensor] = []
    for part in parts:
        inner = made_only_for_this(graph, part, Concat)
        flat += inner.inputs if inner and inner.op == Concat(axis) and len(inner.inputs) < MOST_PARTS else [part]
    return flat[0] if len(flat) == 1 else graph.add(Concat(axis), *flat)


def _slice_before_reshape(graph: Rewrite, x: Tensor, cut: Slice) -> Tensor | None:
    """A slice of the first or the last factor of a split axis is a slice of the whole axis."""
    earlier = made_by(graph, x, Reshape)
    if earlier is None:
        return None
    (source,), extent = earlier.inputs, x.shape[cut.axis]
    outer, inner = math.prod(x.shape[: cut.axis]), math.prod(x.shape[cut.axis + 1 :])
    for axis, whole in enumerate(source.shape):
        share = exact_quotient(whole, extent)
        if share and math.prod(source.shape[:axis]) == outer and cut.step == 1:
            return sliced(graph, source, Slice(axis, cut.start * share, cut.count * share))
        if share and math.prod(source.shape[axis + 1 :]) == inner and cut.count == 1:
            return sliced(graph, source, Slice(axis, cut.start, share, extent))
    return None


def _merged_view(graph: Rewrite, node: Node) -> Tensor | None:
    if not node.inputs or not node.output.size or node.inputs[0].data is not None:
        return None
    x, shape = node.inputs[0], node.output.shape
    match node.op:
        case Reshape() | Broadcast() if x.size == node.output.size:
            return reshaped(graph, x, shape)
        case Transpose(perm):
            return transposed(graph, x, perm)
        case Slice() as cut:
            return reshaped(graph, _slice_before_reshape(graph, x, cut) or sliced(graph, x, cut), shape)
        case Gather(axis) if (indices := node.inputs[1].data) is not None and not is_open(x.shape[axis]):
            return reshaped(graph, picked(graph, x, axis, _inside_axis(indices.ravel(), x.shape[axis])), shape)
        case Gather(axis) if (indices := node.inputs[1].data) is not None and indices.size == 1:
            if -least(x.shape[axis]) <= (index := indices.item()) < least(x.shape[axis]):
                return reshaped(graph, sliced(graph, x, Slice(axis, index + x.shape[axis] * (index < 0), 1)), shape)
        case Concat(axis):
            return joined(graph, node.inputs, axis)
    return None


def merge_views(graph: Graph) -> Graph:
    """Neighbouring movements of one kind become one, or none."""
    return apply(graph, _merged_view)


def reshape_for_unit_axes(graph: Graph) -> Graph:
    """A Transpose that moves only axes of extent 1 is a Reshape."""

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        if isinstance(node.op, Transpose) and not moves_data(node.inputs[0].shape, node.op.perm):
            return reshaped(new, node.inputs[0], node.output.shape)
        return None

    return apply(graph, rule, _merged_view)


def _shape_before_reshape(operand: Shape, after: Shape, before: Shape) -> Shape | None:
    """The shape in which a constant broadcasts against `before` as it does against `after`."""
    operand = (1,) * (len(after) - len(operand)) + operand
    size = math.prod(operand)
    if size == 1:
        return ()
    if operand == after:
        return before
    axis = operand.index(max(operand))
    if operand[axis] == size and before[-1] == size and math.prod(after[axis + 1 :]) == 1:
        return (size,)
    return None


def _is_row_of_a_pass(graph: Rewrite, x: Tensor) -> bool:
    node = graph.producer(x)
    return bool(node and isinstance(node.op, Slice) and is_open(node.op.start))


def _computed_before_reshape(graph: Rewrite, node: Node) -> Tensor | None:
    y = node.output
    if not node.op.is_pointwise(node) or not y.size or any(x.shape != y.shape for x in varying(node)):
        return None
    reshapes = [earlier for x in varying(node) if (earlier := made_by(graph, x, Reshape))]
    if not reshapes or any(earlier.inputs[0].shape != reshapes[0].inputs[0].shape for earlier in reshapes):
        return None
    if all(_is_row_of_a_pass(graph, earlier.inputs[0]) for earlier in reshapes):
        return None  # it has no kernel to join, and another operand may
    shape, operands = reshapes[0].inputs[0].shape, []
    if len(reshapes) < len(varying(node)) and graph.is_shared(reshapes[0].output):
        return None
    for x in node.op.data_operands(node):
        fitted = shape if x.data is None else _shape_before_reshape(x.shape, y.shape, shape)
        if fitted is None:
            return None
        operands.append(reshaped(graph, x, fitted))
    op = Reshape(shape) if isinstance(node.op, Reshape) else node.op
    return reshaped(graph, rebuilt(graph, node, op, operands, "reshaped"), y.shape)


def sink_reshapes(graph: Graph) -> Graph:
    """Elementwise work goes before a Reshape, where it can join the kernel that makes its input."""
    return apply(graph, _computed_before_reshape, _merged_view)
