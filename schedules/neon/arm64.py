"""NEON on arm64, with its 32 registers and its dot instructions."""

from opkiln.schedules.intrinsics import by_register, intrinsic, lanes_of
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.neon.dots import (
    ByteBlockDot,
    ByteDot,
    FloatDot,
    MatrixDot,
    SpreadByteDot,
    SpreadWideningDot,
    WideningDot,
)
from opkiln.schedules.neon.in_order import order_inner_loops
from opkiln.schedules.neon.instructions import Neon
from opkiln.schedules.neon.narrow_floats import BfloatMatrixDot, HalfDot
from opkiln.schedules.problems import Expr
from opkiln.targets.machines import Cpu

_BYTE_DOTS = {None: (), "sdot": (ByteDot, SpreadByteDot), "smmla": (MatrixDot, ByteDot)}
_NARROW_DOTS = {"f16": HalfDot, "bf16": BfloatMatrixDot}


class Arm64(Neon):
    has_fma = True
    narrowings = ("aarch64.neon.sqxtn", "aarch64.neon.sqxtun")
    lookups, lookup_lanes = ("aarch64.neon.tbl4", "aarch64.neon.tbx4"), 16

    def __init__(self, machine: Cpu) -> None:
        super().__init__(machine)
        self.block_dot, self.widens_halves = ByteBlockDot if machine.byte_dot else None, True
        narrow_dots = (_NARROW_DOTS[precision] for precision in machine.narrow_floats)
        self.packed_dots = (FloatDot, WideningDot, SpreadWideningDot, *_BYTE_DOTS[machine.byte_dot], *narrow_dots)

    def rounded(self, value: Expr) -> Expr:
        if lanes_of(value) == 1:
            return super().rounded(value)
        return by_register(value, 4, lambda part: intrinsic("aarch64.neon.fcvtns", "int32x4", part))

    def rewrite_unrolled(self, body: Stmt) -> Stmt:
        return order_inner_loops(body, self.machine) if self.machine.may_issue_in_order else body
