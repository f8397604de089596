"""float32 functions as expressions with no branch and no call, so that loops over them stay on vector code.

Each is within about 1e-6 of the true value, relative, and keeps NaN. The coefficients are minimax fits. A result
may name its parts, so it can stand only once in a larger expression.
"""

import math
from collections.abc import Sequence

from opkiln.codegen.ops.quantized import clamped
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import Names, named, real
from opkiln.schedules.problems import Expr

_MANTISSA_BITS = 23
_LN2_HIGH = 355 / 512  # so few bits that its product with any exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_TURNS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4  # in one radian, times 2^184
_ROUNDER = 1.5 * 2**52  # a float64 sum with it has no fraction, and the whole part in its low bits


def _double(value: float) -> Expr:
    return tirx.const(value, "float64")


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first. Named steps let a kernel take each for several vectors at once."""
    first, second, *rest = (tirx.const(each, DType.of(x)) for each in coefficients)
    return named(_polynomial(x, coefficients[1:]), lambda total: total * x + first) if rest else second * x + first


def exp(x: Expr) -> Expr:
    """2^n * e^r with a small r. Results below 2e-38 are 0, which also spares the processor subnormal numbers."""
    # Adding 1.5 * 2^23 rounds to a whole number, and leaves n + 126, the exponent field of 2^(n - 1), in the low bits.
    shift = real(1.5 * 2**_MANTISSA_BITS + 126)
    series = [2 * term for term in (1.0, 0.999999707, 0.499991492, 0.166676366, 0.0418979701, 0.00829030628)]

    def from_shifted(x: Expr, shifted: Expr) -> Expr:
        rest = named(shifted - shift, lambda n: n * real(-_LN2_LOW) + (n * real(-_LN2_HIGH) + x))
        half_power = tirx.reinterpret("uint32", shifted) << tirx.const(_MANTISSA_BITS, "uint32")
        return named(rest, lambda r: _polynomial(r, series)) * tirx.reinterpret("float32", half_power)

    # Naming the shifted value also keeps TVM's simplifier from cancelling the shift.
    limited = named(x, lambda x: clamped(x, real(-87.5), real(89)))
    return named(limited, lambda x: named(x * real(1 / math.log(2)) + shift, lambda shifted: from_shifted(x, shifted)))


def small_sine(x: Expr) -> Expr:
    """Within a quarter turn of 0, by its Taylor series."""
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(6)]
    return named(x, lambda x: x * named(x * x, lambda square: _polynomial(square, series)))


def _part_of_turn(names: Names, x: Expr) -> Expr:
    """From -1/2 to 1/2, in float64. Products with 28 bits of the factor are exact, so whole turns drop out of each."""
    x, turns = names.add(x.astype("float64")), None
    for last_bit in range(28, 141, 28):
        part = x * _double((_TURNS >> 184 - last_bit) % 2**28 / 2**last_bit)
        total = names.add(part if turns is None else part + turns)
        if last_bit <= 84:  # it may be too large to round, and is then a whole number, like the bound
            total = names.add(clamped(total, _double(-(2.0**51)), _double(2.0**51)))
        turns = names.add(total - names.add(names.add(total + _double(_ROUNDER)) - _double(_ROUNDER)))
    return names.add(x * _double(_TURNS % 2**44 / 2**184) + turns)


def _sine_of_turns(turns: Expr) -> Expr:
    return small_sine((turns * _double(2 * math.pi)).astype("float32"))


def sin(x: Expr) -> Expr:
    turns = _part_of_turn(names := Names(), x)
    beyond = tirx.Select(turns < _double(0), _double(-0.5), _double(0.5)) - turns
    sine = names.add(_sine_of_turns(tirx.Select(tirx.abs(turns) > _double(0.25), beyond, turns)))
    return names.around(tirx.Select(tirx.abs(x) < real(2.0**-12), x, clamped(sine, real(-1), real(1))))


def cos(x: Expr) -> Expr:
    turns = _part_of_turn(names := Names(), x)
    cosine = names.add(_sine_of_turns(_double(0.25) - tirx.abs(turns)))
    return names.around(tirx.Select(tirx.abs(x) < real(2.0**-12), real(1), clamped(cosine, real(-1), real(1))))


def _positive_power(names: Names, base: Expr, exponent: Expr) -> Expr:
    """In float64 throughout, so that a power which float32 holds comes out exactly."""
    add, root_half = names.add, 0x3FE6A09E667F3BCD

    def whole(value: int) -> Expr:
        return tirx.const(value, "uint64")

    moved = add(tirx.reinterpret("uint64", base.astype("float64")) + whole((1023 << 52) - root_half))
    field = add(tirx.reinterpret("float64", moved >> whole(52) | whole(1075 << 52)) - _double(2.0**52 + 1023))
    m = add(tirx.reinterpret("float64", (moved & whole(2**52 - 1)) + whole(root_half)))
    s = add((m - _double(1)) / (m + _double(1)))
    # Fields of 0 and of all ones are too near for a small exponent.
    ends = tirx.Select(base < real(math.inf), tirx.Select(base > real(0), real(0), real(-math.inf)), base)
    series = _polynomial(add(s * s), [2 / math.log(2) / (2 * k + 1) for k in range(7)])
    logarithm = add(add(s * series + field) + ends.astype("float64"))
    power = add(clamped(add(logarithm * exponent.astype("float64")), _double(-200), _double(200)))
    shifted = add(power + _double(_ROUNDER + 1023))
    rest = add(power - add(shifted - _double(_ROUNDER + 1023)))
    scale = tirx.reinterpret("float64", tirx.reinterpret("uint64", shifted) << whole(52))
    return add((_polynomial(rest, [math.log(2) ** k / math.factorial(k) for k in range(10)]) * scale).astype("float32"))


def power(base: Expr, exponent: Expr) -> Expr:
    """With C's special cases."""
    add = (names := Names()).add
    size, far = add(tirx.abs(base)), add(tirx.abs(exponent))
    result = _positive_power(names, size, exponent)
    result = add(tirx.Select(tirx.And(tirx.EQ(size, real(1)), far > real(1)), real(1), result))
    count = add(tirx.Select(far < real(2.0**24), far, real(0)))  # all larger ones are even
    whole = add(count.astype("int32"))
    sign = tirx.reinterpret("uint32", base) & whole.astype("uint32") << tirx.const(31, "uint32")
    signed = tirx.reinterpret("float32", tirx.reinterpret("uint32", result) ^ sign)
    rooted = tirx.Select(tirx.And(base < real(0), size < real(math.inf)), real(math.nan), result)
    result = tirx.Select(whole.astype("float32") < count, rooted, signed)
    return names.around(tirx.Select(tirx.Or(tirx.EQ(base, real(1)), tirx.EQ(exponent, real(0))), real(1), result))


