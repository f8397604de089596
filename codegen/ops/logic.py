"""Division, powers, comparisons, and choices between values."""

import operator
from typing import ClassVar, Literal

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.ops import approximations
from opkiln.codegen.ops.arithmetic import Binary, Mul, centered_floats, widened
from opkiln.codegen.ops.base import Elementwise, Type, broadcast_shape, require, same_elements, tvm_function
from opkiln.codegen.ops.functions import Abs, Reciprocal, Sqrt
from opkiln.codegen.ops.quantized import Requantize, centered_values, requantize, requantized, scale_ratio
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import Expr

Relation = Literal["eq", "ne", "lt", "le", "gt", "ge"]

_LARGEST_UNROLLED_POWER = 8
_LAST_EXPONENT = 63  # beyond it only powers of 0, 1 and -1 fit an integer, and the parity decides those


def _is(value: Expr, number: int) -> Expr:
    return tirx.EQ(value, tirx.const(number, DType.of(value)))


def _harmless_divisor(b: Expr) -> Expr:
    """1 in place of 0 and -1, on which an integer division can trap."""
    traps = _is(b, 0) if DType.of(b).kind == "unsigned" else tirx.Or(_is(b, 0), _is(b, -1))
    return tirx.Select(traps, tirx.const(1, DType.of(b)), b)


class Unquantized(Binary):
    def infer(self, a: Tensor, b: Tensor) -> Type:
        require(a.quant is None and b.quant is None, f"{self.label} takes no quantized tensors")
        return super().infer(a, b)


