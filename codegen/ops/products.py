"""Convolutions and matrix products. Their tensor expressions are the kernel families', which pack the weights.

With a bias or quantized tensors they expand into a bare product, which is float32, or integers summed in int32.
Quantized sums that might outgrow int32 are taken in parts, and added to each other and the bias in float64, exactly.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import field
from functools import partial, reduce

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.arithmetic import Add, Cast
from opkiln.codegen.ops.base import Op, Type, broadcast_shapes, require, require_equal
from opkiln.codegen.ops.movement import Pad, Reshape, Slice
from opkiln.codegen.ops.quantized import centered, centered_values, requantize, requantized
from opkiln.codegen.ops.windows import Sliding, fitting_limits
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Size, most, require_fixed

LARGEST_CENTERED = 255
_DEEPEST_SAFE_SUM = 2**31 // LARGEST_CENTERED**2


class Product(Op):
    """(x, w) or (x, w, bias). The bias broadcasts against the output; quantized, it is int32 at scale sx * sw.

    Weights may have a scale and zero point for each output channel. Quantized inputs with an integer output that has
    no quantization give the exact sums, which wrap around if that is too narrow.
    """

    precision: str = field(default="f32", kw_only=True)  # to which lowering lets kernels round float operands
    outputs_axis, inputs_axis = 0, -1  # of the weights

    @abstractmethod
    def multiply(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        """The bare product, in the operands' type."""

    def multiply_adds(self, node: Node) -> Size:
        return node.output.size * self.depth(node.inputs[1])

    def multiplier(self, node: Node) -> np.ndarray:
        x, w = node.inputs[:2]
        scales = np.array(w.affine.scales, np.float32)
        return x.affine.scale * (scales if scales.size > 1 else scales[0]) / node.output.affine.scale

    def result(self, shape: tuple[int, ...], x: Tensor, w: Tensor) -> Type:
        if x.quant and w.quant:
            return Type(shape, x.dtype, x.quant)
        integers = {x.dtype, w.dtype} <= {"int8", "uint8", "int16", "int32"} and not (x.quant or w.quant)
        floats = x.dtype == w.dtype and (x.dtype == "float32" or (x.dtype.is_float and self.precision != "f32"))
        require(integers or floats, f"cannot multiply {x.dtype} by {w.dtype}")
        return Type(shape, "float32" if floats else "int32")

    def reference(self, node: Node, x: np.ndarray, w: np.ndarray, bias: np.ndarray | int = 0) -> np.ndarray:
        if node.inputs[0].quant:
            x, w = centered_values(x, node.inputs[0]), centered_values(w, node.inputs[1])
        # float64 is quick, and holds sums of narrow products exactly. Of wide ones it would lose the bits that remain.
        wide = np.int64 if any(t.dtype == "int32" for t in node.inputs[:2]) else np.float64
        total = self.multiply(x.astype(wide), w.astype(wide)) + bias
        if node.output.dtype == "float32":
            return total
        exact = total.astype(np.int64)
        return requantize(exact, self.multiplier(node), node.output) if node.output.quant else exact

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        x, w, *bias = node.inputs
        if not (bias or x.quant):
            return None
        y = node.output
        if x.quant and (y.quant or y.dtype == "int64") and self.may_wrap(*node.inputs):
            terms = (graph.add(Cast("float64"), term) for term in (*self._partial_sums(graph, x, w), *bias))
            total = reduce(partial(graph.add, Add()), terms)
        else:
            total = graph.add(self, centered(graph, x), centered(graph, w)) if x.quant else graph.add(self, x, w)
            total = graph.add(Add(), total, *bias, name="" if y.quant else y.name) if bias else total
        if y.quant:
            return requantized(graph, total, self.multiplier(node), y)
        return total if total.dtype == y.dtype else graph.add(Cast(y.dtype, fits=True), total)

    def summed_axes(self, w: Tensor) -> tuple[int, ...]:
        return (1, 2, 3)

    def depth(self, w: Tensor) -> Size:
        return math.prod(w.shape[axis] for axis in self.summed_axes(w))

    def may_wrap(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> bool:
        """Whether any quantized input could take a sum out of int32."""
        if bias and bias.data is None:
            return True
        room = 2**31 - (np.abs(np.asarray(bias.data, np.int64)).max(initial=0) if bias else 0)
        if most(self.depth(w)) * LARGEST_CENTERED**2 < room:
            return False
        if w.data is None:
            return True
        sizes = np.abs(centered_values(w.data, w)).sum(self.summed_axes(w))
        return bool(sizes.max(initial=0) * LARGEST_CENTERED >= room)

    def _partial_sums(self, graph: Graph, x: Tensor, w: Tensor) -> Iterator[Tensor]:
        operands, depth = (centered(graph, x), centered(graph, w)), self.depth(w)
        if not self.may_wrap(x, w):
            yield graph.add(self, *operands)
            return
        require_fixed(f"where a quantized product may sum over {_DEEPEST_SAFE_SUM:,} terms", depth)
        for start in range(0, depth, _DEEPEST_SAFE_SUM):
            yield self.part(graph, *operands, start, min(_DEEPEST_SAFE_SUM, depth - start))

    def part(self, graph: Graph, x: Tensor, w: Tensor, start: int, count: int) -> Tensor:
        """Some terms of each sum. The other weights become 0, which suits any window and any groups."""
        flat = graph.add(Reshape((w.shape[0], math.prod(w.shape[1:]))), w)
        pads = (0, 0), (start, flat.shape[1] - start - count)
        kept = graph.add(Pad(pads), graph.add(Slice(1, start, count), flat))
        return graph.add(self, x, graph.add(Reshape(w.shape), kept))


class Conv(Product):
    """x is [batch, height, width, channels] and w is [outputs, height, width, channels / groups]."""

    sliding: Sliding = Sliding()
    groups: int = 1
    reads_images = True

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Type:
        problem = f"weights {w.shape} do not fit {x.shape} in {self.groups} groups"
        require_fixed("in a convolution's weights", *w.shape)
        require(x.rank == w.rank == 4 and self.groups >= 1 and w.shape[0] % self.groups == 0, problem)
        require_equal([w.shape[3] * self.groups], [x.shape[3]], problem)
        require(not bias or bias.shape == w.shape[:1], f"the bias is not one value for each of {w.shape[0]} outputs")
        return self.result((x.shape[0], *self.sliding.output_size(x.shape[1:3], w.shape[1:3]), w.shape[0]), x, w)

    def limits(self, node: Node) -> Iterator[Limit]:
        return fitting_limits(node.output.shape)

    def multiply(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        grouped = w.reshape(self.groups, w.shape[0] // self.groups, *w.shape[1:])
        image = (x.shape[0], *self.sliding.output_size(x.shape[1:3], w.shape[1:3]))
        total = np.zeros((self.groups, np.prod(image), grouped.shape[1]), x.dtype)
        for row, column, seen in self.sliding.taps(x, w.shape[1:3], 0):
            pixels = seen.reshape(total.shape[1], self.groups, w.shape[3]).transpose(1, 0, 2)
            total += pixels @ grouped[:, :, row, column].transpose(0, 2, 1)
        return total.transpose(1, 0, 2).reshape(*image, w.shape[0])

    def is_depthwise(self, w: Tensor) -> bool:
        """Whether each of several groups has one channel, which may feed several outputs."""
        return self.groups > 1 and w.shape[3] == 1

    def keeps_channels_apart(self, node: Node) -> bool:
        return self.groups == node.output.shape[-1] > 1


class MatMul(Product):
    """[..., m, k] times [..., k, n], both of rank 2 or more, with broadcast leading axes."""

    outputs_axis, inputs_axis = -1, -2

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Type:
        problem, leading = (
            f"cannot multiply {x.shape} by {w.shape}",
            zip(x.shape[-3::-1], w.shape[-3::-1], strict=False),
        )
        require(min(x.rank, w.rank) >= 2, problem)
        for a, b in ((x.shape[-1], w.shape[-2]), *(pair for pair in leading if 1 not in pair)):
            require_equal([a], [b], problem)
        return self.result((*broadcast_shapes(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-1]), x, w)

    def multiply(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return x @ w

    def summed_axes(self, w: Tensor) -> tuple[int, ...]:
        return (w.rank - 2,)

    def part(self, graph: Graph, x: Tensor, w: Tensor, start: int, count: int) -> Tensor:
        parts = graph.add(Slice(x.rank - 1, start, count), x), graph.add(Slice(w.rank - 2, start, count), w)
        return graph.add(self, *parts)
