"""A normalisation of contiguous rows as one workload, where a machine has a family for it."""

import numpy as np

from opkiln.codegen.graph import Node, Rewrite, Tensor
from opkiln.codegen.lowering.placer import Job, PlacedEpilogue
from opkiln.codegen.lowering.places import Place
from opkiln.codegen.ops.base import Op, Type
from opkiln.codegen.ops.movement import Transpose
from opkiln.codegen.ops.normalization import Normalize
from opkiln.schedules.addressing import coalesced
from opkiln.schedules.cuda.whole_rows import LONGEST_ROW
from opkiln.schedules.families import has_family
from opkiln.schedules.problems import Access, Normalization
from opkiln.schedules.sizes import is_open
from opkiln.targets.machines import Gpu, Machine


class NormalizeRows(Op):
    """`Normalize` along the last axis, as a primitive."""

    epsilon: float
    centered: bool

    def infer(self, x: Tensor) -> Type:
        return Type(x.shape, x.dtype)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return Normalize((x.ndim - 1,), self.epsilon, self.centered).reference(node, x)


def keep_rows_whole(graph: Rewrite, node: Node, machine: Machine) -> Tensor | None:
    op, last = node.op, node.output.rank - 1
    if not isinstance(op, Normalize) or op.axes != (last,) or not has_family(Normalization, machine):
        return None
    turn, length = graph.producer(node.inputs[0]), node.output.shape[-1]
    if is_open(length) or length < Normalization.SHORTEST_ROW or (isinstance(machine, Gpu) and length > LONGEST_ROW):
        return None
    if turn and isinstance(turn.op, Transpose) and turn.op.perm[-1] != last:
        return None
    return graph.add(NormalizeRows(op.epsilon, op.centered), *node.inputs, like=node.output)


def normalization(op: NormalizeRows, x: Place, epilogue: PlacedEpilogue) -> Job:
    *rows, length = epilogue.shape
    whole = (x.strides, *epilogue.strides)
    shape, outer = coalesced(rows, *(each[:-1] for each in whole))
    of_x, *strides = ((*steps, each[-1]) for steps, each in zip(outer, whole, strict=True))
    return epilogue.job((*shape, length), strides, Normalization(Access(x.dtype, of_x), op.epsilon, op.centered), x)
