"""Kernels of several stages, whose tiles hand values on through small arrays on the stack."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import te, tirx

from opkiln.schedules.cpu.nests import Nest, Store
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import sequence
from opkiln.schedules.kernel import PrimFunc, Schedule, Stmt, Tensor
from opkiln.schedules.problems import Expr, Workload
from opkiln.schedules.sizes import ceil_div

_LINE_WORDS = 16


class ScratchNest(Nest):
    def __init__(self, workload: Workload, sizes: Sequence[Expr], types: Sequence[DType] = ()) -> None:
        super().__init__(workload, types, sizes)
        self._buffers: dict[str, Any] = {}
        self._declarations: list[Stmt] = []

    def scratch(self, name: str, size: int, dtype: str = "float32") -> Tensor:
        buffer = tirx.decl_buffer((size,), dtype, f"{name}_{len(self._buffers)}", scope="local")
        return self._declared(buffer, _on_whole_lines(buffer))

    def seen_as(self, operand: Tensor, dtype: str) -> Tensor:
        """An operand's memory as an array of another type."""
        declaration, buffer = self.view(operand, dtype, f"view_{len(self._buffers)}")
        return self._declared(buffer, [declaration])

    def _declared(self, buffer: Any, statements: Sequence[Stmt]) -> Tensor:
        self._buffers[buffer.name] = buffer
        self._declarations += statements
        # So that every later tile takes it as an argument.
        self._variables.append(te.placeholder(tuple(buffer.shape), buffer.dtype, buffer.name))
        return self._variables[-1]

    def buffer_of(self, array: Tensor) -> Any:
        """For use outside a tile."""
        return self._buffers[array.op.name]

    def keep(
        self, array: Tensor, shape: Sequence[int], value: Callable[..., Expr], address: Callable[..., Expr]
    ) -> Store:
        """A block of values for an array. A tile's stores happen in their order."""
        values = te.compute(shape, lambda *index: value(*index), f"to_{array.op.name}")
        return Store(values, address, self.buffer_of(array))

    def tile(self, stores: Sequence[Store], schedule: Callable[[Schedule], None] | None = None) -> Stmt:
        def from_array(load: Expr) -> Expr:
            buffer = self._buffers.get(load.source.name)
            return load if buffer is None else tirx.BufferLoad(buffer, list(load.indices))

        return tvm_ffi.structural_map(super().tile(stores, schedule), (tvm.ir.TensorLoad, from_array))

    def function(self, body: Stmt) -> PrimFunc:
        return super().function(sequence([*self._declarations, body]))


def _on_whole_lines(buffer: Any) -> list[Stmt]:
    """TVM aligns an array to 16 bytes at most, but LLVM aligns one of vectors to their size."""
    count = ceil_div(int(buffer.shape[0]) * DType(str(buffer.dtype)).bytes, 4 * _LINE_WORDS)
    lines = tirx.decl_buffer((count,), f"int32x{_LINE_WORDS}", f"{buffer.name}_lines", scope="local")
    return [tirx.AllocBuffer(lines), tirx.DeclBuffer(buffer, data=lines.data)]
