"""Channels last: Transposes sink through everything that can work in any order of axes, until they meet and cancel."""

import itertools
import operator

from opkiln.codegen.graph import MAX_RANK, Graph, Node, Rewrite, Tensor
from opkiln.codegen.ops.base import Op, Order, permuted
from opkiln.codegen.ops.movement import Reshape, Transpose
from opkiln.codegen.ops.resampling import Resize
from opkiln.codegen.passes.rewriting import apply, made_by, rebuilt, relabels
from opkiln.codegen.passes.views import before_transposes, inverse, matching_axes, moves_data, reshaped, transposed
from opkiln.schedules.sizes import Shape, exact_quotient, most


def _wanted_orders(graph: Graph) -> dict[Tensor, Order]:
    """For the tensors that lead to a convolution or a pooling, the order of axes in which it reads them."""
    wanted: dict[Tensor, Order] = {}
    for node in reversed(graph.nodes):
        order = wanted.get(node.output)
        if node.op.reads_images:
            wanted[node.inputs[0]] = (0, 1, 2, 3)
        elif order is None:
            continue
        elif isinstance(node.op, Transpose):
            wanted.setdefault(node.inputs[0], permuted(node.op.perm, order))
        elif node.op.in_order(node, order):
            wanted.update({x: order for x in node.op.data_operands(node) if x.rank == len(order) and x not in wanted})
        elif isinstance(node.op, Reshape) and (axes := matching_axes(node.inputs[0].shape, node.output.shape)):
            units = [axis for axis in range(node.inputs[0].rank) if axis not in axes.values()]
            wanted.setdefault(node.inputs[0], (*units, *(axes[axis] for axis in order if axis in axes)))
    return wanted


def _copied_elements(graph: Rewrite, node: Node, order: Order) -> int:
    """How much of the node's input must be transposed for it to run in `order`."""
    total = 0
    for x in set(node.op.data_operands(node)):
        if x.data is None:
            added = len(order) - x.rank
            source, steps = before_transposes(graph, x, [axis - added for axis in order if axis >= added])
            total += most(x.size) * moves_data(source.shape, steps)
    return total


def _loses_contiguous_rows(op: Op, order: Order) -> bool:
    """Whether a normalisation of contiguous rows would become one across them."""
    return len(order) - 1 in op.normalized_axes and order[-1] not in op.normalized_axes


def _is_cheaper_before(node: Node) -> bool:
    """Whether the node enlarges so much, as a segmenter's last one does, that its input is the place to transpose."""
    return isinstance(node.op, Resize) and most(node.output.size) >= 16 * most(node.inputs[0].size)


def _sunk_through_operator(graph: Rewrite, node: Node, wanted: Order | None) -> Tensor | None:
    rank = node.output.rank
    transposes = [x for x in node.op.data_operands(node) if x.rank == rank and made_by(graph, x, Transpose)]
    if not transposes:
        return None
    order = inverse(before_transposes(graph, max(transposes, key=lambda x: most(x.size)), range(rank))[1])
    op = node.op.in_order(node, order)
    if op is None or (order != wanted and _loses_contiguous_rows(node.op, order)):
        return None
    if wanted is None and _is_cheaper_before(node):
        return None
    copied, copied_now = _copied_elements(graph, node, order), _copied_elements(graph, node, tuple(range(rank)))
    # A tie, such as a transformer's residual sum, stays as it is unless a convolution further on gains.
    if copied and not (copied < copied_now or (copied_now and order == wanted)):
        return None
    operands = [
        x if x.rank == 0 else transposed(graph, reshaped(graph, x, (1,) * (rank - x.rank) + x.shape), order)
        for x in node.op.data_operands(node)
    ]
    return transposed(graph, rebuilt(graph, node, op, operands, "transposed"), inverse(order))


def _common_factors(first: Shape, second: Shape) -> tuple[list[int], list[list[int]], list[list[int]]] | None:
    """The finest shape that both shapes are merged from, and for each shape which factors each axis holds."""
    ends = [list(itertools.accumulate(shape, operator.mul, initial=1)) for shape in (first, second)]
    cuts = sorted({*ends[0], *ends[1]}, key=most)
    factors = [exact_quotient(later, earlier) for earlier, later in itertools.pairwise(cuts)]
    if None in factors:
        return None
    held = [[list(range(cuts.index(a), cuts.index(b))) for a, b in itertools.pairwise(each)] for each in ends]
    return list(filter(None, factors)), held[0], held[1]


def _sunk_through_reshape(graph: Rewrite, node: Node, wanted: Order | None) -> Tensor | None:
    (x,), shape = node.inputs, node.output.shape
    source, perm = before_transposes(graph, x, range(x.rank))
    if source is x or not x.size or (common := _common_factors(x.shape, shape)) is None:
        return None
    extents, old_axes, new_axes = common
    stored = [factor for axis in inverse(perm) for factor in old_axes[axis]]
    places = [[stored.index(factor) for factor in factors] for factors in new_axes]
    natural = tuple(sorted(range(len(shape)), key=lambda axis: places[axis][:1]))
    if not moves_data(shape, natural):
        natural = tuple(range(len(shape)))

    def steps(order: Order) -> list[int]:
        return [place for axis in order for place in places[axis]]

    free = [order for order in (wanted, natural) if order is not None and steps(order) == sorted(steps(order))]
    if free:
        order = free[0]
    elif wanted is not None and moves_data(shape, wanted) and len(extents) <= MAX_RANK:
        # Factors change places, as in a channel shuffle. That is one copy in any layout, so do it in the wanted one.
        order = wanted
        source = transposed(graph, reshaped(graph, source, permuted(extents, stored)), steps(order))
    else:
        return None
    return transposed(graph, reshaped(graph, source, permuted(shape, order)), inverse(order))


def sink_transposes(graph: Graph) -> Graph:
    """Afterwards a convolutional network has Transposes only where it meets the user's layout."""
    wanted = _wanted_orders(graph)

    def rule(new: Rewrite, node: Node) -> Tensor | None:
        if isinstance(node.op, Transpose):
            return transposed(new, node.inputs[0], node.op.perm)
        if isinstance(node.op, Reshape) and not (node.op.is_pointwise(node) and relabels(node)):
            sunk = _sunk_through_reshape(new, node, wanted.get(node.output))
            return sunk or reshaped(new, node.inputs[0], node.output.shape)
        return _sunk_through_operator(new, node, wanted.get(node.output))

    return apply(graph, rule)
