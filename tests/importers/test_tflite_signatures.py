"""Each signature of a TFLite file is a function, which answers as LiteRT's runner for that signature does."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support.tflite_files import TfliteFile

import opkiln
from opkiln.cli import main
from opkiln.codegen.exporters.tflite import to_bytes
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.errors import Error, InvalidArgument, UnsupportedModel

FEEDS = {"a": np.float32([[1, 2, 3]]), "b": np.float32([[8, -5, 0.5]])}
KEYS = {"encode */": "MUL", "serving_default": "SUB", "decode": "DIV"}


def signature(key, kind, open_shape=None, input_names=None):
    """Its names are in another order than its tensors."""
    file = TfliteFile()
    b, a = (file.input((1, 3), name=f"{key}_{name}:0", signature=open_shape) for name in "ba")
    outputs = {"y": file.add(kind, [a, b], name=f"{key}:1"), "minus": file.add("NEG", [a], name=f"{key}:0")}
    return file.model(key=key, input_names=input_names or {"a": a, "b": b}, output_names=outputs)


def saved(folder, *models):
    (folder / "net.tflite").write_bytes(to_bytes(*models))
    return folder / "net.tflite"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("signatures"), *(signature(*pair) for pair in KEYS.items()))


@pytest.fixture(scope="module")
def module(path):
    opkiln.build(path).save(path.parent / "out")
    return opkiln.load(path.parent / "out")


def litert(path, key):
    return Interpreter(str(path)).get_signature_runner(key)(**FEEDS)


def test_the_default_signature_is_the_main_function(module):
    assert [function.symbol for function in module.functions] == ["net_run", "net_encode_run", "net_decode_run"]


@pytest.mark.parametrize("key", [None, *KEYS])
def test_a_function_answers_to_its_signatures_names(module, path, key):
    outputs = module.run(FEEDS, function=key)
    for name, expected in litert(path, key or "serving_default").items():
        assert name in outputs and outputs.get(name) is outputs[name]
        np.testing.assert_allclose(outputs[name], expected, 1e-6)


def test_the_tensors_own_names_stay(module):
    y = np.zeros((1, 3), np.float32)
    outputs = module.run({"serving_default_a:0": FEEDS["a"], "b": FEEDS["b"]}, out={"y": y})
    assert list(outputs) == ["serving_default:1", "serving_default:0"]
    assert outputs["serving_default:1"] is y and y.tolist() == [[-7, 7, 2.5]]
    with pytest.raises(InvalidArgument, match="given under two of its names"):
        module.run({**FEEDS, "serving_default_a:0": FEEDS["a"]})
    with pytest.raises(InvalidArgument, match=r"no input 'c'.*'serving_default_b:0' or 'b'"):
        module.run({**FEEDS, "c": FEEDS["a"]})


def test_tensor_files_take_a_signatures_names(module, path, tmp_path, capsys):
    np.savez(tmp_path / "in.npz", **FEEDS)
    np.savez(tmp_path / "expected.npz", **litert(path, "decode"))
    chosen = ["--function", "decode", "--inputs", str(tmp_path / "in.npz")]
    assert main(["run", str(path.parent / "out"), *chosen, "--outputs", f"y={tmp_path / 'y.npy'}"]) == 0
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), FEEDS["a"] / FEEDS["b"], 1e-6)
    assert main(["verify", str(path), *chosen, "--expected", str(tmp_path / "expected.npz")]) == 0
    assert "against LiteRT" in capsys.readouterr().out


def test_the_only_signature_is_the_main_function_wherever_it_lies(tmp_path):
    module = opkiln.build(saved(tmp_path, signature("", "ADD"), signature("predict", "SUB")))
    assert [function.symbol for function in module.functions] == ["net_run"]
    assert module.run(FEEDS)["y"].tolist() == module.run(FEEDS, function="predict")["y"].tolist() == [[-7, 7, 2.5]]


def test_without_a_default_none_is_guessed(tmp_path, capsys):
    path = saved(tmp_path, signature("encode", "ADD"), signature("decode", "SUB"))
    with pytest.raises(InvalidArgument, match="several functions; name one of: encode, decode"):
        opkiln.build(path).run(FEEDS)
    assert main(["verify", str(path)]) == 2
    assert "--function: encode, decode" in capsys.readouterr().err


def test_a_tensors_own_name_wins_over_a_signatures(tmp_path):
    path = saved(tmp_path, signature("f", "SUB", input_names={"f_a:0": 0, "a": 1}))
    assert read_model(path, SizeRequest(), pytest.fail).calling.inputs == {"f_b:0": (), "f_a:0": ("a",)}


def test_shapes_are_pinned_by_either_name(tmp_path):
    path = saved(tmp_path, *(signature(key, "ADD", (-1, 3)) for key in ("serving_default", "other")))
    graphs = read_model(path, SizeRequest({"a": (2, 3), "b": (1, 3), "other_a:0": (5, 3)}), pytest.fail).functions
    assert [graph.inputs[1].shape for graph in graphs] == [(2, 3), (5, 3)]
    with pytest.raises(InvalidArgument, match="does not fit input 'other_a:0'"):
        read_model(path, SizeRequest({"other_a:0": (5, 4)}), print)


def test_only_the_default_signature_must_compile(tmp_path):
    notices = []
    path = saved(tmp_path, signature("train", "HASHTABLE_SIZE"), signature("serving_default", "ADD"))
    assert len(read_model(path, SizeRequest(), notices.append).functions) == 1
    assert "'train' gets no function" in notices[0] and "not supported" in notices[0]
    for key in ("serving_default", "infer"):
        other = signature("other", "ADD" if key == "serving_default" else "HASHTABLE_SIZE")
        with pytest.raises(UnsupportedModel, match=f"signature '{key}'"):
            read_model(saved(tmp_path, signature(key, "HASHTABLE_SIZE"), other), SizeRequest(), pytest.fail)


def test_signatures_with_one_name_are_refused(tmp_path):
    with pytest.raises(Error, match="two of its signatures have the same name"):
        read_model(saved(tmp_path, signature("f", "ADD"), signature("f", "SUB")), SizeRequest(), pytest.fail)
