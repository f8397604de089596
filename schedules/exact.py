"""Rewrites of lowered TIR that make integers wrap as numpy's do, where TVM leaves an overflow undefined."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.intrinsics import with_element
from opkiln.schedules.problems import Expr


def in_wider_integers(node: Expr) -> Expr:
    """TVM tells LLVM that not even unsigned integers overflow. LLVM narrows this again, without that promise."""
    signed, wide = (with_element(node, f"int{DType.of(node).bits * factor}") for factor in (1, 2))
    return tirx.Cast(dtype_of(node), type(node)(*(tirx.Cast(wide, x.astype(signed)) for x in (node.a, node.b))))


def wrap_overflows(body: Any, wrapping: Callable[[Expr], Expr]) -> Any:
    """Rewrite the sums and products of 32 or 64 bits in what is stored. Addresses never overflow, and are left."""

    def arithmetic(node: Expr, mutator: Any) -> Expr:
        node = mutator.default_mutate(node)
        return wrapping(node) if DType.of(node).is_integer and DType.of(node).bits >= 32 else node

    def store(node: Any, _: Any) -> Any:
        rules = [(tvm.ir.TensorLoad, lambda load, _: load), ((tirx.Add, tirx.Sub, tirx.Mul), arithmetic)]
        return tirx.BufferStore(node.buffer, tvm_ffi.structural_mutate(node.value, rules), node.indices)

    return tvm_ffi.structural_mutate(body, (tirx.BufferStore, store))
