"""Attention that stays spelled out, since its shares are wanted too, reads its keys and values where they lie."""

import numpy as np
import pytest
from support.onnx_models import in_onnx_runtime, model_of, random_feeds

from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.ops.products import MatMul
from opkiln.codegen.passes import optimize


def attention(scale, axis):
    """Axis 2 repeats each head, and axis 1 all heads in turn."""
    return model_of(
        """(float[2, 6, 2, 8] q, float[2, 2, 7, 8] k, float[2, 2, 7, 8] v) => (float[] y, float[] shares) {
            k1 = Unsqueeze(k, axis)  k2 = Expand(k1, wide)  k3 = Reshape(k2, merged)
            v1 = Unsqueeze(v, axis)  v2 = Expand(v1, wide)  v3 = Reshape(v2, merged)
            kt = Transpose<perm = [0, 1, 3, 2]>(k3)
            scaled = Mul(kt, scale)
            scores = MatMul(q, scaled)
            shares = Softmax(scores)
            y = MatMul(shares, v3)
        }""",
        axis=[axis],
        wide=[2, 2, 3, 7, 8] if axis == 2 else [2, 3, 2, 7, 8],
        merged=[2, 6, 7, 8],
        scale=np.float32(scale),
    )


@pytest.mark.parametrize(("scale", "axis", "heads"), [(0.35, 2, [2, 2]), (40, 2, [6, 2]), (0.35, 1, [6, 6])])
def test_keys_and_values_are_repeated_only_where_they_must_be(scale, axis, heads):
    model = attention(scale, axis)
    graph, feeds = optimize(read_model(model, SizeRequest(), print)), random_feeds(model)
    assert [node.inputs[1].shape[1] for node in graph.nodes if isinstance(node.op, MatMul)] == heads
    np.testing.assert_allclose(graph.reference(feeds)["y"], in_onnx_runtime(model, feeds)["y"], atol=1e-4)
