"""Graphs of one layer, with inputs for them, and the kernels that they lower to."""

import math
from dataclasses import dataclass

import numpy as np

from opkiln.codegen.graph import Graph, Quant, Tensor, constant
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.codegen.ops.windows import Sliding


@dataclass(frozen=True)
class Numbers:
    """The types and zero points of a layer's activations and weights."""

    dtype: str
    zero_point: int = 0
    weight_type: str = "float32"
    weight_zero_point: int = 0

    def quant(self, scale):
        return None if self.dtype == "float32" else Quant.of(scale, self.zero_point)


FLOATS = Numbers("float32")
BYTES = Numbers("int8", -7, "int8")
WIDE_WEIGHTS = Numbers("uint8", 131, "uint8", 120)  # less their zero point, these weights do not fit int8


def values(rng, shape, dtype):
    """Floats are small whole numbers, so that their sums are exact in any order."""
    low, high = {"int8": (-128, 127), "uint8": (0, 255), "float32": (-8, 8), "bool": (0, 1)}.get(dtype, (-255, 255))
    return rng.integers(low, high, shape, endpoint=True).astype(dtype)


def layer(op, *operands, like=None):
    graph = Graph([operand for operand in operands if operand.data is None])
    graph.outputs["y"] = graph.add(op, *operands, like=like)
    return graph


def activations(shape, numbers, name="x"):
    return Tensor(name, tuple(shape), numbers.dtype, numbers.quant(0.5))


def _product(rng, op, x_shape, w_shape, columns, numbers, known=True):
    quantized = numbers.dtype != "float32"
    w_quant = Quant.of(0.25, numbers.weight_zero_point) if quantized else None
    data = values(rng, w_shape, numbers.weight_type)
    data.flat[0] = np.iinfo(data.dtype).max if quantized else 1  # so that even a few weights span their type
    w = Tensor("w", tuple(w_shape), numbers.weight_type, w_quant, data if known else None)
    bias = constant(values(rng, columns, "int32" if quantized else "float32"))
    # Typical sums are 40 steps from the zero point, so clamping hides little.
    y = Tensor("y", (), numbers.dtype, numbers.quant(17 * math.sqrt(math.prod(w_shape) / columns)))
    return layer(op, activations(x_shape, numbers), w, bias, like=y)


def matrix_product(rng, rows, depth, columns, numbers, known=True):
    return _product(rng, MatMul(), (rows, depth), (depth, columns), columns, numbers, known)


def convolution(rng, image, channels, outputs, numbers, size=1, stride=1, dilation=1, groups=1, batch=1):
    pad = dilation * (size // 2)
    op = Conv(Sliding((stride,) * 2, (dilation,) * 2, ((pad, pad),) * 2), groups)
    return _product(rng, op, (batch, *image, channels), (outputs, size, size, channels // groups), outputs, numbers)


def kernel_of(graph, machine, family):
    """The graph's last kernel of a family, with default knobs."""
    seen = []
    lower(graph, machine, seen.append)
    return [kernel for kernel in seen if kernel.family is family][-1]
