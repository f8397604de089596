"""One wrong layer in a float, a statically and a dynamically quantized model is found, and no check is empty."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from support.onnx_models import in_onnx_runtime, model_of, weights

from opkiln.checking.against_peers import check_against_peers, check_outputs
from opkiln.checking.drift import reference_mismatch
from opkiln.checking.peers import Peer
from opkiln.codegen import passes
from opkiln.codegen.graph import constant
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.ops.products import MatMul

KINDS = ("float", "static", "dynamic")
LAYERS, ROWS, WIDTH = 6, 64, 64
FEEDS = {"x0": weights(ROWS, WIDTH)}
PRODUCTS = {
    "float": "[dense#] p# = MatMul(x#, w#)",
    "static": """q# = QuantizeLinear(x#, step, zero)  d# = DequantizeLinear(q#, step, zero)
        v# = DequantizeLinear(w#, scale, zero)  [dense#] m# = MatMul(d#, v#)
        r# = QuantizeLinear(m#, wide_step, zero)  p# = DequantizeLinear(r#, wide_step, zero)""",
    "dynamic": """q#, s#, z# = DynamicQuantizeLinear(x#)  [dense#] m# = MatMulInteger(q#, w#, z#)
        f# = Cast<to = 1>(m#)  t# = Mul(s#, scale)  p# = Mul(f#, t#)""",
}


def spoiled(w):
    """One weight in 64 is lost."""
    return w * ~np.eye(WIDTH, dtype=bool)


def network(kind, wrong_layer=None):
    constants = {"scale": np.float32(0.002), "step": np.float32(1 / 127), "wide_step": np.float32(0.03)}
    body = ""
    for i in range(LAYERS):
        w = np.int8(127 * weights(WIDTH, WIDTH, seed=i))
        w = spoiled(w) if i == wrong_layer else w
        constants[f"w{i}"] = w * constants["scale"] if kind == "float" else w
        body += f"{PRODUCTS[kind]} x{i + 1} = Tanh(p#)\n".replace("#", str(i))
    text = f"(float[{ROWS}, {WIDTH}] x0) => (float[{ROWS}, {WIDTH}] x{LAYERS}) {{ {body} }}"
    return model_of(text, zero=np.int8(0), **constants)


