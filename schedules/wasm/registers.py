"""Values of any length as whole registers, which are all that instructions and barriers take."""

from collections.abc import Callable

from tvm import tirx

from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import named
from opkiln.schedules.intrinsics import lanes_of, shuffle
from opkiln.schedules.problems import Expr

REGISTER_BYTES = 16


def registers(value: Expr) -> list[Expr]:
    """The last is filled up with copies of the last lane."""
    count, each = lanes_of(value), REGISTER_BYTES // DType.of(value).bytes
    if count in (1, each):
        return [tirx.Broadcast(value, each) if count == 1 else value]
    return [shuffle([value], [min(start + i, count - 1) for i in range(each)]) for start in range(0, count, each)]


def joined(parts: list[Expr], lanes: int) -> Expr:
    return parts[0] if lanes_of(parts[0]) == lanes else shuffle(parts, range(lanes))


def by_registers(value: Expr, change: Callable[[Expr], Expr]) -> Expr:
    def changed(whole: Expr) -> Expr:
        return joined([*map(change, registers(whole))], lanes_of(value))

    return changed(value) if lanes_of(value) * DType.of(value).bytes == REGISTER_BYTES else named(value, changed)
