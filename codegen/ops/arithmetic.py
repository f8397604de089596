"""The elementwise arithmetic that has an integer form of its own, and the base of operators that become tables."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant, evaluate_node
from opkiln.codegen.ops.base import Elementwise, Type, broadcast_shape, require, same_elements
from opkiln.codegen.ops.quantized import (
    Lookup,
    Requantize,
    at_scale_of,
    centered,
    centered_values,
    clamped,
    every_byte,
    quantized_bound,
    requantize,
    requantized,
)
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import encoded_floats
from opkiln.schedules.expressions import real
from opkiln.schedules.problems import Expr

FACTOR_BITS = 21  # times 9 bits, twice over, fits int32
SATURATING = 256.0  # a multiplier that takes every whole number but 0 to an end of a byte's range


def widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64) if values.dtype.kind in "fV" else values  # bfloat16 is of no kind


def with_factor(factor: float, formula: Callable[[Expr], Expr]) -> Expr:
    """A formula of a float32 constant. Zero gets a name, or TVM would make its product with NaN or infinity 0."""
    value, name = real(float(np.float32(factor))), tirx.Var("zero", "float32")
    return formula(value) if np.float32(factor) else tirx.Let(name, value, formula(name))


def _looked_up(graph: Graph, node: Node, x: Tensor) -> Tensor:
    """A node whose inputs are bytes `x` and single constants, as a table."""
    values = [every_byte(t.dtype) if t is x else np.asarray(t.data).ravel() for t in node.inputs]
    flat = tuple(replace(t, shape=value.shape) for t, value in zip(node.inputs, values, strict=True))
    table = constant(evaluate_node(replace(node, inputs=flat), values), name=f"{node.name}/table")
    return graph.add(Lookup(), x, table, like=node.output)


class Unary(Elementwise):
    """A real function of one input. On a quantized tensor it becomes a table, made at build time."""

    rescales = True

    @abstractmethod
    def function(self, x: np.ndarray, /) -> np.ndarray:
        """The numpy reference. Floats arrive as float64."""

    def reference(self, node: Node, values: np.ndarray) -> np.ndarray:
        (x,), y = node.inputs, node.output
        if x.quant is None:
            return self.function(widened(values))
        results = self.function(centered_values(values, x) * np.float64(x.quant.scale))
        levels = np.rint(np.nan_to_num(results) / np.float64(y.affine.scale)) + y.affine.zero_point
        return np.clip(levels, *y.dtype.limits)

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        return _looked_up(graph, node, node.inputs[0]) if node.inputs[0].quant else None


class HardSwish(Unary, key="HardSwish(alpha, beta)"):
    alpha: float = 1 / 6
    beta: float = 0.5

    def function(self, x: np.ndarray) -> np.ndarray:
        # Dividing keeps x / 6 exact where the tables of quantized models expect it to be.
        return x * np.clip(x / np.divide(1, self.alpha) + self.beta, 0, 1)

    def expression(self, x: Expr) -> Expr:
        beta = real(float(np.float32(self.beta)))
        return with_factor(self.alpha, lambda alpha: hard_swish(x, alpha, beta))


def hard_swish(x: Expr, alpha: Expr, beta: Expr) -> Expr:
    """Clamping between the product and the sum rules out FMA.

    Quantizers often leave this operator in float, and the integers after it then keep their bits on every target.
    """
    return x * (clamped(x * alpha, real(0) - beta, real(1) - beta) + beta)


class HardSigmoid(Unary, key="HardSigmoid(alpha, beta)"):
    alpha: float
    beta: float

    def function(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x * self.alpha + self.beta, 0, 1)

    def expression(self, x: Expr) -> Expr:
        return with_factor(self.alpha, lambda alpha: clamped(x * alpha + real(self.beta), real(0), real(1)))


class Clamp(Elementwise, key="Clamp(low, high)"):
    """min(max(x, low), high). The bounds are real values, also for a quantized tensor; ReLU is Clamp(0)."""

    low: float = -np.inf
    high: float = np.inf
    is_exact = rescales = True

    def bounds(self, y: Tensor) -> tuple[Any, Any]:
        """In the numbers that `y` stores."""
        if y.quant:
            return quantized_bound(self.low, y), quantized_bound(self.high, y)
        return self._representable(y.dtype)

    def _representable(self, dtype: DType) -> tuple[Any, Any]:
        if dtype.is_float:
            return self.low, self.high
        least, most = dtype.limits
        low, high = (int(min(max(bound, least), most)) for bound in (self.low, self.high))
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
        bounds = (constant(bound, y.dtype) for bound in self.bounds(y))
        return graph.add(Clip(), at_scale_of(graph, x, y), *bounds, like=y)

    def expression(self, x: Expr) -> Expr:
        dtype = DType.of(x)
        low, high = (tirx.const(bound, dtype) for bound in self._representable(dtype))
        if self.high == np.inf and dtype.is_float:
            return tirx.Select(x < low, low, x)
        return clamped(x, low, high)


class Clip(Elementwise, key="Clip"):
    """(x, low, high) with the bounds as tensors, in the numbers that x stores."""

    is_exact = True

    def reference(self, node: Node, x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(x, low), high)

    def expression(self, x: Expr, low: Expr, high: Expr) -> Expr:
        return clamped(x, low, high)


class Cast(Elementwise, key="Cast(dtype)"):
    """Converts the stored numbers as C does, and drops any quantization.

    A float that the integer type cannot hold gives the nearest limit, and NaN the largest, as in LiteRT.
    """

    dtype: str
    fits: bool = False  # every value is known to be in range, so none is checked
    is_exact = is_idle_on_same_type = True

    @property
    def jumps(self) -> bool:
        return not DType(self.dtype).is_float

    def _saturates(self, source: DType) -> bool:
        return source.is_float and DType(self.dtype).is_integer and not self.fits

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        if not self._saturates(DType(x.dtype.name)):
            return x.astype(self.dtype)
        (least, most), x = DType(self.dtype).limits, widened(x)
        below = x < float(most + 1)  # a power of two, so exact
        return np.where(below, np.where(below, np.maximum(x, least), 0).astype(self.dtype), most)

    def encoded(self, node: Node, x: np.ndarray) -> object:
        source = node.inputs[0].dtype
        return encoded_floats(x) if self.dtype == DType.float32 and source.is_float and source.bits == 16 else None

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        (x,) = node.inputs
        if x.dtype == DType.bfloat16:
            return graph.add(self, graph.add(_FromBfloat16(), x), like=node.output)
        if self.dtype == DType.bfloat16:
            return graph.add(ToBfloat16(), graph.add(Cast("float32"), x), like=node.output)
        return None

    def expression(self, x: Expr) -> Expr:
        source, target = DType.of(x), DType(self.dtype)
        if target.kind == "bool":  # past a cast, since TVM's "not equal" is false for NaN
            return tirx.EQ(tirx.EQ(x, tirx.const(0, source)).astype("uint8"), tirx.const(0, "uint8"))
        if not self._saturates(source):
            return x.astype(target)
        (least, most), x = target.limits, x.astype("float32") if source.bits < 32 else x
        low, high, end = (tirx.const(float(bound), DType.of(x)) for bound in (least, most, most + 1))
        if target.bits < np.finfo(DType.of(x)).nmant:  # both limits are floats, so a minimum and a maximum do it all
            held = tirx.Select(x < high, x, high)
            return tirx.Select(held > low, held, low).astype(target)
        held = tirx.Select(x < end, tirx.Select(x < low, low, x), low)
        return tirx.Select(x < end, held.astype(target), tirx.max_value(target))


class _FromBfloat16(Elementwise, key="FromBfloat16"):
    """Kernels see only its bits, which are the upper half of a float32's."""

    dtype, is_exact = DType.float32, True

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return x

    def expression(self, bits: Expr) -> Expr:
        return tirx.reinterpret("float32", bits.astype("uint32") << tirx.const(16, "uint32"))


