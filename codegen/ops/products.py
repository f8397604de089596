"""Convolutions and matrix products. Their tensor expressions are the kernel families', which pack the weights.

With a bias or quantized tensors they expand into a bare product, which is float32, or integers summed in int32.
"""

from abc import abstractmethod
from dataclasses import dataclass, field

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.arithmetic import Add
from opkiln.codegen.ops.base import Op, Type, require
from opkiln.codegen.ops.quantized import centered, centered_values, requantize, requantized
from opkiln.codegen.ops.windows import Sliding


@dataclass(frozen=True)
class Product(Op):
    """(x, w) or (x, w, bias). The bias broadcasts against the output; quantized, it is int32 at scale sx * sw.

    Weights may have a scale and zero point for each output channel. Quantized inputs with an int32 output that has
    no quantization give the exact sums.
    """

    @abstractmethod
    def multiply(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        """The bare product in float64, which holds sums of byte products exactly."""

    def multiplier(self, node: Node) -> np.ndarray:
        x, w = node.inputs[:2]
        scales = np.array(w.affine.scales, np.float32)
        return x.affine.scale * (scales if scales.size > 1 else scales[0]) / node.output.affine.scale

    def result(self, shape: tuple[int, ...], x: Tensor, w: Tensor) -> Type:
        if x.quant and w.quant:
            return Type(shape, x.dtype, x.quant)
        integers = {x.dtype, w.dtype} <= {"int8", "uint8", "int16", "int32"} and not (x.quant or w.quant)
        require(integers or x.dtype == w.dtype == "float32", f"cannot multiply {x.dtype} by {w.dtype}")
        return Type(shape, "float32" if x.dtype == "float32" else "int32")

    def reference(self, node: Node, x: np.ndarray, w: np.ndarray, bias: np.ndarray | int = 0) -> np.ndarray:
        if node.inputs[0].quant:
            x, w = centered_values(x, node.inputs[0]), centered_values(w, node.inputs[1])
        total = self.multiply(x.astype(np.float64), w.astype(np.float64)) + bias
        if node.output.dtype == "float32":
            return total
        exact = total.astype(np.int64).astype(np.int32)
        return requantize(exact, self.multiplier(node), node.output) if node.output.quant else exact

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        x, w, *bias = node.inputs
        if not (bias or x.quant):
            return None
        total = graph.add(self, centered(graph, x), centered(graph, w)) if x.quant else graph.add(self, x, w)
        if bias:
            total = graph.add(Add(), total, *bias, name="" if node.output.quant else node.output.name)
        return requantized(graph, total, self.multiplier(node), node.output) if node.output.quant else total


@dataclass(frozen=True)
class Conv(Product):
    """x is [batch, height, width, channels] and w is [outputs, height, width, channels / groups]."""

    sliding: Sliding = field(default_factory=Sliding)
    groups: int = 1

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Type:
        fits = x.rank == w.rank == 4 and self.groups >= 1 and x.shape[3] == w.shape[3] * self.groups
        require(
            fits and w.shape[0] % self.groups == 0, f"weights {w.shape} do not fit {x.shape} in {self.groups} groups"
        )
        require(
            bias is None or bias.shape == w.shape[:1], f"the bias is not one value for each of {w.shape[0]} outputs"
        )
        return self.result((x.shape[0], *self.sliding.output_size(x.shape[1:3], w.shape[1:3]), w.shape[0]), x, w)

    def multiply(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        grouped = w.reshape(self.groups, w.shape[0] // self.groups, *w.shape[1:])
        image = (x.shape[0], *self.sliding.output_size(x.shape[1:3], w.shape[1:3]))
        total = np.zeros((self.groups, np.prod(image), grouped.shape[1]))
        for row, column, seen in self.sliding.taps(x, w.shape[1:3], 0):
            pixels = seen.reshape(total.shape[1], self.groups, w.shape[3]).transpose(1, 0, 2)
            total += pixels @ grouped[:, :, row, column].transpose(0, 2, 1)
        return total.transpose(1, 0, 2).reshape(*image, w.shape[0])


@dataclass(frozen=True)
class MatMul(Product):
    """[..., m, k] times [..., k, n], both of rank 2 or more, with broadcast leading axes."""

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Type:
        leading = zip(x.shape[-3::-1], w.shape[-3::-1], strict=False)
        fits = min(x.rank, w.rank) >= 2 and x.shape[-1] == w.shape[-2]
        require(fits and all(a == b or 1 in (a, b) for a, b in leading), f"cannot multiply {x.shape} by {w.shape}")
        return self.result((*np.broadcast_shapes(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-1]), x, w)

    def multiply(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return x @ w
