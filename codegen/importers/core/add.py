"""The addition of two int8 or uint8 tensors that each have a scale and a zero point, as models use it."""

import math
from dataclasses import dataclass

import numpy as np

from opkiln.codegen.graph import Graph, Quant, Tensor
from opkiln.codegen.importers.core import keywords
from opkiln.codegen.importers.core.broadcast import GENERAL_SHAPES, MATRIX, Addition
from opkiln.codegen.importers.core.rounding import rounded, rounding_parameters
from opkiln.codegen.ops import arithmetic
from opkiln.codegen.ops.base import require
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import Shape


@dataclass(frozen=True, kw_only=True)
class ScaledAdd(Addition):
    op = "add"
    dtypes = (DType.int8, DType.uint8)

    b_shape: Shape | None = None  # `shape` is a's, and by default b's too
    a_scale: float | None = None
    a_zero_point: int | None = None
    b_scale: float | None = None
    b_zero_point: int | None = None
    output_scale: float | None = None
    output_zero_point: int | None = None
    output_min: float | None = None
    output_max: float | None = None

    def check(self) -> None:
        keywords.real_bounds("output_", self.output_min, self.output_max)
        for side in "ab":
            ratio = keywords.scale_ratio(self._quant(side), self._quant("output"))
            require(ratio < 2**8, f"{side}_scale / output_scale must be below 2^8, not {ratio:g}")

    def _quant(self, tensor: str) -> Quant:
        scale, zero_point = getattr(self, f"{tensor}_scale"), getattr(self, f"{tensor}_zero_point")
        quant = keywords.quantization(tensor, self.dtype, scale, zero_point)
        assert quant is not None
        return quant

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        return self.shape, self.shape if self.b_shape is None else self.b_shape

    @property
    def bounds(self) -> tuple[float, float]:
        return keywords.real_bounds("output_", self.output_min, self.output_max)

    @property
    def operands(self) -> list[Tensor]:
        sides = zip("ab", self.shapes, strict=True)
        return [Tensor(side, shape, self.dtype, self._quant(side)) for side, shape in sides]

    @property
    def results(self) -> list[Tensor]:
        return [Tensor("y", self.sum_shape, self.dtype, self._quant("output"))]

    def add_nodes(self, graph: Graph, a: Tensor, b: Tensor) -> list[Tensor]:
        y = graph.add(arithmetic.Add(), a, b, like=self.results[0])
        return [y if self.bounds == (-math.inf, math.inf) else graph.add(arithmetic.Clamp(*self.bounds), y)]

    def parameters(self) -> list[np.ndarray]:
        node = self.example_node()
        for_a, for_b, multiplier = arithmetic.Add().multipliers(node)
        bias = -(for_a * self._quant("a").zero_point + for_b * self._quant("b").zero_point)
        integers = (np.array(value, np.int32) for value in (for_a, for_b, bias))
        return [*integers, *rounding_parameters(multiplier, node.output, self.bounds)]

    def general_graphs(self) -> list[Graph]:
        def nodes(
            graph: Graph, a: Tensor, b: Tensor, for_a: Tensor, for_b: Tensor, bias: Tensor, *rest: Tensor
        ) -> Tensor:
            a, b = (
                graph.add(arithmetic.Mul(), graph.add(arithmetic.Cast("int32"), x), factor)
                for x, factor in ((a, for_a), (b, for_b))
            )
            return rounded(
                graph, self.dtype, graph.add(arithmetic.Add(), a, graph.add(arithmetic.Add(), b, bias)), *rest
            )

        return [self._general_graph(MATRIX, [*shapes], nodes) for shapes in GENERAL_SHAPES]
