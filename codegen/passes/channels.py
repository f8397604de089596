"""Channel shuffles and splits. The order of channels is free on both sides of a dense product, so they end there.

Between these passes a shuffle is a Gather of the last axis by constant indices.
"""

import math
from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Graph, Node, Quant, Rewrite, Tensor
from opkiln.codegen.ops.movement import Concat, Gather, Reshape, Slice, Transpose
from opkiln.codegen.ops.products import Product
from opkiln.codegen.passes.rewriting import (
    apply,
    as_pass,
    is_per_axis,
    made_by,
    made_only_for_this,
    rebuilt,
    relabels,
    varying,
    with_data,
)
from opkiln.codegen.passes.views import MOST_PARTS, joined, picked, picked_indices, reshaped
from opkiln.schedules.sizes import most

_MOST_CHANNELS = 2**20  # a longer last axis is not worth a list of its indices


def _picked_channels(node: Node | None) -> np.ndarray | None:
    if node is None or not isinstance(node.op, Slice | Gather) or relabels(node) or is_per_axis(node):
        return None
    (*outer, channels) = node.inputs[0].shape
    return picked_indices(node) if node.op.axis == len(outer) and most(channels) <= _MOST_CHANNELS else None


def _is_order(indices: np.ndarray, channels: int) -> bool:
    return np.array_equal(np.sort(indices), np.arange(channels))


def _unshuffled(graph: Rewrite, x: Tensor) -> tuple[Tensor, np.ndarray] | None:
    """The tensor whose channels `x` holds in another order, and that order."""
    node = graph.producer(x)
    order = _picked_channels(node) if node and node.inputs[0].shape == x.shape else None
    return (node.inputs[0], order) if node and order is not None and _is_order(order, x.shape[-1]) else None


def _shuffled(graph: Rewrite, x: Tensor, order: np.ndarray) -> Tensor:
    return picked(graph, x, x.rank - 1, order)


def _interleaving(channels: int, groups: int) -> np.ndarray:
    return np.arange(channels).reshape(groups, -1).T.ravel()


@as_pass
def find_shuffles(graph: Rewrite, node: Node) -> Tensor | None:
    """A Transpose that interleaves groups of channels, as also the flattening of an NCHW image does, is a shuffle."""
    y = node.output
    swap = made_by(graph, node.inputs[0], Transpose) if isinstance(node.op, Reshape) else None
    if swap is None or not isinstance(swap.op, Transpose) or not y.rank or y.shape[-1] > _MOST_CHANNELS:
        return None
    (x,), perm = swap.inputs, swap.op.perm
    kept = next((axis for axis in range(x.rank) if perm[axis] != axis), x.rank)
    inner = x.shape[kept:]
    if math.prod(inner) != y.shape[-1] or y.shape[-1] < 4:
        return None
    order = np.arange(y.shape[-1]).reshape(inner).transpose([axis - kept for axis in perm[kept:]]).ravel()
    return _shuffled(graph, reshaped(graph, x, y.shape), order) if _groups_of(order) else None


def _groups_of(order: np.ndarray) -> int | None:
    """How many groups of channels this order interleaves."""
    if len(order) < 4 or order[1] < 2 or len(order) % order[1]:
        return None
    groups = len(order) // int(order[1])
    return groups if np.array_equal(order, _interleaving(len(order), groups)) else None


