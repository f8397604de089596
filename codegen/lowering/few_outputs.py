"""A convolution with few outputs, such as a network's last, would leave most lanes idle. Its taps fill them instead.

Each column of the window gets output channels of its own, and a pixel is then the sum of its neighbours' shares.
"""

from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Node, Rewrite, Tensor, constant
from opkiln.codegen.ops.base import Strided, Type, View
from opkiln.codegen.ops.movement import Reshape
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.products import Conv
from opkiln.schedules.sizes import Shape, ceil_div, typical

_SHARE_COST = 12  # vector multiply-adds that take as long as storing one vector of shares and adding it up


class Shares(View):
    """[batch, height, padded width, taps * outputs] to the [batch, height, width, taps, outputs] of each pixel."""

    taps: int
    dilation: int

    def infer(self, x: Tensor) -> Type:
        batch, height, width, columns = x.shape
        return Type((batch, height, width - (self.taps - 1) * self.dilation, self.taps, columns // self.taps), x.dtype)

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        taps = np.arange(self.taps)
        pixels = np.arange(node.output.shape[2])[:, None] + taps * self.dilation
        return x.reshape(*x.shape[:3], self.taps, -1)[:, :, pixels, taps]

    def view(self, source: Strided, shape: Shape) -> Strided:
        *by_line, by_pixel, by_column = source.strides
        by_tap = by_pixel * self.dilation + by_column * (shape[3] // self.taps)
        return Strided(source.offset, (*by_line, by_pixel, by_tap, by_column))


def spread_taps(graph: Rewrite, node: Node, lanes: int) -> Tensor | None:
    """For bare products, whose input is already padded."""
    if not isinstance(op := node.op, Conv) or op.groups > 1 or op.sliding.strides[1] > 1:
        return None
    x, w = node.inputs
    (outputs, height, taps, channels), overhang = w.shape, typical(x.shape[2]) / max(typical(node.output.shape[2]), 1)
    vectors, steps = taps * ceil_div(outputs, lanes), height * channels
    spread = overhang * ceil_div(taps * outputs, lanes) * steps + _SHARE_COST * vectors
    if w.data is None or spread >= 0.9 * vectors * steps:
        return None
    weights = constant(w.data.transpose(2, 0, 1, 3).reshape(taps * outputs, height, 1, channels), name=w.name)
    by_column = Conv(replace(op.sliding, dilations=(op.sliding.dilations[0], 1)))
    shares = graph.add(Shares(taps, op.sliding.dilations[1]), graph.add(by_column, x, weights))
    return graph.add(Reshape(node.output.shape), graph.add(Reduce("sum", (3,)), shares), like=node.output)
