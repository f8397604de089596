"""Layer and RMS normalisation in one kernel. A team of threads reads its row once, and keeps it in registers."""

import math
from collections.abc import Iterator

from tvm import tirx

from opkiln.schedules.addressing import unravel
from opkiln.schedules.combining import reducer
from opkiln.schedules.cuda.family import GpuFamily, whole_part
from opkiln.schedules.cuda.grid import FULL_DEVICE
from opkiln.schedules.cuda.operands import Index, WorkloadGrid, along_last, below, masked
from opkiln.schedules.cuda.reduction import LARGEST_TEAM, TeamKnobs, team_total
from opkiln.schedules.intrinsics import real
from opkiln.schedules.kernel import Tasks
from opkiln.schedules.problems import Expr, Normalization, Reader, Workload
from opkiln.schedules.sizes import ceil_div, typical
from opkiln.targets.machines import Gpu

_MOST_HELD = 32  # elements for each thread
LONGEST_ROW = LARGEST_TEAM * _MOST_HELD


class NormalizedTeams(GpuFamily):
    name = "cuda-normalization"
    solves = Normalization
    takes_open_sizes = True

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
        problem, (*outer, length), (x,) = workload.problem_of(Normalization), grid.shape, grid.sources
        lanes, team, rows = knobs.lanes, knobs.team, math.prod(outer)
        items, row = ceil_div(length, lanes * team), grid.block * (knobs.threads // team) + grid.thread // team

        def column(item: Expr) -> tuple[Expr, Expr]:
            wanted = (item * team + grid.thread % team) * lanes
            return tirx.min(wanted, length - lanes), below(wanted, length, items * team * lanes)

        def place(item: Expr) -> tuple[Index, Expr]:
            return [*unravel(tirx.min(row, rows - 1), outer), column(item)[0]], tirx.all(row < rows, column(item)[1])

        def mean(name: str, term: Reader) -> Expr:
            own = grid.reduce(name, (), (items, lanes), lambda *i: masked(column(i[0])[1], term(*i)), reducer("sum"))
            total = team_total(grid, name, own(), team, "sum")
            return grid.registers(f"{name}_mean", (), lambda: total / real(length))()

        finish = grid.epilogue(items, lanes, place)
        values = x.vectors(items, lanes, lambda item, lane: x.stored(*along_last(place(item)[0], lane)))
        if problem.centered:
            center, stored = mean("values", values), values
            values = grid.registers("deviations", (items, lanes), lambda *index: stored(*index) - center)
        variance = mean("squares", lambda *index: values(*index) * values(*index))
        factor = grid.registers("factor", (), lambda: real(1) / tirx.sqrt(variance + real(problem.epsilon)))()
        finish(lambda *index: values(*index) * factor)
