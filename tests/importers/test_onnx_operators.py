"""What ONNX's conformance cases leave out, against ONNX Runtime: older opsets, and random geometry."""

import numpy as np
import pytest
from support.onnx_models import in_onnx_runtime, model_of, random_feeds, weights

from opkiln.codegen.importers.onnx import read_onnx
from opkiln.codegen.importers.request import SizeRequest

IMAGE = "float[2,4,5,7] x"
STATISTICS = {name: abs(weights(4, seed=seed)) for seed, name in enumerate("sbmv")}
TWICE = np.float32([1, 1, 2, 1.5])

CASES = {
    "Pad-2": (7, IMAGE, "y = Pad<pads=[0,0,1,2,0,0,3,-1], value=1.5>(x)", {}),
    "Slice-1": (9, IMAGE, "y = Slice<starts=[1,-3], ends=[99,-1], axes=[1,3]>(x)", {}),
    "Slice-backwards": (13, IMAGE, "y = Slice(x, s, e, a, a)", {"s": [-99], "e": [-100], "a": [-1]}),
    "Split-2": (9, IMAGE, "a, y = Split<axis=3, split=[2,5]>(x)", {}),
    "Squeeze-1": (9, IMAGE, "a = Unsqueeze<axes=[0,3]>(x)  y = Squeeze<axes=[3]>(a)", {}),
    "Softmax-1": (9, IMAGE, "y = Softmax(x)", {}),
    "LogSoftmax-11": (11, IMAGE, "y = LogSoftmax<axis=2>(x)", {}),
    "ReduceL2-1": (9, IMAGE, "y = ReduceL2<axes=[1], keepdims=0>(x)", {}),
    "Clip-6": (9, IMAGE, "y = Clip<min=-0.5>(x)", {}),
    "Dropout-7": (7, IMAGE, "y = Dropout<ratio=0.3>(x)", {}),
    "TopK-1": (9, IMAGE, "v, y = TopK<k=3, axis=2>(x)", {}),
    "BatchNormalization-7": (7, IMAGE, "y = BatchNormalization(x, s, b, m, v)", STATISTICS),
    "Upsample-7": (7, IMAGE, "y = Upsample<scales=[1.0,1.0,2.0,3.0]>(x)", {}),
    "Upsample-9": (9, IMAGE, 'y = Upsample<mode="linear">(x, s)', {"s": TWICE}),
    "Resize-10": (10, IMAGE, "y = Resize(x, s)", {"s": np.float32([1, 1, 0.6, 1.7])}),
    "Resize-11": (11, IMAGE, "y = Resize(x, e, e, n)", {"e": np.float32([]), "n": [2, 4, 15, 3]}),
    "Conv-1D": (13, "float[1,4,9] x", "y = Conv<group=2, strides=[2], pads=[2,1]>(x, w)", {"w": weights(6, 2, 3)}),
    "Einsum-three": (13, IMAGE, 'y = Einsum<equation="...ij,jk,...lk->...li">(x, w, x)', {"w": weights(7, 7)}),
    "Einsum-summed": (13, IMAGE, 'y = Einsum<equation="abcd,ed->ea">(x, w)', {"w": weights(3, 7)}),
    "MatMul-integers": (13, "int64[2,3] x, int64[3] z", "y = MatMul(x, z)", {}),
    "BiasGelu": (13, IMAGE, "y = com.microsoft.BiasGelu(x, b)", {"b": weights(7)}),
    "FastGelu": (13, IMAGE, "y = com.microsoft.FastGelu(x, b)", {"b": weights(7)}),
    "Gelu": (13, IMAGE, "y = com.microsoft.Gelu(x)", {}),
    "QuickGelu": (13, IMAGE, "y = com.microsoft.QuickGelu(x)", {}),
}


def assert_agrees(model):
    feeds = random_feeds(model)
    outputs = read_onnx(model, SizeRequest(), pytest.fail).reference(feeds)
    for name, wanted in in_onnx_runtime(model, feeds).items():
        np.testing.assert_allclose(outputs[name], wanted, 1e-4, 1e-5, strict=True, err_msg=str(model.graph.node))


