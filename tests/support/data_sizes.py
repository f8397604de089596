"""A model with every kernel behind sizes that depend on data and random numbers, whose results are exact."""

import numpy as np
import pytest
from support.onnx_models import model_of, weights

from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest

_TEXT = """(float[1,70,4] boxes, float[1,2,70] scores, float[1] lowest) => (kept, counts, drawn) {
    kept = NonMaxSuppression(boxes, scores, wanted, overlap, lowest)
    numbers = Gather<axis=1>(kept, column)  counts = ScatterElements<reduction="add">(zeros, numbers, numbers)
    drawn = RandomUniformLike<dtype=1>(kept) }"""


def assert_detector_is_exact(build, run):
    """`build` makes a module of a graph, and `run` takes that and the feeds."""
    constants = {"wanted": [3], "overlap": np.float32([0.2]), "column": 2, "zeros": np.zeros(70, np.int64)}
    graph = read_model(model_of(_TEXT, **constants), SizeRequest(), pytest.fail)
    module, inputs = build(graph), {"boxes": weights(1, 70, 4), "scores": weights(1, 2, 70), "seed": np.int64(3**35)}
    for lowest, count in ((0, 6), (1, 0)):
        feeds = inputs | {"lowest": np.float32([lowest])}
        outputs = run(module, feeds)
        assert len(outputs["kept"]) == count
        for name, wanted in graph.reference(feeds).items():
            np.testing.assert_array_equal(outputs[name], wanted, name, strict=True)
