"""The multiply-adds of WebAssembly. An engine folds no load into them, so every operand takes a register."""

from tvm import tirx

from opkiln.schedules.cpu.dot import Dot
from opkiln.schedules.cpu.word_dot import ShortPairDot
from opkiln.schedules.intrinsics import intrinsic
from opkiln.schedules.problems import Expr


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


class PairDot(ShortPairDot, LoadedDot):
    """`i32x4.dot_i16x8_s`. The relaxed dot of bytes is exact on every engine only if one operand has seven bits."""

    def cycles(self, rows: int, vectors: int) -> float:
        return max(rows * vectors * 2 / 3, (rows + vectors) / 2) + (2 * rows + vectors) / 16 + 0.25

    def add_products(self, sums: Expr, word: Expr, weights: Expr) -> Expr:
        return sums + intrinsic("wasm.dot", "int32x4", tirx.reinterpret("int16x8", word), weights.astype("int16x8"))
