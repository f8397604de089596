"""The multiply-adds of x86."""

from typing import Any

from tvm import tirx

from opkiln.schedules.cpu.dot import Dot, StepOperands
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import in_order, intrinsic, lanes_of, store, vector_load
from opkiln.schedules.problems import Expr, Product
from opkiln.targets.machines import Cpu


def pair_products(a: Expr, b: Expr) -> Expr:
    """Of two registers of int16: the sum of each word's two products."""
    words = lanes_of(a) // 2
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[words]
    return intrinsic(f"x86.{name}", f"int32x{words}", a, b)


class FusedDot(Dot):
    spare_registers = 0


class UnfusedDot(Dot):
    most_unrolled = 1  # with more, LLVM multiplies ahead and spills the products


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


class PairDot(WordDot, UnfusedDot):
    """`pmaddwd`. The byte form would do twice as much, but saturates."""

    depth = 2
    x_type, w_types = DType.int16, (DType.int8, DType.int16)

    def __init__(self, problem: Product, machine: Cpu) -> None:
        super().__init__(problem, machine)
        self.weight_type = DType.int16

    def cycles(self, rows: int, vectors: int) -> float:
        return max(rows * vectors * 2 / 3, (rows + vectors) / 2) + (rows + vectors) / 8 + 0.25

    def add_products(self, sums: Expr, word: Expr, weights: Expr) -> Expr:
        pairs = f"int16x{2 * self.machine.lanes}"
        return in_order(sums + pair_products(tirx.reinterpret(pairs, word), weights.astype(pairs)))


class QuadDot(WordDot, FusedDot):
    """`vpdpbusd`: unsigned bytes times signed bytes."""

    depth = 4
    x_type, w_types = DType.uint8, (DType.int8,)

    def add_products(self, sums: Expr, word: Expr, weights: Expr) -> Expr:
        unsigned = tirx.reinterpret("uint8x64", word)
        return intrinsic("x86.avx512.vpdpbusd.512", "int32x16", sums, unsigned, weights)
