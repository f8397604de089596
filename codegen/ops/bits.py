"""Operators on the bits of numbers."""

import operator
from typing import Literal

import numpy as np

from opkiln.codegen.graph import Node, Tensor
from opkiln.codegen.ops.base import Elementwise, Type, require
from opkiln.codegen.ops.logic import Unquantized
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import Expr


class OnIntegers(Unquantized):
    def infer(self, a: Tensor, b: Tensor) -> Type:
        require(a.dtype.is_integer, f"{self.label} takes integers, not {a.dtype}")
        return super().infer(a, b)


class Bitwise(OnIntegers, key="Bitwise(operation)"):
    operation: Literal["and_", "or_", "xor"]

    def reference(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return getattr(operator, self.operation)(a, b)

    def expression(self, a: Expr, b: Expr) -> Expr:
        return getattr(operator, self.operation)(a, b)


class Shift(OnIntegers, key="Shift(left)"):
    """(x, distance). A distance that is negative, or the type's width or more, shifts every bit out."""

    left: bool

    def reference(self, node: Node, x: np.ndarray, distance: np.ndarray) -> np.ndarray:
        return x << distance if self.left else x >> distance

    def expression(self, x: Expr, distance: Expr) -> Expr:
        dtype = DType.of(x)
        unsigned = f"uint{dtype.bits}"
        last, distance = tirx.const(dtype.bits - 1, unsigned), distance.astype(unsigned)
        held = tirx.min(distance, last)
        if dtype.kind == "signed" and not self.left:
            return x >> held.astype(dtype)
        moved = x.astype(unsigned) << held if self.left else x >> held
        return tirx.Select(distance <= last, moved, tirx.const(0, unsigned)).astype(dtype)


class BitCast(Elementwise, key="BitCast(dtype)"):
    """The same bits as a number of another type."""

    dtype: str
    is_exact = jumps = True

    def infer(self, x: Tensor) -> Type:
        fits = x.dtype.bits == DType(self.dtype).bits and DType.bool_ not in (x.dtype, self.dtype)
        require(fits, f"the bits of {x.dtype} are no {self.dtype}")
        return super().infer(x)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return x.view(self.dtype)

    def expression(self, x: Expr) -> Expr:
        return tirx.reinterpret(DType(self.dtype).stored, x)
