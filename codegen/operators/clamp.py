"""min(max(x, min), max) on the stored numbers. NaN stays NaN."""

from dataclasses import dataclass

import numpy as np

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.operators import keywords
from opkiln.codegen.operators.base import port
from opkiln.codegen.operators.formulas import Applied, uniforms
from opkiln.codegen.operators.launches import Launch, pointers
from opkiln.codegen.operators.rows import RowOperator
from opkiln.codegen.ops import arithmetic
from opkiln.codegen.ops.quantized import clamped
from opkiln.codegen.program import Port
from opkiln.codegen.sizes import product
from opkiln.schedules.sized_problems import Operand, SizedElementwise


@dataclass(frozen=True, kw_only=True)
class Clamp(RowOperator):
    op = "clamp"

    min: float | None = None
    max: float | None = None

    def check(self) -> None:
        super().check()
        keywords.stored_bounds(self.dtype, self.min, self.max)

    @property
    def bounds(self) -> tuple[float, float]:
        return keywords.stored_bounds(self.dtype, self.min, self.max)

    @property
    def inputs(self) -> list[Port]:
        return [port("x", self.dtype, self.shape, stride=self.strides[0])]

    @property
    def outputs(self) -> list[Port]:
        return [port("y", self.dtype, self.shape, stride=self.strides[1])]

    def add_nodes(self, graph: Graph, x: Tensor) -> list[Tensor]:
        if x.quant:  # for which `Clamp` would take the bounds as real values
            return [graph.add(arithmetic.Clip(), x, *map(constant, self.constants()))]
        return [graph.add(arithmetic.Clamp(*self.bounds), x)]

    def constants(self) -> list[np.ndarray]:
        return [np.array(bound, self.dtype) for bound in self.bounds]

    def launches(self) -> list[Launch]:
        operands = (Operand(self.dtype, "rows"), *uniforms(self.constants()))
        is_dense = self.strides == (self.columns, self.columns)
        extents = (1, product(self.shape)) if is_dense else (product(self.shape[:-1]), self.columns)
        workload = SizedElementwise(Applied(clamped), operands, self.dtype)
        return [Launch(workload, pointers(1, 2), (*extents, 0, *self.strides))]
