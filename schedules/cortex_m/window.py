"""Depthwise convolutions and pooling on a Cortex-M."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from opkiln.schedules.addressing import offset, unravel
from opkiln.schedules.cortex_m.restraints import pinned
from opkiln.schedules.cpu.nests import Nest
from opkiln.schedules.cpu.window import WindowKnobs, WindowTiles
from opkiln.schedules.intrinsics import int32, intrinsic, load_at, sequence
from opkiln.schedules.kernel import Family, PrimFunc, Stmt, Tasks
from opkiln.schedules.problems import Expr, Window, Workload
from opkiln.schedules.sizes import ceil_div, most
from opkiln.targets.machines import Cpu

_SIZE = 3
_PIXELS_IN_PASS = 3
_BY_MIDDLE = ("arm.smulbb", "arm.smlatb", "arm.smlabb")  # of each column, whose middle weight is half a word


class SmallWindowTiles(WindowTiles):
    """One vector of channels, since each further one is as much code again, and saves no load."""

    name = "small_window"

    def candidate_knobs(self, workload: Workload, machine: Cpu) -> Iterator[WindowKnobs]:
        # Beside the sums, Helium's eight registers hold a row of weights, a pixel and a product.
        in_floats = workload.problem_of(Window).accumulator.is_float
        widest = 6 if machine.lanes == 1 else 4 if in_floats else 3
        return (WindowKnobs(pixels, 1) for pixels in range(min(widest, max(most(workload.shape[2]), 1)), 0, -1))


@dataclass(frozen=True)
class SlidingKnobs:
    pass


class SlidingWindow(Family):
    """3x3 on bytes, one channel at a time. Its weights stay in registers, and each column of pixels is loaded once.

    A column adds its share to the sums of all the outputs that see it. At the top and the bottom the three rows move
    into the image and the weights move the other way, so one loop serves every row.
    """

    name = "sliding_window"
    solves = Window

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        problem = workload.problem_of(Window)
        if not problem.zero_points or (problem.size, problem.dilations) != ((_SIZE, _SIZE), (1, 1)):
            return "it is no 3x3 convolution of bytes"
        axes = zip(workload.shape[1:3], problem.strides, problem.pads, problem.image, strict=True)
        overhang = max(max(pad, (count - 1) * stride + _SIZE - pad - extent) for count, stride, pad, extent in axes)
        fits = problem.image[0] >= _SIZE and problem.strides[1] < _SIZE and min(problem.pads) >= 0
        return None if fits and overhang <= 1 else "its window leaves the image by over a pixel, or its stride is long"

    def default_knobs(self, workload: Workload, machine: Cpu) -> SlidingKnobs:
        return SlidingKnobs()

    def tasks(self, workload: Workload, machine: Cpu, knobs: SlidingKnobs) -> Tasks:
        return Tasks(workload.shape[0] * workload.shape[1], in_row_order=True)

    def pack(self, workload: Workload, machine: Cpu, knobs: SlidingKnobs, weights: np.ndarray) -> np.ndarray:
        """To [channels, columns, rows]. A column is loaded as a word, so one byte follows the last."""
        return np.pad(weights.transpose(2, 1, 0).ravel(), (0, 1))

    def schedule(self, workload: Workload, machine: Cpu, knobs: SlidingKnobs) -> PrimFunc:
        return _Slider(workload).function()


def _halves(low: Expr, high: Expr) -> Expr:
    return (low & 0xFFFF) | (high << 16)


class _Slider:
    def __init__(self, workload: Workload) -> None:
        self.shape, self.problem, self.nest = workload.shape, workload.problem_of(Window), Nest(workload)
        self.x_zero, self.w_zero = self.problem.zero_points or (0, 0)
        self.stride, self.left = self.problem.strides[1], self.problem.pads[1]
        self.carried = ceil_div(_SIZE, self.stride) - 1  # sums that a pixel leaves for those after it
        self.sums = tirx.decl_buffer((self.carried + 1,), "int32", "sums", scope="local")
        (x_declared, self.x), (w_declared, self.w) = (self.nest.view(t, str(t.dtype)) for t in self.nest.operands)
        self.declarations = [x_declared, w_declared, tirx.AllocBuffer(self.sums)]

    def function(self) -> PrimFunc:
        nest = self.nest
        return nest.function(sequence([*self.declarations, nest.span("row", nest.begin, nest.end, self._row)]))

    def _row(self, task: Expr) -> Stmt:
        nest, problem = self.nest, self.problem
        image, row = unravel(task, self.shape[:2]) if self.shape[0] != 1 else (0, task)
        wanted = row * problem.strides[0] - problem.pads[0]
        top = tirx.min(tirx.max(wanted, 0), problem.image[0] - _SIZE)

        def channels(top: Expr, shift: Expr) -> Stmt:
            def channel(channel: Expr) -> Stmt:
                columns = (load_at(self.w, (channel * _SIZE + i) * _SIZE, 4) for i in range(_SIZE))
                outers, (first, second, third) = zip(*(self._weights(each, shift) for each in columns), strict=True)
                weights = [*outers, _halves(first, second), third]  # registers are scarce
                return nest.lets(
                    [*map(pinned, weights)], lambda *weights: self._line((image, row, top, channel), weights)
                )

            return nest.loop("channel", self.shape[3], channel)

        return nest.lets([top, (1 + top - wanted) * 8], channels)

    def _weights(self, column: Expr, shift: Expr) -> tuple[Expr, Expr]:
        """Of the outer two rows as the halves of a word, and of the middle one."""

        def parts(word: Expr) -> tuple[Expr, Expr]:
            moved = tirx.reinterpret("int32", word << tirx.const(8, "uint32") >> shift.astype("uint32"))
            return intrinsic("arm.sxtb16", "int32", moved), (moved >> 8).astype("int8").astype("int32")

        outer, middle = parts(tirx.reinterpret("uint32", column))
        if not self.w_zero:
            return outer, middle
        outer_zeros, middle_zero = parts(tirx.const(self.w_zero % 256 * 0x010101, "uint32"))
        return tirx.call_llvm_intrin("int32", "llvm.arm.ssub16", outer, outer_zeros), middle - middle_zero

    def _line(self, place: tuple[Expr, ...], weights: Sequence[Expr]) -> Stmt:
        """Steps before the first pixel start its sum. Only those and the last pixel's meet columns outside."""
        width, last_column = self.shape[2], self.problem.image[1] - 1
        inside = min(width, max((last_column + self.left + 1 - _SIZE) // self.stride + 1, 0))
        zeros = [tirx.BufferStore(self.sums, int32(0), [i]) for i in range(self.carried + 1)]
        before = [self._step(place, weights, pixel) for pixel in range(-self.carried, 0)]
        passes = inside // _PIXELS_IN_PASS if inside >= 2 * _PIXELS_IN_PASS else 0

        def one_pass(number: Expr) -> Stmt:
            return sequence([self._step(place, weights, number * _PIXELS_IN_PASS + i) for i in range(_PIXELS_IN_PASS)])

        middle = [self.nest.loop("pass", passes, one_pass)] if passes else []
        after = [self._step(place, weights, pixel) for pixel in range(passes * _PIXELS_IN_PASS, width)]
        return sequence([*zeros, *before, *middle, *after])

    def _step(self, place: tuple[Expr, ...], weights: Sequence[Expr], pixel: Expr) -> Stmt:
        """Add the columns that this pixel is the first to see, and store it."""
        nest, sums, (image, row, top, channel) = self.nest, self.sums, place

        def add(tap: int, upper: Expr, middle: Expr, lower: Expr) -> Stmt:
            outer, updates = _halves(upper, lower), []
            for later, column in enumerate(range(tap, -1, -self.stride)):
                if isinstance(pixel, int) and not 0 <= pixel + later < self.shape[2]:
                    continue
                so_far = [load_at(sums, later)] if column else []  # a window's first column starts its sum
                total = intrinsic(_BY_MIDDLE[column], "int32", weights[_SIZE + column // 2], middle, *so_far)
                total = intrinsic("arm.smlad", "int32", outer, weights[column], total)
                updates.append(tirx.BufferStore(sums, pinned(total), [later]))
            return sequence(updates)

        def store(total: Expr) -> Stmt:
            index = (image, row, pixel, channel)
            return nest.tile([nest.store("y", (1,), lambda _: total, lambda access, _: offset(index, access.strides))])

        statements = []
        for tap in range(_SIZE - self.stride, _SIZE):
            column = pixel * self.stride - self.left + tap
            if not isinstance(column, int) or 0 <= column < self.problem.image[1]:
                places = (offset((image, top + i, column, channel), self.problem.x.strides) for i in range(_SIZE))
                pixels = [load_at(self.x, at).astype("int32") - self.x_zero for at in places]
                statements.append(nest.lets(pixels, lambda *pixels, tap=tap: add(tap, *pixels)))
        if not isinstance(pixel, int) or pixel >= 0:
            statements.append(nest.lets([load_at(sums, 0)], store))
        moved = [*(load_at(sums, i + 1) for i in range(self.carried)), int32(0)]
        return sequence([*statements, *(tirx.BufferStore(sums, value, [i]) for i, value in enumerate(moved))])
