"""Builds a CPU kernel from register tiles.

A tile is a tensor expression with a TVM schedule, over flat operands and the variables of the loops around it. Its
loops all have exact, constant extents, so no predicate ever makes one scalar. Remainders get a tile of their own
size, or a last tile that is moved back to overlap its neighbour.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx
from tvm.tirx.buffer import buffer_data_pointer_type

from opkiln.schedules.addressing import offset
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import int32, load_at, nodes_of, prefetch, sequence, with_body
from opkiln.schedules.kernel import PrimFunc, Schedule, Stmt, Tensor
from opkiln.schedules.names import tensor_function, with_opaque_names
from opkiln.schedules.problems import Access, Expr, Reader, Workload
from opkiln.schedules.sizes import MAX_ELEMENTS, Size, ceil_div, dense_strides, is_open, least, most, typical

PASS_MARK = "opkiln_pass"
Locator = Callable[[Access, Expr, Expr], Expr]  # the place of a tile's row and column in any operand

LINE_BYTES = 64
_LONG_EXTENT = 64
_REMOVE_BLOCKS = tvm.ir.transform.Sequential(
    [
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
    ]
)


def first_that_holds(choices: Iterable[tuple[Expr, Callable[[], Stmt]]]) -> Stmt:
    """Conditions that are known already leave no test, and no code for the choices that they rule out."""
    condition, statement = next(choices := iter(choices))
    if isinstance(condition, bool):
        return statement() if condition else first_that_holds(choices)
    return tirx.IfThenElse(condition, statement(), first_that_holds(choices))


def _flat_tensors(name: str, dtypes: Sequence[DType]) -> list[Tensor]:
    return [te.placeholder((MAX_ELEMENTS,), dtype, f"{name}{i}") for i, dtype in enumerate(dtypes)]


def _reader(x: Tensor, access: Access) -> Reader:
    return lambda *index: x(offset(index, access.strides))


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


def tiles_to_cover(extent: Size, size: int) -> float:
    """For a cost model. An open extent counts as long, since a ladder serves short ones, with some left over."""
    if not is_open(extent):
        return ceil_div(extent, size)
    return max(typical(extent), min(most(extent), _LONG_EXTENT)) / size + (0.3 if size % 2 else 0.15)


def rungs(widest: int, extent: Size) -> list[int]:
    """The sizes of the tiles for a `Nest.ladder` over that extent: at most four, and no more than its bounds need."""
    if not is_open(extent):
        return [widest]
    sizes = sorted({widest, ceil_div(widest, 2), max(widest // 4, min(widest, 2)), 1}, reverse=True)
    return sizes[: max(2, 1 + sum(size > least(extent) for size in sizes))]


@dataclass(frozen=True)
class Store:
    """A tile's results, and the element of the kernel's output at which each belongs."""

    values: Tensor
    address: Callable[..., Expr]
    into: Any = None  # a local buffer, in place of the output


class Nest:
    """One kernel while it is built. Its pointers are the problem's operands, the epilogue's, and the output."""

    def __init__(self, workload: Workload, types: Sequence[DType] = (), sizes: Sequence[Expr] = ()) -> None:
        """`types` are for operands that are not the problem's `sources`. `sizes` are variables to take as arguments."""
        self._epilogue = epilogue = workload.epilogue
        accesses = [access for access, _ in workload.problem.sources(workload.shape)]
        self.operands = _flat_tensors("x", types or [access.dtype for access in accesses])
        self.readers = list(map(_reader, self.operands, accesses))
        self.sides = _flat_tensors("side", [side.dtype for side in epilogue.operands])
        self._tensors = [*self.operands, *self.sides, *_flat_tensors("y", [epilogue.output.dtype])]
        self._pointers = {
            x.op.name: tirx.Var(f"{x.op.name}_pointer", buffer_data_pointer_type(tirx.decl_buffer((1,), x.dtype)))
            for x in self._tensors
        }
        self._scalars = [*sizes, tirx.Var("begin", "int64"), tirx.Var("end", "int64")]
        self._variables = list(self._scalars)
        self.begin, self.end = (bound.astype("int32") for bound in self._scalars[-2:])

    def _variable(self, name: str) -> Expr:
        self._variables.append(tirx.Var(name, "int32"))
        return self._variables[-1]

    def let(self, name: str, value: Expr, body: Callable[[Expr], Stmt]) -> Stmt:
        """Name an index, which keeps TVM's simplifier from working on it again at every use."""
        if isinstance(value, int):
            return body(value)
        variable = self._variable(name)
        return tirx.SeqStmt([tirx.Bind(variable, value), body(variable)])

    def loop(self, name: str, count: Expr, body: Callable[[Expr], Stmt]) -> Stmt:
        if isinstance(count, int) and count == 1:
            return body(0)
        variable = self._variable(name)
        return tirx.For(variable, int32(0), int32(count), tirx.ForKind.SERIAL, body(variable))

    def span(self, name: str, begin: Expr, end: Expr, body: Callable[[Expr], Stmt]) -> Stmt:
        return self.loop(name, end - begin, lambda step: self.let(name, begin + step, body))

    def spans(self, ranges: Sequence[tuple[Expr, Expr]], body: Callable[..., Stmt]) -> Stmt:
        """Nested loops, whose indices are the arguments of `body`."""
        if not ranges:
            return body()
        (begin, end), *inner = ranges
        loop = partial(self.loop, "i") if isinstance(begin, int) and not begin else partial(self.span, "i", begin)
        return loop(end, lambda i: self.spans(inner, partial(body, i)))

    def cover(self, name: str, begin: Expr, end: Expr, size: int, body: Callable[[Expr], Stmt]) -> Stmt:
        """Run `body` at the start of each tile of a range. The last moves back to end with the range."""
        exact = isinstance(end - begin, int) and (end - begin) % size == 0

        def tile(step: Expr) -> Stmt:
            start = begin + step * size
            return self.let(name, start if exact else tirx.min(int32(start), end - size), body)

        return self.loop(name, ceil_div(end - begin, size), tile)

    def ladder(
        self, name: str, begin: Expr, end: Expr, sizes: Sequence[int], body: Callable[[Expr, int], Stmt]
    ) -> Stmt:
        """Run `body(start, size)` for tiles that cover a range, which is empty or at least as long as the last size.

        Whole tiles of the first size come first. The rest gets the narrowest that holds it, moved back to end with
        the range, or several where the range is too short for that.
        """

        def from_here(start: Expr, size: int, *narrower: int) -> Stmt:
            def tiles(count: Expr) -> Stmt:
                def tile(step: Expr) -> Stmt:
                    return self.lets([tirx.min(start + step * size, end - size)], lambda at: body(at, size))

                loop = self.loop(name, count, tile)
                return sequence([loop, self.lets([start + count * size], rest)]) if narrower else loop

            def rest(start: Expr) -> Stmt:
                return tirx.IfThenElse(start < end, from_here(start, *narrower), None)

            count = tirx.truncdiv(end - start + (size - 1 - max(narrower, default=0)), size)
            return self.lets([tirx.Select(end - begin >= size, count, int32(0)) if narrower else count], tiles)

        if len(sizes) == 1:
            return self.cover(name, begin, end, sizes[0], lambda start: body(start, sizes[0]))
        return from_here(begin, *sizes)

    def lines(self, begin: Expr, end: Expr, length: Expr, body: Callable[[Expr, Expr, Expr], Stmt]) -> Stmt:
        """Run `body(line, first, last)` for each piece of a range that counts through lines of that length."""

        def piece(line: Expr) -> Stmt:
            first, last = tirx.max(begin - line * length, 0), tirx.min(end - line * length, length)
            return self.lets([first, last], partial(body, line))

        return self.span("line", tirx.truncdiv(begin, length), tirx.truncdiv(end - 1, length) + 1, piece)

    def lets(self, values: Sequence[Expr], body: Callable[..., Stmt]) -> Stmt:
        """Name indices by way of memory. TVM's analysis writes others out at each use, in time exponential in depth."""
        if not values:
            return body()
        value, *others = values
        if isinstance(value, int):
            return self.lets(others, partial(body, value))
        kept = tirx.decl_buffer((1,), "int32", "kept", scope="local")
        named = self.let("value", load_at(kept, 0), lambda variable: self.lets(others, partial(body, variable)))
        return sequence([tirx.AllocBuffer(kept), tirx.BufferStore(kept, value, [0]), named])

    def store(
        self,
        name: str,
        shape: Sequence[int],
        value: Callable[..., Expr] | None,
        locate: Callable[..., Expr],
        loaded: Mapping[int, Tensor] | None = None,
    ) -> Store:
        """Apply the epilogue to a block of values. `locate(access, *index)` gives an element's place in any operand.

        `loaded` has the block of any side operands that the tile holds already.
        """

        def result(*index: Expr) -> Expr:
            sides = [x(locate(side, *index)) for x, side in zip(self.sides, self._epilogue.operands, strict=True)]
            sides = [loaded[i](*index) if loaded and i in loaded else side for i, side in enumerate(sides)]
            return with_opaque_names(self._epilogue.formula(sides if value is None else [value(*index), *sides]))

        return Store(te.compute(shape, result, name), lambda *index: locate(self._epilogue.output, *index))

    def store_rows(self, rows: int, width: int, vector_bytes: int, sums: Tensor, locate: Locator) -> list[Store]:
        """Store the first `width` columns of a tile of sums, in vectors that fill registers of the output's type."""
        lanes = vector_bytes // 4
        widest = max(lanes, vector_bytes // self._epilogue.output.dtype.bytes) if lanes > 1 else 1

        def part(start: int, count: int, length: int) -> Store:
            return self.store(
                f"y{start}",
                (rows, count, length),
                lambda row, run, lane: sums(row, start + run * length + lane),
                lambda access, row, run, lane: locate(access, row, start + run * length + lane),
            )

        return [part(*run) for run in runs(width, widest, lanes)]

    def store_joined_rows(self, rows: int, width: int, widest: int, sums: Tensor, locate: Locator) -> list[Store]:
        """For short rows that follow each other in memory: several to a vector, of up to `widest` elements.

        Each operand of the epilogue lies as the output does, or is the same for every row.
        """

        def part(start: int, count: int, length: int) -> Store:
            def place(access: Access, run: Expr, lane: Expr) -> Expr:
                if access.strides[-2]:
                    return locate(access, (start + run * length) // width, lane)
                return locate(access, 0, lane % width)

            def value(run: Expr, lane: Expr) -> Expr:
                return sums((start + run * length + lane) // width, lane % width)

            return self.store(f"y{start}", (count, length), value, place)

        return [part(*run) for run in runs(rows * width, widest, width)]

    def tile(self, stores: Sequence[Store], schedule: Callable[[Schedule], None] | None = None) -> Stmt:
        """Schedule a tile: `schedule` orders its inner stages, and the stores become unrolled vector code."""
        *inputs, output = self._tensors
        function = tensor_function([*inputs, *(store.values for store in stores), *self._variables])
        sch = s_tir.Schedule(function, enable_check=False)
        for store in stores:
            unroll_vectors(sch, sch.get_loops(sch.get_sblock(store.values.op.name)))
        if schedule:
            schedule(sch)
        function = _REMOVE_BLOCKS(sch.mod)["main"]
        buffers = list(function.params[: len(inputs) + len(stores)])
        flat = tirx.decl_buffer(output.shape, output.dtype, output.op.name)

        def to_output(node: Stmt) -> Stmt:
            for buffer, store in zip(buffers[len(inputs) :], stores, strict=True):
                if node.buffer.same_as(buffer):
                    target = flat if store.into is None else store.into
                    return tirx.BufferStore(target, node.value, [int32(store.address(*node.indices))])
            return node

        declared = zip([*buffers[: len(inputs)], flat], self._pointers.values(), strict=True)
        body = tvm_ffi.structural_map(function.body, (tirx.BufferStore, to_output))
        return tirx.SeqStmt([*(tirx.DeclBuffer(buffer, data=pointer) for buffer, pointer in declared), body])

    def view(self, operand: Tensor, dtype: str, name: str = "") -> tuple[Stmt, Any]:
        """An operand's memory as a buffer of any type, for use outside a tile, and the statement that declares it."""
        buffer = tirx.decl_buffer(operand.shape, dtype, name or operand.op.name)
        return tirx.DeclBuffer(buffer, data=self._pointers[operand.op.name]), buffer

    def prefetching(self, tile: Stmt, operand: Tensor, start: Expr, length: Expr, cache: int, longest: int = 0) -> Stmt:
        """Fetch a stretch of an operand into that level of cache, a little in each pass of the tile's marked loops.

        If only a call knows its length, there are fetches enough for the `longest`, which draw closer together.
        """
        now, passes = _passes(tile)
        each, gap = ceil_div(length, passes), LINE_BYTES // DType(str(operand.dtype)).bytes
        count = ceil_div(ceil_div(longest or length, passes), gap)
        if longest:
            gap = tirx.truncdiv(each + (count - 1), count)
        # Memory serves several streams faster than one. What goes to the first cache is needed soon, so in order.
        steps = (now * each + i * gap if cache == 1 else (now + i * passes) * gap for i in range(count))
        return self._fetching(tile, operand, [start + step for step in steps], cache)

    def prefetching_results(self, tile: Stmt, rows: int, width: int, locate: Locator) -> Stmt:
        """Fetch the lines that a long tile's epilogue will write and read, one of each tensor in each pass."""
        now, passes = _passes(tile)
        accesses, turns = (*self._epilogue.operands, self._epilogue.output), 1 << (rows - 1).bit_length()
        for tensor, access in zip(self._tensors[len(self.operands) :], accesses, strict=True):
            gap = LINE_BYTES // access.dtype.bytes
            rounds = passes // turns // ceil_div(width, gap)  # for each line of a row
            if rounds and access.strides[-1] == 1 and access.strides[-2] != 0:
                line = now >> ((turns * rounds).bit_length() - 1)
                place = locate(access, tirx.min(now & (turns - 1), rows - 1), tirx.min(line * gap, width - 1))
                tile = self._fetching(tile, tensor, [place], cache=1)
        return tile

    def _fetching(self, tile: Stmt, operand: Tensor, places: Sequence[Expr], cache: int) -> Stmt:
        declaration, buffer = self.view(operand, str(operand.dtype))
        fetches = [prefetch(load_at(buffer, place), cache) for place in places]

        def with_fetches(loop: Stmt) -> Stmt:
            return with_body(loop, tirx.SeqStmt([*fetches, loop.body]))

        return tirx.SeqStmt([declaration, replace_loop(tile, marked_loops(tile)[-1], with_fetches)])

    def function(self, body: Stmt) -> PrimFunc:
        return tirx.PrimFunc([*self._pointers.values(), *self._scalars], body)


def marked_loops(tile: Stmt) -> list[Stmt]:
    """The loops that carry `PASS_MARK`, outermost first."""
    return [loop for loop in nodes_of(tile, tirx.For, order="pre") if PASS_MARK in loop.annotations]


def _passes(tile: Stmt) -> tuple[Expr, int]:
    """The number of the current pass through all marked loops, and how many there are."""
    loops = marked_loops(tile)
    extents = [int(loop.extent) for loop in loops]
    return offset([loop.loop_var for loop in loops], dense_strides(extents)), math.prod(extents)


def replace_loop(body: Stmt, loop: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    def visit(each: Stmt) -> Stmt:
        return change(each) if each.loop_var.same_as(loop.loop_var) else each

    return tvm_ffi.structural_map(body, (tirx.For, visit))


def unroll_vectors(sch: Schedule, loops: Sequence[Any]) -> None:
    """Make the last loop a vector, and unroll the others."""
    for loop in loops[:-1]:
        sch.unroll(loop)
    sch.vectorize(loops[-1])


def in_vectors(*stages: Tensor) -> Callable[[Schedule], None]:
    """A tile's schedule that makes these stages unrolled vectors."""

    def order(sch: Schedule) -> None:
        for stage in stages:
            unroll_vectors(sch, sch.get_loops(sch.get_sblock(stage.op.name)))

    return order


def keep_in_registers(sch: Schedule, stage: Tensor, lanes: int) -> None:
    """A stage's reduction loops go outside its others, which become unrolled vectors."""
    block = sch.get_sblock(stage.op.name)
    loops = list(sch.get_loops(block))
    (*rows, column), steps = loops[: stage.ndim], loops[stage.ndim :]
    vectors = [*rows, *sch.split(column, [None, lanes])]
    sch.reorder(*steps, *vectors)
    unroll_vectors(sch, vectors)
    sch.decompose_reduction(block, steps[0])
