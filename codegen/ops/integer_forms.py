"""Operators that are two others in float, but whose quantized forms must round only once."""

import math

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.arithmetic import FACTOR_BITS, SATURATING, Cast, Mul, Sub, scaled_terms, wide_factors
from opkiln.codegen.ops.base import Op, Type, broadcast_shape, require, same_elements
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.quantized import centered, centered_values, requantize, requantized, scale_ratio
from opkiln.schedules.sizes import most


class QuantizedSquaredDifference(Op):
    """The difference is exact in small units of the larger scale, and is squared in float32."""

    def infer(self, a: Tensor, b: Tensor) -> Type:
        require(a.quant and b.quant, "both inputs must be quantized")
        return same_elements(a, broadcast_shape(a, b))

    def multipliers(self, node: Node) -> tuple[list[int], float]:
        scales, step = [float(x.affine.scale) for x in node.inputs], float(node.output.affine.scale)
        unit = max(scales) / 2**FACTOR_BITS
        factors = [round(scale / unit) for scale in scales]
        if max(scales) >= 2**5 * step**0.5:  # squaring would take the factors' errors to a tenth of a step
            factors, unit = wide_factors(node, step**0.5)
        return factors, min(unit**2 / step, SATURATING)

    def reference(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        (for_a, for_b), multiplier = self.multipliers(node)
        difference = centered_values(a, node.inputs[0]) * for_a - centered_values(b, node.inputs[1]) * for_b
        return requantize(np.square(difference.astype(np.float32)), multiplier, node.output)

    def expand(self, graph: Graph, node: Node) -> Tensor:
        factors, multiplier = self.multipliers(node)
        terms = scaled_terms(graph, node, factors)
        difference = graph.add(Cast("float32"), graph.add(Sub(), *terms))
        return requantized(graph, graph.add(Mul(), difference, difference), multiplier, node.output)


class QuantizedSum(Op):
    """The reduced axes stay, with extent 1."""

    axes: tuple[int, ...]

    def infer(self, x: Tensor) -> Type:
        require(x.quant, f"{x.name!r} has no scale and zero point")
        return Reduce("max", self.axes).infer(x)

    def reference(self, node: Node, q: np.ndarray) -> np.ndarray:
        (x,), y = node.inputs, node.output
        return requantize(centered_values(q, x).sum(self.axes, keepdims=True), scale_ratio(x, y), y)

    def expand(self, graph: Graph, node: Node) -> Tensor:
        (x,), y = node.inputs, node.output
        values = centered(graph, x)
        if most(math.prod(x.shape[axis] for axis in self.axes)) >= 2**23:  # times 9 bits
            values = graph.add(Cast("int64"), values)
        total = graph.add(Reduce("sum", self.axes), values)
        return requantized(graph, total, scale_ratio(x, y), y)
