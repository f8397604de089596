"""Reductions. Threads lie along whichever axis is contiguous, and a fixed tree combines their partial results."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import tirx

from opkiln.schedules.addressing import unravel, with_variables
from opkiln.schedules.combining import combine, reducer
from opkiln.schedules.cuda.family import FULL_DEVICE, GpuFamily, whole_vectors
from opkiln.schedules.cuda.grid import WARP, Grid
from opkiln.schedules.cuda.results import (
    Index,
    Operand,
    Results,
    along_last,
    below,
    masked,
    power_of_two,
    spread,
    vector_at,
    vector_lanes,
)
from opkiln.schedules.kernel import PrimFunc, Tasks
from opkiln.schedules.problems import Combiner, Expr, Reader, Reduction, Workload, dtype_of, identity
from opkiln.schedules.sizes import Limit, ceil_div, is_open, open_sizes
from opkiln.targets.machines import Gpu

LOADS_IN_FLIGHT = 8  # for each thread


def _is_sequential(problem: Reduction) -> bool:
    return problem.ordered and problem.accumulator.startswith("float")


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts of `count` that have `most` or less."""
    return ceil_div(count, ceil_div(count, most))


@dataclass(frozen=True)
class TeamKnobs:
    lanes: int
    team: int  # threads that share one result

    @property
    def threads(self) -> int:
        return max(self.team, 128)


