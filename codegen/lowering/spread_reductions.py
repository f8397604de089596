"""A long reduction with few results as two, so that the first fills a GPU. The order of the sums is still fixed."""

import math
from dataclasses import replace

from opkiln.codegen.graph import Node, Rewrite, Tensor
from opkiln.codegen.ops.base import with_extent
from opkiln.codegen.ops.movement import Concat, Reshape, Slice
from opkiln.codegen.ops.pooling import Reduce
from opkiln.schedules.cuda.reduction import parts_to_fill_device
from opkiln.schedules.sizes import is_open, typical


def spread_reduction(graph: Rewrite, node: Node) -> Tensor | None:
    """The longest axis is cut into equal parts. What they leave over is one more."""
    if not isinstance(op := node.op, Reduce) or not op.axes or (op.ordered and node.output.dtype.is_float):
        return None
    (x,) = node.inputs
    axis = max(op.axes, key=lambda axis: typical(x.shape[axis]))
    extent, count = x.shape[axis], typical(math.prod(x.shape[each] for each in op.axes))
    is_row = all(x.shape[each] == 1 for each in range(max(op.axes) + 1, x.rank))
    parts = min(parts_to_fill_device(typical(node.output.size), count, is_row), typical(extent))
    if parts < 2:
        return None
    if not is_open(extent):
        parts = next((each for each in range(parts, parts // 2, -1) if extent % each == 0), parts)
    length = extent // parts
    cut = Reshape(with_extent(x.shape, axis, parts, length))
    within = replace(op, axes=tuple(each + (each >= axis) for each in op.axes))
    totals = graph.add(within, graph.add(cut, graph.add(Slice(axis, 0, parts * length), x)))
    totals = graph.add(Reshape(with_extent(node.output.shape, axis, parts)), totals)
    if (rest := extent - parts * length) != 0:
        totals = graph.add(Concat(axis), totals, graph.add(op, graph.add(Slice(axis, parts * length, rest), x)))
    return graph.add(replace(op, axes=(axis,)), totals, like=node.output)
