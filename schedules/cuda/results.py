"""Strided operands, and the fused epilogue with which every kernel ends."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from tvm import tirx

from opkiln.schedules.addressing import offset, unravel
from opkiln.schedules.cuda.grid import VECTOR_BYTES, Grid
from opkiln.schedules.kernel import Tensor
from opkiln.schedules.names import with_opaque_names
from opkiln.schedules.problems import Access, Expr, Formula, Reader, Workload

Index = Sequence[Expr]
Place = Callable[[Expr], tuple[Index, Expr]]  # from an item to its first lane's index, and whether to store it


def vector_lanes(*dtypes: str) -> int:
    """How many elements of the widest of these types one access moves."""
    return VECTOR_BYTES // max(np.dtype(dtype).itemsize for dtype in dtypes)


def power_of_two(count: int) -> int:
    """The least that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()


def below(value: Expr, limit: Expr, most: Expr) -> Expr:
    """Whether `value` is under `limit`, given that it is under `most`."""
    certain = isinstance(limit, int) and isinstance(most, int) and most <= limit
    return tirx.const(True) if certain else tirx.convert(value) < limit


def masked(inside: Expr, value: Expr, fill: float = 0) -> Expr:
    """A read that happens only where `inside` holds. Within a vector, `inside` must not depend on the lane."""
    return tirx.if_then_else(inside, value, tirx.const(fill, value.ty.dtype))


@dataclass(frozen=True)
class Operand:
    """Where a run-time stride stands in for a number, the launcher checks that vectors stay aligned."""

    pointer: Tensor
    dtype: str
    strides: Sequence[Expr]

    @classmethod
    def of(cls, grid: Grid, name: str, access: Access, shape: Sequence[int]) -> "Operand":
        strides = [0 if extent == 1 else stride for extent, stride in zip(shape, access.strides, strict=True)]
        return cls(grid.pointer(name, access.dtype), access.dtype, strides)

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

    def typed(self, stored: Expr) -> Expr:
        return tirx.NE(stored, tirx.const(0, "uint8")) if self.dtype == "bool" else stored

    def __call__(self, *index: Expr) -> Expr:
        return self.typed(self.stored(*index))


def along_last(index: Index, step: Expr) -> Index:
    return [*index[:-1], index[-1] + step]


def vector_at(number: Expr, shape: Sequence[Expr], lanes: int) -> Index:
    """The index at which a whole vector of the last axis starts, counting such vectors in row-major order."""
    *outer, last = unravel(tirx.convert(number), [*shape[:-1], shape[-1] // lanes])
    return [*outer, last * lanes]


def spread(grid: Grid, count: Expr, items: int, first: Expr = 0) -> Callable[[Expr], tuple[Expr, Expr]]:
    """Deal out numbers so that neighbouring threads get neighbours. One past the count repeats the last."""

    def number(item: Expr) -> tuple[Expr, Expr]:
        wanted = first + item * grid.threads + grid.thread
        if isinstance(count, int) and count % (items * grid.threads) == 0:
            return wanted, tirx.const(True)
        return tirx.min(wanted, count - 1), wanted < count

    return number


@dataclass(frozen=True)
class Results:
    """An epilogue with its pointers, which come after the problem's own."""

    grid: Grid
    formula: Formula
    operands: Sequence[Operand]
    output: Operand

    @classmethod
    def of(cls, grid: Grid, workload: Workload) -> "Results":
        epilogue, shape = workload.epilogue, workload.shape
        operands = [Operand.of(grid, f"side{i}", access, shape) for i, access in enumerate(epilogue.operands)]
        return cls(grid, epilogue.formula, operands, Operand.of(grid, "y", epilogue.output, shape))

    def prepare(self, items: int, lanes: int, place: Place) -> Callable[[Reader | None], None]:
        """Load the side operands of each thread's items now, so that the wait overlaps the work that follows.

        The function returned takes the problem's value by (item, lane), and stores the results.
        """
        sides = [self._loaded(operand, items, lanes, place) for operand in self.operands]

        def address(item: Expr, lane: Expr, case: Expr = True) -> tuple[Expr, Expr]:
            index, inside = place(item)
            return self.output.offset(along_last(index, lane)), tirx.all(case, inside)

        def finish(value: Reader | None) -> None:
            readers = [value, *sides] if value else sides
            results = self.grid.registers(
                "results", (items, lanes), lambda item, lane: self._result([read(item, lane) for read in readers])
            )
            width = self.output.width(lanes)
            if value or items == 1:
                self.grid.store(self.output.pointer, (items, lanes), results, address, width)
                return
            # nvcc would sink each item's load into the branch around its store. With two stores it cannot.
            whole = tirx.all(*(place(item)[1] for item in range(items)))
            for case in (whole, tirx.Not(whole)):
                self.grid.store(self.output.pointer, (items, lanes), results, partial(address, case=case), width)

        return finish

    def store_one(self, index: Index, inside: Expr, value: Reader | None) -> None:
        """One element for each thread. Nothing is read unless `inside` holds."""
        readers = [value, *self.operands] if value else self.operands
        result = self._result([read(*index) for read in readers])
        self.grid.store(self.output.pointer, (), lambda: result, lambda: (self.output.offset(index), inside))

    def _result(self, values: Sequence[Expr]) -> Expr:
        return with_opaque_names(self.formula(values)).astype(self.output.pointer.dtype)

    def _loaded(self, operand: Operand, items: int, lanes: int, place: Place) -> Reader:
        by_item, by_lane = any(map(operand.moves, range(len(operand.strides)))), operand.moves(-1)
        width = operand.width(lanes)
        self.grid.rely_on(operand.pointer, width)
        values = self.grid.registers(
            f"{operand.pointer.name}_values",
            (items if by_item else 1, lanes if by_lane else 1),
            lambda item, lane: operand.stored(*along_last(place(item)[0], lane)),
            width,
        )
        return lambda item, lane: operand.typed(values(item if by_item else 0, lane if by_lane else 0))
