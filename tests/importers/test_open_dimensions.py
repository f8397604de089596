"""Open dimensions: their names, the relations that a model implies, and shape arithmetic, against ONNX Runtime."""

import numpy as np
import pytest
from support.compiled import run_all_fenced
from support.onnx_models import in_onnx_runtime, model_of, weights
from support.open_axes import Opened, assert_same, is_allowed, run_together

import opkiln
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.onnx.files import declared_shape
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.lowering.jobs import jobs_of
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.passes import optimize
from opkiln.errors import InvalidArgument, UnsupportedModel
from opkiln.targets.table import resolve_target

NUMBERS = {"zero": 0, "one": 1, "two": 2, "at0": [0], "at1": [1], "at2": [2], "last": [-1], "end": [2**63 - 1]}
HALVE = "MaxPool<kernel_shape=[2,2], strides=[2,2]>"
TWICE = np.float32([1, 1, 2, 2])
IMAGE, SIDES = "float[1,3,h,w] x", {"h": (1, 40), "w": (1, 40)}


def imported(inputs, body, dims, notices=None, **constants):
    model = model_of(f"({inputs}) => (y) {{ {body} }}", 21, **NUMBERS, **constants)
    shapes = {value.name: tuple(declared_shape(value.type)) for value in model.graph.input}
    feeds = {name: weights(97, seed=len(shape)) for name, shape in shapes.items()}
    graph = read_model(model, SizeRequest(dims=dims), ([] if notices is None else notices).append)
    return Opened(model, feeds, SizeRequest(shapes, dims), graph)


def rules(graph):
    return [str(limit) for limit in graph.calling.limits]


def labels(graph):
    return {node.op.label for node in graph.nodes}


# The inputs, the nodes, the bounds, any constants, and the output's shape.
CASES = {
    "cache": (
        "float[past,4] k, float[new,4] x, float[total,1] mask",
        "c = Concat<axis=0>(k, x)  y = Mul(c, mask)",
        {"past": (0, 6), "new": (1, 4), "total": (1, 8)},
        {},
        "new + past, 4",
    ),
    "no_past": (
        "float[b,0,4] k, float[b,n,4] x",
        "r = Relu(k)  s = Slice(x, at0, at0, at1)  c = Concat<axis=1>(r, s, x)  y = Neg(c)",
        {"b": (1, 3), "n": (0, 4)},
        {},
        "b, n, 4",
    ),
    "always_empty": ("float[b,n] x", "s = Slice(x, at1, at1, at1)  y = Exp(s)", {"b": (1, 3), "n": (1, 4)}, {}, "b, 0"),
    "two_names": ("float[a,4] x, float[b,4] z", "y = Add(x, z)", {"a": (1, 9), "b": (3, 12)}, {}, "a, 4"),
    "u_net": (
        IMAGE,
        f"a = {HALVE}(x)  b = {HALVE}(a)  c = Resize(b, , s)  d = Add(a, c)  e = Resize(d, , s)  y = Add(x, e)",
        SIDES,
        {"s": TWICE},
        "1, 3, h/4*4, w/4*4",
    ),
    "odd_sides": (
        IMAGE,
        "a = Conv<strides=[2,2]>(x, k)  b = ConvTranspose<strides=[2,2]>(a, k)  y = Add(x, b)",
        SIDES,
        {"k": weights(3, 3, 3, 3)},
        "1, 3, (h + 1)/2*2 - 1, (w + 1)/2*2 - 1",
    ),
    "patches": ("float[b,n] x", "y = Reshape(x, s)", {"b": (1, 3), "n": (1, 30)}, {"s": [0, -1, 3]}, "b, n/3, 3"),
    "spelled_otherwise": (
        "float[n] x",
        "e = Slice(x, at0, end, at0, at2)  o = Slice(x, at1, end, at0, at2)  c = Concat<axis=0>(e, o)  y = Add(x, c)",
        {"n": (1, 9)},
        {},
        "n",
    ),
    "table_of_positions": (
        "float[n,2] x",
        "s = Shape<end=1>(x)  p = Slice(table, at0, s)  y = Add(x, p)",
        {"n": (1, 30)},
        {"table": weights(20, 2)},
        "n, 2",
    ),
    "counted_mask": (
        "float[n] x, float[m] mask",
        "s = Size(x)  r = Range(zero, s, one)  i = Add(r, two)  g = Gather(mask, i)  y = Mul(x, g)",
        {"n": (1, 6), "m": (1, 9)},
        {},
        "n",
    ),
    "float_sizes": (
        IMAGE,
        """s = Shape<start=2>(x)  f = Cast<to=1>(s)  g = Mul(f, k)  r = Floor(g)  n = Cast<to=7>(r)
        y = Resize<mode="linear", axes=[2,3]>(x, , , n)""",
        SIDES,
        {"k": np.float32([0.6, 1.5])},
        "1, 3, h*3/5, w + w/2",
    ),
    "resize_to_another": (
        "float[1,2,h,3] x, float[n] z",
        'n = Shape(z)  y = Resize<mode="linear", axes=[2], coordinate_transformation_mode="align_corners">(x, , , n)',
        {"h": (1, 6), "n": (1, 9)},
        {},
        "1, 2, n, 3",
    ),
    "pad_to_a_multiple": (
        "float[n] x",
        "s = Shape(x)  m = Neg(s)  r = Mod(m, k)  p = Concat<axis=0>(at0, r)  y = Pad(x, p)",
        {"n": (0, 12)},
        {"k": [4]},
        None,
    ),
    "expand_as_exported": (
        "float[b,n] x",
        """s = Shape<end=1>(x)  t = Concat<axis=0>(s, last, last)  e = Equal(t, last)  w = Where(e, at1, t)
        y = Expand(x, w)""",
        {"b": (1, 3), "n": (1, 5)},
        {},
        "b, b, n",
    ),
    "quotient": (
        "float[b,n] x",
        "k = Size(x)  s = Shape<end=1>(x)  q = Div(k, s)  t = Concat<axis=0>(q, s)  y = Reshape(x, t)",
        {"b": (1, 3), "n": (1, 5)},
        {},
        "n, b",
    ),
    "sizes_as_values": (
        "float[b,n] x",
        "s = Shape(x)  f = Cast<to=1>(s)  y = Sqrt(f)",
        {"b": (0, 3), "n": (1, 5)},
        {},
        "2",
    ),
    "last_row": (
        "float[n,3] x",
        "s = Shape<end=1>(x)  i = Sub(s, at1)  a = Gather(x, i)  b = Gather(x, last)  y = Add(a, b)",
        {"n": (0, 5)},
        {},
        "1, 3",
    ),
    "border_counts": (
        IMAGE,
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)",
        SIDES,
        {},
        None,
    ),
    "best": (
        "float[2,n] x",
        "v, i = TopK(x, at2)  a = ArgMax<axis=1>(x)  j = Concat<axis=1>(i, a)  y = GatherElements<axis=1>(x, j)",
        {"n": (1, 48)},
        {},
        "2, 3",
    ),
}


