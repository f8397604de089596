"""An index outside its axis and an integer divisor of 0 are errors."""

import numpy as np
import pytest
from support.compiled import compile_graph, run_fenced
from support.onnx_models import in_onnx_runtime, model_of, weights
from support.random_graphs import assert_same_outputs
from support.refusals import onnx_case, tflite_case, with_value
from support.tflite_files import TfliteFile, run_litert

from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.ops.checks import Check
from opkiln.codegen.passes import optimize
from opkiln.errors import InvalidArgument, UnsupportedModel


def assert_refuses_each_fault(source, feeds, faults, expected):
    graph = read_model(source, SizeRequest(), print)
    module = compile_graph(graph)
    assert_same_outputs(run_fenced(module, feeds), expected)
    for *fault, status in faults:
        out = {name: np.full_like(values, 77) for name, values in expected.items()}
        with pytest.raises(InvalidArgument, match=status.c_name):
            module.run(with_value(feeds, *fault), out=out)
        assert all((values == 77).all() for values in out.values()), fault
        with pytest.raises(InvalidArgument, match=r"outside the range|holds a zero"):
            graph.reference(with_value(feeds, *fault))


def test_onnx_faults_give_a_status_and_no_output():
    model, feeds, faults = onnx_case()
    assert_refuses_each_fault(model, feeds, faults, in_onnx_runtime(model, feeds))


def test_tflite_faults_give_a_status_and_no_output(tmp_path):
    file, feeds, faults = tflite_case()
    assert_refuses_each_fault(file.save(tmp_path / "m.tflite"), feeds, faults, run_litert(file.bytes(), feeds))


@pytest.mark.parametrize(
    ("node", "values", "message"),
    [
        ("Gather(x, k)", [0, 3], "index 3 .* range -3 to 2"),
        ("GatherElements<axis=1>(x, k)", [[0, -6]], "index -6 .* range -5 to 4"),
        ("GatherND(x, k)", [[0, 5]], "index 5"),
        ("Div(x, k)", [1, 2, 0, 4, 5], "holds a zero"),
        ("Mod(k, k)", [0], "holds a zero"),
    ],
)
def test_onnx_constants_are_refused(node, values, message):
    model = model_of(f"(int64[3, 5] x) => (int64[] y) {{ y = {node} }}", k=np.int64(values))
    with pytest.raises(UnsupportedModel, match=message):
        read_model(model, SizeRequest(), print)


@pytest.mark.parametrize(("kind", "values"), [("GATHER", [-1]), ("GATHER_ND", [[0, 5]]), ("FLOOR_DIV", [0])])
def test_tflite_constants_are_refused(tmp_path, kind, values):
    file = TfliteFile()
    file.add(kind, [file.input((3, 5), "int32"), file.constant(values)])
    with pytest.raises(UnsupportedModel, match=r"outside the range|holds a zero"):
        read_model(file.save(tmp_path / "m.tflite"), SizeRequest(), print)


@pytest.mark.parametrize(("rows", "checks"), [(4, 1), (5, 0)])
def test_positions_of_extremes_are_checked_only_against_a_shorter_axis(rows, checks):
    text = "(float[5] x) => (float[2] y) { best = ArgMax<keepdims=0>(x)  y = Gather(table, best) }"
    graph = optimize(read_model(model_of(text, table=weights(rows, 2)), SizeRequest(), print))
    assert sum(isinstance(node.op, Check) for node in graph.nodes) == checks
