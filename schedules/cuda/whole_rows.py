"""Results that depend on their whole row, as in normalisation. A team reads its row once, and keeps it in registers."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

from tvm import tirx

from opkiln.schedules.addressing import unravel
from opkiln.schedules.combining import reducer
from opkiln.schedules.cuda.family import GpuFamily, whole_part
from opkiln.schedules.cuda.grid import FULL_DEVICE
from opkiln.schedules.cuda.operands import Index, WorkloadGrid, along_last, below, masked
from opkiln.schedules.cuda.reduction import LARGEST_TEAM, TeamKnobs, team_total
from opkiln.schedules.expressions import real, size_bits
from opkiln.schedules.kernel import Tasks
from opkiln.schedules.problems import Access, Combiner, Expr, Normalization, Problem, Reader, Workload
from opkiln.schedules.sizes import Shape, ceil_div, typical
from opkiln.targets.machines import Gpu

_MOST_HELD = 32  # elements for each thread
LONGEST_ROW = LARGEST_TEAM * _MOST_HELD


Across = Callable[[str, Combiner, Reader], Expr]  # combines terms by (item, lane) over the row, in stages of that name


@dataclass(frozen=True)
class LargestSize(Problem, key="LargestSize(x)"):
    """For each element, the int32 bits of the largest absolute value along the kernel's last axis. NaN is on top."""

    x: Access

    def sources(self, shape: Shape) -> list[tuple[Access, Shape]]:
        return [(self.x, shape)]


class _WholeRows(GpuFamily):
    takes_open_sizes = True

    @abstractmethod
    def results(self, grid: WorkloadGrid, values: Reader, shape: Shape, across: Across) -> Reader:
        """By (item, lane) within `shape`, as a thread holds its values."""

    def default_knobs(self, workload: Workload, machine: Gpu) -> TeamKnobs:
        return next(self.candidate_knobs(workload, machine))

    def candidate_knobs(self, workload: Workload, machine: Gpu) -> Iterator[TeamKnobs]:
        """With few rows, each thread takes one vector. With many, it takes four, and fewer are spent on the sums."""
        length, lanes = workload.shape[-1], whole_part(4, workload.shape[-1:])
        wanted = length / lanes / (1 if typical(math.prod(workload.shape)) < 4 * FULL_DEVICE else 4)
        teams = (1 << power for power in range(2, LARGEST_TEAM.bit_length()) if _MOST_HELD << power >= length)
        yield from (TeamKnobs(lanes, team) for team in sorted(teams, key=lambda team: abs(math.log(team / wanted))))

    def tasks(self, workload: Workload, machine: Gpu, knobs: TeamKnobs) -> Tasks:
        return Tasks(ceil_div(math.prod(workload.shape[:-1]), knobs.threads // knobs.team))

    def add_stages(self, grid: WorkloadGrid, workload: Workload, knobs: TeamKnobs) -> None:
        (*outer, length), (x,) = grid.shape, grid.sources
        lanes, team, rows = knobs.lanes, knobs.team, math.prod(outer)
        items, row = ceil_div(length, lanes * team), grid.block * (knobs.threads // team) + grid.thread // team

        def column(item: Expr) -> tuple[Expr, Expr]:
            wanted = (item * team + grid.thread % team) * lanes
            return tirx.min(wanted, length - lanes), below(wanted, length, items * team * lanes)

        def place(item: Expr) -> tuple[Index, Expr]:
            return [*unravel(tirx.min(row, rows - 1), outer), column(item)[0]], tirx.all(row < rows, column(item)[1])

        def across(name: str, combiner: Combiner, term: Reader) -> Expr:
            """No term of a maximum is negative, so 0 stands in past the row's end."""
            own = grid.reduce(name, (), (items, lanes), lambda *i: masked(column(i[0])[1], term(*i)), reducer(combiner))
            return team_total(grid, name, own(), team, combiner)

        finish = grid.epilogue(items, lanes, place)
        values = x.vectors(items, lanes, lambda item, lane: x.stored(*along_last(place(item)[0], lane)))
        finish(self.results(grid, values, (items, lanes), across))


class NormalizedTeams(_WholeRows):
    name = "cuda-normalization"
    solves = Normalization

    def results(self, grid: WorkloadGrid, values: Reader, shape: Shape, across: Across) -> Reader:
        problem, length = cast(Normalization, grid.problem), real(grid.shape[-1])
        if problem.centered:
            total, stored = across("values", "sum", values), values
            mean = grid.registers("mean", (), lambda: total / length)()
            values = grid.registers("deviations", shape, lambda *index: stored(*index) - mean)
        squares = across("squares", "sum", lambda *index: values(*index) * values(*index))
        factor = grid.registers("factor", (), lambda: real(1) / tirx.sqrt(squares / length + real(problem.epsilon)))()
        return lambda *index: values(*index) * factor


class LargestInTeams(_WholeRows):
    name = "cuda-largest-sizes"
    solves = LargestSize

    def results(self, grid: WorkloadGrid, values: Reader, shape: Shape, across: Across) -> Reader:
        largest = across("sizes", "max", lambda *index: size_bits(values(*index)))
        return lambda *_: largest
