"""Reductions. Threads lie along whichever axis is contiguous, and a fixed tree combines their partial results."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from tvm import tirx

from opkiln.schedules.addressing import unravel
from opkiln.schedules.combining import combine, reducer
from opkiln.schedules.cuda.family import GpuFamily, multiples, whole_part, whole_vectors
from opkiln.schedules.cuda.grid import FULL_DEVICE, WARP, Element, Grid
from opkiln.schedules.cuda.operands import (
    Index,
    StridedPointer,
    WorkloadGrid,
    along_last,
    below,
    masked,
    vector_at,
    vector_lanes,
)
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.kernel import Tasks
from opkiln.schedules.limits import Limit
from opkiln.schedules.problems import Combiner, Contraction, Expr, Reader, Reduction, Workload, identity
from opkiln.schedules.sizes import ceil_div, is_open, most, open_sizes, typical
from opkiln.targets.machines import Gpu

LOADS_IN_FLIGHT = 8  # for each thread
LARGEST_TEAM = 512
_MOST_SLICES = 128  # one thread adds them up
_ROUNDS_WORTH_A_LAUNCH = 8  # of loads, each of which waits for memory


def _is_sequential(problem: Reduction) -> bool:
    return problem.ordered and problem.accumulator.is_float


def _even_share(count: int, limit: int) -> int:
    """The size of the fewest equal parts of `count` that have `limit` or less."""
    return ceil_div(count, ceil_div(count, limit))


def _power_of_two(count: int) -> int:
    """The least that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()


