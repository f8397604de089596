"""Operators that change an image's size: resizing, and the transposed convolution."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.ops.arithmetic import Cast, Clamp, Mul, Sub
from opkiln.codegen.ops.base import Indexed, Op, Order, Type, permuted, require, same_elements, with_extent
from opkiln.codegen.ops.functions import Ceil, Floor, Round
from opkiln.codegen.ops.logic import Compare, Div, Minimum, Where
from opkiln.codegen.ops.movement import Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose
from opkiln.codegen.ops.positions import LONGEST_TABLE, Positions
from opkiln.codegen.ops.products import Conv, Product
from opkiln.codegen.ops.quantized import (
    at_scale_of,
    centered,
    centered_values,
    requantize,
    requantized,
    scale_ratio,
)
from opkiln.codegen.ops.run_time_sizes import size_beside
from opkiln.codegen.ops.windows import Pair, Sliding
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.limits import Limit
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sizes import Shape, Size, exact_quotient, is_open, most, open_sizes, require_fixed

Step = tuple[Any, ...]  # an elementwise operator, and any number that is its second input

_WEIGHT_BITS = 22  # shared by the interpolated axes, so that a 9-bit value times all weights fits int32


@dataclass(frozen=True)
class Ratio:
    """Two sizes, divided in float32. It may stand for a step's number, as an open size may."""

    numerator: Size
    denominator: Size


def ratio(numerator: Size, denominator: Size) -> Any:
    """A float32 if it is the same in every call."""
    if is_open(numerator, denominator):
        for parts in ((exact_quotient(numerator, denominator), 1), (1, exact_quotient(denominator, numerator or 1))):
            if numerator and None not in parts and not is_open(*parts):
                return np.float32(parts[0]) / np.float32(parts[1])
        return Ratio(numerator, denominator)
    return np.float32(numerator) / np.float32(denominator)