@pytest.mark.parametrize("name", CASES)
def test_operator_agrees_with_onnx_runtime(name):
    opset, inputs, body, constants = CASES[name]
    assert_agrees(model_of(f"({inputs}) => (y) {{ {body} }}", opset, **constants))


def test_opset_6_broadcasts_from_an_axis():
    text = f"({IMAGE}) => (y) {{ a = Add<broadcast=1, axis=1>(x, b)  y = PRelu(a, s) }}"
    x, (b, s) = weights(2, 4, 5, 7), (STATISTICS[name].reshape(4, 1, 1) for name in "bs")
    outputs = read_onnx(model_of(text, 6, **STATISTICS), SizeRequest(), pytest.fail).reference({"x": x})
    np.testing.assert_allclose(outputs["y"], np.where(x + b < 0, (x + b) * s, x + b), 1e-6)


@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers_stop_at_each_sequences_length(operator, gates):
    text = f"""(float[4,6,3] x, int32[6] lengths) => (y, h) {{
        y, h = {operator}<hidden_size=5, direction="bidirectional", clip=1.5>(x, w, r, b, lengths) }}"""
    assert_agrees(model_of(text, w=weights(2, gates * 5, 3), r=weights(2, gates * 5, 5), b=weights(2, gates * 10)))


def _geometry(rng, size):
    pads = f"pads={rng.integers(0, size * 2).tolist()}"
    padding = rng.choice([pads, pads, 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', 'auto_pad="VALID"'])
    dilations = [1, 1] if "SAME" in padding else rng.integers(1, 3, 2).tolist()
    strides = rng.integers(1, np.add(size, 1) if "SAME" in padding else 4, 2).tolist()
    return f"kernel_shape={size}, strides={strides}, dilations={dilations}, {padding}"


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_random_windows_agree_with_onnx_runtime(operator):
    rng = np.random.default_rng(0)
    for _ in range(40):
        size, groups = rng.integers(1, 4, 2).tolist(), int(rng.choice([1, 2, 4]))
        w = weights(4, 3, *size) if operator == "ConvTranspose" else weights(8, 4 // groups, *size)
        own = f"group={groups}>(x, w)" if "Conv" in operator else f"ceil_mode={rng.integers(2)}>(x)"
        counting = f"count_include_pad={rng.integers(2)}, " if operator == "AveragePool" else ""
        text = f"(float[2,4,7,8] x) => (y) {{ y = {operator}<{_geometry(rng, size)}, {counting}{own} }}"
        assert_agrees(model_of(text, 19, w=w))


@pytest.mark.parametrize("transform", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("mode", ['mode="linear"', 'nearest_mode="floor"', 'nearest_mode="round_prefer_floor"'])
def test_random_resizes_agree_with_onnx_runtime(transform, mode):
    rng = np.random.default_rng(0)
    for height, width, *size in rng.integers(1, 30, (15, 4)).tolist():
        body = f'y = Resize<{mode}, coordinate_transformation_mode="{transform}">(x, , , size)'
        assert_agrees(model_of(f"(float[1,2,{height},{width}] x) => (y) {{ {body} }}", 19, size=[1, 2, *size]))


@pytest.mark.parametrize("height", [1, 2])
def test_an_if_on_a_shape_becomes_the_branch_that_is_taken(height):
    """Only the branches read `late`."""
    text = f"""(float[3,{height},4] x) => (y) {{
        shape = Shape(x)  extent = Gather(shape, one)  is_unit = Equal(extent, one)  late = Relu(x)
        chosen = If(is_unit) <
            then_branch = t () => (float[] p) <int64[1] flat = {{-1}}> {{ p = Reshape(late, flat) }},
            else_branch = e () => (float[] q) {{ q = Identity(late) }}>
        y = Neg(chosen) }}"""
    assert_agrees(model_of(text, one=[1]))
