"""The compiled real functions against float64, over all of float32's range."""

import numpy as np
import pytest
from support.compiled import run_compiled

from opkiln.codegen.graph import Graph, Quant, Tensor
from opkiln.codegen.ops import functions
from opkiln.codegen.ops.logic import Pow
from opkiln.codegen.ops.quantized import Quantize

# Relative error, and the absolute error allowed where a result cancels or would be subnormal.
BOUNDS = {
    functions.Exp(): (5e-7, 2e-38),
    functions.Log(): (5e-7, 0),
    functions.Log1p(): (5e-7, 2e-45),
    functions.Sigmoid(): (6e-7, 2e-38),
    functions.Tanh(): (8e-7, 1e-44),
    functions.Erf(): (8e-7, 1e-44),
    functions.Softplus(): (8e-7, 2e-38),
    **dict.fromkeys([functions.Sin(), functions.Cos()], (4e-7, 0)),
    functions.Elu(1.5): (5e-7, 3e-7),
    functions.Gelu(): (8e-7, 2e-6),
    functions.Gelu(approximate=True): (8e-7, 1e-7),
    **dict.fromkeys([functions.Sqrt(), functions.Rsqrt(), functions.Reciprocal()], (2e-7, 1e-44)),
    **dict.fromkeys([functions.Floor(), functions.Ceil(), functions.Round(), functions.Sign()], (0, 0)),
}


@pytest.fixture(scope="module")
def results():
    every_exponent = np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32).view(np.float32)
    edges = [0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan, 1e-45, 88.72, 88.73, -87, -104, 3.4e38, -3.4e38]
    edges += [*np.arange(2000) * np.pi / 2, 16367173 * 2.0**72, 10741887 * 2.0**11]  # near multiples of pi / 2
    x = np.concatenate(
        [every_exponent, *np.float32([np.linspace(-r, r, 20_001) for r in (2, 10, 90)]), np.float32(edges)]
    )
    graph = Graph([Tensor("x", x.shape, "float32")])
    graph.outputs = {repr(op): graph.add(op, *graph.inputs) for op in BOUNDS}
    return run_compiled(graph, {"x": x}), graph.reference({"x": x})


@pytest.mark.parametrize("op", BOUNDS, ids=repr)
def test_it_is_accurate_and_keeps_infinities_and_nan(results, op):
    found, wanted = (outputs[repr(op)] for outputs in results)
    np.testing.assert_allclose(found, wanted, *BOUNDS[op])


def test_a_single_value_compiles_as_well():
    graph = Graph([Tensor("x", (), "float32")])
    graph.outputs = {repr(op): graph.add(op, *graph.inputs) for op in BOUNDS}
    graph.outputs["quantized"] = graph.add(Quantize("int8", Quant.of(0.1, 3)), *graph.inputs)
    feeds = {"x": np.array(0.7, np.float32)}
    found, wanted = run_compiled(graph, feeds), graph.reference(feeds)
    np.testing.assert_allclose([found[name] for name in wanted], list(wanted.values()), 1e-6)


@pytest.mark.parametrize(("name", "low"), [("Sigmoid()", 0), ("Tanh()", -1), ("Erf()", -1)])
def test_saturating_functions_reach_their_limits_and_stay_within_them(results, name, low):
    found = results[0][name]
    assert (np.nanmin(found), np.nanmax(found)) == (low, 1)


def test_powers_are_within_a_bit_and_exact_where_float32_holds_them():
    rng, special = np.random.default_rng(0), [0, 1e-45, 0.5, 1, 1 + 2**-23, 2, 3, 7, 2**24 - 1, 2**24, 3e38, np.inf]
    special = np.float32([*special, *np.negative(special), -0.0, np.nan])
    bases = rng.integers(0, 2**31 - 2**23, 20_000, np.uint32).view(np.float32)
    pairs = np.meshgrid(np.arange(-9, 10), np.arange(8)), np.meshgrid(special, special)
    pairs = *pairs, (bases, rng.uniform(-160, 140, bases.size) / np.log2(bases))
    feeds = {name: np.concatenate([pair[i].ravel() for pair in pairs], dtype="float32") for i, name in enumerate("ab")}
    graph = Graph([Tensor(name, x.shape, "float32") for name, x in feeds.items()])
    graph.outputs["y"] = graph.add(Pow(), *graph.inputs)
    found, wanted = run_compiled(graph, feeds)["y"], graph.reference(feeds)["y"]
    np.testing.assert_allclose(found, wanted, 1.2e-7, 1.5e-45)
    np.testing.assert_array_equal(found[: 19 * 8], wanted[: 19 * 8])
    assert (np.signbit(found) == np.signbit(wanted))[wanted == wanted].all()
