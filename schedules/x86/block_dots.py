"""x86's products of unsigned levels with signed bytes."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from tvm import tirx

from opkiln.schedules.cpu.block_dot import BlockDot
from opkiln.schedules.intrinsics import in_order, lanes_of, splat
from opkiln.schedules.problems import Expr
from opkiln.schedules.x86.dots import byte_pair_products, pair_products, with_quad_products


def _as_bytes(levels: Expr, word: Expr) -> tuple[Expr, Expr]:
    count = 4 * lanes_of(word)
    return tirx.reinterpret(f"uint8x{count}", levels), tirx.reinterpret(f"int8x{count}", word)


class QuadBlockDot(BlockDot):
    """`vpdpbusd`."""

    most_bits = 8

    def add_products(self, sums: Expr, levels: Sequence[Expr], words: Sequence[Expr]) -> Expr:
        return with_quad_products(sums, *_as_bytes(*levels, *words))


class PairBlockDot(BlockDot):
    """`pmaddubsw`, whose sums of a few products of 4 bits by 8 are far from saturating."""

    instructions_for_four = 2

    def turns(self) -> list[Sequence[int]]:
        return [range(first, first + 4) for first in range(0, self.depth // 4, 4)]

    def registers(self, rows: int, vectors: int) -> int:
        return 2 * rows * vectors + 6  # the levels of one turn, a mask and a product

    def add_products(self, sums: Expr, levels: Sequence[Expr], words: Sequence[Expr]) -> Expr:
        lanes = self.machine.lanes
        operands = (_as_bytes(*each) for each in zip(levels, words, strict=True))
        pairs = reduce(add, (byte_pair_products(*each) for each in operands))
        return in_order(sums + pair_products(pairs, splat(1, "int16", 2 * lanes)))
