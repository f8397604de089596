"""The addition of two int8 or uint8 tensors that each have a scale and a zero point, as models use it."""

from dataclasses import dataclass

import numpy as np

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.importers.core import keywords
from opkiln.codegen.importers.core.broadcast import GENERAL_SHAPES, MATRIX, Addition
from opkiln.codegen.importers.core.outputs import BoundedOperator
from opkiln.codegen.ops import arithmetic
from opkiln.codegen.ops.base import require
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import Shape


@dataclass(frozen=True, kw_only=True)
class ScaledAdd(Addition, BoundedOperator):
    op = "add"
    dtypes = (DType.int8, DType.uint8)

    b_shape: Shape | None = None  # `shape` is a's, and by default b's too
    a_scale: float | None = None
    a_zero_point: int | None = None
    b_scale: float | None = None
    b_zero_point: int | None = None

    def check(self) -> None:
        for x in self.operands:
            ratio = keywords.scale_ratio(x, self.results[0])
            require(ratio < 2**8, f"{x.name}_scale / output_scale must be below 2^8, not {ratio:g}")

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        return self.shape, self.shape if self.b_shape is None else self.b_shape

    @property
    def operands(self) -> list[Tensor]:
        return [self._tensor(side, shape, side) for side, shape in zip("ab", self.shapes, strict=True)]

    def add_nodes(self, graph: Graph, a: Tensor, b: Tensor) -> list[Tensor]:
        return [self._clamped(graph, graph.add(arithmetic.Add(), a, b, like=self.results[0]))]

    def parameters(self) -> list[np.ndarray]:
        node = self.example_node()
        for_a, for_b, multiplier = arithmetic.Add().multipliers(node)
        bias = -(for_a * node.inputs[0].affine.zero_point + for_b * node.inputs[1].affine.zero_point)
        integers = (np.array(value, np.int32) for value in (for_a, for_b, bias))
        return [*integers, *self._rounding_parameters(multiplier)]

    def general_graphs(self) -> list[Graph]:
        def nodes(
            graph: Graph, a: Tensor, b: Tensor, for_a: Tensor, for_b: Tensor, bias: Tensor, *rest: Tensor
        ) -> Tensor:
            a, b = (
                graph.add(arithmetic.Mul(), graph.add(arithmetic.Cast("int32"), x), factor)
                for x, factor in ((a, for_a), (b, for_b))
            )
            return self._rounded(graph, graph.add(arithmetic.Add(), a, graph.add(arithmetic.Add(), b, bias)), *rest)

        return [self._general_graph(MATRIX, [*shapes], nodes) for shapes in GENERAL_SHAPES]
