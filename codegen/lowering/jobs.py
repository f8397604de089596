"""Turns fused groups into workloads over places, adding a copy only where a view will not do."""

from collections.abc import Sequence
from dataclasses import replace

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.lowering.attention import attention
from opkiln.codegen.lowering.block_rounding import LargestSizes, largest_sizes
from opkiln.codegen.lowering.contractions import contraction
from opkiln.codegen.lowering.control import add_control
from opkiln.codegen.lowering.forms import Depthwise
from opkiln.codegen.lowering.fusion import Group, fuse
from opkiln.codegen.lowering.narrow_weights import BlockMatMul
from opkiln.codegen.lowering.normalization import NormalizeRows, normalization
from opkiln.codegen.lowering.placer import (
    Job,
    PlacedEpilogue,
    Placer,
    RowReach,
    broadcast,
    elementwise,
    has_unit_stride,
)
from opkiln.codegen.lowering.places import Place, borders, parts
from opkiln.codegen.lowering.product_jobs import block_product, convolution, matrix_product
from opkiln.codegen.lowering.segment_jobs import segment_transform
from opkiln.codegen.lowering.segments import FromSegments, ToSegments
from opkiln.codegen.lowering.winograd import FromTiles, ToTiles
from opkiln.codegen.ops.attention import Attention
from opkiln.codegen.ops.base import Indexed, ScalarSetup, View
from opkiln.codegen.ops.control import Control, Result
from opkiln.codegen.ops.custom.primitives import Contract
from opkiln.codegen.ops.movement import Concat, Pad
from opkiln.codegen.ops.pooling import Pool, Reduce
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.schedules import problems
from opkiln.schedules.addressing import coalesced
from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import Access


def jobs_of(graph: Graph) -> list[Job]:
    return placed_jobs(graph, Place.of_caller(graph, "input"), Place.of_caller(graph, "output"))


def placed_jobs(graph: Graph, inputs: Sequence[Place], outputs: Sequence[Place]) -> list[Job]:
    planner = _Planner(graph, inputs, outputs)
    for group in fuse(graph):
        planner.add(group)
    for (name, tensor), target in zip(graph.outputs.items(), outputs, strict=True):
        if tensor.size and not planner.place(tensor).is_same(target):
            planner.copy((name,), planner.place(tensor), target)
    return planner.jobs


