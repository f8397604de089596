"""Affine quantization: its rounding rule, and the primitives that quantized operators expand into.

Between `Center` and `Uncenter` a value is an int16 with its zero point taken off, so padding is 0 and products are
exact. Every scale and zero point reaches a kernel as data.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.codegen.graph import Graph, Node, Quant, Tensor, constant
from opkiln.codegen.ops.base import Elementwise, Indexed, Op, Type, broadcast_shape, require, same_elements
from opkiln.schedules.deferred import tirx
from opkiln.schedules.problems import Expr, dtype_of

BYTE_TYPES = ("int8", "uint8")


def requantize(accumulator: np.ndarray, multiplier: Any, y: Tensor) -> np.ndarray:
    """The reference for all quantized results: one float32 product, clamped, then rounded with ties to even."""
    limits, zero_point = np.iinfo(y.dtype), y.affine.zero_point
    scaled = np.asarray(accumulator).astype(np.float32) * np.asarray(multiplier, np.float32)
    return np.rint(np.clip(scaled, limits.min - zero_point, limits.max - zero_point)).astype(np.int32) + zero_point


def quantized_bound(bound: float, y: Tensor) -> int:
    """A real-valued bound in `y`'s integers."""
    limits = np.iinfo(y.dtype)
    with np.errstate(over="ignore"):
        level = np.float32(bound) / y.affine.scale + np.float32(y.affine.zero_point)
    return int(np.rint(np.clip(level, limits.min, limits.max)))


def centered_values(values: np.ndarray, x: Tensor) -> np.ndarray:
    return values.astype(np.int64) - x.affine.arrays(x.rank)[1]


def centered(graph: Graph, x: Tensor) -> Tensor:
    """`x` less its zero point, as int16."""
    if x.data is not None:
        return constant(centered_values(x.data, x), "int16", x.name)
    return graph.add(Center(), x, constant(x.affine.arrays(x.rank)[1], "int16"))


def requantized(graph: Graph, accumulator: Tensor, multiplier: Any, y: Tensor) -> Tensor:
    """The nodes that compute `requantize`. The multiplier is an array or a tensor."""
    limits, zero_point = np.iinfo(y.dtype), y.affine.zero_point
    factor = multiplier if isinstance(multiplier, Tensor) else constant(multiplier, "float32")
    bounds = (constant(limit - zero_point, "float32") for limit in (limits.min, limits.max))
    rounded = graph.add(RoundScaled(), accumulator, factor, *bounds)
    return graph.add(Uncenter(y.dtype), rounded, constant(zero_point, "int16"), like=y)


def round_to_int(value: Expr) -> Expr:
    """Ties to even, for a value that has been clamped. Each target turns this pair into its own instruction."""
    return tirx.nearbyint(value).astype("int32")


def clamped(value: Expr, low: Expr, high: Expr) -> Expr:
    """NaN stays NaN. Each bound is one instruction, where `tirx.max` would also look for NaN in the bound."""
    if not dtype_of(value).startswith("float"):
        return tirx.min(tirx.max(value, low), high)
    raised = tirx.Select(value < low, low, value)
    return tirx.Select(high < raised, high, raised)


