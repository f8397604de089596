"""Writes a small stereo network with seeded weights: both images' features, their costs, and a soft argmin."""

import sys

import numpy as np
import onnx
from onnx import numpy_helper, parser

GRAPH = """
<ir_version: 10, opset_import: ["": 17, "stereo": 1]>
depth (float[1,3,96,160] left, float[1,3,96,160] right) => (float[1,1,48,80] disparity) {
    a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (left, encoder)
    b = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (right, encoder)
    left_features = Relu (a)
    right_features = Relu (b)
    costs = stereo.CostVolume <disparities = 24> (left_features, right_features)
    scores = Conv <pads = [1, 1, 1, 1]> (costs, smoother)
    chances = Softmax <axis = 1> (scores)
    disparity = Conv (chances, levels)
}
"""


def stereo_model() -> onnx.ModelProto:
    model, rng = parser.parse_model(GRAPH), np.random.default_rng(0)
    weights = {
        "encoder": rng.normal(0, 0.2, (32, 3, 3, 3)),
        "smoother": rng.normal(0, 0.2, (24, 24, 3, 3)),
        "levels": np.arange(24).reshape(1, 24, 1, 1),
    }
    model.graph.initializer.extend(numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items())
    return model


if __name__ == "__main__":
    onnx.save(stereo_model(), sys.argv[1])
