"""Single instructions as inline assembly, where LLVM cannot be led to choose them."""

from collections.abc import Sequence

import tvm
from tvm import tirx

from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.intrinsics import is_call, lanes_of, nodes_of, with_llvm
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr

_FLOATS = "<4 x float>"
_FUNCTIONS = {  # the operands' types, the instruction and its further constraints. The result replaces the first.
    **{f"keep_{n}x{bits}": ([f"<{n} x i{bits}>"], "", "") for n, bits in ((8, 8), (4, 16), (8, 16))},
    "vmla": ([_FLOATS] * 3, "vmla.f32 ${0:q}, ${2:q}, ${3:q}", ",w,w"),
    "vmla_lane": ([_FLOATS, _FLOATS, "<2 x float>", "i32"], "vmla.f32 ${0:q}, ${2:q}, ${3:P}[${4:c}]", ",w,t,i"),
}


def kept(value: Expr) -> Expr:
    """The same register, which LLVM can no longer merge with what made it."""
    return tirx.call_pure_extern(dtype_of(value), f"keep_{lanes_of(value)}x{DType.of(value).bits}", value)


def _function(name: str, result: str, types: Sequence[str], assembly: str, attributes: str) -> str:
    operands = ", ".join(f"{kind} %a{i}" for i, kind in enumerate(types))
    call = f"call {result} asm {assembly}({operands}) nounwind {attributes}"
    return f"define {result} @{name}({operands}) {{\n  %r = {call}\n  ret {result} %r\n}}\n"


def _definition(name: str, types: list[str], instruction: str, constraints: str) -> str:
    return _function(name, types[0], types, f'"{instruction}", "=w,0{constraints}"', "memory(none)")


def with_assembly(body: Stmt) -> Stmt:
    """Define the functions that the code calls."""
    used = {call.args[0].value for call in nodes_of(body, tvm.ir.Call) if is_call(call, "call_pure_extern")}
    source = "".join(_definition(name, *parts) for name, parts in _FUNCTIONS.items() if name in used)
    return with_llvm(source, body)


def _type_of(dtype: str) -> str:
    element, _, lanes = dtype.partition("x")
    scalar = "float" if element == "float32" else f"i{DType(element).bits}"
    return f"<{lanes} x {scalar}>" if lanes else scalar


class Assembler:
    """Instructions that stay in the order in which they are written, and keep loads from moving past them."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str, str, tuple[str, ...]], str] = {}

    def call(self, instruction: str, dtype: str, register: int, operands: Sequence[tuple[Expr, int]]) -> Expr:
        """The result and each operand are in the vector register of that number."""
        constraints = ",".join(
            [f"={{v{register}}}", *(f"{{{'v' if lanes_of(x) > 1 else 's'}{n}}}" for x, n in operands)]
        )
        values = [value for value, _ in operands]
        key = dtype, instruction, constraints, tuple(map(dtype_of, values))
        return tirx.call_extern(dtype, self._names.setdefault(key, f"ordered{len(self._names)}"), *values)

    def with_definitions(self, body: Stmt) -> Stmt:
        source = "".join(
            _function(name, _type_of(dtype), [*map(_type_of, types)], f'sideeffect "{text}", "{constraints}"', "")
            for (dtype, text, constraints, types), name in self._names.items()
        )
        return with_llvm(source, body)
