"""Builds a CPU kernel from register tiles.

A tile is a tensor expression with a TVM schedule, over flat operands and the variables of the loops around it. Its
loops all have exact, constant extents, so no predicate ever makes one scalar. Remainders get a tile of their own
size, or a last tile that is moved back to overlap its neighbour.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, te, tirx
from tvm.tirx.buffer import buffer_data_pointer_type

from opkiln.schedules.addressing import offset
from opkiln.schedules.intrinsics import prefetch
from opkiln.schedules.kernel import PrimFunc, Schedule, Stmt, Tensor
from opkiln.schedules.names import tensor_function, with_opaque_names
from opkiln.schedules.problems import Access, Epilogue, Expr
from opkiln.schedules.sizes import ceil_div, dense_strides

PASS_MARK = "opkiln_pass"

_ANY_LENGTH = 2**31 - 1
_LINE_BYTES = 64
_REMOVE_BLOCKS = tvm.ir.transform.Sequential(
    [
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
    ]
)


def without_blocks(function: PrimFunc) -> PrimFunc:
    return _REMOVE_BLOCKS(tvm.IRModule({"main": function}))["main"]


def sequence(statements: Sequence[Stmt]) -> Stmt:
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(list(statements))


def first_that_holds(choices: Iterable[tuple[Expr, Callable[[], Stmt]]]) -> Stmt:
    """Conditions that are known already leave no test, and no code for the choices that they rule out."""
    condition, statement = next(choices := iter(choices))
    if isinstance(condition, bool):
        return statement() if condition else first_that_holds(choices)
    return tirx.IfThenElse(condition, statement(), first_that_holds(choices))


def widest_run(dtypes: Sequence[str], vector_bytes: int) -> int:
    """How many elements fill a register with the narrowest of these types."""
    return vector_bytes // min(np.dtype(dtype).itemsize for dtype in dtypes)


def runs(width: int, widest: int, narrowest: int) -> Iterator[tuple[int, int, int]]:
    """(start, count, length) of vectors that cover a width exactly: whole registers first, as they pack best."""
    start, length = 0, widest
    while length >= narrowest:
        if count := (width - start) // length:
            yield start, count, length
            start += count * length
        length //= 2
    if start < width:
        yield start, 1, width - start


@dataclass(frozen=True)
class Store:
    """A tile's results, and the element of the kernel's output at which each belongs."""

    values: Tensor
    address: Callable[..., Expr]
    into: Any = None  # a local buffer, in place of the output


class Nest:
    """One kernel while it is built. The last operand that is declared is its output."""

    def __init__(self, index_type: str = "int32", sizes: Sequence[Expr] = ()) -> None:
        """`sizes` are variables that become parameters, after the pointers."""
        self._operands: list[Tensor] = []
        self._pointers: list[Any] = []
        self._scalars = [*sizes, tirx.Var("begin", "int64"), tirx.Var("end", "int64")]
        self._variables = list(self._scalars)
        self.index_type = index_type
        self.begin, self.end = (bound.astype(index_type) for bound in self._scalars[-2:])

    def operand(self, dtype: str, name: str) -> Tensor:
        length = _ANY_LENGTH if self.index_type == "int32" else tirx.const(2**62, "int64")
        self._operands.append(te.placeholder((length,), dtype, name))
        self._pointers.append(tirx.Var(f"{name}_pointer", buffer_data_pointer_type(tirx.decl_buffer((1,), dtype))))
        return self._operands[-1]

    def _variable(self, name: str, dtype: str) -> Expr:
        self._variables.append(tirx.Var(name, dtype))
        return self._variables[-1]

    def index(self, value: Expr) -> Expr:
        return tirx.const(value, self.index_type) if isinstance(value, int) else value

    def let(self, name: str, value: Expr, body: Callable[[Expr], Stmt]) -> Stmt:
        """Name an index, which keeps TVM's simplifier from working on it again at every use."""
        if isinstance(value, int):
            return body(value)
        variable = self._variable(name, self.index_type)
        return tirx.SeqStmt([tirx.Bind(variable, value), body(variable)])

    def loop(self, name: str, count: Expr, body: Callable[[Expr], Stmt]) -> Stmt:
        if isinstance(count, int) and count == 1:
            return body(0)
        variable = self._variable(name, self.index_type)
        return tirx.For(variable, self.index(0), self.index(count), tirx.ForKind.SERIAL, body(variable))

    def span(self, name: str, begin: Expr, end: Expr, body: Callable[[Expr], Stmt]) -> Stmt:
        return self.loop(name, end - begin, lambda step: self.let(name, begin + step, body))

    def cover(self, name: str, begin: Expr, end: Expr, size: int, body: Callable[[Expr], Stmt]) -> Stmt:
        """Run `body` at the start of each tile of a range. The last moves back to end with the range."""
        exact = isinstance(end - begin, int) and (end - begin) % size == 0

        def tile(step: Expr) -> Stmt:
            start = begin + step * size
            return self.let(name, start if exact else tirx.min(self.index(start), end - size), body)

        return self.loop(name, ceil_div(end - begin, size), tile)

    def tile(self, stores: Sequence[Store], schedule: Callable[[Schedule], None] | None = None) -> Stmt:
        """Schedule a tile: `schedule` orders its inner stages, and the stores become unrolled vector code."""
        *inputs, output = self._operands
        function = tensor_function([*inputs, *(store.values for store in stores), *self._variables])
        sch = s_tir.Schedule(function, enable_check=False)
        for store in stores:
            unroll_vectors(sch, sch.get_loops(sch.get_sblock(store.values.op.name)))
        if schedule:
            schedule(sch)
        function = without_blocks(sch.mod["main"])
        buffers = list(function.params[: len(inputs) + len(stores)])
        flat = tirx.decl_buffer(output.shape, output.dtype, output.op.name)

        def to_output(node: Stmt) -> Stmt:
            for buffer, store in zip(buffers[len(inputs) :], stores, strict=True):
                if node.buffer.same_as(buffer):
                    target = flat if store.into is None else store.into
                    return tirx.BufferStore(target, node.value, [self.index(store.address(*node.indices))])
            return node

        declared = zip([*buffers[: len(inputs)], flat], self._pointers, strict=True)
        body = tvm_ffi.structural_map(function.body, (tirx.BufferStore, to_output))
        return tirx.SeqStmt([*(tirx.DeclBuffer(buffer, data=pointer) for buffer, pointer in declared), body])

    def view(self, operand: Tensor, dtype: str) -> tuple[Stmt, Any]:
        """An operand's memory as a buffer of any type, for use outside a tile, and the statement that declares it."""
        buffer = tirx.decl_buffer(operand.shape, dtype, operand.op.name)
        pointer = next(p for each, p in zip(self._operands, self._pointers, strict=True) if each is operand)
        return tirx.DeclBuffer(buffer, data=pointer), buffer

    def prefetching(self, tile: Stmt, operand: Tensor, start: Expr, length: int, cache: int) -> Stmt:
        """Fetch a stretch of an operand into that level of cache, a little in each pass of the tile's marked loops."""
        loops, dtype = marked_loops(tile), str(operand.dtype)
        extents = [int(loop.extent) for loop in loops]
        each, line = ceil_div(length, math.prod(extents)), _LINE_BYTES // np.dtype(dtype).itemsize
        first = start + offset([loop.loop_var for loop in loops], dense_strides(extents)) * each
        declaration, buffer = self.view(operand, dtype)
        fetches = [prefetch(tirx.BufferLoad(buffer, [self.index(first + i)]), cache) for i in range(0, each, line)]

        def with_fetches(loop: Stmt) -> Stmt:
            body = tirx.SeqStmt([*fetches, loop.body])
            return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, annotations=loop.annotations)

        return tirx.SeqStmt([declaration, replace_loop(tile, loops[-1], with_fetches)])

    def function(self, body: Stmt) -> PrimFunc:
        return tirx.PrimFunc([*self._pointers, *self._scalars], body)


