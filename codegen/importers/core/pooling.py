"""The mean of each channel over an image's pixels, within bounds."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.importers.core import keywords
from opkiln.codegen.importers.core.base import GeneralCall
from opkiln.codegen.importers.core.outputs import BoundedOperator
from opkiln.codegen.importers.core.rows import RowOperator
from opkiln.codegen.ops.arithmetic import Add, Clip
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.logic import Div
from opkiln.codegen.ops.movement import Reshape
from opkiln.codegen.ops.pooling import Mean, Reduce, mean_multiplier
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Shape, Size, dimensions

MAX_WIDTH = 2**23 - 1  # so that a sum of bytes fits int32


@dataclass(frozen=True, kw_only=True)
class GlobalAveragePool(RowOperator, BoundedOperator):
    """[N, H, W, C] gives [N, 1, 1, C], and [batch, width, C] gives [batch, C]."""

    op = "global_average_pool"

    width: int | None = None
    input_scale: float | None = None
    input_zero_point: int | None = None

    def check(self) -> None:
        require(
            len(self.shape) in (3, 4),
            f"the shape must be [N, H, W, C] or [batch, width, C], not {[*self.shape]}; "
            "a flat buffer needs channels and width",
        )
        super().check()
        keywords.restated("width", self.width, self._pixels)
        if self.dtype.is_integer:
            ratio = keywords.scale_ratio(*self.operands, *self.results)
            require(2**-8 <= ratio < 2**8, f"input_scale / output_scale must be in [2^-8, 2^8), not {ratio:g}")

    def limits(self) -> Iterator[Limit]:
        yield Limit("width (the pixels of an image)", self._pixels, 1, MAX_WIDTH)
        yield from super().limits()

    @property
    def _pixels(self) -> Size:
        return math.prod(self.shape[1:-1])

    @property
    def result_shape(self) -> Shape:
        image = (1, 1) if len(self.shape) == 4 else ()
        return (self.shape[0], *image, self.columns)

    def add_nodes(self, graph: Graph, x: Tensor) -> list[Tensor]:
        (output,) = self.results
        y = self._clamped(graph, graph.add(Mean(tuple(range(1, x.rank - 1)), ordered=True), x, like=output))
        return [y if y.shape == output.shape else graph.add(Reshape(output.shape), y)]

    def tolerance(self, feeds: Mapping[str, np.ndarray]) -> np.ndarray | float:
        if self.dtype.is_integer:
            return 0.0
        x = feeds["x"]
        magnitude = np.abs(x).mean(tuple(range(1, x.ndim - 1)), np.float64, keepdims=x.ndim == 4)
        return 1e-6 * max(1, math.sqrt(math.prod(x.shape[1:-1])) / 7) * np.nan_to_num(magnitude, posinf=0)

    def parameters(self) -> list[np.ndarray]:
        (x,), (y,) = self.operands, self.results
        if x.quant is None:
            return [np.array(value, np.float32) for value in (self._pixels, *self.bounds)]
        rounding = self._rounding_parameters(mean_multiplier(x, y, self._pixels).item())
        return [np.array(-self._pixels * x.quant.zero_point, np.int32), *rounding]

    def general_graphs(self) -> list[Graph]:
        dims = dimensions("batch", "width", "channels", "x_stride", "y_stride")
        _, width, _, x_stride, y_stride = dims

        def nodes(graph: Graph, x: Tensor, first: Tensor, *rest: Tensor) -> Tensor:
            total = graph.add(Reduce("sum", (1,), ordered=True), x)
            if self.dtype.is_float:
                return graph.add(Clip(), graph.add(Div(), total, first), *rest)
            return self._rounded(graph, graph.add(Add(), total, first), *rest)

        return [self._general_graph(dims, [dims[:3]], nodes, x0=(width * x_stride, x_stride, 1), y=(y_stride, 0, 1))]

    def general_calls(self) -> list[GeneralCall]:
        return [GeneralCall(0, (self.shape[0], self._pixels, self.columns, *self.row_strides))]
