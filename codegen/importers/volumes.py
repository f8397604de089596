"""A convolution over one more axis than kernels slide over."""

import math

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.layer import Layer
from opkiln.codegen.ops.movement import Pad
from opkiln.codegen.ops.windows import Sliding
from opkiln.schedules.limits import Limit


def stacked_planes(layer: Layer, x: Tensor, taps: int, sliding: Sliding, groups: int = 1) -> tuple[Tensor, int]:
    """The planes that a window covers become the channels of one image. Also, how many windows each volume has.

    x is [batch, depth, *plane, channels], and `sliding` has the depth as its second axis. The images are
    [batch * windows, *plane, groups * taps * channels / groups].
    """
    batch, depth, *plane, channels = x.shape
    _, windows = sliding.output_size((1, depth), (1, taps))
    layer.graph.require(Limit("the number of windows along an axis", windows, 1))
    x = layer.reshape(x, (batch, depth, math.prod(plane), groups, channels // groups))
    x = layer.add(Pad(((0, 0), sliding.pads[1], *[(0, 0)] * 3), x.quant.zero_point if x.quant else 0), x)
    seen = [layer.slice(x, 1, tap * sliding.dilations[1], windows, sliding.strides[1]) for tap in range(taps)]
    return layer.reshape(layer.concat(seen, 4), (batch * windows, *plane, taps * channels)), windows
