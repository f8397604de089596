"""What x86 does by instructions of its own."""

from functools import reduce
from operator import xor

import tvm_ffi
from tvm import tirx

from opkiln.schedules.cpu.instructions import Instructions
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import named
from opkiln.schedules.intrinsics import by_register, intrinsic, lanes_of, saturated, shuffle, splat
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr
from opkiln.schedules.x86.amx import MatrixTiles
from opkiln.schedules.x86.block_dots import PairBlockDot, QuadBlockDot
from opkiln.schedules.x86.byte_pairs import use_pair_sums
from opkiln.schedules.x86.crossed import CrossedTiles
from opkiln.schedules.x86.dots import BfloatDot, FusedDot, PairDot, QuadDot, SlidingQuadDot, SpreadPairDot, UnfusedDot
from opkiln.targets.machines import Cpu

_MOST_SUMS_FINISHED_IN_SHADOW = 18  # a longer epilogue no longer overlaps the next tile's products
_CONVERSIONS = {4: "x86.sse2.cvtps2dq", 8: "x86.avx.cvt.ps2dq.256", 16: "x86.avx512.mask.cvtps2dq.512"}
_SHUFFLES = {16: "x86.ssse3.pshuf.b.128", 32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}
_PACKS = {("int32", "int16"): "packssdw", ("int16", "int8"): "packsswb", ("int16", "uint8"): "packuswb"}


class X86(Instructions):
    def __init__(self, machine: Cpu) -> None:
        super().__init__(machine)
        self.has_fma = "fma" in machine.features
        self.plain_dot = FusedDot if self.has_fma else UnfusedDot
        byte_dots = (SlidingQuadDot, QuadDot) if machine.vector_registers > 16 else (QuadDot,)
        bfloat_dots = (BfloatDot,) if "bf16" in machine.narrow_floats else ()
        self.packed_dots = (*(byte_dots if machine.byte_dot else ()), *bfloat_dots, PairDot, SpreadPairDot)
        self.families = (MatrixTiles,) if machine.has_tiles else (CrossedTiles,)
        self.sums_integers_as_floats = self.has_fma  # there is no widening multiply-add across lanes
        self.has_byte_pairs = "avx2" in machine.features
        self.block_dot = QuadBlockDot if machine.byte_dot else PairBlockDot if self.has_byte_pairs else None
        self.widens_halves = "f16c" in machine.features

    def epilogue_cycles(self, sums: int) -> int:
        return sums * (3 if sums > _MOST_SUMS_FINISHED_IN_SHADOW else 2)

    def rounded(self, value: Expr) -> Expr:
        if (lanes := lanes_of(value)) == 1:
            return super().rounded(value)
        width = 4 if lanes <= 4 else min(self.machine.lanes, 8 if lanes <= 8 else 16)
        unmasked = (splat(0, "int32", 16), tirx.const(-1, "int16"), tirx.const(4, "int32"))  # in the current mode
        others = unmasked if width == 16 else ()
        return by_register(value, width, lambda part: intrinsic(_CONVERSIONS[width], f"int32x{width}", part, *others))

    def looked_up(self, rows: list[Expr], index: Expr) -> Expr | None:
        if "avx2" not in self.machine.features:
            return None
        width = min(self.machine.vector_bytes, 1 << (lanes_of(index).bit_length() - 1))
        wide = [shuffle([tirx.reinterpret("int8x16", row)], [i % 16 for i in range(width)]) for row in rows]
        return by_register(
            index, width, lambda part: named(tirx.reinterpret(f"int8x{width}", part), lambda x: _by_pshufb(wide, x))
        )

    def rewrite_last(self, body: Stmt) -> Stmt:
        """Pairs come first, since their sums are written as saturating casts too."""
        if self.has_byte_pairs:
            body = tvm_ffi.structural_map(body, (tirx.Cast, lambda cast: use_pair_sums(cast, self.machine)))
        return tvm_ffi.structural_map(body, (tirx.Cast, _by_packs)) if self.machine.vector_bytes == 64 else body


def _by_pshufb(rows: list[Expr], index: Expr) -> Expr:
    """`pshufb` gives 0 where an index has its top bit set, and looks at its low four bits otherwise.

    Taking 16 from the index at each row keeps it positive for rows up to its own, so the XOR of the differences
    between those rows is its entry. The two halves of the table are told apart by the top bit.
    """
    lanes, parts, differences = lanes_of(index), [], list[Expr]()
    # Nine wrapping steps, then saturating ones that stay negative: row r serves indices 16r to 16r + 127.
    for r, row in enumerate(rows):
        difference = row if r == 0 else row ^ rows[r - 1]
        differences.append(difference ^ differences[r - 8] if r >= 8 else difference)
        moved = index - splat((16 * min(r, 8) + 128) % 256 - 128, "int8", lanes)
        if r > 8:
            moved = intrinsic("ssub.sat", f"int8x{lanes}", moved, splat(16 * (r - 8), "int8", lanes))
        parts.append(intrinsic(_SHUFFLES[lanes], f"int8x{lanes}", differences[r], moved))
    return reduce(xor, parts)


def _by_packs(narrowing: Expr) -> Expr:
    """A saturating cast of whole pairs of AVX-512's registers as one pack and one permute, and not five shuffles."""
    wide_type, narrow_type = DType.of(narrowing.value), DType.of(narrowing)
    name, lanes, each = _PACKS.get((wide_type, narrow_type)), lanes_of(narrowing), 64 // wide_type.bytes
    if name is None or lanes % (2 * each) or (value := saturated(narrowing)) is None:
        return narrowing
    # A pack takes turns between its operands, 16 bytes of each at a time.
    run = each // 4
    order = sorted(range(lanes), key=lambda lane: (lane // (2 * each), lane % each // run, lane))

    def packed(wide: Expr) -> Expr:
        registers = [shuffle([wide], range(start, start + each)) for start in range(0, lanes, each)]
        pairs = zip(registers[::2], registers[1::2], strict=True)
        results = [intrinsic(f"x86.avx512.{name}.512", f"{narrow_type}x{2 * each}", *pair) for pair in pairs]
        return shuffle(results, [*map(order.index, range(lanes))])

    return named(value, packed)
