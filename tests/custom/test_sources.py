"""Users' own operators in each kind of source, and the plugins that bring them."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from flatbuffers import flexbuffers
from support.lowered import lowered
from support.onnx_models import model_of, weights
from support.tflite_files import TfliteFile
from tvm import te

import opkiln
from opkiln.cli import main
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.plugins import load_plugins
from opkiln.codegen.importers.request import SizeRequest

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_operator"
PLUGIN = """\
import opkiln
from tvm import te

@opkiln.operator(onnx="local::Ramp", tflite="Ramp")
def ramp(x, gain, *, slope, shift=0.0):
    k = te.reduce_axis((0, x.shape[1]), "k")
    y = te.compute(x.shape, lambda i, j: x[i, j] * gain[j] * slope + shift, "y")
    return y, te.compute(x.shape[:1], lambda i: te.sum(y[i, k], k), "sums")

@ramp.reference
def in_numpy(x, gain, *, slope, shift):
    y = x * gain * slope + shift
    return y, y.sum(1)
"""
LIST = """\
format = 1
[ops.rows]
op = "ramp"
shape = ["batch", "width"]
gain_shape = ["length"]
slope = 0.5
"""
X, GAIN = weights(3, 20), weights(20)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ramp.py").write_text(PLUGIN)
    Path("ops.toml").write_text(LIST)
    text = "(float[n,20] x) => (float[n,20] y, float[n] sums) { y, sums = local.Ramp <slope = 0.5> (x, gain) }"
    onnx.save(model_of(text, gain=GAIN), "net.onnx")
    file = TfliteFile()
    x, options = file.input((3, 20), "int8", (0.5, 1)), bytes(flexbuffers.Dumps({"T": 0, "slope": 0.5, "shift": 2}))
    inputs = [x, file.constant(GAIN, "float32")]
    file.add("Ramp", inputs, dtype="int8", quant=(0.25, -3), name="y", outputs=2, custom=options)
    file.save(tmp_path / "net.tflite")
    return tmp_path


@pytest.mark.parametrize("source", ["net.onnx", "net.tflite", "ops.toml"])
def test_only_the_flag_loads_a_plugin(folder, source, capsys):
    assert main(["inspect", source]) == 2 and "--plugin" in capsys.readouterr().err
    assert main(["inspect", source, "--plugin", "ramp.py"]) == 0


def test_onnx_with_an_open_batch_is_judged_by_the_users_reference(folder):
    command = ["verify", "net.onnx", "--dim", "n=1..9", "--plugin", "ramp.py"]
    assert main(command) == 0
    Path("ramp.py").write_text(PLUGIN.replace("y.sum(1)", "y.max(1)"))
    assert main(command) == 1


def test_tflite_attributes_and_scales(folder):
    load_plugins([Path("ramp.py")])
    x = np.arange(-30, 30, dtype=np.int8).reshape(3, 20)
    y = opkiln.build("net.tflite").run({"x0": x})["y"]
    np.testing.assert_array_equal(y, np.rint(((x - 1) * 0.5 * GAIN * 0.5 + 2) / 0.25) - 3)


def test_a_list_checks_its_sizes_in_each_call_and_depends_on_the_plugins_files(folder):
    Path("outer.py").write_text("import ramp\n")
    try:
        assert main(["build", "ops.toml", "--plugin", "outer.py", "-o", "out", "--depfile", "out.d"]) == 0
    finally:
        sys.modules.pop("ramp", None)
    assert Path("out.d").read_text().split(": ")[1].split() == ["ops.toml", "outer.py", str(folder / "ramp.py")]
    module = opkiln.load("out")
    np.testing.assert_allclose(module.run({"x": X, "gain": GAIN})["y1"], (X * GAIN / 2).sum(1), atol=1e-5)
    with pytest.raises(opkiln.Error):
        module.run({"x": X, "gain": GAIN[:19]})
    assert main(["verify", "ops.toml", "--plugin", "ramp.py", "--shape", "length=20", "--shape", "width=20"]) == 0


def test_arrays_graphs_and_other_operators():
    @opkiln.operator
    def power(x, exponent=2.0):
        return te.compute(x.shape, lambda *i: te.power(x[i], exponent))

    @opkiln.operator
    def fourth(x):
        return power(power(x))

    np.testing.assert_allclose(power(X.T, exponent=3.0), X.T**3, rtol=1e-6)
    graph = opkiln.Graph()
    graph.output("y", graph.clamp(graph.apply(fourth, graph.input("x", X.shape)), max=0.5))
    assert [node.op for node in graph.nodes] == ["fourth", "clamp"]
    np.testing.assert_allclose(opkiln.build(graph)(X), np.minimum(X**4, 0.5), rtol=1e-6)


def test_it_joins_the_kernel_before_it_through_a_change_of_layout():
    @opkiln.operator(onnx="local::Bend")
    def bend(x, gain):
        return te.compute(x.shape, lambda n, c, h, w: te.tanh(x[n, c, h, w]) * gain[c])

    def kernels(layer):
        body = f"a = Conv(x, w) b = {layer} c = Relu(b) y = Conv(c, w)"
        model = model_of(f"(float[1,8,6,6] x) => (float[1,8,6,6] y) {{ {body} }}", w=weights(8, 8, 1, 1), g=weights(8))
        return len(list(lowered(read_model(model, SizeRequest(), print)).calls))

    assert kernels("local.Bend(a, g)") == kernels("Tanh(a)")


SCHEDULE = "\n@ramp.schedule('arm64', tile=(8,), stage='sums')\ndef order(sch, block):\n    "


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("import opkiln", "import opkiln(", ["ramp.py:1:", "SyntaxError"]),
        ("from tvm", "from tvn", ["ramp.py:2:", "No module named 'tvn'"]),
        ("* slope +", "* slop +", ["ramp.py:7:", "'slop' is not defined"]),
        ("gain[j]", "gain[j + 1]", ["ramp.py:4:", "axis 0 of 'gain'", "at least 21, not 20", "te.if_then_else"]),
        ("gain[j]", "gain[j - 1]", ["ramp.py:4:", "first index", "not -1"]),
        ("gain[j]", "gain[i, j]", ["ramp.py:7:"]),
        ("gain[j]", "te.atan(gain[j])", ["ramp.py:4:", "stage 'y'", "atan is not supported"]),
        ("(0, x.shape[1])", "(0, te.var('n'))", ["ramp.py:4:", "does not follow from"]),
        ("return y, te", "return 1, te", ["ramp.py:4:", "returns a int"]),
        ("*, slope, shift=0.0", "*, shift=0.0", ["ramp.py:4:", "attribute 'slope'"]),
        ("*, slope, shift=0.0", "*, slope, shift", ["ramp.py:4:", "'shift' is not given"]),
        ("local::Ramp", "Ramp", ["ramp.py:4:", "domain::Name"]),
        ("y.sum(1)", "y.sum(0)", ["ramp.py:10:", "(20,), not (1,)"]),
        ("y.sum(1)", "y.sum(1)" + SCHEDULE + "sch.parallel(sch.get_loops(block)[0])", ["ramp.py:14:", "Parallel"]),
        ("y.sum(1)", "y.sum(1)" + SCHEDULE + "sch.vectorize(sch.get_loops(block)[5])", ["ramp.py:16:"]),
        (PLUGIN, "", ["defines no operator"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes_name_the_users_line(folder, old, new, words, capfd):
    Path("ramp.py").write_text(PLUGIN.replace(old, new))
    assert main(["verify", "net.onnx", "--plugin", "ramp.py"]) == 2
    error = capfd.readouterr().err
    assert all(word in error for word in words) and "Traceback" not in error and "Warning" not in error, error


def test_two_plugins_may_not_define_one_name(folder, capsys):
    Path("other.py").write_text(PLUGIN.replace("+ shift,", "- shift,"))
    assert main(["inspect", "net.onnx", "--plugin", "ramp.py", "--plugin", "other.py"]) == 2
    assert "both ramp.py and other.py" in capsys.readouterr().err


def test_the_example_matches_its_reference(tmp_path):
    subprocess.run([sys.executable, EXAMPLE / "make_model.py", model := tmp_path / "stereo.onnx"], check=True)
    assert main(["verify", str(model), "--plugin", str(EXAMPLE / "cost_volume.py")]) == 0


@pytest.mark.needs("arm64-neon")
def test_the_manuals_operator_is_right_on_arm(folder):
    page = (EXAMPLE.parents[1] / "docs" / "custom-operators.md").read_text()
    for language, file in (("python", "distances.py"), ("toml", "ops.toml")):
        Path(file).write_text("".join(re.findall(f"(?s)```{language}\n(.*?)```", page)))
    assert main(["verify", "ops.toml", "--plugin", "distances.py", "--target", "arm64-neon"]) == 0


@pytest.mark.needs("cmake", "make")
def test_cmake_builds_again_when_the_plugin_changes(folder):
    def cmake(*arguments):
        return subprocess.run(["cmake", *arguments], check=True, capture_output=True, text=True).stdout

    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(user C)\nfind_package(opkiln REQUIRED)\n"
        "opkiln_add_module(net SOURCE net.onnx TARGET host PLUGIN ramp.py)\n"
    )
    package, program = Path(opkiln.__file__).with_name("cmake"), Path(sys.executable).with_name("opkiln")
    cmake("-B", "out", f"-Dopkiln_DIR={package}", f"-DOPKILN_EXECUTABLE={program}")
    for change, builds in (("", True), ("", False), ("# edited\n", True)):
        if change:
            Path("ramp.py").write_text(PLUGIN + change)
        assert ("built net" in cmake("--build", "out", "--target", "net_opkiln")) == builds
