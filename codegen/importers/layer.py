"""One node of a model while it is translated, and the steps that the translators of every format have in common."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np

from opkiln.codegen.graph import Tensor, constant
from opkiln.codegen.importers.common import GraphBuilder, check_folded_size
from opkiln.codegen.importers.counted_indices import rising_ends, source_table
from opkiln.codegen.ops.arithmetic import Add, Cast, Mul
from opkiln.codegen.ops.base import Op, require
from opkiln.codegen.ops.checks import CheckIndices
from opkiln.codegen.ops.logic import Div, Pow
from opkiln.codegen.ops.movement import Broadcast, Concat, Gather, Reshape, Slice, Transpose
from opkiln.codegen.ops.pooling import Mean, Pool, Reduce
from opkiln.codegen.ops.positions import Positions
from opkiln.codegen.ops.windows import Pair, Sliding
from opkiln.errors import InvalidArgument
from opkiln.schedules.dtypes import DType
from opkiln.schedules.limits import Limit
from opkiln.schedules.problems import Combiner
from opkiln.schedules.sizes import (
    Shape,
    Size,
    ceil_div,
    exact_quotient,
    is_open,
    is_positive,
    least,
    maximum,
    most,
    require_fixed,
)

Axes = tuple[int, ...]
Translator = Callable[..., Tensor | Sequence[Tensor]]  # it takes the layer first, and gives its output or outputs


def checked_axis(axis: int, rank: int) -> int:
    """A negative one counts from the end."""
    require(-rank <= axis < rank, f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def halves(total: int, odd_first: bool = False) -> Pair:
    """Padding for the two ends of an axis. All of a total below 0 goes to the second."""
    before = (maximum(total, 0) + odd_first) // 2
    return before, total - before


def same_padded(sliding: Sliding, image: Shape, size: Shape, odd_first: bool = False) -> Sliding:
    """With the least padding that gives an output pixel for every stride that begins in the image."""
    lacking = ((size[i] - 1) * sliding.dilations[i] - (image[i] - 1) % sliding.strides[i] for i in range(2))
    rows, columns = (halves(maximum(total, 0), odd_first) for total in lacking)
    return replace(sliding, pads=(rows, columns))


@dataclass(frozen=True)
class Layer:
    """A step that would change nothing adds no node."""

    graph: GraphBuilder
    attributes: Mapping[str, Any]
    consulted: set[str | Tensor] = field(default_factory=set, kw_only=True)  # what the translator has asked for

    def get(self, name: str, default: Any = None) -> Any:
        self.consulted.add(name)
        return self.attributes.get(name, default)

    def translated(self, translator: Translator, *arguments: Any) -> Sequence[Tensor]:
        try:
            results = translator(self, *arguments)
        except InvalidArgument:
            raise
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            # A format's schema knows the types of attributes, but not which lengths and values go together.
            shapes = ", ".join(sorted(str(x) for x in (*arguments, *self.consulted) if isinstance(x, Tensor)))
            raise InvalidArgument(f"its attributes do not fit its inputs {shapes} ({error})") from error
        return [results] if isinstance(results, Tensor) else results

    def add(self, op: Op, *operands: Tensor | float | np.ndarray) -> Tensor:
        """Numbers, sizes and arrays get the last tensor's type."""
        dtype = [operand.dtype for operand in operands if isinstance(operand, Tensor)][-1]
        return self.graph.add(op, *(x if isinstance(x, Tensor) else self.tensor(x, dtype) for x in operands))

    def tensor(self, value: Any, dtype: DType) -> Tensor:
        if not is_open(value):
            return constant(value, dtype)
        return self.cast(self.graph.shape_tensor(value, dtype if dtype.is_integer else "int64"), dtype)

    def equate(self, a: Size, b: Size, problem: str) -> None:
        if a != b:
            self.graph.dimensions.equate(a, b, problem)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == dtype else self.add(Cast(DType(dtype)), x)

    def affine(self, x: Tensor, factor: Tensor | float, offset: Tensor | float | None) -> Tensor:
        scaled = self.add(Mul(), x, factor)
        return scaled if offset is None else self.add(Add(), scaled, offset)

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        """One extent may be -1."""
        known = [extent for extent in shape if extent != -1]
        require(len(shape) - len(known) <= 1, f"the shape {list(shape)} has more than one -1")
        resolved = tuple(self._rest(x.shape, known) if extent == -1 else extent for extent in shape)
        if resolved != x.shape and x.size != (size := math.prod(resolved)) and is_open(x.size, size):
            self.equate(x.size, size, f"cannot reshape {x.shape} to {resolved}")
            x = self.graph.restated(self.reshape(x, (x.size,)), (size,))
        return x if resolved == x.shape else self.add(Reshape(resolved), x)

    def _rest(self, shape: Shape, known: Sequence[Size]) -> Size:
        """The extent that is left when these are taken out of a shape."""
        have, want = Counter(filter(is_open, shape)), Counter(filter(is_open, known))
        size, part = math.prod(shape), math.prod(known) or 1
        if exact_quotient(size, part) is None:
            # Open extents that are not spelled alike may still be equal, which `reshape` then requires.
            for old, new in zip((have - want).elements(), (want - have).elements(), strict=False):
                size = size // old * new
            opened = math.prod(want.elements())
            size, part = size // opened, part // opened
        return size // part

    def with_axis(self, x: Tensor, axis: int) -> Tensor:
        axis = checked_axis(axis, x.rank + 1)
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def without_axes(self, x: Tensor, axes: Collection[int]) -> Tensor:
        return self.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])

    def squeeze(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Without these axes, or if none is named, without all of extent 1."""
        named = [checked_axis(axis, x.rank) for axis in axes]
        require_fixed("where it may be 1, which is squeezed", *(n for n in x.shape if least(n) <= 1 and not named))
        for axis in (axis for axis in named if is_open(x.shape[axis])):
            self.equate(x.shape[axis], 1, f"cannot squeeze axis {axis} of {x.shape}")
        return self.without_axes(x, named or [axis for axis, extent in enumerate(x.shape) if extent == 1])

    def along(self, vector: Tensor, axis: int, rank: int) -> Tensor:
        """Shaped to broadcast from `axis` on."""
        return self.reshape(vector, [*vector.shape, *[1] * (rank - axis - vector.rank)]) if vector.rank else vector

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        return x if list(perm) == list(range(x.rank)) else self.add(Transpose(tuple(perm)), x)

    def flipped(self, matrices: Tensor, attribute: str) -> Tensor:
        """With the last two axes exchanged if the attribute is set."""
        axes = range(matrices.rank)
        return self.transpose(matrices, (*axes[:-2], *axes[:-3:-1]) if self.get(attribute) else axes)

    def regrouped(self, x: Tensor, parts: Sequence[Size], perm: Sequence[int], shape: Sequence[Size]) -> Tensor:
        return self.reshape(self.transpose(self.reshape(x, parts), perm), shape)

    def slice(self, x: Tensor, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
        """Of open sizes, the caller knows that it lies within the axis."""
        start, step = start if count else 0, 1 if count in (0, 1) else step
        return x if (start, count, step) == (0, x.shape[axis], 1) else self.add(Slice(axis, start, count, step), x)

    def position(self, index: Size, extent: Size) -> Size:
        """Counted from the start, for an index that counts from the end if it is negative."""
        return index if self.graph.dimensions.lowest(index) >= 0 else index + extent * is_positive(-index)

    def span(self, extent: Size, start: Size | None, stop: Size | None, step: int) -> tuple[Size, Size]:
        """The first index and the length of Python's `range(extent)[start:stop:step]`."""
        require(step, "its step is 0")
        sizes, (low, high) = self.graph.dimensions, (0, extent) if step > 0 else (-1, extent - 1)
        first, end = (
            default if index is None else sizes.minimum(sizes.maximum(self.position(index, extent), low), high)
            for index, default in zip((start, stop), (low, high) if step > 0 else (high, low), strict=True)
        )
        return first, ceil_div(sizes.maximum(end - first if step > 0 else first - end, 0), abs(step))

    def stretch(self, x: Tensor, axis: int, start: Size, count: Size) -> Tensor:
        """A slice that the call must keep within the axis."""
        room = x.shape[axis] - start - count
        for size, what in ((start, "before"), (room, "after")) if is_open(start, room) else ():
            self.graph.require(Limit(f"the number of elements {what} a slice", size))
        return self.slice(x, axis, start, count)

    def split(self, x: Tensor, axis: int, sizes: Sequence[Size]) -> list[Tensor]:
        self.equate(sum(sizes), x.shape[axis], f"parts of sizes {sizes} do not make up axis {axis} of {list(x.shape)}")
        return [self.slice(x, axis, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def unstack(self, x: Tensor, axis: int) -> list[Tensor]:
        require_fixed("for an axis that is taken apart", x.shape[axis])
        return [self.without_axes(part, [axis]) for part in self.split(x, axis, [1] * x.shape[axis])]

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        # Exporters write an empty part with any rank.
        axis, filled = checked_axis(axis, max(part.rank for part in parts)), [x for x in parts if x.size] or parts
        return filled[0] if len(filled) == 1 else self.add(Concat(axis), *filled)

    def tile(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        require(len(counts) == x.rank, f"{list(counts)} are not one count for each axis of {x.shape}")
        for axis, count in enumerate(counts):
            if count != 1:
                before, (extent, *after) = x.shape[:axis], x.shape[axis:]
                rows, run = math.prod(before), extent * math.prod(after)
                copies = self.add(Broadcast((rows, count, run)), self.reshape(x, (rows, 1, run)))
                x = self.reshape(copies, (*before, count * extent, *after))
        return x

    def checked(self, indices: Tensor, extent: Size) -> Tensor:
        """Indices that are known to lie within an axis, counted from its start."""
        return self.in_range(indices, extent, from_end=False)

    def in_range(self, indices: Tensor, extent: Size, from_end: bool) -> Tensor:
        """Constants and counted indices ask for an axis that is long enough. The call checks any others."""
        if not is_open(extent, *indices.shape) and indices.sizes is None:
            return self.add(CheckIndices(extent, from_end), indices)
        require(indices.dtype in ("int32", "int64"), f"indices are {indices.dtype}")
        producers = self.graph.producers()
        if (table := source_table(producers, indices).data) is not None and table.size:
            last = int(np.maximum(table, ~table).max())
            if (from_end or table.min() >= 0) and last < least(extent):
                return indices
            if indices.data is not None:
                self.graph.require(Limit("the length of an indexed axis", extent, last + 1))
                return self.add(CheckIndices(most(extent), from_end), indices)
        if least(indices.size) > 0 and (ends := rising_ends(producers, indices)):
            self.graph.require(Limit("the number of elements after the last index", extent - 1 - ends[1]))
            return indices
        return self.add(CheckIndices(extent, from_end), indices)

    def counting(self, count: Size, dtype: str) -> Tensor:
        """0, 1, 2 and so on."""
        if is_open(count):
            return self.cast(self.add(Positions((count,), (1,)), constant(0, "int32")), dtype)
        check_folded_size(count * DType(dtype).bytes)
        return constant(np.arange(count), dtype)

    def open_range(self, start: Any, limit: Any, delta: Any, dtype: DType) -> Tensor:
        """Of whole numbers, where an end is an open size."""
        require_fixed("for the step of a range", delta)
        if any(not is_open(number) and number % 1 for number in (start, limit, delta)):
            require_fixed("for a range of fractions", start, limit)
        start, limit, delta = (number if is_open(number) else int(number) for number in (start, limit, delta))
        steps = self.counting(self.graph.dimensions.maximum(-((start - limit) // delta), 0), dtype)
        steps = steps if delta == 1 else self.add(Mul(), steps, delta)
        return self.add(Add(), steps, start) if start else steps

    def positions(self, shape: Shape, rank: int, dtype: str) -> list[Tensor]:
        """The index along each of the leading axes of a tensor of this rank, shaped to broadcast."""
        return [self.along(self.counting(extent, dtype), axis, rank) for axis, extent in enumerate(shape)]

    def row_numbers(self, shape: Shape, coordinates: Sequence[Tensor]) -> Tensor:
        """Row-major positions, from a tensor of indices for each of a shape's leading axes."""
        rows = self.checked(coordinates[0], shape[0])
        for extent, coordinate in zip(shape[1 : len(coordinates)], coordinates[1:], strict=True):
            rows = self.affine(rows, extent, self.checked(coordinate, extent))
        return rows

    def rows_at(self, x: Tensor, axes: int, numbers: Tensor) -> Tensor:
        """By their row-major positions within some leading axes."""
        return self.add(Gather(0), self.reshape(x, (math.prod(x.shape[:axes]), *x.shape[axes:])), numbers)

    def picked(self, x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
        """As numpy's `x[i, j, ...]`."""
        return self.rows_at(x, len(coordinates), self.row_numbers(x.shape, coordinates))

    def gather_nd(self, x: Tensor, indices: Tensor, batch_axes: int = 0) -> Tensor:
        batches = self.positions(indices.shape[:batch_axes], indices.rank - 1, indices.dtype)
        return self.picked(x, [*batches, *self.unstack(indices, indices.rank - 1)])

    def combine(self, x: Tensor, axes: Axes, combiner: Combiner) -> Tensor:
        """The reduced axes stay, with extent 1."""
        if x.dtype == DType.bool_:
            return self.cast(self.combine(self.cast(x, "uint8"), axes, combiner), "bool")
        return self.add(Reduce(combiner, axes), x) if axes else x

    def mean(self, x: Tensor, axes: Axes) -> Tensor:
        """Of real numbers or plain integers, whose mean is rounded towards zero."""
        if x.dtype == DType.float32:
            return self.add(Mean(axes), x) if axes else x
        total = self.combine(x if x.dtype.bits == 64 else self.cast(x, "int64"), axes, "sum")  # it may not fit
        return self.cast(self.add(Div(), total, math.prod(x.shape[axis] for axis in axes)), x.dtype)

    def local_response(self, x: Tensor, axis: int, size: int, alpha: float, beta: float, bias: float) -> Tensor:
        """The axis stands in for the width of an image, so that a pooling sums each element's neighbours along it."""
        image = (1, math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
        window = Pool("sum", (1, size), Sliding(pads=((0, 0), halves(size - 1))))
        near = self.reshape(self.add(window, self.reshape(self.add(Mul(), x, x), image)), x.shape)
        return self.add(Mul(), x, self.add(Pow(), self.affine(near, alpha, bias), -beta))
