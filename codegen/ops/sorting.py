"""The primitives of a merge sort of rows, in which every element of every merge is found on its own.

What is sorted are int64 entries, the largest first. The low half of one counts down with an element's index, so the
earlier of two equal elements wins. The high half is the element's key if that has 32 bits; wider keys are looked up.
"""

from collections.abc import Sequence

import numpy as np

from opkiln.codegen.graph import Node, Tensor
from opkiln.codegen.ops.base import Elementwise, Indexed, Type
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import Names, named
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sizes import Shape, ceil_div, is_open

_FIRST = 2**31 - 1  # the low half of the entry for index 0
NO_ENTRY = -(2**63)  # fills up a block or a run, and loses to every entry


def _wide_types(dtype: DType) -> tuple[DType, DType]:
    """That of its keys, and the float of that width."""
    return (DType.int64, DType.float64) if dtype.bits == 64 else (DType.int32, DType.float32)


def _index_of(entry: Expr) -> Expr:
    return (entry & tirx.const(_FIRST, "int64")).astype("int32") ^ tirx.const(_FIRST, "int32")


def _indices_of(entries: np.ndarray) -> np.ndarray:
    return _FIRST - (entries & _FIRST)


def _if_present(present: Expr, value: Expr) -> Expr:
    """The value must read no memory itself. TVM would drop a clamp that `present` implies, and still do the load."""
    return tirx.Select(present, value, tirx.min_value("int64"))


class SortKey(Elementwise, key="SortKey(reverse)"):
    """Signed integers in the order of the values, or the opposite. NaN is above infinity, and -0 equals +0."""

    reverse: bool = False

    def infer(self, x: Tensor) -> Type:
        return Type(x.shape, _wide_types(x.dtype)[0])

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        dtype, real = _wide_types(source := DType(x.dtype.name))
        if source.is_float:
            size = np.abs(x).astype(real).view(dtype)
            keys = np.where(np.isnan(x), dtype.limits[1], np.where(np.signbit(x), -size, size))
        else:
            keys = x.astype(dtype) ^ (dtype.limits[0] if source.limits[1] > dtype.limits[1] else 0)
        return ~keys if self.reverse else keys

    def expression(self, x: Expr) -> Expr:
        dtype, real = _wide_types(source := DType.of(x))
        if source.is_float:
            bits, infinity = tirx.reinterpret(dtype, x.astype(real)), int(np.array(np.inf, real).view(dtype))
            size, sign = bits & tirx.max_value(dtype), bits >> tirx.const(dtype.bits - 1, dtype)
            key = tirx.Select(size > tirx.const(infinity, dtype), tirx.max_value(dtype), (size ^ sign) - sign)
        elif source.limits[1] > dtype.limits[1]:
            key = tirx.reinterpret(dtype, x) ^ tirx.min_value(dtype)
        else:
            key = x.astype(dtype)
        return key ^ tirx.const(-1, dtype) if self.reverse else key


