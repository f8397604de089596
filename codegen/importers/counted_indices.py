"""Indices that are counted out, as positions and masks are. Whether they fit an axis is then a question of sizes."""

from collections.abc import Mapping

from opkiln.codegen.graph import Node, Tensor
from opkiln.codegen.importers.shape_tensors import elements_of, is_size
from opkiln.codegen.ops.arithmetic import Add, Cast, Mul
from opkiln.codegen.ops.base import View
from opkiln.codegen.ops.control import Restated
from opkiln.codegen.ops.movement import Broadcast, Reshape, Transpose
from opkiln.codegen.ops.positions import Positions
from opkiln.schedules.sizes import MAX_ELEMENTS, Size, least, most

_DEPTH = 12  # how far a match looks back


def rising_ends(producers: Mapping[Tensor, Node], x: Tensor, depth: int = _DEPTH) -> tuple[Size, Size] | None:
    """The first and the last element, if they are the least and the largest, and none is negative."""
    ends = _ends(producers, x, depth) if x.dtype in ("int32", "int64") and depth else None
    return ends if ends and least(ends[0]) >= 0 and most(ends[1]) <= MAX_ELEMENTS else None


def _ends(producers: Mapping[Tensor, Node], x: Tensor, depth: int) -> tuple[Size, Size] | None:
    if x.data is not None and x.size:
        first, last = x.data.item(0), x.data.item(-1)
        return (first, last) if (first, last) == (x.data.min(), x.data.max()) else None
    if x.size == 1 and is_size(size := elements_of(x).item()):
        return size, size
    if (node := producers.get(x)) is None:
        return None
    if isinstance(op := node.op, Positions) and min(op.steps) >= 0:
        return 0, sum((extent - 1) * step for extent, step in zip(op.shape, op.steps, strict=True))
    if isinstance(op, Broadcast | Cast | Reshape | Restated | Transpose):
        return rising_ends(producers, node.inputs[0], depth - 1)
    if isinstance(op, Add | Mul):
        a, b = (rising_ends(producers, each, depth - 1) for each in node.inputs)
        if a and b:
            return (a[0] + b[0], a[1] + b[1]) if isinstance(op, Add) else (a[0] * b[0], a[1] * b[1])
    return None


def source_table(producers: Mapping[Tensor, Node], x: Tensor) -> Tensor:
    """What `x` is a view of, such as the constant from which an encoder slices its positions."""
    while (node := producers.get(x)) and isinstance(node.op, View):
        x = node.inputs[0]
    return x
