"""The multiply-adds of float16 and bfloat16, which --precision allows."""

from typing import Any

from tvm import tirx

from opkiln.schedules.cpu import bfloat16
from opkiln.schedules.cpu.dot import Dot, StepOperands
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import int32, load_at, sequence, shuffle, splat, store, vector_load
from opkiln.schedules.neon.dots import MatrixDot
from opkiln.schedules.problems import Expr, Product
from opkiln.schedules.sizes import ceil_div
from opkiln.targets.machines import Cpu

_HALVES = 8  # in a register
_MOST_SUMMED_IN_HALVES = 32  # their rounding errors are then about those of the operands


class BfloatMatrixDot(MatrixDot):
    """`bfmmla`: four values of two rows times four of two columns."""

    term = 4
    x_type = DType.uint16
    definitions = bfloat16.definition("aarch64.neon.bfmmla", 4)

    @classmethod
    def takes(cls, problem: Product) -> bool:
        return problem.holds_bfloat16

    def add_blocks(self, sums: Expr, pair: Expr, weights: Expr) -> Expr:
        return bfloat16.add_products(sums, pair, weights)


class HalfDot(Dot):
    """`fmla` by lane on eight float16. A step sums its products in float16, and adds them to float32 sums in memory."""

    x_type, w_types = DType.float16, (DType.float16,)
    most_unrolled = 1

    def __init__(self, problem: Product, machine: Cpu) -> None:
        super().__init__(problem, machine)
        self.depth = next(n for n in range(_MOST_SUMMED_IN_HALVES, 0, -_HALVES) if problem.depth[-1] % n == 0)

    @classmethod
    def takes(cls, problem: Product) -> bool:
        return super().takes(problem) and problem.x.strides[-1] == 1 and problem.depth[-1] % _HALVES == 0

    def registers(self, rows: int, vectors: int) -> int:
        # Lanes come only from the lower half of the registers, where LLVM also puts sums.
        return max((rows + 1) * ceil_div(vectors, 2) + rows + 2, 4 * rows)

    def cycles(self, rows: int, vectors: int) -> float:
        wide = ceil_div(vectors, 2)
        return self.depth * (max(rows * wide, 4) + wide + rows / _HALVES) + 4 * rows * vectors

    @property
    def word(self) -> int:
        return 1

    def instructions(self, step: StepOperands) -> list[Any]:
        chunk, passes, ends = tirx.Var("chunk", "int32"), [], []
        halves = tirx.decl_buffer((step.rows * step.columns,), "float16", "halves", scope="local")
        pieces = [(column, min(_HALVES, step.columns - column)) for column in range(0, step.columns, _HALVES)]
        places = [(row, column, lanes) for column, lanes in pieces for row in range(step.rows)]

        def partial_sum(row: int, column: int, lanes: int) -> Expr:
            return load_at(halves, row * step.columns + column, lanes)

        def in_chunk(first: Expr, stride: int, lanes: int) -> Expr:
            return load_at(first.source, first.indices[0] + chunk * (_HALVES * stride), lanes)

        for term in range(_HALVES):
            for row, column, lanes in places:
                x = shuffle([in_chunk(step.x(row, 0), 1, _HALVES)], [term] * lanes)
                weights, total = in_chunk(step.w(column, term), step.columns, lanes), partial_sum(row, column, lanes)
                passes.append(store(total, total + weights * x))
        for row, column, lanes in places:
            for start in range(0, lanes, self.machine.lanes):
                sums = vector_load(step.sums(row, column + start), self.machine.lanes)
                part = shuffle([partial_sum(row, column, lanes)], range(start, start + self.machine.lanes))
                ends.append(store(sums, sums + part.astype("float32x4")))
        zeros = (store(partial_sum(*place), splat(0, "float16", place[2])) for place in places)
        loop = tirx.For(chunk, int32(0), int32(self.depth // _HALVES), tirx.ForKind.SERIAL, sequence(passes))
        return [tirx.AllocBuffer(halves), *zeros, loop, *ends]
