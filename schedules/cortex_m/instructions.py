"""What the shared schedules use on a Cortex-M, besides its own products."""

import tvm_ffi
from tvm import tirx

from opkiln.schedules.cortex_m.product import DspProducts, HeliumProducts
from opkiln.schedules.cortex_m.restraints import restrained
from opkiln.schedules.cortex_m.window import SlidingWindow, SmallWindowTiles
from opkiln.schedules.cpu.dot import Dot
from opkiln.schedules.cpu.instructions import Instructions
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of, named
from opkiln.schedules.intrinsics import by_register, intrinsic, lanes_of, splat, with_element
from opkiln.schedules.kernel import Stmt
from opkiln.schedules.problems import Expr, Product
from opkiln.targets.machines import Cpu

_INTEGER_REGISTERS = 10  # beside a tile's addresses and its counter


class SingleIssueDot(Dot):
    """Loads and multiply-adds take turns, and nothing waits for a sum."""

    most_unrolled = 1  # flash is scarce
    spare_registers = 0

    def __init__(self, problem: Product, machine: Cpu) -> None:
        super().__init__(problem, machine)
        self._in_general_registers = machine.lanes == 1 and problem.x.dtype.is_integer

    def registers(self, rows: int, vectors: int) -> int:
        missing = self.machine.vector_registers - _INTEGER_REGISTERS if self._in_general_registers else 0
        # A vector is multiplied by a general register, and each row has an address.
        return rows * vectors + vectors + (self.machine.lanes == 1) + missing + max(rows - 5, 0) * 8

    def cycles(self, rows: int, vectors: int) -> float:
        return rows * vectors + rows + vectors + 3


class CortexM(Instructions):
    plain_dot = SingleIssueDot

    def rewrite_last(self, body: Stmt) -> Stmt:
        return restrained(tvm_ffi.structural_map(body, (tirx.Cast, _without_helper)))


class Dsp(CortexM):
    families = (DspProducts, SlidingWindow, SmallWindowTiles)
    byte_input_types = DspProducts.sums.x_types

    def rounded(self, value: Expr) -> Expr:
        """`vcvtr` rounds as the FPU's mode says, as the multiplication before it does."""

        def one(lane: Expr) -> Expr:
            return tirx.reinterpret("int32", intrinsic("arm.vcvtr", "float32", lane))

        return by_register(value, 1, one)


class Helium(CortexM):
    families = (HeliumProducts, SmallWindowTiles)
    byte_input_types = HeliumProducts.sums.x_types

    def rounded(self, value: Expr) -> Expr:
        signed = tirx.const(0, "int32")

        def four(lanes: Expr) -> Expr:
            return intrinsic("arm.mve.vcvtn", "int32x4", signed, lanes)

        if lanes_of(value) == 1:
            return intrinsic("fptosi.sat", "int32", intrinsic("roundeven", "float32", value))
        return by_register(value, 4, four)


def _without_helper(cast: Expr) -> Expr:
    """int64 to float32, as softmax needs it, for which LLVM would call the compiler's soft-float library."""
    if (DType.of(cast.value), DType.of(cast)) != (DType.int64, DType.float32):
        return cast
    lanes = lanes_of(cast)
    longs, words = with_element(cast, "uint64"), with_element(cast, "uint32")

    def converted(value: Expr, size: Expr, zeros: Expr) -> Expr:
        def rounded(top: Expr) -> Expr:
            # The low word only tells a tie from what lies past one.
            sticky = tirx.min(top.astype(words), splat(1, "uint32", lanes))
            nearest = ((top >> splat(32, "uint64", lanes)).astype(words) | sticky).astype(dtype_of(cast))
            scale = (splat(127 + 32, "uint32", lanes) - zeros.astype(words)) << splat(23, "uint32", lanes)
            sign = (tirx.reinterpret(longs, value) >> splat(63, "uint64", lanes)).astype(words)
            return nearest * tirx.reinterpret(dtype_of(cast), scale | sign << splat(31, "uint32", lanes))

        return named(size << zeros, rounded)

    def of(value: Expr) -> Expr:
        def normalized(size: Expr) -> Expr:
            zeros = intrinsic("ctlz", longs, size | splat(1, "uint64", lanes), tirx.const(False, "bool"))
            return named(zeros, lambda zeros: converted(value, size, zeros))

        size = intrinsic("abs", dtype_of(value), value, tirx.const(False, "bool"))
        return named(tirx.reinterpret(longs, size), normalized)

    return named(cast.value, of)
