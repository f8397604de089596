"""Reductions over whole axes: side by side in the lanes, or along a contiguous run and then across the lanes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tvm import te

from opkiln.schedules.addressing import offset, with_variables
from opkiln.schedules.combining import combine, reducer
from opkiln.schedules.cpu.nests import Nest, keep_in_registers, unroll_vectors
from opkiln.schedules.cpu.vectors import Rung, VectorKnobs, Vectors, first_axis_tasks, fitted, over_tasks, task_axes
from opkiln.schedules.dtypes import DType
from opkiln.schedules.kernel import Family, PrimFunc, Schedule, Stmt, Tasks, Tensor
from opkiln.schedules.problems import Contraction, Expr, Problem, Reduction, Workload
from opkiln.schedules.sizes import is_open, least, most
from opkiln.targets.machines import Cpu

_MOST_BYTES_IN_16_BITS = 256


def _in_16_bits(problem: Reduction) -> Reduction | None:
    """Few enough bytes add up in 16 bits, which halves the work."""
    adds_bytes = problem.combiner == "sum" and problem.x.dtype.is_byte and not isinstance(problem, Contraction)
    wider = DType.int16 if problem.x.dtype.kind == "signed" else DType.uint16
    return replace(problem, accumulator=wider) if adds_bytes else None


class ColumnReduction(Vectors):
    """The general schedule with many sums in flight. Each lane keeps one result, and meets its elements in order."""

    name = "column_reduction"
    solves = Reduction

    def default_knobs(self, workload: Workload, machine: Cpu) -> VectorKnobs:
        problem = workload.problem_of(Reduction)
        if least(math.prod(problem.extents)) <= _MOST_BYTES_IN_16_BITS:
            problem = _in_16_bits(problem) or problem
        # Eight sums in flight cover the latency of a float addition on two pipes.
        return fitted(workload.shape[-1], machine.lanes_for(problem.accumulator.bytes), 8)

    def candidate_knobs(self, workload: Workload, machine: Cpu) -> Iterator[VectorKnobs]:
        yield (default := self.default_knobs(workload, machine))
        widest = min(machine.vector_registers - 4, most(workload.shape[-1]) // default.lanes)
        yield from (VectorKnobs(default.lanes, vectors) for vectors in range(widest, 0, -1))

    def ladder(self, problem: Problem, knobs: VectorKnobs) -> list[Rung]:
        assert isinstance(problem, Reduction)
        rungs, short = super().ladder(problem, knobs), _in_16_bits(problem)
        if not short or (are_few := math.prod(problem.extents) <= _MOST_BYTES_IN_16_BITS) is False:
            return rungs
        if are_few is True:
            return super().ladder(short, knobs)
        return [Rung(knobs, short, are_few), *rungs[knobs.vectors > 1 :]]  # wide sums take twice the registers


class RowReduction(Family):
    """The lanes share one result's contiguous elements, and are folded together in halves at the end.

    What is left of an open run joins them on the way, as they reach the width of one vector, and of four lanes.
    """

    name = "row_reduction"
    solves = Reduction
    takes_open_sizes = True

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        problem = workload.problem_of(Reduction)
        if problem.ordered:
            return "it would change the order of the sum"
        if problem.x.strides[-1] != 1 or most(problem.extents[-1]) < machine.lanes:
            return "no vector of its elements is contiguous"
        return None

    def default_knobs(self, workload: Workload, machine: Cpu) -> VectorKnobs:
        run = workload.problem_of(Reduction).extents[-1]
        whole = most(run) // machine.lanes
        return VectorKnobs(machine.lanes, 4 if whole >= 32 or (whole % 4 == 0 and not is_open(run)) else 1)

    def candidate_knobs(self, workload: Workload, machine: Cpu) -> Iterator[VectorKnobs]:
        """Loads bound a plain reduction. A formula's length decides how many sums are best kept in flight."""
        yield self.default_knobs(workload, machine)
        if isinstance(problem := workload.problem, Contraction):
            others = (VectorKnobs(machine.lanes, vectors) for vectors in (2, 4, 8, 1))
            yield from (knobs for knobs in others if knobs.width <= most(problem.extents[-1]))

    def tasks(self, workload: Workload, machine: Cpu, knobs: VectorKnobs) -> Tasks:
        return first_axis_tasks(workload.shape, 1)

    def schedule(self, workload: Workload, machine: Cpu, knobs: VectorKnobs) -> PrimFunc:
        axes, run = task_axes(workload.shape), workload.problem_of(Reduction).extents[-1]
        widths = {knobs.width, *([knobs.lanes, 4, 1] if is_open(run) else [1] * bool(run % knobs.width))}
        workload, sizes = with_variables(workload)
        nest, problem = Nest(workload, sizes=sizes), workload.problem_of(Reduction)
        combined, paired, run = reducer(problem.combiner), partial(combine, problem.combiner), problem.extents[-1]

        def tile(starts: Sequence[Expr], *index: Expr) -> Stmt:
            sums: list[Tensor] = []
            folds: list[Tensor] = []

            def summed(width: int) -> Tensor:
                start, end = starts[len(sums)], starts[len(sums) + 1]
                steps = [te.reduce_axis((0, extent), "k") for extent in (*problem.extents[:-1], (end - start) // width)]

                def total(i: Expr) -> Expr:
                    step = [*steps[:-1], start + steps[-1] * width + i]
                    return combined(problem.term(nest.readers, index, step), steps)

                sums.append(te.compute((width,), total, f"lanes{width}"))
                return sums[-1]

            def halved(stage: Tensor) -> Tensor:
                half = int(stage.shape[0]) // 2
                rest = summed(half) if half in widths else None

                def value(i: Expr) -> Expr:
                    both = paired(stage(i), stage(half + i))
                    return both if rest is None else paired(both, rest(i))

                folds.append(te.compute((half,), value, f"half{half}"))
                return folds[-1]

            def order(sch: Schedule) -> None:
                for stage in (stage for stage in sums if stage.shape[0] > 1 or sizes):
                    keep_in_registers(sch, stage, min(knobs.lanes, int(stage.shape[0])))
                for fold in folds:
                    (column,) = sch.get_loops(sch.get_sblock(fold.op.name))
                    unroll_vectors(sch, sch.split(column, [None, min(knobs.lanes, int(fold.shape[0]))]))

            stage = summed(knobs.width)
            while stage.shape[0] > 1:
                stage = halved(stage)
            store = nest.store("out", (1,), stage, lambda access, _: offset(index, access.strides))
            return nest.tile([store], order)

        def rows(starts: Sequence[Expr], begin: Expr, end: Expr, *outer: Expr) -> Stmt:
            return nest.spans([(begin, end)], partial(tile, starts, *outer))

        ends = [run // width * width for width in sorted(widths, reverse=True)]
        body = nest.lets([0, *ends], lambda *starts: over_tasks(nest, workload.shape, axes, partial(rows, starts)))
        return nest.function(body)
