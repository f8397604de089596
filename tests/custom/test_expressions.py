"""Users' tensor expressions, compiled and evaluated, against plain numpy."""

from dataclasses import replace

import numpy as np
import pytest
from support.compiled import run_all_fenced, settings_for
from support.custom_operators import CASES, floats
from support.lowered import families_of, lowered
from tvm import te

import opkiln
from opkiln.building import build_program
from opkiln.codegen.graph import Calling, Graph, Tensor, constant
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.passes import optimize
from opkiln.schedules.sizes import dimension
from opkiln.targets.table import resolve_target
from opkiln.tuning_file.records import candidates_of, kernel_key


def built(graphs, target):
    def functions(machine):
        return [replace(lower(optimize(graph), machine), name=name) for name, graph in graphs.items()]

    return build_program(functions, settings_for(target))


@pytest.mark.parametrize("name", CASES)
def test_the_reference_is_right_before_and_after_translation(name):
    graph, feeds = CASES[name].graph(), CASES[name].feeds
    for form in (graph, primitive_graph(optimize(graph), resolve_target("host").variants[0])):
        CASES[name].check(form.reference(feeds))


@pytest.mark.parametrize(("target", "names"), [("host", CASES), ("arm64-neon", ["rms_norm", "dilate", "tiled"])])
def test_compiled_code_is_right(target, names):
    module = built({name: CASES[name].graph() for name in names}, target)
    results = run_all_fenced(module, [(name, CASES[name].feeds) for name in names], threads=3)
    for name, outputs in zip(names, results, strict=True):
        CASES[name].check(outputs)


def test_open_sizes():
    m, n = dimension("m", 4, 40), dimension("n", 1, 80)
    shapes = {"rms_norm": [(m, n), (n,)], "dilate": [(m, n), (3, 3)], "tiled": [(m, n), (n, 21)]}
    graphs, calls = {}, []
    for name, each in shapes.items():
        definition = CASES[name].operator.definition
        inputs = [Tensor(x, shape, "float32") for x, shape in zip(definition.inputs, each, strict=True)]
        graphs[name] = graph = Graph(inputs, calling=Calling(dims=("m", "n")))
        graph.outputs = {f"out{i}": y for i, y in enumerate(definition.add_to(graph, inputs, {}))}
        for sizes in ({"m": 4, "n": 1}, {"m": 6, "n": 75}):
            calls.append((name, {x.name: floats(*x.shape) for x in graph.pinned(sizes).inputs}))
    for (name, feeds), outputs in zip(calls, run_all_fenced(built(graphs, "host"), calls), strict=True):
        CASES[name]._replace(expected=graphs[name].reference(feeds).values()).check(outputs)


def test_each_kind_of_stage_gets_its_family_and_shares_work():
    host, armv7 = (resolve_target(name).variants[0] for name in ("host", "armv7-neon"))
    assert families_of(lowered(CASES["distances"].graph())) == ["column_reduction"]
    assert families_of(lowered(CASES["rms_norm"].graph())) == ["row_reduction", "vectors"]
    assert families_of(lowered(CASES["tiled"].graph(), host)) == ["user_tiles"]
    assert families_of(lowered(CASES["tiled"].graph(), armv7)) == ["column_reduction"]


def test_every_candidate_of_a_row_is_right():
    case, host = CASES["rms_norm"], resolve_target("host").variants[0]
    default = next(iter(lowered(case.graph(), host).calls)).kernel
    choices = [{default: knobs}.get for knobs in candidates_of(default)]
    functions = [replace(lowered(case.graph(), host, choice), name=f"f{i}") for i, choice in enumerate(choices)]
    module = build_program(lambda _: functions, settings_for())
    assert len({next(iter(function.calls)).kernel for function in functions}) >= 3
    for outputs in run_all_fenced(module, [(function.name, case.feeds) for function in functions]):
        case.check(outputs)


def test_tuning_keys_follow_the_expression_alone():
    def kernel(term, name):
        def function(x):
            k = te.reduce_axis((0, 9), name)
            return te.compute((64,), lambda i: te.sum(term(x[k, i]), k), name)

        graph = Graph([Tensor("x", (9, 64), "float32")])
        (graph.outputs["y"],) = opkiln.operator(function, name=name).definition.add_to(graph, graph.inputs, {})
        (call,) = lowered(graph).calls
        return call.kernel

    first, same, other = kernel(te.exp, "a"), kernel(te.exp, "b"), kernel(te.tanh, "a")
    assert kernel_key(first) == kernel_key(same) != kernel_key(other) and len(candidates_of(first)) > 3


def test_a_wrong_reference_changes_no_folded_constant():
    double = opkiln.operator(lambda x: te.compute(x.shape, lambda i: x[i] * 2), name="double")
    double.reference(lambda x: x * 3)
    graph = Graph([Tensor("x", (2,), "float32")])
    for name, x in (("known", constant([1, 2], "float32")), ("judged", graph.inputs[0])):
        (graph.outputs[name],) = double.definition.add_to(graph, [x], {})
    results = graph.reference({"x": np.float32([1, 2])})
    assert (results["known"].tolist(), results["judged"].tolist()) == ([2, 4], [3, 6])
