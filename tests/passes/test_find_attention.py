"""The ways in which exporters spell attention all become one operator, with the results of ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_models import in_onnx_runtime, model_of, random_feeds

from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.ops.attention import Attention
from opkiln.codegen.ops.normalization import Softmax
from opkiln.codegen.passes import optimize

INPUTS = """float[2, 4, 5, 8] q, float[2, 4, 7, 8] k, float[2, 4, 7, 8] v, float[2, 2, 7, 8] few_k,
    float[2, 2, 7, 8] few_v, float[2, 1, 1, 7] padding, float[1, 4, 5, 7] bias, float[5, 1] row, float[7] column"""
CONSTANTS = {
    "root": np.float32(0.6),
    "three": np.float32(3),
    "zero": np.float32(0),
    "lowest": np.float32(-np.inf),
    "third": [2],
    "repeated": [2, 2, 2, 7, 8],
    "heads": [2, 4, 7, 8],
    "merged": [8, -1, 8],
    "merged_scores": [8, 5, 7],
    "scores": [2, 4, 5, 7],
    "turned": [2, 4, 8, 7],
    "result": [2, 4, 5, 8],
}
TURN = "kt = Transpose<perm = [0, 1, 3, 2]>(k)"
PRODUCT = f"{TURN}  qk = MatMul(q, kt)"
MIX = "p = Softmax(s)  y = MatMul(p, v)"
MERGED = """q3 = Reshape(q, merged)  k3 = Reshape(k, merged)  v3 = Reshape(v, merged)
    kt = Transpose<perm = [0, 2, 1]>(k3)  qk = MatMul(q3, kt)"""
SPELLINGS = {
    "divided": f"{PRODUCT}  d = Div(qk, three)  s = Add(d, padding)  {MIX}",
    "scaled keys": f"ks = Mul(root, k)  kt = Transpose<perm = [0, 1, 3, 2]>(ks)  s = MatMul(q, kt)  {MIX}",
    "merged for the swap": f"""k3 = Reshape(k, merged)  t = Transpose<perm = [0, 2, 1]>(k3)  kt = Reshape(t, turned)
        s = MatMul(q, kt)  {MIX}""",
    "position bias": f"{PRODUCT}  b = Add(bias, padding)  s = Add(b, qk)  {MIX}",
    "chosen": f"{PRODUCT}  c = Less(row, column)  w = Where(c, qk, three)  s = Add(w, padding)  {MIX}",
    "capped": f"{PRODUCT}  d = Div(qk, three)  t = Tanh(d)  s = Mul(t, three)  {MIX}",
    "grouped and guarded": """k1 = Unsqueeze(few_k, third)  k2 = Expand(k1, repeated)  k3 = Reshape(k2, heads)
        v1 = Unsqueeze(few_v, third)  v2 = Expand(v1, repeated)  v3 = Reshape(v2, heads)
        kt = Transpose<perm = [0, 1, 3, 2]>(k3)  ks = Mul(kt, root)  qs = Mul(q, root)  qk = MatMul(qs, ks)
        c = Less(row, column)  m = Where(c, zero, lowest)  s = Add(qk, m)
        p = Softmax(s)  bad = IsNaN(p)  safe = Where(bad, zero, p)  y = MatMul(safe, v3)""",
    "merged heads": f"{MERGED}  p = Softmax(qk)  y3 = MatMul(p, v3)  y = Reshape(y3, result)",
    "heads parted for the mask": f"""{MERGED}  s4 = Reshape(qk, scores)  m = Add(s4, padding)
        s = Reshape(m, merged_scores)  p = Softmax(s)  y3 = MatMul(p, v3)  y = Reshape(y3, result)""",
}
OTHERS = {
    "across queries": f"{PRODUCT}  p = Softmax<axis = 2>(qk)  y = MatMul(p, v)",
    "squared": f"{PRODUCT}  s = Mul(qk, qk)  {MIX}",
    "as a divisor": f"{PRODUCT}  s = Div(three, qk)  {MIX}",
    "another guard": f"{PRODUCT}  p = Softmax(qk)  bad = IsNaN(p)  w = Where(bad, three, p)  y = MatMul(w, v)",
}


def optimized(body, **options):
    model = model_of(f"({INPUTS}) => (float[2, 4, 5, 8] y) {{ {body} }}", **options, **CONSTANTS)
    graph, feeds = optimize(read_model(model, SizeRequest(), print)), random_feeds(model)
    feeds["row"][0] = 100  # where it is compared, this query sees no key
    np.testing.assert_allclose(graph.reference(feeds)["y"], in_onnx_runtime(model, feeds)["y"], atol=1e-4)
    return graph


def attention_in(graph):
    (node,) = (node for node in graph.nodes if isinstance(node.op, Attention | Softmax))
    return node if isinstance(node.op, Attention) else None


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_reads_its_keys_where_they_lie(spelling):
    node = attention_in(graph := optimized(SPELLINGS[spelling]))
    assert {node.inputs[1], node.inputs[2]} <= set(graph.inputs)


@pytest.mark.parametrize("spelling", ["chosen", "grouped and guarded"])
def test_a_mask_of_rows_and_columns_is_never_stored(spelling):
    assert (5, 7) not in [node.output.shape[-2:] for node in optimized(SPELLINGS[spelling]).nodes]


def test_scores_are_multiplied_by_the_reciprocal_of_a_divisor():
    assert [op.label for op, _ in attention_in(optimized(SPELLINGS["divided"])).op.steps] == ["Mul", "Add"]


@pytest.mark.parametrize("other", OTHERS)
def test_what_only_looks_like_attention_stays(other):
    assert attention_in(optimized(OTHERS[other])) is None


@pytest.mark.parametrize(
    "call", ["<is_causal = 1>(q, few_k, few_v)", "<softcap = 2.0>(q, k, v, padding5)", "<scale = 0.5>(q, k, v, seen)"]
)
def test_the_standard_operator_is_found_in_its_definition(call):
    body = f"seen = Less(row, column)  padding5 = Add(padding, row)  y = Attention{call}"
    assert attention_in(optimized(body, opset=23))
