"""`--outputs` and `--inputs-at`, and the errors that advise them."""

import re
import shlex

import numpy as np
import onnx
import pytest
from support.onnx_models import model_of, weights
from support.tflite_files import TfliteFile

from opkiln import Error, build
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.cuts import Cut
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.importers.tflite.records import FileOperator
from opkiln.codegen.settings import ignore
from opkiln.errors import UnsupportedModel

AROUND_CUSTOM = """(float[n, 6] x, float[1, 6] other) => (float[n, 6] y, float[n, 6] early) <float[n, 6] mixed> {
    a = Relu(x)
    b = Mul(a, w)
    early = Neg(a)
    k = Neg(w)
    mixed = local.Mine(a, x, k)
    c = Add(mixed, b)
    y = Add(c, other) }"""


def read(source, inputs=(), outputs=(), **request):
    return read_model(source, SizeRequest(cut=Cut(tuple(inputs), tuple(outputs)), **request), ignore)


def advised(source):
    with pytest.raises(UnsupportedModel) as refusal:
        read(source)
    return [shlex.split(line.partition(" pass ")[2]) for line in str(refusal.value).splitlines() if " pass --" in line]


@pytest.fixture(params=["onnx", "tflite"])
def around_custom(request, tmp_path):
    path = tmp_path / f"model.{request.param}"
    if request.param == "onnx":
        onnx.save(model_of(AROUND_CUSTOM, w=weights(6)), path)
        return path
    f = TfliteFile()
    x, other, w = f.input((1, 6), name="x"), f.input((1, 6), name="other"), f.constant(weights(6), "float32")
    a = f.add("RELU", [x], name="a", shape=(1, 6))
    b, early = f.add("MUL", [a, w], name="b"), f.add("NEG", [a], name="early")
    mixed = f.add("Mine", [a, x, f.add("NEG", [w])], name="mixed", shape=(1, 6), custom=b"")
    return f.save(path, [f.add("ADD", [f.add("ADD", [mixed, b]), other], name="y"), early])


def test_each_advised_cut_is_right_beside_the_peer(opkiln, around_custom):
    before, after = advised(around_custom)
    assert before == ["--outputs", "a,b,early"] and after == ["--inputs-at", "a,mixed"]
    for flags in (before, after):
        outcome = opkiln("verify", around_custom, *flags)
        assert outcome.status == 0, outcome
        assert re.search(r"(?m)^ok .* against (LiteRT|ONNX Runtime)", outcome.out), outcome


def test_bench_gives_the_peer_the_cut(opkiln, around_custom):
    outcome = opkiln("bench", around_custom, "--outputs", "b", "--repeat", 1)
    timed = outcome.out.partition("not timed")[0]
    assert outcome.status == 0 and ("LiteRT" in timed or "ONNX Runtime" in timed), outcome


def test_only_the_inputs_that_the_part_reads_stay(around_custom):
    assert [x.name for x in read(around_custom, outputs=["b"], shapes={"other": (1, 6)}).inputs] == ["x"]
    assert [x.name for x in read(around_custom, ["mixed"]).inputs] == ["mixed", "x", "other"]


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ([], ["erly"], "--outputs names 'erly', which the model neither takes nor computes; .* 'early'"),
        (["w"], [], "--inputs-at names 'w'"),
        (["mixed"], ["b"], "'mixed', which no output then depends on"),
    ],
)
def test_wrong_names_are_refused(around_custom, inputs, outputs, message):
    with pytest.raises(Error, match=message):
        read(around_custom, inputs, outputs)


def test_no_cut_is_advised_at_an_input_or_output_of_the_model():
    assert advised(model_of("(float[2] x) => (float[2] y) { y = local.Mine(x) }")) == []
    first = model_of("(float[2] x) => (float[2] y) { a = local.Mine(x) y = Relu(a) }")
    assert advised(first) == [["--inputs-at", "a"]]
    with pytest.raises(Error, match="input 'a' has no shape; pass --shape"):
        read(first, ["a"])
    assert read(first, ["a"], shapes={"a": (5,)}).outputs["y"].shape == (5,)


def test_advice_survives_the_shell_and_commas(opkiln, tmp_path):
    model = model_of("(float[2] x) => (float[2] y) { a = Relu(x) y = local.Mine(a) }")
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "-a, $(b);'c"
    onnx.save(model, path := tmp_path / "odd.onnx")
    outcome = opkiln("inspect", path, *advised(path)[0])
    assert outcome.status == 0 and "-a, $(b);'c" in outcome.out


def test_a_layer_stays_for_its_other_output():
    model = model_of("(float[4] x) => (float[2] y) { a, b = Split(x) y = Sub(a, b) }")
    module = build(model, inputs_at=["a"], outputs=["y", "b"])
    results = module.run({"a": np.float32([10, 20]), "x": np.float32([1, 2, 3, 4])})
    assert results["y"].tolist() == [7, 16] and results["b"].tolist() == [3, 4]


def test_inner_shapes_follow_the_flags():
    model = model_of("(float[n, m] x) => (float[n, m] y) { a = Relu(x) y = Neg(a) }")
    assert read(model, ["a"], shapes={"x": (2, 3)}).inputs[0].shape == (2, 3)
    assert read(model, ["a"], dims={"n": (1, 4), "m": (1, 9)}).calling.dims == ("n", "m")


def test_quantized_halves_keep_their_scales_and_make_the_whole(tmp_path):
    text = """(float[1, 8] x) => (float[1, 8] y) {
        q = QuantizeLinear(x, s, z)
        sum = com.microsoft.QLinearAdd(q, s, z, q, s, z, t, z)
        y = DequantizeLinear(sum, t, z) }"""
    model = model_of(text, s=np.float32(0.01), t=np.float32(0.03), z=np.uint8(120))
    f = TfliteFile()
    x = f.input((1, 8), "int8", (0.1, 3))
    f.add("HARD_SWISH", [f.add("ADD", [x, x], quant=(0.15, -9), shape=(1, 8), name="sum")])
    for source, name in ((model, "sum"), (f.save(tmp_path / "int8.tflite"), "sum")):
        whole, head, tail = read(source), read(source, outputs=[name]), read(source, [name])
        assert head.outputs[name].quant and head.outputs[name].quant == tail.inputs[0].quant
        feeds = {x.name: (weights(*x.shape) * (100 if x.quant else 1)).astype(x.dtype) for x in whole.inputs}
        np.testing.assert_equal(tail.reference(head.reference(feeds)), whole.reference(feeds))


def test_a_variable_keeps_what_assigns_it(tmp_path):
    f = TfliteFile()
    x = f.input((2,))
    handle = f.tensor("handle", (), "resource")
    f.operators.append(FileOperator("VAR_HANDLE", (), (handle,), "VarHandleOptions", {"SharedName": b"total"}))
    old = f.add("READ_VARIABLE", [handle], dtype="float32", shape=(2,))
    total = f.add("ADD", [old, x], name="total", shape=(2,))
    f.operators.append(FileOperator("ASSIGN_VARIABLE", (handle, f.add("NEG", [total], shape=(2,))), ()))
    f.add("Mine", [total, f.add("ABS", [x], name="plain")], custom=b"")
    path = f.save(tmp_path / "state.tflite")
    module = build(path, outputs=["total"])
    assert [module(np.float32([1, 2])).tolist() for _ in range(2)] == [[1, 2], [0, 0]]
    assert not read(path, outputs=["plain"]).calling.states
