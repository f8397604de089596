"""A layer whose result is read for one token computes only that token."""

import numpy as np
import pytest
from support.compiled import run_compiled
from support.onnx_models import in_onnx_runtime, model_of, weights

from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.passes import optimize
from opkiln.schedules.sizes import is_open

LAYER = """
    q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
    q1 = Reshape(q, heads)  q2 = Transpose<perm = [0, 2, 1, 3]>(q1)
    k1 = Reshape(k, heads)  k2 = Transpose<perm = [0, 2, 3, 1]>(k1)
    v1 = Reshape(v, heads)  v2 = Transpose<perm = [0, 2, 1, 3]>(v1)
    s = MatMul(q2, k2)  m = Add(s, mask)  p = Softmax(m)  a = MatMul(p, v2)
    a1 = Transpose<perm = [0, 2, 1, 3]>(a)  a2 = Reshape(a1, joined)
    r = Add(a2, x)  n = LayerNormalization(r, gain)  h = MatMul(n, wo)  z = Add(h, n)"""


def read(ending, index):
    model = model_of(
        f"(float[2, tokens, 16] x, float[tokens, tokens] mask) => (float[2, 16] y) {{ {LAYER} {ending} }}",
        **{name: weights(16, 16, seed=seed) for seed, name in enumerate(("wq", "wk", "wv", "wo"))},
        gain=weights(16),
        heads=[0, 0, 2, 8],
        joined=[0, 0, 16],
        index=index,
        other=1,
    )
    return model, read_model(model, SizeRequest(dims={"tokens": (2, 40)}), print)


def whole_products(graph):
    return sum(is_open(node.output.size) for node in optimize(graph).nodes if node.op.multiply_adds(node))


@pytest.mark.parametrize("index", [0, -1])
def test_only_keys_and_values_are_computed_for_all_tokens(index):
    model, graph = read("y = Gather<axis = 1>(z, index)", index)
    assert whole_products(graph) == 2
    feeds = {"x": weights(2, 9, 16), "mask": weights(9, 9)}
    np.testing.assert_allclose(run_compiled(graph, feeds)["y"], in_onnx_runtime(model, feeds)["y"], atol=1e-4)


@pytest.mark.parametrize(
    ("second", "whole"), [("Gather<axis = 1>(z, other)", 5), ("ReduceMax<axes = [1], keepdims = 0>(r)", 4)]
)
def test_what_another_reader_needs_stays(second, whole):
    model, graph = read(f"a3 = Gather<axis = 1>(z, index)  b = {second}  y = Add(a3, b)", 0)
    assert whole_products(graph) == whole
    feeds = {"x": weights(2, 9, 16), "mask": weights(9, 9)}
    np.testing.assert_allclose(optimize(graph).reference(feeds)["y"], in_onnx_runtime(model, feeds)["y"], atol=1e-4)
