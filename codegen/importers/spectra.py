"""Fourier transforms of tensors whose last axis holds the real part, and any imaginary part, of each number."""

import math

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.common import check_folded_size
from opkiln.codegen.importers.layer import Layer
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.fourier import Fourier
from opkiln.codegen.ops.movement import Pad
from opkiln.schedules.sizes import Size, require_fixed


def fitted(layer: Layer, x: Tensor, axis: int, length: Size) -> Tensor:
    """Cut to a length, or filled up with zeros."""
    x = layer.slice(x, axis, 0, layer.graph.dimensions.minimum(length, x.shape[axis]))
    pads = tuple((0, length - extent if each == axis else 0) for each, extent in enumerate(x.shape))
    return x if x.shape[axis] == length else layer.add(Pad(pads), x)


def transformed(
    layer: Layer, x: Tensor, axis: int, length: int, inverse: bool = False, one_sided: bool = False
) -> Tensor:
    """With `one_sided`, only the frequencies that are not negative."""
    require_fixed("for the length of a Fourier transform", length)
    require(length > 0 and axis < x.rank - 1, f"it cannot transform {length} samples along axis {axis} of {x.shape}")
    check_folded_size(length * 64)
    order = (x.rank - 1, axis, *(each for each in range(x.rank - 1) if each != axis))
    planes = layer.transpose(fitted(layer, x, axis, length), order)
    parts, _, *others = planes.shape
    y = layer.reshape(
        layer.add(Fourier(inverse), layer.reshape(planes, (parts, length, math.prod(others)))), (2, length, *others)
    )
    y = layer.slice(y, 1, 0, length // 2 + 1) if one_sided else y
    return layer.transpose(y, [order.index(each) for each in range(x.rank)])
