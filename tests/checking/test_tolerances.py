"""What counts as a right result. Nothing is compiled here: the results are made by hand."""

from pathlib import Path

import numpy as np
import pytest
from support.tflite_cases import Maker

from opkiln.checking.against_peers import check_against_peers, check_outputs
from opkiln.checking.differences import mismatch
from opkiln.checking.drift import reference_mismatch
from opkiln.checking.peers import Peer
from opkiln.checking.samples import model_inputs
from opkiln.codegen.graph import Graph, Quant, Tensor, constant
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.ops.arithmetic import Add
from opkiln.codegen.ops.quantized import Quantize


def judged(graph, feeds, y):
    return reference_mismatch(graph, feeds, {"y": y}, graph.reference(feeds))


def test_special_values_equal_only_themselves():
    values = np.float32([np.nan, np.inf, -np.inf, 0])
    assert mismatch(values, values.copy()) is None
    assert "4 of 4 values off" in mismatch(np.roll(values, 1), values, 1e30)
    assert mismatch(np.int64([2**62 + 1]), np.int64([2**62])) is not None


def test_one_step_is_wrong_where_all_arithmetic_is_in_integers():
    graph = Graph([Tensor("x", (50,), "int8", Quant.of(0.1, 0))])
    graph.outputs = {"y": graph.add(Add(), *graph.inputs * 2)}
    feeds = {"x": np.arange(50, dtype=np.int8)}
    assert judged(graph, feeds, feeds["x"] * 2) is None
    assert "at [7], is 15 for 14, where no difference" in judged(graph, feeds, feeds["x"] * 2 + (feeds["x"] == 7))


def test_a_float_sum_may_fall_on_either_side_of_a_step_only_if_it_lies_on_one():
    graph = Graph([Tensor("x", (1,), "float32")])
    total = graph.add(Add(), graph.inputs[0], constant(2, "float32"))
    graph.outputs = {"y": graph.add(Quantize("int8", Quant.of(1, 0)), total)}
    assert judged(graph, {"x": np.float32([0.5])}, np.int8([3])) is None
    assert judged(graph, {"x": np.float32([0.4])}, np.int8([3])) is not None


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [([50, 40, 0], "ok"), ([55, 36, 0], "ok"), ([50, 40, 20], "FAIL"), ([44, 46, 0], "FAIL")],
    ids=["same", "within the spread", "far off", "another class"],
)
def test_quantized_scores_are_judged_by_the_spread_among_peers_and_by_top_1(ours, verdict):
    x = Tensor("x", (3,), "int8", Quant.of(1, 0))
    engines = [Peer("a", {"y": np.int8([50, 40, 0])}, print), Peer("b", {"y": np.int8([50, 40, 3])}, print)]
    finding = check_outputs(Path("m.tflite"), Graph([x], {"y": x}), {"x": np.int8(ours)}, {"y": np.int8(ours)}, engines)
    assert finding.verdict == verdict


def test_weight_only_quantization_is_compared_without_the_peers_own_rounding(tmp_path):
    f = Maker("float32")
    f.add("FULLY_CONNECTED", [f.x(4, 64), f.constant(f.rng.integers(-127, 128, (8, 64)), "int8", (0.01, 0))], name="y")
    path = f.save(tmp_path / "m.tflite")
    graph = read_model(path, SizeRequest(), pytest.fail)
    feeds = model_inputs(graph, [])
    y = graph.reference(feeds)["y"]
    assert [finding.verdict for finding in check_against_peers(path, graph, feeds, {"y": y})] == ["ok"]
    assert [finding.verdict for finding in check_against_peers(path, graph, feeds, {"y": y * 1.003})][-1] == "FAIL"