class ToBfloat16(Elementwise, key="ToBfloat16"):
    """Ties go to even, and NaN stays NaN."""

    dtype, is_exact = DType.bfloat16, True

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return x

    def expression(self, x: Expr) -> Expr:
        size = (bits := tirx.reinterpret("int32", x)) & 0x7FFFFFFF
        rounded = tirx.Select(size > 0x7F800000, 0x7FC0, tirx.min(size, 0x7F800000) + 0x7FFF + (size >> 16 & 1) >> 16)
        return (rounded | bits >> 16 & 0x8000).astype("uint16")


class Binary(Elementwise):
    def infer(self, a: Tensor, b: Tensor) -> Type:
        require(a.dtype == b.dtype or (a.quant and b.quant), f"its inputs are {a.dtype} and {b.dtype}")
        return same_elements(a, broadcast_shape(a, b))


class Arithmetic(Binary):
    """Quantized, it rounds an exact result once. With one constant value that is a function of one byte."""

    function: ClassVar[np.ufunc]
    rescales = True

    @abstractmethod
    def exact(self, node: Node, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, Any]:
        """From centered values: whole numbers, and the multiplier that takes them to the output's steps."""

    @abstractmethod
    def exact_nodes(self, graph: Graph, node: Node) -> tuple[Tensor, Any]: ...

    def reference(self, node: Node, *values: np.ndarray) -> np.ndarray:
        if node.output.quant is None:
            return self.function(*values)
        return requantize(*self.exact(node, *map(centered_values, values, node.inputs)), node.output)

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        if node.output.quant is None:
            return None
        varying = [t for t in node.inputs if t.data is None or t.size != 1]
        if len(varying) == 1 and varying[0].shape == node.output.shape:
            return _looked_up(graph, node, varying[0])
        return requantized(graph, *self.exact_nodes(graph, node), node.output)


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


