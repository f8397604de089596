"""The keywords that give a result its scale, its zero point and its real-valued bounds."""

import math
from dataclasses import dataclass

import numpy as np

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.importers.core import keywords
from opkiln.codegen.importers.core.base import Operator
from opkiln.codegen.ops.arithmetic import Clamp
from opkiln.codegen.ops.quantized import RoundScaled, Uncenter


@dataclass(frozen=True, kw_only=True)
class BoundedOperator(Operator):
    output_scale: float | None = None
    output_zero_point: int | None = None
    output_min: float | None = None
    output_max: float | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        return keywords.real_bounds("output_", self.output_min, self.output_max)

    def _clamped(self, graph: Graph, y: Tensor) -> Tensor:
        return y if self.bounds == (-math.inf, math.inf) else graph.add(Clamp(*self.bounds), y)

    def _rounding_parameters(self, multiplier: float) -> list[np.ndarray]:
        (y,) = self.results
        zero_point = y.affine.zero_point
        low, high = (bound - zero_point for bound in Clamp(*self.bounds).bounds(y))
        return [*(np.array(value, np.float32) for value in (multiplier, low, high)), np.array(zero_point, np.int16)]

    def _rounded(self, graph: Graph, total: Tensor, *parameters: Tensor) -> Tensor:
        """The last steps of a quantized general graph."""
        *scaling, zero_point = parameters
        return graph.add(Uncenter(self.dtype), graph.add(RoundScaled(), total, *scaling), zero_point)
