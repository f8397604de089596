"""`opkiln quantize`, judged by ONNX Runtime on inputs that it has not seen."""

import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from support.onnx_models import in_onnx_runtime, model_of, random_feeds, weights

import opkiln
from opkiln.cli import main
from opkiln.quantizing.samples import Input, Samples


def block(opset=17):
    """Batch normalization, a gate, a residual sum and a head."""
    return model_of(
        """(float[1,3,8,8] x) => (float[1,5] y) {
            a = Conv<pads=[1,1,1,1]>(x, w1)
            n = BatchNormalization(a, gain, b1, b1, gain)
            g = HardSigmoid<alpha=0.16666667>(n)
            h = Mul(n, g)
            d = Conv<group=32, pads=[1,1,1,1]>(h, w2, b1)
            r = Relu(d)
            s = Add(r, h)
            m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(s)
            p = GlobalAveragePool(m)
            f = Flatten(p)
            y = Gemm<transB=1>(f, w3, b3)
        }""",
        opset,
        **{"w1": weights(32, 3, 3, 3), "w2": weights(32, 1, 3, 3), "w3": weights(5, 32)},
        **{"gain": 1.5 + weights(32, seed=1), "b1": weights(32), "b3": weights(5)},
    )


def data(model, count=8):
    return [random_feeds(model, seed) for seed in range(10, 10 + count)]


def distance(model, quantized, feeds=None):
    feeds = feeds or random_feeds(model)
    exact, rounded = in_onnx_runtime(model, feeds), in_onnx_runtime(quantized, feeds)
    return max(np.linalg.norm(rounded[name] - y) / np.linalg.norm(y) for name, y in exact.items())


def test_the_command_writes_standard_qdq_that_runs_in_integers(tmp_path, capsys):
    model, source, output = block(opset=11), tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(block(opset=11), source, save_as_external_data=True, size_threshold=0)
    np.savez(tmp_path / "stack.npz", x=np.stack([feeds["x"] for feeds in data(model)]))
    command = ["quantize", str(source), "--calibration", str(tmp_path), "-o", str(output)]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert re.search(r"(?m)^ +\d\.\d\d%  quantized  HardSwish +h$", printed)
    assert "on 8 calibration samples" in printed and "x the speed" in printed
    onnx.checker.check_model(quantized := onnx.load(output), full_check=True)
    assert {node.domain for node in quantized.graph.node} == {""}
    assert sorted({np.prod(t.dims, dtype=int) for t in quantized.graph.initializer if "scale" in t.name}) == [1, 5, 32]
    assert 0 < distance(model, quantized) < 0.03
    assert main(["inspect", str(output)]) == 0
    in_float = capsys.readouterr().out.partition("blockers")[2]
    assert re.findall("'(.*)'", in_float) == ["y"]  # the last sums, as they become the float output
    assert main([*command, "--no-timing"]) == 0  # over its own file


@pytest.mark.parametrize(
    "text",
    [
        "(float[4,40] x) => (float[4,40] y) { a = MatMul(x, square) b = MatMul(a, square) y = Softmax(b) }",
        "(float[4,40] x) => (float[4,40] a, float[4,40] y) { a = MatMul(x, square) y = MatMul(a, square) }",
        "(float[4,40] x) => (float[4,40] y) { y = Gemm<alpha=0.5, beta=2.0>(x, square, row) }",
        "(float[4,40] x) => (float[4,40] y) { y = Gemm<transB=1>(x, tiny, row) }",
        """(float[2,4,40] x) => (float[2,4,4] y) {
            q = MatMul(x, square) b = Add(q, row) k = Transpose<perm=[0,2,1]>(b) y = MatMul(q, k) }""",
        """(float[4,40] x) => (float[4,40] y) {
            a = MatMul(x, square) l, r = Split<axis=1>(a) t = Sin(l)
            c = Concat<axis=1>(t, r) y = MatMul(c, square) }""",
        "(float[1,4,3,3] x) => (float[1,6,6,6] y) { y = ConvTranspose<strides=[2,2], group=2>(x, up, six) }",
    ],
    ids=["shared", "inner output", "scaled", "tiny weights", "attention", "float between", "transposed"],
)
def test_forms_of_products_stay_near(text):
    constants = {"square": weights(40, 40) / 4, "row": weights(40), "up": weights(4, 3, 2, 2), "six": weights(6)}
    model = model_of(text, tiny=weights(40, 40) * np.float32(1e-9), **constants)
    result = opkiln.quantize(model, data(model), timing=False)
    onnx.checker.check_model(result.model, full_check=True)
    assert any(layer.is_quantized for layer in result.layers)
    assert distance(model, result.model) < 0.05


