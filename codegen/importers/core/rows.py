"""The keywords of operators that read and write rows of channels with padding between them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opkiln.codegen.importers.core import keywords
from opkiln.codegen.importers.core.base import Operator
from opkiln.codegen.ops.base import require
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import Shape, Size, ceil_div, is_open


@dataclass(frozen=True, kw_only=True)
class RowOperator(Operator):
    """The last axis of the shape is the channels."""

    channels: int | None = None
    input_stride: int | None = None
    output_stride: int | None = None

    @property
    def columns(self) -> Size:
        return self.shape[-1] if self.shape else 1

    @property
    def row_strides(self) -> tuple[Size, Size]:
        """The input's and the output's."""
        return (
            keywords.row_stride("input_stride", self.input_stride, self.columns),
            keywords.row_stride("output_stride", self.output_stride, self.columns),
        )

    @property
    def strides(self) -> dict[str, Shape]:
        tensors = zip((*self.operands, *self.results), self.row_strides, strict=True)
        return {x.name: strides_of_rows(x.shape, step) for x, step in tensors if x.rank > 1 and step != self.columns}

    def check(self) -> None:
        keywords.restated("channels", self.channels, self.columns)

    def limits(self) -> Iterator[Limit]:
        if len(self.shape) > 1:  # a plain vector may be empty
            yield Limit("channels", self.columns, least=1)
        yield from super().limits()
        for stride in self.row_strides:
            if not is_open(stride):
                yield Limit("a stride", stride)
                yield Limit("channels", self.columns, most=stride)


def strides_of_rows(shape: Shape, stride: Size) -> Shape:
    return (*(stride * math.prod(shape[axis + 1 : -1]) for axis in range(len(shape) - 1)), 1)


def shape_in_buffer(buffer: Shape, channels: Any, stride: Any, width: Any = None) -> Shape:
    """The shape of the rows that a buffer holds: (rows, channels), or with a width (batch, width, channels).

    A flat buffer's last row needs no padding. One of several axes has a padded row as its last, and keeps the others.
    """
    Limit("channels", channels := keywords.integer("channels", channels), least=1).check()
    stride = int(keywords.row_stride("input_stride", stride, channels))
    if len(buffer) > 1:
        require(buffer[-1] == stride, f"the last axis of x has {buffer[-1]} elements; set input_stride or flatten x")
        return (*buffer[:-1], channels)
    elements = math.prod(buffer)
    rows = ceil_div(elements, stride)
    require(
        rows == 0 or (rows - 1) * stride + channels <= elements,
        f"a buffer of {elements} elements ends inside a row of {channels} channels with input_stride {stride}; "
        "it needs (rows - 1) * input_stride + channels elements",
    )
    if width is None:
        return rows, channels
    Limit("width", width := keywords.integer("width", width), least=1).check()
    require(rows % width == 0, f"the buffer holds {rows} pixels, which is no multiple of width ({width})")
    return rows // width, width, channels
