"""Operators that move elements and compute nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.ops.base import (
    AlongAxis,
    Indexed,
    Op,
    Order,
    Strided,
    Type,
    View,
    permuted,
    require,
    require_equal,
    same_elements,
    with_extent,
)
from opkiln.schedules.deferred import tirx
from opkiln.schedules.limits import Limit
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sizes import Shape, exact_quotient, is_open, is_positive, least, most


class Reshape(View):
    shape: Shape
    keeps_encoding = True

    def infer(self, x: Tensor) -> Type:
        require_equal([math.prod(self.shape)], [x.size], f"cannot reshape {x.shape} to {self.shape}")
        return same_elements(x, self.shape)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)

    def view(self, source: Strided, shape: Shape) -> Strided | None:
        runs: list[list[int]] = []  # [extent, stride] of each evenly spaced stretch of axes
        for extent, stride in zip(shape, source.strides, strict=True):
            if extent != 1 and runs and runs[-1][1] == extent * stride:
                runs[-1] = [runs[-1][0] * extent, stride]
            elif extent != 1:
                runs.append([extent, stride])
        strides = []
        for extent in self.shape:
            if extent == 1:
                strides.append(0)
                continue
            if (rest := exact_quotient(runs[0][0], extent)) is None:
                return None
            runs[0][0] = rest
            strides.append(runs[0][0] * runs[0][1])
            if runs[0][0] == 1:
                del runs[0]
        return Strided(source.offset, tuple(strides))

    def is_pointwise(self, node: Node) -> bool:
        return self.shape == node.inputs[0].shape

    def keeps_channels_apart(self, node: Node) -> bool:
        return True

    def in_order(self, node: Node, order: Order) -> Op | None:
        return Reshape(permuted(self.shape, order)) if self.is_pointwise(node) else None


class Transpose(View):
    perm: tuple[int, ...]
    keeps_encoding = True

    def infer(self, x: Tensor) -> Type:
        require(sorted(self.perm) == list(range(x.rank)), f"{self.perm} is no order of {x.rank} axes")
        quant = x.quant
        if quant and quant.axis is not None:
            quant = replace(quant, axis=self.perm.index(quant.axis))
        return Type(permuted(x.shape, self.perm), x.dtype, quant)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.perm)

    def view(self, source: Strided, shape: Shape) -> Strided:
        return Strided(source.offset, permuted(source.strides, self.perm))


class Slice(AlongAxis, View):
    """`count` elements along one axis, from `start` on and `step` apart. A split is one of these for each part."""

    start: int
    count: int
    step: int = 1
    keeps_encoding = True

    def infer(self, x: Tensor) -> Type:
        ends = (self.start, self.start + (self.count - 1) * self.step) if self.count else ()
        outside = (most(end) < 0 or least(end - x.shape[self.axis]) >= 0 for end in ends)
        require(not any(outside) or least(self.count) <= 0, f"{self} reaches outside {x.shape}")
        return same_elements(x, with_extent(x.shape, self.axis, self.count))

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return x.take(self.start + self.step * np.arange(self.count), self.axis)

    def view(self, source: Strided, shape: Shape) -> Strided:
        strides = list(source.strides)
        strides[self.axis] *= self.step
        return Strided(source.offset + self.start * source.strides[self.axis], tuple(strides))


class Broadcast(View):
    shape: Shape

    def infer(self, x: Tensor) -> Type:
        last = self.shape[max(len(self.shape) - x.rank, 0) :]
        spread = [new if old == 1 else old for old, new in zip(x.shape, last, strict=False)]
        require(x.rank == len(last), problem := f"cannot broadcast {x.shape} to {self.shape}")
        require_equal(last, spread, problem)
        return same_elements(x, self.shape)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.shape)

    def view(self, source: Strided, shape: Shape) -> Strided:
        kept = (0 if extent == 1 else stride for extent, stride in zip(shape, source.strides, strict=True))
        return Strided(source.offset, (*[0] * (len(self.shape) - len(shape)), *kept))

    def in_order(self, node: Node, order: Order) -> Op:
        return Broadcast(permuted(self.shape, order))


class Concat(AlongAxis):
    """All inputs have the output's type, scale and zero point."""

    moves, is_kernel, keeps_encoding = True, False, True

    def infer(self, *parts: Tensor) -> Type:
        problem, kinds = f"cannot join {', '.join(map(str, parts))}", {(part.dtype, part.rank) for part in parts}
        require(len(kinds) == 1 and self.axis < parts[0].rank, problem)
        for part in parts[1:]:
            require_equal(with_extent(parts[0].shape, self.axis), with_extent(part.shape, self.axis), problem)
        extent = sum(part.shape[self.axis] for part in parts)
        return same_elements(parts[0], with_extent(parts[0].shape, self.axis, extent))

    def reference(self, node: Node, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)


