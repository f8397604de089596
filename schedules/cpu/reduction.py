"""Reductions over whole axes: side by side in the lanes, or along a contiguous run and then across the lanes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tvm import te

from opkiln.schedules.addressing import offset
from opkiln.schedules.combining import combine, reducer
from opkiln.schedules.cpu.nests import Nest, keep_in_registers, unroll_vectors
from opkiln.schedules.cpu.vectors import Rung, VectorKnobs, Vectors, first_axis_tasks, fitted, task_ranges
from opkiln.schedules.dtypes import DType
from opkiln.schedules.kernel import Family, PrimFunc, Schedule, Stmt, Tasks, Tensor
from opkiln.schedules.problems import Expr, Problem, Reduction, Workload
from opkiln.schedules.sizes import least, most
from opkiln.targets.machines import Cpu

_MOST_BYTES_IN_16_BITS = 256


def _in_16_bits(problem: Reduction) -> Reduction | None:
    """Few enough bytes add up in 16 bits, which halves the work."""
    adds_bytes = problem.combiner == "sum" and problem.x.dtype.is_byte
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
        return fitted(workload.shape[-1], machine.vector_bytes // problem.accumulator.bytes, 8)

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
    """The lanes share one result's contiguous elements, and are folded together in halves at the end."""

    name = "row_reduction"
    solves = Reduction

    def why_not(self, workload: Workload, machine: Cpu) -> str | None:
        problem = workload.problem_of(Reduction)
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
        nest, problem = Nest(workload), workload.problem_of(Reduction)
        passes, left_over = divmod(problem.extents[-1], knobs.width)
        combined, paired = reducer(problem.combiner), partial(combine, problem.combiner)

        def halved(stage: Tensor) -> Tensor:
            half = int(stage.shape[0]) // 2
            return te.compute((half,), lambda i: paired(stage(i), stage(half + i)), f"half{half}")

        def tile(*index: Expr) -> Stmt:
            def over_run(count: int, position: Callable[[Expr], Expr]) -> Expr:
                steps = [te.reduce_axis((0, extent), "k") for extent in (*problem.extents[:-1], count)]
                return combined(problem.term(nest.readers, index, [*steps[:-1], position(steps[-1])]), steps)

            def order(sch: Schedule) -> None:
                keep_in_registers(sch, folds[0], knobs.lanes)
                for fold in folds[1:]:
                    (column,) = sch.get_loops(sch.get_sblock(fold.op.name))
                    unroll_vectors(sch, sch.split(column, [None, min(knobs.lanes, int(fold.shape[0]))]))

            folds = [te.compute((knobs.width,), lambda i: over_run(passes, lambda k: k * knobs.width + i), "lanes")]
            while folds[-1].shape[0] > 1:
                folds.append(halved(folds[-1]))
            total = folds[-1](0)
            if left_over:
                rest = te.compute((1,), lambda _: over_run(left_over, lambda k: passes * knobs.width + k), "rest")
                total = paired(total, rest(0))
            store = nest.store("out", (1,), lambda _: total, lambda access, _: offset(index, access.strides))
            return nest.tile([store], order)

        return nest.function(nest.spans(task_ranges(nest, workload.shape), tile))
