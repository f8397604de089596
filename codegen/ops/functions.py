"""Real functions of one tensor. Each becomes a table on a quantized one."""

import math
from dataclasses import dataclass

import numpy as np

from opkiln.codegen.graph import Tensor
from opkiln.codegen.ops import approximations
from opkiln.codegen.ops.approximations import real
from opkiln.codegen.ops.arithmetic import Unary, with_factor
from opkiln.codegen.ops.base import Type, require
from opkiln.schedules.deferred import tirx
from opkiln.schedules.dtypes import DType
from opkiln.schedules.problems import Expr, dtype_of

_erf = np.vectorize(math.erf, otypes=[np.float64])


@dataclass(frozen=True)
class RealFunction(Unary):
    """One that has no meaning for plain integers."""

    def infer(self, x: Tensor) -> Type:
        require(x.dtype == "float32" or x.quant, f"{self.label} takes float32 or quantized values, not {x.dtype}")
        return super().infer(x)


@dataclass(frozen=True)
class AlsoInDouble(RealFunction):
    """One that takes float64 too, if need be through the C library."""

    def infer(self, x: Tensor) -> Type:
        return Type(x.shape, x.dtype) if x.dtype == "float64" else super().infer(x)


@dataclass(frozen=True)
class Exp(AlsoInDouble, key="Exp"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return np.exp(x)

    def expression(self, x: Expr) -> Expr:
        return approximations.exp(x) if dtype_of(x) == "float32" else tirx.exp(x)


@dataclass(frozen=True)
class Log(AlsoInDouble, key="Log"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return np.log(x)

    def expression(self, x: Expr) -> Expr:
        return approximations.log(x) if dtype_of(x) == "float32" else tirx.log(x)


@dataclass(frozen=True)
class Log1p(AlsoInDouble, key="Log1p"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return np.log1p(x)

    def expression(self, x: Expr) -> Expr:
        return approximations.log1p(x) if dtype_of(x) == "float32" else tirx.call_pure_extern("float64", "log1p", x)


@dataclass(frozen=True)
class Sigmoid(RealFunction, key="Sigmoid"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-x))

    def expression(self, x: Expr) -> Expr:
        return approximations.sigmoid(x)


@dataclass(frozen=True)
class Tanh(RealFunction, key="Tanh"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x)

    def expression(self, x: Expr) -> Expr:
        return approximations.tanh(x)


@dataclass(frozen=True)
class Erf(RealFunction, key="Erf"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return _erf(x)

    def expression(self, x: Expr) -> Expr:
        return approximations.erf(x)


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class LeakyRelu(RealFunction, key="LeakyRelu(alpha)"):
    alpha: float

    def function(self, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, x * self.alpha, x)

    def expression(self, x: Expr) -> Expr:
        return with_factor(self.alpha, lambda alpha: tirx.Select(x < real(0), x * alpha, x))


@dataclass(frozen=True)
class Elu(RealFunction, key="Elu(alpha)"):
    alpha: float = 1.0

    def function(self, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, self.alpha * np.expm1(x), x)

    def expression(self, x: Expr) -> Expr:
        return tirx.Select(x < real(0), (approximations.exp(x) - real(1)) * real(self.alpha), x)


@dataclass(frozen=True)
class Softplus(RealFunction, key="Softplus"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return np.logaddexp(x, 0)

    def expression(self, x: Expr) -> Expr:
        return tirx.Select(x < real(0), real(0), x) + approximations.log1p_of_fraction(approximations.exp(-tirx.abs(x)))


@dataclass(frozen=True)
class Sqrt(AlsoInDouble, key="Sqrt"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return np.sqrt(x)

    def expression(self, x: Expr) -> Expr:
        return tirx.sqrt(x)


@dataclass(frozen=True)
class Rsqrt(AlsoInDouble, key="Rsqrt"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return 1 / np.sqrt(x)

    def expression(self, x: Expr) -> Expr:
        return real(1) / tirx.sqrt(x)


@dataclass(frozen=True)
class Reciprocal(AlsoInDouble, key="Reciprocal"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return 1 / x

    def expression(self, x: Expr) -> Expr:
        return real(1) / x


@dataclass(frozen=True)
class Floor(AlsoInDouble, key="Floor"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return np.floor(x)

    def expression(self, x: Expr) -> Expr:
        return tirx.floor(x)


@dataclass(frozen=True)
class Ceil(AlsoInDouble, key="Ceil"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return np.ceil(x)

    def expression(self, x: Expr) -> Expr:
        return tirx.ceil(x)


@dataclass(frozen=True)
class Round(AlsoInDouble, key="Round"):
    """Ties go to even."""

    def function(self, x: np.ndarray) -> np.ndarray:
        return np.rint(x)

    def expression(self, x: Expr) -> Expr:
        return tirx.nearbyint(x)


@dataclass(frozen=True)
class Sin(AlsoInDouble, key="Sin"):
    """By the C library, one element at a time, as is `Cos`."""

    def function(self, x: np.ndarray) -> np.ndarray:
        return np.sin(x)

    def expression(self, x: Expr) -> Expr:
        return tirx.sin(x)


@dataclass(frozen=True)
class Cos(AlsoInDouble, key="Cos"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return np.cos(x)

    def expression(self, x: Expr) -> Expr:
        return tirx.cos(x)


@dataclass(frozen=True)
class Abs(Unary, key="Abs"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return np.abs(x)

    def expression(self, x: Expr) -> Expr:
        return tirx.abs(x)


@dataclass(frozen=True)
class Neg(Unary, key="Neg"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return -x

    def expression(self, x: Expr) -> Expr:
        return tirx.const(0, DType.of(x)) - x if DType.of(x).kind == "unsigned" else -x  # TVM multiplies by -1


@dataclass(frozen=True)
class Sign(Unary, key="Sign"):
    def function(self, x: np.ndarray) -> np.ndarray:
        return np.sign(x)

    def expression(self, x: Expr) -> Expr:
        zero, one = (tirx.const(value, dtype_of(x)) for value in (0, 1))
        return tirx.Select(x > zero, one, x if dtype_of(x).startswith("uint") else tirx.Select(x < zero, -one, x))
