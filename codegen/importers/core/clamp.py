"""min(max(x, min), max) on the stored numbers. NaN stays NaN."""

import math
from dataclasses import dataclass

import numpy as np

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.importers.core import keywords
from opkiln.codegen.importers.core.base import GeneralCall
from opkiln.codegen.importers.core.rows import RowOperator
from opkiln.codegen.ops import arithmetic
from opkiln.schedules.sizes import dimensions


@dataclass(frozen=True, kw_only=True)
class Clamp(RowOperator):
    op = "clamp"

    min: float | None = None
    max: float | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        return keywords.stored_bounds(self.dtype, self.min, self.max)

    def add_nodes(self, graph: Graph, x: Tensor) -> list[Tensor]:
        if x.quant:  # for which `Clamp` would take the bounds as real values
            return [graph.add(arithmetic.Clip(), x, *map(constant, self.parameters()))]
        return [graph.add(arithmetic.Clamp(*self.bounds), x)]

    def parameters(self) -> list[np.ndarray]:
        return [np.array(bound, self.dtype) for bound in self.bounds]

    def general_graphs(self) -> list[Graph]:
        rows, columns, x_stride, y_stride = dims = dimensions("rows", "columns", "x_stride", "y_stride")

        def nodes(graph: Graph, *inputs: Tensor) -> Tensor:
            return graph.add(arithmetic.Clip(), *inputs)

        return [self._general_graph(dims, [(rows, columns)], nodes, x0=(x_stride, 1), y=(y_stride, 1))]

    def general_calls(self) -> list[GeneralCall]:
        extents = (math.prod(self.shape[:-1]), self.columns) if self.strides else (1, math.prod(self.shape))
        return [GeneralCall(0, (*extents, *self.row_strides))]
