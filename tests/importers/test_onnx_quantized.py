"""QDQ and QOperator models become integer operators, within a step of ONNX Runtime and compiled bit for bit."""

from functools import cache

import numpy as np
import pytest
from support.compiled import run_compiled
from support.conformance import side_by_side
from support.onnx_models import in_onnx_runtime, model_of, random_feeds, weights

from opkiln.codegen.importers.onnx import read_onnx
from opkiln.codegen.importers.request import SizeRequest

INPUTS = "uint8[1,4,6,7] a, uint8[1,4,6,7] b"
SCALES = {"sa": 0.02, "sb": 0.013, "sy": 0.031, "sw": 0.01, "s256": 1 / 256}
CONSTANTS = {
    **{name: np.float32(scale) for name, scale in SCALES.items()},
    **{name: np.uint8(level) for name, level in {"za": 120, "zb": 31, "zy": 99, "zw": 125, "z0": 0}.items()},
    # Small enough that the pairs which ONNX Runtime sums in 16 bits cannot saturate.
    "w": (weights(4, 4, 3, 3) * 20 + 125).astype(np.uint8),
    "m": (weights(7, 4) * 20 + 125).astype(np.uint8),
    "sw4": np.float32([0.01, 0.02, 0.005, 0.013]),
    "zw4": np.uint8([125, 120, 131, 128]),
    "bias": np.int32([900, -2000, 0, 77]),
    "real_bias": weights(4),
    "six": np.float32(6),
    "zero": np.float32(0),
    "half": np.float32(0.5),
    "twice": np.float32([1, 1, 2, 1.5]),
    "pads": [0, 0, 1, 2, 0, 0, 0, 1],
    "rows": [24, 7],
    "line": [1, 4, 42],
    "taps": [4, 4, 9],
}
DEQUANTIZED = """
    x = DequantizeLinear(a, sa, za)  z = DequantizeLinear(b, sb, zb)
    w0 = DequantizeLinear<axis=0>(w, sw4, zw4)  w1 = DequantizeLinear<axis=1>(w, sw4, zw4)
    m1 = DequantizeLinear<axis=1>(m, sw4, zw4)  sbias = Mul(sa, sw4)  b0 = DequantizeLinear<axis=0>(bias, sbias)"""

