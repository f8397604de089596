"""Activations that are rounded to bytes with a scale for each block, as products with block weights may ask for."""

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.arithmetic import Cast, Mul
from opkiln.codegen.ops.base import Elementwise, Op, Type, require
from opkiln.codegen.ops.movement import Reshape
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.quantized import round_to_int
from opkiln.schedules.deferred import tirx
from opkiln.schedules.expressions import size_bits
from opkiln.schedules.problems import Expr

_LARGEST_LEVEL = 127
_LEAST_STEP = np.finfo(np.float32).tiny  # to divide by


def _levels(x: np.ndarray, step: np.ndarray) -> np.ndarray:
    return np.rint(np.nan_to_num(x * (np.float32(1) / np.maximum(step, _LEAST_STEP))))


def _steps(sizes: np.ndarray) -> np.ndarray:
    return sizes / np.float32(_LARGEST_LEVEL)


class _SizeBits(Elementwise, key="SizeBits"):
    dtype = "int32"

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return np.abs(x).view(np.int32)

    def expression(self, x: Expr) -> Expr:
        return size_bits(x)


class _Step(Elementwise, key="BlockStep"):
    """From the bits of a block's largest size."""

    dtype = "float32"

    def reference(self, node: Node, bits: np.ndarray) -> np.ndarray:
        return _steps(bits.view(np.float32))

    def expression(self, bits: Expr) -> Expr:
        return tirx.reinterpret("float32", bits) / tirx.const(_LARGEST_LEVEL, "float32")


class _Level(Elementwise, key="BlockLevel"):
    """(x, step). Where the step is not finite any level will do."""

    dtype, jumps, rounds_to_nearest = "int8", True, True

    def reference(self, node: Node, x: np.ndarray, step: np.ndarray) -> np.ndarray:
        return _levels(x, step)

    def expression(self, x: Expr, step: Expr) -> Expr:
        one, least = (tirx.const(float(value), "float32") for value in (1, _LEAST_STEP))
        return round_to_int(x * (one / tirx.Select(step < least, least, step))).astype("int8")


class RoundInBlocks(Op):
    """Each block of the last axis becomes whole steps, of which its largest size is 127."""

    size: int
    jumps = rounds_to_nearest = True

    def infer(self, x: Tensor) -> Type:
        require(x.dtype == "float32" and x.shape[-1] % self.size == 0, f"{x} is no blocks of {self.size} floats")
        return Type(x.shape, x.dtype)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        blocks = x.reshape(-1, self.size)
        steps = _steps(np.abs(blocks).max(1, keepdims=True))
        return (_levels(blocks, steps) * steps).reshape(x.shape)

    def levels_and_steps(self, graph: Graph, x: Tensor) -> tuple[Tensor, Tensor]:
        """As int8 of [blocks, size], and float32 of [blocks, 1]."""
        blocks = graph.add(Reshape((x.size // self.size, self.size)), x)
        steps = graph.add(_Step(), graph.add(Reduce("max", (1,)), graph.add(_SizeBits(), blocks)))
        return graph.add(_Level(), blocks, steps), steps

    def rounded(self, graph: Graph, blocks: Tensor, largest: Tensor) -> Tensor:
        """Given the bits of each block's largest size."""
        steps = graph.add(_Step(), largest)
        return graph.add(Mul(), graph.add(Cast("float32"), graph.add(_Level(), blocks, steps)), steps)

    def expand(self, graph: Graph, node: Node) -> Tensor:
        levels, steps = self.levels_and_steps(graph, node.inputs[0])
        rounded = graph.add(Mul(), graph.add(Cast("float32"), levels), steps)
        return graph.add(Reshape(node.output.shape), rounded, like=node.output)
