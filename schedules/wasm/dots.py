"""The multiply-adds of WebAssembly. An engine folds no load into them, so every operand takes a register."""

from typing import Any

from tvm import tirx

from opkiln.schedules.cpu.dot import Dot, StepOperands
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import intrinsic, store, vector_load
from opkiln.schedules.problems import Product
from opkiln.targets.machines import Cpu

_LANES = 4


class LoadedDot(Dot):
    """Up to version 12, V8 makes all of a pass's loads first, so a second step or a fifth row spills.

    Float products then take half as long again there, and would gain only 6% in later versions.
    """

    most_unrolled = 1

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + rows + vectors - 1


class FloatDot(LoadedDot):
    """`relaxed_madd`, or a multiplication and an addition. Both take the same tiles, and so share their weights."""

    def cycles(self, rows: int, vectors: int) -> float:
        """Each row's load also takes an addition, and each pass a check for interrupts."""
        return max(rows * vectors / 2, (rows + vectors) / 2, 4.5) + (2 * rows + vectors) / 16


class PairDot(LoadedDot):
    """`i32x4.dot_i16x8_s`. The relaxed dot of bytes is exact on every engine only if one operand has seven bits."""

    depth = 2
    x_type, w_types = DType.int16, (DType.int8, DType.int16)

    def __init__(self, problem: Product, machine: Cpu) -> None:
        super().__init__(problem, machine)
        self.weight_type = DType.int16

    def cycles(self, rows: int, vectors: int) -> float:
        return max(rows * vectors * 2 / 3, (rows + vectors) / 2) + (2 * rows + vectors) / 16 + 0.25

    def instructions(self, step: StepOperands) -> list[Any]:
        statements = []
        for row in range(step.rows):
            word = tirx.Broadcast(tirx.reinterpret("int32", vector_load(step.x(row, 0), self.depth)), _LANES)
            for column in range(0, step.columns, _LANES):
                sums = vector_load(step.sums(row, column), _LANES)
                weights = vector_load(step.w(column, 0), _LANES * self.depth).astype("int16x8")
                products = intrinsic("wasm.dot", "int32x4", tirx.reinterpret("int16x8", word), weights)
                statements.append(store(sums, sums + products))
        return statements
