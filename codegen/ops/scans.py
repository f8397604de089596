"""Running totals, and the searches in them that tell where the true elements of a mask lie."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.ops.arithmetic import widened
from opkiln.codegen.ops.base import AlongAxis, Elementwise, Indexed, Op, Type, require, same_elements, with_extent
from opkiln.codegen.ops.logic import Where
from opkiln.codegen.ops.movement import Pad, Reshape
from opkiln.codegen.ops.pooling import Reduce
from opkiln.schedules.deferred import tirx
from opkiln.schedules.expressions import Names
from opkiln.schedules.problems import Combiner, Expr, Reader
from opkiln.schedules.sizes import Shape, Size, ceil_div, most

_TAPS = 8  # more would need fewer kernels, and more loads in all
_WORD = 32
_UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_OPERATIONS = {"sum": "Add", "prod": "Mul", "max": "Max", "min": "Min"}


class Cumulative(AlongAxis):
    """(x) -> each element combined with all before it. (x, groups) begins anew with each run of one group number."""

    combiner: Combiner

    def infer(self, x: Tensor, groups: Tensor | None = None) -> Type:
        require(x.dtype != "bool" and x.quant is None, f"cannot accumulate {x}")
        return same_elements(x, x.shape)

    def reference(self, node: Node, x: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        combine, totals = _UFUNCS[self.combiner], np.array(widened(x))
        if groups is None:
            return combine.accumulate(totals, self.axis)
        rows, numbers = (np.moveaxis(each, self.axis, 0) for each in (totals, np.broadcast_to(groups, x.shape)))
        for i in range(1, len(rows)):
            rows[i] = np.where(numbers[i] == numbers[i - 1], combine(rows[i - 1], rows[i]), rows[i])
        return totals

    def expand(self, graph: Graph, node: Node) -> Tensor:
        (x, *groups), distance = node.inputs, 1
        while distance < (extent := most(x.shape[self.axis])):
            step = _CombineEarlier(self.combiner, self.axis, distance, min(_TAPS, ceil_div(extent, distance)))
            x, distance = graph.add(step, x, *groups), distance * _TAPS
        return x


class _CombineEarlier(Indexed, key="CombineEarlier(combiner, axis, distance, taps)"):
    """One round of `Cumulative`: up to `taps` elements that lie `distance` apart, of which the last is its own."""

    combiner: Combiner
    axis: int
    distance: int
    taps: int

    def infer(self, x: Tensor, groups: Tensor | None = None) -> Type:
        return same_elements(x, x.shape)

    def reference(self, node: Node, x: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        total = widened(x)
        places: np.ndarray = np.indices(x.shape, sparse=True)[self.axis]
        for earlier in (places - tap * self.distance for tap in range(1, self.taps)):
            at, counts = np.maximum(earlier, 0).ravel(), earlier >= 0
            counts = counts if groups is None else counts & (groups.take(at, self.axis) == groups)
            total = np.where(counts, _UFUNCS[self.combiner](x.take(at, self.axis), total), total)
        return total

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        (x, *groups), named = operands, (names := Names()).add
        total, place = named(x(*index)), tirx.convert(index[self.axis])
        for back in range(self.distance, self.taps * self.distance, self.distance):
            earlier = with_extent(tuple(index), self.axis, tirx.max(place - back, 0))
            counts = reduce(tirx.And, (tirx.EQ(group(*earlier), group(*index)) for group in groups), place >= back)
            combined = getattr(tirx, _OPERATIONS[self.combiner])(named(x(*earlier)), total)
            total = named(tirx.Select(counts, combined, total))
        return names.around(total)


def _count_up_to(names: Names, ascending: Reader, extent: Expr, limit: Expr, steps: int) -> Expr:
    """How many of the values are at most `limit`. A binary search, which cannot count to 2^steps."""
    count = tirx.const(0, "int32")
    for step in reversed(range(steps)):
        more = names.add(tirx.min(count + 2**step, extent))
        count = names.add(tirx.Select(ascending(tirx.max(more - 1, 0)) <= limit, more, count))
    return count


class CountUpTo(Indexed, key="CountUpTo(steps)"):
    """(ascending, limits) -> for each limit, how many of a vector's fewer than 2^steps values do not exceed it.

    The vector is never empty.
    """

    steps: int

    def infer(self, ascending: Tensor, limits: Tensor) -> Type:
        return Type(limits.shape, "int32")

    def reference(self, node: Node, ascending: np.ndarray, limits: np.ndarray) -> np.ndarray:
        return np.searchsorted(ascending, limits, "right")

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        (ascending, limits), names = operands, Names()
        return names.around(_count_up_to(names, ascending, shapes[0][0], names.add(limits(*index)), self.steps))


def _bit_count(word: Expr) -> Expr:
    return tirx.popcount(word.astype("uint32")).astype("int32")


def _bits(words: np.ndarray) -> np.ndarray:
    return words[..., None] >> np.arange(_WORD) & 1


class _BitCount(Elementwise, key="BitCount"):
    def reference(self, node: Node, words: np.ndarray) -> np.ndarray:
        return _bits(words).sum(-1)

    def expression(self, word: Expr) -> Expr:
        return _bit_count(word)


class TruePositions(Op):
    """The int32 columns of the first `count` true elements in each row of a matrix. Any that are lacking are 0."""

    count: Size

    def infer(self, mask: Tensor) -> Type:
        require(mask.dtype == "bool" and mask.rank == 2, f"{mask} is no matrix of bools")
        return Type((mask.shape[0], self.count), "int32")

    def reference(self, node: Node, mask: np.ndarray) -> np.ndarray:
        positions = np.zeros((len(mask), self.count), np.int32)
        for row, flags in zip(positions, mask, strict=True):
            found = np.flatnonzero(flags)[: self.count]
            row[: len(found)] = found
        return positions

    def expand(self, graph: Graph, node: Node) -> Tensor:
        """The mask becomes bits, so that only one pass reads all of it. There is always a word to search."""
        (mask,) = node.inputs
        rows, length = mask.shape[0], mask.shape[1] // _WORD + 1
        padded = graph.add(Pad(((0, 0), (0, length * _WORD - mask.shape[1]))), mask)
        values = constant((np.uint32(1) << np.arange(_WORD, dtype=np.uint32)).view(np.int32))
        bits = graph.add(Where(), graph.add(Reshape((rows, length, _WORD)), padded), values, constant(0, "int32"))
        words = graph.add(Reshape((rows, length)), graph.add(Reduce("sum", (2,)), bits))
        totals = graph.add(Cumulative(1, "sum"), graph.add(_BitCount(), words))
        return graph.add(_SetBits(self.count, (most(length) - 1).bit_length()), words, totals)


class _SetBits(Indexed, key="SetBits(count, steps)"):
    """(words, their running counts of bits) -> as `TruePositions`. A row has at most 2^steps words."""

    count: Size
    steps: int

    def infer(self, words: Tensor, totals: Tensor) -> Type:
        return Type((words.shape[0], self.count), "int32")

    def reference(self, node: Node, words: np.ndarray, totals: np.ndarray) -> np.ndarray:
        return TruePositions(self.count).reference(node, _bits(words).reshape(len(words), words.shape[1] * _WORD))

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        (words, totals), (row, rank), last = operands, map(tirx.convert, index), shapes[0][1] - 1
        named = (names := Names()).add
        at = _count_up_to(names, lambda column: totals(row, column), last, rank, self.steps)
        word, following = named(words(row, at)), named(totals(row, at) - rank)
        # The wanted bit is the highest from which on the word has `following` bits.
        bit = tirx.const(0, "int32")
        for step in (16, 8, 4, 2, 1):
            above = word.astype("uint32") >> (bit + step).astype("uint32")
            bit = named(tirx.Select(_bit_count(above) >= following, bit + step, bit))
        return names.around(tirx.Select(following > 0, at * _WORD + bit, 0))
