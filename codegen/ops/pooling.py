"""Reductions, over whole axes and over sliding windows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.ops.arithmetic import Mul, widened
from opkiln.codegen.ops.base import Indexed, Op, Order, Type, require, same_elements
from opkiln.codegen.ops.logic import Div
from opkiln.codegen.ops.quantized import centered, centered_values, requantize, requantized
from opkiln.codegen.ops.run_time_sizes import SizeValue
from opkiln.codegen.ops.windows import Pair, Sliding, fitting_limits
from opkiln.schedules.deferred import tirx
from opkiln.schedules.limits import Limit
from opkiln.schedules.problems import Combiner, Expr, Reader, identity
from opkiln.schedules.sizes import Shape, is_open, least, most, open_sizes


def _combined(combiner: Combiner, x: Tensor, shape: tuple[int, ...]) -> Type:
    require(x.dtype != "bool", "cannot combine bool values")
    if combiner in ("max", "min"):
        return same_elements(x, shape)
    require(x.quant is None, f"cannot take the {combiner} of a quantized tensor")
    return Type(shape, "int32" if x.dtype.is_byte or x.dtype == "int16" else x.dtype)


class OverAxes(Op):
    """Its `axes` stay, with extent 1. If it is `ordered`, floats are added one by one in index order."""

    pools = is_idle_on_same_type = True

    def kept_shape(self: Any, x: Tensor) -> Shape:
        fits = len(set(self.axes)) == len(self.axes) and all(0 <= axis < x.rank for axis in self.axes)
        require(fits, f"bad axes {self.axes} for {x.shape}")
        return tuple(1 if axis in self.axes else extent for axis, extent in enumerate(x.shape))

    def keeps_channels_apart(self: Any, node: Node) -> bool:
        return node.output.rank - 1 not in self.axes

    def in_order(self: Any, node: Node, order: Order) -> Op | None:
        if self.ordered and sorted(self.axes, key=order.index) != sorted(self.axes):
            return None
        return replace(self, axes=tuple(sorted(map(order.index, self.axes))))


class Reduce(OverAxes):
    """Narrow integers are summed in int32."""

    combiner: Combiner
    axes: tuple[int, ...]
    ordered: bool = False

    @property
    def selects(self) -> bool:
        return self.combiner in ("max", "min")

    def infer(self, x: Tensor) -> Type:
        return _combined(self.combiner, x, self.kept_shape(x))

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        combine = getattr(np, self.combiner)
        return combine(widened(x), self.axes, keepdims=True, initial=identity(self.combiner, x.dtype.name))


def mean_multiplier(x: Tensor, y: Tensor, count: np.ndarray | int) -> np.ndarray:
    return x.affine.scale / (y.affine.scale * np.asarray(count, np.float32))


def _average(node: Node, x: np.ndarray, summed: Callable[[np.ndarray], np.ndarray], count: Any) -> np.ndarray:
    if node.output.quant is None:
        return summed(widened(x)) / count
    total = summed(centered_values(x, node.inputs[0]))
    return requantize(total, mean_multiplier(node.inputs[0], node.output, count), node.output)


def _averaged(graph: Graph, node: Node, summing: Op, count: Any) -> Tensor:
    """The nodes that compute `_average`. The count is a size, an array or a tensor."""
    (x,), y = node.inputs, node.output
    total = graph.add(summing, centered(graph, x) if x.quant else x)
    if is_open(count):
        count = graph.add(SizeValue(count, "float32"), total)
    if isinstance(count, Tensor):
        if y.quant is None:
            return graph.add(Div(), total, count, like=y)
        multiplier = graph.add(Div(), constant(x.affine.scale), graph.add(Mul(), count, constant(y.quant.scale)))
        return requantized(graph, total, multiplier, y)
    if y.quant:
        return requantized(graph, total, mean_multiplier(x, y, count), y)
    divisor = np.asarray(count, np.float32)
    if (np.frexp(divisor)[0] == 0.5).all():  # only a power of two has an exact reciprocal
        return graph.add(Mul(), total, constant(1 / divisor, "float32"), like=y)
    return graph.add(Div(), total, constant(divisor), like=y)


class Mean(OverAxes):
    """Of float32 or quantized values."""

    axes: tuple[int, ...]
    ordered: bool = False
    rescales = True

    def infer(self, x: Tensor) -> Type:
        require(x.dtype == "float32" or x.quant, f"cannot average {x.dtype}")
        count = math.prod(x.shape[axis] for axis in self.axes if axis < x.rank)
        fits = most(count) > 0 and least(count) < 2**23  # the function checks an open count
        require(x.quant is None or fits, f"a quantized mean takes 1 to 2^23 - 1 values, not {count}")
        return same_elements(x, self.kept_shape(x))

    def limits(self, node: Node) -> Iterator[Limit]:
        count = math.prod(node.inputs[0].shape[axis] for axis in self.axes)
        if node.inputs[0].quant:
            yield Limit("the count of a quantized mean", count, 1, 2**23 - 1)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        count = math.prod(x.shape[axis] for axis in self.axes)
        return _average(node, x, lambda values: values.sum(self.axes, keepdims=True), count)

    def expand(self, graph: Graph, node: Node) -> Tensor:
        count = math.prod(node.inputs[0].shape[axis] for axis in self.axes)
        return _averaged(graph, node, Reduce("sum", self.axes, self.ordered), count)


class OverWindows(Op):
    pools = reads_images = True

    def limits(self, node: Node) -> Iterator[Limit]:
        return fitting_limits(node.output.shape)

    def keeps_channels_apart(self, node: Node) -> bool:
        return True


class Pool(OverWindows):
    """The maximum or the sum of each window's pixels inside the image. Narrow integers are summed in int32."""

    combiner: Combiner
    size: Pair
    sliding: Sliding = Sliding()

    def infer(self, x: Tensor) -> Type:
        require(x.rank == 4, f"pooling takes an image, not {x.shape}")
        return _combined(self.combiner, x, self.sliding.output_shape(x.shape, self.size))

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        taps = self.sliding.taps(widened(x), self.size, identity(self.combiner, x.dtype.name))
        return getattr(np, self.combiner)([seen for _, _, seen in taps], 0)

    @property
    def selects(self) -> bool:
        return self.combiner in ("max", "min")

    @property
    def has_empty_windows(self) -> bool:
        return not self.sliding.always_sees_image(self.size)


