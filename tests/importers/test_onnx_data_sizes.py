"""Sizes that depend on data against ONNX Runtime, by the reference and compiled."""

from itertools import product

import numpy as np
import pytest
from support.compiled import compile_graph, run_all_fenced, run_fenced
from support.data_sizes import assert_detector_is_exact
from support.onnx_models import in_onnx_runtime, model_of, weights

from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.errors import InvalidArgument, UnsupportedModel
from opkiln.runtime.module import manifest_of
from opkiln.schedules.sizes import most

SMALL = {"zero": 0, "one": 1, "two": 2, "first": [0], "second": [1], "three": [3], "last": [-1]}


def imported(model, data_limit=None, **dims):
    return read_model(model, SizeRequest(dims=dims, data_limit=data_limit), pytest.fail)


def measured_in(graph):
    return [node.op.defines for node in graph.nodes if node.op.defines]


def assert_agrees(model, calls, data_limit=None, expected=in_onnx_runtime, **dims):
    """Returns the graph and the module."""
    graph = imported(model, data_limit, **dims)
    module, calls = compile_graph(graph), [{name: np.asarray(x) for name, x in feeds.items()} for feeds in calls]
    for feeds, compiled in zip(calls, run_all_fenced(module, [(None, feeds) for feeds in calls]), strict=True):
        reference = graph.reference(feeds)
        for (name, wanted), found in product(expected(model, feeds).items(), (reference, compiled)):
            np.testing.assert_allclose(found[name], wanted, 1e-5, 1e-6, err_msg=f"{name} of {feeds}", strict=True)
    return graph, module


def sparse(share, *shape):
    return weights(*shape) * (np.abs(weights(*shape, seed=1)) < share)


def test_nonzero_and_compress():
    model = model_of("""(float[3,n] x, bool[m] keep) => (int64[2,?] found, float[3,?] columns, float[?] flat) {
        found = NonZero(x)  columns = Compress<axis=-1>(x, keep)  flat = Compress(x, keep) }""")
    sizes = [(0, 0, 1), (1, 1, 1), (11, 32, 1), (32, 31, 0), (33, 33, 0.5), (700, 64, 0.01), (700, 700, 1)]
    calls = [{"x": sparse(share, 3, n), "keep": sparse(share, m) != 0} for n, m, share in sizes]
    calls[4]["x"][0, :2] = np.nan, -0.0
    graph, _ = assert_agrees(model, calls, n=(0, 700), m=(0, 700))
    assert str(graph.outputs["found"]) == "found: int64[2xfound_count]" and measured_in(graph)[0].most == 2100


AFTER_A_COUNT = {
    "Conv": "c = Conv<pads=[1,1,1,1]>(x, w)  y = MaxPool<kernel_shape=[2,2]>(c)",
    "Resize": 'r = Resize<mode="linear">(x, , scales)  y = GlobalAveragePool(r)',
    "Sums over it": "t = Transpose<perm=[1,2,3,0]>(x)  f = Flatten(x)  p = MatMul(t, f)  y = LayerNormalization(p, g)",
    "Along it": "s = Softmax<axis=0>(x)  c = CumSum(s, zero)  r = Slice(c, second, three)  y = Tile(r, repeats)",
    "Searches": "a = ArgMax<axis=1>(x)  p = GatherElements<axis=1>(x, a)  y, i = TopK(p, second)",
}


@pytest.mark.parametrize("name", AFTER_A_COUNT)
def test_layers_after_a_count_of_zero(name):
    text = f"(float[4,2,3,3] all, bool[4] keep) => (y) {{ x = Compress<axis=0>(all, keep)  {AFTER_A_COUNT[name]} }}"
    constants = {
        "w": weights(4, 2, 3, 3),
        "g": weights(18),
        "scales": np.float32([1, 1, 2, 2]),
        "repeats": [2, 1, 1, 2],
    }
    calls = [{"all": weights(4, 2, 3, 3), "keep": np.arange(4) < count} for count in (0, 1, 4)]
    assert_agrees(model_of(text, **constants, **SMALL), calls)


