"""A convolution along a signal by Winograd's method: how it is cut up, and the problem that its transforms solve."""

from dataclasses import dataclass

from opkiln.schedules.keys import Keyed
from opkiln.schedules.problems import Access, Formula, Transform
from opkiln.schedules.sizes import Size, ceil_div


@dataclass(frozen=True)
class Segments(Keyed, key="Segments(points, size, taps, stride, dilation, length, pads)"):
    """A segment is `size` outputs, a dilation apart, and a block is the segments that lie among each other.

    Each phase of a stride counts as channels of its own. A filter that is too long for the points is cut into pieces
    that start `size` taps apart, so that each meets the transformed inputs of one more block.
    """

    points: int
    size: int
    taps: int
    stride: int
    dilation: int  # 1 if there is a stride
    length: Size  # of the input
    pads: tuple[Size, Size]

    @property
    def piece_taps(self) -> int:
        return self.points - self.size + 1

    @property
    def pieces(self) -> int:
        return 1 + ceil_div(max(ceil_div(self.taps, self.stride) - self.piece_taps, 0), self.size)

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> Size:
        return (self.length + sum(self.pads) - self.span) // self.stride + 1

    @property
    def block(self) -> int:
        """In outputs."""
        return self.size * self.dilation

    @property
    def block_inputs(self) -> int:
        return self.points * self.dilation * self.stride

    @property
    def blocks(self) -> Size:
        return ceil_div(self.outputs, self.block)


@dataclass(frozen=True)
class SegmentTransform(Transform, key="SegmentTransform(forward, segments, signal, channels, activation, products)"):
    """Forward, the kernel's shape is (batch, blocks + pieces - 1, dilation, points * stride * channels).

    The signal is activated and padded with zeros as it is read. Beyond the padding its last value repeats, so that the
    outputs that are left over in a last segment are of the usual size.

    Backward, the shape is the convolution's. The operands are the products, and for the segments that an outlier would
    spoil, the signal and the plain weights as [taps, channels, outputs].
    """

    segments: Segments
    signal: Access  # over (batch, length, channels)
    channels: int
    activation: Formula
    products: Access | None = None
