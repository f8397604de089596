"""An operator is defined in one place, and is no kind of another."""

import inspect

import numpy as np
from support.compiled import run_compiled
from support.definitions import kinds_of

from opkiln.codegen.graph import Graph, Quant, Tensor
from opkiln.codegen.ops.arithmetic import Unary
from opkiln.codegen.ops.base import AlongAxis, Indexed, Op, same_elements
from opkiln.codegen.ops.movement import Transpose
from opkiln.codegen.ops.quantized import Dequantize, Quantize
from opkiln.codegen.passes import optimize


class Cube(Unary, key="Cube"):
    def function(self, x):
        return x**3

    def expression(self, x):
        return x * x * x


class Flip(AlongAxis, Indexed, key="Flip(axis)"):
    moves = True

    def infer(self, x):
        return same_elements(x, x.shape)

    def reference(self, node, x):
        return np.flip(x, self.axis)

    def element(self, operands, shapes, index):
        return operands[0](*index[: self.axis], shapes[0][self.axis] - 1 - index[self.axis], *index[self.axis + 1 :])


def test_operators_that_nothing_else_names_are_optimised_and_compiled():
    quant = Quant.of(0.02, 3)
    graph = Graph([Tensor("x", (3, 5, 7), "int8", quant)])
    y = graph.inputs[0]
    for op in (Transpose((1, 2, 0)), Dequantize(), Flip(1), Cube(), Quantize("int8", quant), Transpose((2, 0, 1))):
        y = graph.add(op, y)
    graph.outputs["y"] = y
    assert [node.op.label for node in optimize(graph).nodes] == ["Flip", "Lookup"]
    feeds = {"x": np.random.default_rng(0).integers(-128, 128, (3, 5, 7), np.int8)}
    np.testing.assert_array_equal(run_compiled(graph, feeds)["y"], graph.reference(feeds)["y"])


def test_no_operator_derives_from_one_that_a_graph_can_hold():
    operators = {kind for kind in kinds_of(Op) if not inspect.isabstract(kind)}
    assert len(operators) > 80 and not [kind for kind in operators if operators.intersection(kind.__mro__[1:])]
