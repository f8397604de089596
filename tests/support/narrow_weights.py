"""Narrow weights of every kind, whose products with small whole numbers are exact in any order."""

import ml_dtypes
import numpy as np
from support.layers import FLOATS, activations, layer, values

from opkiln.codegen.graph import Graph, constant
from opkiln.codegen.ops.arithmetic import Add, Mul
from opkiln.codegen.ops.blocks import RoundInBlocks
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.codegen.ops.windows import Sliding
from opkiln.schedules.encodings import encoded_floats, encoded_levels

# Bits, the depth that shares a scale (0 for all of it), and the types that hold the scales and the zero points.
LEVELS = {
    "4 bits": (4, 32, "float16", None),
    "4 bits with zero points": (4, 16, "float32", "uint8"),
    "2 bits with float zero points": (2, 64, "float16", "float32"),
    "8 bits by column": (8, 0, "float32", "uint8"),
    "8 bits": (8, 16, "float16", None),
}
KINDS = ["float16", "bfloat16", *LEVELS]


def narrow_weights(rng, kind, *shape):
    """For [outputs, ..., depth]."""
    if kind not in LEVELS:
        return encoded_floats((rng.integers(-64, 64, shape) / 4).astype(getattr(ml_dtypes, kind, kind)))
    bits, block, scale_type, zero_type = LEVELS[kind]
    box = (1, *shape[1:]) if block == 0 else (*[1] * (len(shape) - 1), block)
    boxes = [-(-extent // side) for extent, side in zip(shape, box, strict=True)]
    scales = rng.choice([1, -1, 2], boxes) * (1.0 if scale_type == "float16" else 2.0**-30)
    zero_points = rng.integers(0, 2**bits, boxes) + (zero_type == "float32") / 2 if zero_type else 2 ** (bits - 1)
    return encoded_levels(rng.integers(0, 2**bits, shape, np.uint8), scales, zero_points, box)


def narrow_product(rng, kind, rows, depth, columns):
    w = constant(narrow_weights(rng, kind, columns, depth).transpose())
    return layer(MatMul(), activations((rows, depth), FLOATS), w, constant(values(rng, columns, "float32")))


def narrow_convolution(rng, kind, image, channels, outputs, groups=1):
    w = constant(narrow_weights(rng, kind, outputs, 3, 3, channels // groups))
    return layer(Conv(Sliding((2, 2), pads=((1, 1), (1, 1))), groups), activations((2, *image, channels), FLOATS), w)


def product_in_bytes(rng, kind, rows, depth, columns):
    """Each block's first value is 127 or 254, so that its step is 1 or 2."""
    x, block = activations((rows, depth), FLOATS), LEVELS[kind][1]
    graph, is_first = Graph([x]), np.arange(depth) % block == 0
    kept = graph.add(Mul(), x, constant(~is_first, "float32"))
    spread = graph.add(Add(), kept, constant(is_first * rng.choice([127, -254], depth), "float32"))
    w = constant(narrow_weights(rng, kind, columns, depth).transpose())
    graph.outputs["y"] = graph.add(MatMul(), graph.add(RoundInBlocks(block), spread), w)
    return graph
