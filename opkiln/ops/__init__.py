"""The core operators on numpy arrays.

Sizes, strides, bounds and scales are run-time arguments, so each operator is compiled once for a type, on first use,
and kept on disk. Quantized values stand for `scale * (q - zero_point)`; zero points default to 0. `out` receives the
result and is returned, and may be an input. Invalid arguments raise `opkiln.Error` before anything is written.
"""

import ctypes
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from opkiln.codegen.importers import core as operators
from opkiln.codegen.importers.core.keywords import single
from opkiln.codegen.ops.ranges import END_NAMES, checked_ends
from opkiln.errors import InvalidArgument
from opkiln.ops import buffers, direct

__all__ = ["add", "clamp", "global_average_pool", "hardswish", "quantized_add", "split"]

_Ends = ctypes.c_float * len(END_NAMES)


def _pair(names: str, first: ArrayLike, second: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    a, b = direct.dense(names[0], first), direct.dense(names[1], second)
    if a.dtype != b.dtype:
        raise InvalidArgument(f"{names[0]} is {a.dtype} and {names[1]} is {b.dtype}; give both the same 8-bit type")
    return a, b


def quantized_add(
    x: ArrayLike, y: ArrayLike, min_x: float, max_x: float, min_y: float, max_y: float, *, out: np.ndarray | None = None
) -> tuple[np.ndarray, np.float32, np.float32]:
    """TensorFlow's QuantizedAdd of two uint8 tensors that span the given real ranges: (int32 z, min_z, max_z).

    The shapes are equal, or one side has a single element or is the other's trailing dimensions.
    """
    x, y = _pair("xy", x, y)
    prepared = direct.prepare(operators.QuantizedAdd, x.dtype, x.shape, y_shape=y.shape)
    try:
        ends = _Ends(min_x, max_x, min_y, max_y)
    except (TypeError, OverflowError):
        given = map(direct.number, (min_x, max_x, min_y, max_y))
        ends = _Ends(*map(single, END_NAMES, given))
    scalars = (ends, ctypes.byref(ends, 4), ctypes.byref(ends, 8), ctypes.byref(ends, 12))
    try:
        z, min_z, max_z = prepared.run((x, y), None if out is None else (out, None, None), scalars)
    except InvalidArgument:
        checked_ends(*ends)  # names the cause, where C has only a status
        raise
    return z, min_z[()], max_z[()]


def add(
    a: ArrayLike,
    b: ArrayLike,
    *,
    a_scale: float,
    a_zero_point: int = 0,
    b_scale: float,
    b_zero_point: int = 0,
    output_scale: float,
    output_zero_point: int = 0,
    output_min: float | None = None,
    output_max: float | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The sum of two int8 or two uint8 tensors, as quantized models add. Shapes are as for `quantized_add`.

    `output_min` and `output_max` are real values.
    """
    a, b = _pair("ab", a, b)
    prepared = direct.prepare(
        operators.ScaledAdd,
        a.dtype,
        a.shape,
        b_shape=b.shape,
        a_scale=a_scale,
        a_zero_point=a_zero_point,
        b_scale=b_scale,
        b_zero_point=b_zero_point,
        output_scale=output_scale,
        output_zero_point=output_zero_point,
        output_min=output_min,
        output_max=output_max,
    )
    return prepared.run((a, b), None if out is None else (out,))[0]


def hardswish(
    x: ArrayLike,
    alpha: float = operators.HardSwish.alpha,
    beta: float = operators.HardSwish.beta,
    *,
    input_scale: float | None = None,
    input_zero_point: int | None = None,
    output_scale: float | None = None,
    output_zero_point: int | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """`x * clip(alpha * x + beta, 0, 1)` in float32, or in int8 or uint8 with scales.

    The defaults are Tengine's. ONNX and TFLite compute with `alpha=1/6`.
    """
    x = direct.dense("x", x)
    prepared = direct.prepare(
        operators.HardSwish,
        x.dtype,
        x.shape,
        alpha=alpha,
        beta=beta,
        input_scale=input_scale,
        input_zero_point=input_zero_point,
        output_scale=output_scale,
        output_zero_point=output_zero_point,
    )
    return prepared.run((x,), None if out is None else (out,))[0]


def clamp(
    x: ArrayLike,
    min: float | None = None,
    max: float | None = None,
    *,
    channels: int | None = None,
    input_stride: int | None = None,
    output_stride: int | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Limit float32, int8 or uint8 values to [min, max], in the numbers that `x` stores. NaN stays NaN.

    The last axis is the channels, or else `channels` makes `x` a buffer of rows that start `input_stride` elements
    apart. The result's rows lie `output_stride` apart, and `out` may be a flat buffer for them.
    """
    x, input_stride = buffers.input_rows(x, channels, input_stride)
    prepared = direct.prepare(
        operators.Clamp,
        x.dtype,
        x.shape,
        min=min,
        max=max,
        input_stride=input_stride,
        output_stride=buffers.output_stride(out, output_stride),
    )
    return buffers.run_on_rows(prepared, x, out)


def split(x: ArrayLike, axis: int, num_splits: int, *, out: Sequence[np.ndarray] | None = None) -> list[np.ndarray]:
    """Copy a float32, int8 or uint8 tensor into `num_splits` equal, dense parts. Axis -1 is the last."""
    x = direct.dense("x", x)
    prepared = direct.prepare(operators.Split, x.dtype, x.shape, axis=axis, num_splits=num_splits)
    if out is not None:
        if not isinstance(out, list | tuple) or len(out) != len(prepared.outputs):
            raise InvalidArgument(f"out must be a list of {num_splits} arrays, one for each part")
        if any(np.shares_memory(first, second) for first, second in combinations(out, 2)):
            raise InvalidArgument("two arrays of out overlap; each part needs memory of its own")
    return prepared.run((x,), out)


def global_average_pool(
    x: ArrayLike,
    output_min: float | None = None,
    output_max: float | None = None,
    *,
    input_scale: float | None = None,
    input_zero_point: int | None = None,
    output_scale: float | None = None,
    output_zero_point: int | None = None,
    channels: int | None = None,
    width: int | None = None,
    input_stride: int | None = None,
    output_stride: int | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Each channel's mean, within real-valued bounds: [N, H, W, C] to [N, 1, 1, C], or [batch, width, C] to [batch, C].

    `x` is float32, or int8 or uint8 with scales. Strides are as for `clamp`; a flat buffer also needs `width`.
    """
    x, input_stride = buffers.input_rows(x, channels, input_stride, width)
    prepared = direct.prepare(
        operators.GlobalAveragePool,
        x.dtype,
        x.shape,
        output_min=output_min,
        output_max=output_max,
        input_scale=input_scale,
        input_zero_point=input_zero_point,
        output_scale=output_scale,
        output_zero_point=output_zero_point,
        width=width,
        input_stride=input_stride,
        output_stride=buffers.output_stride(out, output_stride),
    )
    return buffers.run_on_rows(prepared, x, out)
