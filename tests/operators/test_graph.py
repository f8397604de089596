import numpy as np
import pytest
from support.compiled import run_compiled
from support.core_operators import random_array

import opkiln
from opkiln import ops


def test_a_node_records_its_definition():
    graph = opkiln.Graph()
    x = graph.input("x", (1, 3, 3, 5), np.int8, scale=0.5, zero_point=3)
    y = graph.global_average_pool(x, output_min=0, output_scale=0.25)
    (node,) = graph.nodes
    assert (node.op, node.dtype, node.bounds) == ("global_average_pool", "int8", (0, np.inf))
    assert (node.inputs, node.outputs) == ((x,), (y,))
    assert node.keywords == {"output_min": 0, "input_scale": 0.5, "input_zero_point": 3, "output_scale": 0.25}
    assert (y.shape, y.dtype, y.scale, y.zero_point) == ((1, 1, 1, 5), "int8", 0.25, 0)


def test_split_and_clamp_keep_the_quantization():
    graph = opkiln.Graph()
    parts = graph.split(graph.clamp(graph.input("x", [6], "uint8", scale=2, zero_point=9), 1), 0, 3)
    assert [(part.shape, part.scale, part.zero_point) for part in parts] == [((2,), 2, 9)] * 3
    assert [node.bounds for node in graph.nodes] == [(1, 255), None]


def network(on, x, bias, levels, buffer, high):
    """The same code serves `opkiln.ops` and a graph."""
    left, right = on.split(on.clamp(x, -100, 90), -1, 2)
    scales = {"a_scale": 0.05, "a_zero_point": -3, "b_scale": 0.02, "output_scale": 0.04, "output_zero_point": 4}
    total = on.add(on.add(left, right, **scales), bias, output_min=-1, **scales)
    active = on.hardswish(total, 1 / 6, input_scale=0.04, input_zero_point=4, output_scale=0.03)
    pooled = on.global_average_pool(active, input_scale=0.03, input_zero_point=1, output_scale=0.01)
    first, _, last = on.split(on.clamp(levels, 3, 200), 0, 3)
    z, min_z, max_z = on.quantized_add(levels, first, -1, high, 0.5, 3)
    both, _, _ = on.quantized_add(last, first, -1, high, 0.5, 3)
    rows = on.clamp(buffer, 0, 6, channels=9, input_stride=11)
    means = on.global_average_pool(buffer, channels=9, width=3, input_stride=11)
    return {"pooled": pooled, "z": z, "min_z": min_z, "max_z": max_z, "both": both, "rows": rows, "means": means}


def test_a_network_has_the_direct_calls_bits(rng):
    feeds = {
        "x": random_array(rng, (2, 3, 5, 74), "int8"),
        "levels": random_array(rng, 3, "uint8"),
        "buffer": random_array(rng, 5 * 11 + 9, "float32"),
        "high": np.array(7.5, np.float32),
    }
    graph, bias = opkiln.Graph(), random_array(rng, 37, "int8")
    inputs = {name: graph.input(name, array.shape, array.dtype) for name, array in feeds.items()}
    for name, value in network(graph, bias=graph.constant(bias), **inputs).items():
        graph.output(name, value)
    expected = network(ops, bias=bias, **feeds)
    bias[:] = 0  # the graph has its own copy
    for name, found in run_compiled(graph, feeds).items():
        np.testing.assert_array_equal(found, expected.pop(name), name, strict=True)
    assert not expected


def test_invalid_ranges_stop_a_built_graph_before_it_writes():
    graph = opkiln.Graph()
    x, high = graph.input("x", [4], "uint8"), graph.input("high", [])
    graph.output("clamped", graph.clamp(x, 1, 2))
    graph.output("z", graph.quantized_add(x, x, 0, high, 0, 1)[0])
    out = {"clamped": np.full(4, 9, np.uint8), "z": np.full(4, 9, np.int32)}
    with pytest.raises(opkiln.Error, match="BAD_ARGUMENT"):
        opkiln.build(graph).run({"x": np.zeros(4, np.uint8), "high": -1.0}, out)
    assert all((array == 9).all() for array in out.values())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x, q: g.input("x", [1]), "'x' is taken"),
        (lambda g, x, q: g.output("", x), "not empty"),
        (lambda g, x, q: g.input("y", ["batch"]), "only an operator list"),
        (lambda g, x, q: g.input("y", [1], "float64"), "dtype must be"),
        (lambda g, x, q: g.input("y", [1], "flaot"), "is no type"),
        (lambda g, x, q: g.input("y", [1], scale=1), "for int8 and uint8"),
        (lambda g, x, q: g.constant([1.5]), "not 'float64'"),
        (lambda g, x, q: g.clamp(np.zeros(3)), "use input"),
        (lambda g, x, q: opkiln.Graph().clamp(x), "another graph"),
        (lambda g, x, q: g.clamp(x, 2, 1), "must not be above"),
        (lambda g, x, q: g.clamp(x, chanels=2), "did you mean 'channels'"),
        (lambda g, x, q: g.clamp(x, input_stride=9), "needs channels"),
        (lambda g, x, q: g.clamp(x, output_stride=9), "results are dense"),
        (lambda g, x, q: g.hardswish(q), "input_scale is needed"),
        (lambda g, x, q: g.add(q, x, a_scale=1, b_scale=1, output_scale=1), "b must be uint8"),
        (lambda g, x, q: g.quantized_add(q, q, 1, 1, 0, 1), "must be above min_x"),
        (lambda g, x, q: g.quantized_add(q, q, x, 1, 0, 1), "min_x must be one float32"),
        (lambda g, x, q: opkiln.build(g), "no outputs"),
    ],
)
def test_a_mistake_is_named_and_adds_no_node(mistake, message):
    graph = opkiln.Graph()
    with pytest.raises(opkiln.Error, match=message):
        mistake(graph, graph.input("x", (2, 4)), graph.input("q", (2, 4), "uint8"))
    assert graph.nodes == ()