class Pad(Op):
    """`value` is a stored number, so a quantized zero is the zero point."""

    pads: tuple[tuple[int, int], ...]  # before and after each axis; never negative
    value: float = 0
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant"
    moves, is_kernel, is_idle_on_same_type = True, False, True

    def infer(self, x: Tensor) -> Type:
        require(
            len(self.pads) == x.rank and all(most(n) >= 0 for pad in self.pads for n in pad), f"bad pads {self.pads}"
        )
        require(x.size or self.mode == "constant", "an empty tensor has no edge to repeat")
        return same_elements(x, [extent + sum(pad) for extent, pad in zip(x.shape, self.pads, strict=True)])

    def limits(self, node: Node) -> Iterator[Limit]:
        for extent, pads in zip(node.inputs[0].shape, self.pads, strict=True):
            for pad in filter(None, pads):
                yield Limit("the padding", pad)
                if self.mode != "constant" and is_open(extent, *pads):  # it is then copied in one round
                    room = extent - 1 if self.mode == "edge" else extent - pad - (self.mode == "reflect")
                    yield Limit("what is left beside the elements that pad an axis", room)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        if self.mode == "constant":
            return np.pad(x, self.pads, constant_values=np.array(self.value, x.dtype)) if x.ndim else x
        return np.pad(x, self.pads, self.mode)

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        if self.mode == "constant":
            return None
        (x,) = node.inputs
        for axis, pads in enumerate(self.pads):
            x = self._extended(graph, x, axis, *pads)
        return x

    def _extended(self, graph: Graph, x: Tensor, axis: int, before: int, after: int) -> Tensor:
        """Joins slices of `x` to its ends. Pads that are longer than the axis take several rounds."""
        skipped = int(self.mode == "reflect")  # the end itself is not mirrored
        period = x.shape[axis] - skipped
        repeats_ends = self.mode == "edge" or x.shape[axis] == 1

        def part(count: int, is_before: bool) -> Tensor:
            if repeats_ends:
                end = graph.add(Slice(axis, 0 if is_before else extent - 1, 1), x)
                return graph.add(Broadcast(with_extent(x.shape, axis, count)), end)
            if self.mode == "wrap":
                return graph.add(Slice(axis, longest - count if is_before else extent - longest, count), x)
            return graph.add(Slice(axis, count - 1 + skipped if is_before else extent - 1 - skipped, count, -1), x)

        while before or after:
            extent = longest = x.shape[axis]
            head, tail = before, after
            if not (repeats_ends or is_open(extent, before, after)):
                longest = (extent - skipped) // period * period
                head, tail = min(before, longest), min(after, longest)
            parts = [*([part(head, True)] if head else []), x, *([part(tail, False)] if tail else [])]
            x, before, after = graph.add(Concat(axis), *parts), before - head, after - tail
        return x

    def keeps_channels_apart(self, node: Node) -> bool:
        return True

    def in_order(self, node: Node, order: Order) -> "Pad":
        return replace(self, pads=permuted(self.pads, order))


def from_start(index: Expr, extent: Expr) -> Expr:
    """As an int32 inside the axis, from whose end a negative one counts."""
    return tirx.min(tirx.max(tirx.Select(index < 0, index + extent, index), 0), extent - 1).astype("int32")


class Gather(AlongAxis, Indexed, key="Gather(axis)"):
    """(x, indices), as `np.take`. Negative indices count from the end. Clamping keeps reads inside, checked or not."""

    moves = True

    def infer(self, x: Tensor, indices: Tensor) -> Type:
        require(self.axis < x.rank, f"axis {self.axis} is outside {x.shape}")
        require(indices.dtype in ("int32", "int64"), f"indices are {indices.dtype}")
        require(x.shape[self.axis] or not indices.size, "there is nothing to gather from")
        return same_elements(x, with_extent(x.shape, self.axis, *indices.shape))

    def limits(self, node: Node) -> Iterator[Limit]:
        x, indices = node.inputs
        room = x.shape[self.axis] - is_positive(indices.size)
        yield Limit("the last index of a gathered axis", room)

    def reference(self, node: Node, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return x.take(np.where(indices < 0, indices + x.shape[self.axis], indices), self.axis, mode="clip")

    def element(self, operands: Sequence[Reader], shapes: Sequence[Shape], index: Sequence[Expr]) -> Expr:
        x, indices = operands
        extent, end = shapes[0][self.axis], self.axis + len(shapes[1])
        return x(*index[: self.axis], from_start(indices(*index[self.axis : end]), extent), *index[end:])

    def carried_axes(self, rank: int) -> int:
        return rank - 1 - self.axis

    def data_operands(self, node: Node) -> tuple[Tensor, ...]:
        return node.inputs[:1]

    def in_order(self, node: Node, order: Order) -> Op | None:
        return super().in_order(node, order) if node.inputs[1].rank == 1 else None
