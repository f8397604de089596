"""Affine quantization: its rounding rule, and the primitives that quantized operators expand into.

Between `Center` and `Uncenter` a value is an int16 with its zero point taken off, so padding is 0 and products are
exact. Every scale and zero point reaches a kernel as data.
"""

from typing import Any

import numpy as np

from opkiln.codegen.graph import Graph, Node, Quant, Tensor, constant
from opkiln.codegen.ops.base import Elementwise, Indexed, Op, Pointwise, Type, require, same_elements
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import encoded_levels
from opkiln.schedules.problems import Expr


def centered_limits(dtype: str, zero_point: Any) -> tuple[Any, Any]:
    low, high = DType(dtype).limits
    return low - zero_point, high - zero_point


def scale_ratio(x: Tensor, y: Tensor) -> np.float32:
    """One step of `x` in steps of `y`."""
    return x.affine.scale / y.affine.scale


def requantize(accumulator: np.ndarray, multiplier: Any, y: Tensor) -> np.ndarray:
    """The reference for all quantized results: one float32 product, clamped, then rounded with ties to even."""
    zero_point = y.affine.zero_point
    scaled = np.asarray(accumulator).astype(np.float32) * np.asarray(multiplier, np.float32)
    return np.rint(np.clip(scaled, *centered_limits(y.dtype, zero_point))).astype(np.int32) + zero_point


def quantized_bound(bound: float, y: Tensor) -> int:
    """A real-valued bound in `y`'s integers."""
    with np.errstate(over="ignore"):
        level = np.float32(bound) / y.affine.scale + np.float32(y.affine.zero_point)
    return int(np.rint(np.clip(level, *y.dtype.limits)))


def centered_values(values: np.ndarray, x: Tensor) -> np.ndarray:
    return values.astype(np.int64) - x.affine.arrays(x.rank)[1]


def centered(graph: Graph, x: Tensor) -> Tensor:
    """`x` less its zero point, as int16."""
    if x.data is not None:
        return constant(centered_values(x.data, x), "int16", x.name)
    return graph.add(Center(), x, constant(x.affine.arrays(x.rank)[1], "int16"))


def _rounded(graph: Graph, rounding: Op, x: Tensor, scale: Tensor, zero_point: Any, y: Tensor) -> Tensor:
    bounds = (constant(limit, "float32") for limit in centered_limits(y.dtype, zero_point))
    return graph.add(Uncenter(y.dtype), graph.add(rounding, x, scale, *bounds), constant(zero_point, "int16"), like=y)


def requantized(graph: Graph, accumulator: Tensor, multiplier: Any, y: Tensor) -> Tensor:
    """The nodes that compute `requantize`. The multiplier is an array or a tensor."""
    factor = multiplier if isinstance(multiplier, Tensor) else constant(multiplier, "float32")
    return _rounded(graph, RoundScaled(), accumulator, factor, y.affine.zero_point, y)


def at_scale_of(graph: Graph, q: Tensor, y: Tensor) -> Tensor:
    """The same real values with `y`'s type, scale and zero point."""
    return q if (q.dtype, q.quant) == (y.dtype, y.quant) else graph.add(Requantize(), q, like=y)


def round_to_int(value: Expr) -> Expr:
    """Ties to even, for a value that has been clamped. Each target turns this pair into its own instruction."""
    return tirx.nearbyint(value).astype("int32")


def clamped(value: Expr, low: Expr, high: Expr) -> Expr:
    """NaN stays NaN. Each bound is one instruction, where `tirx.max` would also look for NaN in the bound."""
    if not DType.of(value).is_float:
        return tirx.min(tirx.max(value, low), high)
    raised = tirx.Select(value < low, low, value)
    return tirx.Select(high < raised, high, raised)