@as_pass
def spell_out_shuffles(graph: Rewrite, node: Node) -> Tensor | None:
    """A shuffle that is left becomes a Transpose again, which needs no indices at run time."""
    order, shape = _picked_channels(node), node.output.shape
    groups = _groups_of(order) if order is not None and node.inputs[0].shape == shape else None
    if groups is None:
        return None
    outer = shape[:-1] if len(shape) <= 4 else (node.output.size // shape[-1],)
    split = reshaped(graph, node.inputs[0], (*outer, groups, shape[-1] // groups))
    return reshaped(graph, graph.add(Transpose((*range(len(outer)), len(outer) + 1, len(outer))), split), shape)


def _is_dense(node: Node) -> bool:
    """Whether it is a product with constant weights in which every output channel reads every input channel."""
    ungrouped = isinstance(node.op, Product) and getattr(node.op, "groups", 1) == 1
    return ungrouped and varying(node) == [node.inputs[0]] and not is_per_axis(node)


def _keeps_channels_apart(node: Node) -> bool:
    """Whether each output channel is made from the same channel of the first input, and constants."""
    x, y = node.inputs[0], node.output
    if varying(node) != [x] or not (x.rank and y.rank) or x.shape[-1] != y.shape[-1] or is_per_axis(node):
        return False
    return node.op.keeps_channels_apart(node)


def _reordered(tensor: Tensor, axis: int, order: np.ndarray) -> Tensor:
    """A constant, and its scales, in another order along one axis, unless it is broadcast along that."""
    assert tensor.data is not None
    if not tensor.rank or tensor.shape[axis] == 1:
        return tensor
    quant = tensor.quant
    if quant and quant.axis == axis % tensor.rank:
        pair = quant.scales, quant.zero_points
        scales, zero_points = (tuple(np.broadcast_to(each, len(order))[order].tolist()) for each in pair)
        quant = Quant(scales, zero_points, quant.axis)
    return replace(with_data(tensor, tensor.data.take(order, axis)), quant=quant)


def _with_outputs_in(graph: Rewrite, node: Node, x: Tensor, order: np.ndarray) -> Tensor:
    """The node's output with its channels in `order`. Unless the node is dense, `x` has them in that order too."""
    axis = node.op.outputs_axis if isinstance(node.op, Product) else -1
    constants = [x if t.data is None else _reordered(t, axis, order) for t in node.op.data_operands(node)[1:]]
    return rebuilt(graph, node, node.op, [x, *constants], "reordered")


def _free_to_reorder(graph: Graph) -> set[Tensor]:
    """The tensors whose readers can all take the channels in any order at no cost."""
    bound = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        joins = node.op == Concat(node.output.rank - 1)
        passes_on = (joins or _keeps_channels_apart(node)) and node.output not in bound
        if not (passes_on or _is_dense(node) or _picked_channels(node) is not None):
            bound.update(node.inputs)
    return {node.output for node in graph.nodes} - bound


def _picked_from_parts(graph: Rewrite, node: Node, is_free: bool) -> Tensor | None:
    """Channels that are picked from a concatenation are picked from its parts, so that it need not be made."""
    x, indices = node.inputs[0], _picked_channels(node)
    if indices is None:
        return None
    if shuffle := _unshuffled(graph, x):
        x, indices = shuffle[0], shuffle[1][indices]
    concat = made_by(graph, x, Concat)
    if concat is None or concat.op != Concat(x.rank - 1) or len(concat.inputs) > MOST_PARTS:
        return _shuffled(graph, x, indices)
    ascending, places = np.unique(indices, return_inverse=True)
    starts = np.cumsum([0, *(part.shape[-1] for part in concat.inputs)])
    owners = np.searchsorted(starts, ascending, "right") - 1
    is_a_view = ascending[-1] - ascending[0] + 1 == len(ascending) and owners[0] != owners[-1]
    if is_a_view or len(ascending) < len(indices) or not (is_free or np.array_equal(ascending, indices)):
        return _shuffled(graph, x, indices)
    parts = [_shuffled(graph, concat.inputs[i], ascending[owners == i] - starts[i]) for i in np.unique(owners)]
    return _shuffled(graph, joined(graph, parts, x.rank - 1), places)


def _joined_before_shuffling(graph: Rewrite, node: Node) -> Tensor:
    parts, orders, start = [], [], 0
    for part in node.inputs:
        x, order = _unshuffled(graph, part) or (part, np.arange(part.shape[-1]))
        parts.append(x)
        orders.append(start + order)
        start += len(order)
    return _shuffled(graph, joined(graph, parts, node.output.rank - 1), np.concatenate(orders))


def _sunk_shuffle(graph: Rewrite, node: Node, is_free: bool) -> Tensor | None:
    y = node.output
    if node.op == Concat(y.rank - 1) and y.shape[-1] <= _MOST_CHANNELS:
        return _joined_before_shuffling(graph, node) if is_free else joined(graph, node.inputs, y.rank - 1)
    shuffle = _unshuffled(graph, node.inputs[0])
    if shuffle is None:
        return None
    x, order = shuffle
    if isinstance(node.op, Product) and _is_dense(node):
        weights = _reordered(node.inputs[1], node.op.inputs_axis, np.argsort(order))
        return graph.add(node.op, x, weights, *node.inputs[2:], like=y)
    shrinks = y.size < x.size and made_only_for_this(graph, node.inputs[0], Gather)
    if _keeps_channels_apart(node) and (is_free or shrinks):
        return _shuffled(graph, _with_outputs_in(graph, node, x, np.argsort(order)), order)
    return None


def sink_shuffles(graph: Graph) -> Graph:
    """A shuffle moves down into the weights of dense products, or else to where the tensor is smaller."""
    free = _free_to_reorder(graph)

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        is_free = node.output in free
        return _picked_from_parts(new, node, is_free) or _sunk_shuffle(new, node, is_free)

    return apply(graph, rule)


def _order_for(picks: list[np.ndarray], channels: int) -> np.ndarray | None:
    """An order in which each list of channels is one run, if the lists do not overlap and are not runs yet."""
    taken = np.concatenate(picks)
    if len(np.unique(taken)) < len(taken) or all((np.diff(pick) == 1).all() for pick in picks):
        return None
    return np.concatenate([taken, np.setdiff1d(np.arange(channels), taken)])


def order_product_outputs(graph: Graph) -> Graph:
    """A dense product makes its channels in the order in which they are picked, so that each pick is a plain slice.

    It is followed by the shuffle that undoes this, which `sink_shuffles` then takes into the picks.
    """
    free, readers = _free_to_reorder(graph), graph.consumers()
    orders: dict[Tensor, np.ndarray | None] = {}
    for node in reversed(graph.nodes):
        y = node.output
        if y in free:
            picks = [pick for reader in readers[y] if (pick := _picked_channels(reader)) is not None]
            later = (orders.get(r.output) for r in readers[y] if _keeps_channels_apart(r))
            orders[y] = _order_for(picks, y.shape[-1]) if picks else next((o for o in later if o is not None), None)

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        order = orders.get(node.output)
        if order is None or not _is_dense(node):
            return None
        return _shuffled(new, _with_outputs_in(new, node, node.inputs[0], order), np.argsort(order))

    return apply(graph, rule)