@pytest.fixture
def saved(tmp_path):
    def save(model, name="m.onnx"):
        onnx.save(model, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def files(tmp_path):
    def save(feeds, expected):
        np.savez(tmp_path / "in.npz", **feeds)
        np.savez(tmp_path / "out.npz", **expected)
        return "--inputs", tmp_path / "in.npz", "--expected", tmp_path / "out.npz"

    return save


@pytest.mark.parametrize("kind", KINDS)
def test_the_right_model_passes_and_its_allowances_are_printed(opkiln, saved, files, kind):
    model = network(kind)
    outcome = opkiln("verify", saved(model), *files(FEEDS, in_onnx_runtime(model, FEEDS)))
    assert outcome.status == 0, outcome.out
    assert all("allowed)" in line for line in outcome.out.splitlines() if "model against" in line)


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_that_is_compiled_wrongly_is_found(opkiln, saved, monkeypatch, kind):
    def spoil(graph):
        def rule(new, node):
            if node.name == "dense2" and isinstance(node.op, MatMul):
                x, w = node.inputs
                return new.add(node.op, x, replace(w, data=spoiled(w.data)), like=node.output)
            return None

        return graph.rewritten(rule)

    monkeypatch.setattr(passes, "PASSES", (*passes.PASSES, spoil))
    outcome = opkiln("verify", saved(network(kind)))
    assert outcome.status == 1 and "is WRONG" in outcome.out
    assert "the fault lies in the graph passes, and first shows at layer 'dense2'" in outcome.out


@pytest.mark.parametrize(("factor", "verdict"), [(1.000008, "ok"), (1.001, "FAIL")], ids=["rounding", "fault"])
def test_a_small_fault_is_told_from_rounding_though_quantizers_magnify_both(
    opkiln, saved, monkeypatch, factor, verdict
):
    def spoil(graph):
        def rule(new, node):
            if node.output.name in ("t0", "t1", "t2", "t3"):
                return new.add(node.op, node.inputs[0], constant(0.002 * factor, "float32"), like=node.output)
            return None

        return graph.rewritten(rule)

    monkeypatch.setattr(passes, "PASSES", (spoil, *passes.PASSES))
    outcome = opkiln("verify", saved(network("dynamic")))
    assert outcome.status == (verdict == "FAIL") and outcome.line(f"{verdict:5} model between its jumps")


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_that_is_misread_is_found(saved, kind):
    graph = read_model(saved(network(kind, wrong_layer=2), "misread.onnx"), SizeRequest(), pytest.fail)
    layers, whole = check_against_peers(saved(network(kind)), graph, FEEDS, graph.reference(FEEDS))
    assert (layers.verdict, whole.verdict) == ("FAIL", "FAIL") and "the first to diverge is 'dense2'" in layers.detail


@pytest.mark.parametrize("kind", KINDS)
def test_wrong_outputs_are_told_from_right_ones(saved, kind):
    graph = read_model(path := saved(network(kind)), SizeRequest(), pytest.fail)
    right = graph.reference(FEEDS)
    scaled = [{name: y * np.float32(factor) for name, y in right.items()} for factor in (0, 0.85)]
    for wrong in (*scaled, in_onnx_runtime(network(kind, wrong_layer=2), FEEDS)):
        assert check_outputs(path, graph, FEEDS, right, [Peer("expected", wrong, print)]).verdict == "FAIL"
        assert reference_mismatch(graph, FEEDS, wrong, right)


def test_given_tolerances_decide_unless_they_would_pass_zeros(opkiln, saved, files):
    path, x = saved(model_of("(float[50] x) => (float[50] y) { y = Neg(x) }")), weights(50)
    command = ("verify", path, *files({"x": x}, {"y": x * np.float32(-1.01)}))
    assert opkiln(*command).status == 1
    assert opkiln(*command, "--rtol", 0.011).status == 0
    assert opkiln(*command, "--atol", 0.002, "--rtol", 0.002).status == 1
    assert "(0.02 allowed)" in opkiln(*command, "--atol", 0.02).line("ok    model against the expected")
    outcome = opkiln(*command, "--atol", 2)
    assert outcome.status == 1 and "is UNPROVEN" in outcome.out and "zeros would pass" in outcome.line("WEAK")


def test_outputs_that_are_all_zeros_prove_nothing(opkiln, saved, files):
    path = saved(model_of("(float[5] x) => (float[5] y) { y = Relu(x) }"))
    outcome = opkiln("verify", path, *files({"x": np.full(5, -1, np.float32)}, {"y": np.zeros(5, np.float32)}))
    assert outcome.status == 1 and "is UNPROVEN" in outcome.out and outcome.line("WEAK  inputs")


def test_an_output_that_is_all_rounding_error_proves_nothing(saved):
    text = "(float[50] x) => (float[50] y) { big = Add(x, c)  y = Sub(big, c) }"
    graph = read_model(path := saved(model_of(text, c=np.float32(3e5))), SizeRequest(), pytest.fail)
    feeds, zeros = {"x": weights(50)}, {"y": np.zeros(50, np.float32)}
    assert check_outputs(path, graph, feeds, graph.reference(feeds), [Peer("zeros", zeros, print)]).verdict == "WEAK"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("masked", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_mask_excuses_no_error_beside_it(saved, masked):
    mask = np.float32([0] * 10 + [masked] * 30)
    graph = read_model(
        saved(model_of("(float[40] x) => (float[40] y) { y = Add(x, m) }", m=mask)), SizeRequest(), pytest.fail
    )
    right = graph.reference(feeds := {"x": weights(40)})
    assert reference_mismatch(graph, feeds, {"y": right["y"] + np.float32(0.01)}, right)
