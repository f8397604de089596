"""How tensor cores want their operands: in which lane each element lies, and where in shared memory.

A lane is (g, t), with g = lane / 4 and t = lane % 4. Of a unit's eight words it holds t and t + 4, in rows or columns
g and g + 8. Its sums are those of rows g and g + 8, and of columns 2t and 2t + 1 among each eight.
"""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from opkiln.schedules.addressing import unravel
from opkiln.schedules.cuda.grid import Element
from opkiln.schedules.cuda.matrix_tiles import FRAGMENT, UNIT_BYTES
from opkiln.schedules.cuda.statements import Statements, address
from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import Expr, Product

_LINE_BYTES = 128  # one word of each bank


@dataclass(frozen=True)
class Operands:
    """One form of the matrix instruction. `name` ends the names of its functions in cuda_matrix.h."""

    name: str
    dtype: DType

    @property
    def in_word(self) -> int:
        return 4 // self.dtype.bytes

    @property
    def in_unit(self) -> int:
        return UNIT_BYTES // self.dtype.bytes

    def word(self, floats: list[Expr]) -> Expr:
        """From as many float32 as it holds, each rounded to the nearest."""
        return tirx.call_pure_extern("uint32", f"word_of_{self.name}", *floats)

    def load(self, code: Statements, words: Element, bits: Element, lane: Expr, element: Element) -> None:
        """A fragment's four words, from shared memory that is read by (row, depth). Floats pass through `bits`.

        One instruction takes 32 bytes of 16 rows, and each lane names half of a row.
        """
        right, row = unravel(lane, (2, FRAGMENT))
        if not self.dtype.is_float:
            return code.call("load_matrices", address(words(0)), address(element(row, 16 * right)))
        for load in range(self.in_word):
            code.call("load_matrices", address(bits(4 * load)), address(element(row, 8 * load + 4 * right)))
        for word in range(4):
            parts = (bits(word // 2 * 2 * self.in_word + word % 2 + 2 * i) for i in range(self.in_word))
            code.set(words(word), self.word([tirx.call_pure_extern("float32", "__uint_as_float", x) for x in parts]))

    def packed(self, matrices: np.ndarray) -> np.ndarray:
        """[group, depth, column] as [group, fragment, unit, lane, four words], so that a lane reads 128 bits."""
        groups, depth, columns = matrices.shape
        padded = np.pad(self._rounded(matrices), ((0, 0), (0, -depth % self.in_unit), (0, -columns % FRAGMENT)))
        units, across = padded.shape[1] // self.in_unit, (-1, 2, 8)
        if self.dtype.is_float:  # x is read as float32, so the halves of its words are four elements apart
            parts = padded.reshape(groups, units, 2, self.in_word, 4, *across).swapaxes(3, 4)
        else:
            parts = padded.reshape(groups, units, 2, 4, self.in_word, *across)
        return np.ascontiguousarray(parts.transpose(0, 5, 1, 7, 3, 6, 2, 4)).view(np.uint32)

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        if self.dtype != DType.float32:
            return values.astype(self.dtype.numpy)
        rounded = ((values.view(np.uint32) + np.uint32(1 << 12)) >> 13 << 13).view(np.float32)
        return np.where(np.isnan(values), np.float32(np.nan), rounded)


BYTES = Operands("s8", DType.int8)
NARROW_FLOATS = {
    each.name: each
    for each in (Operands("tf32", DType.float32), Operands("f16", DType.float16), Operands("bf16", DType.bfloat16))
}


def operands_of(problem: Product) -> Operands | None:
    if problem.x.dtype == problem.w_dtype == DType.int8:
        return BYTES if problem.w is None else None
    return NARROW_FLOATS.get(problem.precision)


def swizzled(row: Expr, column: Expr, length: int, element_bytes: int, piece_bytes: int) -> Expr:
    """Where an element lies among rows of `length`, a power of two. A row's pieces trade places, so that the same
    piece of neighbouring rows is in other banks."""
    row_bytes = length * element_bytes
    pieces, rows_in_line = min(row_bytes, _LINE_BYTES) // piece_bytes, max(_LINE_BYTES // row_bytes, 1)
    turn = tirx.truncdiv(row, rows_in_line) & (pieces - 1)
    return row * length + (column ^ turn * (piece_bytes // element_bytes))
