"""Selecting by rank or by position gives the right elements, with no table and in linear space."""

import itertools
import math

import numpy as np
import pytest
from support import selections
from support.compiled import run_compiled
from support.lowered import lowered
from support.onnx_models import in_onnx_runtime, model_of, random_feeds

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.importers.onnx import read_onnx
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.ops.movement import Pad
from opkiln.codegen.ops.selection import TopIndices
from opkiln.codegen.ops.sorting import Entries, MergeRuns
from opkiln.targets.machines import X86_AVX2


@pytest.mark.parametrize("case", [selections.top_k, selections.extremes, selections.pads, selections.long_tables])
def test_kernels_match_the_reference(case):
    graph, feeds = case()
    outputs = run_compiled(graph, feeds, threads=2)
    for name, wanted in graph.reference(feeds).items():
        np.testing.assert_array_equal(outputs[name], wanted, name, strict=True)


def assert_expands_rightly(x, ops):
    graph = Graph([Tensor("x", x.shape, x.dtype.name)])
    graph.outputs = {str(op): graph.add(op, *graph.inputs) for op in ops}
    expanded = primitive_graph(graph, X86_AVX2).reference({"x": x})
    for name, wanted in graph.reference({"x": x}).items():
        np.testing.assert_array_equal(expanded[name], wanted, f"{name} of {x.shape}", strict=True)


@pytest.mark.parametrize("extent", [1, 2, 3, 5])
def test_pads_of_any_length(extent):
    modes, lengths = ("edge", "reflect", "symmetric", "wrap"), itertools.product((0, 1, 4, 5, 23), repeat=2)
    assert_expands_rightly(np.arange(extent), [Pad((pad,), mode=mode) for pad in lengths for mode in modes])


@pytest.mark.parametrize("extent", [1, 7, 48, 49, 1000, 5003])
def test_top_k_of_any_length(extent):
    x = np.random.default_rng(extent).integers(0, extent // 3 + 2, (3, extent)).astype(np.float32)
    counts = {min(count, extent) for count in (0, 1, 2, 5, 33, extent)}
    assert_expands_rightly(x, [TopIndices(end, 1, count) for end in ("max", "min") for count in counts])


def test_nan_ranks_largest_and_zeros_tie():
    graph = Graph([Tensor("x", (6,), "float32")])
    graph.outputs = {end: graph.add(TopIndices(end, 0, 6), *graph.inputs) for end in ("max", "min")}
    found = graph.reference({"x": np.float32([0.0, -np.nan, np.inf, -0.0, np.nan, -1])})
    assert (found["max"].tolist(), found["min"].tolist()) == ([1, 4, 2, 0, 3, 5], [5, 0, 3, 2, 1, 4])


# The inputs for a size n, which is a square with the side m, then the nodes.
GROWING = {
    "ArgMax": ("float[{n}] x", "y = ArgMax(x)"),
    "ArgMin": ("float[{n}, 2] x", "y = ArgMin<select_last_index=1>(x)"),
    "Hardmax": ("float[1, {n}] x", "y = Hardmax(x)"),
    "OneHot": ("int64[1] x", "y = OneHot(x, n, pair)"),
    "Trilu": ("float[{m}, {m}] x", "y = Trilu<upper=0>(x, three)"),
    "TopK": ("float[2, {n}] x", "v, y = TopK(x, k)"),
    "sort": ("float[{n}] x", "y, i = TopK<largest=0>(x, n)"),
    "EyeLike": ("float[{m}, {m}] x", "y = EyeLike<k=-2>(x)"),
    "Range": ("int64[{n}] x", "r = Range(three, end, three) y = Add(x, r)"),
    "GatherElements": ("float[{n}, 4] x, int64[{n}, 1] i", "y = GatherElements<axis=1>(x, i)"),
    "ScatterND": ("float[{n}] x, float[3] u", "y = ScatterND(x, targets, u)"),
    "blocks": ("int8[{n}] x, float[{m}] s", "y = DequantizeLinear<axis=0, block_size={m}>(x, s)"),
    **{mode: ("float[1, {n}] x", f'y = Resize<mode="{mode}">(x, , scale)') for mode in ("nearest", "linear")},
    **{mode: ("float[{n}] x", f'y = Pad<mode="{mode}">(x, pads)') for mode in ("reflect", "edge", "wrap")},
}


def growing(name, side):
    (inputs, nodes), n = GROWING[name], side**2
    constants = {"n": [n], "k": [10], "three": 3, "pads": [n // 2, 7], "pair": np.float32([2, 5])}
    constants |= {"end": 3 * n + 1, "targets": [[n // 2], [0], [-2]], "scale": np.float32([1, 1.37])}
    model = model_of(f"({inputs}) => (y) {{{{ {nodes} }}}}".format(n=n, m=side), 21, **constants)
    return model, read_onnx(model, SizeRequest(), print)


@pytest.mark.parametrize("name", GROWING)
def test_no_table_grows_and_the_workspace_is_linear(name):
    model, graph = growing(name, 130)
    feeds = random_feeds(model)
    found = primitive_graph(graph, X86_AVX2).reference(feeds)["y"]
    np.testing.assert_allclose(found, in_onnx_runtime(model, feeds)["y"], atol=1e-6, strict=True)

    _, graph = growing(name, 1500)
    function = lowered(graph)
    elements = max(tensor.size for tensor in (*graph.inputs, *graph.outputs.values()))
    assert sum(table.nbytes for table in function.constants) < 1000
    assert function.workspace_bytes <= 48 * elements
    assert sum(call.kernel.workload.steps for call in function.calls) <= elements * (
        2 * math.log2(elements) if name == "sort" else 8
    )


@pytest.mark.parametrize("target", ["host", "arm64-neon"])
def test_a_short_last_run_or_block_is_not_read_past(target):
    feeds = {"entries": np.arange(72, 0, -1)[None], "keys": np.arange(72, dtype=np.int32)[None]}
    feeds["blocks"] = np.array([[2**31 - 5, 2**31 - 1]])  # the last and the first
    graph = Graph([Tensor(name, x.shape, x.dtype.name) for name, x in feeds.items()])
    entries, keys, blocks = graph.inputs
    graph.outputs = {"merged": graph.add(MergeRuns(16, 32), entries), "listed": graph.add(Entries(16), keys, blocks)}
    found = run_compiled(graph, feeds, target)
    for name, wanted in graph.reference(feeds).items():
        np.testing.assert_array_equal(found[name], wanted)
