"""Single instructions as inline assembly, where LLVM cannot be led to choose them."""

import tvm
from tvm import tirx

from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import is_call, lanes_of, nodes_of
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr, dtype_of

_FLOATS = "<4 x float>"
_FUNCTIONS = {  # the operands' types, the instruction and its further constraints. The result replaces the first.
    **{f"keep_{n}x{bits}": ([f"<{n} x i{bits}>"], "", "") for n, bits in ((8, 8), (4, 16), (8, 16))},
    "vmla": ([_FLOATS] * 3, "vmla.f32 ${0:q}, ${2:q}, ${3:q}", ",w,w"),
    "vmla_lane": ([_FLOATS, _FLOATS, "<2 x float>", "i32"], "vmla.f32 ${0:q}, ${2:q}, ${3:P}[${4:c}]", ",w,t,i"),
}


def kept(value: Expr) -> Expr:
    """The same register, which LLVM can no longer merge with what made it."""
    return tirx.call_pure_extern(dtype_of(value), f"keep_{lanes_of(value)}x{DType.of(value).bits}", value)


def _definition(name: str, types: list[str], instruction: str, constraints: str) -> str:
    operands = ", ".join(f"{kind} %a{i}" for i, kind in enumerate(types))
    call = f'call {types[0]} asm "{instruction}", "=w,0{constraints}"({operands}) nounwind memory(none)'
    return f"define {types[0]} @{name}({operands}) {{\n  %r = {call}\n  ret {types[0]} %r\n}}\n"


def with_assembly(body: Stmt) -> Stmt:
    """Define the functions that the code calls."""
    used = {call.args[0].value for call in nodes_of(body, tvm.ir.Call) if is_call(call, "call_pure_extern")}
    source = "".join(_definition(name, *parts) for name, parts in _FUNCTIONS.items() if name in used)
    return tirx.AttrStmt(0, "pragma_import_llvm", source, body) if source else body
