"""The transforms of a convolution along a signal as workloads, with the parts of their operands that a block reads."""

from dataclasses import replace

from opkiln.codegen.graph import Node
from opkiln.codegen.lowering.placer import Job, PlacedEpilogue, Placer, RowReach, has_unit_stride
from opkiln.codegen.lowering.segments import FromSegments, ToSegments
from opkiln.schedules.problems import Access
from opkiln.schedules.segments import Segments, SegmentTransform
from opkiln.schedules.sizes import most


def _reach(each: Segments, extent: int, later_blocks: int) -> RowReach:
    """A block that lies in the padding still loads the nearest pixel, so its reach goes that far."""
    step, (before, after) = each.block * each.stride, map(most, each.pads)
    back = max(after - each.span + 1 + later_blocks * step, 0)
    return RowReach(step, max(extent, before + 1) + back, each.pads[0] + back, axis=2)


def segment_transform(placer: Placer, node: Node, op: ToSegments | FromSegments, epilogue: PlacedEpilogue) -> Job:
    each, forward = op.segments, isinstance(op, ToSegments)
    source = node.inputs[0 if forward else 1]
    if forward and not has_unit_stride(placer.place(source)):
        placer.places[source] = placer.dense_copy(node, placer.place(source))
    x = placer.place(source)
    signal = Access(x.dtype, (x.strides[0], *x.strides[2:]))
    problem = SegmentTransform(forward, each, signal, x.shape[3], op.formula)
    if forward:
        job = epilogue.job(epilogue.shape, epilogue.strides, problem, x)
        return replace(job, reach=_reach(each, each.block_inputs, each.pieces - 1))
    products, _, weights = map(placer.place, node.inputs)
    job = epilogue.job(
        epilogue.shape, epilogue.strides, replace(problem, products=products.access), products, x, weights
    )
    windows, own = _reach(each, (each.block - 1) * each.stride + each.span, 0), RowReach(each.block, each.block, axis=2)
    return replace(job, reach=RowReach(), other_reaches=(windows, None, *[own] * len(epilogue.places)))