class Center(Elementwise, key="Center"):
    """(q, zero_point) -> q - zero_point."""

    dtype = DType.int16

    def reference(self, node: Node, q: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
        return q.astype(np.int32) - zero_point

    def expression(self, q: Expr, zero_point: Expr) -> Expr:
        return q.astype("int16") - zero_point


class Uncenter(Elementwise, key="Uncenter(dtype)"):
    """(value, zero_point) -> value + zero_point, which is known to fit."""

    dtype: str

    def reference(self, node: Node, value: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
        return value.astype(np.int32) + zero_point

    def expression(self, value: Expr, zero_point: Expr) -> Expr:
        # The clamp changes nothing, but lets LLVM narrow with one saturating pack.
        low, high = (tirx.const(limit, "int16") for limit in DType(self.dtype).limits)
        return clamped(value + zero_point, low, high).astype(self.dtype)


class RoundScaled(Elementwise, key="RoundScaled"):
    """(accumulator, multiplier, low, high) -> a centered value. It adds no floats, so no FMA can change its bits."""

    dtype = DType.int16

    def reference(self, node: Node, value: np.ndarray, factor: np.ndarray, low: Any, high: Any) -> np.ndarray:
        return np.rint(np.clip(value.astype(np.float32) * factor, low, high))

    def expression(self, value: Expr, factor: Expr, low: Expr, high: Expr) -> Expr:
        return narrowed(round_to_int(clamped(value.astype("float32") * factor, low, high)))


def narrowed(value: Expr) -> Expr:
    """An int32 as int16. Saturating is one instruction, and truncating is several."""
    return clamped(value, tirx.const(-(2**15), "int32"), tirx.const(2**15 - 1, "int32")).astype("int16")


class RoundQuotient(Elementwise, key="RoundQuotient"):
    """(x, scale, low, high) -> a centered value, by a true division. NaN gives 0."""

    dtype = DType.int16

    def reference(self, node: Node, x: np.ndarray, scale: np.ndarray, low: Any, high: Any) -> np.ndarray:
        return np.rint(np.clip(np.nan_to_num(x / scale), low, high))

    def expression(self, x: Expr, scale: Expr, low: Expr, high: Expr) -> Expr:
        quotient = tirx.Select(tirx.isnan(x), tirx.const(0, "float32"), x) / scale
        return narrowed(round_to_int(clamped(quotient, low, high)))


class Conversion(Pointwise):
    """Between reals and quantized integers, or between two scales."""


class Quantize(Conversion):
    """float32 to int8 or uint8, for each tensor or along an axis."""

    dtype: str
    quant: Quant
    jumps = rounds_to_nearest = True

    def infer(self, x: Tensor) -> Type:
        require(x.dtype == "float32" and DType(self.dtype).is_byte, f"cannot quantize {x.dtype} to {self.dtype}")
        return Type(x.shape, self.dtype, self.quant)

    def levels(self, x: Any) -> np.ndarray:
        scales, zero_points = self.quant.arrays(np.ndim(x))
        with np.errstate(all="ignore"):
            steps = np.rint(np.nan_to_num(np.asarray(x, np.float32) / scales)).astype(np.float64)
        return np.clip(steps + zero_points, *DType(self.dtype).limits).astype(self.dtype)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return self.levels(x)

    def expand(self, graph: Graph, node: Node) -> Tensor:
        scales, zero_points = self.quant.arrays(node.output.rank)
        return _rounded(graph, RoundQuotient(), node.inputs[0], constant(scales), zero_points, node.output)


class Scaled(Elementwise, key="Scaled"):
    """(integer, scale) -> their float32 product."""

    dtype = DType.float32
    is_exact = True

    def reference(self, node: Node, value: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return value.astype(np.float32) * scale

    def expression(self, value: Expr, scale: Expr) -> Expr:
        return value.astype("float32") * scale


class Normalized(Elementwise, key="Normalized"):
    """(byte, mean, factor) -> (byte - mean) * factor in float32. As one node it stays in one kernel."""

    dtype = DType.float32
    is_exact = True

    def reference(self, node: Node, byte: np.ndarray, mean: np.ndarray, factor: np.ndarray) -> np.ndarray:
        return (byte.astype(np.float32) - mean) * factor

    def expression(self, byte: Expr, mean: Expr, factor: Expr) -> Expr:
        return (byte.astype("float32") - mean) * factor


class Dequantize(Conversion):
    """A quantized tensor to float32. An int32 that is not a constant must have the zero point 0."""

    is_exact = True

    def infer(self, q: Tensor) -> Type:
        require(q.quant, f"{q.name!r} has no scale and zero point")
        return Type(q.shape, "float32")

    def reference(self, node: Node, q: np.ndarray) -> np.ndarray:
        (x,) = node.inputs
        return centered_values(q, x).astype(np.float32) * x.affine.arrays(x.rank)[0]

    def encoded(self, node: Node, q: np.ndarray) -> object:
        (x,) = node.inputs
        box = [1 if axis == x.affine.axis else extent for axis, extent in enumerate(q.shape)]
        return encoded_levels(q, *x.affine.arrays(x.rank), box) if x.dtype.is_byte else None

    def expand(self, graph: Graph, node: Node) -> Tensor:
        (x,) = node.inputs
        value = centered(graph, x) if x.dtype.is_byte else x
        return graph.add(Scaled(), value, constant(x.affine.arrays(x.rank)[0]), like=node.output)


class Requantize(Conversion):
    """The same real values at the output's own scale, zero point and type."""

    is_idle_on_same_type = True

    def infer(self, q: Tensor) -> Type:
        return same_elements(q, q.shape)

    def reference(self, node: Node, q: np.ndarray) -> np.ndarray:
        (x,), y = node.inputs, node.output
        return requantize(centered_values(q, x), scale_ratio(x, y), y)

    def expand(self, graph: Graph, node: Node) -> Tensor:
        (x,), y = node.inputs, node.output
        return requantized(graph, centered(graph, x), scale_ratio(x, y), y)


def every_byte(dtype: str) -> np.ndarray:
    """All values of int8 or uint8, in the order of a `Lookup` table."""
    return np.arange(256, dtype=np.uint8).view(dtype)


class Lookup(Indexed, key="Lookup"):
    """(q, table) -> table[q's bit pattern]. The table has 256 entries of the output's type."""

    is_exact = True

    def infer(self, q: Tensor, table: Tensor) -> Type:
        require(q.dtype.is_byte and table.shape == (256,), "a table maps the 256 values of a byte")
        return same_elements(table, q.shape)

    def reference(self, node: Node, q: np.ndarray, table: np.ndarray) -> np.ndarray:
        return table[q.astype(np.uint8)]

    def element(self, operands: Any, shapes: Any, index: Any) -> Expr:
        q, table = operands
        return table(q(*index).astype("uint8").astype("int32"))

    def carried_axes(self, rank: int) -> int:
        return rank

    def data_operands(self, node: Node) -> tuple[Tensor, ...]:
        return node.inputs[:1]

    def is_pointwise(self, node: Node) -> bool:
        return node.inputs[1].data is not None