class Div(Unquantized, key="Div"):
    """Integers round towards zero. A divisor of 0, which `CheckDivisor` refuses, does not trap."""

    rounds_one_way = True

    def reference(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b

    def expression(self, a: Expr, b: Expr) -> Expr:
        if DType.of(a).is_float:
            return a / b
        divisor = _harmless_divisor(b)
        return tirx.Select(tirx.EQ(divisor, b), tirx.truncdiv(a, divisor), a * b)


class Mod(Unquantized, key="Mod(truncated)"):
    """The remainder has the divisor's sign, or with `truncated` the dividend's."""

    truncated: bool = False
    jumps = True

    def reference(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.fmod(a, b) if self.truncated else np.mod(a, b)

    def expression(self, a: Expr, b: Expr) -> Expr:
        if DType.of(a).is_float:
            rest = tirx.call_pure_extern(DType.of(a), "fmodf" if DType.of(a) == "float32" else "fmod", a, b)
        else:
            rest = tirx.truncmod(a, _harmless_divisor(b))
        if self.truncated or DType.of(a).kind == "unsigned":
            return rest
        return tirx.Select(tirx.Or(tirx.And(rest < 0, b > 0), tirx.And(rest > 0, b < 0)), rest + b, rest)


class Pow(Unquantized, key="Pow"):
    """Small constant exponents cost products or a square root; any other of a float64 costs a call to the C library.

    Powers of integers are exact wherever they fit, and round towards zero where the exponent is negative.
    """

    def reference(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if a.dtype.kind == "f":
            return np.float_power(a, b)
        power = a ** np.where((b < 0) | (b > _LAST_EXPONENT), _LAST_EXPONENT - 1 + b % 2, b)
        return np.where((b < 0) & (np.abs(a) != 1), 0, power)

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        result = self._unrolled(graph, node)
        return _by_squaring(graph, *node.inputs) if result is None and node.output.dtype.is_integer else result

    def _unrolled(self, graph: Graph, node: Node) -> Tensor | None:
        base, exponent = node.inputs
        if exponent.data is None or exponent.size != 1 or base.shape != node.output.shape:
            return None
        power = exponent.data.item()
        if base.dtype != "float32" and (power < 0 or power % 1):
            return None
        if not 0 < abs(power) <= _LARGEST_UNROLLED_POWER or power % 0.5:
            return None
        whole, half = divmod(abs(power), 1)
        if half:  # unlike a square root, a power takes -infinity and -0 as positive
            lowest = graph.add(Compare("eq"), base, constant(-np.inf, base.dtype))
            base = graph.add(Where(), lowest, constant(np.inf, base.dtype), base)
        result, *others = [base] * int(whole) + ([graph.add(Sqrt(), base)] if half else [])
        for factor in others:
            result = graph.add(Mul(), result, factor)
        result = graph.add(Abs(), result) if half else result
        return graph.add(Reciprocal(), result) if power < 0 else result

    def expression(self, a: Expr, b: Expr) -> Expr:
        return approximations.power(a, b) if DType.of(a) == "float32" else tirx.pow(a, b)


def _by_squaring(graph: Graph, base: Tensor, exponent: Tensor) -> Tensor:
    zero, one = (constant(value, base.dtype) for value in (0, 1))
    negative = graph.add(Compare("lt"), exponent, zero)
    outside = graph.add(Or(), negative, graph.add(Compare("gt"), exponent, constant(_LAST_EXPONENT, base.dtype)))
    result, square = one, base
    for bit in range(_LAST_EXPONENT.bit_length()):
        wanted = graph.add(_HasBit(bit), exponent)
        wanted = graph.add(Or(), wanted, outside) if bit else wanted
        square = graph.add(Mul(), square, square) if bit else square
        result = graph.add(Where(), wanted, graph.add(Mul(), result, square), result)
    fraction = graph.add(And(), negative, graph.add(Compare("ne"), graph.add(Abs(), base), one))
    return graph.add(Where(), fraction, zero, result)


class _HasBit(Elementwise, key="HasBit(bit)"):
    bit: int
    dtype = DType.bool_

    def reference(self, node: Node, x: np.ndarray) -> np.ndarray:
        return x & (1 << self.bit) != 0

    def expression(self, x: Expr) -> Expr:
        return _is(x & tirx.const(1 << self.bit, DType.of(x)), 1 << self.bit)


class Extreme(Binary):
    """NaN on either side gives NaN. Quantized inputs are first brought to the output's scale."""

    function: ClassVar[np.ufunc]
    is_exact = rescales = True

    def reference(self, node: Node, *values: np.ndarray) -> np.ndarray:
        if node.inputs[0].quant is None:
            return self.function(*values)
        pairs, y = zip(values, node.inputs, strict=True), node.output
        return self.function(*(requantize(centered_values(q, x), scale_ratio(x, y), y) for q, x in pairs))

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        y = node.output
        if all(x.quant is None or (x.dtype, x.quant) == (y.dtype, y.quant) for x in node.inputs):
            return None
        return graph.add(self, *(graph.add(Requantize(), x, name=f"{x.name}/rescaled", like=y) for x in node.inputs))


class Maximum(Extreme, key="Maximum"):
    function, expression = np.maximum, tvm_function("max")


class Minimum(Extreme, key="Minimum"):
    function, expression = np.minimum, tvm_function("min")


class PRelu(Binary, key="PRelu"):
    """(x, slope) -> x, times the slope where it is negative. Quantized, either branch is rounded once."""

    rescales = rounds_one_way = True

    def multipliers(self, node: Node) -> tuple[np.float32, np.float32]:
        """For negative x and for the rest."""
        return Mul().multiplier(node), scale_ratio(node.inputs[0], node.output)

    def reference(self, node: Node, x: np.ndarray, slope: np.ndarray) -> np.ndarray:
        if node.output.quant is None:
            return np.where(x < 0, widened(x) * slope, x)
        x, slope = centered_values(x, node.inputs[0]), centered_values(slope, node.inputs[1])
        return requantize(np.where(x < 0, x * slope, x), np.where(x < 0, *self.multipliers(node)), node.output)

    def expand(self, graph: Graph, node: Node) -> Tensor | None:
        if node.output.quant is None:
            return None
        x, slope = centered_floats(graph, node)
        negative = graph.add(Compare("lt"), x, constant(0, "float32"))
        multiplier = graph.add(Where(), negative, *map(constant, self.multipliers(node)))
        return requantized(graph, graph.add(PRelu(), x, slope), multiplier, node.output)

    def expression(self, x: Expr, slope: Expr) -> Expr:
        return x if DType.of(x).kind == "unsigned" else tirx.Select(x < 0, x * slope, x)


class Compare(Elementwise, key="Compare(relation)"):
    """Of the stored numbers, so quantized inputs must share their scale and zero point."""

    relation: Relation
    jumps = True

    def infer(self, a: Tensor, b: Tensor) -> Type:
        require((a.dtype, a.quant) == (b.dtype, b.quant), f"cannot compare {a} with {b}")
        return Type(broadcast_shape(a, b), "bool")

    def reference(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return getattr(operator, self.relation)(a, b)

    def expression(self, a: Expr, b: Expr) -> Expr:
        if DType.of(a) == "bool":
            a, b = a.astype("uint8"), b.astype("uint8")
        # TVM takes a comparison and its opposite to cover all cases, which NaN breaks. It cannot see past a cast.
        holds = (tirx.EQ if self.relation == "ne" else getattr(tirx, self.relation.upper()))(a, b)
        return _is(holds.astype("uint8"), int(self.relation != "ne"))


class Logical(Elementwise):
    function: ClassVar[np.ufunc]

    def infer(self, *inputs: Tensor) -> Type:
        require(all(x.dtype == "bool" for x in inputs), f"{self.label} takes bool tensors")
        return Type(broadcast_shape(*inputs), "bool")

    def reference(self, node: Node, *values: np.ndarray) -> np.ndarray:
        return self.function(*values)


class And(Logical, key="And"):
    function, expression = np.logical_and, tvm_function("And")


class Or(Logical, key="Or"):
    function, expression = np.logical_or, tvm_function("Or")


class Xor(Logical, key="Xor"):
    function = np.logical_xor

    def expression(self, a: Expr, b: Expr) -> Expr:
        return tirx.NE(a.astype("uint8"), b.astype("uint8"))


class Not(Logical, key="Not"):
    function, expression = np.logical_not, tvm_function("Not")


class Where(Elementwise, key="Where"):
    """(condition, a, b) -> a where the condition holds, and b elsewhere."""

    is_exact = True

    def infer(self, condition: Tensor, a: Tensor, b: Tensor) -> Type:
        require(condition.dtype == "bool", f"the condition is {condition.dtype}")
        require((a.dtype, a.quant) == (b.dtype, b.quant), f"cannot choose between {a} and {b}")
        return same_elements(a, broadcast_shape(condition, a, b))

    def reference(self, node: Node, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(condition, a, b)

    def expression(self, condition: Expr, a: Expr, b: Expr) -> Expr:
        return tirx.Select(condition, a, b)
