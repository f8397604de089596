"""The shapes that both additions take: equal, one element on either side, or one side the other's trailing axes."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from itertools import dropwhile

from opkiln.codegen.importers.core.base import GeneralCall, Operator
from opkiln.errors import InvalidArgument
from opkiln.schedules.sizes import Shape, dimensions

MATRIX = dimensions("rows", "columns")
# Between them, these shapes of the two operands serve every call.
GENERAL_SHAPES: list[tuple[Shape, Shape]] = [(MATRIX, MATRIX[1:]), (MATRIX, ()), (MATRIX[1:], MATRIX), ((), MATRIX)]


@dataclass(frozen=True, kw_only=True)
class Addition(Operator):
    @property
    @abstractmethod
    def shapes(self) -> tuple[Shape, Shape]: ...

    @property
    def _trimmed_shapes(self) -> list[Shape]:
        return [tuple(dropwhile(lambda size: size == 1, shape)) for shape in self.shapes]

    @property
    def result_shape(self) -> Shape:
        short, long = sorted(self._trimmed_shapes, key=len)
        if long[len(long) - len(short) :] != short:
            raise InvalidArgument(
                f"cannot add the shapes {[*self.shapes[0]]} and {[*self.shapes[1]]}; they must be equal, "
                "or one must have a single element or be the other's trailing dimensions"
            )
        return (*[1] * (max(map(len, self.shapes)) - len(long)), *long)

    def general_calls(self) -> list[GeneralCall]:
        first, second = self._trimmed_shapes
        short, long = sorted((first, second), key=len)
        form = 2 * (len(first) < len(second)) + (not short)
        rows = math.prod(long[: len(long) - len(short)]) if short else 1
        return [GeneralCall(form, (rows, math.prod(short or long)))]