def marked_loops(tile: Stmt) -> list[Stmt]:
    """The loops that carry `PASS_MARK`, outermost first."""
    loops: list[Stmt] = []
    tvm_ffi.structural_walk(tile, (tirx.For, loops.append), order="pre")
    return [loop for loop in loops if PASS_MARK in loop.annotations]


def replace_loop(body: Stmt, loop: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    def visit(each: Stmt) -> Stmt:
        return change(each) if each.loop_var.same_as(loop.loop_var) else each

    return tvm_ffi.structural_map(body, (tirx.For, visit))


def unroll_vectors(sch: Schedule, loops: Sequence[Any]) -> None:
    """Make the last loop a vector, and unroll the others."""
    for loop in loops[:-1]:
        sch.unroll(loop)
    sch.vectorize(loops[-1])


class Finish:
    """An epilogue's operands and output, declared after the problem's own."""

    def __init__(self, nest: Nest, epilogue: Epilogue) -> None:
        self.epilogue = epilogue
        self.sides = [nest.operand(side.dtype, f"side{i}") for i, side in enumerate(epilogue.operands)]
        nest.operand(epilogue.output.dtype, "y")

    def store(
        self, name: str, shape: Sequence[int], value: Callable[..., Expr] | None, locate: Callable[..., Expr]
    ) -> Store:
        """Finish a block of values. `locate(access, *index)` gives an element's place in any operand."""

        def finished(*index: Expr) -> Expr:
            sides = [x(locate(side, *index)) for x, side in zip(self.sides, self.epilogue.operands, strict=True)]
            return with_opaque_names(self.epilogue.formula(sides if value is None else [value(*index), *sides]))

        return Store(te.compute(shape, finished, name), lambda *index: locate(self.epilogue.output, *index))

    def rows(
        self, rows: int, width: int, vector_bytes: int, sums: Tensor, locate: Callable[[Access, Expr, Expr], Expr]
    ) -> list[Store]:
        """Finish the first `width` columns of a tile of sums, in vectors that fill registers of the output's type."""
        lanes = vector_bytes // 4
        widest = max(lanes, widest_run([self.epilogue.output.dtype], vector_bytes))

        def part(start: int, count: int, length: int) -> Store:
            return self.store(
                f"y{start}",
                (rows, count, length),
                lambda row, run, lane: sums(row, start + run * length + lane),
                lambda access, row, run, lane: locate(access, row, start + run * length + lane),
            )

        return [part(*run) for run in runs(width, widest, lanes)]
