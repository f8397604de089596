"""Sizes that may depend on run-time dimensions: a number, or text such as "batch", "batch*64" or "length/2"."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from opkiln.codegen.graph import MAX_ELEMENTS
from opkiln.codegen.ops.base import require
from opkiln.codegen.program import Port

Size = int | str
Sizes = tuple[Size, ...]

DIMENSION_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def product(sizes: Iterable[Size]) -> Size:
    sizes = list(sizes)
    names = [size for size in sizes if isinstance(size, str)]
    number = math.prod(size for size in sizes if isinstance(size, int))
    if not names or number == 0:
        return number
    return "*".join(names if number == 1 else [*names, str(number)])


def quotient(size: Size, divisor: int) -> Size:
    return size // divisor if isinstance(size, int) else f"{size}/{divisor}"


def row_strides(shape: Sizes, stride: Size) -> Sizes | None:
    """The strides of a tensor whose rows lie `stride` apart, or None if that is dense."""
    if len(shape) < 2 or stride == shape[-1]:
        return None
    return (*(product([*shape[axis + 1 : -1], stride]) for axis in range(len(shape) - 1)), 1)


def c_expression(size: Size, dims: Sequence[str], variable: str = "dim{}") -> str:
    return DIMENSION_NAME.sub(lambda name: variable.format(dims.index(name[0])), str(size))


def derived(ports: Iterable[Port], dims: Sequence[str]) -> list[str]:
    """The ports' sizes and strides that are worked out from dimensions."""
    sizes = (size for port in ports for size in (*port.shape, *(port.strides or ())))
    return list(dict.fromkeys(size for size in sizes if isinstance(size, str) and size not in dims))


def evaluate(size: str, values: Mapping[str, int]) -> int:
    """From left to right. Text that is no such size raises `KeyError` or `ValueError`."""
    result = 1
    for operation, term in re.findall(r"([*/])([^*/]*)", f"*{size}"):
        number = int(term) if term.isdigit() else values[term]
        result = result * number if operation == "*" else result // max(number, 1)
    return result


def pinned(shape: Sizes, values: Mapping[str, int]) -> Sizes:
    return tuple(values.get(size, size) if isinstance(size, str) else size for size in shape)


@dataclass(frozen=True)
class Limit:
    """What a size must satisfy. A number is checked at once, and a run-time size by the built function."""

    what: str
    size: Size
    least: int = 0
    most: int = MAX_ELEMENTS
    multiple: int = 1

    def check(self) -> None:
        if isinstance(self.size, int):
            require(self.size >= self.least, f"{self.what} must be at least {self.least}, not {self.size}")
            require(self.size <= self.most, f"{self.what} must be at most {self.most}, not {self.size}")
            require(
                self.size % self.multiple == 0, f"{self.what} must be a multiple of {self.multiple}, not {self.size}"
            )

    def c_violation(self, dims: Sequence[str]) -> str:
        # A product of several dimensions could overflow int64.
        size = c_expression(self.size, dims, "dim{}" if self.size in dims else "(double)dim{}")
        violation = f"{size} < {self.least} || {size} > {self.most}"
        return violation if self.multiple == 1 else f"{violation} || {size} % {self.multiple} != 0"
