"""State and open sizes through the CUDA launcher."""

import numpy as np
from support.onnx_models import in_onnx_runtime, model_of, weights

import opkiln

RUNNING_MEAN = model_of(
    """(float[new, 6] x, float[past, 6] old) => (float[1, 6] y, float[all, 6] seen) {
        seen = Concat<axis = 0>(old, x)
        y = ReduceMean<axes = [0]>(seen)
    }"""
)


def test_a_cache_grows_from_call_to_call(device):
    module = opkiln.build(RUNNING_MEAN, "cuda", dims={"new": (1, 9), "past": (0, 30)}, states={"old": "seen"})
    seen = weights(0, 6)
    for length in (3, 1, 9):
        y, seen = in_onnx_runtime(RUNNING_MEAN, {"x": (x := weights(length, 6)), "old": seen}).values()
        np.testing.assert_allclose(module(x), y, atol=1e-6)
