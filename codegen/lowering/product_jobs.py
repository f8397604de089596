"""Convolutions and matrix products as one kind of workload: groups of rows by columns, summed over a depth."""

import itertools
from dataclasses import replace

from opkiln.codegen.graph import Node
from opkiln.codegen.lowering.placer import (
    BodyEnd,
    BodyStart,
    Job,
    PlacedEpilogue,
    Placer,
    RowReach,
    broadcast,
    has_unit_stride,
)
from opkiln.codegen.lowering.places import Place
from opkiln.codegen.ops.products import Conv, Product
from opkiln.schedules import problems
from opkiln.schedules.addressing import coalesced
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import EncodedArray, Encoding
from opkiln.schedules.problems import Access
from opkiln.schedules.sizes import Shape, dimension, is_open, most, typical

_LONG_LINE = 14  # pixels, which fill the tallest tile


def _rows_for_product(placer: Placer, node: Node, is_contiguous: bool) -> Place:
    """Integer kernels read whole words, which may reach past a row's end. Only the workspace allows that."""
    x = placer.place(node.inputs[0])
    readable = x.dtype.is_float or (is_contiguous and x.buffer.space == "workspace")
    return x if readable else placer.dense_copy(node, x)


def convolution(placer: Placer, node: Node, op: Conv, epilogue: PlacedEpilogue) -> Job:
    outputs, height, width, channels = node.inputs[1].shape
    columns, x = outputs // op.groups, placer.place(node.inputs[0])
    planar = x.strides[2] * op.sliding.dilations[1] == 1 and width > 1
    x = _rows_for_product(placer, node, planar or has_unit_stride(x))
    (down, across), (row_gap, column_gap) = op.sliding.strides, op.sliding.dilations
    by_image, by_row, by_column, by_channel = x.strides
    rows = (by_channel * channels, by_image, by_row * down, by_column * across)
    depth = [(height, by_row * row_gap), (width, by_column * column_gap), (channels, by_channel)]
    # Integers are multiplied in words, so their contiguous axis comes last.
    order = range(3) if x.dtype.is_float else sorted(range(3), key=lambda axis: -abs(typical(depth[axis][1])))

    def grouped(strides: Shape) -> Shape:
        return (strides[3] * columns, *strides)

    w = placer.place(node.inputs[1])
    by_output, *by_depth = w.strides
    w_shape = (op.groups, *(depth[axis][0] for axis in order), columns)
    w = replace(w, shape=w_shape, strides=(by_output * columns, *(by_depth[axis] for axis in order), by_output))
    x_strides = (*rows, *(depth[axis][1] for axis in order))
    shape = (op.groups, *epilogue.shape[:3], columns)
    job = _product(placer, node, epilogue, shape, [grouped(steps) for steps in epilogue.strides], x, x_strides, w)
    return replace(job, reach=RowReach(down, (height - 1) * row_gap + 1))


def matrix_product(placer: Placer, node: Node, epilogue: PlacedEpilogue) -> Job:
    *batch, rows, columns = epilogue.shape
    depth = node.inputs[0].shape[-1]
    x = _rows_for_product(placer, node, has_unit_stride(placer.place(node.inputs[0])))
    x, w = broadcast(x, (*batch, rows, depth)), broadcast(placer.place(node.inputs[1]), (*batch, depth, columns))
    if not any(w.strides[:-2]):  # one matrix for the whole batch
        w = replace(w, shape=(1, depth, columns), strides=(0, *w.strides[-2:]))
        return _product(
            placer, node, epilogue, (1, *epilogue.shape), [(0, *s) for s in epilogue.strides], x, (0, *x.strides), w
        )
    # Leading axes that cannot be one axis of groups are run one index at a time.
    axes, leading = coalesced(batch, *(strides[:-2] for strides in (x.strides, w.strides, *epilogue.strides)))
    if is_open(axes[-1]) and _can_be_packed(w):  # only once, and not for each of an open number of groups
        axes, leading = (*axes, 1), [(*steps, 0) for steps in leading]
    places = [
        replace(p, shape=(*axes, *p.shape[-2:]), strides=(*steps, *p.strides[-2:]))
        for p, steps in zip((x, w, *epilogue.places), leading, strict=True)
    ]
    # The driver loops over open ones. Naming the places at both ends keeps them alive through every pass.
    counters = {axis: f"{node.name} axis {axis}" for axis, extent in enumerate(axes[:-1]) if is_open(extent)}
    placer.jobs += [Job(epilogue.layers, BodyStart(name, axes[axis]), (*places,)) for axis, name in counters.items()]
    indices = (
        [dimension(counters[axis], 0, max(most(extent) - 1, 0))] if axis in counters else range(extent)
        for axis, extent in enumerate(axes[:-1])
    )
    for index in itertools.product(*indices):
        x_part, w_part, *ends = (place.at(index) for place in places)
        part = replace(epilogue, places=tuple(ends))
        job = _product(placer, node, part, part.shape, part.strides, x_part, x_part.strides, w_part)
        placer.jobs.append(job)
    placer.jobs += [Job(epilogue.layers, BodyEnd(), (*places,))] * len(counters)
    return placer.jobs.pop()


