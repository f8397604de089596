"""Quantizing by one run-time scale without a division for each element, which would take most of the time."""

import numpy as np
from tvm import tirx

from opkiln.codegen.graph import Node, Rewrite, Tensor
from opkiln.codegen.ops.own_range import BEYOND_BYTES, ByteQuantizer, QuantizeBy
from opkiln.codegen.ops.quantized import clamped
from opkiln.schedules.expressions import Names, real
from opkiln.schedules.problems import Expr

_EXPONENT_ONE = 1 << 23


def _fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return tirx.call_intrin("float32", "tirx.fma", a, b, c)


class QuantizeByReciprocal(ByteQuantizer, key="QuantizeByReciprocal(dtype)"):
    """A product with the rounded reciprocal, corrected once by its exact remainder, is the rounded quotient.

    That holds while nothing overflows or underflows, so both operands are first scaled by one power of two. All that
    depends only on the scale is worked out before the loops.
    """

    def quotient(self, x: Expr, scale: Expr, names: Names) -> Expr:
        exponent = tirx.reinterpret("int32", scale) & 255 * _EXPONENT_ONE
        power = names.add(tirx.reinterpret("float32", tirx.max(254 * _EXPONENT_ONE - exponent, _EXPONENT_ONE)))
        size = names.add(tirx.abs(scale))
        is_ordinary = tirx.all(size > real(0), size <= real(float(np.finfo(np.float32).max)))
        factor = names.add(tirx.Select(is_ordinary, power, real(1) / scale))
        divisor = names.add(tirx.Select(is_ordinary, scale * power, real(1)))
        reciprocal, opposite = names.add(real(1) / divisor), names.add(divisor * real(-1))
        low, high = (names.add(tirx.abs(divisor) * real(end)) for end in (-BEYOND_BYTES, BEYOND_BYTES))
        dividend = names.add(clamped(names.add(x * factor), low, high))
        guess = names.add(dividend * reciprocal)
        return _fma(names.add(_fma(guess, opposite, dividend)), reciprocal, guess)


def divide_by_reciprocals(graph: Rewrite, node: Node) -> Tensor | None:
    """For machines with a fused multiply-add."""
    if not isinstance(node.op, QuantizeBy) or node.inputs[1].size != 1 or node.output.size == 1:
        return None
    return graph.add(QuantizeByReciprocal(node.op.dtype), *node.inputs, like=node.output)
