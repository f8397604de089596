"""The input and output transforms of Winograd's convolution along a signal, with channels in the lanes."""

from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
from tvm import te, tirx

from opkiln.schedules.addressing import offset, with_variables
from opkiln.schedules.cpu.nests import Nest, Store, in_vectors, keep_in_registers
from opkiln.schedules.cpu.winograd_bases import Basis, TransformKnobs, basis, checked, squares, transformed
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import named
from opkiln.schedules.intrinsics import int32
from opkiln.schedules.kernel import Family, PrimFunc, Stmt, Tasks, Tensor
from opkiln.schedules.names import with_opaque_names
from opkiln.schedules.problems import Access, Expr, Workload
from opkiln.schedules.segments import Segments, SegmentTransform
from opkiln.schedules.sizes import Size
from opkiln.targets.machines import Cpu

# A segment is summed directly if the squares of its products exceed those of its least outputs by more than this.
# Up to here an output is off by about 1e-4 of its neighbours' usual size; noise has a ratio of at most 2^15.
LARGEST_ENERGY_RATIO = 2.0**20


@cache
def line_basis(size: int, taps: int) -> Basis:
    """With products at about the scale at which they enter the outputs, so that the check need not weigh them."""
    plain = basis(size, "float32", taps)
    gains = 2 ** np.rint(np.log2(np.abs(plain.outputs).max(0)))
    return replace(plain, weights=plain.weights * gains[:, None], outputs=plain.outputs / gains)


def _channels(workload: Workload) -> int:
    problem = workload.problem_of(SegmentTransform)
    return problem.channels if problem.forward else workload.shape[3]


def _blocks(workload: Workload) -> Size:
    problem = workload.problem_of(SegmentTransform)
    return workload.shape[1] if problem.forward else problem.segments.blocks


class SegmentTransforms(Family):
    name = "winograd_1d"
    solves = SegmentTransform
    takes_open_sizes = True

    def default_knobs(self, workload: Workload, machine: Cpu) -> TransformKnobs:
        return TransformKnobs(min(machine.lanes, _channels(workload)))

    def tasks(self, workload: Workload, machine: Cpu, knobs: TransformKnobs) -> Tasks:
        return Tasks(workload.shape[0] * _blocks(workload), in_row_order=True)

    def schedule(self, workload: Workload, machine: Cpu, knobs: TransformKnobs) -> PrimFunc:
        return _Builder(workload, knobs.lanes).function()


class _Segment(NamedTuple):
    image: Expr
    block: Expr
    across: Expr  # within the block


