"""The two ways to hand `opkiln.ops` rows with padding between them: as a numpy view, or as a flat buffer."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opkiln.codegen.importers.core.keywords import row_stride as checked_stride
from opkiln.codegen.importers.core.rows import shape_in_buffer, strides_of_rows
from opkiln.errors import InvalidArgument
from opkiln.ops.direct import PreparedOperator, as_array, check_out, dense, row_stride


def _rows_of(buffer: np.ndarray, shape: tuple[int, ...], stride: int) -> np.ndarray:
    return as_strided(buffer, shape, [step * buffer.itemsize for step in strides_of_rows(shape, stride)])


def input_rows(x: Any, channels: Any, stride: Any, width: Any = None) -> tuple[np.ndarray, int | None]:
    """The array that has the channels as its last axis, and its row stride unless it is dense."""
    array = as_array("x", x)
    is_buffer = channels is not None and (array.ndim < 2 or array.shape[-1] != channels)
    if is_buffer:
        shape = shape_in_buffer(array.shape, channels, stride, width)
        stride = int(checked_stride("input_stride", stride, shape[-1]))
        return _rows_of(dense("x", array), shape, stride), stride
    if stride is None and array.flags.c_contiguous:
        return dense("x", array), None
    found, columns = row_stride(array), array.shape[-1] if array.ndim else 1
    is_one_row = array.ndim > 1 and array.size <= columns
    if stride is not None and checked_stride("input_stride", stride, columns) != found and not is_one_row:
        raise InvalidArgument(
            f"the rows of x, whose shape is {array.shape}, do not lie {stride} elements apart; "
            "leave input_stride out, or pass a flat buffer and channels"
        )
    if found is None or not array.flags.aligned or not array.dtype.isnative:
        return dense("x", array), None
    return array, found


def output_stride(out: Any, stride: Any) -> Any:
    """The stride that was asked for, or else the one that lets a view be written in place."""
    if stride is None and isinstance(out, np.ndarray) and not out.flags.c_contiguous:
        return row_stride(out)
    return stride


def run_on_rows(prepared: PreparedOperator, x: np.ndarray, out: Any) -> np.ndarray:
    """An `out` of another shape than the result's is a flat buffer for its rows."""
    if out is None:
        return prepared.run((x,), None)[0]
    (port,) = prepared.outputs
    check_out(out, port.dtype)
    if out.shape == port.shape or not port.shape:
        return prepared.run((x,), (out,))[0]
    shape = tuple(map(int, port.shape))
    rows, stride = math.prod(shape[:-1]), shape[-1] if port.strides is None else int(port.strides[-2])
    least = (rows - 1) * stride + shape[-1] if rows else 0
    if not out.flags.c_contiguous or out.size < least or (out.ndim > 1 and out.shape[-1] != stride):
        raise InvalidArgument(
            f"out has the shape {out.shape}; it must have the shape {shape}, "
            f"or be a contiguous buffer of at least {least} elements for rows that lie {stride} apart"
        )
    prepared.run((x,), (_rows_of(out, shape, stride),))
    return out