def test_what_follows_a_mask_takes_any_count_and_measures_it_once():
    text = """(float[9,4] x) => (float[?,5] y, float[5] total, float[9,4] placed, float[9,5] padded, float[?,5] twice) {
        top = ReduceMax<axes=[1], keepdims=0>(x)  mask = Greater(top, level)  same = Greater(top, level)
        found = NonZero(mask)  again = NonZero(same)  at = Transpose(found)  also = Transpose(again)
        rows = GatherND(x, at)  mixed = MatMul(rows, w)  y = Softmax(mixed)  total = ReduceSum<keepdims=0>(y, first)
        negated = Neg(rows)  placed = ScatterND(x, also, negated)
        n = Shape<end=1>(y)  rest = Sub(nine, n)  pads = Concat<axis=0>(first, first, rest, first)
        padded = Pad(y, pads)  twice = Concat<axis=0>(y, mixed) }"""
    model = model_of(text, w=weights(4, 5), level=np.float32(0.6), nine=[9], **SMALL)
    graph, _ = assert_agrees(model, [{"x": weights(9, 4) + shift} for shift in (-2, -0.3, 0, 2)])
    assert len(measured_in(graph)) == 1 and graph.outputs["padded"].shape == (9, 5)
    assert "TopIndices" not in str(graph)


def test_a_size_that_no_output_has_is_not_reported():
    text = "(float[9] x, bool[9] keep) => (y) { kept = Compress(x, keep)  y = ReduceSum(kept) }"
    _, module = assert_agrees(model_of(text), [{"x": weights(9), "keep": np.arange(9) < n} for n in (0, 5)])
    (signature,) = manifest_of(module).functions
    assert [port.name for port in signature.outputs] == ["y"] and not signature.bounds


def test_suppression():
    text = """(float[2,n,4] boxes, float[2,3,n] scores, int64[1] wanted, float[1] overlap, float[1] lowest)
        => (int64[?,3] kept) { kept = NonMaxSuppression(boxes, scores, wanted, overlap, lowest) }"""
    settings = [(1, 1, 0.5, -1), (50, 2**63 - 1, 0.3, 0), (50, 4, 0, 0.8), (37, 0, 0.5, 0), (37, 9, 1, 2), (9, 9, 1, 0)]
    calls = [
        {
            "boxes": np.round(weights(2, n, 4) * 4),  # some are equal, flipped or without area
            "scores": np.round(weights(2, 3, n), 1),
            "wanted": [wanted],
            "overlap": np.float32([overlap]),
            "lowest": np.float32([lowest]),
        }
        for n, wanted, overlap, lowest in settings
    ]
    graph, _ = assert_agrees(model_of(text), calls, n=(1, 50))
    assert list(graph.outputs) == ["kept", "kept_count"]
    unfiltered = model_of(text.replace(", lowest)", ")"))
    for feeds in ({name: np.asarray(x) for name, x in each.items()} for each in calls):
        found = imported(unfiltered, n=(1, 50)).reference(feeds)["kept"]
        np.testing.assert_array_equal(found, in_onnx_runtime(unfiltered, feeds)["kept"])


def numpy_unique(model, feeds):
    """ONNX Runtime fails on an empty tensor."""
    y, firsts, inverse, counts = np.unique(feeds["x"], True, True, True, 1)
    order = np.argsort(firsts)
    inverse = np.argsort(order)[inverse.ravel()]
    return {"y": y[:, order], "firsts": firsts[order], "inverse": inverse, "counts": counts[order]}


def test_unique():
    text = """(int64[2,n] x) => (int64[2,?] y, int64[?] firsts, int64[?] inverse, int64[?] counts) {
        y, firsts, inverse, counts = Unique<sorted=0, axis=1>(x) }"""
    values = (np.round(weights(2, n) * spread) for n, spread in ((1, 0), (5, 1), (8, 1), (8, 99), (0, 1)))
    calls = [{"x": x.astype(np.int64) * 2**33} for x in values]
    model = model_of(text)
    assert_agrees(model, calls, expected=numpy_unique, n=(0, 8))
    np.testing.assert_equal(numpy_unique(model, calls[2]), in_onnx_runtime(model, calls[2]))


