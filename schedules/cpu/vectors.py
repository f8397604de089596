"""The general schedule: any problem's plain expression, as vectors along the last axis.

Where that axis is open, the kernel holds a ladder of tiles and takes the widest that fits. The last tile of a row moves
back to end with it, so nothing outside is touched and only rows shorter than every vector are scalar.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tvm import te, tirx

from opkiln.schedules.addressing import offset, with_variables
from opkiln.schedules.combining import reducer
from opkiln.schedules.cpu.nests import Nest, Store, first_that_holds, keep_in_registers
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import sequence
from opkiln.schedules.kernel import Family, PrimFunc, Stmt, Tasks
from opkiln.schedules.problems import Attention, Elementwise, Expr, Normalization, Problem, Transform, Workload
from opkiln.schedules.sizes import Shape, Size, ceil_div, is_open, least, most
from opkiln.targets.machines import Cpu

_ENOUGH_TASKS = 16


@dataclass(frozen=True)
class VectorKnobs:
    lanes: int
    vectors: int  # in each pass of the loop

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    def halvings(self) -> Iterator["VectorKnobs"]:
        """Ever narrower tiles, down to one of a single element."""
        yield from (VectorKnobs(self.lanes, self.vectors >> step) for step in range(1, self.vectors.bit_length()))
        yield from (VectorKnobs(self.lanes >> step, 1) for step in (1, 2, 3) if self.lanes >> step >= 4)
        yield VectorKnobs(1, 1)


def fitted(size: Size, lanes: int, vectors: int) -> VectorKnobs:
    """The widest tile up to the given one whose overlapping last pass repeats little work."""
    if (extent := most(size)) < lanes:
        return VectorKnobs(1 << (extent.bit_length() - 1) if extent > 8 else extent, 1)
    counts = range(min(vectors, extent // lanes), 0, -1)
    return VectorKnobs(lanes, min(counts, key=lambda count: ceil_div(extent, count * lanes) * (count + 0.25)))


def task_axes(shape: Shape) -> range:
    """The first axis of any length, and the next if a call may leave that too short to share out, as a batch of one."""
    first = next((axis for axis, extent in enumerate(shape) if extent != 1), 0)
    is_short = is_open(shape[first]) and least(shape[first]) < _ENOUGH_TASKS and first + 2 < len(shape)
    return range(first, first + 1 + is_short)


def over_tasks(nest: Nest, shape: Sequence[Expr], axes: range, body: Callable[..., Stmt]) -> Stmt:
    """Run `body(begin, end, *outer index)` for each row's part of the task range."""

    def within(shared: dict[int, tuple[Expr, Expr]], *line: Expr) -> Stmt:
        *ranges, ends = [shared.get(axis, (0, extent)) for axis, extent in enumerate(shape)]
        before = (*[0] * axes[0], *line) if line else ()
        return nest.spans(ranges[len(before) :], partial(body, *ends, *before))

    if len(axes) == 1:
        return within({axes[0]: (nest.begin, nest.end)})
    return nest.lines(nest.begin, nest.end, shape[axes[1]], lambda line, *ends: within({axes[1]: ends}, line))


def _transposes(workload: Workload) -> bool:
    """Whether an operand's neighbours along the last axis lie far apart, and along another axis side by side."""
    gathered = [side.strides for side in workload.epilogue.operands if abs(most(side.strides[-1])) > 4]
    is_long = most(workload.shape[-1]) >= 64
    return is_long and not workload.problem.combination and any(1 in strides[:-1] for strides in gathered)


def first_axis_tasks(shape: Shape, width: int) -> Tasks:
    axes = task_axes(shape)
    return Tasks(math.prod(shape[axis] for axis in axes), width if len(shape) - 1 in axes else 1, in_row_order=True)


@dataclass(frozen=True)
class Rung:
    """One tile of a ladder. It may solve a cheaper problem than the workload's, where a condition allows that."""

    knobs: VectorKnobs
    problem: Problem
    condition: Expr = True