class _Builder:
    def __init__(self, workload: Workload, lanes: int) -> None:
        workload, sizes = with_variables(workload)
        self.workload, self.problem, self.lanes = workload, workload.problem_of(SegmentTransform), lanes
        self.segments: Segments = self.problem.segments
        self.channels, self.basis = _channels(workload), line_basis(self.segments.size, self.segments.piece_taps)
        self.nest = Nest(workload, [DType.float32] * (1 if self.problem.forward else 3), sizes)

    def function(self) -> PrimFunc:
        nest, block = self.nest, self._forward_block if self.problem.forward else self._backward_block

        def image(index: Expr, first: Expr, last: Expr) -> Stmt:
            return nest.span("block", first, last, partial(block, index))

        blocks = _blocks(self.workload)
        return nest.function(nest.lets([blocks], lambda count: nest.lines(nest.begin, nest.end, count, image)))

    def _first_output(self, segment: _Segment) -> Expr:
        return int32(segment.block * self.segments.block + segment.across)

    def _input(self, signal: Tensor, image: Expr, position: Expr, channel: Expr, is_inside: bool = False) -> Expr:
        length, problem = self.segments.length, self.problem
        nearest = position if is_inside else tirx.min(tirx.max(position, 0), length - 1)
        value = problem.activation([signal(offset((image, nearest, channel), problem.signal.strides))])
        if is_inside:
            return value
        is_padding = tirx.any(position < 0, tirx.all(position >= length, position < length + self.segments.pads[1]))
        return named(value, lambda name: tirx.Select(is_padding, tirx.const(0, "float32"), name))

    def _forward_block(self, image: Expr, block: Expr) -> Stmt:
        nest, segments = self.nest, self.segments

        def all_segments(is_inside: bool) -> Stmt:
            def vectors(across: Expr, phase: Expr) -> Stmt:
                vector = partial(self._forward, _Segment(image, block, across), phase, is_inside)
                return nest.cover("channel", 0, self.channels, self.lanes, vector)

            return nest.spans([(0, segments.dilation), (0, segments.stride)], vectors)

        start = int32(block * (segments.block * segments.stride) - segments.pads[0])
        is_inside = tirx.all(start >= 0, start + segments.block_inputs <= segments.length)
        return tirx.IfThenElse(is_inside, all_segments(True), all_segments(False))

    def _forward(self, segment: _Segment, phase: Expr, is_inside: bool, channel: Expr) -> Stmt:
        nest, segments, shape = self.nest, self.segments, (self.segments.points, self.lanes)

        def given(i: Expr, lane: Expr) -> Expr:
            position = (self._first_output(segment) + i * segments.dilation) * segments.stride + phase
            value = self._input(nest.operands[0], segment.image, position - segments.pads[0], channel + lane, is_inside)
            return with_opaque_names(value)

        def place(access: Access, point: Expr, lane: Expr) -> Expr:
            return offset(
                (*segment, (point * segments.stride + phase) * self.channels + channel + lane), access.strides
            )

        def result(point: Expr, lane: Expr) -> Expr:
            return transformed(self.basis.inputs, point, lambda i: inputs(i, lane), True)

        inputs: Tensor = te.compute(shape, given, "inputs")
        return nest.tile([nest.store("out", shape, result, place)], in_vectors(inputs))

    def _backward_block(self, image: Expr, block: Expr) -> Stmt:
        nest, segments = self.nest, self.segments
        left = int32(self.workload.shape[2] - block * segments.block)

        def of_segment(across: Expr) -> Stmt:
            def with_last(last: Expr) -> Stmt:
                segment = _Segment(image, block, across)
                direct = nest.cover("channel", 0, self.channels, self.lanes, partial(self._direct, segment, last))
                return checked(nest, self.channels, self.lanes, partial(self._backward, segment, last), direct)

            return nest.lets([tirx.truncdiv(left - 1 - across, segments.dilation)], with_last)

        return nest.loop("across", 1 if segments.dilation == 1 else tirx.min(left, segments.dilation), of_segment)

    def _stored(self, name: str, segment: _Segment, last: Expr, channel: Expr, values: Tensor) -> Store:
        """Outputs past the `last` of a segment land on that one, which is stored after them."""
        size = self.segments.size

        def place(access: Access, turn: Expr, lane: Expr) -> Expr:
            position = self._first_output(segment) + tirx.min(size - 1 - turn, last) * self.segments.dilation
            return offset((segment.image, 0, position, channel + lane), access.strides)

        return self.nest.store(name, (size, self.lanes), lambda turn, lane: values(size - 1 - turn, lane), place)

    def _backward(self, segment: _Segment, last: Expr, channel: Expr, margins: Any) -> Stmt:
        nest, segments, access = self.nest, self.segments, self.problem.products
        assert access

        def product(point: int, lane: Expr) -> Expr:
            return nest.operands[0](offset((*segment, point * self.channels + channel + lane), access.strides))

        def output(i: Expr, lane: Expr) -> Expr:
            return transformed(self.basis.outputs, i, lambda point: product(point, lane), False)

        def margin(lane: Expr) -> Expr:
            """In one channel the least output is often near zero by chance, but beside an outlier it is so in all."""
            sizes = (tirx.abs(outputs(i, lane)) for i in range(segments.size))
            smallest = reduce(lambda a, b: named(a, lambda a: tirx.Select(a < b, a, b)), sizes)
            energy = squares(*(product(point, lane) for point in range(segments.points)))
            return with_opaque_names(named(smallest, squares) * tirx.const(LARGEST_ENERGY_RATIO, "float32") - energy)

        outputs: Tensor = te.compute((segments.size, self.lanes), output, "outputs")
        terms = Store(te.compute((self.lanes,), margin, "margin"), lambda lane: lane, margins)
        return nest.tile([terms, self._stored("out", segment, last, channel, outputs)], in_vectors(outputs))

    def _direct(self, segment: _Segment, last: Expr, channel: Expr) -> Stmt:
        nest, segments, (_, signal, weights) = self.nest, self.segments, self.nest.operands
        tap, depth = te.reduce_axis((0, segments.taps), "tap"), te.reduce_axis((0, self.problem.channels), "depth")

        def total(i: Expr, lane: Expr) -> Expr:
            start = (self._first_output(segment) + tirx.min(i, last) * segments.dilation) * segments.stride
            x = self._input(signal, segment.image, start + tap * segments.dilation - segments.pads[0], depth)
            weight = weights((tap * self.problem.channels + depth) * self.channels + channel + lane)
            return te.sum(x * weight, axis=[tap, depth])

        sums = te.compute((segments.size, self.lanes), total, "sums")
        stores = [self._stored("direct", segment, last, channel, sums)]
        return nest.tile(stores, lambda sch: keep_in_registers(sch, sums, self.lanes))
