"""Rewrites of lowered TIR that give its arithmetic numpy's meaning, where TVM's is that of C or of real numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from opkiln.schedules.intrinsics import element_type, intrinsic, lanes_of, splat
from opkiln.schedules.problems import Expr, dtype_of
from opkiln.targets.machines import Cpu

_UNDEFINED_ON_OVERFLOW = ("int32", "int64", "uint32", "uint64")


def _like(value: Expr, element: str) -> str:
    return dtype_of(value).replace(element_type(value), element)


def _bits_of(value: Expr) -> int:
    return 8 * np.dtype(element_type(value)).itemsize


def keep_nan(body: Any, machine: Cpu) -> Any:
    """A float maximum or minimum is NaN if either operand is. Clamps are choices, and stay one instruction."""

    def extreme(node: Expr) -> Expr:
        if not element_type(node).startswith("float"):
            return node
        if element_type(node) == "float32" and machine.architecture != "x86_64" and not machine.portable:
            return intrinsic("maximum" if isinstance(node, tirx.Max) else "minimum", dtype_of(node), node.a, node.b)
        # `maxps` keeps a NaN of its second operand. For the first, all ones are a NaN, and an OR is half a blend.
        words, known, new = f"int{_bits_of(node)}", node.a, node.b
        mask = tirx.Select(tirx.EQ(new, new), *(splat(bits, words, lanes_of(node)) for bits in (0, -1)))
        return tirx.reinterpret(dtype_of(node), tirx.reinterpret(_like(node, words), type(node)(new, known)) | mask)

    return tvm_ffi.structural_map(body, ((tirx.Max, tirx.Min), extreme))


def in_wider_integers(node: Expr) -> Expr:
    """TVM tells LLVM that not even unsigned integers overflow. LLVM narrows this again, without that promise."""
    signed, wide = (_like(node, f"int{_bits_of(node) * factor}") for factor in (1, 2))
    return tirx.Cast(dtype_of(node), type(node)(*(tirx.Cast(wide, x.astype(signed)) for x in (node.a, node.b))))


def wrap_overflows(body: Any, wrapping: Callable[[Expr], Expr]) -> Any:
    """Rewrite the sums and products of 32 or 64 bits in what is stored. Addresses never overflow, and are left."""

    def arithmetic(node: Expr, mutator: Any) -> Expr:
        node = mutator.default_mutate(node)
        return wrapping(node) if element_type(node) in _UNDEFINED_ON_OVERFLOW else node

    def store(node: Any, _: Any) -> Any:
        rules = [(tvm.ir.TensorLoad, lambda load, _: load), ((tirx.Add, tirx.Sub, tirx.Mul), arithmetic)]
        return tirx.BufferStore(node.buffer, tvm_ffi.structural_mutate(node.value, rules), node.indices)

    return tvm_ffi.structural_mutate(body, (tirx.BufferStore, store))