@dataclass(frozen=True)
class Center(Elementwise, key="Center"):
    """(q, zero_point) -> q - zero_point."""

    def infer(self, *inputs: Tensor) -> Type:
        return Type(broadcast_shape(*inputs), "int16")

    def reference(self, node: Node, q: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
        return q.astype(np.int32) - zero_point

    def expression(self, q: Expr, zero_point: Expr) -> Expr:
        return q.astype("int16") - zero_point


@dataclass(frozen=True)
class Uncenter(Elementwise, key="Uncenter(dtype)"):
    """(value, zero_point) -> value + zero_point, which is known to fit."""

    dtype: str

    def infer(self, *inputs: Tensor) -> Type:
        return Type(broadcast_shape(*inputs), self.dtype)

    def reference(self, node: Node, value: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
        return value.astype(np.int32) + zero_point

    def expression(self, value: Expr, zero_point: Expr) -> Expr:
        # The clamp changes nothing, but lets LLVM narrow with one saturating pack.
        limits = np.iinfo(self.dtype)
        low, high = (tirx.const(int(limit), "int16") for limit in (limits.min, limits.max))
        return clamped(value + zero_point, low, high).astype(self.dtype)


@dataclass(frozen=True)
class RoundScaled(Elementwise, key="RoundScaled"):
    """(accumulator, multiplier, low, high) -> a centered value. It adds no floats, so no FMA can change its bits."""

    def infer(self, *inputs: Tensor) -> Type:
        return Type(broadcast_shape(*inputs), "int16")

    def reference(self, node: Node, value: np.ndarray, factor: np.ndarray, low: Any, high: Any) -> np.ndarray:
        return np.rint(np.clip(value.astype(np.float32) * factor, low, high))

    def expression(self, value: Expr, factor: Expr, low: Expr, high: Expr) -> Expr:
        return narrowed(round_to_int(clamped(value.astype("float32") * factor, low, high)))


def narrowed(value: Expr) -> Expr:
    """An int32 as int16. Saturating is one instruction, and truncating is several."""
    return clamped(value, tirx.const(-(2**15), "int32"), tirx.const(2**15 - 1, "int32")).astype("int16")


@dataclass(frozen=True)
class RoundQuotient(Elementwise, key="RoundQuotient"):
    """(x, scale, low, high) -> a centered value, by a true division. NaN gives 0."""

    def infer(self, *inputs: Tensor) -> Type:
        return Type(broadcast_shape(*inputs), "int16")

    def reference(self, node: Node, x: np.ndarray, scale: np.ndarray, low: Any, high: Any) -> np.ndarray:
        return np.rint(np.clip(np.nan_to_num(x / scale), low, high))

    def expression(self, x: Expr, scale: Expr, low: Expr, high: Expr) -> Expr:
        quotient = tirx.Select(tirx.isnan(x), tirx.const(0, "float32"), x) / scale
        return narrowed(round_to_int(clamped(quotient, low, high)))


@dataclass(frozen=True)
class Quantize(Op):
    """float32 to int8 or uint8, for each tensor or along an axis."""

    dtype: str
    quant: Quant

    def infer(self, x: Tensor) -> Type:
        require(x.dtype == "float32" and self.dtype in BYTE_TYPES, f"cannot quantize {x.dtype} to {self.dtype}")
        return Type(x.shape, self.dtype, self.quant)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        scales, zero_points = self.quant.arrays(x.ndim)
        limits = np.iinfo(self.dtype)
        return np.clip(np.rint(np.nan_to_num(x / scales)).astype(np.float64) + zero_points, limits.min, limits.max)

    def expand(self, graph: Graph, node: Node) -> Tensor:
        scales, zero_points = self.quant.arrays(node.output.rank)
        limits = np.iinfo(self.dtype)
        bounds = (constant(limit - zero_points, "float32") for limit in (limits.min, limits.max))
        rounded = graph.add(RoundQuotient(), node.inputs[0], constant(scales), *bounds)
        return graph.add(Uncenter(self.dtype), rounded, constant(zero_points, "int16"), like=node.output)


@dataclass(frozen=True)
class Scaled(Elementwise, key="Scaled"):
    """(integer, scale) -> their float32 product."""

    def infer(self, *inputs: Tensor) -> Type:
        return Type(broadcast_shape(*inputs), "float32")

    def reference(self, node: Node, value: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return value.astype(np.float32) * scale

    def expression(self, value: Expr, scale: Expr) -> Expr:
        return value.astype("float32") * scale


@dataclass(frozen=True)
class Dequantize(Op):
    """A quantized tensor to float32. An int32 that is not a constant must have the zero point 0."""

    def infer(self, q: Tensor) -> Type:
        require(q.quant, f"{q.name!r} has no scale and zero point")
        return Type(q.shape, "float32")

    def reference(self, node: Node, q: np.ndarray) -> np.ndarray:
        (x,) = node.inputs
        return centered_values(q, x).astype(np.float32) * x.affine.arrays(x.rank)[0]

    def expand(self, graph: Graph, node: Node) -> Tensor:
        (x,) = node.inputs
        value = centered(graph, x) if x.dtype in BYTE_TYPES else x
        return graph.add(Scaled(), value, constant(x.affine.arrays(x.rank)[0]), like=node.output)


@dataclass(frozen=True)
class Requantize(Op):
    """The same real values at the output's own scale, zero point and type."""

    def infer(self, q: Tensor) -> Type:
        return same_elements(q, q.shape)

    def reference(self, node: Node, q: np.ndarray) -> np.ndarray:
        (x,), y = node.inputs, node.output
        return requantize(centered_values(q, x), x.affine.scale / y.affine.scale, y)

    def expand(self, graph: Graph, node: Node) -> Tensor:
        (x,), y = node.inputs, node.output
        return requantized(graph, centered(graph, x), x.affine.scale / y.affine.scale, y)


def every_byte(dtype: str) -> np.ndarray:
    """All values of int8 or uint8, in the order of a `Lookup` table."""
    return np.arange(256, dtype=np.uint8).view(dtype)


@dataclass(frozen=True)
class Lookup(Indexed, key="Lookup"):
    """(q, table) -> table[q's bit pattern]. The table has 256 entries of the output's type."""

    def infer(self, q: Tensor, table: Tensor) -> Type:
        require(q.dtype in BYTE_TYPES and table.shape == (256,), "a table maps the 256 values of a byte")
        return same_elements(table, q.shape)

    def reference(self, node: Node, q: np.ndarray, table: np.ndarray) -> np.ndarray:
        return table[q.astype(np.uint8)]

    def element(self, operands: Any, shapes: Any, index: Any) -> Expr:
        q, table = operands
        return table(q(*index).astype("uint8").astype("int32"))
