"""Quantized arithmetic is right at any scales, with any bias and at any depth."""

import numpy as np
import pytest
from support.compiled import run_compiled
from support.onnx_models import model_of
from support.wide_sums import FAR_SCALES, far_scales, large_sums

from opkiln.codegen.importers.onnx import read_onnx
from opkiln.codegen.importers.request import SizeRequest

TARGETS = ["host", "armv7-neon"]


@pytest.mark.parametrize("target", TARGETS)
def test_inputs_of_far_scales_are_both_counted(target):
    graph, feeds = far_scales()
    outputs, wanted = run_compiled(graph, feeds, target), graph.reference(feeds)
    for number, scales in enumerate(np.float32(FAR_SCALES).tolist()):
        a, b = (feeds[f"a{number}"] - 5.0) * scales[0], (feeds[f"b{number}"] - 27.0) * scales[1]
        for op, real in {"Add": a + b, "Sub": a - b, "QuantizedSquaredDifference": (a - b) ** 2}.items():
            name = f"{op}{number}"
            np.testing.assert_array_equal(outputs[name], wanted[name], name)
            np.testing.assert_allclose(outputs[name], np.clip(real / scales[2] - 100, -128, 127), 0, 0.6, err_msg=name)


@pytest.mark.parametrize("target", TARGETS)
def test_no_sum_wraps_around(target):
    graph, feeds = large_sums(with_long_sum=True)
    for outputs in (graph.reference(feeds), run_compiled(graph, feeds, target)):
        for name, y in outputs.items():
            np.testing.assert_array_equal(y, np.resize([100, -100], y.shape), name)


def test_a_deep_product_with_a_float_result_does_not_wrap_around():
    text = """(uint8[1, 70000] x) => (y) {
        a = DequantizeLinear(x, one)
        b = DequantizeLinear(w, one)
        y = MatMul(a, b) }"""
    graph = read_onnx(model_of(text, one=np.float32(1), w=np.full((70_000, 1), 127, np.int8)), SizeRequest(), print)
    assert run_compiled(graph, {"x": np.full((1, 70_000), 255, np.uint8)})["y"] == np.float32(70_000 * 255 * 127)
