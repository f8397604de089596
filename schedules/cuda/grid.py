"""The frame of every CUDA kernel: tensor expressions indexed by block and thread, and the schedule that places them.

A family states each stage as one thread sees it. The stage's tensor gets leading axes for the block, the open loops and
the thread. The schedule binds those axes, joins the stages' loops and gives each tensor its memory. TVM then shrinks
each tensor to one thread's or one block's share, and adds the barriers.

Pipelines and matrix instructions are `written` as statements instead, over arrays that later stages read.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import tvm_ffi
from tvm import ir, s_tir, te, tirx

from opkiln.schedules.cuda.statements import Statements, narrow_extent
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import substituted
from opkiln.schedules.kernel import PrimFunc, Stmt
from opkiln.schedules.names import tensor_function
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sizes import Shape, ceil_div

# Defaults are sized for an H100.
MULTIPROCESSORS = 132
FULL_DEVICE = MULTIPROCESSORS * 2048  # threads that can be resident at once
SHARED_BYTES = 220 << 10  # for all the blocks on a multiprocessor

VECTOR_BYTES = 16  # the widest load or store
WARP = 32
DOT4 = "dot4"  # marks a loop over four int8 products
MOST_SHARED_BYTES = 99 << 10  # for a block, on every GPU since sm_80
_ANY_LENGTH = 2**31 - 1

Element = Callable[..., Expr]
_Kind = Literal["registers", "tile", "exchange", "sum", "store", "written"]


@dataclass(frozen=True, eq=False)
class _Loop:
    variable: Expr
    extent: Expr
    unrolled: bool = False


@dataclass
class _Stage:
    tensor: Any
    loops: tuple[_Loop, ...]  # the block's comes first
    kind: _Kind
    width: int = 1  # elements of the last axis that move at once
    pitch: tuple[int, int] | None = None  # a row's stride modulo the first is the second
    dot4: bool = False
    target: Any = None  # a store's pointer, or what is written


class Grid:
    """One kernel under construction. Where a stage has a `width`, its element must be a plain or a masked read."""

    def __init__(self, blocks: Expr, threads: int, sizes: Sequence[Expr], index_type: str) -> None:
        """`sizes` are variables that become int32 parameters, after the pointers.

        The block's number and the counters of loops are of `index_type`, and so is every index that follows from them.
        """
        self.threads, self.thread, self._index_type = threads, te.var("thread"), index_type
        self._loops = [_Loop(te.var("block"), narrow_extent(blocks))]
        self.block = self._loops[0].variable.astype(index_type)
        self._stages: list[_Stage] = []
        self._pointers: list[Any] = []
        self._sizes = sizes
        self._alignments: dict[str, int] = {}
        self._arrays: dict[Any, str] = {}  # with their declarations
        self._shared_bytes = 0
        self.resident_threads = 512  # on a multiprocessor, which leaves each up to 128 registers

    def pointer(self, name: str, dtype: DType) -> Any:
        """The next pointer parameter, as a flat tensor."""
        self._pointers.append(te.placeholder((_ANY_LENGTH,), dtype.stored, name))
        return self._pointers[-1]

    def array(self, name: str, dtype: str, size: int) -> Any:
        """Registers of each thread's own, for statements to write."""
        return self._array(name, dtype, f"alignas({VECTOR_BYTES}) {{}} {name}_[{size}];")

    def shared_array(self, name: str, dtype: str, size: int, start: int = 0) -> Any:
        """Shared memory from a byte on, for statements to write. Arrays that take turns may overlap."""
        self._shared_bytes = max(self._shared_bytes, start + size * DType(dtype).bytes)
        return self._array(name, dtype, f"{{}} *const {name}_ = shared_at({start});")

    def _array(self, name: str, dtype: str, declaration: str) -> Any:
        self._arrays[array := te.placeholder((_ANY_LENGTH,), dtype, name)] = declaration
        return array

    @contextmanager
    def written(self) -> Iterator[Statements]:
        """A stage that each thread runs as it is built."""
        yield (statements := Statements())
        place = tirx.call_extern("int32", "written", self.thread, *(loop.variable for loop in self._loops))
        self._add("written", f"written{len(self._stages)}", (), lambda: place, target=statements)

    def rely_on(self, pointer: Any, width: int) -> None:
        """Record that `width` elements of it move at once, so that the launcher checks its alignment."""
        size = width * DType(str(pointer.dtype)).bytes if width > 1 else 1
        self._alignments[pointer.name] = max(self._alignments.get(pointer.name, 1), size)

    @contextmanager
    def loop(self, name: str, extent: Expr, unrolled: bool = False) -> Iterator[Expr]:
        """The stages within are computed in turn for each value, and a sum within runs over all values."""
        if isinstance(extent, int) and extent == 1:
            yield 0
            return
        self._loops.append(_Loop(te.var(name), narrow_extent(extent), unrolled))
        yield self._loops[-1].variable.astype("int32" if unrolled else self._index_type)
        self._loops.pop()

    def spread(self, count: Expr, items: int, first: Expr = 0) -> Callable[[Expr], tuple[Expr, Expr]]:
        """Deal out numbers so that neighbouring threads get neighbours. One past the count repeats the last."""

        def number(item: Expr) -> tuple[Expr, Expr]:
            wanted = first + item * self.threads + self.thread
            if isinstance(count, int) and count % (items * self.threads) == 0:
                return wanted, tirx.const(True)
            return tirx.min(wanted, count - 1), wanted < count

        return number

    def registers(self, name: str, shape: Shape, element: Element, width: int = 1) -> Reader:
        """Values of each thread's own."""
        return self._add("registers", name, shape, element, width=width)

    def tile(
        self, name: str, shape: Shape, element: Element, width: int, pitch: tuple[int, int] | None = None
    ) -> Reader:
        """Shared memory that the block's threads fill together."""
        return self._add("tile", name, shape, element, width=width, pitch=pitch)

    def exchange(self, name: str, shape: tuple[int, int], element: Element, width: int = 1) -> Reader:
        """Each thread's values in shared memory, read by (row, thread, column). That order avoids bank conflicts."""
        return self._add("exchange", name, shape, element, width=width)

    def reduce(self, name: str, shape: Shape, inner: Shape, term: Element, reducer: Any, dot4: bool = False) -> Reader:
        """Registers that combine `term(*index, *inner index)`, in order, over the open loops and `inner`."""
        outer = [te.reduce_axis((0, loop.extent), loop.variable.name) for loop in self._loops[1:]]
        axes = [te.reduce_axis((0, extent), f"k{i}") for i, extent in enumerate(inner)]
        steps = {loop.variable: axis.var for loop, axis in zip(self._loops[1:], outer, strict=True)}

        def element(*index: Expr) -> Expr:
            return reducer(substituted(term(*index, *(axis.var for axis in axes)), steps), axis=[*outer, *axes])

        return self._add("sum", name, shape, element, dot4=dot4)

    def store(self, pointer: Any, shape: Shape, element: Element, place: Element, width: int = 1) -> None:
        """Write each element to the offset that `place(*index)` gives, if the condition that comes with it holds."""

        def placed(*index: Expr) -> Expr:
            return tirx.call_pure_extern(pointer.dtype, "placed", element(*index), *place(*index))

        self._add("store", f"store{len(self._stages)}", shape, placed, width=width, target=pointer)
        self.rely_on(pointer, width)

    def _add(self, kind: _Kind, name: str, shape: Shape, element: Element, **details: Any) -> Reader:
        """A sum outlasts the open loops. A tile has no axis for the thread, and an exchange is read by it."""
        loops = self._loops[:1] if kind == "sum" else self._loops
        thread_axis = {"tile": None, "exchange": 1}.get(kind, 0)
        variables: list[Expr] = [te.var(f"i{axis}") for axis in range(len(shape))]
        value, extents = element(*variables), list(shape)
        if thread_axis is not None:
            variables.insert(thread_axis, self.thread)
            extents.insert(thread_axis, self.threads)
        leading = [loop.variable for loop in loops]
        tensor = te.compute(
            (*(loop.extent for loop in loops), *extents),
            lambda *index: substituted(value, dict(zip([*leading, *variables], index, strict=True))),
            name,
            varargs_names=[variable.name for variable in (*leading, *variables)],
        )
        self._stages.append(_Stage(tensor, tuple(self._loops), kind, **details))
        return partial(tensor, *leading, self.thread) if thread_axis == 0 else partial(tensor, *leading)

    def function(self) -> PrimFunc:
        """The scheduled kernel. Its attributes have its launch `bounds`, and the pointers' `alignments` in bytes.

        Its last parameters are the arrays, which `declarations` turn into variables, and which take `shared_bytes`.
        """
        ends = [stage for stage in self._stages if stage.kind in ("store", "written")]
        arguments = [*self._pointers, *self._sizes, *self._arrays]
        sch = s_tir.Schedule(tensor_function([*arguments, *(stage.tensor for stage in ends)]))
        self._schedule(sch)
        function = sch.mod["main"]
        parameters, body = list(function.params[: len(arguments)]), function.body
        by_name = {argument.name: parameter for argument, parameter in zip(arguments, parameters, strict=True)}
        for stage, buffer in zip(ends, function.params[len(arguments) :], strict=True):
            if stage.kind == "store":
                body = _redirected(body, buffer, memory := by_name[stage.target.name], partial(_stored, memory))
            else:
                variables = [self.thread, *(loop.variable for loop in stage.loops)]
                body = _redirected(body, buffer, parameters[-1], partial(_run, stage.target.body(by_name), variables))
        attributes = {
            "alignments": [self._alignments.get(pointer.name, 1) for pointer in self._pointers],
            "bounds": [self.threads, self._resident_blocks()],
            "declarations": list(self._arrays.values()),
            "shared_bytes": self._shared_bytes,
        }
        return tirx.PrimFunc(parameters, body, attrs=function.attrs).with_attr(attributes)

    def _resident_blocks(self) -> int:
        """Left to itself, ptxas saves registers by waiting for each load in turn. This says how many it may take."""
        fitting = min(self.resident_threads // self.threads, SHARED_BYTES // max(self._shared_bytes, 1))
        blocks, most = self._loops[0].extent, max(fitting, 1)
        return min(ceil_div(blocks, MULTIPROCESSORS), most) if isinstance(blocks, int) else most

    def _schedule(self, sch: Any) -> None:
        nests: dict[_Loop, list[Any]] = {}
        for stage in self._stages:
            for loop, handle in zip(stage.loops, self._place(sch, stage), strict=True):
                nests.setdefault(loop, []).append(handle)
        joined = {loop: sch.merge(*handles) if len(handles) > 1 else handles[0] for loop, handles in nests.items()}
        sch.bind(joined[self._loops[0]], "blockIdx.x")
        for stage in self._stages:
            if stage.kind == "sum":
                block = sch.get_sblock(stage.tensor.name)
                sch.decompose_reduction(block, sch.get_loops(block)[1])
        for loop, handle in joined.items():
            if loop.unrolled:
                sch.unroll(handle)

    def _place(self, sch: Any, stage: _Stage) -> list[Any]:
        """Schedule one stage alone, and return its handles of the loops that it shares with others."""
        block, depth = sch.get_sblock(stage.tensor.name), len(stage.loops)
        loops = list(sch.get_loops(block))
        if stage.kind not in ("store", "written"):
            sch.set_scope(block, 0, "shared" if stage.kind in ("tile", "exchange") else "local")
        if stage.pitch:
            sch.storage_align(block, 0, len(loops) - 2, *stage.pitch)
        if stage.kind == "sum":
            spatial = len(stage.tensor.shape)
            steps, inner = loops[spatial : spatial + depth - 1], loops[spatial + depth - 1 :]
            dot = [inner.pop()] if stage.dot4 else []
            loops = [loops[0], *steps, loops[1], *inner, *loops[2:spatial]]
            sch.reorder(*loops, *dot)
            for loop in dot:
                sch.annotate(loop, DOT4, 1)
        shared, own = loops[:depth], loops[depth:]
        if stage.width > 1:
            own[-1], lane = sch.split(own[-1], [None, stage.width])
            sch.vectorize(lane)
        if stage.kind == "tile":
            own = list(sch.split(sch.fuse(*own), [None, self.threads]))
        if stage.kind in ("tile", "exchange"):
            own[:2] = own[1], own[0]
            sch.reorder(*own[:2])
        sch.bind(own[0], "threadIdx.x")
        for loop in own[1:]:
            sch.unroll(loop)
        return shared


def _stored(memory: Any, value: Expr, offset: Expr, inside: Expr) -> Stmt:
    return tirx.IfThenElse(inside, tirx.BufferStore(memory, value, [offset]), None)


def _run(statements: Stmt, variables: Sequence[Expr], *values: Expr) -> Stmt:
    return substituted(statements, dict(zip(variables, values, strict=True)))


def _redirected(body: Stmt, results: Any, memory: Any, statement: Callable[..., Stmt]) -> Stmt:
    """A tensor expression can only write at its own index. So it stores a call, whose arguments make the statement."""

    def store(node: Any) -> Any:
        return statement(*node.value.args[1:]) if node.buffer.same_as(results) else node

    def region(node: Any) -> Any:
        return tirx.BufferRegion(memory, [ir.Range(0, _ANY_LENGTH)]) if node.source.same_as(results) else node

    return tvm_ffi.structural_map(body, [(tirx.BufferStore, store), (ir.TensorRegion, region)])
