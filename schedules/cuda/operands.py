"""A workload's operands in a CUDA kernel, and the fused epilogue with which every kernel ends."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tvm import tirx

from opkiln.schedules.addressing import offset, unravel
from opkiln.schedules.cuda.grid import VECTOR_BYTES, Element, Grid
from opkiln.schedules.dtypes import DType
from opkiln.schedules.names import with_opaque_names
from opkiln.schedules.problems import Access, Expr, Reader, Workload
from opkiln.schedules.sizes import Shape

Index = Sequence[Expr]
Locate = Callable[[Expr], tuple[Index, Expr]]  # from an item to its first lane's index, and whether to store it


def vector_lanes(*dtypes: DType) -> int:
    """How many elements of the widest of these types one access moves."""
    return VECTOR_BYTES // max(dtype.bytes for dtype in dtypes)


def below(value: Expr, limit: Expr, most: Expr) -> Expr:
    """Whether `value` is under `limit`, given that it is under `most`."""
    certain = isinstance(limit, int) and isinstance(most, int) and most <= limit
    return tirx.const(True) if certain else tirx.convert(value) < limit


def masked(inside: Expr, value: Expr, fill: float = 0) -> Expr:
    """A read that happens only where `inside` holds. Within a vector, `inside` must not depend on the lane."""
    return tirx.if_then_else(inside, value, tirx.const(fill, value.ty.dtype))


def along_last(index: Index, step: Expr) -> Index:
    return [*index[:-1], index[-1] + step]


def vector_at(number: Expr, shape: Sequence[Expr], lanes: int) -> Index:
    """The index at which a whole vector of the last axis starts, counting such vectors in row-major order."""
    *outer, last = unravel(tirx.convert(number), [*shape[:-1], shape[-1] // lanes])
    return [*outer, last * lanes]


class StridedPointer:
    """Where a run-time stride stands in for a number, the launcher checks that vectors stay aligned."""

    def __init__(self, grid: Grid, name: str, access: Access, shape: Shape) -> None:
        self._grid, self.pointer, self.dtype = grid, grid.pointer(name, access.dtype), access.dtype
        self.strides = [0 if extent == 1 else stride for extent, stride in zip(shape, access.strides, strict=True)]

    def moves(self, axis: int) -> bool:
        return not (isinstance(self.strides[axis], int) and self.strides[axis] == 0)

    def width(self, lanes: int, axis: int = -1) -> int:
        """How many of `lanes` neighbours along the axis one access can move, wherever on the other axes they lie."""
        others = list(self.strides)
        if others.pop(axis) != 1:
            return 1
        return math.gcd(lanes, vector_lanes(self.dtype), *(stride for stride in others if isinstance(stride, int)))

    def offset(self, index: Index) -> Expr:
        return tirx.convert(offset(index, self.strides))

    def stored(self, *index: Expr) -> Expr:
        return self.pointer(self.offset(index))

    def __call__(self, *index: Expr) -> Expr:
        return self._typed(self.stored(*index))

    def vectors(self, count: int, lanes: int, read: Element, axis: int = -1) -> Reader:
        """Registers by (vector, lane), where the lanes lie along that axis. `read` is a `stored`, masked or not."""
        self._grid.rely_on(self.pointer, width := self.width(lanes, axis))
        values = self._grid.registers(f"{self.pointer.name}_values", (count, lanes), read, width)
        return lambda vector, lane: self._typed(values(vector, lane))

    def _typed(self, stored: Expr) -> Expr:
        return tirx.NE(stored, tirx.const(0, "uint8")) if self.dtype.kind == "bool" else stored


class WorkloadGrid(Grid):
    """A grid with a workload's pointers. Its `shape` and `problem` have a variable for each open size."""

    def __init__(self, workload: Workload, blocks: Expr, threads: int, sizes: Sequence[Expr], index_type: str) -> None:
        super().__init__(blocks, threads, sizes, index_type)
        shape, epilogue = workload.shape, workload.epilogue
        self.shape, self.problem, self._formula = shape, workload.problem, epilogue.formula
        self.sources = [StridedPointer(self, f"x{i}", *source) for i, source in enumerate(self.problem.sources(shape))]
        self._sides = [StridedPointer(self, f"side{i}", access, shape) for i, access in enumerate(epilogue.operands)]
        self._output = StridedPointer(self, "y", epilogue.output, shape)

    def epilogue(self, items: int, lanes: int, place: Locate) -> Callable[[Reader | None], None]:
        """Load the side operands of each thread's items now, so that the wait overlaps the work that follows.

        The function returned takes the problem's value by (item, lane), and stores the results.
        """
        sides, output = [_loaded(side, items, lanes, place) for side in self._sides], self._output

        def address(item: Expr, lane: Expr, case: Expr = True) -> tuple[Expr, Expr]:
            index, inside = place(item)
            return output.offset(along_last(index, lane)), tirx.all(case, inside)

        def finish(value: Reader | None) -> None:
            results = self.registers("results", (items, lanes), partial(self._result, value, sides))
            cases = [True]
            if items > 1 and not value:
                # nvcc would sink each item's load into the branch around its store. With two stores it cannot.
                cases = [whole := tirx.all(*(place(item)[1] for item in range(items))), tirx.Not(whole)]
            for case in cases:
                self.store(output.pointer, (items, lanes), results, partial(address, case=case), output.width(lanes))

        return finish

    def store_one(self, index: Index, inside: Expr, value: Reader | None) -> None:
        """One element for each thread. Nothing is read unless `inside` holds."""
        result = self._result(value, self._sides, *index)
        self.store(self._output.pointer, (), lambda: result, lambda: (self._output.offset(index), inside))

    def _result(self, value: Reader | None, sides: Sequence[Reader], *index: Expr) -> Expr:
        values = [read(*index) for read in (value, *sides) if read]
        return with_opaque_names(self._formula(values)).astype(self._output.pointer.dtype)


def _loaded(side: StridedPointer, items: int, lanes: int, place: Locate) -> Reader:
    """What is broadcast is loaded once."""
    by_item, by_lane = any(map(side.moves, range(len(side.strides)))), side.moves(-1)
    counts = items if by_item else 1, lanes if by_lane else 1
    values = side.vectors(*counts, lambda item, lane: side.stored(*along_last(place(item)[0], lane)))
    return lambda item, lane: values(item if by_item else 0, lane if by_lane else 0)
