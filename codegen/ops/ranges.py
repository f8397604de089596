"""The once-a-call part of TensorFlow's QuantizedAdd, whose operands come with real ranges instead of scales.

Both operators take the four range ends (min_x, max_x, min_y, max_y) last. Every rounding here is TensorFlow's own,
so none of it may be simplified.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln.codegen.graph import Node, Tensor
from opkiln.codegen.ops.base import ScalarSetup, Type, require
from opkiln.codegen.status import Status
from opkiln.schedules.sizes import Shape

END_NAMES = ("min_x", "max_x", "min_y", "max_y")
HEADROOM = 2**14  # the output's range over the widest end
LARGEST_END = np.float32(1e30)
NARROWEST_RANGE = np.float32(1e-30)

_C_ENDS = ", ".join(f"const float *{name}" for name in END_NAMES)
_C_CODES_PARAMETERS = f"const uint8_t *q, {_C_ENDS}, int32_t *codes"
_C_REACH = f"""\
if (!(*min_x >= -{LARGEST_END!s}f && *max_x <= {LARGEST_END!s}f && *max_x - *min_x >= {NARROWEST_RANGE!s}f &&
      *min_y >= -{LARGEST_END!s}f && *max_y <= {LARGEST_END!s}f && *max_y - *min_y >= {NARROWEST_RANGE!s}f))
  return {Status.BAD_ARGUMENT.c_name};
const float reach = fmaxf(fmaxf(-*min_x, *max_x), fmaxf(-*min_y, *max_y)) * {HEADROOM}.0f;
"""


def checked_ends(*ends: Any) -> list[np.float32]:
    with np.errstate(over="ignore"):
        values = [np.float32(np.asarray(end).item()) for end in ends]
    for name, value in zip(END_NAMES, values, strict=True):
        require(abs(value) <= LARGEST_END, f"{name} must be a number within +-1e30, not {value!s}")
    for side, (low, high) in zip("xy", (values[:2], values[2:]), strict=True):
        require(
            high - low >= NARROWEST_RANGE, f"max_{side} ({high!s}) must be above min_{side} ({low!s}), by 1e-30 or more"
        )
    return values


def _reach(ends: list[np.float32]) -> np.float32:
    return np.abs(ends).max() * np.float32(HEADROOM)


def _round_half_away(values: Any) -> Any:
    magnitude = np.abs(values, dtype=np.float64)
    whole = np.floor(magnitude)
    return np.copysign(whole + (magnitude - whole >= 0.5), values)


def _check_end_types(ends: tuple[Tensor, ...]) -> None:
    for name, end in zip(END_NAMES, ends, strict=True):
        require(end.dtype == "float32" and end.size == 1, f"{name} must be one float32, not {end}")


def _codes(side: str, q: np.ndarray, given: Sequence[np.ndarray]) -> np.ndarray:
    ends = checked_ends(*given)
    low, high = ends[:2] if side == "x" else ends[2:]
    reach = np.float64(_reach(ends))
    steps = 2**32 / (2 * reach * (2**32 / (2**32 - 1)))
    scale = np.float64(high - low) * (256 / 255) / 256
    start = np.float32(_round_half_away(low / np.float32(scale))) * np.float32(scale)
    real = (np.float64(start) + q * scale).astype(np.float32).astype(np.float64)
    return _round_half_away(real * steps) - _round_half_away(-reach * steps) - 2**31


def _c_codes(side: str, count: int, byte: str) -> str:
    """With the C expression `byte` as the i-th byte."""
    return f"""{_C_REACH}\
const double steps = 4294967296.0 / (2.0 * reach * (4294967296.0 / 4294967295.0));
const double scale = (double)(*max_{side} - *min_{side}) * (256.0 / 255.0) / 256.0;
const float start = roundf(*min_{side} / (float)scale) * (float)scale;
const double lowest = round(-reach * steps);
for (int32_t i = 0; i < {count}; ++i) {{
  const float real = (float)(start + ({byte}) * scale);
  codes[i] = (int32_t)(round(real * steps) - lowest - 2147483648.0);
}}
return 0;"""


class RangeEnd(ScalarSetup):
    """(*ends) -> the sum's min_z or max_z."""

    sign: int

    def infer(self, *ends: Tensor) -> Type:
        _check_end_types(ends)
        return Type((), "float32")

    def reference(self, node: Node, *ends: np.ndarray) -> np.ndarray:
        return np.asarray(self.sign * _reach(checked_ends(*ends)))

    def c_function(self) -> tuple[str, str]:
        return f"{_C_ENDS}, float *end", f"{_C_REACH}*end = {'-' if self.sign < 0 else ''}reach;\nreturn 0;"


class RangeCodes(ScalarSetup):
    """(bytes, *ends) -> what each of `count` bytes of the operand "x" or "y" stands for, in steps of the sum."""

    side: str
    count: int

    def infer(self, q: Tensor, *ends: Tensor) -> Type:
        _check_end_types(ends)
        require(q.dtype == "uint8" and q.size == self.count, f"{q} is not {self.count} uint8 values")
        return Type(q.shape, "int32")

    def reference(self, node: Node, q: np.ndarray, *ends: np.ndarray) -> np.ndarray:
        return _codes(self.side, q, ends)

    def c_function(self) -> tuple[str, str]:
        return _C_CODES_PARAMETERS, _c_codes(self.side, self.count, "q[i]")


class RangeLine(ScalarSetup):
    """(q, *ends) -> the codes of the bytes 0 and 1, or twice that of q's own byte, which makes a level line.

    The second holds if the call's sizes give q a single element. If they give x one too, only x is converted so.
    """

    side: str
    elements: Shape  # of x and y

    @property
    def sizes(self) -> Shape:
        return self.elements

    def infer(self, q: Tensor, *ends: Tensor) -> Type:
        _check_end_types(ends)
        return Type((2,), "int32")

    def reference(self, node: Node, q: np.ndarray, *ends: np.ndarray) -> np.ndarray:
        is_single = q.size == 1 and (self.side == "x" or int(self.elements[0]) != 1)
        return _codes(self.side, q.repeat(2) if is_single else np.arange(2), ends)

    def c_function(self) -> tuple[str, str]:
        is_single = "x_size == 1" if self.side == "x" else "y_size == 1 && x_size != 1"
        return f"{_C_CODES_PARAMETERS}, int64_t x_size, int64_t y_size", _c_codes(self.side, 2, f"{is_single} ? *q : i")
