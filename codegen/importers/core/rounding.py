"""The last steps of a quantized general graph, whose scale, bounds and zero point are parameters."""

import numpy as np

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.ops.arithmetic import Clamp
from opkiln.codegen.ops.quantized import RoundScaled, Uncenter


def rounding_parameters(multiplier: float | np.floating, y: Tensor, bounds: tuple[float, float]) -> list[np.ndarray]:
    zero_point = y.affine.zero_point
    low, high = (bound - zero_point for bound in Clamp(*bounds).bounds(y))
    return [*(np.array(value, np.float32) for value in (multiplier, low, high)), np.array(zero_point, np.int16)]


def rounded(graph: Graph, dtype: str, total: Tensor, *parameters: Tensor) -> Tensor:
    *scaling, zero_point = parameters
    return graph.add(Uncenter(dtype), graph.add(RoundScaled(), total, *scaling), zero_point)
