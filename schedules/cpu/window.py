"""Depthwise convolution and pooling: channels in the lanes, and a tile of neighbouring pixels in registers.

Nothing is padded. Each output row loops over just the window rows inside the image, and tiles at the left and right
borders are compiled without the taps that fall outside. Where the width is open, one form of tile serves a whole row,
and tests the few columns at its ends that can ever lie outside.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product
from typing import NamedTuple

from tvm import te, tirx

from opkiln.schedules.addressing import offset, unravel, with_variables
from opkiln.schedules.combining import reducer
from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.cpu.nests import (
    PASS_MARK,
    Nest,
    marked_loops,
    replace_loop,
    rungs,
    tiles_to_cover,
    unroll_vectors,
)
from opkiln.schedules.intrinsics import int32, nodes_of, ramp, sequence, shuffle, store
from opkiln.schedules.kernel import Family, PrimFunc, Schedule, Stmt, Tasks
from opkiln.schedules.problems import Expr, Window, Workload, identity
from opkiln.schedules.sizes import ceil_div, is_open, most
from opkiln.targets.machines import Cpu

_MOST_UNROLLED_TAPS = 16


@dataclass(frozen=True)
class WindowKnobs:
    pixels: int
    vectors: int


class _Stretch(NamedTuple):
    """Tiles side by side. One that touches a border stands alone, so its columns are constants."""

    start: int
    pixels: int
    tiles: int


def _span(problem: Window, pixels: int) -> int:
    """How many input columns a tile reaches over."""
    return (pixels - 1) * problem.strides[1] + (problem.size[1] - 1) * problem.dilations[1] + 1


def _has_open_width(workload: Workload) -> bool:
    problem = workload.problem_of(Window)
    return is_open(workload.shape[2], problem.image[1], problem.pads[1])


def _overhangs(workload: Workload) -> tuple[int, int]:
    """The most input columns that a row reaches past the image, at the left and at the right."""
    problem = workload.problem_of(Window)
    return most(problem.pads[1]), most(_span(problem, workload.shape[2]) - problem.pads[1] - problem.image[1])


def _stretches(problem: Window, width: int, widest: int) -> list[_Stretch]:
    count = ceil_div(width, widest)
    size, wider = divmod(width, count)
    sizes = [size + (i < wider) for i in range(count)]

    def kind(tile: tuple[int, int]) -> tuple[int, int | None]:
        start, pixels = tile
        first = start * problem.strides[1] - problem.pads[1]
        return pixels, None if first >= 0 and first + _span(problem, pixels) <= problem.image[1] else start

    tiles = [(i * size + min(i, wider), pixels) for i, pixels in enumerate(sizes)]
    groups = [list(group) for _, group in groupby(tiles, kind)]
    return [_Stretch(*group[0], len(group)) for group in groups]


def _lanes(workload: Workload, machine: Cpu) -> int:
    accumulator = workload.problem_of(Window).accumulator
    channels, lanes = workload.shape[3], max(machine.lanes, machine.lanes_for(accumulator.bytes))
    return lanes if channels >= lanes else channels if channels <= 8 else 1 << (channels.bit_length() - 1)


def _cycles(workload: Workload, machine: Cpu, vectors: int, tiles: Sequence[tuple[int, float]]) -> float:
    """For a row of (pixels, count): two multiply-adds or two loads a cycle, and at least one's latency a tap."""
    problem, channels = workload.problem_of(Window), workload.shape[3]
    taps, cycles = problem.size[1], 0.0
    tests = 2 * vectors * (taps - 1) * _has_open_width(workload)  # of the columns at a tile's ends
    for pixels, count in tiles:
        loads = min(_span(problem, pixels), pixels * taps) + taps
        work = max(vectors * max(pixels * taps, loads) / 2, 3 * taps)
        cycles += count * (work + vectors * loads / 8 + 2 + tests)
    if vectors == 1 and workload.epilogue.output.dtype.bits < problem.accumulator.bits:
        cycles += sum(pixels * count for pixels, count in tiles) / 4  # narrowing one vector costs as much as two
    return cycles * ceil_div(channels, vectors * _lanes(workload, machine))


