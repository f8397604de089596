"""Operators that compare each element with the others along some axes. All are composites over reductions."""

from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Graph, Node, Quant, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Cast, Mul, Sub, widened
from opkiln.codegen.ops.base import AlongAxis, Op, Order, Type, require
from opkiln.codegen.ops.functions import Exp, Log1p, Reciprocal, Rsqrt
from opkiln.codegen.ops.logic import Compare, Div, Where
from opkiln.codegen.ops.pooling import Mean, Reduce
from opkiln.codegen.ops.quantized import Lookup, requantize, requantized


def _below_maximum(graph: Graph, x: Tensor, axis: int) -> Tensor:
    return graph.add(Sub(), x, graph.add(Reduce("max", (axis,)), x))


class Exponential(AlongAxis):
    """Each element's share of the exponentials along the axis."""

    @property
    def normalized_axes(self) -> tuple[int, ...]:
        return (self.axis,)

    def check(self, x: Tensor, name: str) -> None:
        require(0 <= self.axis < x.rank, f"axis {self.axis} is outside {x.shape}")
        fits = x.dtype in ("float32", "float64") or (x.quant and self.rescales)
        require(fits, f"cannot take the {name} of {x.dtype}")


class Softmax(Exponential):
    """Of beta * x. Quantized, the exponentials are a table of 30-bit integers, and their sum is exact."""

    beta: float = 1.0
    rescales = True

    def infer(self, x: Tensor) -> Type:
        self.check(x, "softmax")
        require(self.beta >= 0, f"beta is {self.beta}, but must not be negative")
        return Type(x.shape, x.dtype, Quant.of(1 / 256, x.dtype.limits[0]) if x.quant else None)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        below = x - x.astype(np.float64).max(self.axis, keepdims=True, initial=-np.inf)
        if node.output.quant is None:
            weights = np.exp(below * self.beta)
            return weights / weights.sum(self.axis, keepdims=True)
        weights = np.rint(2.0**30 * np.exp(below * np.float64(node.inputs[0].affine.scale) * self.beta))
        total = weights.astype(np.int64).sum(self.axis, keepdims=True).astype(np.float32)
        return requantize(weights, np.float32(1) / node.output.affine.scale / total, node.output)

    def expand(self, graph: Graph, node: Node) -> Tensor:
        (x,) = node.inputs
        if x.quant:
            return self._in_integers(graph, x, node.output)
        below = _below_maximum(graph, x, self.axis)
        if self.beta != 1:
            below = graph.add(Mul(), below, constant(self.beta, x.dtype))
        weights = graph.add(Exp(), below)
        share = graph.add(Reciprocal(), graph.add(Reduce("sum", (self.axis,)), weights))
        return graph.add(Mul(), weights, share, like=node.output)

    def _in_integers(self, graph: Graph, x: Tensor, y: Tensor) -> Tensor:
        largest, value = (graph.add(Cast("int16"), t) for t in (graph.add(Reduce("max", (self.axis,)), x), x))
        distance = graph.add(Cast("uint8"), graph.add(Sub(), largest, value))
        table = np.rint(2.0**30 * np.exp(-np.arange(256) * np.float64(x.affine.scale) * self.beta))
        weights = graph.add(Lookup(), distance, constant(table, "int32", f"{y.name}/table"))
        total = graph.add(Cast("float32"), graph.add(Reduce("sum", (self.axis,)), graph.add(Cast("int64"), weights)))
        return requantized(graph, weights, graph.add(Div(), constant(np.float32(1) / y.affine.scale), total), y)


class LogSoftmax(Exponential):
    def infer(self, x: Tensor) -> Type:
        self.check(x, "log-softmax")
        return Type(x.shape, x.dtype)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        below = x - widened(x).max(self.axis, keepdims=True, initial=-np.inf)
        return below - np.logaddexp.reduce(below, self.axis, keepdims=True)

    def expand(self, graph: Graph, node: Node) -> Tensor:
        below = _below_maximum(graph, node.inputs[0], self.axis)
        zero, one = (constant(value, below.dtype) for value in (0, 1))
        # The largest element's own 1 is kept out of the sum, where it would swamp the others.
        largest, total = graph.add(Compare("eq"), below, zero), Reduce("sum", (self.axis,))
        smaller = graph.add(total, graph.add(Where(), largest, zero, graph.add(Exp(), below)))
        ties = graph.add(Sub(), graph.add(total, graph.add(Cast(below.dtype), largest)), one)
        return graph.add(Sub(), below, graph.add(Log1p(), graph.add(Add(), smaller, ties)), like=node.output)


class Normalize(Op):
    """(x - mean) / sqrt(variance + epsilon): layer, instance and group normalisation, less their scale and bias."""

    axes: tuple[int, ...]
    epsilon: float
    centered: bool = True  # otherwise the mean counts as 0, as in RMS normalisation

    def infer(self, x: Tensor) -> Type:
        require(x.dtype == "float32", f"cannot normalise {x.dtype}")
        Mean(self.axes).infer(x)
        return Type(x.shape, x.dtype)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        x = widened(x)
        x = x - x.mean(self.axes, keepdims=True) if self.centered else x
        return x / np.sqrt(np.square(x).mean(self.axes, keepdims=True) + self.epsilon)

    def expand(self, graph: Graph, node: Node) -> Tensor:
        (x,) = node.inputs
        mean = graph.add(Mean(self.axes), x) if self.centered else None
        deviation = graph.add(Sub(), x, mean) if mean else x
        variance = graph.add(Mean(self.axes), graph.add(Mul(), deviation, deviation))
        factor = graph.add(Rsqrt(), graph.add(Add(), variance, constant(self.epsilon, "float32")))
        # Subtracting again is cheaper than storing the deviations.
        return graph.add(Mul(), graph.add(Sub(), x, mean) if mean else x, factor, like=node.output)

    @property
    def normalized_axes(self) -> tuple[int, ...]:
        return self.axes

    def in_order(self, node: Node, order: Order) -> Op:
        return replace(self, axes=tuple(sorted(map(order.index, self.axes))))
