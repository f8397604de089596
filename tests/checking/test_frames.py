"""`--input`, which makes a model take camera frames."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support.onnx_models import in_onnx_runtime, model_of, weights
from support.tflite_cases import Maker

from opkiln import Error, build
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.frames import Frame
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.quantized import Lookup
from opkiln.codegen.passes import optimize
from opkiln.codegen.settings import ignore
from opkiln.targets.table import resolve_target

MEAN, STD = np.float32([123, 116, 103]), np.float32([58, 50, 70])
BY_CHANNEL = "mean=123,116,103:std=58,50,70"


def stem(shape="1, 3, 10, 12"):
    return model_of(f"(float[{shape}] x) => (y) {{ y = Conv<pads=[1,1,1,1]>(x, w) }}", w=weights(8, 3, 3, 3))


def read(source, text=None):
    return read_model(source, SizeRequest(frames={"x": Frame.parsed(text)} if text else {}), ignore)


@pytest.fixture
def saved(tmp_path):
    def write(kind):
        if kind == "onnx":
            onnx.save(stem(), path := tmp_path / "stem.onnx")
        elif kind == "qdq":
            text = """(float[1, 3, 10, 12] x) => (y) {
                q = QuantizeLinear(x, s, z) real = DequantizeLinear(q, s, z) w = DequantizeLinear(levels, s)
                sums = Conv<pads=[1,1,1,1]>(real, w) y = QuantizeLinear(sums, t, z) }"""
            levels, scales = (weights(8, 3, 3, 3) * 60).astype(np.int8), {"s": np.float32(0.02), "t": np.float32(0.1)}
            onnx.save(model_of(text, levels=levels, z=np.uint8(114), **scales), path := tmp_path / "stem.onnx")
        else:
            f = Maker(kind)
            x = f.x(1, 10, 12, 3)
            f.tensors[x] = replace(f.tensors[x], name="x")
            f.add("CONV_2D", [x, f.weights(8, 3, 3, 3), f.bias(8)], "Conv2DOptions", StrideH=1, StrideW=1)
            path = f.save(tmp_path / "stem.tflite")
        return path

    return write


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize("order", ["", ":bgr"])
def test_the_model_gets_normalized_channels_in_its_own_order(layout, order):
    pixels = np.random.default_rng(0).integers(0, 256, (1, 10, 12, 3), np.uint8)
    expected = in_onnx_runtime(stem(), {"x": np.ascontiguousarray(((pixels - MEAN) / STD).transpose(0, 3, 1, 2))})
    frame = pixels[..., ::-1] if order else pixels
    frame = frame if layout == "nhwc" else frame.transpose(0, 3, 1, 2)
    actual = optimize(read(stem(), f"uint8:{layout}{order}:{BY_CHANNEL}")).reference({"x": frame})
    np.testing.assert_allclose(actual["y"], expected["y"], atol=1e-5)


def test_open_sizes_take_frames():
    dims = {"h": (3, 20), "w": (3, 20)}
    module = build(stem("1, 3, h, w"), dims=dims, frames={"x": f"uint8:nhwc:bgr:{BY_CHANNEL}"})
    pixels = np.random.default_rng(0).integers(0, 256, (1, 5, 9, 3), np.uint8)
    x = np.ascontiguousarray(((pixels[..., ::-1] - MEAN) / STD).transpose(0, 3, 1, 2))
    np.testing.assert_allclose(module(pixels), in_onnx_runtime(stem("1, 3, h, w"), {"x": x})["y"], atol=1e-5)


@pytest.mark.parametrize("kind", ["onnx", "qdq", "float32", "int8", "uint8"])
@pytest.mark.parametrize("text", [f"uint8:nhwc:bgr:{BY_CHANNEL}", "uint8:nhwc:mean=127.5:std=64", "uint8:nchw:std=99"])
def test_the_conversion_adds_no_kernel(saved, kind, text):
    def kernels(graph):
        return len(list(lower(optimize(graph), resolve_target("x86-avx2").variants[0]).calls))

    assert kernels(read(saved(kind), text)) <= kernels(read(saved(kind)))


@pytest.mark.parametrize("kind", ["onnx", "qdq", "int8"])
def test_verify_gives_the_peer_converted_frames(opkiln, saved, kind):
    outcome = opkiln("verify", saved(kind), "--input", f"x:uint8:nhwc:bgr:{BY_CHANNEL}")
    assert outcome.status == 0 and re.search(r"(?m)^ok .* against (LiteRT|ONNX Runtime)", outcome.out), outcome


def test_bench_does_too(opkiln, saved):
    outcome = opkiln("bench", saved("onnx"), "--input", "x:uint8:nhwc:std=255", "--repeat", 1)
    assert outcome.status == 0 and "ONNX Runtime" in outcome.out.partition("not timed")[0], outcome


def test_bytes_that_only_change_their_sign_need_no_table(saved):
    path = saved("int8")
    quant = read(path).inputs[0].quant
    text = f"uint8:mean={quant.zero_point + 128}:std={1 / quant.scale}"
    frame = np.random.default_rng(0).integers(0, 256, (1, 10, 12, 3), np.uint8)
    assert not any(isinstance(node.op, Lookup) for node in optimize(read(path, text)).nodes)
    (expected,) = read(path).reference({"x": (frame ^ 128).view(np.int8)}).values()
    np.testing.assert_array_equal(build(path, frames={"x": text})(frame), expected)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ({"image": "uint8"}, "'image', which is no input of the model; its inputs are 'x'"),
        ({"x": "float32"}, "starts with uint8"),
        ({"x": "uint8:hwc"}, "'hwc' in .* is not nhwc"),
        ({"x": "uint8:nhwc:nchw"}, "layout twice"),
        ({"x": "uint8:mean=1,2"}, "2 values of mean; give 1 or 3"),
        ({"x": "uint8:mean=a"}, "must be numbers"),
        ({"x": "uint8:mean=nan"}, "must be finite"),
        ({"x": "uint8:std=0"}, "must not be 0"),
    ],
)
def test_bad_descriptions_are_refused(frames, message):
    with pytest.raises(Error, match=message):
        build(stem(), frames=frames)


def test_an_input_that_is_no_image_is_refused():
    with pytest.raises(Error, match="needs a batch of images"):
        read(model_of("(float[1, 9] x) => (y) { y = Relu(x) }"), "uint8")


def test_a_tensor_file_is_sent_to_the_other_flag(opkiln, saved, capsys):
    with pytest.raises(SystemExit):
        opkiln("verify", saved("onnx"), "--input", "in.npz")
    assert "tensor files go to --inputs" in capsys.readouterr().err