class Entries(Indexed, key="Entries(block)"):
    """(keys) -> an entry for each, or (keys, entries of blocks) -> one for each of the `block` keys in those."""

    block: int = 1

    def infer(self, keys: Tensor, blocks: Tensor | None = None) -> Type:
        return Type((keys.shape[0], (blocks or keys).shape[1] * self.block), "int64")

    def reference(self, node: Node, keys: np.ndarray, blocks: np.ndarray | None = None) -> np.ndarray:
        starts = np.indices(keys.shape)[1] if blocks is None else _indices_of(blocks) * self.block
        indices = (starts[..., None] + np.arange(self.block)).reshape(len(keys), -1)
        high = np.take_along_axis(keys, np.minimum(indices, keys.shape[1] - 1), 1).astype(np.int64) << 32
        return np.where(indices < keys.shape[1], high * (keys.dtype == "int32") | _FIRST - indices, NO_ENTRY)

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        (keys, *blocks), (row, column), last = operands, index, shapes[0][1] - 1
        if blocks:
            block = _index_of(blocks[0](row, tirx.truncdiv(column, self.block)))
            column = tirx.min(block, last // self.block + 1) * self.block + tirx.truncmod(column, self.block)
        key = keys(row, tirx.min(column, last) if blocks else column)
        entry = (_FIRST - tirx.convert(column)).astype("int64")
        if DType.of(key) == "int32":
            entry |= key.astype("int64") * tirx.const(2**32, "int64")
        return named(entry, lambda entry: _if_present(column <= last, entry)) if blocks else entry


class EntryIndex(Elementwise, key="EntryIndex"):
    def reference(self, node: Node, entries: np.ndarray) -> np.ndarray:
        return _indices_of(entries)

    def expression(self, entry: Expr) -> Expr:
        return _index_of(entry).astype("int64")


class MergeRuns(Indexed, key="MergeRuns(run, kept)"):
    """(entries), with the keys if they are int64: each two sorted runs of a row give the first `kept` of both."""

    run: int
    kept: int

    def infer(self, entries: Tensor, keys: Tensor | None = None) -> Type:
        rows, length = entries.shape
        if is_open(length) and self.kept < 2 * self.run:  # the last run is filled up, which keeps the size simple
            return Type((rows, ceil_div(length, 2 * self.run) * self.kept), "int64")
        pairs, rest = divmod(length, 2 * self.run)
        return Type((rows, pairs * self.kept + (rest if is_open(rest) else min(rest, self.kept))), "int64")

    def reference(self, node: Node, entries: np.ndarray, keys: np.ndarray | None = None) -> np.ndarray:
        entries = np.pad(entries, ((0, 0), (0, -entries.shape[1] % (2 * self.run))), constant_values=NO_ENTRY)
        ranks = [~entries]
        if keys is not None:
            found = np.take_along_axis(keys, np.minimum(_indices_of(entries), keys.shape[1] - 1), 1)
            ranks.append(~np.where(entries == NO_ENTRY, NO_ENTRY, found))
        pair, place = np.divmod(np.indices(entries.shape)[1], 2 * self.run)
        merged = np.take_along_axis(entries, np.lexsort([*ranks, pair]), 1)
        return merged[:, place[0] < self.kept][:, : node.output.shape[1]]

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        (entries, *keys), (row, column), length = operands, index, shapes[0][1]
        name = (names := Names()).add
        is_ragged = not isinstance(length, int) or length % (2 * self.run)

        def entry(position: Expr) -> Expr:
            value = name(entries(row, tirx.min(tirx.max(position, 0), length - 1)))
            return name(_if_present(position < length, value)) if is_ragged else value

        def key(entry: Expr) -> Expr:
            found = name(keys[0](row, tirx.min(_index_of(entry), shapes[1][1] - 1)))
            return name(_if_present(entry > tirx.min_value("int64"), found))

        def beats(a: Expr, b: Expr) -> Expr:
            if not keys:
                return a > b
            of_a, of_b = key(a), key(b)
            return tirx.Or(of_a > of_b, tirx.And(tirx.EQ(of_a, of_b), a > b))

        # Of the `place` entries before this one, a binary search finds how many are `taken` from the first run.
        place = name(tirx.truncmod(tirx.convert(column), self.kept))
        first = name(tirx.truncdiv(tirx.convert(column), self.kept) * self.run * 2)
        second = name(first + self.run + place)
        taken, most = name(tirx.max(place - self.run, 0)), name(tirx.min(place, self.run))
        for step in reversed(range(min(self.run, self.kept - 1).bit_length())):
            more = name(tirx.min(taken + 2**step, most))
            taken = name(tirx.Select(beats(entry(first + more - 1), entry(second - more)), more, taken))
        a = name(_if_present(taken < self.run, entry(first + taken)))
        b = name(_if_present(place - taken < self.run, entry(second - taken)))
        return names.around(tirx.Select(beats(a, b), a, b))
