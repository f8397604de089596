"""Attention as one operator, so that a kernel need never hold all of its scores."""

import math

import numpy as np

from opkiln.codegen.graph import Graph, Node, Tensor, constant
from opkiln.codegen.ops.base import Op, Steps, Type, broadcast_shapes, require, require_equal
from opkiln.codegen.ops.logic import And, Compare, Where
from opkiln.codegen.ops.movement import Reshape, Transpose
from opkiln.codegen.ops.normalization import Softmax
from opkiln.codegen.ops.products import MatMul
from opkiln.schedules.sizes import Size


class Attention(Op):
    """(q, k, v, *sides) -> softmax(scores) @ v, where the scores are a formula of q @ k.T and the sides.

    q is [..., queries, depth], k is [..., keys, depth] and v is [..., keys, width], all of one rank. Their leading axes
    broadcast, except that `copies` neighbouring heads of q, along the last of those axes, share one head of k and v.

    `steps` are as a fused kernel's: each reads by number the product, the sides and earlier results. For any values of
    the sides, the formula must only rise, or only fall, with the product.
    """

    steps: Steps = ()
    copies: int = 1
    zeroes_nan: bool = False  # a row of shares that is NaN, as a fully masked one is, becomes zeros
    flagged: bool = False  # but only where the last side, which has one bool for all keys, is set
    precision: str = "f32"  # as a product has it

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *sides: Tensor) -> Type:
        problem = f"cannot attend from {q} to {k} and {v}"
        require(all(x.dtype == "float32" and x.rank == q.rank >= 2 for x in (q, k, v)), problem)
        require_equal((q.shape[-1], v.shape[-2]), (k.shape[-1], k.shape[-2]), problem)
        batch = broadcast_shapes(k.shape[:-2], v.shape[:-2])
        if self.copies > 1:
            require_equal(q.shape[-3:-2], [batch[-1] * self.copies], problem)
            batch = (*batch[:-1], q.shape[-3])
        scores = (*broadcast_shapes(batch, q.shape[:-2]), q.shape[-2], k.shape[-2])
        require_equal(scores, broadcast_shapes(scores, *(side.shape for side in sides)), problem)
        return Type((*scores[:-1], v.shape[-1]), "float32")

    def multiply_adds(self, node: Node) -> Size:
        _, k, v, *_ = node.inputs
        return math.prod((*node.output.shape[:-1], k.shape[-2], k.shape[-1] + v.shape[-1]))

    def reference(self, node: Node, *values: np.ndarray) -> np.ndarray:
        plain = Graph([Tensor(f"x{i}", x.shape, x.dtype) for i, x in enumerate(node.inputs)])
        plain.outputs["y"] = self.spelled_out(plain, *plain.inputs)
        return plain.call(values)[0]

    def spelled_out(self, graph: Graph, q: Tensor, k: Tensor, v: Tensor, *sides: Tensor) -> Tensor:
        """Its plain tensor expressions: two products and a softmax. Heads that share keys are rows of one product."""

        def product(x: Tensor, w: Tensor) -> Tensor:
            if self.copies == 1:
                return graph.add(MatMul(), x, w)
            *outer, heads, rows, depth = x.shape
            stacked = graph.add(Reshape((*outer, heads // self.copies, self.copies * rows, depth)), x)
            y = graph.add(MatMul(), stacked, w)
            return graph.add(Reshape((*y.shape[:-3], heads, rows, y.shape[-1])), y)

        values = [product(q, graph.add(Transpose((*range(k.rank - 2), k.rank - 1, k.rank - 2)), k)), *sides]
        for op, arguments in self.steps:
            values.append(graph.add(op, *(values[i] for i in arguments)))
        shares = graph.add(Softmax(q.rank - 1), values[-1 if self.steps else 0])
        if self.zeroes_nan:
            is_nan = graph.add(Compare("ne"), shares, shares)
            dropped = graph.add(And(), is_nan, sides[-1]) if self.flagged else is_nan
            shares = graph.add(Where(), dropped, constant(0, "float32"), shares)
        return product(shares, v)
