"""The hard cases and the tiny models in the folder that OPKILN_SHARED names."""

import json

import numpy as np
import pytest
from support.gpu import build_graphs, run_poisoned
from support.needs import in_shared

from opkiln.checking.drift import rounds_freely
from opkiln.checking.samples import case_shapes
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest

pytestmark = pytest.mark.shared

CASES = [path.parent for path in in_shared("cases/*/case.json", "models/tiny_*/case.json")]


def facts_of(case):
    return json.loads((case / "case.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def graphs():
    def read(case):
        (model,) = [*case.glob("model.onnx"), *case.glob("model.tflite")]
        return read_model(model, SizeRequest(case_shapes(model)), print)

    assert {case.parent.name for case in CASES} == {"cases", "models"}
    return {case.name: read(case) for case in CASES}


@pytest.fixture(scope="module")
def module(device, graphs):
    return build_graphs(graphs)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_outputs_match_and_quantized_ones_have_the_references_bits(module, graphs, case):
    facts, graph = facts_of(case), graphs[case.name]
    inputs, expected = (dict(np.load(case / f"{name}.npz")) for name in ("inputs", "expected"))

    outputs = run_poisoned(module, inputs, case.name)

    for name, wanted in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (wanted.dtype, wanted.shape), name
        np.testing.assert_allclose(outputs[name].astype(float), wanted.astype(float), facts["rtol"], facts["atol"])
    if not any(map(rounds_freely, graph.nodes)):
        for name, exact in graph.reference(inputs).items():
            np.testing.assert_array_equal(outputs[name], exact)
