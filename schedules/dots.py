"""The multiply-add step of a product's tile: what it costs, how it wants its weights, and its instructions.

A step is written as plain loops, which are also its portable description. The schedule marks the outermost of them,
and after lowering `Dot.instructions` replaces the marked loops.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from opkiln.schedules.intrinsics import intrinsic, vector_load
from opkiln.schedules.problems import Expr, Product
from opkiln.targets.machines import Cpu

DOT_MARK = "opkiln_dot"


@dataclass(frozen=True)
class StepOperands:
    """One step of a tile, as loads at (row, column, position within the step's depth)."""

    rows: int
    columns: int
    sums: Callable[[int, int], Expr]
    x: Callable[[int, int], Expr]
    w: Callable[[int, int], Expr]


def store(place: Expr, value: Expr) -> Any:
    """Write a vector where a load reads it."""
    return tirx.BufferStore(place.source, value, list(place.indices))


class Dot:
    """The plain step, one element deep: broadcast a value of each row, and multiply it by the columns' vectors."""

    depth = 1

    def __init__(self, problem: Product, machine: Cpu) -> None:
        self.machine = machine
        self.sum_type = "float32" if problem.x.dtype == "float32" else "int32"
        self.weight_type = problem.w_dtype

    def registers(self, rows: int, vectors: int) -> int:
        # The sums, one step's weights and one broadcast. A single row takes its weights straight from memory.
        spare = 0 if "fma" in self.machine.features else 1
        return rows * vectors + (vectors if rows > 1 else 1) + 1 + spare

    def cycles(self, rows: int, vectors: int) -> float:
        """Two multiply-adds or two loads a cycle, and five cycles before a sum can be added to again."""
        return max(rows * vectors / 2, (rows + vectors) / 2, 5) + (rows + vectors) / 16

    def arrange(self, panel: np.ndarray) -> np.ndarray:
        """From [groups, steps, depth, columns] to the order that `position` describes."""
        return panel.transpose(0, 1, 3, 2)

    def position(self, column: Expr, within: Expr, columns: int) -> Expr:
        return column * self.depth + within

    def schedule(self, sch: Any, row: Any, vector: Any, lane: Any, within: Any) -> None:
        if self.depth == 1 or self.machine.portable:
            sch.reorder(within, lane)
            sch.vectorize(lane)
        else:
            sch.annotate(row, DOT_MARK, 1)

    def instructions(self, step: StepOperands) -> list[Any]:
        """Statements that equal the marked loops."""
        raise NotImplementedError


class WordDot(Dot):
    """x86 multiplies the integers within each 32-bit word, and adds the products into that word."""

    def instructions(self, step: StepOperands) -> list[Any]:
        lanes, statements = self.machine.lanes, []
        for row in range(step.rows):
            word = tirx.Broadcast(tirx.reinterpret("int32", vector_load(step.x(row, 0), self.depth)), lanes)
            for column in range(0, step.columns, lanes):
                sums = vector_load(step.sums(row, column), lanes)
                weights = vector_load(step.w(column, 0), lanes * self.depth)
                statements.append(store(sums, self.add_products(sums, word, weights)))
        return statements

    def add_products(self, sums: Expr, word: Expr, weights: Expr) -> Expr:
        raise NotImplementedError


class PairDot(WordDot):
    """`pmaddwd`. The byte form would do twice as much, but saturates."""

    depth = 2

    def __init__(self, problem: Product, machine: Cpu) -> None:
        super().__init__(problem, machine)
        self.weight_type = "int16"

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + (vectors if rows > 1 else 1) + 2  # the product needs a register before it is added

    def cycles(self, rows: int, vectors: int) -> float:
        return max(rows * vectors * 2 / 3, (rows + vectors) / 2) + (rows + vectors) / 8 + 0.25

    def add_products(self, sums: Expr, word: Expr, weights: Expr) -> Expr:
        lanes = self.machine.lanes
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
        pairs = f"int16x{2 * lanes}"
        return sums + intrinsic(f"x86.{name}", f"int32x{lanes}", tirx.reinterpret(pairs, word), weights.astype(pairs))


class QuadDot(WordDot):
    """`vpdpbusd`: unsigned bytes times signed bytes."""

    depth = 4

    def add_products(self, sums: Expr, word: Expr, weights: Expr) -> Expr:
        unsigned = tirx.reinterpret("uint8x64", word)
        return intrinsic("x86.avx512.vpdpbusd.512", "int32x16", sums, unsigned, weights)


def byte_input_type(machine: Cpu) -> str | None:
    """The type in which a machine's dot instruction takes activations, if it multiplies bytes."""
    return {"vpdpbusd": "uint8"}.get(machine.integer_dot)


def dot_for(problem: Product, machine: Cpu) -> Dot:
    if problem.w is None and machine.architecture == "x86_64" and problem.x.dtype != "float32":
        return (PairDot if problem.x.dtype == "int16" else QuadDot)(problem, machine)
    return Dot(problem, machine)