@pytest.mark.parametrize(("kind", "least", "most", "share"), [("int8", 0.001, 0.02, 0.33), ("int4", 0.03, 0.2, 0.21)])
def test_weights_alone_need_no_data_and_compile(kind, least, most, share):
    model = model_of(
        "(int64[3] i) => (float[3,100] y) { e = Gather(table, i) y = MatMul(e, w) }",
        table=weights(50, 72),
        w=weights(72, 100),
    )
    result, feeds = opkiln.quantize(model, weight_only=kind, timing=False), {"i": np.array([0, 49, 7])}
    onnx.checker.check_model(result.model, full_check=True)
    assert result.model.ByteSize() < share * model.ByteSize()
    assert least < distance(model, result.model, feeds) < most
    assert all(least < layer.error < most for layer in result.layers)
    expected = in_onnx_runtime(result.model, feeds)["y"]
    np.testing.assert_allclose(opkiln.build(result.model).run(feeds)["y"], expected, atol=1e-4)


def test_a_4_bit_zero_point_does_not_make_quantizing_8_bit():
    model = model_of("(float[2] x) => (float[2] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }", 21)
    model.graph.initializer.append(numpy_helper.from_array(np.float32(1), "s"))
    model.graph.initializer.append(helper.make_tensor("z", TensorProto.INT4, [], [0]))
    try:
        assert opkiln.build(model)(np.float32([100, -100])).tolist() == [7, -8]
    except opkiln.Error as refusal:
        assert "int4" in str(refusal)


def test_max_error_keeps_only_the_worst_layer_in_float():
    """One huge channel, which the next layer ignores, takes all the steps of the others."""
    spiked, deaf = weights(16, 16), weights(16, 16, seed=1)
    spiked[:, 0], deaf[0] = 300 * spiked[:, 0], 0
    text = "(float[8,16] x) => (float[8,16] y) { a = MatMul(x, spiked) b = MatMul(a, deaf) y = MatMul(b, plain) }"
    model = model_of(text, spiked=spiked, deaf=deaf, plain=weights(16, 16, seed=2))
    assert opkiln.quantize(model, data(model), timing=False).error > 0.3
    result = opkiln.quantize(model, data(model), max_error=0.05, timing=False)
    assert [layer.name for layer in result.layers if not layer.is_quantized] == ["b"] == [result.layers[0].name]
    assert result.error <= 0.05 and distance(model, result.model) < 0.05
    with pytest.warns(UserWarning, match="every layer had to stay in float"):
        assert opkiln.quantize(model, data(model), max_error=1e-6, timing=False).error == 0


@pytest.mark.parametrize(("shape", "axis"), [(["n", 3, 4, 4], 1), ([1, 4, 4, 3], 3)])
def test_pictures_are_cropped_and_normalized(tmp_path, shape, axis):
    pixels = np.zeros((8, 40, 3), np.uint8)
    pixels[:, 12:28] = (10, 20, 30)
    Image.fromarray(pixels).save(tmp_path / "wide.PNG")
    (tmp_path / "labels.txt").write_text("no picture")
    (feeds,) = Samples(tmp_path, [Input("x", np.dtype("float32"), shape)], mean=[0, 10, 40], std=2)
    assert feeds["x"].dtype == np.float32
    assert np.moveaxis(feeds["x"], axis, -1).reshape(16, 3).tolist() == [[5, 5, -5]] * 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("float.onnx -o out.onnx", "pass --calibration, or --weight-only"),
        ("float.onnx --weight-only int8 -o float.onnx", "named twice"),
        ("float.onnx --weight-only int8 -o other.onnx", "is not as opkiln wrote it"),
        ("float.onnx --weight-only int8 --max-error 0.1 -o out.onnx", "pass --calibration too"),
        ("float.onnx --calibration empty -o out.onnx", "holds no calibration data"),
        ("float.onnx --calibration broken.png -o out.onnx", "cannot read the picture"),
        ("float.onnx --calibration shape.npz -o out.onnx", "in the shape [1, 8, 8, 3]"),
        ("float.onnx --calibration name.npz -o out.onnx", "lacks the input 'x'"),
        ("float.onnx --calibration nan.npz -o out.onnx", "infinite or NaN"),
        ("other.onnx --weight-only int8 -o out.onnx", "nothing to quantize"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    onnx.save(block(), "float.onnx")
    onnx.save(model_of("(float[2] x) => (float[2] y) { y = Relu(x) }"), "other.onnx")
    np.savez("shape.npz", x=weights(1, 8, 8, 3))
    np.savez("name.npz", image=weights(1, 3, 8, 8))
    np.savez("nan.npz", x=weights(1, 3, 8, 8) * np.nan)
    (tmp_path / "broken.png").write_text("no picture")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (tmp_path / "empty").mkdir()
    assert main(["quantize", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before