def block_product(placer: Placer, node: Node, epilogue: PlacedEpilogue) -> Job:
    job = matrix_product(placer, node, epilogue)
    assert isinstance(job.work, problems.Workload)
    bare, (levels, *ends) = job.work.problem_of(problems.Product), job.places
    assert bare.encoding
    steps = Access(DType.float32, (*(stride // bare.encoding.block for stride in bare.x.strides[:-1]), 1))
    problem = problems.BlockProduct(bare.x, bare.depth, None, bare.w_dtype, encoding=bare.encoding, steps=steps)
    places = (levels, *map(placer.place, node.inputs[2:]), *ends)
    return replace(job, work=replace(job.work, problem=problem), places=places)


def _can_be_packed(w: Place) -> bool:
    """Whether weights are constant, and the same in each call. An axis that only repeats them may be open."""
    varying = [extent for extent, stride in zip(w.shape, w.strides, strict=True) if stride]
    return w.buffer.data is not None and not is_open(*varying, *w.shape[-2:], *w.strides, w.offset)


def _encoding(node: Node, w: Place, depth: Shape) -> Encoding | None:
    """A product that may round its operands to 16 bits packs 16-bit weights in its own way."""
    if not isinstance(w.buffer.data, EncodedArray) or is_open(*w.shape):
        return None
    if w.buffer.data.bits == 16 and isinstance(node.op, Product) and node.op.precision != "f32":
        return None
    flat = w.values().reshape(w.shape[0], *depth, w.shape[-1]).reshape(w.shape[0], -1, w.shape[-1])
    return flat.encoding(depth[-1]) if isinstance(flat, EncodedArray) else None


def _merged_rows(rows: Shape, strides: list[Shape]) -> tuple[Shape, list[Shape]]:
    """Images that lie apart keep their lines, or a task would be a whole image and could not run by bands."""
    shape, merged = coalesced(rows, *strides)
    keeps_lines = (
        len(rows) == 3
        and shape == (rows[0], rows[1] * rows[2])
        and most(rows[1]) > 1
        and typical(rows[2]) >= _LONG_LINE
    )
    return (rows, strides) if keeps_lines else (shape, merged)


def _product(
    placer: Placer,
    node: Node,
    epilogue: PlacedEpilogue,
    shape: Shape,
    strides: list[Shape],
    x: Place,
    x_strides: Shape,
    w: Place,
) -> Job:
    """`x_strides` is over (groups, *rows, *depth), `w` over (groups, *depth, columns), the rest over `shape`."""
    groups, *rows, columns = shape
    rank, known = 1 + len(rows), _can_be_packed(w)
    if not known and not (has_unit_stride(w) and (len(w.shape) == 3 or w.is_dense)):
        w = placer.dense_copy(node, w)
    row_shape, (x_rows, *end_rows) = _merged_rows(tuple(rows), [steps[1:rank] for steps in (x_strides, *strides)])
    depth, (x_depth, *w_depth) = coalesced(w.shape[1:-1], x_strides[rank:], *([] if known else [w.strides[1:-1]]))
    if x.dtype.is_integer and x_depth[-1] != 1:  # one channel of a strided image: each tap is a run of its own
        depth, x_depth, w_depth = (*depth, 1), (*x_depth, 1), [(*steps, 0) for steps in w_depth]
    by_group = [0 if groups == 1 else steps[0] for steps in (x_strides, w.strides, *strides)]
    encoding = _encoding(node, w, depth) if known else None
    problem = problems.Product(
        Access(x.dtype, (by_group[0], *x_rows, *x_depth)),
        depth,
        None if known else Access(w.dtype, (by_group[1], *w_depth[0], 1)),
        w.dtype,
        x.dtype == "int16" and node.inputs[0] not in placer.large,
        "f32" if encoding or not isinstance(node.op, Product) else node.op.precision,
        encoding,
    )
    ends = [(g, *by_row, steps[-1]) for g, by_row, steps in zip(by_group[2:], end_rows, strides, strict=True)]
    job = epilogue.job((groups, *row_shape, columns), ends, problem, x, *([] if known else [w]))
    return replace(job, weights=w) if known else job