def test_counts_that_are_computed():
    text = """(int64 k, float[2,9] x) => (int64[?] r, float[?] c, float[2,?] top, float[?,9] t, float[?,2,9] e) {
        doubled = Mul(k, two)  wide = Unsqueeze(doubled, first)  c = ConstantOfShape(wide)
        r = Range(zero, k, one)  count = Unsqueeze(k, first)  top, places = TopK(x, count)
        repeats = Concat<axis=0>(count, second)  t = Tile(x, repeats)
        more = Add(count, three)  shape = Concat<axis=0>(more, second, second)  e = Expand(x, shape) }"""
    model, x = model_of(text, **SMALL), weights(2, 9)
    graph, module = assert_agrees(model, [{"k": k, "x": x} for k in (0, 1, 5, 9)], 12)
    assert len(measured_in(graph)) == 1 and most(graph.outputs["c"].size) == 24
    for k, status in ((13, "OVER_LIMIT"), (-1, "BAD_ARGUMENT"), (10, "BAD_DIMENSION")):
        with pytest.raises(InvalidArgument, match=status):
            module.run({"k": np.int64(k), "x": x})
    with pytest.raises(UnsupportedModel, match="--data-limit"):
        imported(model)


def test_ranges():
    text = """(int64 a, int64 b, int64 d, float u, float v) => (int64[?] whole, float[?] real, int64[2] pair) {
        whole = Range(a, b, d)  real = Range(u, v, step)  end = Add(a, two)  pair = Range(a, end, one) }"""
    ends = [(0, 7, 2), (7, -3, -3), (3, 3, 1), (5, 1, 1), (-4, 4, 4), (2**40, 2**40 + 3, 1)]
    calls = [{"a": a, "b": b, "d": d, "u": np.float32(a % 9), "v": np.float32(b % 9 + 0.1)} for a, b, d in ends]
    graph, module = assert_agrees(model_of(text, step=np.float32(0.75), **SMALL), calls, 20)
    assert graph.outputs["pair"].shape == (2,)
    with pytest.raises(InvalidArgument, match="DIVISION_BY_ZERO"):
        module.run(calls[0] | {"d": 0})


@pytest.mark.parametrize(
    ("count", "bound"),
    [
        ("k = ArgMax<keepdims=0>(x)", 8),
        ("up = Greater(x, low)  ones = Cast<to=7>(up)  k = ReduceSum<keepdims=0>(ones)", 9),
        ("held = Clip(x, low, high)  each = Ceil(held)  all = ReduceSum<keepdims=0>(each)  k = Cast<to=7>(all)", 36),
    ],
)
def test_the_graph_gives_a_bound(count, bound):
    text = f"(float[9] x) => (int64[?] y) {{ {count}  y = Range(zero, k, one) }}"
    graph = imported(model_of(text, low=np.float32(0), high=np.float32(3.5), **SMALL), 5)
    assert most(graph.outputs["y"].size) == bound


def test_slices():
    text = """(float[7,2] x, int64[1] a, int64[1] b, int64[1] step)
        => (float[?,2] up, float[?,2] down, float[?,2] any, float[3,2] window) {
        up = Slice(x, a, b, first, far)  down = Slice(x, a, b, first, last)  any = Slice(x, a, b, first, step)
        size = Abs(a)  start = Mod(size, three)  end = Add(start, three)  rows = Slice(x, start, end)
        window = Add(rows, w) }"""
    ends = (-(2**63) + 1, -9, -7, -2, -1, 0, 1, 3, 6, 7, 2**62)
    calls = [{"x": weights(7, 2), "a": [a], "b": [b], "step": [s]} for a, b, s in product(ends, ends, (-2, 3))]
    assert_agrees(model_of(text, far=[2], w=weights(3, 2), **SMALL), calls)


def numpy_pads(model, feeds):
    """ONNX Runtime limits a reflection to one period."""
    x, (before, after) = feeds["x"], feeds["pads"]
    kept, pads = x[:, max(-before, 0) : 5 + min(after, 0)], ((0, 0), (max(before, 0), max(after, 0)))
    repeating = {mode: np.pad(kept, pads, mode) for mode in ("edge", "reflect", "wrap")}
    return {"constant": np.pad(kept, pads, constant_values=7), **repeating}