class _Planner(Placer):
    def __init__(self, graph: Graph, inputs: Sequence[Place], outputs: Sequence[Place]) -> None:
        super().__init__(graph, inputs, outputs)
        self._results: dict[Tensor, list[Place]] = {}  # of each loop and branch
        self._readers = graph.consumers()

    def add(self, group: Group) -> None:
        node = group.anchor
        if node and isinstance(node.op, View):
            self._view(node, node.op)
        elif node and isinstance(node.op, Concat | Pad):
            self._assemble(node)
        elif node and isinstance(node.op, Control):
            self._results[node.output] = add_control(self, node, node.op, self._readers[node.output], placed_jobs)
        elif node and isinstance(node.op, Result):
            self.places[node.output] = self._results[node.inputs[0]][node.op.index]
        elif node and isinstance(node.op, ScalarSetup):
            self.jobs.append(Job(group.layers, node.op, tuple(self.place(t) for t in (*node.inputs, node.output))))
        else:
            sides = (broadcast(self.place(side), group.output.shape) for side in group.sides)
            epilogue = PlacedEpilogue(group.layers, group.formula, (*sides, self.place(group.output)))
            job = self._anchored(node, epilogue) if node else elementwise(epilogue)
            self.jobs.append(job)

    def _view(self, node: Node, op: View) -> None:
        source, shape = self.place(node.inputs[0]), node.output.shape
        seen = source.seen_through(op, shape) or self.dense_copy(node, source).seen_through(op, shape)
        assert seen is not None
        self.places[node.output] = seen

    def _assemble(self, node: Node) -> None:
        whole = self.place(node.output)
        for part, target in parts(node, whole):
            if not self.place(part).is_same(target):
                self.copy((node.name,), self.place(part), target)
        if isinstance(node.op, Pad):
            value = self.place(constant(node.op.value, node.output.dtype))
            for box in borders(node.op, whole):
                self.copy((node.name,), value, box)

    def _anchored(self, node: Node, epilogue: PlacedEpilogue) -> Job:
        op, x = node.op, self.place(node.inputs[0])
        if isinstance(op, Conv):
            return convolution(self, node, op, epilogue)
        if isinstance(op, MatMul):
            return matrix_product(self, node, epilogue)
        if isinstance(op, BlockMatMul):
            return block_product(self, node, epilogue)
        if isinstance(op, Depthwise | Pool):
            return self._window(node, op, epilogue)
        if isinstance(op, ToTiles | FromTiles):
            return self._tile_transform(node, op, epilogue)
        if isinstance(op, Attention):
            return attention(self, node, op, epilogue)
        if isinstance(op, ToSegments | FromSegments):
            return segment_transform(self, node, op, epilogue)
        if isinstance(op, NormalizeRows):
            return normalization(op, x, epilogue)
        if isinstance(op, LargestSizes):
            return largest_sizes(x, epilogue)
        if isinstance(op, Contract):
            return contraction(self, node, op, epilogue)
        if isinstance(op, Reduce):
            return _reduction(op, x, epilogue, node.output.dtype.stored)
        assert isinstance(op, Indexed), f"{op.label} is neither a primitive nor expands"
        operands = [self.place(tensor) for tensor in node.inputs]
        shape, strides = epilogue.shape or (1,), [steps or (1,) for steps in epilogue.strides]
        if not epilogue.shape:  # a scalar is computed as a vector of one, and so is the index that picks it
            operands = [p if p.shape else replace(p, shape=(1,), strides=(0,)) for p in operands]
        if carried := op.carried_axes(len(x.shape)):  # merged, so that few channels still fill vectors
            run, merged = coalesced(shape[-carried:], *(steps[-carried:] for steps in (x.strides, *strides)))
            steps, *strides = ((*old[:-carried], *new) for old, new in zip((x.strides, *strides), merged, strict=True))
            operands[0] = replace(x, shape=(*x.shape[:-carried], *run), strides=steps)
            shape = (*shape[:-carried], *run)
        problem = problems.Indexed(op, tuple(p.access for p in operands), tuple(p.shape for p in operands))
        return epilogue.job(shape, strides, problem, *operands)

    def _tile_transform(self, node: Node, op: ToTiles | FromTiles, epilogue: PlacedEpilogue) -> Job:
        x, *others = (self.place(tensor) for tensor in node.inputs)
        x = x if has_unit_stride(x) else self.dense_copy(node, x)
        forward = isinstance(op, ToTiles)
        source = problems.Source(others[0].access, others[0].shape[3]) if others else None
        transform = problems.TileTransform(forward, op.size, x.access, op.image, source)
        # The last tile moves back into the image, so it may start before its turn.
        reach = RowReach(op.size, 2 * op.size + 1, op.size - 1) if forward else RowReach()
        job = replace(epilogue.job(epilogue.shape, epilogue.strides, transform, x, *others[:1]), reach=reach)
        if not others:
            return job
        weights, columns = others[1], epilogue.shape[3]
        by_output, *_, by_channel = weights.strides
        shape = ((op.size + 2) ** 2, weights.shape[3], columns)
        return replace(job, weights=replace(weights, shape=shape, strides=(by_output * columns, by_channel, by_output)))

    def _window(self, node: Node, op: Depthwise | Pool, epilogue: PlacedEpilogue) -> Job:
        x, *weights = (self.place(tensor) for tensor in node.inputs)
        x = x if has_unit_stride(x) else self.dense_copy(node, x)
        weights = [w if w.is_dense else self.dense_copy(node, w) for w in weights]
        size, sliding = op.size if isinstance(op, Pool) else (weights[0].shape[0], weights[0].shape[1]), op.sliding
        problem = problems.Window(
            op.combiner if isinstance(op, Pool) else "sum",
            x.access,
            (x.shape[1], x.shape[2]),
            size,
            sliding.strides,
            sliding.dilations,
            (sliding.pads[0][0], sliding.pads[1][0]),
            bool(weights),
            node.output.dtype,
            op.group if isinstance(op, Depthwise) else 1,
            op.zero_points if isinstance(op, Depthwise) else None,
        )
        reach = RowReach(sliding.strides[0], (size[0] - 1) * sliding.dilations[0] + 1, sliding.pads[0][0])
        packed = weights.pop() if problem.zero_points else None  # bytes are constants, in the order that a family wants
        job = epilogue.job(epilogue.shape, epilogue.strides, problem, x, *weights)
        return replace(job, weights=packed, reach=replace(reach, stays_inside=bool(problem.zero_points)))


def _reduction(op: Reduce, x: Place, epilogue: PlacedEpilogue, accumulator: DType) -> Job:
    axes = sorted(op.axes)
    extents, (inner,) = coalesced([x.shape[axis] for axis in axes], [x.strides[axis] for axis in axes])
    shape, (outer, *strides) = coalesced(epilogue.shape, x.strides, *epilogue.strides)
    problem = problems.Reduction(op.combiner, Access(x.dtype, (*outer, *inner)), extents, accumulator, op.ordered)
    return epilogue.job(shape, strides, problem, x)
