"""The geometry that convolutions and poolings share. Images are [batch, height, width, channels]."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opkiln.codegen.ops.base import require
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Shape, most

Pair = tuple[int, int]


def fitting_limits(output: Shape) -> Iterator[Limit]:
    """That a window fits an image at least once."""
    return (Limit("the number of windows along an axis", count, 1) for count in output[1:3])


@dataclass(frozen=True)
class Sliding:
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    pads: tuple[Pair, Pair] = ((0, 0), (0, 0))  # (top, bottom), (left, right)

    def output_size(self, image: tuple[int, ...], size: tuple[int, ...]) -> Pair:
        require(min(*self.strides, *self.dilations, *size) >= 1, "strides, dilations and sizes must be at least 1")
        require(all(most(pad) >= 0 for pair in self.pads for pad in pair), f"pads {self.pads} are negative")
        slack = [image[i] + sum(self.pads[i]) - (size[i] - 1) * self.dilations[i] - 1 for i in range(2)]
        require(min(map(most, slack)) >= 0, f"a {size[0]}x{size[1]} window does not fit a {image[0]}x{image[1]} image")
        return slack[0] // self.strides[0] + 1, slack[1] // self.strides[1] + 1

    def output_shape(self, image: Shape, size: Shape) -> Shape:
        return (image[0], *self.output_size(image[1:3], size), image[3])

    def always_sees_image(self, size: tuple[int, ...]) -> bool:
        """Whether no window can lie wholly in the padding."""
        return self.dilations == (1, 1) and all(max(map(most, self.pads[axis])) < size[axis] for axis in range(2))

    def taps(self, x: np.ndarray, size: tuple[int, ...], fill: float) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each position in the window, what every output pixel sees there."""
        height, width = self.output_size(x.shape[1:3], size)
        padded = np.pad(x, ((0, 0), *self.pads, (0, 0)), constant_values=np.array(fill, x.dtype))
        for row, column in np.ndindex(*size):
            moved = padded[:, row * self.dilations[0] :: self.strides[0], column * self.dilations[1] :: self.strides[1]]
            yield row, column, moved[:, :height, :width]
