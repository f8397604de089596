"""Primitives that only lowering makes: other forms of arithmetic that give the same bits and run faster."""

import numpy as np
from tvm import tirx

from opkiln.codegen.graph import Node, Tensor
from opkiln.codegen.ops.base import Elementwise, Op, Strided, Type, View
from opkiln.codegen.ops.products import Conv
from opkiln.codegen.ops.quantized import clamped, narrowed, round_to_int
from opkiln.codegen.ops.windows import Sliding
from opkiln.schedules.problems import Expr
from opkiln.schedules.sizes import Shape


class Stored(View):
    """The stored integers of a quantized tensor, as plain numbers."""

    def infer(self, x: Tensor) -> Type:
        return Type(x.shape, x.dtype)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return x

    def view(self, source: Strided, shape: Shape) -> Strided:
        return source


class OtherSign(Elementwise, key="OtherSign(dtype)"):
    """uint8 less 128 as int8, or int8 plus 128 as uint8."""

    dtype: str

    def reference(self, node: Node, q: np.ndarray) -> np.ndarray:
        return q.astype(np.int16) + (128 if self.dtype == "uint8" else -128)

    def expression(self, q: Expr) -> Expr:
        return (q.astype("uint8") ^ tirx.const(128, "uint8")).astype(self.dtype)


class Depthwise(Op):
    """(x, weights of [height, width, channels]): each channel is convolved alone, in the accumulator's type.

    With a `group` of several channels the weights are [height, width, group * channels], as a `Window` takes them.
    """

    sliding: Sliding
    accumulator: str
    group: int = 1
    zero_points: tuple[int, int] | None = None  # of x and of the weights, if both are bytes and yet to be centered

    def infer(self, x: Tensor, w: Tensor) -> Type:
        return Type(self.sliding.output_shape(x.shape, w.shape[:2]), self.accumulator)

    def reference(self, node: Node, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        x, w = (each.astype(np.float64) - zero for each, zero in zip((x, w), self.zero_points or (0, 0), strict=True))
        outputs, inputs = np.ogrid[: x.shape[3], : self.group]
        places = (inputs - outputs) % self.group * x.shape[3] + outputs - outputs % self.group + inputs
        weights = w[:, :, places].transpose(2, 0, 1, 3)
        return Conv(self.sliding, x.shape[3] // self.group).multiply(x, weights)


class RoundScaledWide(Elementwise, key="RoundScaledWide(dtype)"):
    """`RoundScaled` for a reader that wants float32 or int32, which saves narrowing the value and widening it again."""

    dtype: str

    def reference(self, node: Node, value: np.ndarray, factor: np.ndarray, *bounds: np.ndarray) -> np.ndarray:
        return np.rint(np.clip(value.astype(np.float32) * factor, *bounds))

    def expression(self, value: Expr, factor: Expr, low: Expr, high: Expr) -> Expr:
        return tirx.nearbyint(clamped(value.astype("float32") * factor, low, high)).astype(self.dtype)


class Rounded(Elementwise, key="Rounded(dtype)"):
    """A float that is known to fit int16, to the nearest whole number as int16, int32 or float32."""

    dtype: str

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return np.rint(x)

    def expression(self, x: Expr) -> Expr:
        return narrowed(round_to_int(x)) if self.dtype == "int16" else tirx.nearbyint(x).astype(self.dtype)


class RoundShrunk(Elementwise, key="RoundShrunk"):
    """(accumulator, multiplier below 1) -> saturated int16. It cannot overflow, so it is clamped once it is narrow."""

    dtype = "int16"

    def reference(self, node: Node, value: np.ndarray, factor: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(value.astype(np.float32) * factor), -(2**15), 2**15 - 1)

    def expression(self, value: Expr, factor: Expr) -> Expr:
        return narrowed(round_to_int(value.astype("float32") * factor))
