"""Layer and RMS normalisation in one kernel, which reads a few rows from memory once and then from the first cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from tvm import te, tirx

from opkiln.schedules.addressing import flat_offset, with_variables
from opkiln.schedules.cpu.lanes import across_lanes
from opkiln.schedules.cpu.nests import keep_in_registers
from opkiln.schedules.cpu.scratch import ScratchNest
from opkiln.schedules.cpu.vectors import VectorKnobs, fitted
from opkiln.schedules.expressions import real
from opkiln.schedules.intrinsics import load_at, sequence, store
from opkiln.schedules.kernel import Family, PrimFunc, Stmt, Tasks
from opkiln.schedules.problems import Access, Expr, Normalization, Workload
from opkiln.schedules.sizes import ceil_div
from opkiln.targets.machines import Cpu

_MOST_ROWS = 8


@dataclass(frozen=True)
class RowKnobs:
    rows: int  # that take each pass in turn, so that one's sum need not wait for another's


class NormalizedRows(Family):
    name = "normalization"
    solves = Normalization
    takes_open_sizes = True

    def default_knobs(self, workload: Workload, machine: Cpu) -> RowKnobs:
        return RowKnobs(max(1, min(_MOST_ROWS, machine.l1_bytes // 4 // (4 * workload.shape[-1]))))

    def tasks(self, workload: Workload, machine: Cpu, knobs: RowKnobs) -> Tasks:
        return Tasks(math.prod(workload.shape[:-1]), in_row_order=True)

    def schedule(self, workload: Workload, machine: Cpu, knobs: RowKnobs) -> PrimFunc:
        return _Builder(workload, machine, knobs).function()


class _Builder:
    def __init__(self, workload: Workload, machine: Cpu, knobs: RowKnobs) -> None:
        workload, sizes = with_variables(workload)
        self.nest, self.problem = ScratchNest(workload, sizes), workload.problem_of(Normalization)
        (*self.outer, self.length), self.lanes, self.rows = workload.shape, machine.lanes, knobs.rows
        widest = machine.vector_bytes // min(workload.epilogue.output.dtype.bytes, 4)
        self.stored: VectorKnobs = fitted(self.length, widest, max(1, 4 * self.lanes // widest))
        self.parts = self.nest.scratch("parts", self.lanes)
        self.means, self.factors = (self.nest.scratch(name, knobs.rows) for name in ("means", "factors"))

    def function(self) -> PrimFunc:
        nest, passes = self.nest, [*[self._mean] * self.problem.centered, self._factor, self._write]

        def block(first: Expr, count: Expr) -> Stmt:
            return sequence([nest.loop("slot", count, partial(each, first)) for each in passes])

        def located(step: Expr) -> Stmt:
            first = nest.begin + step * self.rows
            return nest.lets([first, tirx.min(nest.end - first, self.rows)], block)

        return nest.function(nest.loop("block", ceil_div(nest.end - nest.begin, self.rows), located))

    def _place(self, access: Access, row: Expr, column: Expr) -> Expr:
        return flat_offset(row, self.outer, access.strides[:-1]) + column * access.strides[-1]

    def _element(self, row: Expr, column: Expr) -> Expr:
        return self.nest.operands[0](self._place(self.problem.x, row, column))

    def _deviation(self, first: Expr, slot: Expr, column: Expr) -> Expr:
        element = self._element(first + slot, column)
        return element - self.means(slot) if self.problem.centered else element

    def _averaged(self, term: Callable[[Expr], Expr], keep: Callable[[Expr], Stmt]) -> Stmt:
        nest, lanes, parts = self.nest, self.lanes, self.parts
        whole, rest = divmod(self.length, lanes)
        vectors = max(count for count in range(1, 5) if whole % count == 0)
        step = te.reduce_axis((0, whole // vectors), "step")
        sums = te.compute((vectors * lanes,), lambda i: te.sum(term(step * vectors * lanes + i), axis=step), "sums")

        def joined(lane: Expr) -> Expr:
            return reduce(tirx.Add, (sums(vector * lanes + lane) for vector in range(vectors)))

        stores = [nest.keep(parts, (lanes,), joined, lambda i: i)]
        if rest:
            stores.append(nest.keep(parts, (rest,), lambda i: parts(i) + term(whole * lanes + i), lambda i: i))
        vector, total = (load_at(nest.buffer_of(parts), 0, count) for count in (lanes, 1))
        tile = nest.tile(stores, lambda sch: keep_in_registers(sch, sums, lanes))
        return sequence([tile, store(vector, across_lanes(vector, tirx.Add)), keep(total / real(self.length))])

    def _mean(self, first: Expr, slot: Expr) -> Stmt:
        place = load_at(self.nest.buffer_of(self.means), slot)
        return self._averaged(partial(self._element, first + slot), partial(store, place))

    def _factor(self, first: Expr, slot: Expr) -> Stmt:
        place, epsilon = load_at(self.nest.buffer_of(self.factors), slot), real(self.problem.epsilon)
        return self._averaged(
            lambda column: self._deviation(first, slot, column) * self._deviation(first, slot, column),
            lambda variance: store(place, real(1) / tirx.sqrt(variance + epsilon)),
        )

    def _write(self, first: Expr, slot: Expr) -> Stmt:
        nest, lanes = self.nest, self.stored.lanes

        def tile(start: Expr) -> Stmt:
            results = nest.store(
                "out",
                (self.stored.vectors, lanes),
                lambda vector, i: self._deviation(first, slot, start + vector * lanes + i) * self.factors(slot),
                lambda access, vector, i: self._place(access, first + slot, start + vector * lanes + i),
            )
            return nest.tile([results])

        return nest.cover("start", 0, self.length, self.stored.width, tile)
