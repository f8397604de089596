"""Reductions over whole axes: side by side in the lanes, or along a contiguous run and then across the lanes."""

import math
from collections.abc import Callable, Iterator
from functools import reduce

from tvm import te

from opkiln.schedules.addressing import offset
from opkiln.schedules.elementwise import VectorKnobs, each_tile, first_axis_tasks, fitted
from opkiln.schedules.kernel import Family, PrimFunc, Tasks
from opkiln.schedules.nests import Finish, Nest, Schedule, Stmt, combine, reducer, unroll_vectors, widest_run
from opkiln.schedules.problems import Access, Expr, Reduction, Workload
from opkiln.targets.machines import Cpu


def _partial_type(problem: Reduction) -> str:
    """Up to 256 bytes add up in 16 bits, which halves the work."""
    if problem.combiner == "sum" and problem.x.dtype in ("int8", "uint8") and math.prod(problem.extents) <= 256:
        return problem.x.dtype.replace("8", "16")
    return problem.accumulator


def keep_in_registers(sch: Schedule, block_name: str, lanes: int) -> None:
    """For a stage of shape (1, width): its reduction loops go outside its vectors."""
    block = sch.get_sblock(block_name)
    row, column, *steps = sch.get_loops(block)
    vector, lane = sch.split(column, [None, lanes])
    sch.reorder(*steps, row, vector, lane)
    unroll_vectors(sch, [row, vector, lane])
    sch.decompose_reduction(block, steps[0])


class ColumnReduction(Family):
    """Each lane keeps one result, and meets its elements in index order."""

    name = "column_reduction"

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        return None if isinstance(workload.problem, Reduction) else "it is no reduction"

    def default_knobs(self, workload: Workload, machine: Cpu) -> VectorKnobs:
        # Eight sums in flight cover the latency of a float addition on two pipes.
        return fitted(
            workload.shape[-1], widest_run([_partial_type(workload.problem_of(Reduction))], machine.vector_bytes), 8
        )

    def candidate_knobs(self, workload: Workload, machine: Cpu) -> Iterator[VectorKnobs]:
        yield (default := self.default_knobs(workload, machine))
        most = min(machine.vector_registers - 4, workload.shape[-1] // default.lanes)
        yield from (VectorKnobs(default.lanes, vectors) for vectors in range(most, 0, -1))

    def tasks(self, workload: Workload, machine: Cpu, knobs: VectorKnobs) -> Tasks:
        return first_axis_tasks(workload.shape, knobs.width)

    def schedule(self, workload: Workload, machine: Cpu, knobs: VectorKnobs) -> PrimFunc:
        nest, problem = Nest(), workload.problem_of(Reduction)
        x, finish = nest.operand(problem.x.dtype, "x"), Finish(nest, workload.epilogue)

        def tile(outer: list[Expr], start: Expr) -> Stmt:
            steps = [te.reduce_axis((0, extent), f"k{i}") for i, extent in enumerate(problem.extents)]

            def total(_row: Expr, column: Expr) -> Expr:
                element = x(offset([*outer, start + column, *steps], problem.x.strides))
                return reducer(problem.combiner)(element.astype(_partial_type(problem)), axis=steps)

            totals = te.compute((1, knobs.width), total, "totals")
            store = finish.store(
                "out",
                (knobs.vectors, knobs.lanes),
                lambda vector, lane: totals(0, vector * knobs.lanes + lane).astype(problem.accumulator),
                lambda access, vector, lane: offset([*outer, start + vector * knobs.lanes + lane], access.strides),
            )
            return nest.tile([store], lambda sch: keep_in_registers(sch, "totals", knobs.lanes))

        return nest.function(each_tile(nest, workload.shape, knobs.width, tile))


class RowReduction(Family):
    """The lanes share one result's contiguous elements, and are folded together in halves at the end."""

    name = "row_reduction"

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        problem = workload.problem
        if not isinstance(problem, Reduction):
            return "it is no reduction"
        if problem.ordered:
            return "it would change the order of the sum"
        if problem.x.strides[-1] != 1 or problem.extents[-1] < machine.lanes:
            return "no vector of its elements is contiguous"
        return None

    def default_knobs(self, workload: Workload, machine: Cpu) -> VectorKnobs:
        whole = workload.problem_of(Reduction).extents[-1] // machine.lanes
        return VectorKnobs(machine.lanes, 4 if whole >= 32 or whole % 4 == 0 else 1)

    def tasks(self, workload: Workload, machine: Cpu, knobs: VectorKnobs) -> Tasks:
        return first_axis_tasks(workload.shape, 1)

    def schedule(self, workload: Workload, machine: Cpu, knobs: VectorKnobs) -> PrimFunc:
        nest, problem = Nest(), workload.problem_of(Reduction)
        x, finish = nest.operand(problem.x.dtype, "x"), Finish(nest, workload.epilogue)
        passes, left_over = divmod(problem.extents[-1], knobs.width)
        combined = reducer(problem.combiner)

        def tile(outer: list[Expr], last: Expr) -> Stmt:
            def over_run(count: int, position: Callable[[Expr], Expr]) -> Expr:
                steps = [te.reduce_axis((0, extent), "k") for extent in (*problem.extents[:-1], count)]
                element = x(offset([*outer, last, *steps[:-1], position(steps[-1])], problem.x.strides))
                return combined(element.astype(problem.accumulator), axis=steps)

            def halved(stage: te.Tensor) -> te.Tensor:
                half = int(stage.shape[1]) // 2
                return te.compute(
                    (1, half), lambda _, i: combine(problem.combiner, stage(0, i), stage(0, half + i)), f"half{half}"
                )

            folds = [
                te.compute((1, knobs.width), lambda _, i: over_run(passes, lambda k: k * knobs.width + i), "lanes")
            ]
            while folds[-1].shape[1] > 1:
                folds.append(halved(folds[-1]))
            parts = [folds[-1]]
            if left_over:
                parts.append(
                    te.compute((1, 1), lambda *_: over_run(left_over, lambda k: passes * knobs.width + k), "rest")
                )

            def total(_: Expr) -> Expr:
                return reduce(lambda a, b: combine(problem.combiner, a, b), [part(0, 0) for part in parts])

            def locate(access: Access, _: Expr) -> Expr:
                return offset([*outer, last], access.strides)

            def order(sch: Schedule) -> None:
                keep_in_registers(sch, "lanes", knobs.lanes)
                for fold in folds[1:]:
                    column = sch.get_loops(sch.get_sblock(fold.op.name))[-1]
                    unroll_vectors(sch, sch.split(column, [None, min(knobs.lanes, int(fold.shape[1]))]))

            return nest.tile([finish.store("out", (1,), total, locate)], order)

        return nest.function(each_tile(nest, workload.shape, 1, tile))
