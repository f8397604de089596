"""Small pieces of scalar expressions, which operators and kernels share. Importing them loads no TVM."""

from collections.abc import Callable

from opkiln.schedules.deferred import tirx
from opkiln.schedules.problems import Expr


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def named(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """Compute a value once for several uses. TVM's passes walk an expression again wherever it appears."""
    variable = tirx.Var("v", dtype_of(value))
    return tirx.Let(variable, value, body(variable))


class Names:
    """The steps of one expression. Written out at each use, they would double with each step."""

    def __init__(self) -> None:
        self._bindings: list[tuple[Expr, Expr]] = []

    def add(self, value: Expr) -> Expr:
        self._bindings.append((tirx.Var(f"v{len(self._bindings)}", dtype_of(value)), value))
        return self._bindings[-1][0]

    def around(self, result: Expr) -> Expr:
        for variable, value in reversed(self._bindings):
            result = tirx.Let(variable, value, result)
        return result


def real(value: float) -> Expr:
    return tirx.const(value, "float32")


def size_bits(x: Expr) -> Expr:
    """The bits of a float32's absolute value. As int32 they are in the same order, with NaN on top."""
    return tirx.reinterpret("int32", x) & 0x7FFFFFFF
