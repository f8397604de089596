"""Where tensors lie. Views cost nothing, and kernels write straight into outputs, concatenations and padded images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.lowering.forms import Stored
from opkiln.codegen.lowering.fusion import up_to_setups
from opkiln.codegen.lowering.segments import FromSegments
from opkiln.codegen.ops.attention import Attention
from opkiln.codegen.ops.base import Strided, View, permuted
from opkiln.codegen.ops.control import Loop, Restated, Result
from opkiln.codegen.ops.movement import Concat, Pad, Reshape, Slice, Transpose
from opkiln.schedules.addressing import offset
from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import Access
from opkiln.schedules.sizes import Shape, ceil_div, dense_strides, dimensions_in

Space = Literal["input", "output", "constant", "workspace", "state"]
_CACHE_LINE = 64


@dataclass(eq=False)
class Buffer:
    name: str
    space: Space
    size: int  # in bytes
    index: int = 0  # of an input or output
    data: np.ndarray | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Place:
    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0  # in elements

    @classmethod
    def dense(cls, tensor: Tensor, space: Space = "workspace", index: int = 0) -> "Place":
        buffer = Buffer(tensor.name, space, tensor.nbytes, index, tensor.data if space == "constant" else None)
        return cls(buffer, tensor.dtype.stored, tensor.shape, dense_strides(tensor.shape))

    @classmethod
    def of_caller(cls, graph: Graph, space: Literal["input", "output"]) -> list["Place"]:
        """Of each input or output."""
        tensors = [(x.name, x) for x in graph.inputs] if space == "input" else graph.outputs.items()
        dense = ((name, cls.dense(tensor, space, index)) for index, (name, tensor) in enumerate(tensors))
        return [replace(place, strides=graph.calling.strides.get(name, place.strides)) for name, place in dense]

    @property
    def access(self) -> Access:
        return Access(self.dtype, self.strides)

    @property
    def is_dense(self) -> bool:
        return self.is_same(replace(self, strides=dense_strides(self.shape)))

    @property
    def bytes_touched(self) -> int:
        return self.dtype.bytes * math.prod(n for n, stride in zip(self.shape, self.strides, strict=True) if stride)

    def is_same(self, other: "Place") -> bool:
        steps = zip(self.shape, self.strides, other.strides, strict=True)
        return (self.buffer, self.offset) == (other.buffer, other.offset) and all(n == 1 or a == b for n, a, b in steps)

    def values(self) -> np.ndarray:
        """Of a constant."""
        assert self.buffer.data is not None
        if self.buffer.data.dtype == self.dtype.numpy and (moved := self._by_moves(self.buffer.data)) is not None:
            return moved
        data, strides = np.asarray(self.buffer.data, order="C"), [stride * self.dtype.bytes for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, data, self.offset * self.dtype.bytes, strides)

    def _by_moves(self, data: np.ndarray) -> np.ndarray | None:
        """Where it is all of the data or one of its equal parts, in any order of axes. Narrow weights stay so."""
        order, size = np.argsort([-stride for stride in self.strides]).tolist(), math.prod(self.shape)
        shape, strides = (permuted(each, order) for each in (self.shape, self.strides))
        if (
            not (size and replace(self, shape=shape, strides=strides).is_dense)
            or self.offset % size
            or data.size % size
        ):
            return None
        part = data if size == data.size else data.reshape(-1, *shape).take([self.offset // size], 0)
        return part.reshape(shape).transpose(np.argsort(order))

    def at(self, index: Sequence[int]) -> "Place":
        """With the leading axes fixed."""
        fixed = len(index)
        start = self.offset + offset(index, self.strides[:fixed])
        return Place(self.buffer, self.dtype, self.shape[fixed:], self.strides[fixed:], start)

    def seen_through(self, op: View, shape: Shape) -> "Place | None":
        view = op.view(Strided(self.offset, self.strides), self.shape)
        return view and Place(self.buffer, self.dtype, shape, view.strides, view.offset)

    def box(self, corner: Sequence[int], shape: Sequence[int]) -> "Place":
        return Place(self.buffer, self.dtype, tuple(shape), self.strides, self.offset + offset(corner, self.strides))


def parts(node: Node, whole: Place) -> list[tuple[Tensor, Place]]:
    """Where a concatenation's or a padding's inputs belong within its output."""
    if isinstance(node.op, Pad):
        return [(node.inputs[0], whole.box([before for before, _ in node.op.pads], node.inputs[0].shape))]
    assert isinstance(node.op, Concat)
    corner, found = [0] * node.output.rank, []
    for part in node.inputs:
        found.append((part, whole.box(corner, part.shape)))
        corner[node.op.axis] += part.shape[node.op.axis]
    return [(part, place) for part, place in found if part.size]


def borders(op: Pad, whole: Place) -> list[Place]:
    """Boxes that cover the padding, each once."""
    corner, shape, found = [0] * len(op.pads), list(whole.shape), []
    for axis, (before, after) in enumerate(op.pads):
        for start, extent in ((0, before), (whole.shape[axis] - after, after)):
            corner[axis], shape[axis] = start, extent
            found.append(whole.box(corner, shape))
        corner[axis], shape[axis] = before, whole.shape[axis] - before - after
    return [box for box in found if all(box.shape)]


def _before_view(node: Node, place: Place, producers: Mapping[Tensor, Node]) -> Place | None:
    """The place for a view's input that puts its output here, if kernels can write it on vector code."""
    shape = node.inputs[0].shape
    if isinstance(node.op, Reshape | Stored):
        return place.seen_through(Reshape(shape), shape)
    if _is_stack(node.inputs[0], producers) and node.op == (reversal := Slice(0, shape[0] - 1, shape[0], -1)):
        return place.seen_through(reversal, shape)
    if isinstance(node.op, Restated):
        return replace(place, shape=shape)
    if isinstance(node.op, Transpose) and node.op.perm[-1] == len(shape) - 1:
        return place.seen_through(Transpose(tuple(map(int, np.argsort(node.op.perm)))), shape)
    return None