def test_pads():
    modes = ("constant", "edge", "reflect", "wrap")
    nodes = "  ".join(f'{mode} = Pad<mode="{mode}">(x, pads, value, second)' for mode in modes)
    outputs, fixed = ", ".join(f"float[2,?] {mode}" for mode in modes), {"x": weights(2, 5), "value": np.float32([7])}
    model = model_of(f"(float[2,5] x, int64[2] pads, float[1] value) => ({outputs}) {{ {nodes} }}", 19, **SMALL)
    calls = [fixed | {"pads": np.array(pads)} for pads in product((-2, 0, 2, 11), repeat=2)]
    graph, module = assert_agrees(model, calls, 27, numpy_pads)
    np.testing.assert_equal(numpy_pads(model, calls[9]), in_onnx_runtime(model, calls[9]))
    assert len(measured_in(graph)) == 1
    for pads, status in (([11, 12], "OVER_LIMIT"), ([-3, -3], "BAD_ARGUMENT"), ([-5, 1], "BAD_ARGUMENT")):
        with pytest.raises(InvalidArgument, match=status):
            module.run(fixed | {"pads": np.array(pads)})


def test_reshapes():
    text = """(float[4,6] x, int64[3] shape, int64[1] rows) => (float[?,?,?] y, float[8,3] z) {
        any = Reshape(x, shape)  y = Transpose(any)  pair = Concat<axis=0>(rows, three)  z = Reshape(x, pair) }"""
    shapes = [([2, 3, 4], 8), ([0, -1, 2], -1), ([1, 24, 1], 8), ([-1, 0, 4], 8)]
    calls = [{"x": weights(4, 6), "shape": np.array(shape), "rows": np.array([rows])} for shape, rows in shapes]
    graph, module = assert_agrees(model_of(text, **SMALL), calls)
    assert graph.outputs["z"].shape == (8, 3)
    for wrong in ({"shape": [5, -1, 1]}, {"shape": [2, 2, 2]}, {"shape": [-1, -1, 2]}, {"rows": [7]}):
        with pytest.raises(InvalidArgument, match="OPKILN_BAD"):
            module.run(calls[0] | {name: np.array(value) for name, value in wrong.items()})


def test_scattering_by_any_indices():
    reductions = ("none", "add")
    nodes = "  ".join(f'{name} = ScatterND<reduction="{name}">(x, at, updates)' for name in reductions)
    text = f"""(float[3,4,2] x, int64[n,2] at, float[n,2] updates)
        => ({", ".join(f"float[3,4,2] {name}" for name in reductions)}) {{ {nodes} }}"""
    rng = np.random.default_rng(0)
    calls = [
        {"x": weights(3, 4, 2), "at": rng.integers([-3, -4], [3, 4], (n, 2)), "updates": weights(n, 2)}
        for n in (0, 1, 5, 14)
    ]
    _, module = assert_agrees(model_of(text, 18), calls, n=(0, 14))
    with pytest.raises(InvalidArgument, match="BAD_INDEX"):
        module.run(calls[1] | {"at": np.array([[0, 4]])})


@pytest.mark.parametrize(("columns", "is_box"), [([1, 2], True), ([-1], True), ([2, 0], False)])
def test_an_assignment_to_a_slice_needs_no_search(columns, is_box):
    text = f"""(float[n,4] x, float[n,{len(columns)}] new) => (float[n,4] y) {{
        lengths = Shape(new)  n = Gather(lengths, zero)  all = Range(zero, n, one)  rows = Unsqueeze(all, second)
        i = Expand(rows, lengths)  j = Expand(columns, lengths)  u = Unsqueeze(i, last)  v = Unsqueeze(j, last)
        at = Concat<axis=-1>(u, v)  y = ScatterND(x, at, new) }}"""
    calls = [{"x": weights(n, 4), "new": weights(n, len(columns))} for n in (1, 3)]
    graph, _ = assert_agrees(model_of(text, columns=columns, **SMALL), calls, n=(1, 3))
    assert ("CountUpTo" not in str(graph)) == is_box


@pytest.mark.parametrize("target", ["armv7-neon"])
def test_a_machine_of_32_bits_keeps_the_same_boxes_and_draws_the_same_numbers(target):
    assert_detector_is_exact(lambda graph: compile_graph(graph, target), run_fenced)
