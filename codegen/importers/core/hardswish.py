"""x * clip(alpha * x + beta, 0, 1). Bytes go through a table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from opkiln.codegen.graph import Graph, Tensor, evaluate_node
from opkiln.codegen.importers.core import keywords
from opkiln.codegen.importers.core.base import GeneralCall, Operator
from opkiln.codegen.ops import arithmetic
from opkiln.codegen.ops.base import require
from opkiln.codegen.ops.quantized import Lookup, every_byte
from opkiln.schedules.sizes import dimension


def _in_floats(graph: Graph, x: Tensor, alpha: Tensor, beta: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The steps of `arithmetic.HardSwish`, and so its bits."""
    line = graph.add(arithmetic.Clip(), graph.add(arithmetic.Mul(), x, alpha), low, high)
    return graph.add(arithmetic.Mul(), x, graph.add(arithmetic.Add(), line, beta))


def _by_table(graph: Graph, x: Tensor, table: Tensor) -> Tensor:
    return graph.add(Lookup(), x, table)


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

    def add_nodes(self, graph: Graph, x: Tensor) -> list[Tensor]:
        op = arithmetic.HardSwish(float(self.alpha), float(self.beta))
        return [graph.add(op, x, like=self.results[0])]

    def tolerance(self, feeds: Mapping[str, np.ndarray]) -> np.ndarray | float:
        return 1e-6 * np.fmax(1, np.abs(feeds["x"])) * max(1, abs(self.beta)) if self.dtype.is_float else 0.0

    def parameters(self) -> list[np.ndarray]:
        if self.dtype.is_float:
            beta = np.float32(self.beta)
            return [np.array(value, np.float32) for value in (self.alpha, beta, 0 - beta, 1 - beta)]
        return [evaluate_node(self.example_node(), [every_byte(self.dtype)])]

    def general_graphs(self) -> list[Graph]:
        shape = (dimension("length"),)
        return [self._general_graph(shape, [shape], _in_floats if self.dtype.is_float else _by_table)]

    def general_calls(self) -> list[GeneralCall]:
        return [GeneralCall(0, (math.prod(self.shape),))]
