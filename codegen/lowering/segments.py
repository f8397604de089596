"""Float convolutions along a signal by Winograd's method: 8 products for 4 outputs of 5 taps, in place of 20.

The input transform also pads and activates, so a residual stack needs no pass besides its convolutions.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from opkiln.codegen.graph import Node, Rewrite, Tensor, constant
from opkiln.codegen.lowering.fusion import Fused
from opkiln.codegen.lowering.rationing import Form
from opkiln.codegen.lowering.winograd import along, keeps_its_digits
from opkiln.codegen.ops.arithmetic import Clamp
from opkiln.codegen.ops.base import Elementwise, Op, Type
from opkiln.codegen.ops.functions import LeakyRelu
from opkiln.codegen.ops.movement import Pad
from opkiln.codegen.ops.products import Conv
from opkiln.codegen.ops.windows import Sliding
from opkiln.schedules.cpu.segments import LARGEST_ENERGY_RATIO, line_basis
from opkiln.schedules.cpu.winograd_bases import POINT_COUNTS
from opkiln.schedules.segments import Segments
from opkiln.schedules.sizes import least, typical

_FEWEST_CHANNELS = 16  # with fewer outputs, a segment's least is too often near zero in all of them
_LARGEST_SIZE = 7  # longer segments lose more digits than those of an image do
_TRANSFORM_COST = 10  # multiply-adds that take as long as transforming one point of one channel, in or out
_LEAST_GAIN, _LEAST_STRIDED_GAIN = 1.15, 1.3  # a stride fills phases with zeros, so its weights grow more


class _SegmentOp(Op):
    segments: Segments
    activation: Elementwise | None

    @property
    def formula(self) -> Fused:
        return Fused(((self.activation, (0,)),) if self.activation else ())

    def _activated(self, signal: Tensor, x: np.ndarray) -> np.ndarray:
        if self.activation is None:
            return x
        return self.activation.reference(Node("", self.activation, (signal,), signal), x).astype(np.float32)

    def _positions(self, blocks: int, count: int) -> np.ndarray:
        """Of that many outputs of each segment, as [blocks, dilation, count]."""
        block, across, i = np.ogrid[:blocks, : self.segments.dilation, :count]
        return block * self.segments.block + across + i * self.segments.dilation


class ToSegments(_SegmentOp):
    """[batch, 1, length, channels] to [batch, blocks, dilation, points * stride * channels]."""

    def infer(self, x: Tensor) -> Type:
        each = self.segments
        columns = each.points * each.stride * x.shape[3]
        return Type((x.shape[0], each.blocks + each.pieces - 1, each.dilation, columns), x.dtype)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        each = self.segments
        starts = self._positions(node.output.shape[1], each.points) * each.stride - each.pads[0]
        positions = np.add.outer(starts, np.arange(each.stride))
        values = self._activated(node.inputs[0], x)[:, 0, positions.clip(0, each.length - 1)]
        values[:, (positions < 0) | ((positions >= each.length) & (positions < each.length + each.pads[1]))] = 0
        return along(3, line_basis(each.size, each.piece_taps).inputs, values).reshape(node.output.shape)


class FromSegments(_SegmentOp):
    """(products, signal, weights of [taps, channels, outputs]) to [batch, 1, length, outputs]."""

    def infer(self, products: Tensor, x: Tensor, w: Tensor) -> Type:
        return Type((x.shape[0], 1, self.segments.outputs, w.shape[2]), x.dtype)

    def reference(self, node: Node, products: np.ndarray, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        each, (batch, blocks, _, _), outputs = self.segments, products.shape, w.shape[2]
        y = self._outputs(products).swapaxes(2, 3).reshape(batch, 1, blocks * each.block, outputs)[:, :, : each.outputs]
        if not (spoiled := self.spoiled(products)).any():
            return y
        plain = Conv(Sliding((1, each.stride), (1, each.dilation), ((0, 0), each.pads)))
        direct = plain.multiply(self._activated(node.inputs[1], x).astype(np.float64), w.transpose(2, 0, 1)[:, None])
        positions = np.arange(each.outputs)
        return np.where(spoiled[:, None, positions // each.block, positions % each.dilation, None], direct, y)

    def _outputs(self, products: np.ndarray) -> np.ndarray:
        each = self.segments
        by_point = products.reshape(*products.shape[:3], each.points, products.shape[3] // each.points)
        return along(3, line_basis(each.size, each.piece_taps).outputs, by_point)

    def spoiled(self, products: np.ndarray) -> np.ndarray:
        """For each segment, whether it is summed directly."""
        smallest, energy = np.abs(self._outputs(products)).min(3), np.square(products.astype(np.float64)).sum(3)
        return ~np.isfinite(products).all(3) | (LARGEST_ENERGY_RATIO * np.square(smallest).sum(3) < energy)


def _transformed(each: Segments, w: np.ndarray) -> np.ndarray:
    """As [points * outputs, pieces, 1, stride * channels]. A tap that two pieces could hold is the later one's."""
    outputs, _, taps, channels = w.shape
    room = (each.pieces - 1) * each.size + each.piece_taps
    phases = np.pad(w[:, 0], ((0, 0), (0, room * each.stride - taps), (0, 0))).reshape(outputs, room, -1)
    pieces = phases[:, np.add.outer(np.arange(each.pieces) * each.size, np.arange(each.piece_taps))]
    pieces[:, :-1, each.size :] = 0
    points = np.tensordot(line_basis(each.size, each.piece_taps).weights, pieces, (1, 2))
    return points.reshape(-1, each.pieces, 1, each.stride * channels)


