"""Narrow weights: float32 constants that are held, and stored in a library, in the few bits that their file has."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from opkiln.schedules.dtypes import DType
from opkiln.schedules.keys import Keyed
from opkiln.schedules.sizes import ceil_div

LEAST_ENCODED = 4096  # elements; fewer are not worth decoding at run time
_SHORTEST_BLOCK = 16  # shorter ones would spend as many bytes on scales as on levels

Stored = Callable[[], np.ndarray]


@dataclass(frozen=True)
class Encoding(Keyed, key="Encoding(dtype, bits, block, scales, zero_points)"):
    """A product's weights as 16-bit floats, or as unsigned levels of `bits` that stand for (level - zero) * scale.

    Each column has a scale for each `block` of its depth, which divides the depth's last axis.
    """

    dtype: DType  # uint8 for levels
    bits: int = 16
    block: int = 0
    scales: DType | None = None
    zero_points: DType | None = None  # without any, the zero is `middle`

    @property
    def middle(self) -> int:
        return 2 ** (self.bits - 1)


class EncodedArray(NDArrayOperatorsMixin):
    """Acts as the float32 array that it stands for, and decodes itself whenever numpy needs the values.

    Transposing, reshaping, `take` and concatenating give another, as long as each scale still covers a box.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, stored: Stored, shape: Sequence[int], kind: DType, bits: int, scaling: Scaling | None) -> None:
        """`stored` makes the floats or the levels, which therefore need not be kept unpacked or rearranged."""
        self.stored, self.shape, self.kind, self.bits, self.scaling = stored, tuple(shape), kind, bits, scaling
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize

    @property
    def stored_bytes(self) -> int:
        return self.size * self.bits // 8 + (self.scaling.scales.nbytes if self.scaling else 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.array(self.stored(), np.float32, order="C")  # a lone level may come as a scalar
        if scaling := self.scaling:
            values -= scaling.spread(scaling.zero_points, self.shape)
            with np.errstate(all="ignore"):
                values *= scaling.spread(scaling.scales, self.shape)
        return values if dtype is None else values.astype(dtype, copy=False)

    def __array_function__(self, function: Any, types: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
        if function is np.concatenate and (joined := _joined(*arguments, **keywords)) is not None:
            return joined
        return function(*_decoded(arguments), **{name: _decoded(value) for name, value in keywords.items()})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *operands: Any, **keywords: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), operands, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def _moved(self, move: methodcaller, shape: Sequence[int], scaling: Scaling | None) -> Any:
        if (self.scaling and not scaling) or not math.prod(shape):
            return move(np.asarray(self))
        moved = EncodedArray(partial(_after, self.stored, move), shape, self.kind, self.bits, scaling)
        return moved if moved.size >= LEAST_ENCODED else np.asarray(moved)

    def transpose(self, *axes: Any) -> Any:
        order = [axis % self.ndim for axis in np.ravel(axes).astype(int)] or range(self.ndim)[::-1]
        move, shape = methodcaller("transpose", tuple(order)), [self.shape[axis] for axis in order]
        return self._moved(move, shape, self.scaling and self.scaling.moved(move, [self.scaling.box[i] for i in order]))

    def reshape(self, *extents: Any) -> Any:
        shape = np.broadcast_to(0, self.shape).reshape(*extents).shape
        scaling = self.scaling and self.scaling.reshaped(self.shape, shape)
        return self._moved(methodcaller("reshape", shape), shape, scaling)

    def take(self, indices: Any, axis: int | None = None, **options: Any) -> Any:
        if axis is None or np.ndim(indices) != 1:
            return np.asarray(self).take(indices, axis, **options)
        axis, indices = axis % self.ndim, np.arange(self.shape[axis]).take(indices, **options)
        shape = (*self.shape[:axis], len(indices), *self.shape[axis + 1 :])
        scaling = self.scaling and self.scaling.taken(indices, axis)
        return self._moved(methodcaller("take", indices, axis), shape, scaling)

    def encoding(self, run: int) -> Encoding | None:
        """For weights of [groups, depth, columns] whose depth is runs of that length, if kernels can decode them."""
        if not (scaling := self.scaling):
            return Encoding(self.kind) if _are_finite(self.stored()) else None
        block = run if scaling.box[1] >= self.shape[1] else math.gcd(scaling.box[1], run)
        if block < _SHORTEST_BLOCK:
            return None
        bits, zeros = self.bits if block * self.bits % 32 == 0 else 8, scaling.zero_points
        zero_type = None if (zeros == 2 ** (bits - 1)).all() else narrowest(zeros, DType.uint8)
        return Encoding(self.kind, bits, block, narrowest(scaling.scales, DType.float16), zero_type)

    def by_block(self, block: int) -> list[np.ndarray]:
        """The scales and the zero points of [groups, depth, columns], for each block of the depth."""
        assert self.scaling
        picks = [
            np.arange(0, n, step) // side
            for n, step, side in zip(self.shape, (1, block, 1), self.scaling.box, strict=True)
        ]
        return [each[np.ix_(*picks)] for each in (self.scaling.scales, self.scaling.zero_points)]


