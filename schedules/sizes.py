"""Sizes: whole numbers, or expressions over bounded dimensions that only a call knows.

An open size stands wherever a number does. Equality compares the expressions. An order is told from the bounds, and
whatever needs the number itself raises `NeedsFixedSize`, so code that is not ready for open sizes refuses them.
"""

from __future__ import annotations

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import lru_cache, reduce
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from opkiln.errors import InvalidArgument

Size = int  # or an `Open`, which type checkers take for one
Shape = tuple[Size, ...]

MAX_ELEMENTS = 2**31 - 1
DIMENSION_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_MOST_TRIED = 2**19  # combinations of values for which a bound is found by trying them all

if TYPE_CHECKING:
    _Number = int
else:
    _Number = object


class NeedsFixedSize(InvalidArgument):
    """An optional rewrite that raises it is left out."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy

    def __str__(self) -> str:
        return f"{self.reason}; {self.remedy}"

    @classmethod
    def of(cls, size: Size, purpose: str = "here") -> NeedsFixedSize:
        names = " and ".join(repr(each.name) for each in dimensions_in(size))
        return cls(f"the size {size} must be fixed {purpose}", f"pin {names} with --shape, in place of --dim")


def require_fixed(purpose: str, *sizes: Size) -> None:
    for size in filter(is_open, sizes):
        raise NeedsFixedSize.of(size, purpose)


@dataclass(frozen=True)
class Dimension:
    name: str
    least: int
    most: int


@dataclass(frozen=True)
class _Quotient:
    """Rounded down, of a size that is never negative."""

    size: Size
    divisor: int


@dataclass(frozen=True)
class _Largest:
    sizes: Shape


_Factor = Dimension | _Quotient | _Largest
_Factors = tuple[_Factor, ...]


def _terms(size: Size) -> dict[_Factors, int]:
    return dict(size.terms) if isinstance(size, Open) else {(): operator.index(size)}


def _order(factors: _Factors) -> tuple[int, list[str]]:
    """Higher degrees come first. Multiplying two products by a third keeps their order, as long division needs."""
    return -len(factors), [*map(_text, factors)]


_text = lru_cache(maxsize=4096)(repr)


def _sum(terms: Iterable[tuple[Iterable[Any], int]]) -> Size:
    """In the one form in which equal sums of products compare equal."""
    total: Counter[_Factors] = Counter()
    for factors, number in terms:
        total[tuple(sorted(factors, key=_text))] += number
    kept = sorted(((factors, number) for factors, number in total.items() if number), key=lambda term: _order(term[0]))
    return Open(tuple(kept)) if any(factors for factors, _ in kept) else total[()]


def _of(factor: _Factor) -> Size:
    low, high = _factor_interval(factor)
    return low if low == high else Open((((factor,), 1),))


class Open(_Number):
    """A sum of products of dimensions, quotients and maxima."""

    __array_ufunc__ = None  # so that numpy's integers leave their arithmetic to this class

    def __init__(self, terms: tuple[tuple[_Factors, int], ...]) -> None:
        self.terms, self._hash = terms, hash(terms)

    def __reduce__(self) -> tuple[Any, ...]:
        return Open, (self.terms,)  # a hash holds only in its own process

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Open) and self._hash == other._hash and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms, *self._operand(other).items()])

    def __mul__(self, other: Size) -> Size:
        return _sum(((*a, *b), m * n) for a, m in self.terms for b, n in self._operand(other).items())

    __radd__, __rmul__ = __add__, __mul__

    def _operand(self, other: Any) -> dict[_Factors, int]:
        return _terms(other) if is_open(other) or isinstance(other, int | np.integer) else self.__index__()

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return maximum(self, -self)

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, divisor: Size) -> Size:
        """An open divisor must be a factor."""
        exact = exact_quotient(self, divisor)
        return _quotient(self, int(divisor)) if exact is None else exact

    def __mod__(self, divisor: Size) -> Size:
        return self - self // divisor * divisor

    def __divmod__(self, divisor: Size) -> tuple[Size, Size]:
        return self // divisor, self % divisor

    def __lt__(self, other: Size) -> bool:
        return most(self) < least(other) or most(self - other) < 0 or (least(self - other) < 0 and self.__index__())

    def __gt__(self, other: Size) -> bool:
        return least(self) > most(other) or least(self - other) > 0 or (most(self - other) > 0 and self.__index__())

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __index__(self, *_: object) -> NoReturn:
        raise NeedsFixedSize.of(self)

    __truediv__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rdivmod__ = bit_length = __index__

    def __str__(self) -> str:
        return spelled(self)

    def __repr__(self) -> str:
        return repr(spelled(self))


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """If the divisor is a factor, whatever the dimensions are."""
    (leading, number), *_ = _terms(divisor).items()
    result = 0
    while size != 0:
        (factors, n), *_ = _terms(size).items()
        if n % number or not Counter(leading) <= Counter(factors):
            return None
        step = _sum([((Counter(factors) - Counter(leading)).elements(), n // number)])
        result, size = result + step, size - step * divisor
    return result


def _quotient(size: Size, divisor: int) -> Size:
    """Whole multiples are taken out, and a quotient's quotient is one, so that halving twice equals quartering."""
    if divisor < 0:
        return -size // -divisor
    whole = _sum((factors, number // divisor) for factors, number in _terms(size).items())
    rest = size - whole * divisor
    if not is_open(rest):
        return whole
    for factors, number in _terms(rest).items():
        if len(factors) == number == 1 and isinstance(inner := factors[0], _Quotient):
            return whole + (inner.size + (rest - _of(inner)) * inner.divisor) // (divisor * inner.divisor)
    if (common := math.gcd(divisor, *(number for factors, number in _terms(rest).items() if factors))) > 1:
        return whole + _sum((factors, n // common) for factors, n in _terms(rest).items()) // (divisor // common)
    lowest = min(least(rest) // divisor, 0)  # C rounds toward zero
    return whole + lowest + _of(_Quotient(rest - lowest * divisor, divisor))


def maximum(*sizes: Size) -> Size:
    kept: list[Size] = []
    for size in (part for each in sizes for part in _candidates(each)):
        if not any(least(other - size) >= 0 for other in kept):
            kept = [*(other for other in kept if least(size - other) < 0), size]
    return kept[0] if len(kept) == 1 else _of(_Largest(tuple(sorted(kept, key=str))))


def _candidates(size: Size) -> Shape:
    (factors, number), *others = _terms(size).items()
    is_maximum = not others and len(factors) == number == 1 and isinstance(factors[0], _Largest)
    return factors[0].sizes if is_maximum and isinstance(factors[0], _Largest) else (size,)


def minimum(*sizes: Size) -> Size:
    return -maximum(*(-size for size in sizes))


def added_terms(size: Size) -> Size:
    """Without its constant, and without what it subtracts."""
    return _sum((factors, number) for factors, number in _terms(size).items() if factors and number > 0)


def is_positive(size: Size) -> Size:
    """1 or 0."""
    return minimum(maximum(size, 0), 1)


def dimension(name: str, least: int = 0, most: int = MAX_ELEMENTS) -> Size:
    """One whose bounds meet is that number."""
    return _of(Dimension(name, least, most))


def dimensions(*names: str) -> Shape:
    return tuple(map(dimension, names))


def dimensions_in(*sizes: Size) -> list[Dimension]:
    found: list[Dimension] = []
    for factor in (factor for size in sizes for factors in _terms(size) for factor in factors):
        found += [factor] if isinstance(factor, Dimension) else dimensions_in(*_parts(factor))
    return list(dict.fromkeys(found))


def _parts(factor: _Quotient | _Largest) -> Shape:
    return (factor.size,) if isinstance(factor, _Quotient) else factor.sizes


def is_open(*sizes: object) -> bool:
    return any(isinstance(size, Open) for size in sizes)


def ceil_div(total: Any, part: int) -> Any:
    """Of a size, or of an index in a kernel."""
    return (total + (part - 1)) // part


def rounded_up(total: Any, part: int) -> Any:
    """To a multiple of `part`."""
    return ceil_div(total, part) * part


def dense_strides(shape: Sequence[Size]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def spanned(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """The elements from a view's first to its last, gaps included. For one that is not empty and runs forward."""
    return 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


def _evaluated(size: Size, value_of: Callable[[Dimension], Any], largest: Callable[..., Any]) -> Any:
    def value(factor: _Factor) -> Any:
        if isinstance(factor, Dimension):
            return value_of(factor)
        parts = [_evaluated(part, value_of, largest) for part in _parts(factor)]
        return parts[0] // factor.divisor if isinstance(factor, _Quotient) else largest(*parts)

    return sum(math.prod(map(value, factors), start=number) for factors, number in _terms(size).items())


def pinned(size: Size, values: Mapping[str, Size]) -> Size:
    """With these sizes for its dimensions. Others stay open."""
    return _evaluated(size, lambda each: values[each.name] if each.name in values else _of(each), maximum)


def every_value(size: Size, of: Sequence[Dimension]) -> np.ndarray:
    """With an axis for each of these dimensions, from its least to its most."""
    grids = dict(zip((each.name for each in of), np.ix_(*(np.arange(d.least, d.most + 1) for d in of)), strict=True))
    return values_at(size, grids)


def values_at(size: Size, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """With an array for each of its dimensions."""
    return np.asarray(_evaluated(size, lambda each: values[each.name], lambda *parts: reduce(np.maximum, parts)))


def _factor_interval(factor: _Factor) -> tuple[int, int]:
    if isinstance(factor, Dimension):
        return factor.least, factor.most
    lows, highs = zip(*map(_bounds, _parts(factor)), strict=True)
    divisor = factor.divisor if isinstance(factor, _Quotient) else 1
    return max(lows) // divisor, max(highs) // divisor


def _interval(size: Size) -> tuple[int, int]:
    """As if each factor could vary on its own."""
    low = high = 0
    for factors, number in _terms(size).items():
        corners = [number]
        for factor in factors:
            corners = [corner * end for corner in (min(corners), max(corners)) for end in _factor_interval(factor)]
        low, high = low + min(corners), high + max(corners)
    return low, high


def _grows(size: Size) -> bool:
    return all(
        not factors or (number > 0 and all(isinstance(f, Dimension) or all(map(_grows, _parts(f))) for f in factors))
        for factors, number in _terms(size).items()
    )


@lru_cache(maxsize=2**14)
def _bounds(size: Size) -> tuple[int, int]:
    (low, high), used = _interval(size), dimensions_in(size)
    if _grows(size) or _grows(-size):
        return low, high
    if math.prod(each.most - each.least + 1 for each in used) <= _MOST_TRIED and max(-low, high) < 2**62:
        values = every_value(size, used)
        return int(values.min()), int(values.max())
    # Counted from their least values, more terms cancel: n * m - n is n * (m - 1).
    shifted = pinned(size, {each.name: each.least + dimension(each.name, 0, each.most - each.least) for each in used})
    return max(low, _interval(shifted)[0]), min(high, _interval(shifted)[1])


def least(size: Size) -> int:
    return _bounds(size)[0] if isinstance(size, Open) else size


def most(size: Size) -> int:
    return _bounds(size)[1] if isinstance(size, Open) else size


def typical(size: Size) -> int:
    """What to choose a schedule for: its value with each dimension at the geometric mean of its bounds."""
    middles = {each.name: math.isqrt(max(each.least, 1) * each.most) for each in dimensions_in(size)}
    return pinned(size, middles)


def covering(size: Size, known: Collection[str]) -> Size:
    """A size in these dimensions alone that is never less."""
    bound = pinned(size, {each.name: each.most for each in dimensions_in(size) if each.name not in known})
    return bound if _grows(size) or least(bound - size) >= 0 else most(size)


def spelled(size: Size, name_of: Callable[[str], str] = str, largest: str = "max", quotient: str = "{}/{}") -> str:
    """As C and manifests write it, such as "pixels*1024" or "(length + 1)/2". `largest` names a function of two."""

    def factor_text(factor: _Factor, is_first: bool) -> str:
        if isinstance(factor, Dimension):
            return name_of(factor.name)
        parts = [spelled(part, name_of, largest, quotient) for part in _parts(factor)]
        if isinstance(factor, _Largest):
            return reduce(lambda a, b: f"{largest}({a}, {b})", parts)
        text = quotient.format(f"({parts[0]})" if len(_terms(factor.size)) > 1 else parts[0], factor.divisor)
        return text if is_first else f"({text})"

    def term_text(factors: _Factors, number: int) -> str:
        texts = [factor_text(factor, i == 0 and number > 0) for i, factor in enumerate(factors)]
        return "-" * (number < 0) + "*".join(texts if texts and abs(number) == 1 else [*texts, str(abs(number))])

    return " + ".join(term_text(*term) for term in _terms(size).items()).replace("+ -", "- ")


def solved(sizes: Iterable[tuple[Size, int]]) -> dict[str, int]:
    """The least values of the dimensions that give each size its number, as far as one follows from another."""
    values: dict[str, int] = {}
    waiting = sorted(((size, number) for size, number in sizes if is_open(size)), key=lambda pair: len(str(pair[0])))
    for size, number in waiting * 2:
        if len(unknown := dimensions_in(size := pinned(size, values))) != 1:
            continue
        (each,) = unknown
        if size == _of(each):
            values[each.name] = number
        elif (found := np.flatnonzero(every_value(size, [each]) == number)).size:
            values[each.name] = each.least + int(found[0])
    return values


def with_sizes(record: Any, replacement: Callable[[Size], Any]) -> Any:
    """Nested tuples and dataclasses with each open size replaced."""
    if isinstance(record, Open):
        return replacement(record)
    if isinstance(record, int | str):
        return record
    if type(record) is tuple:
        parts = [with_sizes(each, replacement) for each in record]
        return record if all(map(operator.is_, parts, record)) else tuple(parts)
    if hasattr(type(record), "with_sizes"):
        return record.with_sizes(replacement)
    if is_dataclass(record) and not isinstance(record, type):
        old = {field.name: getattr(record, field.name) for field in fields(record)}
        changes = {name: new for name, value in old.items() if (new := with_sizes(value, replacement)) is not value}
        return replace(record, **changes) if changes else record
    return record


def open_sizes(record: object) -> list[Size]:
    """Each once, in the order in which they first appear."""
    found: dict[Size, Size] = {}
    with_sizes(record, lambda size: found.setdefault(size, size))
    return list(found)
