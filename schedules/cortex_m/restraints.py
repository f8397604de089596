"""Two calls that cost no instruction, and keep LLVM from spending flash and registers that a Cortex-M lacks."""

import tvm_ffi
from tvm import tirx

from opkiln.schedules.intrinsics import with_body, with_llvm
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr

_DEFINITIONS = """
declare void @llvm.sideeffect()
define i32 @stay_rolled() {
  call void @llvm.sideeffect() noduplicate
  ret i32 0
}
define i32 @pinned(i32 %value) {
  %same = call i32 asm sideeffect "", "=r,0,~{memory}"(i32 %value) nounwind willreturn
  ret i32 %same
}
"""


def pinned(value: Expr) -> Expr:
    """The same int32, which is computed by here. No later load starts earlier, to wait in a register."""
    return tirx.call_extern("int32", "pinned", value)


def restrained(body: Stmt) -> Stmt:
    """For these cores LLVM would unroll nearly every loop again, which takes several times the flash."""

    def kept_rolled(loop: Stmt) -> Stmt:
        if loop.kind != tirx.ForKind.SERIAL:
            return loop
        marked = tirx.SeqStmt([loop.body, tirx.Evaluate(tirx.call_extern("int32", "stay_rolled"))])
        return with_body(loop, marked)

    return with_llvm(_DEFINITIONS, tvm_ffi.structural_map(body, (tirx.For, kept_rolled)))
