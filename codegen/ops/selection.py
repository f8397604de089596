"""Finding where the largest or smallest elements are. A long axis is first narrowed to its best blocks."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Cast, Clamp, Mul
from opkiln.codegen.ops.base import Op, Order, Type, require, with_extent
from opkiln.codegen.ops.logic import Compare, Mod, Where
from opkiln.codegen.ops.movement import Concat, Pad, Reshape, Slice, Transpose
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.positions import TakeAlong, indices_along
from opkiln.codegen.ops.run_time_sizes import size_beside
from opkiln.codegen.ops.sorting import Entries, EntryIndex, MergeRuns, SortKey
from opkiln.schedules.limits import Limit
from opkiln.schedules.problems import identity
from opkiln.schedules.sizes import Size, is_open, most, rounded_up

End = Literal["max", "min"]

_SEARCHED_BLOCK = 256  # long enough to hide the folding of a vector's lanes at its end
_SORTED_BLOCK = 16  # short, since all of each of the k best blocks is sorted


def _block_extremes(graph: Graph, x: Tensor, combiner: End, block: int) -> Tensor:
    """Along axis 1. The last block may be short."""
    (rows, extent, *inner), parts = x.shape, []
    if is_open(extent):  # whole blocks keep the sizes simple
        extent, loser = rounded_up(extent, block), identity(combiner, x.dtype)
        x = graph.add(Pad(((0, 0), (0, extent - x.shape[1]), *[(0, 0)] * len(inner)), loser), x)
    for start, count, length in ((0, extent // block, block), (extent - extent % block, 1, extent % block)):
        if count * length:
            blocks = graph.add(Reshape((rows, count, length, *inner)), graph.add(Slice(1, start, count * length), x))
            parts.append(graph.add(Reshape((rows, count, *inner)), graph.add(Reduce(combiner, (2,)), blocks)))
    return graph.add(Concat(1), *parts)


class Search(Op):
    """It gives positions along the axis, which no increasing function of the input would change."""

    combiner: End
    axis: int


class ArgExtreme(Search):
    """The int64 index of the first, or the last, largest or smallest element. The axis stays, with extent 1."""

    last: bool = False

    def infer(self, x: Tensor) -> Type:
        shape = Reduce(self.combiner, (self.axis,)).infer(x).shape
        require(x.shape[self.axis], "an empty axis has no extreme")
        return Type(shape, "int64")

    def limits(self, node: Node) -> Iterator[Limit]:
        extent = node.inputs[0].shape[self.axis]
        yield Limit("the length of a searched axis", extent, 1)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        find = np.argmax if self.combiner == "max" else np.argmin
        if self.last:
            return x.shape[self.axis] - 1 - find(np.flip(x, self.axis), self.axis, keepdims=True)
        return find(x, self.axis, keepdims=True)

    def expand(self, graph: Graph, node: Node) -> Tensor:
        (x,) = node.inputs
        extent = x.shape[self.axis]
        if not is_open(extent) and extent >= 8 * _SEARCHED_BLOCK and x.size:
            return graph.add(Reshape(node.output.shape), self._by_blocks(graph, x), like=node.output)
        found = graph.add(Compare("eq"), x, graph.add(Reduce(self.combiner, (self.axis,)), x))
        indices = indices_along(graph, x, self.axis)
        candidates = graph.add(Where(), found, indices, size_beside(graph, x, 0 if self.last else extent - 1, "int32"))
        if x.dtype.is_float:  # a NaN beats every number, so its index is moved past all of theirs
            winning = graph.add(Add(), indices, size_beside(graph, x, extent if self.last else -extent, "int32"))
            candidates = graph.add(Where(), graph.add(Compare("eq"), x, x), candidates, winning)
        index = graph.add(Reduce("max" if self.last else "min", (self.axis,)), candidates)
        index = graph.add(Mod(), index, size_beside(graph, index, extent, "int32"))
        return graph.add(Cast("int64"), index, like=node.output)

    def _by_blocks(self, graph: Graph, x: Tensor) -> Tensor:
        """One pass over the tensor finds the block, and only that is searched."""
        extent, inner = x.shape[self.axis], math.prod(x.shape[self.axis + 1 :])
        x = graph.add(Reshape((math.prod(x.shape[: self.axis]), extent, *[inner] * (inner != 1))), x)
        search = ArgExtreme(self.combiner, 1, self.last)
        block = graph.add(search, _block_extremes(graph, x, self.combiner, _SEARCHED_BLOCK))
        start = graph.add(Mul(), block, constant(_SEARCHED_BLOCK, "int64"))
        start = graph.add(Clamp(0, extent - _SEARCHED_BLOCK), start)  # a short block takes in losers before it
        indices = graph.add(Add(), indices_along(graph, x, 1, _SEARCHED_BLOCK), graph.add(Cast("int32"), start))
        return graph.add(Add(), start, graph.add(search, graph.add(TakeAlong(1), x, indices)))

    def in_order(self, node: Node, order: Order) -> Op:
        return replace(self, axis=order.index(self.axis))


class TopIndices(Search):
    """The int64 indices of the `count` largest or smallest elements, in order.

    NaN counts as larger than any number, and of two equal elements the earlier comes first.
    """

    count: Size

    def infer(self, x: Tensor) -> Type:
        extent = x.shape[self.axis]
        require(most(self.count) >= 0 <= most(extent - self.count), f"cannot take {self.count} of {extent} elements")
        return Type(with_extent(x.shape, self.axis, self.count), "int64")

    def limits(self, node: Node) -> Iterator[Limit]:
        rest = node.inputs[0].shape[self.axis] - self.count
        yield Limit("the number of elements beyond the best", rest)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        if self.combiner == "min":
            order = np.argsort(x, self.axis, kind="stable")
        else:
            backwards = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
            order = x.shape[self.axis] - 1 - np.flip(backwards, self.axis)
        return order.take(np.arange(self.count), self.axis)

    def expand(self, graph: Graph, node: Node) -> Tensor:
        (x,), y = node.inputs, node.output
        if not y.size:
            return constant(np.zeros(y.shape), "int64")
        outer, extent, inner = math.prod(x.shape[: self.axis]), x.shape[self.axis], math.prod(x.shape[self.axis + 1 :])
        swap, x = Transpose((0, 2, 1)), graph.add(Reshape((outer, extent, inner)), x)
        keys = graph.add(SortKey(self.combiner == "min"), graph.add(swap, x))
        entries = self._best_entries(graph, graph.add(Reshape((outer * inner, extent)), keys))
        entries = entries if entries.shape[1] == self.count else graph.add(Slice(1, 0, self.count), entries)
        indices = graph.add(EntryIndex(), entries)
        return graph.add(Reshape(y.shape), graph.add(swap, graph.add(Reshape((outer, inner, self.count)), indices)))

    def _best_entries(self, graph: Graph, keys: Tensor) -> Tensor:
        """The best k elements lie in the k blocks that have the best maxima."""
        if most(keys.shape[1]) >= 1.5 * _SORTED_BLOCK * most(self.count):
            blocks = self._best_entries(graph, _block_extremes(graph, keys, "max", _SORTED_BLOCK))
            entries = graph.add(Entries(_SORTED_BLOCK), keys, blocks)
        else:
            entries = graph.add(Entries(), keys)
        run, is_whole = 1, is_open(keys.shape[1]) and self.count == keys.shape[1]
        while run < most(entries.shape[1]):
            merge = MergeRuns(run, 2 * run if is_whole else min(2 * run, most(self.count)))
            entries, run = graph.add(merge, entries, *[keys] * (keys.dtype == "int64")), merge.kept
        return entries


def is_at(graph: Graph, indices: Tensor, axis: int, extent: int) -> Tensor:
    """True at each of `indices`, whose unit axis grows to `extent`. An index outside it marks nothing."""
    wanted = graph.add(Cast("int32"), graph.add(Clamp(-1, most(extent)), graph.add(Cast("int64"), indices)))
    return graph.add(Compare("eq"), indices_along(graph, indices, axis, extent), wanted)
