"""float32 functions as expressions with no branch and no call, so that loops over them stay on vector code.

Each is within about 1e-6 of the true value, relative, and keeps NaN. The coefficients are minimax fits. A result
may name its parts, so it can stand only once in a larger expression.
"""

import math
from collections.abc import Sequence

from opkiln.codegen.ops.quantized import clamped
from opkiln.schedules.deferred import tirx
from opkiln.schedules.problems import Expr, named

_MANTISSA_BITS = 23
_LN2_HIGH = 355 / 512  # so few bits that its product with any exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH


def real(value: float) -> Expr:
    return tirx.const(value, "float32")


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first. Named steps let a kernel take each for several vectors at once."""
    first, *rest = coefficients
    if len(rest) == 1:
        return real(rest[0]) * x + real(first)
    return named(_polynomial(x, rest), lambda total: total * x + real(first))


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
