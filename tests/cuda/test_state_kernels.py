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


DECODER = model_of(
    """(float[1, new, 8] x, float[1, past, 8] old_k, float[1, past, 8] old_v)
            => (float[1, new, 8] y, float[1, all, 8] k, float[1, all, 8] v) {
        projected = MatMul(x, w)
        k = Concat<axis = 1>(old_k, projected)
        v = Concat<axis = 1>(old_v, x)
        turned = Transpose<perm = [0, 2, 1]>(k)
        scores = MatMul(x, turned)
        shares = Softmax(scores)
        y = MatMul(shares, v)
    }""",
    w=weights(8, 8),
)


def test_attention_reads_the_cache_that_the_call_has_grown(device):
    module = opkiln.build(DECODER, "cuda", dims={"new": (1, 20), "past": (0, 60)}, states={"old_*": "*"})
    k = v = weights(1, 0, 8)
    for length in (11, 1, 2):
        y, k, v = in_onnx_runtime(DECODER, {"x": (x := weights(1, length, 8)), "old_k": k, "old_v": v}).values()
        np.testing.assert_allclose(module(x), y, atol=1e-5)