def _joins_heads(x: Tensor, producers: Mapping[Tensor, Node]) -> bool:
    """Whether it is attention's result in another order, in which its kernel can write it as well."""
    turn = producers.get(x)
    source = producers.get(turn.inputs[0]) if turn and isinstance(turn.op, Transpose) else None
    return source is not None and isinstance(source.op, Attention)


def _is_stack(x: Tensor, producers: Mapping[Tensor, Node]) -> bool:
    """Whether a loop makes it row by row, so that the rows may lie in any order."""
    if (node := producers.get(x)) is None or not isinstance(node.op, Result):
        return False
    loop = producers[node.inputs[0]].op
    return isinstance(loop, Loop) and node.op.index >= loop.carried


def _staggered(x: Tensor) -> Place:
    """With rows an odd number of cache lines apart, so that the same part of each falls into another set."""
    line = _CACHE_LINE // x.dtype.bytes
    wider = replace(x, shape=(*x.shape[:-1], (ceil_div(x.shape[-1], line) | 1) * line))
    return Place.dense(wider).box([0] * x.rank, x.shape)


def destinations(graph: Graph, outputs: Sequence[Place]) -> dict[Tensor, Place]:
    """The tensors that can be made right where a later node or the caller needs them."""
    producers, wanted = graph.producers(), dict[Tensor, Place]()
    early = up_to_setups(graph)
    early |= {node.output for node in graph.nodes if isinstance(node.op, Result) and node.inputs[0] in early}

    turns = {node.output: turn for turn, node in enumerate(graph.nodes)}
    measured_at = {node.op.defines.name: turns[node.output] for node in graph.nodes if node.op.defines}

    def request(tensor: Tensor, place: Place) -> None:
        needed = dimensions_in(place.offset, *place.strides) if tensor in early and tensor in turns else []
        if any(measured_at.get(each.name, -1) > turns[tensor] for each in needed):  # nobody knows the place yet
            return
        if tensor in early and place.buffer.space == "output":  # a call that is refused leaves its outputs alone
            return
        is_appended = place.buffer.space == "state" and tensor in graph.outputs.values()
        if tensor in producers and (
            is_appended or place.strides[-1:] == (1,) or place.is_dense or tensor.shape[-1] == 1
        ):
            wanted.setdefault(tensor, place)

    for tensor, place in zip(graph.outputs.values(), outputs, strict=True):
        request(tensor, place)
    for node in reversed(graph.nodes):
        if isinstance(node.op, FromSegments):
            for x in (node.inputs[0], *(producers[node.inputs[0]].inputs[:1] if node.inputs[0] in producers else ())):
                request(x, _staggered(x))
        if isinstance(node.op, Concat | Pad):
            for part, place in parts(node, wanted.setdefault(node.output, Place.dense(node.output))):
                request(part, place)
        elif node.output in wanted and (source := _before_view(node, wanted[node.output], producers)):
            request(node.inputs[0], source)
        elif isinstance(node.op, Reshape) and _joins_heads(node.inputs[0], producers):
            request(node.inputs[0], Place.dense(node.inputs[0]))
    return wanted
