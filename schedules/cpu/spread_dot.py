"""The step for weights that were packed for a deeper dot instruction than this machine has.

Sorting their words out would take shuffles in every step. Instead each column's word is spread over several lanes,
which keep sums of their own until the last step.
"""

from typing import Any

from tvm import tirx

from opkiln.schedules.cpu.dot import Dot, StepOperands
from opkiln.schedules.intrinsics import load_at, shuffle, splat, store, vector_load
from opkiln.schedules.problems import Expr, Product
from opkiln.targets.machines import Cpu


class SpreadDot(Dot):
    spread = 2  # lanes for each column, and so registers for each vector of sums
    most_unrolled = 1
    orders_sums = True

    def __init__(self, problem: Product, machine: Cpu) -> None:
        super().__init__(problem, machine)
        self.finishing_cycles = self.spread
        self._buffers: dict[StepOperands, Any] = {}

    def registers(self, rows: int, vectors: int) -> int:
        return super().registers(rows, vectors * self.spread)

    def _partial_sums(self, step: StepOperands) -> Any:
        size = step.rows * step.columns * self.spread
        return self._buffers.setdefault(step, tirx.decl_buffer((size,), "int32", "partial_sums", scope="local"))

    def _register(self, step: StepOperands, row: int, column: int) -> Expr:
        return load_at(self._partial_sums(step), (row * step.columns + column) * self.spread, self.machine.lanes)

    @property
    def _columns_in_register(self) -> int:
        return self.machine.lanes // self.spread

    def places(self, rows: int, columns: range) -> list[tuple[int, int]]:
        """The row and the first column of each register, in the order in which a step adds to them."""
        return [(row, column) for row in range(rows) for column in columns]

    def _places(self, step: StepOperands) -> list[tuple[int, int]]:
        return self.places(step.rows, range(0, step.columns, self._columns_in_register))

    def beforehand(self, step: StepOperands) -> list[Any]:
        zeros = splat(0, "int32", self.machine.lanes)
        cleared = (store(self._register(step, *place), zeros) for place in self._places(step))
        return [tirx.AllocBuffer(self._partial_sums(step)), *cleared]

    def instructions(self, step: StepOperands) -> list[Any]:
        statements = []
        for row, column in self._places(step):
            sums, x = self._register(step, row, column), vector_load(step.x(row, 0), self.depth)
            weights = vector_load(step.w(column, 0), self._columns_in_register * self.depth)
            statements += [store(sums, sums_after) for sums_after in self.added(sums, x, weights)]
        return statements

    def added(self, sums: Expr, x: Expr, weights: Expr) -> list[Expr]:
        """What a register of sums becomes in turn, from one row's word and its columns' words."""
        raise NotImplementedError

    def afterwards(self, step: StepOperands) -> list[Any]:
        lanes, statements = self.machine.lanes, []
        for row in range(step.rows):
            for column in range(0, step.columns, lanes):
                parts = [self._register(step, row, column + i) for i in range(0, lanes, self._columns_in_register)]
                while len(parts) > 1:
                    parts = [_neighbours_added(pair, lanes) for pair in zip(parts[::2], parts[1::2], strict=True)]
                statements.append(store(vector_load(step.sums(row, column), lanes), parts[0]))
        return statements


def _neighbours_added(pair: tuple[Expr, Expr], lanes: int) -> Expr:
    return shuffle(pair, range(0, 2 * lanes, 2)) + shuffle(pair, range(1, 2 * lanes, 2))
