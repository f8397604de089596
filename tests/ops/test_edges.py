"""Compiled operators at the values and geometries that conformance cases leave out."""

import itertools

import numpy as np
from support.compiled import run_compiled

from opkiln.codegen.graph import Graph, Quant, Tensor, constant
from opkiln.codegen.ops import logic
from opkiln.codegen.ops.normalization import Softmax
from opkiln.codegen.ops.resampling import ConvTranspose
from opkiln.codegen.ops.selection import ArgExtreme
from opkiln.codegen.ops.windows import Sliding


def assert_compiles_to_the_reference(graph, feeds, tolerance=0):
    outputs = run_compiled(graph, feeds)
    for name, wanted in graph.reference(feeds).items():
        np.testing.assert_allclose(outputs[name], wanted, tolerance, tolerance, err_msg=name, strict=True)


def on_every_pair(values, ops):
    a, b = np.array(list(itertools.product(values, repeat=2)), values.dtype).T.copy()
    graph = Graph([Tensor(name, a.shape, a.dtype.name) for name in "ab"])
    graph.outputs = {repr(op): graph.add(op, *graph.inputs) for op in ops}
    return graph, {"a": a, "b": b}


def test_integer_division_never_traps():
    values = np.int32([-(2**31), -7, -2, -1, 0, 1, 3, 2**31 - 1])
    assert_compiles_to_the_reference(*on_every_pair(values, [logic.Div(), logic.Mod(), logic.Mod(truncated=True)]))


def test_comparisons_and_extremes_follow_numpy_on_nan():
    values = np.float32([np.nan, -np.inf, -1, 0, 2, np.inf])
    ops = [logic.Maximum(), logic.Minimum(), *map(logic.Compare, ("eq", "ne", "lt", "le", "gt", "ge"))]
    graph, feeds = on_every_pair(values, ops)
    # Reversed, they are not merged with the outputs above, and so are fused with the operator after them.
    less, at_least = (graph.add(logic.Compare(relation), *graph.inputs[::-1]) for relation in ("lt", "ge"))
    graph.outputs["not less"] = graph.add(
        logic.Not(), graph.add(logic.Compare("lt"), graph.inputs[0], constant(1, "float32"))
    )
    graph.outputs["ordered"] = graph.add(logic.Or(), less, at_least)
    graph.outputs["is NaN"] = graph.add(logic.Compare("ne"), graph.inputs[0], graph.inputs[0])
    graph.outputs |= {end: graph.add(ArgExtreme(end, 0, last=True), graph.inputs[1]) for end in ("max", "min")}
    assert_compiles_to_the_reference(graph, feeds)


def test_constant_powers_match_the_general_one():
    graph = Graph([Tensor("x", (9,), "float32")])
    for power in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5, 0.75, 11):
        graph.outputs[str(power)] = graph.add(logic.Pow(), *graph.inputs, constant(power, "float32"))
    assert_compiles_to_the_reference(graph, {"x": np.float32([-3, -1, 0, 0.1, 1, 2, 9, np.inf, np.nan])}, 1e-6)


def test_quantized_softmax_is_exact_and_within_a_step_of_the_real_one():
    x = np.random.default_rng(0).integers(-128, 128, (40, 37), np.int8)
    x[0], x[1] = 127, [127] + [-128] * 36
    graph = Graph([Tensor("x", x.shape, "int8", Quant.of(0.06, 5))])
    graph.outputs = {str(axis): graph.add(Softmax(axis, beta=1.5), *graph.inputs) for axis in (0, 1)}
    assert_compiles_to_the_reference(graph, {"x": x})
    weights = np.exp(x * 0.06 * 1.5)
    real = np.minimum(weights / weights.sum(1, keepdims=True) * 256 - 128, 127)
    np.testing.assert_allclose(graph.reference({"x": x})["1"], real, atol=0.501)


def test_transposed_convolutions_of_random_geometry():
    rng = np.random.default_rng(0)
    graph = Graph([Tensor("x", (2, 5, 6, 4), "float32")])

    def pair(low, high):
        return tuple(rng.integers(low, high, 2).tolist())

    for _ in range(16):
        groups, sliding = int(rng.choice([1, 2, 4])), Sliding(pair(1, 4), pair(1, 3), (pair(0, 3), pair(-1, 3)))
        op, w = ConvTranspose(sliding, groups, pair(0, 2)), rng.normal(size=(4, *pair(1, 5), 4 // groups))
        operands = constant(w, "float32"), constant(rng.normal(size=4), "float32")
        graph.outputs[f"{op} of {w.shape}"] = graph.add(op, *graph.inputs, *operands)
    assert_compiles_to_the_reference(graph, {"x": rng.normal(size=(2, 5, 6, 4)).astype(np.float32)}, 1e-5)
