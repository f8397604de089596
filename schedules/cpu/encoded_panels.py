"""How narrow weights lie in a product's panels, and the expression that decodes one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from tvm import tirx

from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import EncodedArray, Encoding
from opkiln.schedules.keys import Keyed
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sizes import rounded_up

WORD_BYTES = 4
_ALIGNMENT = 64
_WHOLE = 2**23  # from here on, the low bits of a float count in ones


@dataclass(frozen=True)
class Panel:
    first: Expr  # of its columns, counted through all groups with their padding
    width: Expr
    whole: "Panel | None" = None  # the one in memory, if this is a strip of it
    each: int = 0  # the width of those in memory, if this is several of them


@dataclass(frozen=True)
class EncodedPanels(Keyed, key="EncodedPanels(encoding, groups, depth, columns, lanes, in_words, widens_halves)"):
    """Up to three parts: the weights, their scales and their zero points. Each is panels of [rows, columns].

    Levels of less than a byte lie in a word for each column. Its bytes hold four neighbours along the depth in their
    lowest bits, and the next four above those, so one mask gives the operand of a dot instruction.
    """

    encoding: Encoding
    groups: int
    depth: int
    columns: int
    lanes: int
    in_words: bool = False  # otherwise each row is one step of the depth
    widens_halves: bool = False  # an instruction turns float16 into float32

    @property
    def steps_in_row(self) -> int:
        return 8 * WORD_BYTES // self.encoding.bits if self.in_words else 1

    @property
    def padded_columns(self) -> int:
        return rounded_up(self.columns, self.lanes)

    @property
    def types(self) -> list[DType]:
        """In which each part is loaded."""
        encoding = self.encoding
        held = (DType.int32 if self.in_words else encoding.dtype, encoding.scales, encoding.zero_points)
        as_bits = {DType.bfloat16} if self.widens_halves else {DType.bfloat16, DType.float16}
        return [DType.int16 if dtype in as_bits else dtype for dtype in held if dtype]

    @property
    def rows(self) -> list[int]:
        """In a panel of each part."""
        return [self.depth // self.steps_in_row, *(self.depth // self.encoding.block for _ in self.types[1:])]

    @property
    def starts(self) -> list[int]:
        """Of each part, and then the end, in bytes."""
        parts = zip(self.rows, self.types, strict=True)
        sizes = (self.groups * self.padded_columns * rows * dtype.bytes for rows, dtype in parts)
        return [0, *accumulate(rounded_up(size, _ALIGNMENT) for size in sizes)]

    def pack(self, weights: EncodedArray, width: int) -> np.ndarray:
        """From [groups, depth, columns] to bytes, in panels of that width."""
        encoding, stored = self.encoding, weights.stored()
        parts = [self._words(stored) if self.in_words else stored]
        if encoding.scales:
            given = zip(weights.by_block(encoding.block), (encoding.scales, encoding.zero_points), strict=True)
            parts += [values.astype(dtype) for values, dtype in given if dtype]
        packed = np.zeros(self.starts[-1], np.uint8)
        for part, start, rows in zip(parts, self.starts, self.rows, strict=False):
            groups = np.ndarray((self.groups, self.padded_columns * rows), part.dtype, packed, start)
            for first in range(0, self.columns, width):
                columns = min(width, self.padded_columns - first)
                panel = groups[:, first * rows : (first + columns) * rows].reshape(self.groups, rows, columns)
                panel[..., : self.columns - first] = part[..., first : first + columns]
        return packed

    def _words(self, levels: np.ndarray) -> np.ndarray:
        bits = self.encoding.bits
        fours = (
            np.ascontiguousarray(levels.swapaxes(1, 2)).view("<u4").reshape(self.groups, self.columns, -1, 8 // bits)
        )
        words = fours[..., 0].copy()
        for field in range(1, 8 // bits):
            words |= fours[..., field] << (field * bits)
        return words.swapaxes(1, 2)

    def place(self, part: int, panel: Panel, row: Expr, column: Expr) -> Expr:
        """In elements of that part's type, from the start of all parts."""
        start = self.starts[part] // self.types[part].bytes
        if each := panel.each:
            panel, column = Panel(panel.first + column // each * each, each), column % each
        if whole := panel.whole:
            panel, column = whole, panel.first - whole.first + column
        return start + panel.first * self.rows[part] + row * panel.width + column

    def weight(self, parts: Sequence[Reader], panel: Panel, block: Expr, row: Expr, within: Expr, column: Expr) -> Expr:
        """The float32 at a step `within` a row of the weights, which belongs to that block."""
        encoding, stored = self.encoding, parts[0](self.place(0, panel, row, column))
        if not encoding.scales:
            return _widened(stored, encoding.dtype)
        level = stored.astype("int32")
        if self.in_words:
            shift = tirx.truncmod(within, WORD_BYTES) * 8 + tirx.truncdiv(within, WORD_BYTES) * encoding.bits
            level = level >> shift & 2**encoding.bits - 1
        zero = self.zero_point(parts, panel, block, column)
        if encoding.zero_points == DType.float32:
            return (level.astype("float32") - zero) * self.scale(parts, panel, block, column)
        # Setting the exponent converts the level in the instruction that masks it.
        centered = _above_whole(level) - (_above_whole(zero) if encoding.zero_points else float(_WHOLE + zero))
        return centered * self.scale(parts, panel, block, column)

    def scale(self, parts: Sequence[Reader], panel: Panel, block: Expr, column: Expr) -> Expr:
        assert self.encoding.scales
        return _widened(parts[1](self.place(1, panel, block, column)), self.encoding.scales)

    def zero_point(self, parts: Sequence[Reader], panel: Panel, block: Expr, column: Expr) -> Expr:
        """As it is stored."""
        return parts[2](self.place(2, panel, block, column)) if self.encoding.zero_points else self.encoding.middle

    def steps_together(self, run: int, wanted: int) -> int:
        """Steps for one pass of a loop along a run of the depth: whole rows, within one block."""
        return self.steps_in_row if self.in_words else math.gcd(self.encoding.block or run, wanted)


def _above_whole(level: Expr) -> Expr:
    return tirx.reinterpret("float32", level.astype("int32") | int(np.float32(_WHOLE).view(np.int32)))


def _widened(stored: Expr, dtype: DType) -> Expr:
    """A finite float, or its bits as an int16, as float32."""
    if DType.of(stored).is_float:
        return stored.astype("float32")
    bits = stored.astype("int32")
    if dtype == DType.bfloat16:
        return tirx.reinterpret("float32", bits << 16)

    def signed(normal: Expr) -> Expr:
        """A subnormal number has no leading one to imply, and only for those is the second choice the smaller."""
        subnormal = normal * 2.0 - 2.0**-14
        size = tirx.reinterpret("int32", tirx.Select(subnormal < normal, subnormal, normal))
        return tirx.reinterpret("float32", size | bits & -(2**31))

    return signed(tirx.reinterpret("float32", ((bits & 0x7FFF) << 13) + (127 - 15 << 23)))
