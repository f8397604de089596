from itertools import pairwise

import onnx
import pytest
from support.onnx_models import model_of
from support.tflite_cases import Maker

import opkiln as package


def test_a_model_is_described(opkiln, network):
    path = network("int8")
    outcome = opkiln("inspect", path)
    assert outcome.status == 0
    assert "'x0': int8[1, 6, 6, 4], scale 0.0399999991, zero point -7" in outcome.line("input")
    assert "'pool': int8[1, 8]" in outcome.line("output")
    assert "2 Conv" in outcome.line("operators")
    assert outcome.line("multiply-adds").endswith(f" {36 * 8 * (4 + 9):,}")
    assert f" {8 * (4 + 9) + 2 * 8 * 4} bytes" in outcome.line("weights")
    assert f" {package.build(path).functions[0].workspace_bytes:,} bytes" in outcome.line("workspace")
    assert outcome.line("in float").endswith("nothing")


def test_a_float_model_has_no_list_of_float_parts(opkiln, network):
    assert "in float" not in opkiln("inspect", network("float32")).out


def test_each_float_layer_of_a_quantized_model_has_its_reason(opkiln, tmp_path):
    f, real = Maker("int8"), {"dtype": "float32"}
    x = f.add("MUL", [f.input((2, 8)), f.input((2, 8))], name="early")
    x = f.add("QUANTIZE", [x], dtype="int8", quant=(0.1, 0))
    x = f.add("DEQUANTIZE", [f.add("LOG_SOFTMAX", [x], name="formless")], **real)
    x = f.add("SOFTMAX", [f.add("SOFTMAX", [x], "SoftmaxOptions", Beta=1, name="kept")], "SoftmaxOptions", name="fed")
    x = f.add("DEQUANTIZE", [f.add("QUANTIZE", [x], dtype="int8", quant=(0.01, 0))], **real)
    x = f.add("FULLY_CONNECTED", [x, f.weights(3, 8)], name="hybrid")
    f.add("SOFTMAX", [x], "SoftmaxOptions", Beta=1, name="late")
    lines = opkiln("inspect", f.save(tmp_path / "m.tflite")).out.splitlines()
    reasons = {line.strip(" '"): before for before, line in pairwise(lines) if "in float" in before}
    expected = {
        "hybrid": "only the weights are quantized",
        "early": "nothing before this point",
        "formless": "LogSoftmax has no integer form",
        "kept": "keeps the result in float",
        "fed": "the float result of another layer",
        "late": "nothing after this point",
    }
    assert list(reasons) == list(expected)
    assert all(expected[layer] in reasons[layer] for layer in expected), reasons


@pytest.mark.parametrize("command", ["inspect", "verify", "bench"])
def test_all_blockers_are_listed(opkiln, tmp_path, command):
    f = Maker("float32")
    f.add("HASHTABLE_SIZE", [f.add("SEGMENT_SUM", [f.x(4)], name="distinct")], name="entries")
    outcome = opkiln(command, f.save(tmp_path / "m.tflite"))
    assert outcome.status == 2
    assert "SEGMENT_SUM 'distinct': " in outcome.err and "HASHTABLE_SIZE 'entries': " in outcome.err


def test_an_operator_list_is_described(opkiln, operator_list):
    outcome = opkiln("inspect", operator_list('[ops.relu]\nop = "clamp"\nshape = ["batch", 9]\ninput_stride = 12'))
    assert outcome.out.startswith("relu (clamp)")
    assert "float32[batch, 9], strides [12, 1]" in outcome.line("input")
    assert outcome.line("run-time sizes").endswith("batch")


def test_the_summary_of_a_wide_model_fits_a_screen_and_nothing_is_lost(opkiln, tmp_path):
    outputs, nodes = ", ".join(f"float[2] y{i}" for i in range(30)), " ".join(f"y{i} = Neg(x)" for i in range(30))
    onnx.save(model_of(f"(float[2] x) => ({outputs}) {{ {nodes} }}"), tmp_path / "m.onnx")
    summary, details = opkiln("inspect", tmp_path / "m.onnx").out.split("\n\n")
    assert summary.count("\n") < 20 and "and 26 more" in summary and summary.endswith("none")
    assert all(f"'y{i}'" in summary + details for i in range(30))


def test_common_spellings_mean_the_same(opkiln, operator_list):
    def described(op, dtype, target):
        source = operator_list(f'[ops.f]\nop = "{op}"\ndtype = "{dtype}"\nshape = [1, 2, 2, 8]')
        outcome = opkiln("inspect", source, "--target", target)
        assert outcome.status == 0, outcome.err
        return outcome.out

    assert (
        described("Clamp", "UINT8", "aarch64") == described("clamp", "u8", "arm64") != described("clamp", "i8", "arm64")
    )
    assert described("HardSwish", "f32", "x86_64") == described("hardswish", "float32", "x86-64")
