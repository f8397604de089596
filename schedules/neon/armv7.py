"""NEON on armv7, which has 16 registers, no fused multiply-add and no conversion that rounds."""

import tvm
import tvm_ffi
from tvm import tirx

from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.intrinsics import (
    ROUNDING_SHIFT,
    by_register,
    intrinsic,
    lanes_of,
    rounded_float,
    splat,
)
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.neon.assembly import kept
from opkiln.schedules.neon.dots import FloatDot, WideningDot
from opkiln.schedules.neon.instructions import Neon
from opkiln.schedules.problems import Expr
from opkiln.schedules.sizes import ceil_div


class VmlaDot(FloatDot):
    """It takes lanes only from the first eight registers, which each split in two."""

    run_lengths = (2, 1)
    unrolls = False

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + ceil_div(rows, 2) + vectors

    def add_products(self, sums: Expr, weights: Expr, x: Expr, term: int) -> Expr:
        return tirx.call_pure_extern("float32x4", "vmla_lane", sums, weights, x, tirx.const(term, "int32"))


class VmlalDot(WideningDot):
    """It takes lanes only from the first four registers."""

    multiply = "arm.neon.vmulls"
    most_terms = 4
    unrolls = False

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + rows + vectors + 1


class Armv7(Neon):
    packed_dots = (VmlaDot, VmlalDot)
    most_window_sums = 8  # LLVM loads further ahead for these in-order cores
    narrowings = ("arm.neon.vqmovns", "arm.neon.vqmovnsu")
    lookups, lookup_lanes = ("arm.neon.vtbl4", "arm.neon.vtbx4"), 8

    def rewrite_first(self, body: Stmt) -> Stmt:
        return self.visit(tvm_ffi.structural_map(body, (tirx.Add, _accumulation)))

    def cast(self, node: Expr) -> Expr:
        before, after = DType.of(node.value), DType.of(node)
        widens = before in (DType.int8, DType.uint8, DType.int16) and before.bits < after.bits
        if widens and isinstance(node.value, tvm.ir.TensorLoad) and lanes_of(node) * before.bytes % 8 == 0:
            # Merged with its widening, a load that may be unaligned is copied to the stack first.
            return by_register(self.visit(node.value), 8 // before.bytes, kept).astype(dtype_of(node))
        return super().cast(node)

    def narrowed(self, wide: Expr, dtype: DType) -> Expr:
        if (value := rounded_float(wide)) is not None:
            # Exact below 2^22, and beyond int16 on the same side for the rest. No product is fused into the addition.
            shift, integers = splat(ROUNDING_SHIFT, "float32", lanes_of(value)), dtype_of(wide)
            wide = intrinsic("ssub.sat", integers, *(tirx.reinterpret(integers, x) for x in (value + shift, shift)))
        return super().narrowed(wide, dtype)


def _accumulation(node: Expr) -> Expr:
    """TVM allows LLVM to fuse a multiply-add, and LLVM then never picks the unfused `vmla`."""
    if isinstance(node.a, tvm.ir.TensorLoad) and isinstance(node.b, tirx.Mul) and dtype_of(node) == "float32x4":
        return tirx.call_pure_extern("float32x4", "vmla", node.a, node.b.a, node.b.b)
    return node
