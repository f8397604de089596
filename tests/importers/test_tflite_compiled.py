"""The graphs that only the TFLite importer makes, compiled and compared with their reference."""

import pytest
from support.compiled import run_compiled
from support.tflite_cases import make

from opkiln.checking.drift import reference_mismatch
from opkiln.checking.samples import model_inputs
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest

CASES = ["activations-int8", "blocks-uint8", "comparisons-int8", "gathers-float32", "layer_norm_as_converted-int8"]
CASES += ["reductions-uint8", "mediapipe-float32", "shape_arithmetic-float32"]


@pytest.mark.parametrize("name", CASES)
def test_the_compiled_graph_matches_its_reference(name, tmp_path):
    graph = read_model(make(name).save(tmp_path / "model.tflite"), SizeRequest(), pytest.fail)
    feeds = model_inputs(graph, [])
    assert reference_mismatch(graph, feeds, run_compiled(graph, feeds), graph.reference(feeds)) is None
