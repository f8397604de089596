"""Open sizes as values, and values as open sizes."""

import math
from collections.abc import Sequence

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.ops.base import Indexed, ScalarSetup, Type, require
from opkiln.codegen.status import Status
from opkiln.schedules.addressing import offset
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sizes import Dimension, Shape, Size, dense_strides, dimension, is_open


class Sizes(Indexed, key="Sizes(values, shape, dtype)"):
    """A small tensor of sizes, in row-major order. Its input is not read."""

    values: Shape
    shape: Shape
    dtype: str

    def infer(self, unread: Tensor) -> Type:
        return Type(self.shape, self.dtype)

    def reference(self, node: Node, unread: np.ndarray) -> np.ndarray:
        return np.reshape(self.values, self.shape)

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        *others, result = (
            tirx.const(value, self.dtype) if isinstance(value, int) else value.astype(self.dtype)
            for value in self.values
        )
        for position, value in enumerate(others):
            result = tirx.Select(tirx.EQ(offset(index, dense_strides(self.shape)), position), value, result)
        return result


def size_tensor(graph: Graph, sizes: Size | np.ndarray, dtype: str) -> Tensor:
    """Of one size or an array of them. It is a constant if none is open."""
    values = np.asarray(sizes, object)
    if not is_open(*values.flat):
        return constant(values.tolist(), dtype) if values.size else constant(np.zeros(values.shape, dtype))
    flat = tuple(size if is_open(size) else int(size) for size in values.flat)
    return graph.add(Sizes(flat, values.shape, dtype), constant(0, "int32"))


class Measure(ScalarSetup):
    """Gives a dimension the value of one int64. Negative ones count as 0, and one above its bound ends the call."""

    dimension: Dimension

    @property
    def defines(self) -> Dimension:
        return self.dimension

    def infer(self, count: Tensor) -> Type:
        require(count.dtype == DType.int64 and math.prod(count.shape) == 1, f"{count} is not one int64")
        return Type((), DType.int64)

    def reference(self, node: Node, count: np.ndarray) -> np.ndarray:
        limit = self.dimension.most
        require(count.item() <= limit, f"{self.dimension.name} is {count.item()}, and its limit is {limit}")
        return np.maximum(count, self.dimension.least).reshape(())

    def c_function(self) -> tuple[str, str]:
        least, most = self.dimension.least, self.dimension.most
        body = f"*size = *count > {least} ? *count : {least};\nreturn *count > {most} ? {Status.OVER_LIMIT.c_name} : 0;"
        return "const int64_t *count, int64_t *size", body


def measured(graph: Graph, count: Tensor, name: str, most: int, least: int = 0) -> Size:
    """A size that depends on data. It becomes an output under its own name, by which the call reports it."""
    if least >= most:
        return most
    graph.outputs[name] = graph.add(Measure(Dimension(name, least, most)), count, name=name)
    return dimension(name, least, most)
