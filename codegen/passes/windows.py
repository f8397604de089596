"""Rewrites of the windows of convolutions and poolings."""

from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Graph, Node, Rewrite, Tensor
from opkiln.codegen.ops.arithmetic import Clamp
from opkiln.codegen.ops.base import permuted
from opkiln.codegen.ops.movement import Pad, Reshape
from opkiln.codegen.ops.pooling import AveragePool, Mean, Pool
from opkiln.codegen.ops.products import Conv
from opkiln.codegen.ops.windows import Pair, Sliding
from opkiln.codegen.passes.rewriting import apply, as_pass, made_by, made_only_for_this, relabels, with_data
from opkiln.codegen.passes.views import before_transposes, matching_axes, reshaped, transposed
from opkiln.schedules.problems import identity
from opkiln.schedules.sizes import least, most

Border = tuple[Pair, Pair]


def _widened(border: Border, more: Border) -> Border:
    rows, columns = ((a[0] + b[0], a[1] + b[1]) for a, b in zip(border, more, strict=True))
    return rows, columns


def _never_wins(graph: Rewrite, pool: Pool, x: Tensor, value: float, border: Border) -> bool:
    """Whether every window holds a pixel of `x`, and no pixel is below `value`, as with zeros around a ReLU."""
    clamp = graph.producer(x)
    if pool.combiner != "max" or clamp is None or not isinstance(clamp.op, Clamp):
        return False
    return replace(pool.sliding, pads=border).always_sees_image(pool.size) and value <= min(clamp.op.bounds(x))


def _keeps_zeros(weights: Tensor) -> bool:
    """Whether each of them times zero is known to be zero, so that it is the same to skip a tap in the padding."""
    return weights.dtype.is_integer or (weights.data is not None and bool(np.isfinite(weights.data).all()))


def _padded_after_reshape(graph: Rewrite, node: Node) -> Tensor | None:
    """A Pad goes past a Reshape that only adds or drops unit axes, as before a 1-D convolution."""
    pad = made_only_for_this(graph, node.inputs[0], Pad) if isinstance(node.op, Reshape) else None
    axes = matching_axes(node.inputs[0].shape, node.output.shape) if pad and not relabels(node) else None
    if pad is None or axes is None or not isinstance(pad.op, Pad) or not pad.inputs[0].size:
        return None
    pads = tuple(pad.op.pads[axes[axis]] if axis in axes else (0, 0) for axis in range(node.output.rank))
    shape = [extent - sum(border) for extent, border in zip(node.output.shape, pads, strict=True)]
    return graph.add(replace(pad.op, pads=pads), reshaped(graph, pad.inputs[0], shape))


def _merged_pad(graph: Rewrite, node: Node) -> Tensor | None:
    op = node.op
    if not isinstance(op, Conv | Pool | AveragePool):
        return None
    padded, order = before_transposes(graph, node.inputs[0], range(4))
    pad = made_by(graph, padded, Pad)
    if pad is None or not isinstance(pad.op, Pad) or pad.op.mode != "constant":
        return None
    (x,), (batch, rows, columns, channels) = pad.inputs, permuted(pad.op.pads, order)
    if any(batch + channels):
        return None
    border = _widened(op.sliding.pads, (rows, columns))
    if isinstance(op, Pool):
        neutral = pad.op.value == identity(op.combiner, x.dtype) or _never_wins(graph, op, x, pad.op.value, border)
    else:
        neutral = pad.op.value == (x.quant.zero_point if x.quant else 0) and all(map(_keeps_zeros, node.inputs[1:2]))
    if not neutral:
        return None
    if isinstance(op, AveragePool):
        op = replace(op, counted_pads=_widened(op.counted_pads, (rows, columns)))
    op = replace(op, sliding=replace(op.sliding, pads=border))
    return graph.add(op, transposed(graph, x, order), *node.inputs[1:], like=node.output)


def merge_pads(graph: Graph) -> Graph:
    """A Pad with the value that a convolution or a pooling pads with anyway becomes part of it."""
    return apply(graph, _padded_after_reshape, _merged_pad)


@as_pass
def drop_blind_taps(graph: Rewrite, node: Node) -> Tensor | None:
    """A convolution loses the taps that only ever meet padding, as on a line of text or a detector's last images."""
    if not isinstance(op := node.op, Conv):
        return None
    x, w, *bias = node.inputs
    if w.data is None or not _keeps_zeros(w):
        return None
    kept, pads = [], []
    for i, (before, after) in enumerate(op.sliding.pads):
        taps, gap, extent = w.shape[1 + i], op.sliding.dilations[i], x.shape[1 + i]
        last_start = (node.output.shape[1 + i] - 1) * op.sliding.strides[i] - before
        first = max(0, -(most(last_start) // gap))
        past = min(taps, most(extent - 1 + before) // gap + 1)
        kept.append(slice(first, past))
        pads.append((before - first * gap, after - (taps - past) * gap))
    weights = w.data[:, kept[0], kept[1]]
    if weights.size in (0, w.size) or min(least(pad) for pair in pads for pad in pair) < 0:
        return None
    op = replace(op, sliding=replace(op.sliding, pads=(pads[0], pads[1])))
    return graph.add(op, x, with_data(w, weights), *bias, like=node.output)


@as_pass
def average_whole_images(graph: Rewrite, node: Node) -> Tensor | None:
    """An AveragePool whose window is the image is a Mean."""
    op = node.op
    if not isinstance(op, AveragePool) or op.sliding != Sliding(op.sliding.strides):
        return None
    whole = op.size == node.inputs[0].shape[1:3] and op.size[0] * op.size[1] < 2**23
    return graph.add(Mean((1, 2)), *node.inputs, like=node.output) if whole else None
