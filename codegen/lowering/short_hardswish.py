"""A hardswish table of stored bytes as a few 16-bit operations: under half the instructions of a lookup by `pshufb`.

Sixteen bits leave no precision to spare, so constants are searched for, and used only if they give the whole table.
"""

from typing import Any

import numpy as np
from tvm import tirx

from opkiln.codegen.graph import Node, Rewrite, Tensor, constant
from opkiln.codegen.lowering.digit_sums import is_stored
from opkiln.codegen.ops.base import Elementwise
from opkiln.codegen.ops.quantized import Center, Lookup, Uncenter, clamped, every_byte
from opkiln.schedules.dtypes import DType
from opkiln.schedules.intrinsics import in_steps
from opkiln.schedules.problems import Expr

_LARGEST = 2**15 - 1
_NEARBY = np.arange(-3, 4)


class GatedProduct(Elementwise, key="GatedProduct(dtype, shift)"):
    """(x, slope, start, cap, factor, bias) -> the top half of gate * x * factor, plus bias, >> shift, as bytes.

    The gate is clip(x * slope + start, 0, cap).
    """

    dtype: DType
    shift: int

    def reference(self, node: Node | None, x: np.ndarray, *constants: Any) -> np.ndarray:
        slope, start, cap, factor, bias = constants
        x = x.astype(np.int32)
        product = np.clip(x * slope + start, 0, cap) * (x * factor)
        return np.clip((product + (np.int64(bias) << 16)) >> 16 + self.shift, *self.dtype.limits)

    def expression(self, x: Expr, slope: Expr, start: Expr, cap: Expr, factor: Expr, bias: Expr) -> Expr:
        zero = tirx.const(0, "int16")
        return in_steps(
            x * slope,
            lambda line: line + start,
            lambda line: clamped(line, zero, cap),
            lambda gate: (gate.astype("int32") * (x * factor).astype("int32") >> 16).astype("int16"),
            lambda high: (high + bias) >> tirx.const(self.shift, "int16"),
            lambda result: Uncenter(self.dtype).expression(result, zero),
        )


def _search(x: np.ndarray, table: np.ndarray, scale: float, y: Tensor) -> tuple[GatedProduct, list[int]] | None:
    """Among the constants that are nearest to hardswish's and overflow nothing."""
    gain, knee, reach = scale * scale / 6 / float(y.affine.scale), 3 / scale, int(np.abs(x).max())
    steepest = int(_LARGEST / max(reach, x.max() + knee, 2 * knee)) - 1
    for shift in range(6, 1, -1):
        op, bias = GatedProduct(y.dtype, shift), (2 * y.affine.zero_point + 1) << (shift - 1)
        product = gain * 2 ** (16 + shift)
        slopes = [slope for slope in range(1, steepest + 1) if 1 <= round(product / slope) <= _LARGEST // reach]
        for slope in sorted(slopes, key=lambda s: abs(round(product / s) * s - product))[:16]:
            factor = round(product / slope)
            starts, caps = (np.rint(knees * knee * product / factor).astype(int) + _NEARBY for knees in (1, 2))
            results = op.reference(None, x, slope, starts[:, None, None], caps[:, None], factor, bias)
            for i, j in np.argwhere((results == table).all(-1)):
                if max(x.max() * slope + starts[i], caps[j]) <= _LARGEST and min(starts[i], caps[j]) >= 0:
                    return op, [slope, starts[i], caps[j], factor, bias]
    return None


def hardswish_in_16_bits(graph: Rewrite, node: Node) -> Tensor | None:
    if not isinstance(node.op, Lookup):
        return None
    (q, table), y = node.inputs, node.output
    if not (q.quant and y.quant and y.dtype.is_byte and table.data is not None and is_stored(graph, q)):
        return None
    zero_point = q.affine.zero_point
    if not (found := _search(every_byte(q.dtype).astype(int) - zero_point, table.data, float(q.affine.scale), y)):
        return None
    op, values = found
    x = graph.add(Center(), q, constant(zero_point, "int16"))
    return graph.add(op, x, *(constant(value, "int16") for value in values), like=y)
