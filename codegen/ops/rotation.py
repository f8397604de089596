"""Rotary position embedding."""

from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Mul
from opkiln.codegen.ops.movement import Reshape, Slice


def rotated_halves(graph: Graph, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each feature of the last axis' first half with its partner in the second. That is one elementwise kernel.

    The cosines and sines have a value for each feature, or one for each pair.
    """
    half = x.shape[-1] // 2

    def halved(y: Tensor) -> Tensor:
        return graph.add(Reshape((*y.shape[:-1], y.shape[-1] // half, half)), y)

    halves, signed = halved(x), graph.add(Mul(), halved(sin), constant([[-1], [1]], x.dtype))
    swapped = graph.add(Slice(x.rank - 1, 1, 2, -1), halves)
    y = graph.add(Add(), graph.add(Mul(), halves, halved(cos)), graph.add(Mul(), swapped, signed))
    return graph.add(Reshape(x.shape), y)