class Vectors(Family):
    name = "vectors"
    takes_open_sizes = True

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        is_staged = isinstance(workload.problem, Transform | Attention | Normalization)
        return "it has no plain expression" if is_staged else None

    def _lanes(self, workload: Workload, machine: Cpu) -> int:
        if combination := workload.problem.combination:
            return machine.lanes_for(combination.accumulator.bytes)
        epilogue, sources = workload.epilogue, workload.problem.sources(workload.shape)
        accesses = [*(access for access, _ in sources), *epilogue.operands, epilogue.output]
        streamed = [access.dtype for access in accesses if any(access.strides[-1:])]
        return machine.lanes_for(min(dtype.bytes for dtype in streamed or [epilogue.output.dtype]))

    def default_knobs(self, workload: Workload, machine: Cpu) -> VectorKnobs:
        lanes = self._lanes(workload, machine)
        # Four vectors in a pass hide a loop's overhead, and a long formula's latency. Gathering them is code enough.
        contiguous = all(side.strides[-1] in (0, 1) for side in workload.epilogue.operands)
        plain = isinstance(workload.problem, Elementwise) and contiguous
        floats = any(side.dtype == DType.float32 and side.strides[-1] for side in workload.epilogue.operands)
        if floats and lanes == 4 * machine.lanes:  # one vector of bytes is four of floats already
            return fitted(workload.shape[-1], lanes, 1)
        return fitted(workload.shape[-1], lanes, 4 if plain else max(1, 2 * machine.lanes // lanes))

    def candidate_knobs(self, workload: Workload, machine: Cpu) -> Iterator[VectorKnobs]:
        yield self.default_knobs(workload, machine)
        widest = self._lanes(workload, machine)
        others = (VectorKnobs(lanes, vectors) for lanes in (widest, widest // 2) for vectors in (1, 2, 4, 8))
        yield from (knobs for knobs in others if 0 < knobs.width <= most(workload.shape[-1]))

    def tasks(self, workload: Workload, machine: Cpu, knobs: VectorKnobs) -> Tasks:
        if _transposes(workload):
            return Tasks(workload.shape[-1], knobs.width)
        return first_axis_tasks(workload.shape, knobs.width)

    def ladder(self, problem: Problem, knobs: VectorKnobs) -> list[Rung]:
        """The widest first. The problem's open sizes are variables."""
        narrower = knobs.halvings() if problem.combination else VectorKnobs(knobs.lanes, 1).halvings()
        return [Rung(each, problem) for each in (knobs, *narrower)]

    def schedule(self, workload: Workload, machine: Cpu, knobs: VectorKnobs) -> PrimFunc:
        builder = _Builder(workload)
        return builder.function(self.ladder(builder.problem, knobs))


class _Builder:
    def __init__(self, workload: Workload) -> None:
        self.transposes, self.task_axes = _transposes(workload), task_axes(workload.shape)
        workload, sizes = with_variables(workload)
        self.nest, self.shape, self.problem = Nest(workload, sizes=sizes), workload.shape, workload.problem

    def function(self, ladder: Sequence[Rung]) -> PrimFunc:
        """A task range is at least a grain long unless it is the whole row, so the row's length picks the tile."""

        def fits(rung: Rung) -> Expr:
            width = rung.knobs.lanes if self._ends_in_single_vectors(rung) else rung.knobs.width
            tests = [test for test in (width == 1 or self.shape[-1] >= width, rung.condition) if test is not True]
            return all(test is not False for test in tests) and (not tests or tirx.all(*tests))

        return self.nest.function(first_that_holds((fits(rung), partial(self._loops, rung)) for rung in ladder))

    def _ends_in_single_vectors(self, rung: Rung) -> bool:
        """An open row may be barely longer than a tile. Few sums would wait on each other, though."""
        is_fixed = isinstance(self.shape[-1], int)
        return rung.knobs.vectors > 1 and not (is_fixed or self.problem.combination or self.transposes)

    def _loops(self, rung: Rung) -> Stmt:
        nest, knobs, tile = self.nest, rung.knobs, partial(self._tile, rung.problem)

        def tiles(knobs: VectorKnobs, begin: Expr, end: Expr, *outer: Expr) -> Stmt:
            return nest.cover("start", begin, end, knobs.width, partial(tile, knobs, outer))

        def all_rows(start: Expr) -> Stmt:
            ranges = [(0, extent) for extent in self.shape[:-1]]
            return nest.spans(ranges, lambda *outer: tile(knobs, outer, start))

        def row(begin: Expr, end: Expr, *outer: Expr) -> Stmt:
            if not self._ends_in_single_vectors(rung):
                return tiles(knobs, begin, end, *outer)
            passes = tirx.truncdiv(end - begin, knobs.width)
            whole = nest.loop("whole", passes, lambda i: tile(knobs, outer, begin + i * knobs.width))
            return sequence([whole, tiles(VectorKnobs(knobs.lanes, 1), begin + passes * knobs.width, end, *outer)])

        if self.transposes:  # each tile's cache lines are used up before the next tile's are fetched
            return nest.cover("start", nest.begin, nest.end, knobs.width, all_rows)
        return over_tasks(nest, self.shape, self.task_axes, row)

    def _tile(self, problem: Problem, knobs: VectorKnobs, outer: Sequence[Expr], start: Expr) -> Stmt:
        nest = self.nest

        def index(column: Expr) -> list[Expr]:
            return [*(column * 0 + i for i in outer), start + column]

        def store(value: Callable[[Expr], Expr]) -> Store:
            return nest.store(
                "out",
                (knobs.vectors, knobs.lanes),
                (lambda vector, lane: value(vector * knobs.lanes + lane)) if nest.readers else None,
                lambda access, vector, lane: offset(index(vector * knobs.lanes + lane), access.strides),
            )

        if not (problem.combination and self.problem.combination):
            return nest.tile([store(lambda column: problem.term(nest.readers, index(column), ()))])
        combined, accumulator = reducer(problem.combination.combiner), self.problem.combination.accumulator
        step = [te.reduce_axis((0, extent), f"k{i}") for i, extent in enumerate(problem.combination.extents)]
        totals = te.compute(
            (knobs.width,), lambda column: combined(problem.term(nest.readers, index(column), step), step), "totals"
        )
        stores = [store(lambda column: totals(column).astype(accumulator))]
        return nest.tile(stores, lambda sch: keep_in_registers(sch, totals, knobs.lanes))
