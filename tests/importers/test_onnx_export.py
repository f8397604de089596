"""The core operators' equivalent ONNX graphs: in other engines, and read back."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import opkiln
from opkiln.codegen.exporters.onnx import to_onnx
from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.importers import core as operators
from opkiln.codegen.importers.onnx import read_onnx
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.ops.functions import Tanh

RESCALED = {"input_scale": 0.05, "input_zero_point": 3, "output_scale": 0.02, "output_zero_point": 9}
ADDED = {"a_scale": 0.05, "a_zero_point": 3, "b_scale": 0.03, "b_zero_point": 100}
OPERATORS = [
    operators.QuantizedAdd(shape=(5, 40)),
    operators.QuantizedAdd(shape=(5, 40), y_shape=(40,)),
    operators.QuantizedAdd(shape=(1,), y_shape=(33,)),
    operators.ScaledAdd(shape=(5, 40), dtype="uint8", **ADDED, output_scale=0.1, output_zero_point=70, output_min=0),
    operators.HardSwish(shape=(3, 50)),
    operators.HardSwish(shape=(3, 90), dtype="int8", alpha=1 / 6, **RESCALED),
    operators.Clamp(shape=(3, 50), min=0),
    operators.Clamp(shape=(3, 50), dtype="uint8", min=5, max=250),
    operators.Split(shape=(3, 8, 5), dtype="int8", axis=-2, num_splits=4),
    operators.GlobalAveragePool(shape=(2, 3, 5, 7), output_max=0.5),
    operators.GlobalAveragePool(shape=(2, 3, 5, 7), dtype="int8", **RESCALED),
]


def in_onnx_runtime(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def in_onnx_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def read_back(model, feeds):
    return read_onnx(model, SizeRequest(), print).reference(feeds).values()


@pytest.mark.parametrize("engine", [in_onnx_runtime, in_onnx_reference, read_back])
@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: f"{operator.op}-{operator.dtype}")
def test_the_onnx_graph_computes_the_operator(operator, engine):
    model, rng = to_onnx(operator.graph()), np.random.default_rng(0)
    onnx.checker.check_model(model, full_check=True)
    for _ in range(10):
        feeds = operator.sample_inputs(rng)
        results = zip(operator.outputs, engine(model, feeds), operator.reference(feeds).values(), strict=True)
        for port, found, wanted in results:
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            allowed = 1 if port.scale else 2 * operator.tolerance(feeds)
            assert np.all(abs(found.astype(float) - wanted) <= allowed), port.name


def test_generated_names_avoid_the_graphs_own():
    operator = operators.HardSwish(shape=(4,))
    graph = Graph([Tensor("t0", (4,), "float32")])
    graph.outputs = {"t1": operator.add_nodes(graph, *graph.inputs)[0], "t0": graph.inputs[0]}
    onnx.checker.check_model(to_onnx(graph), full_check=True)


def test_another_operator_is_refused_by_name():
    graph = Graph([Tensor("x", (4,), "float32")])
    graph.outputs["y"] = graph.add(Tanh(), *graph.inputs)
    with pytest.raises(opkiln.Error, match="Tanh"):
        to_onnx(graph)