class Additive(Arithmetic):
    """a + sign * b. Quantized, both inputs are scaled by integers."""

    sign: ClassVar[int]

    def multipliers(self, node: Node) -> tuple[int, int, float]:
        step = node.output.affine.scale
        with np.errstate(over="ignore"):
            ratios = [x.affine.scale / step for x in node.inputs]
        if max(ratios) >= 2**8:
            (for_a, for_b), unit = wide_factors(node, float(step), narrow_below=2**10)
            return for_a, self.sign * for_b, min(unit / float(step), SATURATING)
        unit = 2.0 ** (FACTOR_BITS - int(np.frexp(max(ratios))[1]))
        return round(float(ratios[0]) * unit), self.sign * round(float(ratios[1]) * unit), 1 / unit

    def exact(self, node: Node, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, float]:
        for_a, for_b, multiplier = self.multipliers(node)
        return a * for_a + b * for_b, multiplier

    def exact_nodes(self, graph: Graph, node: Node) -> tuple[Tensor, float]:
        *factors, multiplier = self.multipliers(node)
        return graph.add(Add(), *scaled_terms(graph, node, factors)), multiplier


class Add(Additive, key="Add"):
    function, sign = np.add, 1

    def expression(self, a: Expr, b: Expr) -> Expr:
        return a + b


class Sub(Additive, key="Sub"):
    function, sign = np.subtract, -1

    def expression(self, a: Expr, b: Expr) -> Expr:
        return a - b


def centered_floats(graph: Graph, node: Node) -> list[Tensor]:
    """The product of two 9-bit integers is exact in float32, where it is cheaper than in int32."""
    return [graph.add(Cast("float32"), centered(graph, x)) for x in node.inputs]


class Mul(Arithmetic, key="Mul"):
    function, rounds_one_way = np.multiply, True

    def multiplier(self, node: Node) -> np.float32:
        a, b = node.inputs
        return a.affine.scale * b.affine.scale / node.output.affine.scale

    def exact(self, node: Node, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.float32]:
        return a * b, self.multiplier(node)

    def exact_nodes(self, graph: Graph, node: Node) -> tuple[Tensor, np.float32]:
        return graph.add(self, *centered_floats(graph, node)), self.multiplier(node)

    def expression(self, a: Expr, b: Expr) -> Expr:
        return a * b
