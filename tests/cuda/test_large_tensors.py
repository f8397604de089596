"""Reductions over several blocks, and indices near the limit of a tensor."""

import re

import numpy as np
from support.compiled import settings_for
from support.gpu import build_graphs, run_poisoned
from support.gpu_layers import layers
from support.onnx_models import in_onnx_runtime, model_of, weights
from support.random_graphs import Sketch, assert_same_outputs

from opkiln.building import build_source
from opkiln.codegen.graph import Graph, Tensor, constant
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.pooling import Mean, Reduce
from opkiln.codegen.ops.products import Conv
from opkiln.codegen.ops.windows import Sliding
from opkiln.schedules.cuda.grid import MULTIPROCESSORS
from opkiln.schedules.sizes import MAX_ELEMENTS
from opkiln.targets.machines import Gpu
from opkiln.targets.table import resolve_target


def one_layer(op, shape, *others):
    graph = Graph([x := Tensor("x", shape, "float32")])
    graph.outputs["y"] = graph.add(op, x, *others)
    return graph


def test_a_pool_of_one_large_image_fills_the_device_unless_its_order_is_promised():
    spread, ordered = (lower(one_layer(Mean((1, 2), each), (1, 1024, 1024, 16)), Gpu()) for each in (False, True))
    assert spread.calls[0].tasks >= 4 * MULTIPROCESSORS and len(spread.calls) == 2
    assert len(ordered.calls) == 1


def test_spread_reductions(device):
    cases, kernels = {}, []
    for name, dtype, op, shape in [
        ("even", "float32", Mean((1, 2)), (1, 96, 96, 4)),
        ("prime", "int8", Mean((1,)), (2, 8209, 3)),
        ("row", "float32", Reduce("max", (1,)), (1, 131101)),
    ]:
        s = Sketch(dtype)
        cases[name] = s.finish(s.compute(op, s.input(*shape)))
    module = build_graphs({name: graph for name, (graph, _) in cases.items()}, knobs_for=kernels.append)
    assert len(kernels) == 2 + 3 + 3
    for name, (graph, feeds) in cases.items():
        assert_same_outputs(run_poisoned(module, feeds, name), graph.reference(feeds), name)


def test_a_spread_reduction_of_an_open_length(device):
    model, kernels = model_of("(float[n, 4] x) => (float[1, 4] y) { y = ReduceMax<axes = [0]>(x) }"), []
    request = SizeRequest(dims={"n": (1, 10**8)})
    module = build_source(model, request, settings_for("cuda", knobs_for=kernels.append), print)
    assert len(kernels) == 3
    for length in (1, 18, 1003):
        np.testing.assert_array_equal(module(x := weights(length, 4)), x.max(0, keepdims=True))


def test_tensors_at_the_limit_get_long_indices(shim, tmp_path):
    padded = Conv(Sliding(pads=((1, 1), (1, 1))), groups=4)
    graphs = {
        "window": one_layer(padded, (1, 3, MAX_ELEMENTS // 12, 4), constant(weights(4, 3, 3, 1))),
        "product": one_layer(Conv(), (1, 1, MAX_ELEMENTS // 3, 3), constant(weights(2, 1, 1, 3))),
        "ordered": one_layer(Mean((0,), ordered=True), (MAX_ELEMENTS,)),
    }
    build_graphs(graphs, dump_folder=tmp_path)
    kernels = re.findall(r"__launch_bounds__.*?^}", (tmp_path / "net.cu").read_text(), re.DOTALL | re.MULTILINE)
    assert len(kernels) >= len(graphs) and all("(int64_t)" in kernel for kernel in kernels)


def test_long_indices_give_the_same_results(shim, monkeypatch, tmp_path):
    names = "stem_int8", "two_inputs_float32", "strided_uint8", "softmax_float32", "mean_int8"
    monkeypatch.setattr("opkiln.schedules.cuda.family.SHORT_SPAN", 16)
    cases = {name: case for name, case in layers().items() if name in names}
    module = build_graphs({name: graph for name, (graph, _) in cases.items()}, dump_folder=tmp_path)
    assert "(int64_t)((int)blockIdx" in (tmp_path / "net.cu").read_text()
    for name, (graph, feeds) in cases.items():
        assert_same_outputs(run_poisoned(module, feeds, name), graph.reference(feeds), name)


def test_open_sizes_take_long_indices_when_they_are_large(shim, monkeypatch):
    monkeypatch.setattr("opkiln.schedules.cuda.family.SHORT_SPAN", 1000)
    w = weights(16, 8).round()
    model = model_of("(float[n, 16] x) => (float[n, 8] y) { p = MatMul(x, w)\ny = Softmax<axis = 0>(p) }", w=w)
    module = build_source(
        model, SizeRequest(dims={"n": (1, 200)}), settings_for(resolve_target("cuda", precision="tf32")), print
    )
    for length in (5, 150):
        x = weights(length, 16).round()
        np.testing.assert_allclose(module(x), in_onnx_runtime(model, {"x": x})["y"], atol=1e-6)
