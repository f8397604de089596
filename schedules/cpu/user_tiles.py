"""Stages with a schedule of the user's. That orders one tile; the loops around it, threads and fusion stay opkiln's."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import s_tir, te, tirx

from opkiln.errors import InvalidArgument
from opkiln.schedules.addressing import offset, with_variables
from opkiln.schedules.combining import reducer
from opkiln.schedules.cpu.nests import Nest
from opkiln.schedules.cpu.vectors import task_axes
from opkiln.schedules.intrinsics import nodes_of
from opkiln.schedules.kernel import Family, PrimFunc, Schedule, Stmt, Tasks, Tensor
from opkiln.schedules.problems import Combiner, Expr, Scheduled, TileSchedule, Workload
from opkiln.schedules.sizes import Shape, is_open
from opkiln.targets.machines import Cpu

_BLOCK = "tile"
_STEPS = ("GetSBlock", "GetLoops", "Split", "Fuse", "Reorder", "Unroll", "Vectorize", "DecomposeReduction")


def _tile(shape: Shape, extents: Sequence[Expr], combiner: Combiner, term: Callable[..., Expr]) -> Tensor:
    steps = [te.reduce_axis((0, extent), f"k{i}") for i, extent in enumerate(extents)]
    return te.compute(shape, lambda *i: reducer(combiner)(term(i, steps), steps) if steps else term(i, ()), _BLOCK)


def recorded(machines: tuple[str, ...], tile: Shape, extents: Shape, function: Callable[..., Any]) -> TileSchedule:
    """What the function does to a block with the tile's loops. As data, it goes to other processes and into keys."""
    sizes = [tirx.Var(f"size{i}", "int32") if is_open(extent) else extent for i, extent in enumerate(extents)]
    x = te.placeholder((*tile, *sizes), "float32", "x")
    sch = s_tir.Schedule(te.create_prim_func([x, _tile(tile, sizes, "sum", lambda i, k: x(*i, *k))]))
    function(sch, sch.get_sblock(_BLOCK))
    for step in sch.trace.insts:
        if step.kind.name not in _STEPS:
            raise InvalidArgument(
                f"{step.kind.name} is not for a tile; use split, fuse, reorder, unroll, vectorize and "
                "decompose_reduction, and leave threads and memory to opkiln"
            )
        if step.kind.name == "GetSBlock" and step.attrs[0] not in (_BLOCK, f"{_BLOCK}_init", f"{_BLOCK}_update"):
            raise InvalidArgument("a tile has no block but the one that the schedule is given")
    for loop in nodes_of(sch.mod["main"].body, tirx.For):
        if loop.kind != tirx.ForKind.SERIAL and not isinstance(loop.extent, tirx.IntImm):
            raise InvalidArgument("a loop of open extent cannot be unrolled or vectorized; split it first")
    return TileSchedule(machines, tile, json.dumps(sch.trace.as_json(), default=int))


@dataclass(frozen=True)
class NoKnobs:
    pass


class UserTiles(Family):
    name = "user_tiles"
    solves = Scheduled
    takes_open_sizes = True

    def default_knobs(self, workload: Workload, machine: Cpu) -> NoKnobs:
        return NoKnobs()

    def _sizes(self, workload: Workload) -> Shape:
        tile = workload.problem_of(Scheduled).tile
        return (*[1] * (len(workload.shape) - len(tile)), *tile)

    def tasks(self, workload: Workload, machine: Cpu, knobs: NoKnobs) -> Tasks:
        axis = task_axes(workload.shape)[0]
        return Tasks(workload.shape[axis], self._sizes(workload)[axis])

    def schedule(self, workload: Workload, machine: Cpu, knobs: NoKnobs) -> PrimFunc:
        shared, sizes = task_axes(workload.shape)[0], self._sizes(workload)
        workload, variables = with_variables(workload)
        nest, problem = Nest(workload, sizes=variables), workload.problem_of(Scheduled)

        def order(sch: Schedule) -> None:
            s_tir.Trace.apply_json_to_schedule(json.loads(problem.steps), sch)

        def tile(*corner: Expr) -> Stmt:
            def index(within: Sequence[Expr]) -> list[Expr]:
                steps = [*[within[-1] * 0] * (len(corner) - len(within)), *within]
                return [start + step for start, step in zip(corner, steps, strict=True)]

            def term(within: Sequence[Expr], step: Sequence[Expr]) -> Expr:
                return problem.term(nest.readers, index(within), step)

            values = _tile(problem.tile, problem.terms.extents, problem.terms.combiner, term)
            store = nest.store("out", problem.tile, values, lambda access, *i: offset(index(i), access.strides))
            return nest.tile([store], order)

        def loops(*corner: Expr) -> Stmt:
            if (axis := len(corner)) == len(sizes):
                return tile(*corner)
            begin, end = (nest.begin, nest.end) if axis == shared else (0, workload.shape[axis])
            return nest.cover("start", begin, end, sizes[axis], partial(loops, *corner))

        return nest.function(loops())
