"""Real functions of one tensor. Each becomes a table on a quantized one."""

import math
import re

import numpy as np

from opkiln.codegen.graph import Tensor
from opkiln.codegen.ops import approximations
from opkiln.codegen.ops.arithmetic import Unary, with_factor
from opkiln.codegen.ops.base import Type, require, tvm_function
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.expressions import real
from opkiln.schedules.problems import Expr

_erf, _erfc = (np.vectorize(function, otypes=[np.float64]) for function in (math.erf, math.erfc))


class RealFunction(Unary):
    """One that has no meaning for plain integers."""

    takes_float64 = False

    def infer(self, x: Tensor) -> Type:
        fits = x.dtype == "float32" or x.quant or (self.takes_float64 and x.dtype == "float64")
        require(fits, f"{self.label} takes float32 or quantized values, not {x.dtype}")
        return super().infer(x)


class AlsoInDouble(RealFunction):
    """One that takes float64 too, if need be through the C library."""

    takes_float64 = True


class Exp(AlsoInDouble, key="Exp"):
    function = np.exp

    def expression(self, x: Expr) -> Expr:
        return approximations.exp(x) if DType.of(x) == "float32" else tirx.exp(x)


class Log(AlsoInDouble, key="Log"):
    function = np.log

    def expression(self, x: Expr) -> Expr:
        return approximations.log(x) if DType.of(x) == "float32" else tirx.log(x)


class Log1p(AlsoInDouble, key="Log1p"):
    function = np.log1p

    def expression(self, x: Expr) -> Expr:
        return approximations.log1p(x) if DType.of(x) == "float32" else tirx.call_pure_extern("float64", "log1p", x)


class Sigmoid(RealFunction, key="Sigmoid"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-x))

    expression = staticmethod(approximations.sigmoid)


class Tanh(RealFunction, key="Tanh"):
    function, expression = np.tanh, staticmethod(approximations.tanh)


class Erf(RealFunction, key="Erf"):
    function, expression = _erf, staticmethod(approximations.erf)


class Gelu(RealFunction, key="Gelu(approximate)"):
    approximate: bool = False  # the form with tanh

    def function(self, x: np.ndarray) -> np.ndarray:
        if self.approximate:
            return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        return x / 2 * (1 + _erf(x / np.sqrt(2)))

    def expression(self, x: Expr) -> Expr:
        if self.approximate:
            slope = math.sqrt(8 / math.pi)
            return x * approximations.sigmoid(x * (x * x * real(slope * 0.044715) + real(slope)))
        return x * (approximations.erf(x * real(math.sqrt(0.5))) * real(0.5) + real(0.5))


class LeakyRelu(RealFunction, key="LeakyRelu(alpha)"):
    alpha: float

    def function(self, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, x * self.alpha, x)

    def expression(self, x: Expr) -> Expr:
        return with_factor(self.alpha, lambda alpha: tirx.Select(x < real(0), x * alpha, x))


class Elu(RealFunction, key="Elu(alpha)"):
    alpha: float = 1.0

    def function(self, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, self.alpha * np.expm1(x), x)

    def expression(self, x: Expr) -> Expr:
        return tirx.Select(x < real(0), (approximations.exp(x) - real(1)) * real(self.alpha), x)


class Softplus(RealFunction, key="Softplus"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return np.logaddexp(x, 0)

    def expression(self, x: Expr) -> Expr:
        return tirx.Select(x < real(0), real(0), x) + approximations.log1p_of_fraction(approximations.exp(-tirx.abs(x)))


class Sqrt(AlsoInDouble, key="Sqrt"):
    function, expression = np.sqrt, tvm_function("sqrt")


class Rsqrt(AlsoInDouble, key="Rsqrt"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return 1 / np.sqrt(x)

    def expression(self, x: Expr) -> Expr:
        return real(1) / tirx.sqrt(x)


class Reciprocal(AlsoInDouble, key="Reciprocal"):
    function = np.reciprocal

    def expression(self, x: Expr) -> Expr:
        return real(1) / x


class Floor(AlsoInDouble, key="Floor"):
    function, expression = np.floor, tvm_function("floor")
    is_exact = jumps = True


class Ceil(AlsoInDouble, key="Ceil"):
    function, expression = np.ceil, tvm_function("ceil")
    is_exact = jumps = True


class Round(AlsoInDouble, key="Round"):
    """Ties go to even."""

    function, expression = np.rint, tvm_function("nearbyint")
    is_exact = jumps = rounds_to_nearest = True


class Sin(AlsoInDouble, key="Sin"):
    function = np.sin

    def expression(self, x: Expr) -> Expr:
        return approximations.sin(x) if DType.of(x) == "float32" else tirx.sin(x)


class Cos(AlsoInDouble, key="Cos"):
    function = np.cos

    def expression(self, x: Expr) -> Expr:
        return approximations.cos(x) if DType.of(x) == "float32" else tirx.cos(x)


class FromLibrary(AlsoInDouble, key="FromLibrary(name)"):
    """A function that few models use, by its name in the C library, which takes one element at a time."""

    name: str

    @property
    def label(self) -> str:
        return self.name.capitalize()

    def function(self, x: np.ndarray) -> np.ndarray:
        return _erfc(x) if self.name == "erfc" else getattr(np, re.sub("^a", "arc", self.name))(x)

    def expression(self, x: Expr) -> Expr:
        return tirx.call_pure_extern(DType.of(x), self.name + "f" * (DType.of(x) == "float32"), x)


class Abs(Unary, key="Abs"):
    function, expression = np.abs, tvm_function("abs")
    is_exact = True


class Neg(Unary, key="Neg"):
    function, is_exact = np.negative, True

    def expression(self, x: Expr) -> Expr:
        return tirx.const(0, DType.of(x)) - x if DType.of(x).kind == "unsigned" else -x  # TVM multiplies by -1


class Sign(Unary, key="Sign"):
    function = np.sign
    is_exact = jumps = True

    def expression(self, x: Expr) -> Expr:
        zero, one = (tirx.const(value, DType.of(x)) for value in (0, 1))
        return tirx.Select(x > zero, one, x if DType.of(x).kind == "unsigned" else tirx.Select(x < zero, -one, x))
