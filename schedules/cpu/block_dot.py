"""The step of a product of bytes with levels of a few bits, which it masks out of their words."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import tirx

from opkiln.schedules.cpu.dot import Dot, StepOperands
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import splat, store, vector_load
from opkiln.schedules.problems import Expr, Product
from opkiln.targets.machines import Cpu


class BlockDot(Dot):
    x_type = DType.int8
    most_bits = 4  # of a level
    instructions_for_four = 1  # that multiply four levels of each column, and add them up

    def __init__(self, problem: Product, machine: Cpu) -> None:
        super().__init__(problem, machine)
        assert problem.encoding
        self.bits, self.depth = problem.encoding.bits, math.gcd(problem.encoding.block, 32)

    def registers(self, rows: int, vectors: int) -> int:
        # Each sum is an integer within a block and a float across them. Words, their levels, a mask and a broadcast.
        return 2 * rows * vectors + 2 * vectors + 2

    def cycles(self, rows: int, vectors: int) -> float:
        fours = self.depth // 4
        arithmetic = vectors * (rows * (fours * self.instructions_for_four + 3) + 1.5 * fours)
        return max(arithmetic / 2, 3 * fours) + rows * fours / 2  # on Ice Lake, 4x3 beats 6x2 by a seventh

    def instructions(self, step: StepOperands) -> list[Any]:
        lanes, statements = self.machine.lanes, []
        for fours in self.turns():
            for column in range(0, step.columns, lanes):
                levels = [self._levels(step, column, four) for four in fours]
                for row in range(step.rows):
                    sums = vector_load(step.sums(row, column), lanes)
                    words = [self.row_word(step, row, four) for four in fours]
                    statements.append(store(sums, self.add_products(sums, levels, words)))
        return statements

    def turns(self) -> list[Sequence[int]]:
        """The step's fours of depth, in the groups that `add_products` takes at once."""
        return [[four] for four in range(self.depth // 4)]

    def _levels(self, step: StepOperands, column: int, four: int) -> Expr:
        lanes = self.machine.lanes
        words = vector_load(step.w(column, 4 * four), lanes) >> splat(four * self.bits % 8, "int32", lanes)
        mask = splat((2**self.bits - 1) * 0x01010101, "int32", lanes) if self.bits < 8 else None
        return words if mask is None else words & mask

    def row_word(self, step: StepOperands, row: int, four: int) -> Expr:
        return tirx.Broadcast(tirx.reinterpret("int32", vector_load(step.x(row, 4 * four), 4)), self.machine.lanes)

    def add_products(self, sums: Expr, levels: Sequence[Expr], words: Sequence[Expr]) -> Expr:
        """All are vectors of int32, whose bytes are unsigned levels, and signed activations."""
        raise NotImplementedError