@dataclass(frozen=True, eq=False)
class Scaling:
    """A float32 scale and zero point for each box of levels. The last box along an axis may be short."""

    scales: np.ndarray
    zero_points: np.ndarray
    box: tuple[int, ...]

    def spread(self, values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """So that they broadcast against the levels."""
        for axis, (side, extent) in enumerate(zip(self.box, shape, strict=True)):
            if 1 < side < extent:
                values = values.take(np.arange(extent) // side, axis)
        return values

    def moved(self, move: methodcaller, box: Sequence[int]) -> Scaling:
        return Scaling(move(self.scales), move(self.zero_points), tuple(box))

    def taken(self, indices: np.ndarray, axis: int) -> Scaling | None:
        boxes = indices // self.box[axis]
        side = max(1, int(np.gcd.reduce(np.flatnonzero(np.diff(boxes)) + 1)) or len(indices))
        if side < min(self.box[axis], len(indices)):
            return None
        return self.moved(methodcaller("take", boxes[::side], axis), (*self.box[:axis], side, *self.box[axis + 1 :]))

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> Scaling | None:
        """Axes are matched from the last on. Those that merge must have boxes that are stretches of the merged axis."""
        axes, box = [(n, min(side, n)) for n, side in zip(old, self.box, strict=True) if n > 1], list[int]()
        length = stretch = 1  # of what is left of the merged axes
        for extent in reversed(new):
            while length % extent:
                n, side = axes.pop()
                if length % stretch or (side > 1 and stretch < length):
                    return None
                length, stretch = length * n, stretch * side
            if stretch % extent and extent % stretch and extent < length:
                return None
            box.insert(0, min(stretch, extent))
            length, stretch = length // extent, max(stretch // extent, 1)
        return self.moved(methodcaller("reshape", [ceil_div(n, side) for n, side in zip(new, box, strict=True)]), box)


def as_held(values: Any, dtype: str | None = None, order: Any = None) -> Any:
    """`np.asarray`, for the data of a constant. It leaves float32 encoded."""
    is_kept = isinstance(values, EncodedArray) and dtype in (None, DType.float32)
    return values if is_kept else np.asarray(values, dtype, order)


def encoded_floats(values: np.ndarray) -> Any:
    """The float32 of 16-bit floats."""
    return _if_large(EncodedArray(partial(np.asarray, values), values.shape, DType.of_array(values), 16, None))


def encoded_levels(levels: np.ndarray, scales: np.ndarray, zero_points: np.ndarray, box: Sequence[int]) -> Any:
    """The float32 that bytes stand for, with a scale for each box. Those of only 4 or 2 bits are kept in as few.

    The levels may also be encoded themselves, if `are_bare_levels` holds.
    """
    if isinstance(levels, EncodedArray) and levels.scaling:
        zero_points = np.asarray(zero_points, np.float32) + levels.scaling.zero_points.item()
        return _scaled(levels.stored, levels.shape, levels.bits, scales, zero_points, box)
    is_signed, ends = levels.dtype == np.int8, (int(levels.min(initial=0)), int(levels.max(initial=0)))
    bits = next(bits for bits in (2, 4, 8) if max(~ends[0], ends[1]) < 2 ** (bits - is_signed))
    middle = is_signed * 2 ** (bits - 1)
    zero_points = np.asarray(zero_points, np.float32) + middle
    return _scaled(partial(_unsigned, levels, middle), levels.shape, bits, scales, zero_points, box)


def encoded_nibbles(packed: np.ndarray, shape: Sequence[int], is_signed: bool) -> Any:
    """The float32 of 4-bit integers, which follow each other through all axes."""
    stored, zero_point = partial(_nibbles, packed, shape, is_signed), np.array(8 * is_signed)
    return _scaled(stored, shape, 4, np.array(1), zero_point, shape)


def are_bare_levels(values: Any) -> bool:
    """Whether they are encoded, and no scale has been applied to them."""
    scaling = values.scaling if isinstance(values, EncodedArray) else None
    return bool(scaling and scaling.scales.size == 1 and scaling.scales.item() == 1)


def encoded_fields(packed: np.ndarray, bits: int, scales: np.ndarray, zero_points: np.ndarray, size: int) -> Any:
    """The same for levels that are packed along the last axis, in blocks of that size."""
    shape, box = (*packed.shape[:-1], packed.shape[-1] * 8 // bits), (*[1] * (packed.ndim - 1), size)
    return _scaled(partial(unpacked, packed, bits), shape, bits, scales, zero_points, box)


def unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, with each byte's lowest bits first."""
    fields = np.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _scaled(
    stored: Stored, shape: Sequence[int], bits: int, scales: np.ndarray, zero_points: np.ndarray, box: Sequence[int]
) -> Any:
    box = tuple(max(1, min(side, extent)) for side, extent in zip(box, shape, strict=True))
    boxes = [ceil_div(extent, side) for extent, side in zip(shape, box, strict=True)]
    scales, zero_points = (np.broadcast_to(np.asarray(each, np.float32), boxes) for each in (scales, zero_points))
    return _if_large(EncodedArray(stored, shape, DType.uint8, bits, Scaling(scales, zero_points, box)))


def _if_large(array: EncodedArray) -> Any:
    return array if array.size >= LEAST_ENCODED and array.ndim > 1 else np.asarray(array)


def _unsigned(levels: np.ndarray, middle: int) -> np.ndarray:
    return levels.view(np.uint8) + np.uint8(middle) if middle else levels


def _nibbles(packed: np.ndarray, shape: Sequence[int], is_signed: bool) -> np.ndarray:
    return unpacked(packed ^ np.uint8(0x88 * is_signed), 4)[: math.prod(shape)].reshape(shape)


def _after(stored: Stored, move: methodcaller) -> np.ndarray:
    return move(stored())


def _decoded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_decoded, value))
    return np.asarray(value) if isinstance(value, EncodedArray) else value


def _joined(parts: Sequence[Any], axis: int | None = 0, **options: Any) -> EncodedArray | None:
    if axis is None or options or not all(isinstance(part, EncodedArray) for part in parts):
        return None
    first, scaling = parts[0], None
    if len({(part.kind, part.bits, part.scaling and part.scaling.box) for part in parts}) > 1:
        return None
    if first.scaling:
        if any(part.shape[axis] % part.scaling.box[axis] for part in parts):
            return None
        pairs = zip(*((part.scaling.scales, part.scaling.zero_points) for part in parts), strict=True)
        scales, zero_points = (np.concatenate(each, axis) for each in pairs)
        scaling = Scaling(scales, zero_points, first.scaling.box)
    shape = list(first.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return EncodedArray(partial(_stored_together, parts, axis), shape, first.kind, first.bits, scaling)


def _stored_together(parts: Sequence[EncodedArray], axis: int) -> np.ndarray:
    return np.concatenate([part.stored() for part in parts], axis)


def _are_finite(halves: np.ndarray) -> bool:
    """By their bits, since numpy computes on 16-bit floats one at a time."""
    infinity = np.array(np.inf, halves.dtype).view(np.uint16)
    return bool((halves.view(np.uint16) & 0x7FFF).max() < infinity)


def narrowest(values: np.ndarray, dtype: DType) -> DType:
    """That type, if the values are finite and it holds them exactly."""
    with np.errstate(all="ignore"):
        return dtype if np.isfinite(values).all() and (values.astype(dtype) == values).all() else DType.float32
