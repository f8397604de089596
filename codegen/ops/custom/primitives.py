"""The primitives that stages need beside the elementwise operators."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Node, Tensor, evaluate_node
from opkiln.codegen.ops.base import Indexed, Op, Order, Steps, Strided, Type, View, permuted, same_elements
from opkiln.codegen.ops.custom.evaluation import combined, element_or_zero
from opkiln.codegen.ops.custom.indices import Line
from opkiln.schedules.addressing import offset
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import Names
from opkiln.schedules.problems import Combiner, Expr, Reader, TileSchedule
from opkiln.schedules.sizes import Shape, Size

Lines = tuple[Line, ...]  # one for each axis of a tensor that is read


def strided(source: Strided, lines: Lines, rank: int) -> Strided:
    """Where such a read lies, over the axes of its lines."""
    strides = tuple(offset([line.slopes[axis] for line in lines], source.strides) for axis in range(rank))
    return Strided(source.offset + offset([line.start for line in lines], source.strides), strides)


def _along(x: np.ndarray, lines: Lines, index: Sequence[np.ndarray]) -> np.ndarray:
    moved = ([i * slope for i, slope in zip(index, line.slopes, strict=True) if slope] for line in lines)
    return np.asarray(x[tuple(sum(moves, line.start) for line, moves in zip(lines, moved, strict=True))])


class Restrided(View):
    """Any view at all: shifted, reversed, diagonal or of overlapping windows."""

    shape: Shape
    lines: Lines

    def infer(self, x: Tensor) -> Type:
        return same_elements(x, self.shape)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(_along(x, self.lines, np.indices(self.shape, sparse=True)), self.shape)

    def view(self, source: Strided, shape: Shape) -> Strided:
        return strided(source, self.lines, len(self.shape))

    def in_order(self, node: Node, order: Order) -> Op | None:
        if len(self.lines) != len(order):
            return None
        lines = tuple(replace(line, slopes=permuted(line.slopes, order)) for line in permuted(self.lines, order))
        return Restrided(permuted(self.shape, order), lines)


class Pick(Indexed, key="Pick(shape, axes)"):
    """(x, *indices) -> an element of x, or 0 outside it. Indices have the output's rank, and broadcast.

    Each axis of x follows the axis of the output that `axes` names, or else the next tensor of indices.
    """

    shape: Shape
    axes: tuple[int | None, ...]

    def infer(self, x: Tensor, *indices: Tensor) -> Type:
        return Type(self.shape, x.dtype)

    def reference(self, node: Node, x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        given, own = iter(indices), np.indices(self.shape, sparse=True)
        index = [next(given) if axis is None else own[axis] for axis in self.axes]
        return np.broadcast_to(element_or_zero(x, index), self.shape)

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        given, names, held, inside = zip(operands[1:], shapes[1:], strict=True), Names(), [], []
        for axis, extent in zip(self.axes, shapes[0], strict=True):
            if axis is not None:
                held.append(index[axis])
                continue
            read, shape = next(given)
            own = (0 if isinstance(n, int) and n == 1 else i for i, n in zip(index, shape, strict=True))
            wanted = read(*own)
            held.append(names.add(tirx.min(tirx.max(wanted, 0), extent - 1).astype("int32")))
            inside.append(tirx.EQ(held[-1].astype(DType.of(wanted)), wanted))
        value = operands[0](*held)
        return names.around(tirx.Select(tirx.all(*inside), value, tirx.const(0, DType.of(value))))


class Contract(Op):
    """Combines a formula of strided reads over `extents`, without storing its terms."""

    combiner: Combiner
    shape: Shape
    extents: Shape
    reads: tuple[Lines, ...]  # over `shape` and then `extents`
    steps: Steps
    result_type: DType
    schedules: tuple[TileSchedule, ...] = ()  # the last for a machine counts

    @property
    def is_exact(self) -> bool:
        return self.combiner in ("max", "min") and all(op.is_exact for op, _ in self.steps)

    def infer(self, *operands: Tensor) -> Type:
        return Type(self.shape, self.result_type)

    def multiply_adds(self, node: Node) -> Size:
        return math.prod((*self.shape, *self.extents)) if self.extents else 0

    def reference(self, node: Node, *operands: np.ndarray) -> np.ndarray:
        def terms(*index: np.ndarray) -> np.ndarray:
            values = [_along(x, lines, index) for x, lines in zip(operands, self.reads, strict=True)]
            for op, arguments in self.steps:
                given = tuple(Tensor("value", (), DType.of_array(values[i])) for i in arguments)
                step = Node("step", op, given, Tensor("result", (), DType(op.infer(*given).dtype)))
                values.append(evaluate_node(step, [values[i] for i in arguments]))
            return values[-1]

        return combined(self.combiner, self.shape, self.extents, self.result_type, terms)
