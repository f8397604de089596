"""Rounding float64 to float16 without the helper that LLVM would call, which MSVC's and armv7's libraries lack."""

import tvm_ffi
from tvm import tirx

from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of, named
from opkiln.schedules.intrinsics import with_element
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr


def narrow_through_float32(body: Stmt) -> Stmt:
    return tvm_ffi.structural_map(body, (tirx.Cast, _narrowed))


def _narrowed(node: Expr) -> Expr:
    if (DType.of(node.value), DType.of(node)) != (DType.float64, DType.float16):
        return node
    return named(node.value, _rounded_to_odd).astype(dtype_of(node))


def _rounded_to_odd(double: Expr) -> Expr:
    """The float32 that rounds to the same float16."""
    floats, words = with_element(double, "float32"), with_element(double, "int32")
    nearest = double.astype(floats)
    back, bits = nearest.astype(dtype_of(double)), tirx.reinterpret(words, nearest)
    toward_zero = bits - (tirx.abs(back) > tirx.abs(double)).astype(words)
    return tirx.reinterpret(floats, toward_zero | tirx.Not(tirx.EQ(back, double)).astype(words))