@dataclass(frozen=True, repr=False)
class Sampling:
    """Where along one axis of the input each output element lies. Coordinates outside the axis take its edge."""

    extent: Size
    linear: bool = False  # blend the two neighbours; otherwise the coordinates are already whole numbers
    steps: tuple[Step, ...] | None = None  # which give them, so that a long or open axis needs no table
    stored: bytes = b""  # the coordinates in float64, which are hashed once this way

    @classmethod
    def of(cls, coordinates: Any, linear: bool = False) -> "Sampling":
        return cls(len(coordinates), linear, stored=np.asarray(coordinates, np.float64).tobytes())

    @classmethod
    def by_steps(cls, extent: Size, steps: Sequence[Step], linear: bool = False) -> "Sampling":
        """From each output's index in float32."""
        return cls(extent, linear, tuple(steps))

    @cached_property
    def coordinates(self) -> np.ndarray:
        if self.steps is None:
            return np.frombuffer(self.stored)
        graph = Graph()
        graph.outputs["coordinates"] = _stepped(graph, constant(np.arange(self.extent), "float32"), self.steps)
        return graph.reference({})["coordinates"].astype(np.float64)

    def neighbours(self, extent: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The index before and the index after each coordinate, and the share of the one after."""
        inside = np.clip(self.coordinates, 0, extent - 1)
        share = np.where(inside % 1, inside % 1, 0.5)  # as in `_blending`
        return np.floor(inside).astype(np.int32), np.ceil(inside).astype(np.int32), share

    def inside(self, graph: Graph, x: Tensor, axis: int) -> Tensor:
        """The coordinates within an axis of `x`, as float64."""
        if self.steps is not None and (open_sizes(self) or self.extent > LONGEST_TABLE):
            indices = graph.add(Positions((self.extent,), (1,)), constant(0, "int32") if is_open(self.extent) else x)
            coordinates = _stepped(graph, indices, [(Cast("float32"),), *self.steps, (Cast("float64"),)])
        else:
            coordinates = constant(self.coordinates)
        last = x.shape[axis] - 1
        return _stepped(graph, coordinates, [(Clamp(0),), (Minimum(), last)] if is_open(last) else [(Clamp(0, last),)])

    def __repr__(self) -> str:
        return f"{'linear' if self.linear else 'nearest'}[{self.extent}]"


def _stepped(graph: Graph, x: Tensor, steps: Sequence[Step]) -> Tensor:
    def operand(number: Any) -> Tensor:
        if isinstance(number, Ratio):
            return graph.add(Div(), operand(number.numerator), operand(number.denominator))
        return size_beside(graph, x, number, x.dtype)

    for op, *numbers in steps:
        x = graph.add(op, x, *map(operand, numbers))
    return x


def _blending(graph: Graph, coordinates: Callable[[], Tensor], unit: int, dtype: str) -> list[Tensor]:
    """`Interpolate`'s indices and weights. Each row starts from coordinates of its own, which makes it one kernel."""

    def share() -> Tensor:
        inside = coordinates()
        part = graph.add(Sub(), inside, graph.add(Floor(), inside))
        # An element that is taken twice gets two halves, since a share of 0 would make an infinity NaN.
        part = graph.add(Where(), graph.add(Compare("eq"), part, constant(0.0)), constant(0.5), part)
        return _stepped(graph, part, [(Mul(), unit), (Round(),)]) if dtype == "int32" else part

    def stacked(kind: str, *rows: Tensor) -> Tensor:
        joined = graph.add(Concat(0), *(graph.add(Cast(kind, fits=True), row) for row in rows))
        return graph.add(Reshape((2, rows[0].size)), joined)

    return [
        stacked("int32", graph.add(Floor(), coordinates()), graph.add(Ceil(), coordinates())),
        stacked(dtype, graph.add(Sub(), constant(unit, "float64"), share()), share()),
    ]


class Resize(Op):
    """One sampling for each axis, or None where the axis stays. Quantized, the weights are fixed-point integers."""

    samplings: tuple[Sampling | None, ...]
    rescales = True

    def infer(self, x: Tensor) -> Type:
        require(len(self.samplings) == x.rank and x.size, f"cannot resize {x.shape} along {len(self.samplings)} axes")
        require(not self._blended() or x.dtype == "float32" or x.quant, f"cannot interpolate {x.dtype}")
        pairs = zip(x.shape, self.samplings, strict=True)
        return same_elements(x, [sampling.extent if sampling else extent for extent, sampling in pairs])

    def limits(self, node: Node) -> Iterator[Limit]:
        for extent, sampling in zip(node.inputs[0].shape, self.samplings, strict=True):
            for size in (extent, sampling.extent) if sampling else ():
                yield Limit("the length of a resized axis", size, 1)

    def _blended(self) -> int:
        return sum(sampling.linear for sampling in self.samplings if sampling)

    def _unit(self, x: Tensor) -> int:
        """What the two weights along an axis add up to."""
        return 2 ** (_WEIGHT_BITS // self._blended()) if x.quant and self._blended() else 1

    def _multiplier(self, node: Node) -> np.float32:
        (x,) = node.inputs
        return scale_ratio(x, node.output) / np.float32(self._unit(x) ** self._blended())

    def reference(self, node: Node, values: np.ndarray) -> np.ndarray:
        (x,) = node.inputs
        unit = self._unit(x)
        values = centered_values(values, x) if x.quant else values
        for axis, sampling in enumerate(self.samplings):
            if sampling is None:
                continue
            before, after, share = sampling.neighbours(x.shape[axis])
            share = (np.rint(share * unit) if x.quant else share).reshape(-1, *[1] * (x.rank - 1 - axis))
            near, far = values.take(before, axis), values.take(after, axis)
            values = near * (unit - share) + far * share if sampling.linear else near
        return requantize(values, self._multiplier(node), node.output) if x.quant else values

    def expand(self, graph: Graph, node: Node) -> Tensor:
        (x,), y = node.inputs, node.output
        unit, weight_type = self._unit(x), "int32" if x.quant else "float32"
        result = centered(graph, x) if x.quant and self._blended() else x
        # Inner axes go first: that leaves the largest step with the longest contiguous runs.
        for axis, sampling in reversed(list(enumerate(self.samplings))):
            if sampling is None:
                continue
            inside = partial(sampling.inside, graph, x, axis)
            if sampling.linear:
                result = graph.add(Interpolate(axis), result, *_blending(graph, inside, unit, weight_type))
            else:
                result = graph.add(Gather(axis), result, graph.add(Cast("int32", fits=True), inside()))
        if x.quant and self._blended():
            return requantized(graph, result, self._multiplier(node), y)
        return at_scale_of(graph, result, y)

    @property
    def selects(self) -> bool:
        return not self._blended()

    def keeps_channels_apart(self, node: Node) -> bool:
        return self.samplings[-1] is None

    def in_order(self, node: Node, order: Order) -> Op:
        return Resize(permuted(self.samplings, order))


class Interpolate(Indexed, key="Interpolate(axis)"):
    """(x, indices, weights), both [taps, extent] -> weighted sums along the axis, in the weights' type."""

    axis: int

    def infer(self, x: Tensor, indices: Tensor, weights: Tensor) -> Type:
        return Type(with_extent(x.shape, self.axis, indices.shape[1]), weights.dtype)

    def reference(self, node: Node, x: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        weights = weights.astype(np.float64).reshape(*weights.shape, *[1] * (x.ndim - 1 - self.axis))
        return (x.take(indices, self.axis) * weights).sum(self.axis)

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        x, indices, weights = operands
        terms = []
        for tap in range(shapes[1][0]):
            weight = weights(tap, index[self.axis])
            position = tirx.min(tirx.max(indices(tap, index[self.axis]), 0), shapes[0][self.axis] - 1)
            value = x(*index[: self.axis], position, *index[self.axis + 1 :])
            terms.append(value.astype(DType.of(weight)) * weight)
        return sum(terms[1:], terms[0])

    def carried_axes(self, rank: int) -> int:
        return rank - 1 - self.axis


def _arranged(graph: Graph, x: Tensor, *steps: Op) -> Tensor:
    return reduce(lambda x, op: graph.add(op, x), steps, x)


class ConvTranspose(Product):
    """x is [batch, height, width, channels] and w is [outputs, height, width, channels / groups].

    Input pixel i adds tap t into output pixel i * stride + t * dilation. The pads are then cut off the result, and
    `output_padding` is added at its bottom and right.
    """

    sliding: Sliding = Sliding()
    groups: int = 1
    output_padding: Pair = (0, 0)
    reads_images = True

    def _output_size(self, image: Shape, size: Shape) -> Shape:
        strides, dilations, pads = self.sliding.strides, self.sliding.dilations, self.sliding.pads
        require_fixed("for the pads of a transposed convolution", *pads[0], *pads[1])
        require(
            min(*strides, *dilations, *size, *map(most, image)) >= 1, "strides, dilations and sizes must be at least 1"
        )
        reach = [(image[i] - 1) * strides[i] + (size[i] - 1) * dilations[i] + 1 for i in range(2)]
        return tuple(reach[i] - sum(pads[i]) + self.output_padding[i] for i in range(2))

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Type:
        require(x.rank == w.rank == 4, f"weights {w.shape} do not fit {x.shape}")
        Conv(groups=self.groups).infer(Tensor(x.name, (1, *w.shape[1:3], x.shape[3]), x.dtype, x.quant), w, bias)
        size = self._output_size(x.shape[1:3], w.shape[1:3])
        require(min(map(most, size)) >= 1, f"pads {self.sliding.pads} leave no output")
        return self.result((x.shape[0], *size, w.shape[0]), x, w)

    def limits(self, node: Node) -> Iterator[Limit]:
        for size in (*node.inputs[0].shape[1:3], *node.output.shape[1:3]):
            yield Limit("a side of a transposed convolution's image", size, 1)

    def multiply_adds(self, node: Node) -> Size:
        return math.prod(node.inputs[0].shape[:3]) * node.inputs[1].size  # every weight meets each pixel once

    def multiply(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        size = self._output_size(x.shape[1:3], w.shape[1:3])
        pixels, grouped = x.reshape(*x.shape[:3], self.groups, w.shape[3]), w.reshape(self.groups, -1, *w.shape[1:])
        total = np.zeros((x.shape[0], *size, w.shape[0]), x.dtype)
        for tap in np.ndindex(*w.shape[1:3]):
            rows, columns = (
                np.arange(x.shape[1 + i]) * self.sliding.strides[i]
                + (tap[i] * self.sliding.dilations[i] - self.sliding.pads[i][0])
                for i in range(2)
            )
            in_rows, in_columns = (rows >= 0) & (rows < size[0]), (columns >= 0) & (columns < size[1])
            added = np.einsum("nhwgc,goc->nhwgo", pixels, grouped[:, :, tap[0], tap[1]], optimize=True)
            added = added.reshape(*x.shape[:3], w.shape[0])[:, in_rows][:, :, in_columns]
            total[:, rows[in_rows, None], columns[in_columns]] += added
        return total

    def expand(self, graph: Graph, node: Node) -> Tensor:
        """Convolutions compute each phase of the stride as channels of its own, which are then interleaved."""
        (x, w, *bias), strides = node.inputs, self.sliding.strides
        if not x.dtype.is_float and (with_bare_product := super().expand(graph, node)) is not None:
            return with_bare_product
        taps = [self._taps_by_phase(w, i) for i in range(2)]
        pads, starts = [], []
        for i in range(2):
            cut, length = self.sliding.pads[i][0], taps[i].shape[1]
            first = min(cut // strides[i], length - 1)
            last = (cut + node.output.shape[1 + i] - 1) // strides[i]
            pads.append((length - 1 - first, max(last + 1 - x.shape[1 + i], 0)))
            starts.append(cut - first * strides[i])
        # Integers fill the gaps in a phase with zero weights. In floats those would spread a NaN or an infinity.
        down, across = (_runs(taps[i], w.shape[1 + i]) if x.dtype.is_float else [taps[i]] for i in range(2))
        if len(down) * len(across) > 1:  # each reads its part of one padded image
            x, pads = graph.add(Pad(((0, 0), *pads, (0, 0))), x), [(0, 0), (0, 0)]
        lines = [[self._phases(graph, x, w, (rows, columns), pads, *bias) for columns in across] for rows in down]
        phases = _joined(graph, 4, [_joined(graph, 5, line) for line in lines])
        batch, height, width = phases.shape[:3]
        return _arranged(
            graph,
            phases,
            Transpose((0, 1, 4, 2, 5, 3, 6)),
            Reshape((batch, height * strides[0], width * strides[1], w.shape[0])),
            *(Slice(1 + i, starts[i], node.output.shape[1 + i]) for i in range(2)),
        )

    def _taps_by_phase(self, w: Tensor, axis: int) -> np.ndarray:
        """For each phase, the tap that each pixel of its window meets. A gap has the index past the last tap."""
        size, stride, dilation = w.shape[1 + axis], self.sliding.strides[axis], self.sliding.dilations[axis]
        offsets = np.arange((size - 1) * dilation // stride, -1, -1) * stride + np.arange(stride)[:, None]
        return np.where(offsets % dilation, size, np.minimum(offsets // dilation, size))

    def _phases(
        self, graph: Graph, x: Tensor, w: Tensor, taps: Sequence[np.ndarray], pads: Sequence[Pair], *bias: Tensor
    ) -> Tensor:
        """As [batch, height, width, groups, row phases, column phases, outputs / groups]."""
        image = [x.shape[1 + i] + sum(pads[i]) + 1 - taps[i].shape[1] for i in range(2)]
        shape = (x.shape[0], *image, self.groups, len(taps[0]), len(taps[1]), w.shape[0] // self.groups)
        used = [np.flatnonzero((taps[i] < w.shape[1 + i]).any(0)) for i in range(2)]
        biases = [graph.add(Reshape((self.groups, 1, 1, shape[-1])), each) for each in bias]
        if not (used[0].size and used[1].size):
            return graph.add(Broadcast(shape), biases[0] if bias else constant(0, x.dtype))
        if x.dtype.is_integer:
            used = [np.arange(each.shape[1]) for each in taps]
        for i in range(2):
            if unread := int(taps[i].shape[1] - 1 - np.ptp(used[i])):
                x = graph.add(Slice(1 + i, int(used[i][0]), x.shape[1 + i] - unread), x)
        down, across = (int(each[1] - each[0]) if each.size > 1 else 1 for each in used)
        weights = self._weights_by_phase(graph, w, [taps[i][:, used[i]] for i in range(2)])
        sliding = Sliding(dilations=(down, across), pads=(pads[0], pads[1]))
        repeats = constant(np.zeros(math.prod(shape[4:6])), "int32")  # unlike a broadcast, this is folded
        biases = [_arranged(graph, graph.add(Gather(1), each, repeats), Reshape(weights.shape[:1])) for each in biases]
        return graph.add(Reshape(shape), graph.add(Conv(sliding, self.groups), x, weights, *biases))

    def _weights_by_phase(self, graph: Graph, w: Tensor, taps: Sequence[np.ndarray]) -> Tensor:
        """As [groups * row phases * column phases * outputs / groups, rows, columns, channels / groups]."""
        outputs, *_, channels = w.shape
        w = graph.add(Pad(((0, 0), (0, 1), (0, 1), (0, 0))), w)  # a zero tap, for gaps
        for i in (1, 0):
            w = graph.add(Gather(1 + i), w, constant(taps[i], "int32"))
        _, row_phases, rows, column_phases, columns, _ = w.shape
        return _arranged(
            graph,
            w,
            Reshape((self.groups, outputs // self.groups, *w.shape[1:])),
            Transpose((0, 2, 4, 1, 3, 5, 6)),
            Reshape((outputs * row_phases * column_phases, rows, columns, channels)),
        )


def _runs(taps: np.ndarray, gap: int) -> list[np.ndarray]:
    """Neighbouring phases whose gaps lie in the same places."""
    return np.split(taps, 1 + np.flatnonzero(np.diff(taps == gap, axis=0).any(1)))


def _joined(graph: Graph, axis: int, parts: Sequence[Tensor]) -> Tensor:
    return graph.add(Concat(axis), *parts) if len(parts) > 1 else parts[0]
