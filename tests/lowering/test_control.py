"""Loops, branches and measured sizes as the driver runs them."""

import numpy as np
import pytest
from support.compiled import compile_graph, run_fenced

from opkiln.codegen.graph import Calling, Graph, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Cast, Mul
from opkiln.codegen.ops.control import Branch, Loop
from opkiln.codegen.ops.logic import Compare
from opkiln.codegen.ops.movement import Reshape, Slice
from opkiln.codegen.ops.pooling import Reduce
from opkiln.codegen.ops.run_time_sizes import size_tensor
from opkiln.schedules.sizes import dimension, minimum

LENGTH, STEP = dimension("length", 0, 40), dimension("step", 0, 39)


def running_sums(is_conditional):
    """Each row times its number is added to a total, which a conditional loop does until the total is over 50."""
    going, total, rows = (
        Tensor("going", (), "bool"),
        Tensor("total", (5,), "float32"),
        Tensor("rows", (LENGTH, 5), "float32"),
    )
    body = Graph([going, total, rows])
    row = body.add(Reshape((5,)), body.add(Slice(0, STEP, 1), rows))
    new = body.add(Add(), total, body.add(Mul(), row, size_tensor(body, STEP, "float32")))
    largest = body.add(Reshape(()), body.add(Reduce("max", (0,)), new))
    body.outputs = {"going": body.add(Compare("le"), largest, constant(50, "float32")), "total": new, "old": total}
    graph = Graph([x := Tensor("x", (LENGTH, 5), "float32")], calling=Calling(dims=("length",)))
    start = constant(True), constant(np.zeros(5, np.float32))
    _, last, before = Loop((body,), "step", LENGTH, 2, is_conditional).add_to(graph, *start, x)
    graph.outputs = {"last": last, "before": graph.add(Slice(0, 0, minimum(LENGTH, 11)), before)}
    return graph


@pytest.mark.parametrize("is_conditional", [False, True])
def test_a_loop_carries_and_stacks_values(is_conditional):
    graph = running_sums(is_conditional)
    module = compile_graph(graph)
    for length in (0, 1, 7, 40):
        feeds = {"x": np.ones((length, 5), np.float32)}
        sums = np.cumsum(np.arange(length))
        passes = min(length, 11) if is_conditional else length
        for outputs in (graph.reference(feeds), run_fenced(module, feeds)):
            assert outputs["last"].tolist() == [sums[passes - 1] if passes else 0] * 5
            assert outputs["before"][:, 0].tolist() == [0, *sums][: min(length, 11)]


def test_a_branch_runs_one_body():
    def scaling(factor):
        body = Graph([x := Tensor("x", (9,), "int32")])
        body.outputs = {"y": body.add(Mul(), x, constant(factor, "int32")), "same": x}
        return body

    graph = Graph([flag := Tensor("flag", (), "uint8"), x := Tensor("x", (9,), "int32")])
    y, same = Branch((scaling(2), scaling(-3))).add_to(graph, graph.add(Cast("bool"), flag), x)
    graph.outputs = {"y": graph.add(Add(), y, same)}
    module, values = compile_graph(graph), np.arange(9, dtype=np.int32)
    for flag, factor in ((7, 3), (0, -2)):
        feeds = {"flag": np.array(flag, np.uint8), "x": values}
        assert run_fenced(module, feeds)["y"].tolist() == graph.reference(feeds)["y"].tolist() == [*values * factor]
