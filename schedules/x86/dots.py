"""The multiply-adds of x86."""

from tvm import tirx

from opkiln.schedules.cpu import bfloat16
from opkiln.schedules.cpu.dot import Dot
from opkiln.schedules.cpu.spread_dot import SpreadDot
from opkiln.schedules.cpu.word_dot import WORD, ShortPairDot, WordDot
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.intrinsics import in_order, intrinsic, lanes_of
from opkiln.schedules.problems import Expr, Product
from opkiln.schedules.sizes import Size, ceil_div, is_open
from opkiln.targets.machines import Cpu

_LONGEST_SLIDING_RUN = 96  # bytes, which are unrolled. Layers with more channels have outputs enough for wide tiles.
_MOST_TAPS = 5  # whose weights all stay in registers


def pair_products(a: Expr, b: Expr) -> Expr:
    """Of two registers of int16: the sum of each word's two products."""
    words = lanes_of(a) // 2
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[words]
    return intrinsic(f"x86.{name}", f"int32x{words}", a, b)


def byte_pair_products(unsigned: Expr, signed: Expr) -> Expr:
    """Of two registers of bytes: the sum of each two neighbouring products, saturated to int16."""
    count = lanes_of(signed)
    name = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}[count]
    return intrinsic(f"x86.{name}", f"int16x{count // 2}", unsigned, signed)


def with_quad_products(sums: Expr, unsigned: Expr, signed: Expr) -> Expr:
    """`vpdpbusd`. LLVM gives it AVX-VNNI's encoding where that is all it has."""
    return intrinsic(f"x86.avx512.vpdpbusd.{32 * lanes_of(sums)}", dtype_of(sums), sums, unsigned, signed)


class FusedDot(Dot):
    spare_registers = 0


class UnfusedDot(Dot):
    most_unrolled = 1  # with more, LLVM multiplies ahead and spills the products


class PairDot(ShortPairDot, UnfusedDot):
    """`pmaddwd`. The byte form would do twice as much, but saturates."""

    def cycles(self, rows: int, vectors: int) -> float:
        return max(rows * vectors * 2 / 3, (rows + vectors) / 2) + (rows + vectors) / 8 + 0.25

    def add_products(self, sums: Expr, word: Expr, weights: Expr) -> Expr:
        pairs = f"int16x{2 * self.machine.lanes}"
        return in_order(sums + pair_products(tirx.reinterpret(pairs, word), weights.astype(pairs)))


class SpreadPairDot(SpreadDot):
    """`pmaddwd` on the words of `vpdpbusd`, which are widened as they are loaded."""

    depth = 4
    x_type, w_types = DType.int16, (DType.int8,)

    def cycles(self, rows: int, vectors: int) -> float:
        return max((2 * rows + 1) * vectors * 2 / 3, rows / 2 + vectors) + (rows + 2 * vectors) / 8 + 0.25

    def added(self, sums: Expr, x: Expr, weights: Expr) -> list[Expr]:
        pairs = f"int16x{2 * self.machine.lanes}"
        repeated = tirx.Broadcast(tirx.reinterpret("int64", x), self.machine.lanes // 2)
        return [in_order(sums + pair_products(tirx.reinterpret(pairs, repeated), weights.astype(pairs)))]


class QuadDot(WordDot, FusedDot):
    """`vpdpbusd`: unsigned bytes times signed bytes."""

    depth = 4
    x_type, w_types = DType.uint8, (DType.int8,)

    def add_products(self, sums: Expr, word: Expr, weights: Expr) -> Expr:
        return with_quad_products(sums, tirx.reinterpret(f"uint8x{WORD * self.machine.lanes}", word), weights)


class BfloatDot(WordDot, FusedDot):
    """`vdpbf16ps`, which takes subnormal numbers for zero."""

    depth = 2
    x_type = DType.uint16
    definitions = bfloat16.definition("x86.avx512bf16.dpbf16ps.512", 16)

    @classmethod
    def takes(cls, problem: Product) -> bool:
        return problem.holds_bfloat16

    def add_products(self, sums: Expr, word: Expr, weights: Expr) -> Expr:
        return bfloat16.add_products(sums, word, weights)


class SlidingQuadDot(QuadDot):
    """A step is one line of a window over few channels. Each word is broadcast once for all the pixels that read it.

    Ice Lake broadcasts one word a cycle and multiplies two, so a tile of one or two vectors is bound by its loads.
    """

    most_unrolled = 1

    def __init__(self, problem: Product, machine: Cpu) -> None:
        super().__init__(problem, machine)
        self.depth, self.pixel = problem.depth[-1], _pixel_stride(problem)
        self.taps = ceil_div(self.depth, self.pixel)

    @classmethod
    def takes(cls, problem: Product) -> bool:
        run, pixel = problem.depth[-1], _pixel_stride(problem)
        overlaps = not is_open(run, pixel) and 0 < pixel < run <= min(_LONGEST_SLIDING_RUN, _MOST_TAPS * pixel)
        return super().takes(problem) and overlaps and run % WORD == pixel % WORD == 0

    def registers(self, rows: int, vectors: int) -> int:
        return (rows + self.taps) * vectors + 2

    def cycles(self, rows: int, vectors: int) -> float:
        words = self.depth // WORD
        loads = words * (vectors + 1) + (rows - 1) * self.pixel // WORD
        return max(words * max(rows * vectors / 2, 5), loads) + loads / 16

    def words(self, rows: int) -> list[tuple[int, int]]:
        """Those at one address follow each other, and LLVM keeps one load of them."""
        return sorted(super().words(rows), key=lambda word: (word[1] % self.pixel, word[0] * self.pixel + word[1]))


def _pixel_stride(problem: Product) -> Size:
    return problem.x.strides[-1 - len(problem.depth)]