def _team_total(grid: Grid, partial: Expr, team: int, combiner: Combiner) -> Expr:
    """Shuffles combine a warp's values, and shared memory those of a block's warps."""
    dtype = dtype_of(partial)
    for distance in (distance for distance in (16, 8, 4, 2, 1) if distance < team):
        shuffled = tirx.call_extern(dtype, "from_lane_xor", partial, distance)
        other = grid.registers(f"other{distance}", (), lambda value=shuffled: value)()
        both = combine(combiner, partial, other)
        partial = grid.registers(f"both{distance}", (), lambda value=both: value)()
    if team <= WARP:
        return partial
    warps = grid.exchange("warps", (1, 1), lambda *_: partial)
    first = grid.thread // team * team
    return grid.reduce("total", (), (team // WARP,), lambda warp: warps(0, first + warp * WARP, 0), reducer(combiner))()


class RowTeams(GpuFamily):
    """A warp, a part of one or a whole block for each result, as in softmax."""

    name = "cuda-row-teams"

    def why_not(self, workload: Workload, machine: Gpu) -> str | None:
        if not isinstance(problem := workload.problem, Reduction):
            return "it is no reduction"
        if _is_sequential(problem):
            return "its floats are added in order"
        if problem.x.strides[-1] != 1 or math.prod(problem.extents) < 8:
            return "it does not reduce a contiguous run"
        return None

    def default_knobs(self, workload: Workload, machine: Gpu) -> TeamKnobs:
        problem = workload.problem_of(Reduction)
        lanes = math.gcd(vector_lanes(problem.x.dtype), problem.extents[-1])
        vectors = math.prod(problem.extents) // lanes
        to_fill_device = power_of_two(FULL_DEVICE // math.prod(workload.shape))
        return TeamKnobs(lanes, min(power_of_two(ceil_div(vectors, 2)), max(to_fill_device, WARP), 512))

    def candidate_knobs(self, workload: Workload, machine: Gpu) -> Iterator[TeamKnobs]:
        yield (default := self.default_knobs(workload, machine))
        yield from (TeamKnobs(default.lanes, 1 << power) for power in range(2, 10))

    def tasks(self, workload: Workload, machine: Gpu, knobs: TeamKnobs) -> Tasks:
        return Tasks(ceil_div(math.prod(workload.shape), knobs.threads // knobs.team))

    def schedule(self, workload: Workload, machine: Gpu, knobs: TeamKnobs) -> PrimFunc:
        problem, team, lanes = workload.problem_of(Reduction), knobs.team, knobs.lanes
        grid = Grid(self.tasks(workload, machine, knobs).count, knobs.threads)
        x = Operand.of(grid, "x", problem.x, (*workload.shape, *problem.extents))
        count, member = math.prod(workload.shape), grid.thread % team
        wanted = grid.block * (knobs.threads // team) + grid.thread // team
        index = unravel(tirx.min(wanted, count - 1), workload.shape)
        finish = Results.of(grid, workload).prepare(1, 1, lambda _: (index, tirx.all(wanted < count, member == 0)))

        vectors = math.prod(problem.extents) // lanes
        loads = _even_share(ceil_div(vectors, team), LOADS_IN_FLIGHT)
        steps = ceil_div(vectors, team * loads)
        with grid.loop("step", steps) as step:

            def read(load: Expr, lane: Expr) -> Expr:
                vector = (step * loads + load) * team + member
                value = x.stored(*index, *along_last(vector_at(vector, problem.extents, lanes), lane))
                return masked(below(vector, vectors, steps * loads * team), value, identity(problem.combiner, x.dtype))

            grid.rely_on(x.pointer, x.width(lanes))
            values = grid.registers("values", (loads, lanes), read, x.width(lanes))
            partial = grid.reduce(
                "partial", (), (loads, lanes), _converted(values, problem.accumulator), reducer(problem.combiner)
            )
        total = _team_total(grid, partial(), team, problem.combiner)
        finish(lambda *_: total)
        return grid.function()


def _converted(values: Reader, dtype: str) -> Reader:
    return lambda *index: values(*index).astype(dtype)


@dataclass(frozen=True)
class ColumnKnobs:
    lanes: int
    slices: int  # threads that share one vector of results; 1 keeps the order
    threads: int

    @property
    def across(self) -> int:
        """Vectors of results in a block."""
        return self.threads // self.slices


class _Columns:
    def __init__(self, grid: Grid, workload: Workload, knobs: ColumnKnobs) -> None:
        self.grid, self.shape, self.knobs = grid, workload.shape, knobs
        self.combiner, self.extents, self.accumulator = workload.problem_of(Reduction).combination
        self.x = Operand.of(grid, "x", *workload.problem.sources(workload.shape)[0])
        self.results = Results.of(grid, workload)

    def compute(self) -> None:
        grid, lanes, across = self.grid, self.knobs.lanes, self.knobs.across
        vectors = math.prod(self.shape[:-1]) * (self.shape[-1] // lanes)

        def place(column: Expr) -> tuple[Index, Expr]:
            wanted = grid.block * across + column
            return vector_at(tirx.min(wanted, vectors - 1), self.shape, lanes), wanted < vectors

        if self.knobs.slices == 1:
            finish = self.results.prepare(1, lanes, lambda _: place(grid.thread))
            sums = self._partial(place(grid.thread)[0])
            finish(lambda _, lane: sums(lane))
        else:
            self._sliced(place)

    def _sliced(self, place: Callable[[Expr], tuple[Index, Expr]]) -> None:
        """The block's results are dealt out again, one by one, to add up their slices."""
        grid, knobs, lanes, across = self.grid, self.knobs, self.knobs.lanes, self.knobs.across
        items = ceil_div(lanes, knobs.slices)
        number = spread(grid, across * lanes, items)

        def scalar_place(item: Expr) -> tuple[Index, Expr]:
            position, dealt = number(item)
            index, inside = place(position // lanes)
            return along_last(index, position % lanes), tirx.all(dealt, inside)

        def term(item: Expr, part: Expr) -> Expr:
            position, _ = number(item)
            return parts(0, part * across + position // lanes, position % lanes)

        finish = self.results.prepare(items, 1, scalar_place)
        partial = self._partial(place(grid.thread % across)[0])
        width = min(lanes, vector_lanes(self.accumulator))
        parts = grid.exchange("parts", (1, lanes), lambda _, lane: partial(lane), width)
        sums = grid.reduce("total", (items,), (knobs.slices,), term, reducer(self.combiner))
        finish(lambda item, _: sums(item))

    def _partial(self, index: Index) -> Reader:
        grid, knobs, x, slices, rows = self.grid, self.knobs, self.x, self.knobs.slices, math.prod(self.extents)
        loads = LOADS_IN_FLIGHT * (4 if knobs.lanes == slices == 1 else 1)  # few threads must ask for more at once
        if isinstance(rows, int):
            loads = _even_share(ceil_div(rows, slices), loads)
        steps = (rows - 1) // (slices * loads) + 1
        with grid.loop("step", steps) as step:

            def read(load: Expr, lane: Expr) -> Expr:
                row = (step * loads + load) * slices + grid.thread // knobs.across
                value = x.stored(*along_last(index, lane), *unravel(row, self.extents))
                return masked(below(row, rows, steps * loads * slices), value, identity(self.combiner, x.dtype))

            width = x.width(knobs.lanes, len(self.shape) - 1)
            grid.rely_on(x.pointer, width)
            values = _converted(grid.registers("values", (loads, knobs.lanes), read, width), self.accumulator)
            return grid.reduce(
                "partial", (knobs.lanes,), (loads,), lambda lane, load: values(load, lane), reducer(self.combiner)
            )


class ColumnSlices(GpuFamily):
    """Threads along the results, as in global pooling. With few results, slices of the extents run side by side."""

    name = "cuda-column-slices"
    takes_open_sizes = True

    def why_not(self, workload: Workload, machine: Gpu) -> str | None:
        return None if isinstance(workload.problem, Reduction) else "it is no reduction"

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
        most = 128 if rows > 1024 else 64  # one thread adds up the slices
        slices = min(power_of_two(ceil_div(rows, 4)), power_of_two(FULL_DEVICE * lanes // count), most)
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

    def schedule(self, workload: Workload, machine: Gpu, knobs: ColumnKnobs) -> PrimFunc:
        workload, sizes = with_variables(workload)
        grid = Grid(self.tasks(workload, machine, knobs).count, knobs.threads, sizes)
        _Columns(grid, workload, knobs).compute()
        return grid.function()
