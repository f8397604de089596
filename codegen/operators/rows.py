"""The keywords of operators that read and write rows of channels with padding between them."""

from collections.abc import Iterator
from dataclasses import dataclass

from opkiln.codegen.operators import keywords
from opkiln.codegen.operators.base import Operator
from opkiln.codegen.operators.sizes import Limit, Size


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
    def strides(self) -> tuple[Size, Size]:
        """The input's and the output's."""
        return (
            keywords.row_stride("input_stride", self.input_stride, self.columns),
            keywords.row_stride("output_stride", self.output_stride, self.columns),
        )

    def check(self) -> None:
        keywords.restated("channels", self.channels, self.columns)

    def limits(self) -> Iterator[Limit]:
        if len(self.shape) > 1:  # a plain vector may be empty
            yield Limit("channels", self.columns, least=1)
        yield from super().limits()
        for stride in self.strides:
            if isinstance(stride, int):
                yield Limit("a stride", stride)
                yield Limit("channels", self.columns, most=stride)