QDQ = {
    "Conv": "r = Conv<pads=[1,1,1,1]>(x, w0, b0)",
    "Conv-Relu6": "c = Conv(x, w0, real_bias)  r = Clip(c, zero, six)",
    "Conv-1D": "l = Reshape(x, line)  t = Reshape(w0, taps)  r = Conv(l, t)",
    "Conv-Relu-MaxPool": "c = Conv(x, w0)  d = Relu(c)  r = MaxPool<kernel_shape=[2,2]>(d)",
    "ConvTranspose": "r = ConvTranspose<strides=[2,2], pads=[1,0,0,1]>(x, w1, b0)",
    "Gemm": "f = Reshape(x, rows)  r = Gemm<alpha=0.5>(f, m1, real_bias)",
    "MatMul": "t = Transpose<perm=[0,1,3,2]>(z)  r = MatMul(x, t)",
    **{name: f"r = {name}(x, z)" for name in ("Add", "Sub", "Mul", "Max", "Min", "PRelu")},
    **{name: f"r = {name}(x)" for name in ("Sigmoid", "Tanh", "LeakyRelu", "GlobalAveragePool", "GlobalMaxPool")},
    "Softmax": "r = Softmax<axis=1>(x)",
    "Concat": "r = Concat<axis=1>(x, z)",
    "AveragePool": "r = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
    "Resize-nearest": "r = Resize(x, , twice)",
    "Resize-linear": 'r = Resize<mode="linear">(x, , twice)',
    "Pad": "r = Pad(x, pads)",
    "Pad-value": "r = Pad(x, pads, half)",
    "two-readers": "s = Sigmoid(x)  q = QuantizeLinear(s, s256, z0)  d = DequantizeLinear(q, s256, z0)  r = Mul(x, d)",
}
QOPERATOR = {
    "QLinearConv": "y = QLinearConv(a, sa, za, w, sw4, zw, sy, zy, bias)",
    "QLinearMatMul": "y = QLinearMatMul(a, sa, za, m, sw, zw, sy, zy)",
    "QGemm": "f = Reshape(a, rows)  y = com.microsoft.QGemm<alpha=0.5>(f, sa, za, m, sw4, zw4, bias, sy, zy)",
    "QLinearAdd": "y = com.microsoft.QLinearAdd(a, sa, za, b, sb, zb, sy, zy)",
    "QLinearMul": "y = com.microsoft.QLinearMul(a, sa, za, b, sb, zb, sy, zy)",
    "QLinearSigmoid": "y = com.microsoft.QLinearSigmoid(a, sa, za, s256, z0)",
    "QLinearLeakyRelu": "y = com.microsoft.QLinearLeakyRelu(a, sa, za, sy, zy)",
    "QLinearSoftmax": "y = com.microsoft.QLinearSoftmax<axis=2, opset=11>(a, sa, za, s256, z0)",
    "QLinearConcat": "y = com.microsoft.QLinearConcat<axis=-1>(sy, zy, a, sa, za, b, sb, zb)",
    "QLinearWhere": "c = Cast<to=9>(a)  y = com.microsoft.QLinearWhere(c, a, sa, za, b, sb, zb, sy, zy)",
    "QLinearGlobalAveragePool": "y = com.microsoft.QLinearGlobalAveragePool<channels_last=1>(a, sa, za, sy, zy)",
    "QLinearAveragePool": "y = com.microsoft.QLinearAveragePool<kernel_shape=[2,3]>(a, sa, za, sy, zy)",
    "QuantizeLinear": "d = com.microsoft.DequantizeLinear(a, sa, za)  y = com.microsoft.QuantizeLinear(d, sy, zy)",
    "moved-and-read-otherwise": """c = QLinearConv(a, sa, za, w, sw, zw, sy, zy)  p = MaxPool<kernel_shape=[2,2]>(c)
        y = com.microsoft.QLinearLeakyRelu(p, sb, zb, sy, zy)""",
    "plain-arithmetic": """c = com.microsoft.QLinearSigmoid(a, sa, za, s256, z0)  y = Clip(c, zb, zy)""",
}
PARTLY_FLOAT = {
    "float-result": "p = MatMul(x, m1)  y = Add(p, real_bias)",
    "dynamic": "q, s, o = DynamicQuantizeLinear(x)  p = MatMulInteger(q, m, o, zw)  y = DequantizeLinear(p, s)",
    "weights-only": "f = Cast<to=1>(a)  y = Conv(f, w0)",
}
BODIES = {**{name: f"{body} y = QuantizeLinear(r, sy, zy)" for name, body in QDQ.items()}, **QOPERATOR}


@cache
def imported(name):
    model = model_of(f"({INPUTS}) => (y) {{ {DEQUANTIZED} {(BODIES | PARTLY_FLOAT)[name]} }}", 19, **CONSTANTS)
    return model, read_onnx(model, SizeRequest(), pytest.fail), random_feeds(model)


@pytest.mark.parametrize("name", BODIES)
def test_it_runs_in_integers_within_a_step_of_onnx_runtime(name):
    model, graph, feeds = imported(name)
    assert not [node for node in graph.nodes if node.output.dtype == "float32"]
    found, wanted = graph.reference(feeds)["y"], in_onnx_runtime(model, feeds)["y"]
    assert len(np.unique(wanted)) > 1
    np.testing.assert_allclose(found, wanted, atol=1, strict=True)
    assert np.mean(found != wanted) < 0.1 or name == "QLinearSoftmax"  # whose table in ONNX Runtime is coarser


@pytest.mark.parametrize(
    ("name", "sums"), [("float-result", "int32"), ("dynamic", "int32"), ("weights-only", "float32")]
)
def test_products_of_quantized_values_are_exact_whatever_follows(name, sums):
    model, graph, feeds = imported(name)
    assert [node.output.dtype for node in graph.nodes if node.op.label in ("Conv", "MatMul")] == [sums]
    np.testing.assert_allclose(graph.reference(feeds)["y"], in_onnx_runtime(model, feeds)["y"], 1e-4, 1e-4)


def test_inputs_and_outputs_carry_their_scales():
    _, graph, _ = imported("Add")
    tensors = [*graph.inputs, graph.outputs["y"]]
    assert [(x.affine.scale, x.affine.zero_point) for x in tensors] == [
        (CONSTANTS[f"s{name}"], CONSTANTS[f"z{name}"]) for name in "aby"
    ]


def test_compiled_code_gives_the_references_bits():
    graph, feeds = side_by_side({name: imported(name)[1:] for name in [*BODIES, "dynamic"]})
    outputs = run_compiled(graph, feeds)
    assert [name for name, wanted in graph.reference(feeds).items() if not np.array_equal(outputs[name], wanted)] == []
