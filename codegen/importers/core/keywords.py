"""Checks on the operators' keywords. Each returns the value in the one form that the operators work with."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from opkiln.codegen.graph import MAX_RANK, Quant, Tensor
from opkiln.codegen.ops.base import require
from opkiln.schedules.dtypes import DType
from opkiln.schedules.sizes import DIMENSION_NAME, Shape, Size, dimension, is_open

_SHORT_TYPES = {"f32": "float32", "fp32": "float32", "i8": "int8", "s8": "int8", "u8": "uint8"}


def integer(keyword: str, value: Any) -> int:
    require(isinstance(value, Integral) and not isinstance(value, bool), f"{keyword} must be an integer, not {value!r}")
    return int(value)


def real(keyword: str, value: Any) -> float:
    require(isinstance(value, Real) and not isinstance(value, bool), f"{keyword} must be a number, not {value!r}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf if value > 0 else -math.inf
    require(not math.isnan(number), f"{keyword} must be a number, not NaN")
    return number


def single(keyword: str, value: Any) -> float:
    """A number rounded to float32, which may make it infinite."""
    with np.errstate(over="ignore"):
        return float(np.float32(real(keyword, value)))


def element_type(value: Any, allowed: Sequence[DType]) -> DType:
    choices = " or ".join(allowed)
    name = _SHORT_TYPES.get(value.lower(), value.lower()) if isinstance(value, str) else ""
    require(name in allowed, f"dtype must be {choices}, not {value!r}")
    return DType(name)


def shape(keyword: str, value: Any) -> Shape:
    require(isinstance(value, list | tuple), f'{keyword} must be a list such as ["batch", 64], not {value!r}')
    require(len(value) <= MAX_RANK, f"{keyword} has rank {len(value)}; the limit is {MAX_RANK}")
    return tuple(_dimension(keyword, size) for size in value)


def _dimension(keyword: str, size: Any) -> Size:
    if is_open(size):
        return size
    if isinstance(size, str):
        require(
            DIMENSION_NAME.fullmatch(size),
            f"{size!r} in {keyword} cannot name a run-time dimension; "
            "write a name of ASCII letters, digits and underscores, or a number without quotes",
        )
        return dimension(size)
    size = integer(f"each dimension in {keyword}", size)
    require(size >= 0, f"{keyword} has the negative dimension {size}; give a run-time dimension a name instead")
    return size


def real_bounds(prefix: str, low: Any, high: Any) -> tuple[float, float]:
    """The keywords {prefix}min and {prefix}max. One that is None leaves its side open."""
    low = -math.inf if low is None else single(f"{prefix}min", low)
    high = math.inf if high is None else single(f"{prefix}max", high)
    require(low <= high, f"{prefix}min ({low:g}) must not be above {prefix}max ({high:g})")
    return low, high


def stored_bounds(dtype: DType, low: Any, high: Any) -> tuple[float, float]:
    """The keywords min and max in the numbers that `dtype` stores."""
    low, high = real_bounds("", low, high)
    if dtype.is_float:
        return low, high
    least, most = dtype.limits
    low, high = least if low == -math.inf else low, most if high == math.inf else high
    for keyword, bound in (("min", low), ("max", high)):
        fits = least <= bound <= most and bound == int(bound)
        require(fits, f"{keyword} must be a whole number from {least} to {most} for {dtype}, not {bound:g}")
    return int(low), int(high)


def quantization(tensor: str, dtype: DType, scale: Any, zero_point: Any) -> Quant | None:
    """The keywords {tensor}_scale and {tensor}_zero_point."""
    if dtype.is_float:
        unset = scale is None and zero_point is None
        require(unset, f"{tensor}_scale and {tensor}_zero_point are for int8 and uint8; leave them out for float32")
        return None
    require(scale is not None, f"{tensor}_scale is needed for {dtype}")
    is_normal = float(np.finfo(np.float32).tiny) <= single(f"{tensor}_scale", scale) < math.inf
    require(is_normal, f"{tensor}_scale must be a positive normal float32, not {scale}")
    zero_point, (least, most) = integer(f"{tensor}_zero_point", 0 if zero_point is None else zero_point), dtype.limits
    fits = least <= zero_point <= most
    require(fits, f"{tensor}_zero_point must be from {least} to {most} for {dtype}, not {zero_point}")
    return Quant.of(scale, zero_point)


def scale_ratio(x: Tensor, y: Tensor) -> float:
    with np.errstate(over="ignore", under="ignore"):
        return float(x.affine.scale / y.affine.scale)


def row_stride(keyword: str, value: Any, channels: Size) -> Size:
    if value is None:
        return channels
    stride = integer(keyword, value)
    least = 1 if is_open(channels) else channels
    require(stride >= least, f"{keyword} ({stride}) must not be below channels ({channels}); strides count elements")
    return stride


def restated(keyword: str, value: Any, size: Size) -> None:
    """A keyword that the shape already implies."""
    if value is not None and value != size:
        require(integer(keyword, value) == size, f"{keyword} is {value}, but the shape makes it {size}")
