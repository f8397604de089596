"""Operators that work from each element's own index, so that no table of indices is stored."""

from collections.abc import Sequence

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.base import Indexed, Type, same_elements, with_extent
from opkiln.schedules.addressing import unravel
from opkiln.schedules.deferred import tirx
from opkiln.schedules.expressions import Names
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sizes import Shape

LONGEST_TABLE = 2**14  # elements; a shorter one stays in the cache, and what follows from it is folded at build time


class Positions(Indexed, key="Positions(shape, steps)"):
    """The sum of each element's index times `steps`, as int32.

    Its input is not read. It is what the positions are for, so that they become a constant only where that is one.
    """

    shape: Shape
    steps: tuple[int, ...]

    def infer(self, subject: Tensor) -> Type:
        return Type(self.shape, "int32")

    def reference(self, node: Node, subject: np.ndarray) -> np.ndarray:
        axes = zip(np.indices(self.shape, np.int32, sparse=True), self.steps, strict=True)
        return np.broadcast_to(sum(index * step for index, step in axes if step), self.shape)

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        return sum((i * step for i, step in zip(index, self.steps, strict=False)), tirx.const(0, "int32"))


def indices_along(graph: Graph, subject: Tensor, axis: int, extent: int | None = None) -> Tensor:
    """The index along an axis, in the subject's shape or with another extent there. Elementwise readers fuse it."""
    shape = subject.shape if extent is None else with_extent(subject.shape, axis, extent)
    return graph.add(Positions(shape, tuple(int(each == axis) for each in range(subject.rank))), subject)


def diagonals(graph: Graph, subject: Tensor) -> Tensor:
    """Each element's column less its row, in a stack of matrices."""
    return graph.add(Positions(subject.shape, (*[0] * (subject.rank - 2), -1, 1)), subject)


class TakeAlong(Indexed, key="TakeAlong(axis)"):
    """(x, indices), as `np.take_along_axis`, for indices that are known to lie within the axis."""

    axis: int

    def infer(self, x: Tensor, indices: Tensor) -> Type:
        return same_elements(x, indices.shape)

    def reference(self, node: Node, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return np.take_along_axis(x, indices, self.axis)

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        x, indices = operands
        # A kernel that is checked alone is given any numbers as indices.
        position = tirx.min(tirx.max(indices(*index).astype("int32"), 0), shapes[0][self.axis] - 1)
        return x(*index[: self.axis], position, *index[self.axis + 1 :])


class Coordinates(Indexed, key="Coordinates(shape)"):
    """(row-major positions) -> their int64 indices in a shape, with a row for each axis."""

    shape: Shape

    def infer(self, positions: Tensor) -> Type:
        return Type((len(self.shape), positions.size), "int64")

    def reference(self, node: Node, positions: np.ndarray) -> np.ndarray:
        return np.stack(np.unravel_index(positions, self.shape))

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        (row, column), names = index, Names()
        *others, result = unravel(names.add(operands[0](column)), self.shape)
        for axis, value in enumerate(others):
            result = tirx.Select(tirx.EQ(tirx.convert(row), axis), value, result)
        return names.around(result.astype("int64"))
