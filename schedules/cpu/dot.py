"""The multiply-add step of a product's tile: what it costs, how it wants its weights, and its instructions.

A step is written as plain loops, which are also its description. The schedule marks the outermost of them,
and after lowering `Dot.instructions` replaces the marked loops. The mark is the step's word, which tells a
kernel's two kinds of step apart.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import Expr, Product
from opkiln.targets.machines import Cpu

DOT_MARK = "opkiln_dot"
DEPTH_MARK = "opkiln_depth"  # on the outermost loop over the depth, for a step that `orders_sums`


@dataclass(frozen=True)
class StepOperands:
    """One step of a tile, as loads at (row, column, position within the step's depth)."""

    rows: int
    columns: int
    sums: Callable[[int, int], Expr]
    x: Callable[[int, int], Expr]
    w: Callable[[int, int], Expr]


class Dot:
    """The plain step, one element deep: broadcast a value of each row, and multiply it by the columns' vectors."""

    depth = 1
    most_unrolled = 5  # steps in one pass of the inner loop, by default
    spare_registers = 1
    finishing_cycles = 0  # of `afterwards`, for each vector of sums
    definitions = ""  # in LLVM's language, of functions that its instructions call
    orders_sums = False  # it keeps them in its own way between `beforehand` and `afterwards`
    x_type: DType  # of a step for packed weights, which may be of any of `w_types`
    w_types: tuple[DType, ...]

    def __init__(self, problem: Product, machine: Cpu) -> None:
        self.machine, self.weight_type = machine, problem.w_dtype

    @classmethod
    def takes(cls, problem: Product) -> bool:
        return problem.x.dtype == cls.x_type and problem.w_dtype in cls.w_types

    def registers(self, rows: int, vectors: int) -> int:
        # The sums, one step's weights and one broadcast. A single row takes its weights straight from memory.
        return rows * vectors + (vectors if rows > 1 else 1) + 1 + self.spare_registers

    def cycles(self, rows: int, vectors: int) -> float:
        """Two multiply-adds or two loads a cycle, and five cycles before a sum can be added to again."""
        return max(rows * vectors / 2, (rows + vectors) / 2, 5) + (rows + vectors) / 16

    @property
    def word(self) -> int:
        """How many of a column's weights lie together. A step has a row of such words for each part of its depth."""
        return self.depth

    def arrange(self, panel: np.ndarray) -> np.ndarray:
        """From [groups, steps, depth, columns] to the order that `position` describes."""
        return panel.reshape(*panel.shape[:2], -1, self.word, panel.shape[-1]).swapaxes(3, 4)

    def position(self, column: Expr, within: Expr, columns: Expr) -> Expr:
        if self.depth == self.word:
            return column * self.word + within
        return (within // self.word * columns + column) * self.word + within % self.word

    def schedule(self, sch: Any, row: Any, vector: Any, lane: Any, within: Any) -> None:
        if self.depth == 1:
            sch.reorder(within, lane)
            sch.vectorize(lane)
        else:
            sch.annotate(row, DOT_MARK, self.word)
            sch.annotate(vector, "opkiln_keep", 1)  # lowering drops a loop of one pass unless it is annotated
        if self.orders_sums:
            sch.annotate(sch.get_loops(sch.get_child_blocks(row)[0])[0], DEPTH_MARK, self.word)

    def instructions(self, step: StepOperands) -> list[Any]:
        """Statements that equal the marked loops."""
        raise NotImplementedError

    def beforehand(self, step: StepOperands) -> list[Any]:
        return []

    def afterwards(self, step: StepOperands) -> list[Any]:
        """Statements that put the sums in order once the last step is done."""
        return []