def case(name, notices=None):
    inputs, body, dims, constants, _ = CASES[name]
    return imported(inputs, body, dims, notices, **constants)


def test_one_function_agrees_with_onnx_runtime_from_its_least_sizes_to_its_most():
    models = {name: case(name) for name in CASES}
    calls = [(name, feeds) for name, model in models.items() for _, feeds in model.calls(7)]
    assert len(calls) >= 5 * len(models)
    results = run_together({name: model.graph for name, model in models.items()}, calls)
    for (name, feeds), outputs in zip(calls, results, strict=True):
        context = f"{name} at {[x.shape for x in feeds.values()]}"
        assert_same(outputs, in_onnx_runtime(models[name].source, feeds), context, 1e-5)
        assert_same(outputs, models[name].graph.reference(feeds), context, 1e-5)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][-1]])
def test_shapes_fold_to_short_expressions(name):
    assert ", ".join(map(str, case(name).graph.outputs["y"].shape)) == CASES[name][-1]


def test_a_sum_replaces_the_dimension_that_equals_it():
    graph = case("cache").graph
    assert graph.calling.dims == ("past", "new", "total") and str(graph.calling.shapes["mask"][0]) == "total"
    assert is_allowed(graph, {"past": 0, "new": 4, "total": 4}) and is_allowed(graph, {"past": 6, "new": 2, "total": 8})
    assert not is_allowed(graph, {"past": 2, "new": 2, "total": 5})
    assert not is_allowed(graph, {"past": 6, "new": 3, "total": 9})


@pytest.mark.parametrize(
    ("name", "dim", "values"),
    [
        ("u_net", "h", range(4, 41, 4)),
        ("odd_sides", "w", range(3, 40, 2)),
        ("patches", "n", range(3, 31, 3)),
        ("table_of_positions", "n", range(1, 21)),
        ("two_names", "a", range(3, 10)),
        ("last_row", "n", range(1, 6)),
    ],
)
def test_a_dimension_keeps_the_values_that_the_layers_take(name, dim, values):
    model = case(name, notices := [])
    taken = [n for n in range(60) if any(is_allowed(model.graph, {**sizes, dim: n}) for sizes, _ in model.calls(9))]
    assert taken == list(values)
    assert any(f"{dim!r} only from {values[0]} to {values[-1]}" in notice for notice in notices)


def test_counted_indices_are_checked_by_their_sizes():
    graph = case("counted_mask").graph
    assert "CheckIndices" not in labels(graph) and "m >= n + 2" in rules(graph)


