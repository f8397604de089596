"""The operators' kernels as formulas over operands, put together from the expressions of the graph's own nodes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from opkiln.codegen.graph import Tensor
from opkiln.codegen.ops.arithmetic import Clamp
from opkiln.codegen.ops.quantized import RoundScaled, Uncenter
from opkiln.schedules.problems import Expr
from opkiln.schedules.sized_problems import Operand


@dataclass(frozen=True)
class Applied:
    """A module-level function as a `Formula`, with its leading arguments fixed."""

    function: Callable[..., Expr]
    arguments: tuple[Hashable, ...] = ()

    def __call__(self, values: Sequence[Expr]) -> Expr:
        return self.function(*self.arguments, *values)

    def __repr__(self) -> str:
        return f"{self.function.__name__}({', '.join(map(str, self.arguments))})"  # without an address


def uniforms(constants: Sequence[np.ndarray]) -> tuple[Operand, ...]:
    return tuple(Operand(value.dtype.name, "uniform") for value in constants)


def output_constants(y: Tensor, bounds: tuple[float, float]) -> list[np.ndarray]:
    """The last three arguments of `requantized_value`."""
    zero_point = y.affine.zero_point
    low, high = (np.array(bound - zero_point, np.float32) for bound in Clamp(*bounds).bounds(y))
    return [low, high, np.array(zero_point, np.int16)]


def requantized_value(dtype: str, total: Expr, multiplier: Expr, low: Expr, high: Expr, zero_point: Expr) -> Expr:
    return Uncenter(dtype).expression(RoundScaled().expression(total, multiplier, low, high), zero_point)
