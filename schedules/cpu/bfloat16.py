"""Intrinsics that take bfloat16, a type that TVM cannot hand to LLVM. A function in LLVM's language takes its bits."""

from tvm import tirx

from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.intrinsics import lanes_of
from opkiln.schedules.problems import Expr

_FUNCTION = "add_bfloat16_products"


def add_products(sums: Expr, a: Expr, b: Expr) -> Expr:
    """Of three registers. It calls the intrinsic that the kernel's `definition` names."""
    bits = (tirx.reinterpret(f"uint16x{2 * lanes_of(sums)}", each) for each in (a, b))
    return tirx.call_pure_extern(dtype_of(sums), _FUNCTION, sums, *bits)


def definition(intrinsic: str, lanes: int) -> str:
    sums, bits, narrow = f"<{lanes} x float>", f"<{2 * lanes} x i16>", f"<{2 * lanes} x bfloat>"
    return f"""
        declare {sums} @llvm.{intrinsic}({sums}, {narrow}, {narrow})
        define {sums} @{_FUNCTION}({sums} %sums, {bits} %a, {bits} %b) {{
          %x = bitcast {bits} %a to {narrow}
          %w = bitcast {bits} %b to {narrow}
          %r = call {sums} @llvm.{intrinsic}({sums} %sums, {narrow} %x, {narrow} %w)
          ret {sums} %r
        }}
    """
