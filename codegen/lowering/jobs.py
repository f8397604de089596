"""Turns fused groups into workloads over places, adding a copy only where a view will not do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opkiln.codegen.graph import Graph, Node, Shape, Tensor, constant
from opkiln.codegen.lowering.forms import Depthwise
from opkiln.codegen.lowering.fusion import Fused, Group, fuse, stored_type
from opkiln.codegen.lowering.places import Place, borders, destinations, parts
from opkiln.codegen.lowering.winograd import FromTiles, ToTiles
from opkiln.codegen.ops.base import Indexed, ScalarSetup, View
from opkiln.codegen.ops.movement import Broadcast, Concat, Gather, Pad
from opkiln.codegen.ops.pooling import Pool, Reduce
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.codegen.ops.quantized import Lookup
from opkiln.codegen.ops.resampling import Interpolate
from opkiln.schedules import problems
from opkiln.schedules.addressing import coalesced
from opkiln.schedules.problems import Access, Epilogue, Workload


@dataclass(frozen=True)
class RowReach:
    """Output row r of an image reads `extent` rows of the first operand, from r * stride - above on."""

    stride: int = 1
    extent: int = 1
    above: int = 0

    def rows(self, begin: int, end: int, height: int) -> tuple[int, int]:
        """The rows of an input of that height that a range of output rows reads."""
        first, past = begin * self.stride - self.above, (end - 1) * self.stride - self.above + self.extent
        return min(max(first, 0), height), min(max(past, 0), height)


@dataclass(frozen=True)
class Job:
    layers: tuple[str, ...]
    work: Workload | ScalarSetup
    places: tuple[Place, ...]  # in argument order, so the output is last
    weights: Place | None = None  # over (groups, *depth, columns); to be packed, and passed second
    reach: RowReach | None = None

    @property
    def rows(self) -> tuple[int, int]:
        """How many images it works through, and the rows of each."""
        problem = self.work.problem if isinstance(self.work, Workload) else None
        by_tiles = isinstance(problem, problems.TileTransform) and not problem.forward
        images, rows, *_ = (*self.places[0 if by_tiles else -1].shape, 1, 1)
        return images, rows


def _broadcast(place: Place, shape: Shape) -> Place:
    seen = place.seen_through(Broadcast(shape), shape)
    assert seen is not None
    return seen


def _has_unit_stride(place: Place) -> bool:
    return place.strides[-1] == 1 or place.shape[-1] == 1


@dataclass(frozen=True)
class _Tail:
    """A group's elementwise part, with its side operands and last its output, each over the output's shape."""

    layers: tuple[str, ...]
    formula: Fused
    places: tuple[Place, ...]

    @property
    def shape(self) -> Shape:
        return self.places[-1].shape

    @property
    def strides(self) -> list[Shape]:
        return [place.strides for place in self.places]

    def job(self, shape: Shape, strides: Sequence[Shape], problem: problems.Problem, *operands: Place) -> Job:
        *sides, output = (Access(place.dtype, steps) for place, steps in zip(self.places, strides, strict=True))
        workload = Workload(shape, problem, Epilogue(self.formula, tuple(sides), output))
        return Job(self.layers, workload, (*operands, *self.places))


def jobs_of(graph: Graph) -> list[Job]:
    planner = _Planner(graph)
    for group in fuse(graph):
        planner.add(group)
    for index, (name, tensor) in enumerate(graph.outputs.items()):
        place = planner.place(tensor)
        in_place = (place.buffer.space, place.buffer.index, place.offset) == ("output", index, 0) and place.is_dense
        if tensor.size and not in_place:
            planner.copy((name,), place, Place.dense(tensor, "output", index))
    return planner.jobs


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self.jobs: list[Job] = []
        self.wanted = destinations(graph)
        # Centered values have 9 bits and small tiles add 2, but large tiles take up all 16.
        self.large = {node.output for node in graph.nodes if isinstance(node.op, ToTiles) and node.op.size > 2}
        self.places = {tensor: Place.dense(tensor, "input", index) for index, tensor in enumerate(graph.inputs)}

    def place(self, tensor: Tensor) -> Place:
        if tensor not in self.places:
            fresh = Place.dense(tensor, "workspace" if tensor.data is None else "constant")
            self.places[tensor] = self.wanted.get(tensor, fresh)
        return self.places[tensor]

    def copy(self, layers: tuple[str, ...], source: Place, target: Place) -> None:
        self.jobs.append(_elementwise(_Tail(layers, Fused(), (_broadcast(source, target.shape), target))))

    def dense_copy(self, node: Node, source: Place) -> Place:
        target = Place.dense(Tensor(f"{source.buffer.name}/copy", source.shape, source.dtype))
        self.copy((node.name,), source, target)
        return target

    def add(self, group: Group) -> None:
        node = group.anchor
        if node and isinstance(node.op, View):
            self._view(node, node.op)
        elif node and isinstance(node.op, Concat | Pad):
            self._assemble(node)
        elif node and isinstance(node.op, ScalarSetup):
            self.jobs.append(Job(group.layers, node.op, tuple(self.place(t) for t in (*node.inputs, node.output))))
        else:
            sides = (_broadcast(self.place(side), group.output.shape) for side in group.sides)
            tail = _Tail(group.layers, group.formula, (*sides, self.place(group.output)))
            job = self._anchored(node, tail) if node else _elementwise(tail)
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

    def _anchored(self, node: Node, tail: _Tail) -> Job:
        op, x = node.op, self.place(node.inputs[0])
        if isinstance(op, Conv):
            return self._convolution(node, op, tail)
        if isinstance(op, MatMul):
            return self._matrix_product(node, tail)
        if isinstance(op, Depthwise | Pool):
            return self._window(node, op, tail)
        if isinstance(op, ToTiles | FromTiles):
            x = x if _has_unit_stride(x) else self.dense_copy(node, x)
            forward = isinstance(op, ToTiles)
            transform = problems.TileTransform(forward, op.size, x.access, op.image)
            # The last tile moves back into the image, so it may start before its turn.
            reach = RowReach(op.size, 2 * op.size + 1, op.size - 1) if forward else RowReach()
            return replace(tail.job(tail.shape, tail.strides, transform, x), reach=reach)
        if isinstance(op, Reduce):
            return _reduction(op, x, tail, stored_type(node.output.dtype))
        assert isinstance(op, Indexed), f"{op.label} is neither a primitive nor expands"
        operands = [self.place(tensor) for tensor in node.inputs]
        shape, strides = tail.shape or (1,), [steps or (1,) for steps in tail.strides]
        if carried := _carried_axes(op, len(x.shape)):  # merged, so that few channels still fill vectors
            run, merged = coalesced(shape[-carried:], *(steps[-carried:] for steps in (x.strides, *strides)))
            steps, *strides = ((*old[:-carried], *new) for old, new in zip((x.strides, *strides), merged, strict=True))
            operands[0] = replace(x, shape=(*x.shape[:-carried], *run), strides=steps)
            shape = (*shape[:-carried], *run)
        problem = problems.Indexed(op, tuple(p.access for p in operands), tuple(p.shape for p in operands))
        return tail.job(shape, strides, problem, *operands)

    def _window(self, node: Node, op: Depthwise | Pool, tail: _Tail) -> Job:
        x, *weights = (self.place(tensor) for tensor in node.inputs)
        x = x if _has_unit_stride(x) else self.dense_copy(node, x)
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
        )
        reach = RowReach(sliding.strides[0], (size[0] - 1) * sliding.dilations[0] + 1, sliding.pads[0][0])
        return replace(tail.job(tail.shape, tail.strides, problem, x, *weights), reach=reach)

    def _rows_for_product(self, node: Node, is_contiguous: bool) -> Place:
        """Integer kernels read whole words, which may reach past a row's end. Only the workspace allows that."""
        x = self.place(node.inputs[0])
        readable = x.dtype == "float32" or (is_contiguous and x.buffer.space == "workspace")
        return x if readable else self.dense_copy(node, x)

    def _convolution(self, node: Node, op: Conv, tail: _Tail) -> Job:
        outputs, height, width, channels = node.inputs[1].shape
        columns, x = outputs // op.groups, self.place(node.inputs[0])
        planar = x.strides[2] * op.sliding.dilations[1] == 1 and width > 1
        x = self._rows_for_product(node, planar or _has_unit_stride(x))
        (down, across), (row_gap, column_gap) = op.sliding.strides, op.sliding.dilations
        by_image, by_row, by_column, by_channel = x.strides
        rows = (by_channel * channels, by_image, by_row * down, by_column * across)
        depth = [(height, by_row * row_gap), (width, by_column * column_gap), (channels, by_channel)]
        # Integers are multiplied in words, so their contiguous axis comes last.
        order = range(3) if x.dtype == "float32" else sorted(range(3), key=lambda axis: -abs(depth[axis][1]))

        def grouped(strides: Shape) -> Shape:
            return (strides[3] * columns, *strides)

        w = self.place(node.inputs[1])
        by_output, *by_depth = w.strides
        w_shape = (op.groups, *(depth[axis][0] for axis in order), columns)
        w = replace(w, shape=w_shape, strides=(by_output * columns, *(by_depth[axis] for axis in order), by_output))
        x_strides = (*rows, *(depth[axis][1] for axis in order))
        shape = (op.groups, *tail.shape[:3], columns)
        job = self._product(node, tail, shape, [grouped(steps) for steps in tail.strides], x, x_strides, w)
        return replace(job, reach=RowReach(down, (height - 1) * row_gap + 1))

    def _matrix_product(self, node: Node, tail: _Tail) -> Job:
        *batch, rows, columns = tail.shape
        depth = node.inputs[0].shape[-1]
        x = self._rows_for_product(node, _has_unit_stride(self.place(node.inputs[0])))
        x, w = _broadcast(x, (*batch, rows, depth)), _broadcast(self.place(node.inputs[1]), (*batch, depth, columns))
        if not any(w.strides[:-2]):  # one matrix for the whole batch
            w = replace(w, shape=(1, depth, columns), strides=(0, *w.strides[-2:]))
            return self._product(node, tail, (1, *tail.shape), [(0, *s) for s in tail.strides], x, (0, *x.strides), w)
        # Leading axes that cannot be one axis of groups are run one index at a time.
        all_strides = [x.strides, w.strides, *tail.strides]
        (*outer, groups), leading = coalesced(batch, *(strides[:-2] for strides in all_strides))
        jobs = []
        for index in np.ndindex(*outer):
            x_part, w_part, *ends = (
                Place(p.buffer, p.dtype, (*outer, groups, *p.shape[-2:]), (*steps, *p.strides[-2:]), p.offset).at(index)
                for p, steps in zip((x, w, *tail.places), leading, strict=True)
            )
            part = replace(tail, places=tuple(ends))
            jobs.append(self._product(node, part, part.shape, part.strides, x_part, x_part.strides, w_part))
        self.jobs += jobs[:-1]
        return jobs[-1]

    def _product(
        self, node: Node, tail: _Tail, shape: Shape, strides: list[Shape], x: Place, x_strides: Shape, w: Place
    ) -> Job:
        """`x_strides` is over (groups, *rows, *depth), `w` over (groups, *depth, columns), the rest over `shape`."""
        groups, *rows, columns = shape
        rank, known = 1 + len(rows), w.buffer.data is not None
        if not known and not (_has_unit_stride(w) and (len(w.shape) == 3 or w.is_dense)):
            w = self.dense_copy(node, w)
        row_shape, (x_rows, *end_rows) = coalesced(rows, x_strides[1:rank], *(steps[1:rank] for steps in strides))
        depth, (x_depth, *w_depth) = coalesced(w.shape[1:-1], x_strides[rank:], *([] if known else [w.strides[1:-1]]))
        if x.dtype != "float32" and x_depth[-1] != 1:  # one channel of a strided image: each tap is a run of its own
            depth, x_depth, w_depth = (*depth, 1), (*x_depth, 1), [(*steps, 0) for steps in w_depth]
        by_group = [0 if groups == 1 else steps[0] for steps in (x_strides, w.strides, *strides)]
        problem = problems.Product(
            Access(x.dtype, (by_group[0], *x_rows, *x_depth)),
            depth,
            None if known else Access(w.dtype, (by_group[1], *w_depth[0], 1)),
            w.dtype,
            x.dtype == "int16" and node.inputs[0] not in self.large,
        )
        ends = [(g, *by_row, steps[-1]) for g, by_row, steps in zip(by_group[2:], end_rows, strides, strict=True)]
        job = tail.job((groups, *row_shape, columns), ends, problem, x, *([] if known else [w]))
        return replace(job, weights=w) if known else job


def _carried_axes(op: Indexed, rank: int) -> int:
    """How many of its first operand's last axes are also the last of its output, index for index."""
    if isinstance(op, Gather | Interpolate):
        return rank - 1 - op.axis
    return rank if isinstance(op, Lookup) else 0


def _elementwise(tail: _Tail) -> Job:
    shape, strides = coalesced(tail.shape, *tail.strides)
    return tail.job(shape, strides, problems.Elementwise())


def _reduction(op: Reduce, x: Place, tail: _Tail, accumulator: str) -> Job:
    axes = sorted(op.axes)
    extents, (inner,) = coalesced([x.shape[axis] for axis in axes], [x.strides[axis] for axis in axes])
    shape, (outer, *strides) = coalesced(tail.shape, x.strides, *tail.strides)
    problem = problems.Reduction(op.combiner, Access(x.dtype, (*outer, *inner)), extents, accumulator, op.ordered)
    return tail.job(shape, strides, problem, x)
