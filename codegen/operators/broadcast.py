"""The shapes that both additions take: equal, one element on either side, or one side the other's trailing axes."""

from dataclasses import dataclass
from itertools import dropwhile
from typing import Literal

from opkiln.codegen.sizes import Sizes, product
from opkiln.errors import InvalidArgument

Kinds = tuple[Literal["rows", "uniform"], Literal["rows", "uniform"]]

EVERY_KINDS: tuple[Kinds, ...] = (("rows", "rows"), ("rows", "uniform"), ("uniform", "rows"))


@dataclass(frozen=True)
class Broadcast:
    shape: Sizes  # the sum's
    kinds: Kinds
    sizes: Sizes  # a `SizedElementwise` workload's


def broadcast(first: Sizes, second: Sizes) -> Broadcast:
    a, b = (tuple(dropwhile(lambda size: size == 1, shape)) for shape in (first, second))
    short, long = sorted((a, b), key=len)
    leading = long[: len(long) - len(short)]
    if (*leading, *short) != long:
        raise InvalidArgument(
            f"cannot add the shapes {[*first]} and {[*second]}; they must be equal, "
            "or one must have a single element or be the other's trailing dimensions"
        )
    shape = (*[1] * (max(len(first), len(second)) - len(long)), *long)
    if not short:
        return Broadcast(shape, ("uniform", "rows") if b else ("rows", "uniform"), (1, product(long), 0, 0, 0))
    columns = product(short)
    strides = (columns if side == long else 0 for side in (a, b))
    return Broadcast(shape, ("rows", "rows"), (product(leading), columns, 0, *strides, columns))
