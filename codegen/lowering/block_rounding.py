"""Rounding in blocks as one kernel, where a machine can give each element the largest size in its row."""

import numpy as np

from opkiln.codegen.graph import Node, Rewrite, Tensor
from opkiln.codegen.lowering.placer import Job, PlacedEpilogue
from opkiln.codegen.lowering.places import Place
from opkiln.codegen.ops.base import Op, Type
from opkiln.codegen.ops.blocks import RoundInBlocks
from opkiln.codegen.ops.movement import Reshape
from opkiln.schedules.cuda.whole_rows import LONGEST_ROW, LargestSize
from opkiln.schedules.families import has_family
from opkiln.targets.machines import Machine


class LargestSizes(Op):
    """Of a matrix, as `LargestSize` has them."""

    def infer(self, x: Tensor) -> Type:
        return Type(x.shape, "int32")

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(np.abs(x).view(np.int32).max(1, keepdims=True), x.shape)


def round_whole_blocks(graph: Rewrite, node: Node, machine: Machine) -> Tensor | None:
    if not (isinstance(op := node.op, RoundInBlocks) and op.size <= LONGEST_ROW and has_family(LargestSize, machine)):
        return None
    blocks = graph.add(Reshape((node.output.size // op.size, op.size)), *node.inputs)
    rounded = op.rounded(graph, blocks, graph.add(LargestSizes(), blocks))
    return graph.add(Reshape(node.output.shape), rounded, like=node.output)


def largest_sizes(x: Place, epilogue: PlacedEpilogue) -> Job:
    return epilogue.job(epilogue.shape, epilogue.strides, LargestSize(x.access), x)