def test_a_call_that_breaks_a_relation_is_refused_by_name():
    inputs, body, dims, *_ = CASES["cache"]
    module = opkiln.build(model_of(f"({inputs}) => (y) {{ {body} }}"), dims=dims)
    feeds = {"k": weights(2, 4), "x": weights(3, 4), "mask": weights(5, 1)}
    assert run_all_fenced(module, [(None, feeds)])[0]["y"].shape == (5, 4)
    with pytest.raises(opkiln.Error, match=r"total == new \+ past"):
        module.run(feeds | {"mask": weights(6, 1)})


@pytest.mark.parametrize(
    ("body", "constants", "message"),
    [
        ("y = Reshape(x, s)", {"s": [3, 8, 8]}, "unless .*; pin 'h' and 'w'"),
        ("y = Add(x, c)", {"c": weights(8, 1)}, "holds only for h = 8; pin 'h'"),
        (
            "s = Slice(x, at0, at0, at1)  y = ReduceSum(s, at1)",
            {},
            "h must be fixed where a result is made from an empty",
        ),
        ("y = Squeeze(x)", {}, "h must be fixed where it may be 1"),
        ('y = Resize<mode="cubic">(x, , s)', {"s": TWICE}, "h must be fixed for cubic"),
        ("y = MaxPool<kernel_shape=[41,1]>(x)", {}, "window does not fit a hxw image"),
        ("y = Tile(x, r)", {"r": [2**19, 1, 1, 1]}, "elements at its bounds.*lower the bound of 'h' or 'w'"),
        ("s = Shape<start=2, end=3>(x)  y = ReduceSum(x, s)", {}, "h must be fixed for its axes"),
    ],
)
def test_a_refusal_names_the_dimension(body, constants, message):
    with pytest.raises(UnsupportedModel, match=message):
        imported(IMAGE, body, SIDES, **constants)


def relu(*shape):
    model = model_of(f"(float[{','.join('?' * len(shape))}] x) => (y) {{ y = Relu(x) }}")
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
        if size is not None:
            setattr(dim, "dim_param" if isinstance(size, str) else "dim_value", size)
    return model


def test_any_text_names_a_dimension():
    names = ("past + 1", "past_1", "*/ 7", "长")
    graph = read_model(relu(*names), SizeRequest(dims=dict.fromkeys(names, (1, 3))), pytest.fail)
    assert graph.calling.dims == ("past_1_", "past_1", "dim_7", "dim")


def test_shape_names_axes_and_bounds_that_meet_pin_one():
    request = SizeRequest({"x": ("a", "b", "c")}, {"a": (1, 4), "b": (2, 2), "c": (1, 9)})
    graph = read_model(relu(None, "n", 5), request, pytest.fail)
    assert graph.calling.dims == ("a", "c") and str(graph.inputs[0]) == "x: float32[ax2xc]"


def test_a_batch_that_no_flag_names_is_1():
    graph = read_model(relu("batch", "n"), SizeRequest(dims={"n": (1, 4)}), (notices := []).append)
    assert str(graph.inputs[0]) == "x: float32[1xn]" and "taken as 1" in notices[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"m": (1, 2)}}, "--dim names 'm'.*'batch', 'n'"),
        ({"dims": {"batch": (1, 2)}}, r"open shape \[batch, n\](.|\n)*--dim NAME"),
        ({"shapes": {"x": (1, "m")}}, "'m' has no bounds; pass --dim m=LEAST..MOST"),
        ({"dims": {"n": (3, 2)}}, "must be in order"),
        ({"dims": {"n": 3}}, "give its least and its most"),
    ],
)
def test_bad_requests_name_the_way_forward(options, message):
    with pytest.raises(InvalidArgument, match=message):
        opkiln.build(relu("batch", "n"), **options)


def test_passes_gain_as_much_as_with_fixed_sizes():
    body = """p = Pad(x, pads)  a = Conv(p, k)  b = BatchNormalization(a, c, c, c, c)  r = Relu(b)
        s = Shape<start=2>(r)  n = Shape<end=1>(r)  t = Concat<axis=0>(n, groups, s)  g = Reshape(r, t)
        u = Transpose<perm=[0,2,1,3,4]>(g)  whole = Shape(r)  v = Reshape(u, whole)  d = Conv(v, q)
        m = GlobalAveragePool(d)  e = Mul(d, m)  y = Conv(e, q)"""
    constants = {"pads": [0, 0, 1, 1] * 2, "groups": [2, 8], "k": weights(16, 3, 3, 3), "c": abs(weights(16)) + 0.5}
    model = imported("float[b,3,h,w] x", body, {"b": (1, 4), **SIDES}, q=weights(16, 16, 1, 1), **constants)
    graphs = [optimize(graph) for graph in (model.graph, model.fixed({"b": 2, "h": 9, "w": 11}))]
    assert [node.op.label for node in graphs[0].nodes] == [node.op.label for node in graphs[1].nodes]
    opened, fixed = (jobs_of(primitive_graph(graph, resolve_target("x86-avx2").variants[0])) for graph in graphs)
    assert len(opened) == len(fixed)
