"""Values that LLVM cannot see through. Each is an empty piece of inline assembly, of which an engine sees nothing."""

import tvm
from tvm import tirx

from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.intrinsics import is_call, nodes_of, with_llvm
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr

_WORDS = "<4 x i32>"
_DEFINITIONS = {
    "in_turn": f"""define {_WORDS} @in_turn({_WORDS} %a) {{
  %r = call {_WORDS} asm sideeffect "", "=r,0"({_WORDS} %a) nounwind willreturn memory(inaccessiblemem: readwrite)
  ret {_WORDS} %r
}}""",
    "hidden": f"""define {_WORDS} @hidden({_WORDS} %a) {{
  %r = call {_WORDS} asm "", "=r,0"({_WORDS} %a) nounwind willreturn memory(none)
  ret {_WORDS} %r
}}""",
    "anchor": """define ptr @anchor(ptr %a) {
  %r = call ptr asm "", "=r,0"(ptr %a) nounwind willreturn memory(none)
  ret ptr %r
}""",
}


def _through(name: str, register: Expr) -> Expr:
    words = tirx.call_extern("int32x4", name, tirx.reinterpret("int32x4", register))
    return tirx.reinterpret(dtype_of(register), words)


def in_turn(register: Expr) -> Expr:
    """It is computed here. LLVM would move it down to its use, and an engine keeps the order that it is given."""
    return _through("in_turn", register)


def hidden(register: Expr) -> Expr:
    """The same register, of which LLVM knows nothing."""
    return _through("hidden", register)


def anchor(address: Expr) -> Expr:
    """A pointer that stays apart from the offsets which are added to it."""
    return tirx.call_extern(address.ty, "anchor", address)


def with_definitions(body: Stmt) -> Stmt:
    used = {call.args[0].value for call in nodes_of(body, tvm.ir.Call) if is_call(call, "call_extern")}
    source = "\n".join(text for name, text in _DEFINITIONS.items() if name in used)
    return with_llvm(source, body)
