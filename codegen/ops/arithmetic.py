"""The elementwise arithmetic that has an integer form of its own, and the base of operators that become tables."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant, evaluate_node
from opkiln.codegen.ops.base import Elementwise, Type, broadcast_shape, require, same_elements
from opkiln.codegen.ops.quantized import (
    Lookup,
    Requantize,
    centered,
    centered_values,
    clamped,
    every_byte,
    quantized_bound,
    requantize,
    requantized,
)
from opkiln.schedules.deferred import tirx
from opkiln.schedules.problems import Expr, dtype_of

FACTOR_BITS = 21  # times 9 bits, twice over, fits int32
SATURATING = 256.0  # a multiplier that takes every whole number but 0 to an end of a byte's range


def widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64) if values.dtype.kind == "f" else values


def with_factor(factor: float, formula: Callable[[Expr], Expr]) -> Expr:
    """A formula of a float32 constant. Zero gets a name, or TVM would make its product with NaN or infinity 0."""
    value, name = tirx.const(float(np.float32(factor)), "float32"), tirx.Var("zero", "float32")
    return formula(value) if np.float32(factor) else tirx.Let(name, value, formula(name))


@dataclass(frozen=True)
class Unary(Elementwise):
    """A real function of one input. On a quantized tensor it becomes a table, made at build time."""

    @abstractmethod
    def function(self, x: np.ndarray) -> np.ndarray:
        """The numpy reference. Floats arrive as float64."""

    def reference(self, node: Node, values: np.ndarray) -> np.ndarray:
        (x,), y = node.inputs, node.output
        if x.quant is None:
            return self.function(widened(values))
        real = self.function(centered_values(values, x) * np.float64(x.quant.scale))
        limits = np.iinfo(y.dtype)
        levels = np.rint(np.nan_to_num(real) / np.float64(y.affine.scale)) + y.affine.zero_point
        return np.clip(levels, limits.min, limits.max)

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        (x,) = node.inputs
        if x.quant is None:
            return None
        table = constant(evaluate_node(node, [every_byte(x.dtype)]), name=f"{node.name}/table")
        return graph.add(Lookup(), x, table, like=node.output)


@dataclass(frozen=True)
class HardSwish(Unary, key="HardSwish(alpha, beta)"):
    alpha: float = 1 / 6
    beta: float = 0.5

    def function(self, x: np.ndarray) -> np.ndarray:
        # Dividing keeps x / 6 exact where the tables of quantized models expect it to be.
        return x * np.clip(x / np.divide(1, self.alpha) + self.beta, 0, 1)

    def expression(self, x: Expr) -> Expr:
        beta = tirx.const(float(np.float32(self.beta)), "float32")
        return with_factor(self.alpha, lambda alpha: hard_swish(x, alpha, beta))


def hard_swish(x: Expr, alpha: Expr, beta: Expr) -> Expr:
    """Clamping between the product and the sum rules out FMA.

    Quantizers often leave this operator in float, and the integers after it then keep their bits on every target.
    """
    low, high = (tirx.const(bound, "float32") - beta for bound in (0, 1))
    return x * (clamped(x * alpha, low, high) + beta)


@dataclass(frozen=True)
class HardSigmoid(Unary, key="HardSigmoid(alpha, beta)"):
    alpha: float
    beta: float

    def function(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x * self.alpha + self.beta, 0, 1)

    def expression(self, x: Expr) -> Expr:
        beta, zero, one = (tirx.const(value, "float32") for value in (self.beta, 0, 1))
        return with_factor(self.alpha, lambda alpha: clamped(x * alpha + beta, zero, one))


@dataclass(frozen=True)
class Clamp(Elementwise, key="Clamp(low, high)"):
    """min(max(x, low), high). The bounds are real values, also for a quantized tensor; ReLU is Clamp(0)."""

    low: float = -np.inf
    high: float = np.inf

    def bounds(self, y: Tensor) -> tuple[Any, Any]:
        """In the numbers that `y` stores."""
        if y.quant:
            return quantized_bound(self.low, y), quantized_bound(self.high, y)
        return self._representable(y.dtype)

    def _representable(self, dtype: str) -> tuple[Any, Any]:
        if dtype.startswith("float"):
            return self.low, self.high
        limits = np.iinfo(dtype)
        low, high = (int(min(max(bound, limits.min), limits.max)) for bound in (self.low, self.high))
        return low, high

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        if node.output.quant:
            x = Requantize().reference(node, x)
        low, high = self.bounds(node.output)
        return np.minimum(np.maximum(x, low), high)

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        (x,), y = node.inputs, node.output
        if y.quant is None:
            return None
        if (x.dtype, x.quant) != (y.dtype, y.quant):
            x = graph.add(Requantize(), x, like=y)
        return graph.add(Clip(), x, *(constant(bound, y.dtype) for bound in self.bounds(y)), like=y)

    def expression(self, x: Expr) -> Expr:
        dtype = dtype_of(x)
        low, high = (tirx.const(bound, dtype) for bound in self._representable(dtype))
        if self.high == np.inf and dtype.startswith("float"):
            return tirx.Select(x < low, low, x)
        return clamped(x, low, high)


@dataclass(frozen=True)
class Clip(Elementwise, key="Clip"):
    """(x, low, high) with the bounds as tensors, in the numbers that x stores."""

    def reference(self, node: Node, x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(x, low), high)

    def expression(self, x: Expr, low: Expr, high: Expr) -> Expr:
        return clamped(x, low, high)


@dataclass(frozen=True)
class Cast(Elementwise, key="Cast(dtype)"):
    """Converts the stored numbers as C does, and drops any quantization.

    A float that the integer type cannot hold gives the nearest limit, and NaN the largest, as in LiteRT.
    """

    dtype: str
    fits: bool = False  # every value is known to be in range, so none is checked

    def infer(self, x: Tensor) -> Type:
        return Type(x.shape, self.dtype)

    def _saturates(self, source: str) -> bool:
        return source.startswith("float") and "int" in self.dtype and not self.fits

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        if not self._saturates(x.dtype.name):
            return x.astype(self.dtype)
        limits, x = np.iinfo(self.dtype), widened(x)
        below = x < float(limits.max + 1)  # a power of two, so exact
        return np.where(below, np.where(below, np.maximum(x, limits.min), 0).astype(self.dtype), limits.max)

    def expression(self, x: Expr) -> Expr:
        if self.dtype == "bool":  # past a cast, since TVM's "not equal" is false for NaN
            return tirx.EQ(tirx.EQ(x, tirx.const(0, dtype_of(x))).astype("uint8"), tirx.const(0, "uint8"))
        if not self._saturates(dtype_of(x)):
            return x.astype(self.dtype)
        limits, x = np.iinfo(self.dtype), x.astype("float32") if dtype_of(x) == "float16" else x
        low, end = (tirx.const(float(bound), dtype_of(x)) for bound in (limits.min, limits.max + 1))
        if limits.bits < np.finfo(dtype_of(x)).nmant:  # both limits are floats, so a minimum and a maximum do it all
            high = tirx.const(float(limits.max), dtype_of(x))
            held = tirx.Select(x < high, x, high)
            return tirx.Select(held > low, held, low).astype(self.dtype)
        held = tirx.Select(x < end, tirx.Select(x < low, low, x), low)
        return tirx.Select(x < end, held.astype(self.dtype), tirx.max_value(self.dtype))


@dataclass(frozen=True)
class Binary(Elementwise):
    def infer(self, a: Tensor, b: Tensor) -> Type:
        require(a.dtype == b.dtype or (a.quant and b.quant), f"its inputs are {a.dtype} and {b.dtype}")
        return same_elements(a, broadcast_shape(a, b))


def _as_table(graph: Graph, node: Node) -> Tensor | None:
    """A quantized binary operator with one constant value is a function of one byte."""
    varying = [t for t in node.inputs if t.data is None or t.size != 1]
    if len(varying) != 1 or varying[0].shape != node.output.shape:
        return None
    values = [every_byte(t.dtype) if t is varying[0] else np.asarray(t.data).ravel() for t in node.inputs]
    flat = tuple(replace(t, shape=value.shape) for t, value in zip(node.inputs, values, strict=True))
    table = constant(evaluate_node(replace(node, inputs=flat), values), name=f"{node.name}/table")
    return graph.add(Lookup(), varying[0], table, like=node.output)


def wide_factors(node: Node, step: float, narrow_below: int = 0) -> tuple[list[int], float]:
    """The input scales as whole numbers, and their unit, for a sum whose output counts in much smaller steps.

    One step of a mask of -1e9 saturates the output whatever the other input is. It is cut to one that just does.
    """
    scales = [float(x.affine.scale) for x in node.inputs]
    largest = min(max(scales), saturating := 256 * (min(scales) + step))
    # Only the other factor's error counts then, so int32 does for some steps more. float64 holds 43 + 9 + 1 bits.
    bits = FACTOR_BITS if largest == saturating < narrow_below * step else 43
    unit = 2.0 ** (int(np.frexp(largest)[1]) - bits)
    return [round(min(scale, largest) / unit) for scale in scales], unit


def scaled_terms(graph: Graph, node: Node, factors: Sequence[int]) -> list[Tensor]:
    """Each quantized input less its zero point, times its factor, in a type that holds their sum exactly."""
    dtype = "int32" if max(map(abs, factors)) <= 2**FACTOR_BITS else "float64"
    return [
        graph.add(Mul(), graph.add(Cast(dtype), centered(graph, x)), constant(factor, dtype))
        for x, factor in zip(node.inputs, factors, strict=True)
    ]


@dataclass(frozen=True)
class Add(Binary, key="Add"):
    """Quantized, both inputs are scaled by integers, summed exactly and rounded once."""

    def multipliers(self, node: Node) -> tuple[int, int, float]:
        step = node.output.affine.scale
        with np.errstate(over="ignore"):
            ratios = [x.affine.scale / step for x in node.inputs]
        if max(ratios) >= 2**8:
            (for_a, for_b), unit = wide_factors(node, float(step), narrow_below=2**10)
            return for_a, for_b, min(unit / float(step), SATURATING)
        unit = 2.0 ** (FACTOR_BITS - int(np.frexp(max(ratios))[1]))
        return round(float(ratios[0]) * unit), round(float(ratios[1]) * unit), 1 / unit

    def reference(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if node.output.quant is None:
            return a + b
        for_a, for_b, multiplier = self.multipliers(node)
        total = centered_values(a, node.inputs[0]) * for_a + centered_values(b, node.inputs[1]) * for_b
        return requantize(total, multiplier, node.output)

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        if node.output.quant is None:
            return None
        if table := _as_table(graph, node):
            return table
        *factors, multiplier = self.multipliers(node)
        terms = scaled_terms(graph, node, factors)
        return requantized(graph, graph.add(Add(), *terms), multiplier, node.output)

    def expression(self, a: Expr, b: Expr) -> Expr:
        return a + b


@dataclass(frozen=True)
class Sub(Add, key="Sub"):
    def multipliers(self, node: Node) -> tuple[int, int, float]:
        for_a, for_b, multiplier = super().multipliers(node)
        return for_a, -for_b, multiplier

    def reference(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a - b if node.output.quant is None else super().reference(node, a, b)

    def expression(self, a: Expr, b: Expr) -> Expr:
        return a - b


@dataclass(frozen=True)
class Mul(Binary, key="Mul"):
    def multiplier(self, node: Node) -> np.float32:
        a, b = node.inputs
        return a.affine.scale * b.affine.scale / node.output.affine.scale

    def reference(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if node.output.quant is None:
            return a * b
        product = centered_values(a, node.inputs[0]) * centered_values(b, node.inputs[1])
        return requantize(product, self.multiplier(node), node.output)

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        if node.output.quant is None:
            return None
        if table := _as_table(graph, node):
            return table
        # The product of two 9-bit integers is exact in float32, where it is cheaper than in int32.
        factors = (graph.add(Cast("float32"), centered(graph, x)) for x in node.inputs)
        return requantized(graph, graph.add(Mul(), *factors), self.multiplier(node), node.output)

    def expression(self, a: Expr, b: Expr) -> Expr:
        return a * b
