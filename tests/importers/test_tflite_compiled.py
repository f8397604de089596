"""The graphs that only the TFLite importer makes, compiled and compared with their reference."""

import numpy as np
import pytest
from support.compiled import compile_graph, run_compiled, run_fenced
from support.tflite_cases import make
from support.tflite_files import TfliteFile, run_litert
from tflite import TensorType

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


def test_where_and_unique_give_what_litert_gives(tmp_path):
    file = TfliteFile()
    file.add("WHERE", [file.input((3, 4), "bool", name="mask")], "WhereOptions", dtype="int64", name="found")
    x = file.input((9,), "int32", name="x")
    file.add("UNIQUE", [x], "UniqueOptions", outputs=2, name="distinct", IdxOutType=TensorType.INT32)
    module = compile_graph(read_model(file.save(tmp_path / "model.tflite"), SizeRequest(), pytest.fail))
    for share in (0.1, 0.4, 1):  # LiteRT cannot hand out an empty result
        rng = np.random.default_rng(0)
        feeds = {"mask": rng.random((3, 4)) < share, "x": (rng.integers(-9, 9, 9) * share).astype(np.int32)}
        found = run_fenced(module, feeds)
        for name, wanted in run_litert(file.bytes(), feeds).items():
            np.testing.assert_array_equal(found[name], wanted, strict=True)
