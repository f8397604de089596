"""Kernels of several stages, whose tiles hand values on through small arrays on the stack."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import te, tirx

from opkiln.schedules.cpu.nests import Nest, Store, sequence
from opkiln.schedules.dtypes import DType
from opkiln.schedules.kernel import PrimFunc, Schedule, Stmt, Tensor
from opkiln.schedules.problems import Expr, Workload
from opkiln.schedules.sizes import ceil_div

_LINE_WORDS = 16


class ScratchNest(Nest):
    def __init__(self, workload: Workload, sizes: Sequence[Expr]) -> None:
        super().__init__(workload, sizes=sizes)
        self._buffers: dict[str, Any] = {}

    def scratch(self, name: str, size: int, dtype: str = "float32") -> Tensor:
        name = f"{name}_{len(self._buffers)}"
        self._buffers[name] = tirx.decl_buffer((size,), dtype, name, scope="local")
        self._variables.append(te.placeholder((size,), dtype, name))  # so every later tile takes it as an argument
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
        arrays = [statement for buffer in self._buffers.values() for statement in _on_whole_lines(buffer)]
        return super().function(sequence([*arrays, body]))


def _on_whole_lines(buffer: Any) -> list[Stmt]:
    """TVM aligns an array to 16 bytes at most, but LLVM aligns one of vectors to their size."""
    count = ceil_div(int(buffer.shape[0]) * DType(str(buffer.dtype)).bytes, 4 * _LINE_WORDS)
    lines = tirx.decl_buffer((count,), f"int32x{_LINE_WORDS}", f"{buffer.name}_lines", scope="local")
    return [tirx.AllocBuffer(lines), tirx.DeclBuffer(buffer, data=lines.data)]