def _ladder(workload: Workload, machine: Cpu, knobs: WindowKnobs) -> dict[int, int]:
    """The vectors for each number of pixels. Narrower tiles have registers for more."""

    def vectors(pixels: int) -> int:
        room = min(knobs.pixels * knobs.vectors // pixels, workload.shape[3] // _lanes(workload, machine))
        fitting = (count for count in (1, 2, 4) if knobs.vectors <= count <= room)
        return min(fitting, key=lambda count: _cycles(workload, machine, count, [(pixels, 1)]))

    return {pixels: vectors(pixels) for pixels in rungs(knobs.pixels, workload.shape[2])}


class WindowTiles(Family):
    name = "window"
    solves = Window
    takes_open_sizes = True

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        is_fixed = not is_open(workload.shape[3], *workload.problem_of(Window).size)
        return None if is_fixed else "its channels or its window are open"

    def _cost(self, workload: Workload, machine: Cpu, knobs: WindowKnobs) -> float:
        problem, width = workload.problem_of(Window), workload.shape[2]
        if _has_open_width(workload):
            return _cycles(workload, machine, knobs.vectors, [(knobs.pixels, tiles_to_cover(width, knobs.pixels))])
        tiles = [(stretch.pixels, stretch.tiles) for stretch in _stretches(problem, width, knobs.pixels)]
        return _cycles(workload, machine, knobs.vectors, tiles)

    def candidate_knobs(self, workload: Workload, machine: Cpu) -> Iterator[WindowKnobs]:
        problem, (_, _, width, channels) = workload.problem_of(Window), workload.shape
        # Beside the sums stand one input vector, a spare, and one row of weights.
        free = max(4, machine.vector_registers - 2 - (problem.size[1] if problem.weighted else 0))
        free = min(free, instructions_of(machine).most_window_sums)
        if not problem.weighted:  # a tap is one load and one quick instruction, and wider tiles measured slower
            free = min(free, 4)
        even = (min(n, most(width)) if is_open(width) else ceil_div(width, ceil_div(width, n)) for n in range(1, 15))
        fitting = [
            WindowKnobs(pixels, vectors)
            for vectors, pixels in product((1, 2, 4), sorted(set(even)))
            if pixels * vectors <= free and vectors * _lanes(workload, machine) <= channels
        ]
        return iter(sorted(fitting, key=lambda knobs: self._cost(workload, machine, knobs)))

    def default_knobs(self, workload: Workload, machine: Cpu) -> WindowKnobs:
        return next(self.candidate_knobs(workload, machine))

    def tasks(self, workload: Workload, machine: Cpu, knobs: WindowKnobs) -> Tasks:
        return Tasks(workload.shape[0] * workload.shape[1], in_row_order=True)

    def schedule(self, workload: Workload, machine: Cpu, knobs: WindowKnobs) -> PrimFunc:
        return _Builder(workload, machine, knobs).function()


class _Builder:
    def __init__(self, workload: Workload, machine: Cpu, knobs: WindowKnobs) -> None:
        self.machine, self.knobs, self.lanes = machine, knobs, _lanes(workload, machine)
        self.overhangs = _overhangs(workload)
        self.ladder = _ladder(workload, machine, knobs) if _has_open_width(workload) else {}
        workload, sizes = with_variables(workload)
        self.shape, self.problem, self.nest = workload.shape, workload.problem_of(Window), Nest(workload, sizes=sizes)

    def function(self) -> PrimFunc:
        return self.nest.function(self.nest.span("row", self.nest.begin, self.nest.end, self._row))

    def _channels(self, pixels: int) -> int:
        return self.ladder.get(pixels, self.knobs.vectors) * self.lanes

    def _row(self, task: Expr) -> Stmt:
        nest, problem = self.nest, self.problem
        image, row = unravel(task, self.shape[:2]) if self.shape[0] != 1 else (0, task)
        top = row * problem.strides[0] - problem.pads[0]
        first = tirx.max(ceil_div(-top, problem.dilations[0]), 0)
        last = tirx.min(ceil_div(problem.image[0] - top, problem.dilations[0]), problem.size[0])

        def tiles(first: Expr, rows: Expr) -> Stmt:
            def channels(column: Expr, pixels: int, is_inside: bool = False) -> Stmt:
                def tile(channel: Expr) -> Stmt:
                    return self._tile((image, row, column, channel), pixels, is_inside, first, rows)

                return nest.cover("channel", 0, self.shape[3], self._channels(pixels), tile)

            def stretch(start: int, pixels: int, count: int) -> Stmt:
                return nest.loop("tile", count, lambda step: channels(start + step * pixels, pixels, count > 1))

            if self.ladder:
                return nest.ladder("column", 0, self.shape[2], [*self.ladder], channels)
            return sequence([stretch(*each) for each in _stretches(problem, self.shape[2], self.knobs.pixels)])

        return nest.let("first", first, lambda f: nest.let("rows", last - f, lambda rows: tiles(f, rows)))

    def _tile(self, corner: tuple[Expr, ...], pixels: int, is_inside: bool, first: Expr, rows: Expr) -> Stmt:
        problem, (image, row, column, channel) = self.problem, corner
        width, (_, stride), (_, dilation) = self._channels(pixels), problem.strides, problem.dilations
        # Stepping through input columns loads each once for all the pixels that see it. Others step through taps.
        by_input = dilation == 1 and stride < problem.size[1] <= _MOST_UNROLLED_TAPS
        turns = [te.reduce_axis((0, problem.group), "turn")] if problem.group > 1 else []
        down = te.reduce_axis((0, rows), "down")
        across = te.reduce_axis((0, _span(problem, pixels) if by_input else problem.size[1]), "across")

        def total(pixel: Expr, lane: Expr) -> Expr:
            tap = across - pixel * stride if by_input else across
            y = row * problem.strides[0] - problem.pads[0] + (first + down) * problem.dilations[0]
            x = column * stride - problem.pads[1] + (reach := across if by_input else pixel * stride + tap * dilation)
            pixels_at, *weights_at = self.nest.readers
            term = problem.tap(
                pixels_at(image, y, x, channel + lane),
                lambda: weights_at[0](first + down, tap, turns[0] if turns else 0, channel + lane),
            )
            ends = [] if is_inside else [x >= 0, x < problem.image[1]]
            if self.ladder:  # once the tile is unrolled, only its outermost columns keep a test
                left, right = self.overhangs
                ends = [tirx.any(reach >= left, ends[0]), tirx.any(reach < _span(problem, pixels) - right, ends[1])]
            inside = [tap >= 0, tap < problem.size[1], *ends]
            nothing = tirx.const(identity(problem.combiner, problem.accumulator), problem.accumulator)
            return reducer(problem.combiner)(
                tirx.if_then_else(tirx.all(*inside), term, nothing), axis=[*turns, down, across]
            )

        def order(sch: Schedule) -> None:
            block = sch.get_sblock("sums")
            pixel, lanes, *turn, down, across = sch.get_loops(block)
            vector, lane = sch.split(lanes, [None, self.lanes])
            sch.reorder(*turn, down, vector, across, pixel, lane)
            unroll_vectors(sch, [vector, pixel, lane])
            sch.decompose_reduction(block, [*turn, down][0])
            for loop in turn:
                sch.annotate(loop, PASS_MARK, 1)
            if problem.size[1] <= _MOST_UNROLLED_TAPS:
                sch.unroll(across)

        sums = te.compute((pixels, width), total, "sums")
        stores = self.nest.store_rows(
            pixels,
            width,
            self.machine.vector_bytes,
            sums,
            lambda access, pixel, lane: offset((image, row, column + pixel, channel + lane), access.strides),
        )
        tile = self.nest.tile(stores, order)
        return replace_loop(tile, marked_loops(tile)[0], partial(self._turning, pixels, width)) if turns else tile

    def _turning(self, pixels: int, width: int, over_turns: Stmt) -> Stmt:
        """After each set of weights the sums move on by one lane within their groups. That is cheaper than moving
        every input to its sums, and a whole round leaves each sum in its place.
        """
        sums, group = nodes_of(over_turns, tirx.BufferStore)[0].buffer, self.problem.group
        before = [lane - lane % group + (lane - 1) % group for lane in range(self.lanes)]
        starts = product(range(pixels), range(0, width, self.lanes))
        vectors = (tirx.BufferLoad(sums, [int32(pixel), ramp(lane, self.lanes)]) for pixel, lane in starts)
        body = sequence([over_turns.body, *(store(vector, shuffle([vector], before)) for vector in vectors)])
        return tirx.For(over_turns.loop_var, over_turns.min, over_turns.extent, over_turns.kind, body)
