"""The addition of two int8 or uint8 tensors that each have a scale and a zero point, as models use it."""

import math
from dataclasses import dataclass

import numpy as np

from opkiln.codegen.graph import Graph, Quant, Tensor
from opkiln.codegen.operators import keywords
from opkiln.codegen.operators.base import Operator, port, tensor_of
from opkiln.codegen.operators.broadcast import EVERY_KINDS, Broadcast, Kinds, broadcast
from opkiln.codegen.operators.formulas import Applied, output_constants, requantized_value, uniforms
from opkiln.codegen.operators.launches import Launch, pointers
from opkiln.codegen.ops import arithmetic
from opkiln.codegen.ops.base import Elementwise, require
from opkiln.codegen.ops.quantized import clamped
from opkiln.codegen.program import Port
from opkiln.codegen.sizes import Sizes
from opkiln.schedules.problems import Expr
from opkiln.schedules.sized_problems import Operand, SizedElementwise, SizedWorkload
from opkiln.targets.machines import Machine


def _affine_sum(dtype: str, a: Expr, b: Expr, for_a: Expr, for_b: Expr, bias: Expr, *output: Expr) -> Expr:
    return requantized_value(dtype, a.astype("int32") * for_a + (b.astype("int32") * for_b + bias), *output)


def _bounded(op: Elementwise, *values: Expr) -> Expr:
    *operands, low, high = values
    return clamped(op.expression(*operands), low, high)


@dataclass(frozen=True, kw_only=True)
class Add(Operator):
    op = "add"
    dtypes = ("int8", "uint8")

    b_shape: Sizes | None = None  # `shape` is a's, and by default b's too
    a_scale: float | None = None
    a_zero_point: int | None = None
    b_scale: float | None = None
    b_zero_point: int | None = None
    output_scale: float | None = None
    output_zero_point: int | None = None
    output_min: float | None = None
    output_max: float | None = None

    def check(self) -> None:
        keywords.real_bounds("output_", self.output_min, self.output_max)
        for side in "ab":
            ratio = keywords.scale_ratio(self._quant(side), self._quant("output"))
            require(ratio < 2**8, f"{side}_scale / output_scale must be below 2^8, not {ratio:g}")

    def _quant(self, tensor: str) -> Quant:
        scale, zero_point = getattr(self, f"{tensor}_scale"), getattr(self, f"{tensor}_zero_point")
        quant = keywords.quantization(tensor, self.dtype, scale, zero_point)
        assert quant is not None
        return quant

    @property
    def _shapes_of_inputs(self) -> tuple[Sizes, Sizes]:
        return self.shape, self.shape if self.b_shape is None else self.b_shape

    @property
    def _broadcast(self) -> Broadcast:
        return broadcast(*self._shapes_of_inputs)

    @property
    def bounds(self) -> tuple[float, float]:
        return keywords.real_bounds("output_", self.output_min, self.output_max)

    @property
    def inputs(self) -> list[Port]:
        sides = zip("ab", self._shapes_of_inputs, strict=True)
        return [port(side, self.dtype, shape, self._quant(side)) for side, shape in sides]

    @property
    def outputs(self) -> list[Port]:
        return [port("y", self.dtype, self._broadcast.shape, self._quant("output"))]

    def add_nodes(self, graph: Graph, a: Tensor, b: Tensor) -> list[Tensor]:
        y = graph.add(arithmetic.Add(), a, b, like=tensor_of(self.outputs[0]))
        return [y if self.bounds == (-math.inf, math.inf) else graph.add(arithmetic.Clamp(*self.bounds), y)]

    def constants(self) -> list[np.ndarray]:
        node = self.example_node()
        for_a, for_b, multiplier = arithmetic.Add().multipliers(node)
        bias = -(for_a * self._quant("a").zero_point + for_b * self._quant("b").zero_point)
        integers = (np.array(value, np.int32) for value in (for_a, for_b, bias))
        return [*integers, np.array(multiplier, np.float32), *output_constants(node.output, self.bounds)]

    def workloads(self) -> list[SizedWorkload]:
        constants = self.constants()
        return [self._workload(self._formula, kinds, constants) for kinds in EVERY_KINDS]

    def launches(self) -> list[Launch]:
        return [self._launch(self._formula, self.constants())]

    def specialised(self, machine: Machine) -> tuple[list[Launch], list[np.ndarray]]:
        from opkiln.codegen.lowering.digit_sums import digit_form  # these import TVM
        from opkiln.schedules.byte_pairs import has_byte_pairs

        node = self.example_node()
        if not (has_byte_pairs(machine) and (form := digit_form(node))):
            return super().specialised(machine)
        bounds = arithmetic.Clamp(*self.bounds).bounds(node.output)
        constants = [*form[1], *(np.array(bound, self.dtype) for bound in bounds)]
        return [self._launch(Applied(_bounded, (form[0],)), constants)], constants

    @property
    def _formula(self) -> Applied:
        return Applied(_affine_sum, (self.dtype,))

    def _workload(self, formula: Applied, kinds: Kinds, constants: list[np.ndarray]) -> SizedElementwise:
        operands = (*(Operand(self.dtype, kind) for kind in kinds), *uniforms(constants))
        return SizedElementwise(formula, operands, self.dtype)

    def _launch(self, formula: Applied, constants: list[np.ndarray]) -> Launch:
        shapes = self._broadcast
        return Launch(self._workload(formula, shapes.kinds, constants), pointers(2, len(constants)), shapes.sizes)
