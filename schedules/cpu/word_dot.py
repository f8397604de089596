"""The step of machines that multiply the numbers within each 32-bit word, and add the products into that word."""

from itertools import product
from typing import Any

from tvm import tirx

from opkiln.schedules.cpu.dot import Dot, StepOperands
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import store, vector_load
from opkiln.schedules.problems import Expr, Product
from opkiln.targets.machines import Cpu

WORD = 4  # bytes


class WordDot(Dot):
    @property
    def word(self) -> int:
        return WORD // self.x_type.bytes

    def words(self, rows: int) -> list[tuple[int, int]]:
        """The row of each word of a step, and its place within the depth."""
        return list(product(range(rows), range(0, self.depth, self.word)))

    def instructions(self, step: StepOperands) -> list[Any]:
        lanes, each, statements = self.machine.lanes, self.word, []
        for row, within in self.words(step.rows):
            word = tirx.Broadcast(tirx.reinterpret("int32", vector_load(step.x(row, within), each)), lanes)
            for column in range(0, step.columns, lanes):
                sums = vector_load(step.sums(row, column), lanes)
                weights = vector_load(step.w(column, within), lanes * each)
                statements.append(store(sums, self.add_products(sums, word, weights)))
        return statements

    def add_products(self, sums: Expr, word: Expr, weights: Expr) -> Expr:
        raise NotImplementedError


class ShortPairDot(WordDot):
    """Each word holds two int16, so weights are widened to that."""

    depth = 2
    x_type, w_types = DType.int16, (DType.int8, DType.int16)

    def __init__(self, problem: Product, machine: Cpu) -> None:
        super().__init__(problem, machine)
        self.weight_type = DType.int16
