"""Sizes: whole numbers, or expressions over bounded dimensions that only a call knows.

An open size stands wherever a number does. Equality compares the expressions. An order is told from the bounds, and
whatever needs the number itself raises `InvalidArgument`, so code that is not ready for open sizes refuses them.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any

from opkiln.errors import InvalidArgument

Size = int  # or an `Open`, which type checkers take for one
Shape = tuple[Size, ...]

MAX_ELEMENTS = 2**31 - 1
DIMENSION_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

if TYPE_CHECKING:
    _Number = int
else:
    _Number = object


@dataclass(frozen=True)
class _Dimension:
    name: str
    least: int
    most: int


@dataclass(frozen=True)
class _Quotient:
    """Rounded down, of a size that is never negative."""

    size: Size
    divisor: int


_Factors = tuple[_Dimension | _Quotient, ...]


def _terms(size: Size) -> dict[_Factors, int]:
    return dict(size.terms) if isinstance(size, Open) else {(): int(size)}


def _sum(terms: Iterable[tuple[Iterable[Any], int]]) -> Size:
    """In the one form in which equal sums of products compare equal."""
    total: Counter[_Factors] = Counter()
    for factors, number in terms:
        total[tuple(sorted(factors, key=repr))] += number
    kept = sorted(((f, number) for f, number in total.items() if number), key=lambda term: (not term[0], repr(term)))
    return Open(tuple(kept)) if any(factors for factors, _ in kept) else total[()]


class Open(_Number):
    """A sum of products of dimensions and quotients."""

    __array_ufunc__ = None  # so that numpy's integers leave their arithmetic to this class

    def __init__(self, terms: tuple[tuple[_Factors, int], ...]) -> None:
        self.terms = terms

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Open) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms, *_terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        return _sum(((*a, *b), m * n) for a, m in self.terms for b, n in _terms(other).items())

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, divisor: Size) -> Size:
        """An open divisor must be a factor of every term."""
        (common, number), *others = _terms(divisor).items()
        if not others and all(n % number == 0 and Counter(common) <= Counter(factors) for factors, n in self.terms):
            return _sum(((Counter(factors) - Counter(common)).elements(), n // number) for factors, n in self.terms)
        return _sum([([_Quotient(self, int(divisor))], 1)])

    def __mod__(self, divisor: Size) -> Size:
        return self - self // divisor * divisor

    def __lt__(self, other: Size) -> bool:
        return most(difference := self - other) < 0 or (least(difference) < 0 and int(self) < other)

    def __gt__(self, other: Size) -> bool:
        return -self < -other

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __index__(self) -> int:
        raise InvalidArgument(f"the size {self} must be fixed here; pin it with --shape")

    def __str__(self) -> str:
        return spelled(self)

    def __repr__(self) -> str:
        return repr(spelled(self))


def dimension(name: str, least: int = 0, most: int = MAX_ELEMENTS) -> Size:
    return _sum([([_Dimension(name, least, most)], 1)])


def dimensions(*names: str) -> Shape:
    return tuple(map(dimension, names))


def is_open(*sizes: object) -> bool:
    return any(isinstance(size, Open) for size in sizes)


def ceil_div(total: Any, part: int) -> Any:
    """Of a size, or of an index in a kernel."""
    return (total + (part - 1)) // part


def dense_strides(shape: Sequence[Size]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _evaluated(size: Size, value_of: Callable[[_Dimension | _Quotient, int], Any]) -> Any:
    """`value_of` is given a factor and its term's number."""
    return sum(math.prod((value_of(factor, n) for factor in factors), start=n) for factors, n in _terms(size).items())


def most(size: Size) -> int:
    def extreme(factor: _Dimension | _Quotient, number: int) -> int:
        if isinstance(factor, _Dimension):
            return factor.most if number > 0 else factor.least
        return (most if number > 0 else least)(factor.size) // factor.divisor

    return _evaluated(size, extreme) if is_open(size) else size


def least(size: Size) -> int:
    return -most(-size)


def pinned(size: Size, values: Mapping[str, Size]) -> Size:
    """With these values for its dimensions. Others stay open."""

    def value_of(factor: _Dimension | _Quotient, _: int) -> Size:
        if isinstance(factor, _Dimension):
            return values.get(factor.name, _sum([([factor], 1)]))
        return pinned(factor.size, values) // factor.divisor

    return _evaluated(size, value_of)


def spelled(size: Size, name_of: Callable[[str], str] = str) -> str:
    """As C and manifests write it, such as "pixels*1024" or "length/2"."""

    def factor_text(factor: _Dimension | _Quotient, is_first: bool) -> str:
        if isinstance(factor, _Dimension):
            return name_of(factor.name)
        whole = spelled(factor.size, name_of)
        text = f"({whole})/{factor.divisor}" if len(_terms(factor.size)) > 1 else f"{whole}/{factor.divisor}"
        return text if is_first else f"({text})"

    def term_text(factors: _Factors, number: int) -> str:
        texts = [factor_text(factor, i == 0) for i, factor in enumerate(factors)]
        return "-" * (number < 0) + "*".join(texts if texts and abs(number) == 1 else [*texts, str(abs(number))])

    return " + ".join(term_text(*term) for term in _terms(size).items()).replace("+ -", "- ")


def parsed(text: str | int, dims: Sequence[str] = ()) -> Size:
    """A size as a manifest states it, from left to right. Other text raises `ValueError`."""
    if text in dims:
        return dimension(str(text))
    size = 1
    for operation, term in re.findall(r"([*/])([^*/]*)", f"*{text}"):
        value = dimension(term) if DIMENSION_NAME.fullmatch(term) else int(term)
        size = size * value if operation == "*" else size // max(value, 1)
    return size


def with_sizes(record: Any, replacement: Callable[[Size], Any]) -> Any:
    """Nested tuples and dataclasses with each open size replaced."""
    if isinstance(record, Open):
        return replacement(record)
    if type(record) is tuple:
        return tuple(with_sizes(each, replacement) for each in record)
    if is_dataclass(record) and not isinstance(record, type):
        values = {field.name: with_sizes(getattr(record, field.name), replacement) for field in fields(record)}
        return replace(record, **values)
    return record


def open_sizes(record: object) -> list[Size]:
    """Each once, in the order in which they first appear."""
    found: dict[Size, Size] = {}
    with_sizes(record, lambda size: found.setdefault(size, size))
    return list(found)


@dataclass(frozen=True)
class Limit:
    """What a size must satisfy. A number is checked at once, and an open size by the built function."""

    what: str
    size: Size
    least: int = 0
    most: int = MAX_ELEMENTS
    multiple: int = 1

    def check(self) -> None:
        if is_open(self.size):
            return
        for broken, rule in (
            (self.size < self.least, f"at least {self.least}"),
            (self.size > self.most, f"at most {self.most}"),
            (self.size % self.multiple, f"a multiple of {self.multiple}"),
        ):
            if broken:
                raise InvalidArgument(f"{self.what} must be {rule}, not {self.size}")