def parts_to_fill_device(results: int, count: int, is_row: bool) -> int:
    """How many blocks should share each result that combines `count` elements, along a row or down a column."""
    threads, at_once = (LARGEST_TEAM, 4 * LARGEST_TEAM) if is_row else (_MOST_SLICES // 4, _MOST_SLICES)
    rounds = count // (at_once * LOADS_IN_FLIGHT)
    parts = min(rounds, FULL_DEVICE // max(results * threads, 1))
    return parts if rounds >= _ROUNDS_WORTH_A_LAUNCH and parts >= 4 else 1


def _share(
    grid: WorkloadGrid, count: Expr, sharers: int, member: Expr, lanes: int, axis: int, at: Element, loads: int
) -> Reader:
    """Registers that combine this member's share of `count` vectors of x, with up to `loads` in flight.

    `at(vector, lane)` is the index in x. Lanes along an axis of the results stay apart, and others are combined.
    """
    problem = cast(Reduction, grid.problem)
    if isinstance(count, int):
        loads = _even_share(ceil_div(count, sharers), loads)
    steps = (count - 1) // (sharers * loads) + 1
    with grid.loop("step", steps) as step:

        def place(load: Expr) -> tuple[Expr, Expr]:
            vector = (step * loads + load) * sharers + member
            return vector, below(vector, count, steps * loads * sharers)

        def read(x: StridedPointer, load: Expr, lane: Expr) -> Expr:
            vector, inside = place(load)
            return masked(inside, x.stored(*at(vector, lane)), identity(problem.combiner, x.dtype))

        def term(load: Expr, lane: Expr) -> Expr:
            value = problem.term(values, (), (load, lane))
            if not isinstance(problem, Contraction):
                return value
            # A formula would make something of what stands in for the elements past the end.
            return masked(place(load)[1], value, identity(problem.combiner, problem.accumulator))

        values = [x.vectors(loads, lanes, functools.partial(read, x), axis) for x in grid.sources]
        if axis < 0:
            return grid.reduce("partial", (), (loads, lanes), term, reducer(problem.combiner))
        return grid.reduce("partial", (lanes,), (loads,), lambda *i: term(*i[::-1]), reducer(problem.combiner))


@dataclass(frozen=True)
class TeamKnobs:
    lanes: int
    team: int  # threads that share one result

    @property
    def threads(self) -> int:
        return max(self.team, 128)


def team_total(grid: Grid, name: str, partial: Expr, team: int, combiner: Combiner) -> Expr:
    """Shuffles combine a warp's values, and shared memory those of a block's warps."""
    dtype = dtype_of(partial)
    for distance in (distance for distance in (16, 8, 4, 2, 1) if distance < team):
        shuffled = tirx.call_extern(dtype, "from_lane_xor", partial, distance)
        other = grid.registers(f"{name}_other{distance}", (), lambda value=shuffled: value)()
        both = combine(combiner, partial, other)
        partial = grid.registers(f"{name}_both{distance}", (), lambda value=both: value)()
    if team <= WARP:
        return partial
    warps = grid.exchange(f"{name}_warps", (1, 1), lambda *_: partial)
    first = grid.thread // team * team
    return grid.reduce(
        f"{name}_total", (), (team // WARP,), lambda i: warps(0, first + i * WARP, 0), reducer(combiner)
    )()


class RowTeams(GpuFamily):
    """A warp, a part of one or a whole block for each result, as in softmax."""

    name = "cuda-row-teams"
    solves = Reduction
    takes_open_sizes = True

    def why_not(self, workload: Workload, machine: Gpu) -> str | None:
        if _is_sequential(problem := workload.problem_of(Reduction)):
            return "its floats are added in order"
        if problem.x.strides[-1] != 1 or most(math.prod(problem.extents)) < 8:
            return "it does not reduce a contiguous run"
        return None

    def default_knobs(self, workload: Workload, machine: Gpu) -> TeamKnobs:
        problem = workload.problem_of(Reduction)
        lanes = whole_part(vector_lanes(problem.x.dtype), problem.extents[-1:])
        vectors = typical(math.prod(problem.extents)) // lanes
        to_fill_device = _power_of_two(FULL_DEVICE // max(typical(math.prod(workload.shape)), 1))
        return TeamKnobs(lanes, min(_power_of_two(ceil_div(vectors, 2)), max(to_fill_device, WARP), LARGEST_TEAM))

    def candidate_knobs(self, workload: Workload, machine: Gpu) -> Iterator[TeamKnobs]:
        yield (default := self.default_knobs(workload, machine))
        yield from (TeamKnobs(default.lanes, 1 << power) for power in range(2, 10))

    def choices(self, workload: Workload, knobs: TeamKnobs) -> list[tuple[TeamKnobs, list[Limit]]]:
        problem = workload.problem_of(Reduction)
        strides = (stride for access, _ in problem.sources(workload.shape) for stride in access.strides)
        return [(knobs, multiples(knobs.lanes, [problem.extents[-1], *strides])), (self.narrowed(knobs, 1), [])]

    def tasks(self, workload: Workload, machine: Gpu, knobs: TeamKnobs) -> Tasks:
        return Tasks(ceil_div(math.prod(workload.shape), knobs.threads // knobs.team))

    def add_stages(self, grid: WorkloadGrid, workload: Workload, knobs: TeamKnobs) -> None:
        problem, team, lanes = cast(Reduction, grid.problem), knobs.team, knobs.lanes
        count, member = math.prod(grid.shape), grid.thread % team
        wanted = grid.block * (knobs.threads // team) + grid.thread // team
        index = unravel(tirx.min(wanted, count - 1), grid.shape)
        finish = grid.epilogue(1, 1, lambda _: (index, tirx.all(wanted < count, member == 0)))

        def at(vector: Expr, lane: Expr) -> Index:
            return [*index, *along_last(vector_at(vector, problem.extents, lanes), lane)]

        partial = _share(grid, math.prod(problem.extents) // lanes, team, member, lanes, -1, at, LOADS_IN_FLIGHT)
        total = team_total(grid, "row", partial(), team, problem.combiner)
        finish(lambda *_: total)


@dataclass(frozen=True)
class ColumnKnobs:
    lanes: int
    slices: int  # threads that share one vector of results; 1 keeps the order
    threads: int

    @property
    def across(self) -> int:
        """Vectors of results in a block."""
        return self.threads // self.slices


class ColumnSlices(GpuFamily):
    """Threads along the results, as in global pooling. With few results, slices of the extents run side by side."""

    name = "cuda-column-slices"
    solves = Reduction
    takes_open_sizes = True

    def default_knobs(self, workload: Workload, machine: Gpu) -> ColumnKnobs:
        problem, count, last = workload.problem_of(Reduction), math.prod(workload.shape), workload.shape[-1]
        contiguous = problem.x.strides[len(workload.shape) - 1] == 1
        lanes = math.gcd(vector_lanes(problem.x.dtype), 0 if is_open(last) else last) if contiguous else 1
        if open_sizes(workload) or count // lanes >= FULL_DEVICE // 4:
            return ColumnKnobs(lanes, 1, 128)
        if _is_sequential(problem):
            return ColumnKnobs(1, 1, WARP)  # only more threads on more multiprocessors can hide the latency
        lanes = min(lanes, 4)
        rows = math.prod(problem.extents)
        limit = _MOST_SLICES if rows > 1024 else _MOST_SLICES // 2
        slices = min(_power_of_two(ceil_div(rows, 4)), _power_of_two(FULL_DEVICE * lanes // count), limit)
        return ColumnKnobs(lanes, slices, 256 if slices > 8 else 128)

    def candidate_knobs(self, workload: Workload, machine: Gpu) -> Iterator[ColumnKnobs]:
        yield (default := self.default_knobs(workload, machine))
        for slices in (1,) if _is_sequential(workload.problem_of(Reduction)) else (1, 4, 8, 16, 32, 64):
            yield from (ColumnKnobs(default.lanes, slices, threads) for threads in (64, 128, 256))

    def choices(self, workload: Workload, knobs: ColumnKnobs) -> list[tuple[ColumnKnobs, list[Limit]]]:
        """With few results, threads share each integer sum. Floats keep their order, and take one thread each."""
        if not open_sizes(workload):
            return super().choices(workload, knobs)

        def wide(lanes: int) -> tuple[ColumnKnobs, list[Limit]]:
            many = Limit("the results", math.prod(workload.shape), least=FULL_DEVICE // 4 * lanes)
            return self.narrowed(knobs, lanes), [many, *whole_vectors(workload, lanes)]

        if _is_sequential(workload.problem_of(Reduction)):
            return [wide(knobs.lanes), (ColumnKnobs(1, 1, 2 * WARP), [])]
        shared = ColumnKnobs(min(knobs.lanes, 4), 16, 256)
        widths = dict.fromkeys((knobs.lanes, min(knobs.lanes, 8)))
        return [*map(wide, widths), (shared, whole_vectors(workload, shared.lanes)), (ColumnKnobs(1, 8, 256), [])]

    def tasks(self, workload: Workload, machine: Gpu, knobs: ColumnKnobs) -> Tasks:
        return Tasks(ceil_div(math.prod(workload.shape) // knobs.lanes, knobs.across))

    def add_stages(self, grid: WorkloadGrid, workload: Workload, knobs: ColumnKnobs) -> None:
        """With several slices, the block's results are dealt out again, one by one, to add up their parts."""
        (combiner, extents, accumulator), shape = cast(Reduction, grid.problem).combination, grid.shape
        lanes, slices, across = knobs.lanes, knobs.slices, knobs.across
        vectors, items = math.prod(shape[:-1]) * (shape[-1] // lanes), ceil_div(lanes, slices)
        number = grid.spread(across * lanes, items)

        def place(column: Expr) -> tuple[Index, Expr]:
            wanted = grid.block * across + column
            return vector_at(tirx.min(wanted, vectors - 1), shape, lanes), wanted < vectors

        def scalar_place(item: Expr) -> tuple[Index, Expr]:
            position, dealt = number(item)
            index, inside = place(position // lanes)
            return along_last(index, position % lanes), tirx.all(dealt, inside)

        def at(row: Expr, lane: Expr) -> Index:
            return [*along_last(place(grid.thread % across)[0], lane), *unravel(row, extents)]

        def part_of(item: Expr, part: Expr) -> Expr:
            position, _ = number(item)
            return parts(0, part * across + position // lanes, position % lanes)

        finish = (
            grid.epilogue(items, 1, scalar_place)
            if slices > 1
            else grid.epilogue(1, lanes, lambda _: place(grid.thread))
        )
        loads = LOADS_IN_FLIGHT * (4 if lanes == slices == 1 else 1)  # few threads must ask for more at once
        partial = _share(grid, math.prod(extents), slices, grid.thread // across, lanes, len(shape) - 1, at, loads)
        if slices == 1:
            return finish(lambda _, lane: partial(lane))
        parts = grid.exchange("parts", (1, lanes), lambda _, lane: partial(lane), min(lanes, vector_lanes(accumulator)))
        sums = grid.reduce("total", (items,), (slices,), part_of, reducer(combiner))
        finish(lambda item, _: sums(item))
