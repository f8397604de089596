"""A hardswish table as five float instructions, which fuse into the kernel that still holds the value in a register.

The constants are used only if they give all 256 entries, whether or not the multiply-add is fused.
"""

import numpy as np
from tvm import tirx

from opkiln.codegen.graph import Node, Rewrite, Tensor, constant
from opkiln.codegen.lowering.forms import Rounded
from opkiln.codegen.ops.arithmetic import Cast, Clip
from opkiln.codegen.ops.base import Elementwise
from opkiln.codegen.ops.quantized import Center, Lookup, Uncenter, clamped, every_byte
from opkiln.schedules.intrinsics import in_steps
from opkiln.schedules.problems import Expr

_NUDGES = (0, 1, -1, 2, -2, 4, -4)  # units in the last place, to get past an entry that lies near a tie


class Gated(Elementwise, key="Gated"):
    """(x, slope, start, cap) -> x * clip(x * slope + start, 0, cap)."""

    def reference(self, node: Node, x: np.ndarray, slope: np.ndarray, start: np.ndarray, cap: np.ndarray) -> np.ndarray:
        return _gated(x, slope, start, cap, fused=True)

    def expression(self, x: Expr, slope: Expr, start: Expr, cap: Expr) -> Expr:
        return in_steps(x * slope + start, lambda line: clamped(line, tirx.const(0, "float32"), cap), lambda g: g * x)


def _gated(x: np.ndarray, slope: np.ndarray, start: np.ndarray, cap: np.ndarray, fused: bool) -> np.ndarray:
    gate = (x.astype(np.float64) * slope + start).astype(np.float32) if fused else x * slope + start
    return x * np.clip(gate, 0, cap)


def _constants(x: np.ndarray, wanted: np.ndarray, scale: float, output_scale: float) -> tuple[np.ndarray, bool] | None:
    """(slope, start, cap), and whether results must be clamped."""
    with np.errstate(all="ignore"):
        nominal = (np.array([scale / 6, 0.5, 1]) * scale / output_scale).astype(np.float32)
        for nudge in _NUDGES:
            slope, start, cap = found = nominal + np.float32(nudge) * np.spacing(nominal)
            results = np.rint([_gated(x, slope, start, cap, fused) for fused in (False, True)])
            if (np.clip(results, wanted.min(), wanted.max()) == wanted).all():
                return found, bool((results != wanted).any())
    return None


def hardswish_in_floats(graph: Rewrite, node: Node) -> Tensor | None:
    if not isinstance(node.op, Lookup):
        return None
    (q, table), y = node.inputs, node.output
    if not (q.quant and y.quant and y.dtype.is_byte and table.data is not None and graph.producer(q)):
        return None
    every_x = (every_byte(q.dtype).astype(np.int32) - q.quant.zero_point).astype(np.float32)
    wanted = table.data.astype(np.int32) - y.quant.zero_point
    if not (found := _constants(every_x, wanted, float(q.quant.scale), float(y.quant.scale))):
        return None
    x = graph.add(Cast("float32"), graph.add(Center(), q, constant(q.quant.zero_point, "int16")))
    result = graph.add(Gated(), x, *map(constant, found[0]))
    if found[1]:
        result = graph.add(Clip(), result, constant(wanted.min(), "float32"), constant(wanted.max(), "float32"))
    rounded = graph.add(Rounded("int16"), result)
    return graph.add(Uncenter(y.dtype), rounded, constant(y.quant.zero_point, "int16"), like=y)