class WindowCounts(Indexed, key="WindowCounts(shape, size, strides, dilations, starts, extents)"):
    """How many taps of each window lie within `extents`, and at least 1, as float32. Its input is not read."""

    shape: Shape  # [height, width, 1]
    size: Pair
    strides: Pair
    dilations: Pair
    starts: Shape  # of the first window
    extents: Shape

    def infer(self, unread: Tensor) -> Type:
        return Type(self.shape, "float32")

    def counts(self) -> np.ndarray:
        along = []
        for axis in range(2):
            starts = np.arange(self.shape[axis]) * self.strides[axis] + self.starts[axis]
            seen = starts[:, None] + np.arange(self.size[axis]) * self.dilations[axis]
            along.append(((seen >= 0) & (seen < self.extents[axis])).sum(1))
        return np.maximum(np.outer(*along), 1)[:, :, None]

    def reference(self, node: Node, unread: np.ndarray) -> np.ndarray:
        return self.counts()

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        count = 1
        for axis, (taps, gap) in enumerate(zip(self.size, self.dilations, strict=True)):
            start = tirx.convert(index[axis] * self.strides[axis] + self.starts[axis])
            distances = (tirx.max(end - start, 0) for end in (0, self.extents[axis]))
            first, past = (tirx.min(tirx.truncdiv(distance + gap - 1, gap), taps) for distance in distances)
            count *= past - first
        return tirx.max(count, 1).astype("float32")


class AveragePool(OverWindows):
    """Each window's sum over the number of its pixels that lie inside the image or within `counted_pads` of it."""

    size: Pair
    sliding: Sliding = Sliding()
    counted_pads: tuple[Pair, Pair] = ((0, 0), (0, 0))
    rescales = True

    def infer(self, x: Tensor) -> Type:
        require(x.rank == 4 and (x.dtype == "float32" or x.quant), f"cannot average {x}")
        return same_elements(x, self.sliding.output_shape(x.shape, self.size))

    def _counting(self, node: Node) -> WindowCounts:
        sliding, counted = self.sliding, self.counted_pads
        starts = tuple(counted[i][0] - sliding.pads[i][0] for i in range(2))
        extents = tuple(node.inputs[0].shape[1 + i] + sum(counted[i]) for i in range(2))
        shape = (*node.output.shape[1:3], 1)
        return WindowCounts(shape, self.size, sliding.strides, sliding.dilations, starts, extents)

    def counts(self, node: Node) -> np.ndarray:
        """Shaped to broadcast against the output."""
        if self.counted_pads == self.sliding.pads:
            return np.asarray(math.prod(self.size))
        counts = self._counting(node).counts()
        return np.asarray(counts.flat[0]) if counts.min() == counts.max() else counts

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return _average(node, x, partial(Pool("sum", self.size, self.sliding).reference, node), self.counts(node))

    def expand(self, graph: Graph, node: Node) -> Tensor:
        varies = self.counted_pads != self.sliding.pads and open_sizes(counting := self._counting(node))
        counts = graph.add(counting, constant(0, "int32")) if varies else self.counts(node)
        return _averaged(graph, node, Pool("sum", self.size, self.sliding), counts)
