"""Depthwise convolution and pooling, straight from global memory: the L1 cache serves the overlap between threads.

A thread takes a vector of channels for a few neighbouring pixels of one row, and neighbouring threads take
neighbouring channels. The general schedule would load scalars, each behind a branch, and share none between pixels.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

from tvm import tirx

from opkiln.schedules.combining import reducer
from opkiln.schedules.cuda.family import GpuFamily, whole_part
from opkiln.schedules.cuda.grid import FULL_DEVICE
from opkiln.schedules.cuda.operands import (
    Index,
    WorkloadGrid,
    below,
    masked,
    vector_at,
)
from opkiln.schedules.kernel import Tasks
from opkiln.schedules.problems import Expr, Reader, Window, Workload, identity
from opkiln.schedules.sizes import Shape, ceil_div, is_open, typical
from opkiln.targets.machines import Gpu

_LONGEST_UNROLLED_SIDE = 7


@dataclass(frozen=True)
class PatchKnobs:
    lanes: int
    pixels: int
    threads: int


def _shares_columns(problem: Window) -> bool:
    """Whether neighbouring pixels read the same columns, and a row of those fits in registers."""
    return problem.dilations[1] == 1 and problem.strides[1] < problem.size[1] <= _LONGEST_UNROLLED_SIDE


def _patches(shape: Shape, knobs: PatchKnobs) -> Shape:
    batch, height, width, channels = shape
    return batch, height, ceil_div(width, knobs.pixels), channels


class Patches(GpuFamily):
    name = "cuda-patches"
    solves = Window
    takes_open_sizes = True

    def why_not(self, workload: Workload, machine: Gpu) -> str | None:
        problem = workload.problem_of(Window)
        if problem.group > 1:
            return "its channels mix"
        return "the window itself is open" if is_open(*problem.size, *problem.strides, *problem.dilations) else None

    def default_knobs(self, workload: Workload, machine: Gpu) -> PatchKnobs:
        lanes = whole_part(4, workload.shape[3:])
        vectors = typical(math.prod(workload.shape)) // lanes
        # More pixels save loads, but only once there are threads enough to hide the wait for them.
        pixels = 4 if vectors >= FULL_DEVICE else 2 if vectors >= FULL_DEVICE // 4 else 1
        return PatchKnobs(
            lanes, pixels if _shares_columns(workload.problem_of(Window)) else 1, 128 if vectors > 16384 else 64
        )

    def candidate_knobs(self, workload: Workload, machine: Gpu) -> Iterator[PatchKnobs]:
        yield (default := self.default_knobs(workload, machine))
        for pixels in (1, 2, 4) if _shares_columns(workload.problem_of(Window)) else (1,):
            yield from (PatchKnobs(default.lanes, pixels, threads) for threads in (64, 128, 256))

    def tasks(self, workload: Workload, machine: Gpu, knobs: PatchKnobs) -> Tasks:
        return Tasks(ceil_div(math.prod(_patches(workload.shape, knobs)) // knobs.lanes, knobs.threads))

    def add_stages(self, grid: WorkloadGrid, workload: Workload, knobs: PatchKnobs) -> None:
        patches, width = _patches(grid.shape, knobs), grid.shape[2]
        vector, dealt = grid.spread(math.prod(patches) // knobs.lanes, 1, grid.block * knobs.threads)(0)
        image, row, patch, channel = vector_at(vector, patches, knobs.lanes)

        def place(pixel: Expr) -> tuple[Index, Expr]:
            column = patch * knobs.pixels + pixel
            inside = tirx.all(dealt, below(column, width, patches[2] * knobs.pixels))
            return [image, row, tirx.min(column, width - 1), channel], inside

        finish = grid.epilogue(knobs.pixels, knobs.lanes, place)
        finish(_combined_taps(grid, cast(Window, grid.problem), knobs, [image, row, patch * knobs.pixels, channel]))


def _combined_taps(grid: WorkloadGrid, problem: Window, knobs: PatchKnobs, at: Index) -> Reader:
    """By (pixel, lane), for the patch whose first result is `at`."""
    (image, row, column, channel), x = at, grid.sources[0]
    (height, width), (row_stride, column_stride), lanes = problem.size, problem.strides, knobs.lanes
    taps = width if width <= _LONGEST_UNROLLED_SIDE else 1  # of one window row, held in registers together
    unrolled = height <= _LONGEST_UNROLLED_SIDE and taps == width
    with grid.loop("tap_row", height, unrolled) as tap_row, grid.loop("tap_column", width // taps) as first_tap:
        top = row * row_stride + tap_row * problem.dilations[0] - problem.pads[0]

        def read(seen: Expr, lane: Expr) -> Expr:
            left = column * column_stride + (first_tap + seen) * problem.dilations[1] - problem.pads[1]
            inside = tirx.all(top >= 0, top < problem.image[0], left >= 0, left < problem.image[1])
            return masked(inside, x.stored(image, top, left, channel + lane), identity(problem.combiner, x.dtype))

        # In registers, a row of the patch is a small padded image, over which the plain expression runs.
        columns = (knobs.pixels - 1) * column_stride + taps
        small = replace(problem, image=(1, columns), dilations=(1, 1), pads=(0, 0))
        loaded = [x.vectors(columns, lanes, read)]
        for w in grid.sources[1:]:
            loaded.append(w.vectors(taps, lanes, lambda tap, lane, w=w: w(tap_row, first_tap + tap, 0, channel + lane)))
        readers = [
            lambda *i, tap=tap, values=values: values(i[tap], i[-1])
            for tap, values in zip((2, 1), loaded, strict=False)
        ]

        def term(pixel: Expr, lane: Expr, tap: Expr) -> Expr:
            return small.term(readers, (0, 0, pixel, lane), (0, tap))

        return grid.reduce("sums", (knobs.pixels, lanes), (taps,), term, reducer(problem.combiner))
