"""The mean of each channel over an image's pixels, within bounds."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from opkiln.codegen.graph import Graph, Quant, Tensor
from opkiln.codegen.operators import keywords
from opkiln.codegen.operators.base import port, tensor_of
from opkiln.codegen.operators.formulas import Applied, output_constants, requantized_value, uniforms
from opkiln.codegen.operators.launches import Launch, pointers
from opkiln.codegen.operators.rows import RowOperator
from opkiln.codegen.ops.arithmetic import Clamp
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.movement import Reshape
from opkiln.codegen.ops.pooling import Mean
from opkiln.codegen.ops.quantized import clamped
from opkiln.codegen.program import Port
from opkiln.codegen.sizes import Limit, Size, product
from opkiln.schedules.problems import Expr
from opkiln.schedules.sized_problems import Operand, SizedColumnSum

MAX_WIDTH = 2**23 - 1  # so that a sum of bytes fits int32


def _float_mean(total: Expr, width: Expr, low: Expr, high: Expr) -> Expr:
    return clamped(total / width.astype("float32"), low, high)


def _quantized_mean(
    dtype: str, total: Expr, width: Expr, x_zero_point: Expr, x_scale: Expr, y_scale: Expr, *output: Expr
) -> Expr:
    multiplier = x_scale / (y_scale * width.astype("float32"))
    return requantized_value(dtype, total - width * x_zero_point, multiplier, *output)


@dataclass(frozen=True, kw_only=True)
class GlobalAveragePool(RowOperator):
    """[N, H, W, C] gives [N, 1, 1, C], and [batch, width, C] gives [batch, C]."""

    op = "global_average_pool"

    width: int | None = None
    output_min: float | None = None
    output_max: float | None = None
    input_scale: float | None = None
    input_zero_point: int | None = None
    output_scale: float | None = None
    output_zero_point: int | None = None

    def check(self) -> None:
        require(
            len(self.shape) in (3, 4),
            f"the shape must be [N, H, W, C] or [batch, width, C], not {[*self.shape]}; "
            "a flat buffer needs channels and width",
        )
        super().check()
        keywords.restated("width", self.width, self._pixels)
        keywords.real_bounds("output_", self.output_min, self.output_max)
        x, y = self._quants
        if x and y:
            ratio = keywords.scale_ratio(x, y)
            require(2**-8 <= ratio < 2**8, f"input_scale / output_scale must be in [2^-8, 2^8), not {ratio:g}")

    def limits(self) -> Iterator[Limit]:
        yield Limit("width (the pixels of an image)", self._pixels, 1, MAX_WIDTH)
        yield from super().limits()

    @property
    def _pixels(self) -> Size:
        return product(self.shape[1:-1])

    @property
    def _quants(self) -> tuple[Quant | None, Quant | None]:
        return (
            keywords.quantization("input", self.dtype, self.input_scale, self.input_zero_point),
            keywords.quantization("output", self.dtype, self.output_scale, self.output_zero_point),
        )

    @property
    def bounds(self) -> tuple[float, float]:
        return keywords.real_bounds("output_", self.output_min, self.output_max)

    @property
    def inputs(self) -> list[Port]:
        return [port("x", self.dtype, self.shape, self._quants[0], self.strides[0])]

    @property
    def outputs(self) -> list[Port]:
        image = (1, 1) if len(self.shape) == 4 else ()
        return [port("y", self.dtype, (self.shape[0], *image, self.columns), self._quants[1], self.strides[1])]

    def add_nodes(self, graph: Graph, x: Tensor) -> list[Tensor]:
        output = tensor_of(self.outputs[0])
        y = graph.add(Mean(tuple(range(1, x.rank - 1)), ordered=True), x, like=output)
        if self.bounds != (-math.inf, math.inf):
            y = graph.add(Clamp(*self.bounds), y)
        return [y if y.shape == output.shape else graph.add(Reshape(output.shape), y)]

    def tolerance(self, feeds: Mapping[str, np.ndarray]) -> np.ndarray | float:
        if self.dtype != "float32":
            return 0.0
        x = feeds["x"]
        magnitude = np.abs(x).mean(tuple(range(1, x.ndim - 1)), np.float64, keepdims=x.ndim == 4)
        return 1e-6 * max(1, math.sqrt(math.prod(x.shape[1:-1])) / 7) * np.nan_to_num(magnitude, posinf=0)

    def constants(self) -> list[np.ndarray]:
        x, y = self._quants
        if x is None or y is None:
            return [np.array(bound, np.float32) for bound in self.bounds]
        output = output_constants(tensor_of(replace(self.outputs[0], shape=())), self.bounds)
        return [np.array(x.zero_point, np.int32), np.array(x.scale), np.array(y.scale), *output]

    def launches(self) -> list[Launch]:
        formula = Applied(_float_mean) if self.dtype == "float32" else Applied(_quantized_mean, (self.dtype,))
        operands = (Operand(self.dtype, "rows"), *uniforms(self.constants()))
        sizes = (self.shape[0], self._pixels, self.columns, *self.strides)
        return [Launch(SizedColumnSum(formula, operands), pointers(1, len(operands) - 1), sizes)]
