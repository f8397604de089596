"""The quantized add of stored bytes in 16-bit lanes, which hold twice as many values as its 32-bit sum does.

Each 21-bit multiplier is cut into three 7-bit digits, and the sum is carried from digit to digit. That rounds once
where the contract rounds to float32 first, so the form is used only if it gives all 65,536 results of the reference.
It pays because an exact add is bound by arithmetic, not memory: a vector takes over 20 instructions on AVX2.
"""

from dataclasses import replace

import numpy as np
from tvm import tirx

from opkiln.codegen.graph import Node, Rewrite, Tensor, constant, evaluate_node
from opkiln.codegen.ops.arithmetic import FACTOR_BITS, Add
from opkiln.codegen.ops.base import Elementwise, View
from opkiln.codegen.ops.movement import Concat
from opkiln.codegen.ops.quantized import Lookup, Uncenter, every_byte, narrowed
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import dtype_of
from opkiln.schedules.problems import Expr

_BITS, _DIGITS = 7, 3
_MASK = 2**_BITS - 1
_NUDGES = (1, -1, 2, -2, 4, -4, 8, -8)  # of the sum; float32 moves a near tie by no more


def _signed_offset(dtype: str) -> int:
    return 128 if dtype == "uint8" else 0


def _short(value: int) -> Expr:
    return tirx.const(value, "int16")


class DigitSum(Elementwise, key="DigitSum(dtype, shift, has_ties, biased)"):
    """(a, b, a's three digits, b's three, four biases) -> (the top digit's sum >> shift) + the last bias, as bytes.

    It reads uint8 values less 128. With `has_ties`, a result that is odd and dropped only zero bits is lowered by one.
    """

    dtype: DType
    shift: int
    has_ties: bool
    biased: tuple[bool, ...]  # the others are zero

    def reference(self, node: Node, a: np.ndarray, b: np.ndarray, *constants: np.ndarray) -> np.ndarray:
        a, b = (x.astype(np.int32) - _signed_offset(x.dtype.name) for x in (a, b))
        for_a, for_b, biases = (np.array(constants[start:][:_DIGITS]) for start in range(0, 3 * _DIGITS, _DIGITS))
        places = 2 ** (_BITS * np.arange(_DIGITS))
        total = a * (for_a @ places) + b * (for_b @ places) + biases @ places
        bits = self.shift + _BITS * (_DIGITS - 1)
        is_odd_tie = total % 2 ** (bits + 1) == 2**bits
        return np.clip((total >> bits) - (is_odd_tie & self.has_ties) + constants[-1], *self.dtype.limits)

    def expression(self, a: Expr, b: Expr, *constants: Expr) -> Expr:
        # After a cast in place of the reinterpretation, TVM's simplifier would take it that no value is negative.
        a, b = (x if dtype_of(x) == "int8" else tirx.reinterpret("int8", x ^ tirx.const(128, "uint8")) for x in (a, b))
        biases = [bias if used else _short(0) for bias, used in zip(constants[2 * _DIGITS :], self.biased, strict=True)]
        totals: list[Expr] = []
        for digit in range(_DIGITS):
            for_a, for_b = (constants[start + digit].astype("int32") for start in (0, _DIGITS))
            total = narrowed(a.astype("int32") * for_a + b.astype("int32") * for_b) + biases[digit]
            totals.append(total + (totals[-1] >> _short(_BITS)) if totals else total)
        low, middle, top = totals
        result = top >> _short(self.shift)
        if self.has_ties:
            odd_half = (top & _short(2 ** (self.shift + 1) - 1)) ^ _short(2**self.shift)
            dropped = (low | middle) & _short(_MASK) | odd_half
            result += tirx.Select(tirx.EQ(dropped, _short(0)), _short(-1), _short(0))
        return Uncenter(self.dtype).expression(result, biases[-1])


def _digits(value: int) -> list[int]:
    """The lowest first. The last takes all that is left."""
    return [value & _MASK, value >> _BITS & _MASK, value >> 2 * _BITS]


def _biases(bias: int, zero_point: int, factors: list[int], shift: int, has_ties: bool) -> list[int] | None:
    """A bias for each digit and one for the result, as many of them zero as can be without overflowing 16 bits."""
    room = [2**15 - 1 - 128 * factor - 256 * (digit > 0) for digit, factor in enumerate(factors)]

    def parted(value: int, bits: int) -> tuple[int, int]:
        high = round(value / 2**bits)
        return value - (high << bits), high

    lower, upper = parted(bias, 2 * _BITS)
    low, middle = (lower, 0) if abs(lower) <= room[0] else parted(lower, _BITS)
    top, last = upper + (zero_point << shift), 0
    if has_ties or abs(top) > room[2]:
        top, pairs = parted(upper, shift + 1)  # an even number of steps is taken out, which changes no tie
        last = 2 * pairs + zero_point
    fits = all(abs(value) <= most for value, most in zip((low, middle, top), room, strict=True))
    return [low, middle, top, last] if fits and abs(last) + (2**15 >> shift) < 2**15 else None


def is_stored(graph: Rewrite, x: Tensor) -> bool:
    """Otherwise it is still wide in a register, in the kernel that its reader is fused into."""
    producer = graph.producer(x)
    return producer is None or isinstance(producer.op, View | Concat | Lookup | DigitSum)


def digit_form(node: Node) -> tuple[DigitSum, list[np.ndarray]] | None:
    """The operator and its constants for a quantized add, if any give its bits."""
    y = node.output
    for_a, for_b, multiplier = Add().multipliers(node)
    bits = -round(np.log2(multiplier))
    shift = bits - _BITS * (_DIGITS - 1)
    if not 1 <= shift <= 13 or max(for_a, for_b) > 2**FACTOR_BITS:
        return None
    a, b = node.inputs
    a_zero, b_zero = (x.affine.zero_point - _signed_offset(x.dtype) for x in node.inputs)
    bias = 2 ** (bits - 1) - a_zero * for_a - b_zero * for_b
    digits = np.array([_digits(for_a), _digits(for_b)], np.uint8)
    pairs = [every_byte(a.dtype)[:, None], every_byte(b.dtype)]
    wanted = evaluate_node(node, pairs)
    for has_ties, nudge in [(False, 0), (True, 0), *((False, nudge) for nudge in _NUDGES)]:
        if biases := _biases(bias + nudge, y.affine.zero_point, digits.sum(0).tolist(), shift, has_ties):
            op = DigitSum(y.dtype, shift, has_ties, tuple(map(bool, biases)))
            values = [*digits.flat, *np.array(biases, np.int16)]
            if np.array_equal(evaluate_node(replace(node, op=op), [*pairs, *values]), wanted):
                return op, [*map(np.asarray, values)]
    return None


def add_by_digits(graph: Rewrite, node: Node) -> Tensor | None:
    suits = node.op == Add() and node.output.quant and all(is_stored(graph, x) for x in node.inputs)
    form = digit_form(node) if suits else None
    return graph.add(form[0], *node.inputs, *map(constant, form[1]), like=node.output) if form else None