def _log_of_ratio(s: Expr, terms: int) -> Expr:
    """log((1 + s) / (1 - s)), by its Taylor series."""
    return named(s, lambda s: s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(terms)]))


def log(x: Expr) -> Expr:
    """n * log(2) + log(m), with m between sqrt(1/2) and sqrt(2)."""
    subnormal = x < real(2.0**-126)
    root_half = 0x3F3504F3
    bits = tirx.reinterpret("int32", x * tirx.Select(subnormal, real(2.0**_MANTISSA_BITS), real(1)))
    offset = (bits & 0x7FFFFFFF) - root_half
    n = (offset >> _MANTISSA_BITS).astype("float32") - tirx.Select(subnormal, real(_MANTISSA_BITS), real(0))
    m = tirx.reinterpret("float32", (offset & (2**_MANTISSA_BITS - 1)) + root_half)
    ordinary = n * real(math.log(2)) + _log_of_ratio((m - real(1)) / (m + real(1)), 4)
    special = tirx.Select(x < real(0), real(math.nan), tirx.Select(x <= real(0), real(-math.inf), x))
    return tirx.Select(tirx.And(x > real(0), x < real(math.inf)), ordinary, special)


def log1p_of_fraction(x: Expr) -> Expr:
    """log(1 + x), for x from 0 to 1."""
    return named(x, lambda x: _log_of_ratio(x / (x + real(2)), 7))


def log1p(x: Expr) -> Expr:
    """log(1 + x). The series takes over where the sum would lose x's low bits."""
    return tirx.Select(tirx.abs(x) < real(0.5), _log_of_ratio(x / (x + real(2)), 7), log(x + real(1)))


def sigmoid(x: Expr) -> Expr:
    return named(exp(-x), lambda power: real(1) / (real(1) + power))


def _saturating(x: Expr, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Expr:
    """An odd function that is x * P(x^2) / Q(x^2) up to the limit, and exactly 1 beyond it."""
    square = x * x
    ratio = x * _polynomial(square, numerator) / _polynomial(square, denominator)
    return named(tirx.Select(square > real(limit**2), x, ratio), lambda y: clamped(y, real(-1), real(1)))


def tanh(x: Expr) -> Expr:
    numerator = (1.0, 0.128953457, 0.00291816076, 1.10687998e-05)
    return _saturating(x, 8.4, numerator, (1.0, 0.462285637, 0.0236818496, 0.000233994066, 2.34373762e-07))


def erf(x: Expr) -> Expr:
    slope = 2 / math.sqrt(math.pi)
    numerator = [slope * term for term in (1.0, 0.253191954, 0.0560812753, 0.00646395021, 0.000235161996)]
    return _saturating(x, 3.8, numerator, (1.0, 0.586521206, 0.151613441, 0.022105889, 0.00183483955, 1.58975575e-05))
