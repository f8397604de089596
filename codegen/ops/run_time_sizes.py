"""Open sizes as values, and values as open sizes."""

import math
from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.ops.base import Elementwise, Indexed, ScalarSetup, Type, require
from opkiln.codegen.status import Status
from opkiln.schedules.addressing import offset
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sizes import Dimension, Shape, Size, dense_strides, dimension, dimensions_in, is_open


class SizeValue(Elementwise, key="SizeValue(size, dtype)"):
    """An open size as a number, once for each element of the input, so that it is fused wherever that is."""

    size: Size
    dtype: str

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return np.full(x.shape, int(self.size))

    def expression(self, x: Expr) -> Expr:
        return tirx.Cast(self.dtype, self.size)


def size_beside(graph: Graph, x: Tensor, size: Size, dtype: str) -> Tensor:
    """A size as an operand for arithmetic with `x`."""
    return graph.add(SizeValue(size, dtype), x) if is_open(size) else constant(size, dtype)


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
    if values.size == 1:  # its reader can then fuse it
        return graph.add(SizeValue(values.item(), dtype), constant(np.zeros(values.shape, "int32")))
    flat = tuple(size if is_open(size) else int(size) for size in values.flat)
    return graph.add(Sizes(flat, values.shape, dtype), constant(0, "int32"))


class Measure(ScalarSetup):
    """Gives a dimension the value of one int64. One above its bound ends the call.

    One below its least counts as that, or with `is_exact_value` ends the call too. Pruning always keeps it, since what
    has the dimension in its shape does not name it as an input.
    """

    dimension: Dimension
    is_exact_value: bool = False

    @property
    def defines(self) -> Dimension:
        return self.dimension

    @property
    def size(self) -> Size:
        return dimension(*astuple(self.dimension))

    def infer(self, count: Tensor) -> Type:
        require(count.dtype == DType.int64 and math.prod(count.shape) == 1, f"{count} is not one int64")
        return Type((), DType.int64)

    def reference(self, node: Node, count: np.ndarray) -> np.ndarray:
        (name, least, most), value = astuple(self.dimension), count.item()
        require(value <= most, f"{name} is {value}, and its limit is {most}")
        require(value >= least or not self.is_exact_value, f"{name} is {value}, and must be at least {least}")
        return np.asarray(max(value, least))

    def c_function(self) -> tuple[str, str]:
        _, least, most = astuple(self.dimension)
        lines = [f"if (*count > {most}) return {Status.OVER_LIMIT.c_name};"]
        lines += [f"if (*count < {least}) return {Status.BAD_ARGUMENT.c_name};"] * self.is_exact_value
        lines += [f"*size = *count > {least} ? *count : {least};", "return 0;"]
        return "const int64_t *count, int64_t *size", "\n".join(lines)


def inner_size(graph: Graph, count: Tensor, name: str, most: int, least: int = 0, is_exact: bool = False) -> Size:
    """A size that depends on data, and that the caller does not learn."""
    if least >= most:
        return most
    graph.add(measure := Measure(Dimension(name, least, most), is_exact), count, name=name)
    return measure.size


def measured(graph: Graph, count: Tensor, name: str, most: int, least: int = 0) -> Size:
    """A size that depends on data. It becomes an output under its own name, by which the call reports it."""
    if is_open(size := inner_size(graph, count, name, most, least)):
        graph.outputs[name] = graph.nodes[-1].output
    return size


def with_reported_sizes(graph: Graph) -> dict[str, Tensor]:
    """Its outputs, and after them just those measured sizes that their shapes need."""
    sizes = {node.op.defines.name: node.output for node in graph.nodes if node.op.defines}
    results = {name: y for name, y in graph.outputs.items() if sizes.get(name) is not y}
    needed = {each.name for y in results.values() for each in dimensions_in(*y.shape)}
    return results | {name: y for name, y in sizes.items() if name in needed}