def _segments(node: Node, points: int, size: int) -> Segments:
    assert isinstance(node.op, Conv)
    (x, w), sliding = node.inputs, node.op.sliding
    return Segments(points, size, w.shape[2], sliding.strides[1], sliding.dilations[1], x.shape[2], (0, 0))


def _rewrite(points: int, size: int, graph: Rewrite, node: Node) -> Tensor:
    (x, w), each, activation = node.inputs, _segments(node, points, size), None
    pad = graph.producer(x)
    if pad and isinstance(pad.op, Pad) and least((inner := pad.inputs[0]).shape[2]) > 0:
        pads = pad.op.pads[2]
        if pad.op == Pad(((0, 0), (0, 0), pads, (0, 0))) and min(map(least, pads)) >= 0:
            x, each = inner, replace(each, length=inner.shape[2], pads=pads)
    # One whose input has no other reader is cheaper in the kernel that makes that.
    source = graph.producer(x)
    if source and isinstance(source.op, LeakyRelu | Clamp) and graph.is_shared(source.inputs[0]):
        (x,), activation = source.inputs, source.op
    values = np.asarray(w.data)
    weights = constant(_transformed(each, values), "float32", w.name)
    products = graph.add(Conv(groups=points), graph.add(ToSegments(each, activation), x), weights)
    plain = constant(values[:, 0].transpose(1, 2, 0).copy(), name=w.name)
    return graph.add(FromSegments(each, activation), products, x, plain, like=node.output)


def segment_forms(node: Node) -> Iterator[Form]:
    """For a bare product with constant weights. They keep the plain weights too, which only outliers read."""
    op, (x, w) = node.op, node.inputs
    if not isinstance(op, Conv) or op.groups > 1 or (x.shape[1], x.dtype, w.dtype) != (1, "float32", "float32"):
        return
    (outputs, _, taps, channels), stride, dilation = w.shape, op.sliding.strides[1], op.sliding.dilations[1]
    if min(outputs, channels) < _FEWEST_CHANNELS or taps <= stride or min(stride, dilation) > 1:
        return
    least_gain = _LEAST_STRIDED_GAIN if stride > 1 else _LEAST_GAIN
    for points in POINT_COUNTS:
        for size in range(2, min(points - 1, _LARGEST_SIZE) + 1):
            each = _segments(node, points, size)
            count, depth = typical(x.shape[0] * each.blocks) * dilation * points, each.pieces * stride * channels
            steps = count * (depth * outputs + _TRANSFORM_COST * (stride * channels + outputs))
            fits = each.pieces == 1 or each.piece_taps >= size
            if fits and steps * least_gain < typical(math.prod(node.output.shape[:3])) * w.size:
                read = points * depth * outputs * x.dtype.bytes
                yield Form(
                    steps, read, read + w.nbytes, partial(_rewrite, points, size), partial(keeps_its_digits, node)
                )
