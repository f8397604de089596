"""x * clip(alpha * x + beta, 0, 1). Bytes go through a table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from opkiln.codegen.graph import Graph, Tensor, evaluate_node
from opkiln.codegen.operators import keywords
from opkiln.codegen.operators.base import Operator, port, tensor_of
from opkiln.codegen.operators.formulas import Applied, uniforms
from opkiln.codegen.operators.launches import Launch, pointers
from opkiln.codegen.ops import arithmetic
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.quantized import Lookup, every_byte
from opkiln.codegen.program import Port
from opkiln.codegen.sizes import product
from opkiln.schedules.problems import Expr, Reader
from opkiln.schedules.sized_problems import Operand, SizedElementwise


def _looked_up(q: Expr, table: Reader) -> Expr:
    return Lookup().element((lambda: q, table), (), ())


@dataclass(frozen=True, kw_only=True)
class HardSwish(Operator):
    op = "hardswish"

    alpha: float = 0.2
    beta: float = 0.5
    input_scale: float | None = None
    input_zero_point: int | None = None
    output_scale: float | None = None
    output_zero_point: int | None = None

    def check(self) -> None:
        alpha, beta = keywords.single("alpha", self.alpha), keywords.single("beta", self.beta)
        require(0 < alpha < math.inf, f"alpha must be a positive, finite float32, not {self.alpha}")
        require(math.isfinite(beta), f"beta must be a finite float32, not {self.beta}")

    @property
    def inputs(self) -> list[Port]:
        quant = keywords.quantization("input", self.dtype, self.input_scale, self.input_zero_point)
        return [port("x", self.dtype, self.shape, quant)]

    @property
    def outputs(self) -> list[Port]:
        quant = keywords.quantization("output", self.dtype, self.output_scale, self.output_zero_point)
        return [port("y", self.dtype, self.shape, quant)]

    def add_nodes(self, graph: Graph, x: Tensor) -> list[Tensor]:
        op = arithmetic.HardSwish(float(self.alpha), float(self.beta))
        return [graph.add(op, x, like=tensor_of(self.outputs[0]))]

    def tolerance(self, feeds: Mapping[str, np.ndarray]) -> np.ndarray | float:
        return 1e-6 * np.fmax(1, np.abs(feeds["x"])) * max(1, abs(self.beta)) if self.dtype == "float32" else 0.0

    def constants(self) -> list[np.ndarray]:
        if self.dtype == "float32":
            return [np.array(self.alpha, np.float32), np.array(self.beta, np.float32)]
        return [evaluate_node(self.example_node(), [every_byte(self.dtype)])]

    def launches(self) -> list[Launch]:
        x = Operand(self.dtype, "rows")
        if self.dtype == "float32":
            workload = SizedElementwise(Applied(arithmetic.hard_swish), (x, *uniforms(self.constants())), self.dtype)
        else:
            workload = SizedElementwise(Applied(_looked_up), (x, Operand(self.dtype, "table")), self.dtype)
        return [Launch(workload, pointers(1, len(workload.operands) - 1), (1, product(self.shape), 0, 0, 0))]
